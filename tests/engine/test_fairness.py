"""Fair sharing of the token budget, the sequence slots and the KV cache, and priorities within a tenant."""

import random
from collections import Counter

import pytest

from tests.engine.fake import (
    EngineHarness,
    FakeRunner,
    generate_greedy_reference,
    make_shared_pool_options,
    make_token_ids,
    parametrize_overlap,
)


def make_harness(max_num_seqs=8, **runner_options):
    return EngineHarness(FakeRunner(**runner_options), max_num_seqs=max_num_seqs, speculation=False)


def count_running_sequences(harness):
    table = harness.core.scheduler.table
    return Counter(table.sequences[row].tenant for row in table.get_running_rows())


def get_start_order(harness):
    return [request_id for request_id, _ in harness.outputs]


@parametrize_overlap
@pytest.mark.parametrize("tenant", ["", "other"])
@pytest.mark.parametrize("num_long_prompts", [1, 2, 30])
def test_short_prompt_starts_within_two_steps_of_long_prompts(supports_overlap, tenant, num_long_prompts):
    harness = make_harness(token_budget=16, supports_overlap=supports_overlap)
    for seed in range(num_long_prompts):
        harness.add_request(make_token_ids(200, seed))
    harness.step(3)
    short_id = harness.add_request(make_token_ids(4, 99), tenant=tenant)
    harness.step(2)
    assert get_start_order(harness) == [short_id]


def test_short_prompt_passes_long_prompt_that_waits_for_blocks():
    harness = make_harness(num_blocks=80)
    harness.add_request(make_token_ids(200, 1), max_tokens=50)
    long_id = harness.add_request(make_token_ids(200, 2))
    harness.step(6)
    for seed in range(20):
        short_id = harness.add_request(make_token_ids(4, seed + 3), max_tokens=1)
        harness.step()
        assert harness.count_output_tokens(short_id) == 1
    assert harness.count_output_tokens(long_id) == 0


def test_cached_long_prompt_is_scheduled_as_short():
    harness = make_harness(token_budget=16)
    harness.generate(make_token_ids(200), max_tokens=1)
    for seed in range(1, 4):
        harness.add_request(make_token_ids(100, seed))
    harness.step()
    request_id = harness.add_request(make_token_ids(200) + make_token_ids(3))
    harness.step()
    assert harness.count_output_tokens(request_id) == 1


@pytest.mark.parametrize("tenant", ["", "other"])
@pytest.mark.parametrize("num_blocks", [52, 256])
def test_long_prompt_does_not_starve_behind_short_prompts(tenant, num_blocks):
    harness = make_harness(token_budget=16, num_blocks=num_blocks)
    for step_index in range(60):
        if step_index == 5:
            long_id = harness.add_request(make_token_ids(200), tenant=tenant, max_tokens=1)
        for index in range(3):
            harness.add_request(make_token_ids(5, (step_index + 1) * 10 + index), max_tokens=3)
        harness.step()
    assert harness.count_output_tokens(long_id) == 1


def test_single_tenant_gets_full_token_budget_and_all_slots():
    harness = make_harness(token_budget=16)
    harness.generate(make_token_ids(3), tenant="finished", max_tokens=1)
    harness.runner.batches.clear()
    harness.add_request(make_token_ids(160, 1), tenant="a", n=20, max_tokens=30)
    harness.step(15)
    assert [len(batch.input_ids) for batch in harness.runner.batches[:10]] == [16] * 10
    assert count_running_sequences(harness) == {"a": 8}


def test_token_budget_is_shared_equally_regardless_of_request_count():
    harness = make_harness(token_budget=20)
    for seed in range(6):
        harness.add_request(make_token_ids(150, seed), tenant="a")
    request_id = harness.add_request(make_token_ids(100, 9), tenant="b")
    harness.step(10)
    assert get_start_order(harness) == [request_id]


