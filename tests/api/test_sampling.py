"""Sampling parameters, and their defaults from the checkpoint, through the HTTP APIs."""

import json
import shutil

import pytest

from serve_app.processing.generation_config import SUPPRESSION_BIAS
from tests.api.fake_server import USER_MESSAGES, run_server
from tests.processing.fake_engine import (
    EOS_TOKEN_ID,
)

CONFIG = {
    "suppress_tokens": [301, 300, 258883],  # the last is outside SmolLM2's vocabulary
    "bad_words_ids": [[302]],
    "sequence_bias": [[[303], -2.5], [[304], 1.0]],
    "presence_penalty": 1.5,
    "frequency_penalty": 0.25,
}
SUPPRESSED = dict.fromkeys([300, 301, 302], SUPPRESSION_BIAS)


@pytest.fixture(scope="module")
def configured_server(smollm_directory, tmp_path_factory):
    directory = tmp_path_factory.mktemp("configured")
    for name in ("tokenizer.json", "tokenizer_config.json"):
        (directory / name).symlink_to(smollm_directory / name)
    (directory / "generation_config.json").write_text(json.dumps(CONFIG))
    with run_server({"m": directory}) as server:
        yield server


@pytest.mark.parametrize(
    ("fields", "expected"),
    [
        ({}, {"max_tokens": None, "temperature": 1, "top_k": 0, "stop_token_ids": [EOS_TOKEN_ID], "logprobs": None}),
        ({"max_tokens": 9, "max_completion_tokens": 5}, {"max_tokens": 5}),
        ({"max_tokens": 5.0, "temperature": "0.5"}, {"max_tokens": 5, "temperature": 0.5}),
        ({"seed": 0}, {"seed": 0}),
        ({"seed": -1}, {"seed": 2**64 - 1}),
        ({"seed": 2**64 + 5}, {"seed": 5}),
        *(
            ({"temperature": temperature, "seed": 3}, {"temperature": 0, "seed": 0})
            for temperature in (0, 1e-4, 1e-9, 1e-45)
        ),
        ({"top_p": 1e-9}, {"temperature": 0}),
        *(({"top_k": top_k}, {"top_k": 0, "temperature": 1}) for top_k in (-1, 0, 10**30)),
        ({"top_k": 5, "top_p": 0.5, "min_p": 0.1}, {"top_k": 5, "top_p": 0.5, "min_p": 0.1}),
        ({"presence_penalty": 1, "frequency_penalty": -1}, {"presence_penalty": 1, "frequency_penalty": -1}),
        ({"repetition_penalty": 1.2, "min_tokens": 3}, {"repetition_penalty": 1.2, "min_tokens": 3}),
        ({"logit_bias": {"5": 100, "6": -100}}, {"logit_bias": {5: 100, 6: -100}}),
        ({"stop_token_ids": [9]}, {"stop_token_ids": [EOS_TOKEN_ID, 9]}),
        ({"stop_token_ids": [9], "ignore_eos": True, "max_tokens": 4}, {"stop_token_ids": [9]}),
        ({"logprobs": True}, {"logprobs": 0, "prompt_logprobs": None}),
    ],
)
def test_sampling_params_reach_engine(server, engine, fields, expected):
    assert server.post_chat(**fields).status_code == 200
    assert {name: getattr(engine.sampling_params, name) for name in expected} == expected


def test_seed_is_random_by_default(server, engine):
    assert len({(server.post_chat().status_code, engine.sampling_params.seed) for _ in range(3)}) == 3


def test_generation_config_sets_defaults_and_eos_tokens(smollm_directory, tmp_path):
    for name in ("tokenizer.json", "tokenizer_config.json"):
        shutil.copy(smollm_directory / name, tmp_path)
    config = {"eos_token_id": [9, 100], "temperature": 0.6, "top_k": 20.0, "top_p": None, "max_new_tokens": 1}
    (tmp_path / "generation_config.json").write_text(json.dumps(config))
    with run_server({"m": tmp_path}) as server:
        engine = server.engine_clients["m"]
        for eos_token_id in (2, 9, 100):
            engine.set_output(["a", eos_token_id, "b"])
            assert server.post_chat().json()["choices"][0]["message"]["content"] == "a"
        assert engine.sampling_params.temperature == 0.6
        assert engine.sampling_params.top_k == 20
        assert engine.sampling_params.top_p == 1
        assert type(engine.sampling_params.top_k) is int
        choice = server.post_chat(ignore_eos=True, max_tokens=5, top_k=-1).json()["choices"][0]
        assert choice["message"]["content"] == "atb"
        assert choice["finish_reason"] == "length"
        assert engine.sampling_params.top_k == 0


@pytest.mark.parametrize(
    ("path", "fields"),
    [
        ("/v1/chat/completions", {"messages": USER_MESSAGES}),
        ("/v1/completions", {"prompt": "hi"}),
        ("/v1/responses", {"input": "hi"}),
        ("/v1/messages", {"messages": USER_MESSAGES, "max_tokens": 5}),
    ],
)
def test_generation_config_applies_to_every_api(configured_server, path, fields):
    assert configured_server.post(path, **fields).status_code == 200
    sampling = configured_server.engine_clients["m"].sampling_params
    assert (sampling.presence_penalty, sampling.frequency_penalty) == (1.5, 0.25)
    assert sampling.logit_bias == SUPPRESSED | {303: -2.5, 304: 1.0}


def test_request_overrides_generation_config_except_suppression(configured_server):
    configured_server.post_chat(presence_penalty=0, logit_bias={"300": 100, "303": 7, "5": 1})
    sampling = configured_server.engine_clients["m"].sampling_params
    assert (sampling.presence_penalty, sampling.frequency_penalty) == (0, 0.25)
    assert sampling.logit_bias == SUPPRESSED | {303: 7, 304: 1.0, 5: 1}
