"""The blocking HTTP client and the server-sent event (SSE) reader of the CLI and the benchmarks."""

import os
import urllib.request
from dataclasses import dataclass
from http.client import HTTPResponse
from typing import Any

import msgspec

Json = dict[str, Any]

# Ignore proxy variables, so that these requests reach the same server as the load client's raw connections.
_OPENER = urllib.request.build_opener(urllib.request.ProxyHandler({}))


@dataclass(frozen=True)
class ServerClient:
    """The address and credentials of one OpenAI-compatible server."""

    url: str  # with or without the scheme and /v1
    api: str = "chat"  # the API that generation requests use
    timeout_s: float = 600  # for one generation request
    api_key: str | None = None  # None reads OPENAI_API_KEY

    @property
    def base_url(self) -> str:
        url = self.url if "://" in self.url else f"http://{self.url}"
        return url.rstrip("/").removesuffix("/v1")

    @property
    def headers(self) -> dict[str, str]:
        headers = {"Content-Type": "application/json"}
        api_key = self.api_key or os.environ.get("OPENAI_API_KEY", "").strip()
        if api_key:
            headers["Authorization"] = f"Bearer {api_key}"
        return headers

    def open(self, path: str, body: Json | None = None, timeout_s: float = 10) -> HTTPResponse:
        """Send a GET request, or a POST request if `body` is set. Raise `HTTPError` for an error status."""
        data = None if body is None else msgspec.json.encode(body)
        return _OPENER.open(urllib.request.Request(self.base_url + path, data, self.headers), timeout=timeout_s)

    def get(self, path: str) -> str:
        with self.open(path) as response:
            return response.read().decode()

    def get_default_model(self) -> str:
        """Return the first model that the server lists."""
        return msgspec.json.decode(self.get("/v1/models"))["data"][0]["id"]


class SSEDecoder:
    """Incrementally decodes a stream in which each `data:` line is a JSON document or `[DONE]`."""

    def __init__(self) -> None:
        self.is_done = False  # whether `[DONE]` has arrived
        self._incomplete_line = b""

    def feed(self, chunk: bytes) -> list[Json]:
        """Return the events that `chunk` completes. Raise `ValueError` if an event is not valid JSON."""
        *lines, self._incomplete_line = (self._incomplete_line + chunk).split(b"\n")
        payloads = [line.removeprefix(b"data:").strip() for line in lines if line.startswith(b"data:")]
        if b"[DONE]" in payloads:
            self.is_done = True
        return [msgspec.json.decode(payload) for payload in payloads if payload != b"[DONE]"]
