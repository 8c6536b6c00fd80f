"""Model listing, health, model loading and unknown routes."""

import threading

from benchmarks.harness.polling import wait_until
from serve_app.engine_client import ModelState, ModelStatus
from serve_app.processing import served_model, text_config
from tests.api.fake_server import assert_error_response, run_server
from tests.processing.fake_engine import (
    FakeEngineClient,
)


def test_models_route_lists_and_retrieves(server):
    assert [(model.id, model.max_model_len) for model in server.openai.models.list()] == [("small", 2048)]
    assert server.openai.models.retrieve("small").id == "small"
    assert assert_error_response(server.http.get("/v1/models/org/other"), 404)["code"] == "model_not_found"


def test_health_reports_state_and_message(server, engine):
    expected = {"status": "ok", "models": {"small": "ready"}, "states": {"small": "ready"}}
    assert server.http.get("/health").json() == expected
    engine.status = ModelStatus(ModelState.LOADING, "any text")
    response = server.http.get("/health")
    assert response.status_code == 503
    assert response.json() == {"status": "unavailable", "models": {"small": "any text"}, "states": {"small": "loading"}}


def test_routes_report_loading_and_failed_models(smollm_directory, tmp_path, monkeypatch):
    can_load = threading.Event()
    find_tokenizer = text_config.get_tokenizer_directory

    def find_tokenizer_after_event(settings):
        can_load.wait()
        return find_tokenizer(settings)

    monkeypatch.setattr(text_config, "get_tokenizer_directory", find_tokenizer_after_event)
    monkeypatch.setattr(served_model, "TOKENIZER_WAIT_TIMEOUT_S", 0.01)
    monkeypatch.setattr(served_model, "LOAD_RETRY_DELAY_S", 0.1)
    engine = FakeEngineClient(smollm_directory)
    with run_server(
        {"good": smollm_directory, "bad": tmp_path}, {"good": engine, "bad": engine}, wait_until_healthy=False
    ) as server:
        assert server.http.get("/health").json()["states"] == {"good": "loading", "bad": "loading"}
        assert "loading" in assert_error_response(server.post_chat(), 503)["message"]
        assert len(server.openai.models.list().data) == 2
        monkeypatch.setattr(served_model, "TOKENIZER_WAIT_TIMEOUT_S", 120)
        can_load.set()
        assert server.post_chat().status_code == 200
        assert "has no tokenizer.json" in assert_error_response(server.post_chat(model="bad"), 503)["message"]
        wait_until(lambda: "has no tokenizer.json" in server.http.get("/health").json()["models"]["bad"])
        assert server.http.get("/health").json()["states"] == {"good": "ready", "bad": "failed"}
        assert server.http.get("/health").raise_for_status().json()["status"] == "degraded"
        assert server.http.get("/health?model=good").raise_for_status().json()["states"] == {"good": "ready"}
        assert server.http.get("/health?model=bad").status_code == 503
        assert assert_error_response(server.http.get("/health?model=other"), 404)["code"] == "model_not_found"
        assert assert_error_response(server.post_chat(model=None))["param"] == "model"
        for name in ("tokenizer_config.json", "tokenizer.json"):
            (tmp_path / name).symlink_to(smollm_directory / name)
        wait_until(lambda: server.post_chat(model="bad").is_success)


def test_routes_format_404_and_405_as_errors(server):
    assert "Add /v1" in assert_error_response(server.post("/chat/completions"), 404)["message"]
    assert "GET /v1/completions" in assert_error_response(server.http.get("/v1/completions"), 405)["message"]
