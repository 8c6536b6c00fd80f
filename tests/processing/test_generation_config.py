"""Reading generation_config.json."""

import logging

import pytest

from actors.errors import ModelLoadError
from serve_app.processing.generation_config import GenerationDefaults


def test_generation_config_warns_of_unsupported_fields(caplog):
    config = {"no_repeat_ngram_size": 3, "num_beams": 1, "typical_p": 1.0, "top_h": None, "bad_words_ids": [[1, 2]]}
    with caplog.at_level(logging.WARNING, "headrace"):
        defaults = GenerationDefaults.from_config(config, "m")
    assert not defaults.suppressed_tokens
    (message,) = caplog.messages
    assert message.endswith("of m: no_repeat_ngram_size, multi-token entries of bad_words_ids")


@pytest.mark.parametrize("config", [{"repetition_penalty": 0}, {"temperature": "hot"}, {"suppress_tokens": 5}])
def test_generation_config_rejects_invalid_value(config):
    with pytest.raises(ModelLoadError, match=f"generation_config.json is invalid.*{next(iter(config))}"):
        GenerationDefaults.from_config(config, "m")
