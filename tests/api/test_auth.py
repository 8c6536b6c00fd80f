"""API keys and tenants."""

import hashlib
import logging

import pytest

from actors.settings import Settings
from tests.api.fake_server import assert_error_response, run_server


def test_auth_protects_routes_and_maps_keys_to_tenants(smollm_directory, monkeypatch, caplog):
    monkeypatch.setenv("HEADRACE_API_KEYS", "key-two, key-three\n")
    hashed_key = "sha256:" + hashlib.sha256(b"key-one").hexdigest()
    with (
        caplog.at_level(logging.DEBUG, "headrace"),
        run_server({"m": smollm_directory}, api_keys=[hashed_key]) as server,
    ):
        engine = server.engine_clients["m"]
        for headers in (
            {},
            {"authorization": "Bearer key-on"},
            {"authorization": "key-one"},
            {"x-api-key": hashed_key},
            {"x-api-key": b"\xff"},
        ):
            assert assert_error_response(server.post_chat(headers=headers, n="bad"), 401)["code"] == "invalid_api_key"
        for path in ("/v1/models", "/metrics", "/nowhere"):
            assert_error_response(server.http.get(path), 401)
        assert server.post("/v1/messages").json()["error"]["type"] == "authentication_error"
        assert engine.request is None
        tenants = []
        for key in ("key-one", "key-two", "key-three"):
            for headers in ({"authorization": f"bearer {key}"}, {"x-api-key": key, "authorization": "Bearer none"}):
                assert server.post_chat(headers=headers, user="u").is_success
                tenants.append(engine.request.tenant)
    assert all(tenants)
    assert tenants[::2] == tenants[1::2]
    assert len(set(tenants)) == 3
    assert "key-" not in f"{tenants}{caplog.text}"


def test_api_keys_are_redacted_and_non_empty():
    assert "hunter" not in repr(Settings(models=[{"model": "m"}], api_keys="hunter"))
    for keys in ([""], [None], "", [["hunter"]], ["sha256:hunter"]):
        with pytest.raises(ValueError, match=r"must be text|64 hex digits") as raised:
            Settings(models=[{"model": "m"}], api_keys=keys)
        assert "hunter" not in str(raised.value)


def test_digest_of_empty_key_is_rejected(monkeypatch):
    digest = "sha256:" + hashlib.sha256(b"").hexdigest().upper()
    for keys in ([digest], [{"name": "alice", "key": digest}]):
        with pytest.raises(ValueError, match="digest of an empty key"):
            Settings(models=[{"model": "m"}], api_keys=keys)
    monkeypatch.setenv("HEADRACE_API_KEYS", f"key,{digest}")
    with pytest.raises(ValueError, match="digest of an empty key"):
        Settings(models=[{"model": "m"}])


def test_vllm_api_key_is_one_key(smollm_directory, monkeypatch):
    monkeypatch.setenv("VLLM_API_KEY", "first,second")
    with run_server({"m": smollm_directory}) as server:
        assert server.post_chat().status_code == 401
        assert server.post_chat(headers={"x-api-key": "first"}).status_code == 401
        assert server.post_chat(headers={"authorization": "Bearer first,second"}).status_code == 200


def test_vllm_api_key_is_ignored_when_other_keys_are_set(monkeypatch):
    monkeypatch.setenv("VLLM_API_KEY", "old")
    settings = Settings(models=[{"model": "m"}], api_keys=["new"])
    assert [key.get_secret_value() for key in settings.api_keys] == ["new"]
