import random

import numpy as np
import pytest

from actors.common.math_utils import ceil_div
from actors.errors import RequestError
from actors.protocol.request import ExtraCacheKey, ThinkingBudget
from actors.protocol.runner import DrafterSpec, get_max_window_blocks
from tests.engine.fake import (
    VOCAB_SIZE,
    EngineHarness,
    FakeRunner,
    compute_fake_logits,
    generate_greedy_reference,
    make_shared_pool_options,
    make_token_ids,
    parametrize_overlap,
)


def make_random_request(rng):
    prompt = make_token_ids(rng.choice([0, 8, 21]), rng.randrange(2)) + make_token_ids(rng.randint(1, 20), rng.random())
    options = {"max_tokens": rng.choice([0, 1, 7, 30]), "seed": rng.randrange(3), "n": rng.choice([1, 1, 2])}
    optional = {
        "temperature": 2.0,
        "frequency_penalty": 0.7,
        "repetition_penalty": 1.3,
        "logit_bias": {3: 2.0},
        "min_tokens": 5,
        "stop_token_ids": [1, 2, 3],
        "logprobs": rng.randrange(3),
        "prompt_logprobs": rng.randrange(3),
    }
    return prompt, options | {name: value for name, value in optional.items() if rng.random() < 0.3}


def make_random_layer_options(rng, token_budget):
    """Choose pool sizes from the minimum that a runner allows to ample."""
    min_blocks = {
        window: get_max_window_blocks(window, 4) + token_budget // 4
        for window in rng.sample([1, 3, 8, 13], rng.randrange(3))
    }
    windows = tuple((window, blocks + rng.choice([0, 6, 100])) for window, blocks in min_blocks.items())
    return {"sliding_window_groups": windows, "num_state_slots": rng.choice([0, 0, 2, 5, 30])}


@pytest.mark.parametrize("seed", range(90))
def test_engine_output_is_independent_of_scheduling(seed):
    rng = random.Random(seed)
    token_budget = rng.choice([5, 16, 64])
    layers = make_random_layer_options(rng, token_budget) if seed % 3 else {}
    layers["attention_parity_len"] = 3 if seed % 5 < 2 else 0
    runner = FakeRunner(
        num_blocks=rng.choice([19, 30, 200]), token_budget=token_budget, supports_overlap=seed % 2 == 0, **layers
    )
    assert_output_is_independent_of_scheduling(runner, rng)


@pytest.mark.parametrize("seed", range(30))
def test_engine_output_is_independent_of_scheduling_with_shared_pool(seed):
    rng = random.Random(seed)
    blocks_per_state = rng.choice([1, 3, 5, 8])
    min_num_frames = ceil_div(19, blocks_per_state) + 1
    pool_options = make_shared_pool_options(min_num_frames + rng.choice([0, 2, 6, 30]), blocks_per_state)
    runner = FakeRunner(token_budget=rng.choice([5, 16, 64]), supports_overlap=seed % 2 == 0, **pool_options)
    assert_output_is_independent_of_scheduling(runner, rng)


@pytest.mark.parametrize("seed", range(40))
def test_engine_output_is_independent_of_scheduling_with_drafter(seed):
    rng = random.Random(seed)
    token_budget = rng.choice([5, 16, 64])
    runner = FakeRunner(
        num_blocks=rng.choice([19, 30, 200]),
        max_model_len=rng.choice([72, 76]),
        token_budget=token_budget,
        supports_overlap=seed % 2 == 0,
        drafter=rng.choice(
            [
                DrafterSpec(4, 3, True),
                DrafterSpec(6, 7, False, query_len=7),
                DrafterSpec(3, 0, False, needs_every_step=False),
            ]
        ),
        draft_accuracy=rng.choice([0.5, 0.9]),
        has_confidences=rng.random() < 0.5,
        max_num_draft_tokens=rng.choice([5, 100]),
        **(make_random_layer_options(rng, token_budget) if seed % 3 else {}),
    )
    assert_output_is_independent_of_scheduling(runner, rng)


