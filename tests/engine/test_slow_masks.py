"""A slow grammar mask delays only its own sequence. The fake matchers make masks slow on demand."""

import random
import threading
import time
from types import SimpleNamespace

import numpy as np
import pytest

from actors.engine import structured_output
from actors.errors import RequestError
from actors.protocol.request import CompiledGrammar
from actors.protocol.runner import DrafterSpec
from tests.engine.fake import TIMEOUT_S, VOCAB_SIZE, EngineHarness, FakeRunner, make_token_ids, parametrize_overlap

FAST_GRAMMAR = CompiledGrammar("fast")
SLOW_GRAMMAR = CompiledGrammar("slow")
PROMPT = make_token_ids(9)


class FakeMatcher:
    """Allows a third of the vocabulary, depending on all consumed tokens."""

    is_finished = False

    def __init__(self, grammar):
        self.is_slow = grammar == SLOW_GRAMMAR
        self.token_ids = []

    def compute_mask(self, draft_token_ids):
        is_allowed = (
            np.arange(VOCAB_SIZE) % 3
            == (sum(self.token_ids + draft_token_ids) + len(self.token_ids + draft_token_ids)) % 3
        )
        return np.packbits(is_allowed, bitorder="little").view(np.int32)

    def accept_token(self, token_id, release_gil=False):
        assert np.unpackbits(self.compute_mask([]).view(np.uint8), bitorder="little")[token_id]
        self.token_ids.append(token_id)

    def get_jump_forward_tokens(self):
        return []

    def propose_draft(self, min_probability):
        return []

    def count_valid_tokens(self, token_ids):
        return len(token_ids)


class FakeGrammarBackend:
    """Each mask of `SLOW_GRAMMAR` calls `on_slow_mask`, which returns its simulated duration or blocks."""

    num_threads = 1

    def __init__(self):
        self.on_slow_mask = lambda matcher: 0
        self.batch_sizes = []
        self._thread_state = threading.local()

    def get_thread_time(self):
        return getattr(self._thread_state, "elapsed_s", 0)

    def create_matcher(self, grammar, stop_token_ids):
        return FakeMatcher(grammar)

    def replace_executor(self):
        pass

    def fill_bitmasks(self, items):
        self.batch_sizes.append(len(items))
        masks = []
        for matcher, draft_token_ids in items:
            if matcher.is_slow:
                self._thread_state.elapsed_s = self.get_thread_time() + self.on_slow_mask(matcher)
            masks += [matcher.compute_mask(draft_token_ids[:length]) for length in range(len(draft_token_ids) + 1)]
        return np.array(masks)


@pytest.fixture
def matchers(monkeypatch):
    matchers = FakeGrammarBackend()
    fake_time = SimpleNamespace(perf_counter=matchers.get_thread_time, thread_time=matchers.get_thread_time)
    monkeypatch.setattr(structured_output, "time", fake_time)
    monkeypatch.setattr(structured_output, "BATCH_TIMEOUT_S", TIMEOUT_S)
    return matchers


def generate_reference(**options):
    return EngineHarness(matchers=FakeGrammarBackend(), speculation=False).generate(PROMPT, **options)


def test_fast_masks_use_one_batched_call_per_step(matchers):
    harness = EngineHarness(matchers=matchers, speculation=False)
    harness.generate(PROMPT, grammar=FAST_GRAMMAR, n=4, max_tokens=50)
    assert matchers.batch_sizes == [len(batch.logits_indices) for batch in harness.runner.batches]


@parametrize_overlap
@pytest.mark.parametrize("layer_options", [{}, {"num_state_slots": 8}], ids=["attention", "recurrent"])
@pytest.mark.parametrize("onset", ["gradual", "sudden"])
def test_stalled_mask_delays_only_its_own_sequence(matchers, monkeypatch, supports_overlap, layer_options, onset):
    release_event = threading.Event()

    def stall_at_sixth_token(matcher):
        if len(matcher.token_ids) >= 5:
            release_event.wait(TIMEOUT_S)
        return 0.1 if onset == "gradual" else 0

    matchers.on_slow_mask = stall_at_sixth_token
    if onset == "sudden":
        monkeypatch.setattr(structured_output, "BATCH_TIMEOUT_S", 0.05)
    harness = EngineHarness(FakeRunner(supports_overlap=supports_overlap, **layer_options), matchers, speculation=False)
    options = {"max_tokens": 100, "temperature": 1.0}
    grammars = [SLOW_GRAMMAR, FAST_GRAMMAR, None]
    slow_id, fast_id, unconstrained_id = (
        harness.add_request(PROMPT, grammar=grammar, **options) for grammar in grammars
    )
    try:
        harness.run_until(lambda: {fast_id, unconstrained_id} <= set(harness.finished_request_ids))
        harness.run_until(lambda: harness.count_output_tokens(slow_id) == 5)
    finally:
        release_event.set()
    harness.run_until_finished()
    for request_id, grammar in enumerate(grammars, start=1):
        assert harness.outputs[request_id, 0].token_ids == generate_reference(grammar=grammar, **options).token_ids


