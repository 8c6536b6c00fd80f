"""The Origin check and CORS. All requests go to the test's own server; only their headers name other hosts."""

import pytest

from serve_app.api.origins import PLAYGROUND_HEADER
from tests.api.fake_server import assert_error_response, run_server

PREFLIGHT = {"access-control-request-method": "POST", "access-control-request-headers": "authorization,x-stainless-os"}
PLAYGROUND = {PLAYGROUND_HEADER.decode(): "1"}


@pytest.mark.parametrize(
    "headers",
    [
        {"origin": "https://other.example"},
        {"origin": "https://other.example", "sec-fetch-site": "cross-site"},
        {"origin": "http://localhost.other.example"},
        {"origin": "http://127.0.0.1.other.example"},
        {"origin": "http://192.0.2.1:3000", "host": "192.0.2.1:8000"},
        {"origin": "null"},
        {"origin": "chrome-extension://abcdef"},
        {"origin": "null", **PLAYGROUND},
        {"origin": "http://["},
        {"origin": ""},
        # DNS rebinding: the page is same-origin for the browser, and can set any custom header.
        {"origin": "http://other.example:8000", "host": "other.example:8000"},
        {"origin": "http://other.example:8000", "host": "other.example:8000", **PLAYGROUND},
        {"origin": "http://other.example:8000", "x-forwarded-host": "other.example:8000", "x-forwarded-proto": "https"},
    ],
)
def test_origin_middleware_rejects_foreign_origin(server, engine, headers):
    response = server.post_completion(headers={"content-type": "text/plain", **headers})
    assert "allowed_origins" in assert_error_response(response, 403)["message"]
    assert "access-control-allow-origin" not in response.headers
    assert engine.request is None
    assert server.http.options("/v1/completions", headers=PREFLIGHT | headers).status_code == 403


@pytest.mark.parametrize(
    "headers",
    [
        {"origin": "http://192.0.2.1:8000", "host": "192.0.2.1:8000"},
        {"origin": "http://[2001:db8::1]:8000", "host": "[2001:db8::1]:8000"},
        {"origin": "http://gpu-host:8000", "host": "GPU-host:8000"},
        {"origin": "http://llm.corp.internal", "host": "llm.corp.internal"},
        {"origin": "https://llm.example", "host": "llm.example"},
        # A reverse proxy has rewritten Host.
        {"origin": "https://llm.example", "sec-fetch-site": "same-origin"},
        {"origin": "http://192.0.2.1", **PLAYGROUND},
    ],
)
def test_origin_middleware_accepts_same_origin(server, headers):
    assert server.post_completion(headers=headers).status_code == 200


@pytest.mark.parametrize("origin", ["http://localhost:3000", "http://127.0.0.1:5173", "https://[::1]"])
def test_cors_allows_loopback_origin_by_default(server, origin):
    preflight = server.http.options("/v1/chat/completions", headers={"origin": origin, **PREFLIGHT})
    assert preflight.status_code == 200
    assert preflight.headers["access-control-allow-headers"] == PREFLIGHT["access-control-request-headers"]
    stream = server.post_chat(headers={"origin": origin}, stream=True)
    assert stream.text.endswith("data: [DONE]\n\n")
    assert "x-cache" in stream.headers["access-control-expose-headers"]
    for response in (preflight, stream, server.post_chat(headers={"origin": origin}, n=0)):
        assert response.headers["access-control-allow-origin"] == origin


def test_allowed_origins_replaces_default_and_precedes_key_check(smollm_directory):
    key = {"x-api-key": "key"}
    allowed_origin = {"origin": "https://app.example"}
    with run_server({"m": smollm_directory}, allowed_origins=["https://App.example:443/"], api_keys=["key"]) as server:
        assert server.http.options("/v1/chat/completions", headers=allowed_origin | PREFLIGHT).status_code == 200
        unauthorized = server.post_chat(headers=allowed_origin)
        assert unauthorized.status_code == 401
        assert unauthorized.headers["access-control-allow-origin"] == allowed_origin["origin"]
        assert server.post_chat(headers=allowed_origin | key).status_code == 200
        assert server.post_chat(headers={"origin": "http://localhost:3000", **key}).status_code == 403
        # With keys, the playground works behind any proxy.
        assert server.post_chat(headers={"origin": "http://llm.example", **PLAYGROUND, **key}).status_code == 200


def test_origin_middleware_accepts_application_origin_with_api_key(smollm_directory):
    key = {"x-api-key": "key"}
    with run_server({"m": smollm_directory}, api_keys=["key"]) as server:
        for origin in ("chrome-extension://abcdef", "vscode-file://vscode-app", "app://.", "file://"):
            assert server.post_chat(headers={"origin": origin, **key}).status_code == 200
            assert server.post_chat(headers={"origin": origin}).status_code == 401
        for origin in ("https://other.example", "null"):
            assert server.post_chat(headers={"origin": origin, **key}).status_code == 403


def test_cors_allows_private_network_preflight(server):
    headers = {"origin": "http://localhost:3000", "access-control-request-private-network": "true", **PREFLIGHT}
    preflight = server.http.options("/v1/chat/completions", headers=headers)
    assert preflight.status_code == 200
    assert preflight.headers["access-control-allow-private-network"] == "true"


def test_allowed_origins_wildcard_accepts_any_origin(smollm_directory):
    with run_server({"m": smollm_directory}, allowed_origins="*") as server:
        response = server.post_chat(headers={"origin": "https://other.example"})
    assert response.status_code == 200
    assert response.headers["access-control-allow-origin"] == "https://other.example"


def test_playground_sends_same_origin_header(server):
    assert PLAYGROUND_HEADER in server.http.get("/").content