def assert_output_is_independent_of_scheduling(runner, rng):
    batched_engine = EngineHarness(
        runner,
        speculation=rng.random() < 0.7 or runner.capacity.drafter is not None,
        enable_prefix_caching=rng.random() < 0.8,
        max_num_seqs=rng.choice([3, 8]),
    )
    requests = {}
    tenants = "abcd"[: rng.randint(1, 4)]
    for _ in range(14):
        prompt, options = make_random_request(rng)
        request_id = batched_engine.add_request(
            prompt, tenant=rng.choice(tenants), priority=rng.choice([0, 0, -1, 1]), **options
        )
        requests[request_id] = (prompt, options)
        batched_engine.step(rng.randrange(5))
        if rng.random() < 0.2:
            victim = rng.choice(list(requests))
            batched_engine.core.abort_request(victim)
            del requests[victim]
    batched_engine.run_until_finished()
    for request_id, (prompt, options) in requests.items():
        reference_engine = EngineHarness(speculation=False, enable_prefix_caching=False)
        reference_engine.generate(prompt, **options)
        for index in range(options["n"]):
            batched_engine.outputs[request_id, index].num_cached_tokens = 0
            assert batched_engine.outputs[request_id, index] == reference_engine.outputs[1, index]


@parametrize_overlap
def test_greedy_sampling_matches_reference(supports_overlap):
    output = EngineHarness(FakeRunner(token_budget=8, supports_overlap=supports_overlap)).generate(
        make_token_ids(30), max_tokens=40
    )
    assert (output.token_ids, output.finish_reason) == (generate_greedy_reference(make_token_ids(30), 40), "length")


@parametrize_overlap
def test_preemption_preserves_output(supports_overlap):
    harness = EngineHarness(FakeRunner(num_blocks=20, supports_overlap=supports_overlap))
    request_ids = [harness.add_request(make_token_ids(10, seed), max_tokens=40) for seed in range(4)]
    harness.run_until_finished()
    assert harness.stats.num_preemptions > 0
    assert [harness.outputs[request_id, 0].token_ids for request_id in request_ids] == [
        generate_greedy_reference(make_token_ids(10, seed), 40) for seed in range(4)
    ]
    assert (harness.stats.num_prompt_tokens, harness.stats.num_generated_tokens) == (40, 160)


def test_overlap_launches_step_before_reading_previous_token():
    harness = EngineHarness(FakeRunner(supports_overlap=True), speculation=False)
    harness.generate(make_token_ids(6), max_tokens=5)
    assert [batch.input_ids.tolist() for batch in harness.runner.batches[1:]] == [[-1]] * 4


@parametrize_overlap
def test_stop_token_finishes_sequence(supports_overlap):
    tokens = generate_greedy_reference(make_token_ids(9), 12)
    stop = tokens[3]
    output = EngineHarness(FakeRunner(supports_overlap=supports_overlap)).generate(
        make_token_ids(9), stop_token_ids=[stop]
    )
    assert (output.token_ids, output.finish_reason) == (tokens[: tokens.index(stop) + 1], "stop")


@pytest.mark.parametrize(("length", "num_cached_tokens"), [(3, 0), (4, 0), (5, 4), (8, 4), (9, 8), (40, 36)])
def test_prefix_cache_hit_matches_uncached_output(length, num_cached_tokens):
    harness = EngineHarness()
    uncached = harness.generate(make_token_ids(length), max_tokens=1)
    computed = len(harness.runner.batches)
    cache_hit = harness.generate(make_token_ids(length), max_tokens=1)
    assert (cache_hit.token_ids, uncached.num_cached_tokens, cache_hit.num_cached_tokens) == (
        uncached.token_ids,
        0,
        num_cached_tokens,
    )
    assert len(harness.runner.batches[computed].input_ids) == length - num_cached_tokens