def test_decodes_of_one_tenant_cannot_take_full_token_budget():
    harness = make_harness(token_budget=8, max_num_seqs=12)
    harness.add_request(make_token_ids(1), tenant="a", n=8, max_tokens=100)
    harness.step(5)
    request_id = harness.add_request(make_token_ids(8, 1), tenant="b")
    harness.step(5)
    assert harness.count_output_tokens(request_id) == 4


@parametrize_overlap
@pytest.mark.parametrize(
    "runner_options",
    [
        {},
        {"num_state_slots": 5},
        {"sliding_window_groups": ((8, 24),)},
        {"num_blocks": 30},
        make_shared_pool_options(8, 12),
    ],
    ids=["slots", "recurrent_states", "window_blocks", "blocks", "shared_pool"],
)
def test_preemption_frees_capacity_for_other_tenant(supports_overlap, runner_options):
    harness = make_harness(supports_overlap=supports_overlap, **runner_options)
    large_id = harness.add_request(make_token_ids(18), tenant="a", n=12, max_tokens=40)
    harness.step(12)
    request_id = harness.add_request(make_token_ids(18, 1), tenant="b", max_tokens=20)
    harness.step(2)
    assert harness.count_output_tokens(request_id) > 0
    harness.step(19)
    assert harness.outputs[request_id, 0].token_ids == generate_greedy_reference(make_token_ids(18, 1), 20)
    harness.run_until_finished()
    expected = generate_greedy_reference(make_token_ids(18), 40)
    assert [harness.outputs[large_id, index].token_ids for index in range(12)] == [expected] * 12


@pytest.mark.parametrize("seed", range(25))
def test_slots_converge_to_max_min_fair_shares_and_stay(seed):
    rng = random.Random(seed)
    max_num_seqs = rng.randint(4, 16)
    harness = make_harness(max_num_seqs, num_blocks=1024, supports_overlap=seed % 2 == 0)
    demands = {tenant: rng.randint(1, 16) for tenant in "abcd"[: rng.randint(2, 4)]}
    for tenant, num_sequences in demands.items():
        harness.add_request(make_token_ids(3), tenant=tenant, n=num_sequences, max_tokens=200)
        harness.step(rng.randrange(4))
    harness.step(3)
    counts = count_running_sequences(harness)
    assert counts.total() == min(max_num_seqs, sum(demands.values()))
    for tenant, num_sequences in demands.items():
        assert counts[tenant] >= min(num_sequences, max(counts.values()) - 1)
    num_preemptions = harness.stats.num_preemptions
    harness.step(15)
    assert harness.stats.num_preemptions == num_preemptions


@pytest.mark.parametrize("seed", range(25))
def test_light_tenant_is_not_delayed_by_random_heavy_load(seed):
    rng = random.Random(seed)
    harness = make_harness(token_budget=32, num_blocks=rng.choice([80, 300]), supports_overlap=seed % 2 == 0)
    for _ in range(3):
        for _ in range(rng.randint(1, 6)):
            prompt = make_token_ids(rng.choice([2, 30, 120]), rng.random())
            options = {"n": rng.choice([1, 9]), "max_tokens": rng.choice([2, 60]), "priority": rng.choice([-5, 0])}
            harness.add_request(prompt, tenant=rng.choice("ab"), **options)
            harness.step(rng.randrange(4))
        request_id = harness.add_request(make_token_ids(3, rng.random()), tenant="light", max_tokens=6)
        harness.step(2)
        assert harness.count_output_tokens(request_id) > 0
        harness.step(5)
        assert harness.count_output_tokens(request_id) == 6


def test_priority_orders_waiting_requests_lowest_first():
    harness = make_harness(max_num_seqs=1)
    priorities = [0, 5, -1, 0, -7]
    for index, priority in enumerate(priorities):
        harness.add_request(make_token_ids(20 - index, index), priority=priority, max_tokens=2)
    harness.run_until_finished()
    assert get_start_order(harness) == [5, 3, 1, 4, 2]


