"""Schemas, jump-forward tokens and drafts through the engine core, on a small random model in float32."""

import json
import threading
from types import SimpleNamespace

import jsonschema
import pytest
from tokenizers import Tokenizer

from actors.engine import structured_output
from actors.errors import RequestError
from actors.grammar.compiler import compile_grammar
from actors.grammar.matcher import GrammarBackend, GrammarMatcher
from actors.grammar.vocabulary import Vocabulary
from actors.protocol.request import GrammarSpec
from actors.settings import ModelSettings
from actors.worker.model_runner import TorchModelRunner
from tests.engine.fake import EngineHarness
from tests.worker.checkpoints import save_checkpoint
from tests.worker.families import save_family

EOS = 2
PROMPT = list(range(500, 520))
DEFAULT_CACHE_BYTES = 2**22
RECORD = {
    "type": "object",
    "properties": {
        "name": {"type": "string", "maxLength": 9},
        "kind": {"enum": ["cat", "dog"]},
        "tame": {"type": "boolean"},
    },
    "required": ["name", "tame"],
    "additionalProperties": False,
}
RECORDS = {"type": "array", "items": RECORD, "minItems": 3, "maxItems": 4}
SAMPLING_OPTIONS = [
    {},
    {"temperature": 1, "seed": 1},
    {"temperature": 0.8, "seed": 2, "top_p": 0.9, "frequency_penalty": 1},
]


class TinyModel:
    def __init__(self, directory):
        self.directory = directory
        self.vocabulary = Vocabulary(directory)
        self.matchers = GrammarBackend(directory, 49152)
        self.default_runner = self.make_runner(DEFAULT_CACHE_BYTES)

    def make_runner(self, kv_cache_bytes):
        return TorchModelRunner(
            ModelSettings(model=str(self.directory), max_num_seqs=8, kv_cache_memory_bytes=kv_cache_bytes)
        )

    def make_engine(self, runner=None, **settings):
        return EngineHarness(runner or self.default_runner, self.matchers, **settings)

    def make_options(self, schema=RECORDS):
        grammar = compile_grammar(GrammarSpec("json", json.dumps(schema)), self.vocabulary)
        return {"grammar": grammar, "stop_token_ids": [EOS], "max_tokens": 160}

    def assert_valid_json(self, output, schema=RECORDS):
        assert output.finish_reason == "stop"
        text = Tokenizer.from_file(str(self.directory / "tokenizer.json")).decode(output.token_ids)
        jsonschema.validate(json.loads(text), schema)


@pytest.fixture(scope="module")
def model(smollm_directory, tmp_path_factory):
    directory = tmp_path_factory.mktemp("tiny")
    save_checkpoint(directory, tokenizer=smollm_directory)
    return TinyModel(directory)


@pytest.mark.parametrize("family", ["qwen3.5 moe", "gemma 4 moe"])
def test_hybrid_model_supports_jump_forward_drafts_and_resume(smollm_directory, tmp_path, family):
    save_family(tmp_path, family, tokenizer=smollm_directory)
    model = TinyModel(tmp_path)
    options = model.make_options() | SAMPLING_OPTIONS[1]
    speculative_engine = model.make_engine()
    expected = model.make_engine(speculation=False).generate(PROMPT, **options)
    model.assert_valid_json(expected)
    assert speculative_engine.generate(PROMPT, **options).token_ids == expected.token_ids
    assert speculative_engine.stats.num_jump_forward_tokens > 0
    assert (
        speculative_engine.generate(PROMPT, resumed=expected.token_ids[:19], **options).token_ids
        == expected.token_ids[19:]
    )


@pytest.mark.parametrize("sampling", SAMPLING_OPTIONS)
@pytest.mark.parametrize("logprobs", [None, 2])
def test_spec_decode_changes_only_step_count(model, sampling, logprobs):
    reference_engine = model.make_engine(speculation=False)
    speculative_engine = model.make_engine()
    expected = reference_engine.generate(PROMPT, logprobs=logprobs, **model.make_options(), **sampling)
    output = speculative_engine.generate(PROMPT, logprobs=logprobs, **model.make_options(), **sampling)
    model.assert_valid_json(output)
    assert output.token_ids == expected.token_ids
    expected_logprobs = [entry.logprob for entry in expected.logprobs]
    assert [entry.logprob for entry in output.logprobs] == pytest.approx(expected_logprobs, abs=1e-4)
    assert reference_engine.stats.num_sequence_steps == len(expected.token_ids)
    assert speculative_engine.stats.num_sequence_steps < 0.8 * len(expected.token_ids)


def test_preemption_preserves_grammar_and_penalty_state(model):
    options = model.make_options() | SAMPLING_OPTIONS[2] | {"n": 4}
    large_cache = model.make_engine()
    # The CPU backend pads each head to the vector width, so a token takes 512 bytes with AVX2 and 768 with AVX-512.
    capacity = model.default_runner.capacity
    bytes_per_token = DEFAULT_CACHE_BYTES // (capacity.num_blocks * capacity.block_size)
    small_cache = model.make_engine(model.make_runner(192 * bytes_per_token))
    for engine in (large_cache, small_cache):
        engine.generate(PROMPT, **options)
    assert small_cache.stats.num_preemptions > 0
    assert small_cache.outputs == large_cache.outputs
    assert len({tuple(output.token_ids) for output in small_cache.outputs.values()}) == 4