def test_prefix_cache_includes_output_tokens():
    harness = EngineHarness()
    history = make_token_ids(10) + harness.generate(make_token_ids(10), max_tokens=30).token_ids + make_token_ids(3)
    output = harness.generate(history)
    assert (output.num_cached_tokens, output.token_ids) == (36, generate_greedy_reference(history, 12))


def test_prefix_cache_misses_for_other_prefix_or_tenant():
    harness = EngineHarness()
    harness.generate(make_token_ids(4, 1) + make_token_ids(9))
    assert harness.generate(make_token_ids(4, 2) + make_token_ids(9)).num_cached_tokens == 0
    assert harness.generate(make_token_ids(4, 1) + make_token_ids(9), tenant="other").num_cached_tokens == 0


@parametrize_overlap
def test_prefix_cache_keeps_only_computed_blocks_after_abort(supports_overlap):
    harness = EngineHarness(FakeRunner(token_budget=10, supports_overlap=supports_overlap))
    request_id = harness.add_request(make_token_ids(60))
    harness.step(2)
    harness.core.abort_request(request_id)
    output = harness.generate(make_token_ids(60))
    assert (output.num_cached_tokens, output.token_ids) == (20, generate_greedy_reference(make_token_ids(60), 12))


def test_prefix_cache_recomputes_prefix_evicted_while_waiting():
    harness = EngineHarness(FakeRunner(num_blocks=16), max_num_seqs=1)
    harness.generate(make_token_ids(30))
    harness.add_request(make_token_ids(50, 1))
    output = harness.generate(make_token_ids(30))
    assert (output.num_cached_tokens, output.token_ids) == (0, generate_greedy_reference(make_token_ids(30), 12))


def test_parallel_sampling_computes_prompt_once():
    harness = EngineHarness(FakeRunner(token_budget=32))
    harness.generate(make_token_ids(101), n=4, max_tokens=1)
    assert sum(len(batch.input_ids) for batch in harness.runner.batches) == 101 + 3


def test_scheduler_batches_requests_without_max_tokens():
    harness = EngineHarness(FakeRunner(num_blocks=64, max_model_len=256), speculation=False)
    request_ids = [harness.add_request(make_token_ids(5, seed), max_tokens=None) for seed in range(8)]
    harness.step(3)
    assert len(harness.runner.batches[-1].logits_indices) == 8
    harness.run_until_finished()
    assert {
        (len(harness.outputs[request_id, 0].token_ids), harness.outputs[request_id, 0].finish_reason)
        for request_id in request_ids
    } == {(251, "length")}


def test_add_request_rejects_request_over_context_length():
    harness = EngineHarness(FakeRunner(num_blocks=16, max_model_len=64))
    long_prompt = harness.add_request(make_token_ids(100))
    long_output = harness.add_request(make_token_ids(10), max_tokens=55)
    assert len(harness.generate(make_token_ids(10), max_tokens=54).token_ids) == 54
    assert [harness.failures[request_id].code for request_id in (long_prompt, long_output)] == [
        "context_length_exceeded"
    ] * 2


def test_chunked_prefill_does_not_block_decodes_or_short_prompts():
    harness = EngineHarness(FakeRunner(token_budget=16), speculation=False)
    stream = harness.add_request(make_token_ids(3), max_tokens=50)
    harness.step()
    long = harness.add_request(make_token_ids(200, 1), n=2)
    short = harness.add_request(make_token_ids(4, 2))
    harness.step(5)
    assert len(harness.outputs[stream, 0].token_ids) == 6
    assert len(harness.outputs[short, 0].token_ids) == 5
    assert (long, 0) not in harness.outputs


def test_scheduler_admits_other_tenant_before_queued_requests():
    harness = EngineHarness(max_num_seqs=2, speculation=False)
    for seed in range(20):
        harness.add_request(make_token_ids(4, seed), tenant="flood", max_tokens=3 + seed)
    harness.step()
    other = harness.add_request(make_token_ids(4), tenant="other")
    harness.step(3)
    assert {request_id for request_id, _ in harness.outputs} == {1, 2, other}


