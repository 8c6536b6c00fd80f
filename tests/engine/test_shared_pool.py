"""The pool that KV blocks and recurrent states share. The fake runner checks at every step that they never alias."""

import random
from collections import Counter

import pytest

from actors.engine.kv_cache.shared_pool import SharedBlockPool
from tests.engine.fake import (
    EngineHarness,
    FakeRunner,
    generate_greedy_reference,
    make_shared_pool_options,
    make_token_ids,
    parametrize_overlap,
)


def make_harness(num_frames, blocks_per_state, supports_overlap=False, max_num_seqs=16):
    runner = FakeRunner(supports_overlap=supports_overlap, **make_shared_pool_options(num_frames, blocks_per_state))
    return EngineHarness(runner, max_num_seqs=max_num_seqs, speculation=False)


def cache_blocks(pool, block_ids):
    block_hashes = [b"%d" % block_id for block_id in block_ids]
    for block_id, block_hash in zip(block_ids, block_hashes, strict=True):
        pool.cache_block(block_id, block_hash)
    return block_hashes


@pytest.mark.parametrize("seed", range(20))
def test_shared_pool_never_aliases_blocks_and_states(seed):
    rng = random.Random(seed)
    blocks_per_frame = rng.choice([1, 3, 8])
    pool = SharedBlockPool(rng.choice([3, 12]), blocks_per_frame)
    sequences = []
    for _ in range(300):
        if sequences and rng.random() < 0.4:
            block_ids, slot = sequences.pop(rng.randrange(len(sequences)))
            pool.free_blocks(block_ids)
            pool.frames.free_blocks([slot])
        cached_ids = [block_id for block_id in range(pool.num_blocks) if b"%d" % block_id in pool]
        hit_ids = rng.sample(cached_ids, min(len(cached_ids), rng.randrange(4)))
        num_new_blocks = rng.randrange(2 * blocks_per_frame + 1)
        if pool.can_allocate_with_state(num_new_blocks, hit_ids, []):
            pool.allocate_blocks(0, hit_ids)
            [slot] = pool.frames.allocate_blocks(1)
            allocated_ids = {*hit_ids, *(block_id for block_ids, _ in sequences for block_id in block_ids)}
            new_ids = pool.allocate_blocks(num_new_blocks)
            assert len(allocated_ids | set(new_ids)) == len(allocated_ids) + num_new_blocks
            assert not any(b"%d" % block_id in pool for block_id in new_ids)
            cache_blocks(pool, new_ids[:-1])
            sequences.append((hit_ids + new_ids, slot))
        allocated_ids = {block_id for block_ids, _ in sequences for block_id in block_ids}
        slots = {slot for _, slot in sequences}
        assert len(slots) == len(sequences)
        for block_id in range(pool.num_blocks):
            if block_id in allocated_ids or b"%d" % block_id in pool:
                assert block_id // blocks_per_frame not in slots
        assert pool.num_free_blocks == pool.num_blocks - len(allocated_ids) - blocks_per_frame * len(slots)


def test_shared_pool_fills_most_used_frame_first():
    pool = SharedBlockPool(num_frames=4, blocks_per_frame=4)
    assert pool.allocate_blocks(8) == list(range(8))
    pool.free_blocks([6])
    pool.free_blocks([0, 1, 2])
    assert pool.allocate_blocks(1) == [6]


@pytest.mark.parametrize(("num_frames", "is_evicted"), [(2, False), (1, True)])
def test_shared_pool_evicts_blocks_of_referenced_frame_only_when_fragmented(num_frames, is_evicted):
    pool = SharedBlockPool(num_frames, blocks_per_frame=4)
    block_ids = pool.allocate_blocks(4)
    block_hashes = cache_blocks(pool, block_ids)
    pool.free_blocks(block_ids[2:])
    pool.allocate_blocks(1)
    assert pool.find_cached_blocks(block_hashes) == (block_ids[:3] if is_evicted else block_ids)


def test_shared_pool_evicts_snapshots_and_blocks_in_one_lru_order():
    pool = SharedBlockPool(num_frames=3, blocks_per_frame=2)
    [slot] = pool.frames.allocate_blocks(1)
    pool.frames.cache_block(slot, b"snapshot")
    block_ids = pool.allocate_blocks(4)
    first_hash, _, last_hash, _ = cache_blocks(pool, block_ids)
    pool.frames.free_blocks([slot])
    pool.free_blocks(block_ids)
    pool.allocate_blocks(1)
    assert (b"snapshot" in pool.frames, last_hash in pool) == (False, True)
    pool.frames.allocate_blocks(1)
    assert (first_hash in pool, last_hash in pool) == (True, False)


@parametrize_overlap
def test_shared_pool_runs_many_short_sequences_or_one_long_sequence(supports_overlap):
    harness = make_harness(num_frames=9, blocks_per_state=8, supports_overlap=supports_overlap)
    for _ in range(2):
        harness.runner.batches.clear()
        harness.generate(make_token_ids(2), n=12, max_tokens=2)
        assert max(len(batch.seq_lens) for batch in harness.runner.batches) == 8
        output = harness.generate(make_token_ids(200), max_tokens=56)  # all but the state's frame
        assert output.token_ids == generate_greedy_reference(make_token_ids(200), 56)
    assert harness.stats.num_preemptions == 0


def test_shared_pool_usage_counts_state_as_its_blocks():
    harness = make_harness(num_frames=10, blocks_per_state=8)
    harness.add_request(make_token_ids(13))
    harness.step()
    assert harness.core.scheduler.kv_cache.get_usage() == pytest.approx((8 + 4) / 80)


@parametrize_overlap
def test_shared_pool_serves_next_chat_turn_from_snapshot(supports_overlap):
    harness = make_harness(num_frames=6, blocks_per_state=8, supports_overlap=supports_overlap)
    history = make_token_ids(21)
    for turn, num_cached_tokens in enumerate([0, 16, 36, 56]):
        output = harness.generate(history)
        assert (output.num_cached_tokens, output.token_ids) == (
            num_cached_tokens,
            generate_greedy_reference(history, 12),
        )
        history += output.token_ids + make_token_ids(8, turn + 1)


def test_shared_pool_ignores_hit_that_can_never_fit():
    harness = make_harness(num_frames=3, blocks_per_state=8)
    harness.generate(make_token_ids(21), max_tokens=1)
    prompt = make_token_ids(21) + make_token_ids(30, 1)  # needs two frames, which leaves none for the snapshot
    output = harness.generate(prompt, max_tokens=4)
    assert (output.num_cached_tokens, output.token_ids) == (0, generate_greedy_reference(prompt, 4))


def test_fair_share_counts_states_in_shared_pool():
    harness = make_harness(num_frames=12, blocks_per_state=16, max_num_seqs=24)
    harness.add_request(make_token_ids(2), tenant="a", n=20, max_tokens=6)
    harness.step()
    harness.add_request(make_token_ids(2, 1), tenant="b", n=20, max_tokens=6)
    harness.step(2)
    scheduler = harness.core.scheduler
    table = scheduler.table
    tenants = Counter(table.sequences[row].tenant for row in table.get_running_rows().tolist())
    assert abs(tenants["a"] - tenants["b"]) <= 1
    assert scheduler._policy.get_shares().sum() == pytest.approx(scheduler.kv_cache.get_usage())