def test_isolated_sequence_has_same_output_as_batched_sequence(model, monkeypatch):
    options = model.make_options() | SAMPLING_OPTIONS[2] | {"n": 2}
    batched_engine = model.make_engine()
    batched_engine.generate(PROMPT, **options)
    monkeypatch.setattr(structured_output, "_get_batch_time_budget", lambda num_masks: 0)
    monkeypatch.setattr(structured_output, "MAX_BATCH_OVERRUN_S", 0)
    isolated_engine = model.make_engine()
    assert isolated_engine.generate(PROMPT, **options).finish_reason == "stop"
    assert isolated_engine.outputs == batched_engine.outputs


def test_accept_token_lets_other_threads_run_with_release_gil(model):
    spec = GrammarSpec("grammar", 'root ::= "a" [0-9]{60} text\ntext ::= text text | "a"')
    matcher = model.matchers.create_matcher(compile_grammar(spec, model.vocabulary), [EOS])
    for token_id in model.vocabulary.encode(b"a" + b"0" * 60 + b"a" * 256):
        matcher.accept_token(token_id)
    accept_arguments = {"token_id": model.vocabulary.encode(b"a" * 8)[0], "release_gil": True}
    was_borrowed = False
    # The matcher is borrowed only during llguidance's call, so observing that proves that the GIL was released.
    for _ in range(50):
        thread = threading.Thread(target=matcher.accept_token, kwargs=accept_arguments)
        thread.start()
        while thread.is_alive() and not was_borrowed:
            try:
                matcher.automaton.is_error()
            except RuntimeError:
                was_borrowed = True
        thread.join()
        if was_borrowed:
            break
    assert was_borrowed
    with pytest.raises(RequestError):
        matcher.accept_token(model.vocabulary.encode(b"b")[0], release_gil=True)


def test_grammar_sequence_resumes_at_any_token(model):
    options = model.make_options(RECORD) | SAMPLING_OPTIONS[1]
    full_output = model.make_engine().generate(PROMPT, **options).token_ids
    for num_resumed in range(1, len(full_output)):
        output = model.make_engine().generate(PROMPT, resumed=full_output[:num_resumed], **options)
        assert output.token_ids == full_output[num_resumed:]


def test_grammar_overrides_stop_token_bias_and_respects_max_tokens(model):
    model.assert_valid_json(model.make_engine().generate(PROMPT, logit_bias={EOS: 100}, **model.make_options()))
    truncated = model.make_engine().generate(PROMPT, **model.make_options() | {"max_tokens": 3})
    assert (len(truncated.token_ids), truncated.finish_reason) == (3, "length")


def test_matcher_error_fails_only_its_request(model, monkeypatch):
    engine = model.make_engine()
    expected = model.make_engine().generate(PROMPT, max_tokens=40).token_ids
    failing_id = engine.add_request(PROMPT, **model.make_options())
    other = engine.add_request(PROMPT, max_tokens=40)
    engine.run_until(lambda: failing_id in engine.output_deltas)

    def raise_error(self, token_id, release_gil=False):
        raise RequestError("failed", 500)

    monkeypatch.setattr(GrammarMatcher, "accept_token", raise_error)
    engine.run_until_finished()
    assert (list(engine.failures), engine.outputs[failing_id, 0].finish_reason) == ([failing_id], None)
    assert engine.outputs[other, 0].token_ids == expected


def test_allowed_token_ids_share_batch_with_grammar(model):
    engine = model.make_engine()
    restricted_id = engine.add_request(PROMPT, allowed_token_ids=[40, 41], max_tokens=60, temperature=2)
    model.assert_valid_json(engine.generate(PROMPT, **model.make_options()))
    engine.run_until_finished()
    assert set(engine.outputs[restricted_id, 0].token_ids) <= {40, 41}


def test_ambiguous_grammar_fails_at_mask_time_limit(model, monkeypatch):
    monkeypatch.setattr("actors.engine.structured_output.MAX_MASK_CPU_TIME_S", 0.03)
    spec = GrammarSpec("grammar", "root ::= [0-9]{40} text\ntext ::= text text | [a-zA-Z ,.]")
    grammar = compile_grammar(spec, model.vocabulary)
    engine = model.make_engine()
    slow_id = engine.add_request(PROMPT, grammar=grammar, n=2, max_tokens=220, temperature=1, logit_bias={EOS: -100})
    assert len(engine.generate(PROMPT, max_tokens=100).token_ids) == 100
    assert (engine.failures[slow_id].status, engine.failures[slow_id].code) == (400, "grammar_too_complex")


def test_mask_timeout_rebuilds_matchers_and_preserves_output(model, monkeypatch):
    options = model.make_options() | SAMPLING_OPTIONS[2] | {"n": 2}
    reference_engine = model.make_engine()
    reference_engine.generate(PROMPT, **options)
    engine = model.make_engine()
    request_id = engine.add_request(PROMPT, **options)
    engine.run_until(lambda: engine.count_output_tokens(request_id) > 20)
    with monkeypatch.context() as patch:
        patch.setattr("actors.engine.structured_output.wait", lambda futures, timeout: SimpleNamespace(done=set()))
        engine.run_until(lambda: engine.stats.num_preemptions)
    engine.run_until_finished()
    for key, expected in reference_engine.outputs.items():
        assert engine.outputs[key].token_ids == expected.token_ids
