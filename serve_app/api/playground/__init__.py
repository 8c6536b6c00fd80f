"""The page at `/`. Its style and script are inlined, so that it needs one public path and a strict CSP."""

import base64
import functools
import hashlib
from importlib.resources import files

from starlette.requests import Request
from starlette.responses import HTMLResponse

_BASE_CSP = (
    "default-src 'none'; connect-src 'self'; img-src data:; base-uri 'none'; form-action 'none'; "
    "frame-ancestors 'none'; require-trusted-types-for 'script'; trusted-types 'none'"
)


async def get_page(request: Request) -> HTMLResponse:
    html, policy = _build_page()
    return HTMLResponse(html, headers={"content-security-policy": policy, "cache-control": "no-cache"})


@functools.cache
def _build_page() -> tuple[str, str]:
    """Return the HTML, and a content security policy that allows its inline style and script by hash."""
    directory = files(__name__)
    html = (directory / "index.html").read_text("utf-8")
    policy = _BASE_CSP
    for tag, file_name in (("style", "style.css"), ("script", "script.js")):
        source = (directory / file_name).read_text("utf-8")
        html = html.replace(f"</{tag}>", f"{source}</{tag}>", 1)
        digest = base64.b64encode(hashlib.sha256(source.encode()).digest()).decode()
        policy += f"; {tag}-src 'sha256-{digest}'"
    return html, policy