@pytest.mark.parametrize("max_tokens", [0, 1])
def test_prompt_logprobs_are_complete_with_chunking_and_prefix_cache(max_tokens):
    harness = EngineHarness(FakeRunner(token_budget=8))
    prompt = make_token_ids(30)
    logits = [compute_fake_logits(prompt[:end]) for end in range(1, 30)]
    expected = [row[token] - np.logaddexp.reduce(row) for row, token in zip(logits, prompt[1:], strict=True)]
    for _ in range(2):
        output = harness.generate(prompt, max_tokens=max_tokens, prompt_logprobs=1)
        assert [entry.logprob for entry in output.prompt_logprobs] == pytest.approx(expected)
        assert [entry.top_token_ids for entry in output.prompt_logprobs] == [[row.argmax()] for row in logits]
        assert (len(output.token_ids), output.finish_reason) == (max_tokens, "length")


def test_resumed_sequence_matches_uninterrupted_output():
    options = {"temperature": 2.0, "seed": 7, "frequency_penalty": 1.0, "repetition_penalty": 1.5, "max_tokens": 30}
    full_output = EngineHarness().generate(make_token_ids(9), **options).token_ids
    assert (
        EngineHarness().generate(make_token_ids(9), resumed=full_output[:11], **options).token_ids == full_output[11:]
    )


def test_sampling_noise_differs_by_seed_and_sample_index():
    harness = EngineHarness()
    for seed in (1, 2):
        harness.generate(make_token_ids(3), n=3, temperature=2.0, seed=seed)
    assert len({tuple(output.token_ids) for output in harness.outputs.values()}) == 6


def test_logits_processor_applies_penalty_and_bias_formulas():
    context = make_token_ids(8)
    output_token_ids = []
    for _ in range(30):
        logits = compute_fake_logits(context + output_token_ids)
        seen_token_ids = list({*context, *output_token_ids})
        counts = np.bincount(output_token_ids, minlength=VOCAB_SIZE)
        logits[seen_token_ids] = np.where(
            logits[seen_token_ids] > 0, logits[seen_token_ids] / 2, logits[seen_token_ids] * 2
        )
        logits[5] += 3
        output_token_ids.append(int((logits - 1.5 * counts - np.where(counts > 0, 0.5, 0)).argmax()))
    options = {"repetition_penalty": 2, "frequency_penalty": 1.5, "presence_penalty": 0.5, "logit_bias": {5: 3}}
    assert EngineHarness().generate(context, max_tokens=30, **options).token_ids == output_token_ids


@pytest.mark.parametrize("temperature", [0, 2])
def test_allowed_token_ids_equal_banning_all_other_tokens(temperature):
    allowed_token_ids = [5, 31, 32, 63]
    options = {"max_tokens": 40, "temperature": temperature, "seed": 1}
    banned = {token_id: -1e4 for token_id in range(64) if token_id not in allowed_token_ids}
    expected = EngineHarness().generate(make_token_ids(8), logit_bias=banned, **options)
    actual = EngineHarness().generate(make_token_ids(8), allowed_token_ids=allowed_token_ids, **options)
    assert actual.token_ids == expected.token_ids
    assert 1 < len(set(actual.token_ids)) <= len(allowed_token_ids)


def test_min_tokens_suppresses_biased_stop_token():
    output = EngineHarness().generate(make_token_ids(8), min_tokens=4, stop_token_ids=[9], logit_bias={9: 100})
    assert (output.token_ids.index(9), output.finish_reason) == (4, "stop")


def test_thinking_budget_forces_end_tokens_once():
    banned = {60: -100, 61: -100}
    opened = (
        EngineHarness()
        .generate(make_token_ids(4), thinking_budget=ThinkingBudget(3, [], [60, 61]), logit_bias=banned)
        .token_ids
    )
    assert (opened[3:5], opened.count(60)) == ([60, 61], 1)
    thinking_budget = ThinkingBudget(2, [opened[0]], [60, 61])
    assert EngineHarness().generate(make_token_ids(4), thinking_budget=thinking_budget, logit_bias=banned).token_ids[
        3:5
    ] == [60, 61]
    thinking_budget = ThinkingBudget(2, [60], [61])
    assert (
        61
        not in EngineHarness().generate(make_token_ids(4), thinking_budget=thinking_budget, logit_bias=banned).token_ids
    )