def test_mask_over_cpu_time_limit_fails_only_its_request(matchers):
    matchers.on_slow_mask = lambda matcher: 0.3 * len(matcher.token_ids)
    harness = EngineHarness(matchers=matchers, speculation=False)
    slow_id = harness.add_request(PROMPT, grammar=SLOW_GRAMMAR, n=2)
    output = harness.generate(PROMPT, grammar=FAST_GRAMMAR, max_tokens=40)
    assert output.token_ids == generate_reference(grammar=FAST_GRAMMAR, max_tokens=40).token_ids
    error = harness.failures[slow_id]
    assert (error.status, error.code) == (400, "grammar_too_complex")
    assert "1.20 s of CPU time, and the limit is 1 s" in error.message


def test_isolated_sequences_return_to_batched_call(matchers):
    matchers.on_slow_mask = lambda matcher: 0.1 if len(matcher.token_ids) < 3 else 0
    harness = EngineHarness(matchers=matchers, speculation=False)
    request_id = harness.add_request(PROMPT, grammar=SLOW_GRAMMAR, n=2, max_tokens=240)
    harness.run_until(lambda: harness.count_output_tokens(request_id) > 3 and matchers.batch_sizes[-1] == 2)
    assert matchers.batch_sizes.count(1) >= 4


@pytest.mark.parametrize("seed", range(12))
def test_mask_isolation_preserves_output_under_preemption_and_aborts(matchers, monkeypatch, seed):
    rng = random.Random(seed)
    mask_rng = random.Random(seed)

    def delay_randomly(matcher):
        if mask_rng.random() < 0.05:
            time.sleep(0.02)
        return mask_rng.choice([0, 0, 0.04])

    matchers.on_slow_mask = delay_randomly
    monkeypatch.setattr(structured_output, "BATCH_TIMEOUT_S", 0.002)
    runner = FakeRunner(
        num_blocks=rng.choice([14, 100]),
        supports_overlap=seed % 2 == 0,
        num_state_slots=rng.choice([0, 6]),
        drafter=DrafterSpec(4, 3, True) if seed % 4 > 1 else None,
    )
    harness = EngineHarness(runner, matchers, max_num_seqs=4)
    requests = {}
    for index in range(8):
        grammar = rng.choice([None, FAST_GRAMMAR, SLOW_GRAMMAR])
        options = {"grammar": grammar, "seed": index, "temperature": 1.0, "max_tokens": 20, "prompt_logprobs": 1}
        requests[harness.add_request(PROMPT, tenant=rng.choice("ab"), **options)] = options
        harness.step(rng.randrange(6))
    aborted_id = rng.choice(list(requests))
    harness.core.abort_request(aborted_id)
    del requests[aborted_id]
    harness.run_until_finished()
    assert not harness.failures
    monkeypatch.setattr(structured_output, "BATCH_TIMEOUT_S", TIMEOUT_S)
    for request_id, options in requests.items():
        assert harness.outputs[request_id, 0] == generate_reference(**options)


@parametrize_overlap
@pytest.mark.parametrize(
    ("max_tokens", "outcome", "expected_finish_reason"),
    [(6, "continue", "length"), (6, "finish", "stop"), (20, "finish", "stop"), (20, "fail", None)],
)
def test_stalled_token_acceptance_delays_only_its_own_sequence(
    matchers, monkeypatch, supports_overlap, max_tokens, outcome, expected_finish_reason
):
    expected = generate_reference(grammar=FAST_GRAMMAR, max_tokens=6).token_ids
    release_event = threading.Event()
    accept_token = FakeMatcher.accept_token

    def stall_at_sixth_token(matcher, token_id, release_gil=False):
        accept_token(matcher, token_id)
        if len(matcher.token_ids) == 6:
            assert release_gil and threading.current_thread() is not threading.main_thread()
            release_event.wait(TIMEOUT_S)
            matcher.is_finished = outcome == "finish"
            if outcome == "fail":
                raise RequestError("dead end")

    monkeypatch.setattr(FakeMatcher, "accept_token", stall_at_sixth_token)
    matchers.on_slow_mask = lambda matcher: 0.1
    harness = EngineHarness(FakeRunner(supports_overlap=supports_overlap), matchers)
    slow_id = harness.add_request(PROMPT, grammar=SLOW_GRAMMAR, max_tokens=max_tokens)
    try:
        harness.run_until(lambda: harness.count_output_tokens(slow_id) == 5)
        other_id = harness.add_request(PROMPT, max_tokens=40)
        harness.run_until(lambda: other_id in harness.finished_request_ids)
        assert harness.count_output_tokens(slow_id) == 5
    finally:
        release_event.set()
    harness.run_until_finished()
    output = harness.outputs[slow_id, 0]
    assert output.finish_reason == expected_finish_reason
    if outcome == "fail":
        assert harness.failures[slow_id].message == "dead end"
    else:
        assert output.token_ids == expected
