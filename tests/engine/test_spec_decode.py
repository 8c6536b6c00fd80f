"""Draft models, overlap and the draft budget, with the fake runner."""

import random
from dataclasses import replace

import numpy as np
import pytest

from actors.engine.spec_decode.acceptance import GRAMMAR_SOURCE, AcceptanceTracker
from actors.engine.spec_decode.budget import select_draft_counts
from actors.engine.spec_decode.step_costs import MIN_PROBE_INTERVAL, StepCostModel, StepCosts, StepShape
from actors.protocol.runner import DrafterSpec
from tests.engine.fake import EngineHarness, FakeRunner, generate_greedy_reference, make_token_ids, parametrize_overlap

EAGLE = DrafterSpec(max_num_drafts=4, num_lookahead_slots=3, kv_depends_on_next_token=True)
DFLASH = DrafterSpec(max_num_drafts=4, num_lookahead_slots=5, kv_depends_on_next_token=False, query_len=5)


@pytest.fixture
def without_ngrams(monkeypatch):
    monkeypatch.setattr("actors.engine.spec_decode.proposer.propose_ngram_draft", lambda *arguments: (0, []))


@parametrize_overlap
@pytest.mark.parametrize("temperature", [0, 5.0])
def test_accurate_drafter_is_always_accepted_also_after_prefix_hit(without_ngrams, supports_overlap, temperature):
    harness = EngineHarness(FakeRunner(supports_overlap=supports_overlap, drafter=EAGLE))
    options = {"max_tokens": 60, "temperature": temperature, "seed": 1}
    expected = EngineHarness(speculation=False).generate(make_token_ids(21), **options).token_ids
    outputs = [harness.generate(make_token_ids(21), **options) for _ in range(2)]
    assert [(output.token_ids, output.num_cached_tokens) for output in outputs] == [(expected, 0), (expected, 20)]
    assert harness.stats.num_accepted_tokens == harness.stats.num_draft_tokens > 85


@pytest.mark.parametrize(("drafter", "num_cached_tokens"), [(EAGLE, 4), (DFLASH, 8)])
def test_prefix_cache_covers_next_token_if_drafter_depends_on_it(drafter, num_cached_tokens):
    harness = EngineHarness(FakeRunner(drafter=drafter))
    harness.generate([*make_token_ids(8), 1, 2])
    assert harness.generate([*make_token_ids(8), 3, 2]).num_cached_tokens == num_cached_tokens


@pytest.mark.parametrize("drafter", [None, EAGLE])
def test_steps_with_drafts_are_launched_before_previous_output_is_read(drafter):
    harness = EngineHarness(FakeRunner(supports_overlap=True, drafter=drafter, draft_accuracy=0.7))
    harness.add_request(make_token_ids(9), max_tokens=200)
    harness.run_until(lambda: harness.count_output_tokens(1) > 150)
    assert 0 < harness.stats.num_accepted_tokens < harness.stats.num_draft_tokens
    assert all(batch.input_ids[0] < 0 for batch in harness.runner.batches[1:])


def test_drafter_stops_before_max_model_len():
    harness = EngineHarness(FakeRunner(num_blocks=8, max_model_len=32, supports_overlap=True, drafter=DFLASH))
    output = harness.generate(make_token_ids(5), max_tokens=None)
    assert (output.token_ids, harness.stats.num_preemptions) == (generate_greedy_reference(make_token_ids(5), 27), 0)


@parametrize_overlap
def test_draft_budget_falls_to_zero_under_load_and_recovers(without_ngrams, supports_overlap):
    runner = FakeRunner(
        supports_overlap=supports_overlap, memory_bound_token_count=3, drafter=EAGLE, draft_accuracy=0.7
    )
    harness = EngineHarness(runner)
    harness.add_request(make_token_ids(5), max_tokens=200)
    load_id = harness.add_request(make_token_ids(5, 1), max_tokens=100, n=7)
    harness.run_until(lambda: load_id in harness.finished_request_ids)
    num_loaded_steps = len(runner.batches)
    harness.run_until_finished()
    assert np.mean(np.array(runner.model_draft_counts[:num_loaded_steps]) > 0) < 0.15
    assert np.mean(np.array(runner.model_draft_counts[num_loaded_steps:]) > 0) > 0.8


@parametrize_overlap
@pytest.mark.parametrize("needs_every_step", [False, True])
def test_drafter_runs_in_steps_without_proposals_only_if_it_needs_them(supports_overlap, needs_every_step):
    drafter = replace(EAGLE, needs_every_step=needs_every_step)
    runner = FakeRunner(
        supports_overlap=supports_overlap, memory_bound_token_count=3, drafter=drafter, draft_accuracy=0.3
    )
    output = EngineHarness(runner).generate(make_token_ids(5), max_tokens=100)
    assert output.token_ids == generate_greedy_reference(make_token_ids(5), 100)
    steps = {(batch.draft_requests is not None, batch.next_token_ids is not None) for batch in runner.batches}
    assert steps == {(True, True), (False, needs_every_step)}


def test_cost_probe_does_not_last_through_steps_with_prefills(without_ngrams):
    """Drafts pay only at the first probe's halved costs, and the prefills start just as that probe does."""
    runner = FakeRunner(memory_bound_token_count=0.01, drafter=EAGLE)
    harness = EngineHarness(runner)
    harness.add_request(make_token_ids(5), max_tokens=200)
    harness.step(1 + MIN_PROBE_INTERVAL)
    for seed in range(1, 11):
        harness.add_request(make_token_ids(runner.capacity.max_num_batched_tokens + 8, seed), max_tokens=1)
        harness.step(2)
    assert not any(runner.model_draft_counts)
    harness.step()
    assert runner.model_draft_counts[-1] > 0