@parametrize_overlap
def test_spec_decode_saves_steps_on_repetitive_text(supports_overlap):
    harness = EngineHarness(FakeRunner(supports_overlap=supports_overlap))
    assert harness.generate(make_token_ids(9), max_tokens=200).token_ids == generate_greedy_reference(
        make_token_ids(9), 200
    )
    assert 0 < harness.stats.num_accepted_tokens < harness.stats.num_draft_tokens
    assert len(harness.runner.batches) < 170


def test_spec_decode_backs_off_when_compute_bound():
    harness = EngineHarness(FakeRunner(memory_bound_token_count=0.5))
    harness.generate(make_token_ids(9), n=8, max_tokens=60)
    assert sum(batch.draft_counts is not None for batch in harness.runner.batches) <= 4  # the steps that measure costs


def test_spec_decode_backs_off_when_drafts_are_rejected(monkeypatch):
    monkeypatch.setattr("actors.engine.spec_decode.proposer.propose_ngram_draft", lambda *arguments: (5, [63] * 8))
    harness = EngineHarness(FakeRunner(memory_bound_token_count=4))
    harness.generate(make_token_ids(9), max_tokens=200, logit_bias={63: -100})
    assert 0 < harness.stats.num_draft_tokens < 40


@parametrize_overlap
def test_failed_step_aborts_requests_and_resets_prefix_cache(supports_overlap):
    harness = EngineHarness(FakeRunner(supports_overlap=supports_overlap))
    first = harness.add_request(make_token_ids(5, 1))
    harness.step()
    second = harness.add_request(make_token_ids(30))
    harness.runner.injected_error = MemoryError()
    with pytest.raises(MemoryError):
        harness.step()
    harness.core.abort_step(RequestError("out of memory", 500))
    assert harness.generate(make_token_ids(30)).token_ids == generate_greedy_reference(make_token_ids(30), 12)
    assert set(harness.failures) == {first, second}


def test_prefix_cache_separates_blocks_by_extra_cache_keys():
    harness = EngineHarness()

    def count_cached_tokens(*extra_cache_keys):
        return harness.generate(make_token_ids(21), extra_cache_keys=extra_cache_keys, max_tokens=1).num_cached_tokens

    assert count_cached_tokens(ExtraCacheKey(9, 14, b"cat")) == 0
    assert count_cached_tokens(ExtraCacheKey(9, 14, b"cat")) == 20
    assert count_cached_tokens(ExtraCacheKey(9, 14, b"dog")) == 8
    assert count_cached_tokens(ExtraCacheKey(10, 14, b"cat")) == 8
    assert count_cached_tokens() == 8
    assert count_cached_tokens(ExtraCacheKey(12, 16, b"cat")) == 12


@pytest.mark.parametrize("max_tokens", [None, 100])
@pytest.mark.parametrize(("prompt_length", "num_resumed_tokens"), [(10, 15), (10, 22), (10, 23), (10, 60), (40, 5)])
def test_resumed_sequence_finishes_at_lower_max_model_len(max_tokens, prompt_length, num_resumed_tokens):
    prompt = make_token_ids(prompt_length)
    expected = generate_greedy_reference(prompt, 60)
    harness = EngineHarness(FakeRunner(max_model_len=32))
    other_id = harness.add_request(make_token_ids(5, 1))
    output = harness.generate(prompt, resumed=expected[:num_resumed_tokens], max_tokens=max_tokens)
    assert (output.token_ids, output.finish_reason) == (
        expected[num_resumed_tokens : max(0, 32 - prompt_length)],
        "length",
    )
    assert harness.outputs[other_id, 0].token_ids == generate_greedy_reference(make_token_ids(5, 1), 12)
