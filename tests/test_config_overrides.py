"""`hf_overrides`, from the flag to every reader of config.json."""

import json

import pytest
from transformers import AutoModelForCausalLM

from actors.checkpoint import compute_fingerprint
from actors.config_overrides import apply_overrides
from actors.settings import ModelSettings
from actors.worker.models.config_cache import read_config
from serve_app.cli.arguments import build_parser, parse_config
from serve_app.processing.text_config import ModelTextConfig
from tests.worker.checkpoints import edit_config, save_checkpoint
from tests.worker.runner_utils import assert_matches_transformers, make_random_sequences, make_runner

YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 512}
DEFAULT_ROPE = {"rope_type": "default", "rope_theta": 500.0}


@pytest.mark.parametrize("override_key", ["rope_scaling", "rope_parameters"])
@pytest.mark.parametrize(
    "stored_fields",
    [
        {"rope_parameters": DEFAULT_ROPE},
        {"rope_parameters": None, "rope_theta": 500.0, "rope_scaling": None},
        {"rope_parameters": None, "rope_theta": 500.0, "rope_scaling": {"type": "linear", "factor": 2.0}},
    ],
    ids=["current", "legacy", "legacy scaled"],
)
def test_hf_overrides_extend_context_and_keep_rope_theta(tmp_path, stored_fields, override_key):
    save_checkpoint(tmp_path, "qwen2", rope_parameters=DEFAULT_ROPE | YARN)
    model = AutoModelForCausalLM.from_pretrained(tmp_path).requires_grad_(False)
    edit_config(tmp_path, **stored_fields)
    assert read_config(tmp_path).max_position_embeddings == 512  # also fills the config cache
    runner = make_runner(tmp_path, hf_overrides={override_key: YARN})
    assert runner.model.config.max_position_embeddings == 2048
    assert_matches_transformers(runner, model, make_random_sequences(40), atol=1e-4)


@pytest.mark.parametrize("overrides", [{"rope_scaling": YARN}, {"text_config": {"rope_parameters": YARN}}], ids=str)
def test_apply_overrides_reaches_text_config(overrides):
    config = {"model_type": "outer", "text_config": {"hidden_size": 8, "rope_parameters": DEFAULT_ROPE}}
    text_config = apply_overrides(config, overrides | {"model_type": "other"})["text_config"]
    assert text_config == {"hidden_size": 8, "rope_parameters": DEFAULT_ROPE | YARN}
    assert config["text_config"]["rope_parameters"] == DEFAULT_ROPE


@pytest.mark.parametrize(
    ("stored", "overrides", "expected"),
    [
        (DEFAULT_ROPE, {"rope_theta": 9.0}, DEFAULT_ROPE | {"rope_theta": 9.0}),
        (DEFAULT_ROPE, {"rope_scaling": {"type": "linear"}}, DEFAULT_ROPE | {"rope_type": "linear"}),
        (YARN, {"rope_scaling": None}, YARN | {"rope_type": "default"}),
        (
            {"full_attention": DEFAULT_ROPE, "sliding_attention": DEFAULT_ROPE},
            {"rope_scaling": YARN},
            {"full_attention": DEFAULT_ROPE | YARN, "sliding_attention": DEFAULT_ROPE},
        ),
    ],
)
def test_apply_overrides_translates_legacy_rope_fields(stored, overrides, expected):
    assert apply_overrides({"rope_parameters": stored}, overrides) == {"rope_parameters": expected}


def test_hf_overrides_flag_parses_every_json_number():
    text = '{"rope_theta": 1e6, "rope_scaling": {"factor": 4.00, "mrope_section": [11, 10], "rope_type": "yarn"}}'
    config = parse_config(build_parser("headrace serve", None), ["model", "--hf-overrides", text])
    assert config.settings.models[0].hf_overrides == json.loads(text)


def test_hf_overrides_change_fingerprint_and_eos_tokens(smollm_directory):
    original = ModelSettings(model=str(smollm_directory))
    overridden = ModelSettings(model=str(smollm_directory), hf_overrides={"eos_token_id": 77})
    assert compute_fingerprint(original, smollm_directory) != compute_fingerprint(overridden, smollm_directory)
    assert ModelTextConfig(overridden).eos_token_ids - ModelTextConfig(original).eos_token_ids == {77}
