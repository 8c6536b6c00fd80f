"""The settings that apply to every request of a model: its names, template variables and sampling defaults."""

import json

import pytest

from actors.errors import ModelLoadError
from actors.settings import ModelSettings, Settings
from serve_app.processing.generation_config import GenerationDefaults
from serve_app.processing.text_config import ModelTextConfig
from tests.api.fake_server import USER_MESSAGES, assert_error_response, run_server


@pytest.fixture(scope="module")
def server(smollm_directory):
    model_settings = {
        "served_model_name": ["small", "gpt-4o"],
        "chat_template": "{{ messages[0].content }} {{ enable_thinking }} {{ tone }}",
        "default_chat_template_kwargs": {"enable_thinking": False, "tone": "dry"},
        "override_generation_config": {"temperature": 0.25, "max_new_tokens": 7},
    }
    with run_server({"small": smollm_directory}, model_settings=model_settings) as server:
        yield server


def test_alias_is_listed_and_served_under_first_name(server):
    assert [model.id for model in server.openai.models.list()] == ["small", "gpt-4o"]
    assert server.openai.models.retrieve("gpt-4o").id == "gpt-4o"
    assert server.post_chat(model="gpt-4o").json()["model"] == "small"
    assert "small, gpt-4o" in assert_error_response(server.post_chat(model="other"), 404)["message"]


def test_alias_cannot_be_another_models_name():
    with pytest.raises(ValueError, match="two models are named 'b'"):
        Settings(models=[{"model": "m", "served_model_name": ["a", "b"]}, {"model": "b"}])


@pytest.mark.parametrize(
    ("fields", "expected"),
    [
        ({}, "hi False dry"),
        ({"chat_template_kwargs": {"tone": "warm"}}, "hi False warm"),
        ({"reasoning_effort": "high"}, "hi True dry"),
    ],
)
def test_default_template_variables_yield_to_request(server, fields, expected):
    tokens = server.post("/tokenize", messages=USER_MESSAGES, **fields).json()["tokens"]
    assert server.post("/detokenize", tokens=tokens).json()["prompt"] == expected


@pytest.mark.parametrize(
    ("fields", "expected"),
    [({}, (0.25, 7)), ({"temperature": 1, "max_tokens": 3}, (1, 3)), ({"max_tokens": 50}, (0.25, 7))],
)
def test_generation_overrides_set_defaults_and_limit_output(server, fields, expected):
    server.post_chat(**fields).raise_for_status()
    params = server.engine_clients["small"].sampling_params
    assert (params.temperature, params.max_tokens) == expected


def test_temperature_override_replaces_greedy_default():
    defaults = GenerationDefaults.from_config({"do_sample": False, "top_k": 5}, "m", {"temperature": 0.5})
    assert (defaults.sampling["temperature"], defaults.sampling["top_k"]) == (0.5, 5)


def test_generation_config_source_keeps_eos_tokens(smollm_directory, tmp_path):
    (tmp_path / "generation_config.json").write_text(json.dumps({"top_k": 9, "eos_token_id": 77}))
    for source, expected_top_k in (("vllm", 0), (str(tmp_path), 9)):
        config = ModelTextConfig(ModelSettings(model=str(smollm_directory), generation_config=source))
        assert (config.defaults.sampling["top_k"], config.eos_token_ids) == (expected_top_k, {2})


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"override_generation_config": {"temprature": 1}}, "override_generation_config.*temprature"),
        ({"override_generation_config": {"top_p": 2}}, "override_generation_config.*top_p"),
        ({"generation_config": "missing"}, "must be auto, vllm"),
        ({"default_chat_template_kwargs": {"messages": []}}, "reserved variable 'messages'"),
    ],
)
def test_invalid_default_fails_load(smollm_directory, settings, message):
    with pytest.raises(ModelLoadError, match=message):
        ModelTextConfig(ModelSettings(model=str(smollm_directory), **settings))
