"""Tests the pooling core's scheduling on a runner whose vector for a sequence is its first token and its length."""

import random
from collections import Counter

import numpy as np
import pytest

from actors.engine.pooling.core import PoolingCore
from actors.errors import RequestError
from actors.protocol.request import EngineRequest, SamplingParams, SequenceRequest
from actors.protocol.runner import RunnerCapacity
from actors.settings import ModelSettings

MAX_NUM_TOKENS = 100
MAX_MODEL_LEN = 150
MAX_NUM_SEQS = 16
NAN_TOKEN_ID = 999


class FakeEncoderRunner:
    def __init__(self, supports_overlap):
        self.capacity = RunnerCapacity(
            0, 16, MAX_MODEL_LEN, MAX_NUM_TOKENS, 0, 1000, 4, supports_overlap, is_pooling=True
        )
        self.batches = []

    def forward(self, batch):
        self.batches.append(batch)

    def pool(self):
        batch = self.batches[-1]
        vectors = np.stack([batch.input_ids[batch.query_start_loc[:-1]], np.diff(batch.query_start_loc)], axis=1)
        return lambda: np.where(vectors == NAN_TOKEN_ID, np.nan, vectors).astype(np.float32)


def make_core(supports_overlap=False):
    runner = FakeEncoderRunner(supports_overlap)
    return PoolingCore(runner, ModelSettings(model="fake", max_num_seqs=MAX_NUM_SEQS)), runner


def add_request(core, request_id, lengths, tenant="", priority=0):
    """Every token of the request is its id."""
    sequences = [SequenceRequest([request_id] * length, SamplingParams(max_tokens=0)) for length in lengths]
    core.add_request(request_id, EngineRequest(str(request_id), sequences, tenant, priority=priority))


def count_tokens_by_request(batches):
    return Counter(np.concatenate([batch.input_ids for batch in batches]).tolist())


@pytest.mark.parametrize("supports_overlap", [False, True])
@pytest.mark.parametrize("seed", range(10))
def test_core_ends_each_request_once_within_batch_limits(seed, supports_overlap):
    generator = random.Random(seed)
    core, runner = make_core(supports_overlap)
    lengths_by_request = {}
    aborted_ids = set()
    for request_id in range(40):
        lengths = [generator.choice([1, 2, 30, 99, MAX_MODEL_LEN]) for _ in range(generator.choice([1, 3, 25]))]
        lengths_by_request[request_id] = lengths
        add_request(core, request_id, lengths, generator.choice("abc"), generator.choice([0, 0, 1]))
        for _ in range(generator.randrange(4)):
            core.step()
        if generator.random() < 0.3:
            aborted_ids.add(aborted_id := generator.randint(0, request_id))
            core.abort_request(aborted_id)
    while core.step():
        pass
    outputs, finished_ids = core.pop_outputs()
    assert sorted(finished_ids) == list(lengths_by_request)
    for request_id, output in outputs.outputs:
        expected = [request_id, lengths_by_request[request_id][output.index]]
        assert np.frombuffer(output.vector, np.float32).tolist() == expected
    output_counts = Counter(request_id for request_id, _ in outputs.outputs)
    for request_id in lengths_by_request.keys() - aborted_ids:
        assert output_counts[request_id] == len(lengths_by_request[request_id])
    for batch in runner.batches:
        num_seqs = len(batch.pooling_starts)
        assert num_seqs <= MAX_NUM_SEQS and (num_seqs == 1 or len(batch.input_ids) <= MAX_NUM_TOKENS)
    assert not core.has_unfinished_requests()


def test_scheduler_packs_requests_of_all_tenants_into_one_step():
    core, runner = make_core()
    for request_id, tenant in enumerate("aabc"):
        add_request(core, request_id, [10, 5], tenant)
    core.step()
    assert count_tokens_by_request(runner.batches) == dict.fromkeys(range(4), 15)


def test_scheduler_gives_tenants_equal_tokens_without_credit_for_idling():
    core, runner = make_core()
    add_request(core, 0, [50] * 500, "long inputs")
    for _ in range(100):
        core.step()
    add_request(core, 1, [10] * 2000, "short inputs")
    for _ in range(50):
        core.step()
    token_counts = count_tokens_by_request(runner.batches[100:])
    assert abs(token_counts[0] - token_counts[1]) <= MAX_NUM_TOKENS


def test_scheduler_runs_query_before_bulk_request_ends_and_starves_neither():
    core, runner = make_core()
    add_request(core, 0, [60] * 20)
    for request_id in range(1, 41):
        add_request(core, request_id, [60])
        core.step()
    token_counts = count_tokens_by_request(runner.batches)
    assert runner.batches[0].input_ids[0] == 1
    assert token_counts[0] == 60 * 20


def test_scheduler_runs_lower_priority_value_first():
    core, runner = make_core()
    add_request(core, 0, [60] * 3)
    add_request(core, 1, [60] * 4, priority=-1)
    while core.step():
        pass
    assert [batch.input_ids[0] for batch in runner.batches] == [1] * 4 + [0] * 3


def test_core_fails_only_request_that_is_too_long_or_not_finite():
    core, _ = make_core()
    add_request(core, 0, [5, MAX_MODEL_LEN + 1])
    add_request(core, NAN_TOKEN_ID, [5, 5])
    add_request(core, 2, [5])
    core.step()
    outputs, _ = core.pop_outputs()
    assert [(request_id, error.status) for request_id, error in outputs.failures] == [(0, 400), (NAN_TOKEN_ID, 500)]
    assert [request_id for request_id, _ in outputs.outputs] == [2]


def test_abort_step_ends_requests_and_leaves_core_usable():
    core, _ = make_core(supports_overlap=True)
    add_request(core, 0, [60] * 3)
    core.step()
    core.abort_step(RequestError("out of memory", 500))
    add_request(core, 1, [5])
    while core.step():
        pass
    outputs, finished_ids = core.pop_outputs()
    assert finished_ids == [0, 1]
    assert [request_id for request_id, _ in outputs.outputs] == [1]
