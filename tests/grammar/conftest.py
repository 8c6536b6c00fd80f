import json

import pytest
from tokenizers import Tokenizer, decoders, models, normalizers, pre_tokenizers, trainers

from tests.grammar.helpers import GrammarHarness


@pytest.fixture(scope="session")
def tiny_tokenizer_directory(tmp_path_factory):
    """A tokenizer of single bytes and a few merges, with which a short random walk covers all of JSON's syntax."""
    tokenizer = Tokenizer(models.BPE())
    tokenizer.normalizer = normalizers.NFC()
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        special_tokens=["<pad>", "<eos>", "<end>"], initial_alphabet=pre_tokenizers.ByteLevel.alphabet()
    )
    text = json.dumps([{"a": "b", "c": [True, None, False], "name": {"ab": 10.99}}, {"b": 1e-7, "a": ["", "\1"]}])
    tokenizer.train_from_iterator([text], trainer)
    tokenizer.add_tokens(["<think>"])
    directory = tmp_path_factory.mktemp("tokenizer")
    tokenizer.save(str(directory / "tokenizer.json"))
    (directory / "tokenizer_config.json").write_text('{"eos_token": "<eos>"}')
    return directory


@pytest.fixture(scope="session")
def tiny_harness(tiny_tokenizer_directory):
    return GrammarHarness(tiny_tokenizer_directory, 350)


@pytest.fixture(scope="session")
def smollm_harness(smollm_directory):
    return GrammarHarness(smollm_directory, 49152)
