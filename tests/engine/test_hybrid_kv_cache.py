"""The caches of sliding-window and recurrent layers, whose contents the fake runner checks at every step."""

import pytest

from actors.errors import RequestError
from actors.protocol.runner import StateIndices
from tests.engine.fake import EngineHarness, FakeRunner, generate_greedy_reference, make_token_ids, parametrize_overlap

SLIDING = {"sliding_window_groups": ((10, 64),)}
RECURRENT = {"num_state_slots": 16}


@parametrize_overlap
def test_sliding_window_bounds_allocated_blocks(supports_overlap):
    harness = EngineHarness(FakeRunner(token_budget=8, supports_overlap=supports_overlap, **SLIDING))
    request_id = harness.add_request(make_token_ids(100), max_tokens=150)
    allocated_counts = []
    pool = harness.core.scheduler.kv_cache.sliding_windows[0].pool
    while harness.core.has_unfinished_requests():
        harness.step()
        allocated_counts.append(pool.num_blocks - pool.num_free_blocks)
    assert max(allocated_counts) <= 5  # the window and a step's tokens
    assert harness.outputs[request_id, 0].token_ids == generate_greedy_reference(make_token_ids(100), 150)


def test_sliding_window_preempts_when_pool_is_exhausted():
    harness = EngineHarness(FakeRunner(token_budget=8, sliding_window_groups=((20, 12),)))
    request_ids = [harness.add_request(make_token_ids(3, seed), max_tokens=60) for seed in range(4)]
    harness.run_until_finished()
    assert harness.stats.num_preemptions > 0
    assert [harness.outputs[request_id, 0].token_ids for request_id in request_ids] == [
        generate_greedy_reference(make_token_ids(3, seed), 60) for seed in range(4)
    ]


def test_sliding_window_cache_hit_needs_only_last_window():
    harness = EngineHarness(FakeRunner(token_budget=8, sliding_window_groups=((10, 8),)))
    harness.generate(make_token_ids(101), max_tokens=1)
    assert harness.generate(make_token_ids(101) + make_token_ids(2), max_tokens=1).num_cached_tokens == 100
    assert harness.generate(make_token_ids(50)).num_cached_tokens == 0  # the blocks of that window have been evicted


@parametrize_overlap
def test_recurrent_state_snapshot_serves_next_chat_turn(supports_overlap):
    harness = EngineHarness(FakeRunner(supports_overlap=supports_overlap, **RECURRENT))
    history = make_token_ids(21)
    generation_prompt = [60, 61]
    for turn, num_cached_tokens in enumerate([0, 16, 36, 56]):
        output = harness.generate(history + generation_prompt)
        assert (output.num_cached_tokens, output.token_ids) == (
            num_cached_tokens,
            generate_greedy_reference(history + generation_prompt, 12),
        )
        history += output.token_ids + make_token_ids(8, turn + 1)


def test_recurrent_state_snapshots_common_prefix_and_prompt_end():
    harness = EngineHarness(FakeRunner(**RECURRENT))
    prompts = [make_token_ids(40) + make_token_ids(21, seed) for seed in (1, 2, 3, 2)]
    assert [harness.generate(prompt).num_cached_tokens for prompt in prompts] == [0, 0, 40, 56]


@pytest.mark.parametrize("layers", [SLIDING, RECURRENT], ids=["sliding", "recurrent"])
def test_parallel_sampling_computes_prompt_once(layers):
    harness = EngineHarness(FakeRunner(**layers))
    harness.generate(make_token_ids(45), n=4, max_tokens=1)
    assert harness.runner.count_computed_tokens() <= 45 + 3 * 5


def test_recurrent_state_snapshot_needs_no_extra_step():
    harness = EngineHarness(FakeRunner(**RECURRENT))
    harness.generate(make_token_ids(45), max_tokens=1)
    [batch] = harness.runner.batches
    [indices] = map(StateIndices._make, batch.state_indices)
    assert (indices.snapshot_token_count, indices.output_token_count) == (40, 45)


@parametrize_overlap
def test_recurrent_state_excludes_draft_tokens(supports_overlap):
    harness = EngineHarness(FakeRunner(supports_overlap=supports_overlap, **RECURRENT))
    assert harness.generate(make_token_ids(9), max_tokens=200).token_ids == generate_greedy_reference(
        make_token_ids(9), 200
    )
    assert 0 < harness.stats.num_accepted_tokens < harness.stats.num_draft_tokens
    assert len(harness.runner.batches) < 170


def test_recurrent_state_slots_limit_running_sequences():
    harness = EngineHarness(FakeRunner(num_state_slots=3))
    harness.generate(make_token_ids(3), n=7)
    assert max(len(batch.seq_lens) for batch in harness.runner.batches) == 3


@parametrize_overlap
def test_failed_step_resets_snapshots_and_window_blocks(supports_overlap):
    harness = EngineHarness(FakeRunner(supports_overlap=supports_overlap, **SLIDING, **RECURRENT))
    harness.add_request(make_token_ids(30))
    harness.runner.injected_error = MemoryError()
    with pytest.raises(MemoryError):
        harness.step()
    harness.core.abort_step(RequestError("out of memory", 500))
    assert [harness.generate(make_token_ids(30)).num_cached_tokens for _ in range(2)] == [0, 24]
