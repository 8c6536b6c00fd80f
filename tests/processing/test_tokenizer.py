"""Loading a tokenizer."""

import json

import pytest
from transformers import PreTrainedTokenizerFast

from serve_app.processing.tokenizer import Tokenizer
from tests.tokenizer_files import get_tokenizer_directory


@pytest.mark.parametrize(
    ("name", "config", "expects_fix"),
    [
        ("tekken", {"model_type": "mistral3", "transformers_version": "4.50.0"}, True),
        ("tekken", {"model_type": "mistral", "transformers_version": "5.1.0"}, True),
        ("tekken", {}, True),
        ("tekken", {"model_type": "llama"}, False),
        ("qwen3", {"model_type": "mistral"}, False),
        ("mistral", {"model_type": "mistral"}, False),
    ],
)
def test_tokenizer_applies_mistrals_pattern_only_to_tekken(name, config, expects_fix, tmp_path):
    text = "'The' verbs:\n'delete' and 'select'"
    original_directory = get_tokenizer_directory(name)
    original_ids = PreTrainedTokenizerFast.from_pretrained(original_directory, fix_mistral_regex=False).encode(text)
    fixed_ids = PreTrainedTokenizerFast.from_pretrained(original_directory, fix_mistral_regex=True).encode(text)
    assert (fixed_ids != original_ids) == (name == "tekken")
    for file_name in ("tokenizer.json", "tokenizer_config.json"):
        (tmp_path / file_name).symlink_to(original_directory / file_name)
    (tmp_path / "config.json").write_text(json.dumps(config))
    tokenizer = Tokenizer(tmp_path)
    assert tokenizer.encode(text) == tokenizer.hf.encode(text) == (fixed_ids if expects_fix else original_ids)