def test_priority_selects_preemption_victim():
    harness = make_harness(num_blocks=16)
    older_id = harness.add_request(make_token_ids(10, 1), priority=1, max_tokens=40)
    harness.step()
    urgent_id = harness.add_request(make_token_ids(10, 2), max_tokens=40)
    harness.run_until_finished()
    assert harness.stats.num_preemptions == 1
    assert harness.finished_request_ids == [urgent_id, older_id]


@parametrize_overlap
@pytest.mark.parametrize("tenant", ["", "other"])
@pytest.mark.parametrize(("max_num_seqs", "num_blocks"), [(2, 256), (8, 88)], ids=["slots", "blocks"])
def test_short_prompt_preempts_long_prefill_at_full_capacity(supports_overlap, tenant, max_num_seqs, num_blocks):
    harness = make_harness(max_num_seqs, num_blocks=num_blocks, token_budget=16, supports_overlap=supports_overlap)
    prompts = [make_token_ids(length, length) for length in (200, 150, 199)]
    long_ids = [harness.add_request(prompt, max_tokens=2) for prompt in prompts]
    harness.step(3)
    short_id = harness.add_request(make_token_ids(4, 99), tenant=tenant)
    harness.step(2)
    assert get_start_order(harness) == [short_id]
    harness.run_until_finished()
    assert get_start_order(harness)[1] == long_ids[0]
    for request_id, prompt in zip(long_ids, prompts, strict=True):
        assert harness.outputs[request_id, 0].token_ids == generate_greedy_reference(prompt, 2)


def test_short_prompt_does_not_preempt_prefill_of_higher_priority():
    harness = make_harness(max_num_seqs=2, token_budget=16)
    for length in (200, 100):
        harness.add_request(make_token_ids(length, length), priority=-1)
    harness.step(3)
    harness.add_request(make_token_ids(4, 99))
    harness.run_until_finished()
    assert harness.stats.num_preemptions == 0


@pytest.mark.parametrize("seed", range(25))
def test_short_prompt_starts_within_two_steps_of_long_prompts_that_exceed_kv_cache(seed):
    rng = random.Random(seed)
    harness = make_harness(32, token_budget=32, num_blocks=rng.randint(70, 150), supports_overlap=seed % 2 == 0)
    pool = harness.core.scheduler.kv_cache.full_attention.pool
    for _ in range(8):
        harness.add_request(make_token_ids(rng.randint(100, 220), rng.random()), max_tokens=rng.choice([1, 20]))
    for _ in range(20):
        harness.step(rng.randrange(4))
        short_id = harness.add_request(make_token_ids(4, rng.random()), max_tokens=1)
        free_block_counts = [pool.num_free_blocks]
        for _ in range(2):
            harness.step()
            free_block_counts.append(pool.num_free_blocks)
        # Decodes and the oldest prefill are not preempted, even if they have every block.
        assert harness.count_output_tokens(short_id) == 1 or 0 in free_block_counts
        while short_id not in harness.finished_request_ids:
            harness.step()
    harness.run_until_finished()


@parametrize_overlap
@pytest.mark.parametrize(("decode_tenant", "is_charged"), [("other", True), ("", False)])
def test_prefill_is_charged_for_context_while_another_tenant_decodes(supports_overlap, decode_tenant, is_charged):
    runner = FakeRunner(token_budget=32, supports_overlap=supports_overlap, attention_parity_len=50)
    harness = EngineHarness(runner, speculation=False)
    harness.add_request(make_token_ids(4, 99), tenant=decode_tenant, max_tokens=100)
    prompt = make_token_ids(200, 0)
    long_id = harness.add_request(prompt, max_tokens=2)
    harness.run_until_finished()
    assert harness.outputs[long_id, 0].token_ids == generate_greedy_reference(prompt, 2)
    num_prefill_steps = sum(count > 2 for count in harness.stats.batch_token_counts)
    # A token costs 3 on average, and 31 tokens of the budget are left in each step.
    assert num_prefill_steps in (range(16, 21) if is_charged else [7])
