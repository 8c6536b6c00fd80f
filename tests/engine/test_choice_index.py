"""A precompiled `choice` constraint through the whole engine, on a small random model."""

import json

import pytest

from actors.grammar.compiler import compile_grammar
from actors.protocol.request import GrammarSpec
from tests.engine.test_grammars import EOS, PROMPT, SAMPLING_OPTIONS, TinyModel
from tests.worker.checkpoints import save_checkpoint

CHOICES = [
    "The answer is yes, yes, yes, yes, and yes again.",
    "The answer is no",
    "The answer is not known to anyone 🫠",
    "Perhaps, if the weather holds",
]


@pytest.fixture(scope="module")
def model(smollm_directory, tmp_path_factory):
    directory = tmp_path_factory.mktemp("tiny")
    save_checkpoint(directory, tokenizer=smollm_directory)
    return TinyModel(directory)


@pytest.fixture(scope="module")
def options(model):
    grammar = compile_grammar(GrammarSpec("choice", json.dumps(CHOICES)), model.vocabulary)
    assert grammar.choice_index
    return {"grammar": grammar, "stop_token_ids": [EOS], "max_tokens": 60}


def decode_output(model, output):
    assert output.finish_reason == "stop"
    return b"".join(map(model.vocabulary.get_token_bytes, output.token_ids)).decode()


@pytest.mark.parametrize("sampling", SAMPLING_OPTIONS)
@pytest.mark.parametrize("logprobs", [None, 2])
def test_choice_output_is_the_same_with_jump_forward_and_draft_tokens(model, options, sampling, logprobs):
    baseline = model.make_engine(speculation=False)
    expected = baseline.generate(PROMPT, logprobs=logprobs, **options, **sampling)
    speculative = model.make_engine()
    actual = speculative.generate(PROMPT, logprobs=logprobs, **options, **sampling)
    assert decode_output(model, actual) in CHOICES
    assert actual.token_ids == expected.token_ids
    assert speculative.stats.num_sequence_steps < baseline.stats.num_sequence_steps


def test_choice_resumes_after_any_token(model, options):
    expected = model.make_engine().generate(PROMPT, **options, **SAMPLING_OPTIONS[1]).token_ids
    for length in range(1, len(expected)):
        actual = (
            model.make_engine().generate(PROMPT, resumed=expected[:length], **options, **SAMPLING_OPTIONS[1]).token_ids
        )
        assert actual == expected[length:]


def test_choice_completes_before_a_favored_stop_token(model, options):
    assert decode_output(model, model.make_engine().generate(PROMPT, logit_bias={EOS: 100}, **options)) in CHOICES