def test_draft_budget_stops_useless_drafter_and_retries_it(without_ngrams):
    runner = FakeRunner(memory_bound_token_count=4, drafter=EAGLE, draft_accuracy=0)
    harness = EngineHarness(runner)
    harness.generate(make_token_ids(5), max_tokens=240)
    assert runner.time < 1.04 * 240 * (4 + 1)  # the time of plain decoding
    runner.draft_accuracy = 1
    harness.generate(make_token_ids(5), max_tokens=240)
    assert harness.core.pop_iteration_stats().num_accepted_tokens > 60
    harness.generate(make_token_ids(5), max_tokens=240)
    assert harness.stats.num_accepted_tokens > 0.7 * 240


@pytest.mark.parametrize(("token_cost", "min_share", "max_share"), [(0.02, 0.8, 1), (2, 0, 0.3)])
def test_draft_budget_follows_measured_step_times(without_ngrams, token_cost, min_share, max_share):
    """The prior says that a draft token costs 0.4 of a step."""
    runner = FakeRunner(memory_bound_token_count=1.5, drafter=EAGLE, draft_accuracy=0.6)
    runner.get_step_duration = lambda batch: 1 + token_cost * (len(batch.input_ids) - 1)
    EngineHarness(runner).generate(make_token_ids(5), max_tokens=240)
    assert min_share <= np.mean([len(batch.input_ids) > 1 for batch in runner.batches[-50:]]) <= max_share


def test_calibrated_confidences_stop_drafting_at_wrong_token(without_ngrams):
    runner = FakeRunner(memory_bound_token_count=4, drafter=EAGLE, draft_accuracy=0.7, has_confidences=True)
    harness = EngineHarness(runner)
    harness.generate(make_token_ids(5), max_tokens=240)
    assert harness.stats.num_accepted_tokens > 0.85 * harness.stats.num_draft_tokens > 0
    assert set(runner.model_draft_counts[-40:]) >= {1, 2, 3, 4}


def test_step_cost_model_recovers_costs_despite_drift_and_stalls():
    rng = random.Random(0)
    verification_costs = [0, 0.05, 0.1, 0.15, 0.7]
    model = StepCostModel(memory_bound_token_count=4)
    for step_index in range(700):
        shape = StepShape(1, rng.randrange(5), rng.randrange(4))
        cost = 1 + verification_costs[shape.num_draft_tokens] + 0.12 * shape.num_model_drafts
        noise = 5 if rng.random() < 0.05 else rng.lognormvariate(0, 0.03)
        model.record_step(shape, cost * noise * (1 + step_index / 300))
    costs = model.get_costs(1, is_decode=False)
    assert costs.verification[:5] == pytest.approx(verification_costs, abs=0.05)
    assert costs.proposal[:4] == pytest.approx([0, 0.12, 0.24, 0.36], abs=0.03)


def test_step_cost_model_rarely_underestimates_from_few_noisy_steps():
    estimates = []
    for seed in range(40):
        rng = random.Random(seed)
        model = StepCostModel(memory_bound_token_count=4)
        for step_index in range(150):
            shape = StepShape(16, rng.randrange(4), int(step_index % 40 < 2))
            cost = 1 + 0.8 * shape.num_draft_tokens / 16 + 0.1 * shape.num_model_drafts
            model.record_step(shape, cost * rng.lognormvariate(0, 0.08))
        costs = model.get_costs(16, is_decode=False)
        estimates.append((costs.verification[1], costs.proposal[1]))
    assert (np.mean(np.array(estimates) < (0.8, 0.1), axis=0) < 0.2).all()


def test_step_cost_model_has_a_tight_bound_if_only_one_draft_length_occurs():
    model = StepCostModel(memory_bound_token_count=128)
    for step_index in range(300):
        num_drafts = 5 * (step_index % 2)
        model.record_step(StepShape(1, num_drafts, 0), 1 + 0.01 * num_drafts)
    costs = model.get_costs(1, is_decode=False).verification
    assert costs == sorted(costs)
    assert costs[5] == pytest.approx(0.05, abs=0.01)


def test_step_cost_model_keeps_the_rare_steps_without_proposals():
    rng = random.Random(0)
    model = StepCostModel(memory_bound_token_count=4)
    for step_index in range(2000):
        shape = StepShape(1, rng.randrange(4), 0 if step_index % 512 < 2 else rng.randrange(1, 4))
        cost = 1 + 0.2 * shape.num_draft_tokens + 0.25 * bool(shape.num_model_drafts)
        model.record_step(shape, cost * rng.lognormvariate(0, 0.02))
    assert model.get_costs(1, is_decode=False).proposal[1] == pytest.approx(0.25, abs=0.06)


@pytest.mark.parametrize(("max_tokens", "expected"), [(9, [3, 1, 0]), (2, [2, 0, 0])])
def test_select_draft_counts_takes_most_probable_tokens(max_tokens, expected):
    probabilities = np.array([[0.9, 0.8, 0.7], [0.6, 0.1, 0], [0.2, 0, 0]])
    costs = StepCosts(verification=[0.2 * count for count in range(17)], proposal=[0.0])
    assert select_draft_counts(probabilities, 3, costs, 0, max_tokens).tolist() == expected


@pytest.mark.parametrize(
    ("in_flight_draft", "expected"), [(None, [1, 2, 3, 4]), ([], [2, 3, 4]), ([1, 2], [4]), ([1, 9, 3], [3, 4])]
)
def test_select_best_draft_skips_tokens_of_step_in_flight(in_flight_draft, expected):
    tracker = AcceptanceTracker()
    tracker.record_proposals({GRAMMAR_SOURCE: [1, 2, 3, 4]}, np.zeros(3))
    assert tracker.select_best_draft(0.1, in_flight_draft).token_ids == expected
