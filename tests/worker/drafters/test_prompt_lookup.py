"""The CPU backend's mixture of a drafter's distribution with prompt lookup."""

from unittest.mock import patch

import numpy as np
import pytest
import torch

from actors.worker.kernels.cpu.backend import CpuBackend
from actors.worker.kernels.cpu.prompt_lookup import LOOKUP_NOISE_SCALE, MAX_CONTINUATIONS, MAX_NGRAM_SIZE
from actors.worker.kernels.gumbel import compute_gumbel_noise
from tests.engine.fake import EngineHarness
from tests.worker.checkpoints import edit_tensors
from tests.worker.drafters.checkpoints import save_exact_pair, save_random_pair, set_eagle3_window
from tests.worker.drafters.draft_steps import (
    NUM_DRAFTS,
    compute_draft_logits,
    make_draft_seeds,
    make_drafting_runner,
    propose_drafts,
)


def find_continuations(token_ids):
    for size in range(MAX_NGRAM_SIZE, 0, -1):
        ends = [end for end in range(size, len(token_ids)) if token_ids[end - size : end] == token_ids[-size:]]
        if ends:
            return [token_ids[end] for end in ends[-MAX_CONTINUATIONS:]]
    return []


@pytest.mark.parametrize("method", ["eagle3", "mtp"])
def test_prompt_lookup_samples_from_the_mixture(tmp_path, method):
    pair = save_random_pair(tmp_path, method)
    runner = make_drafting_runner(pair, CpuBackend)
    reference_runner = make_drafting_runner(pair)
    rng = np.random.default_rng(0)
    num_revised = 0
    for temperature, weight in ((0, 0.1), (0, 3), (0.8, 0.3), (0.8, 3), (1, 1)):
        sequences = [rng.choice(rng.integers(300, size=rng.integers(2, 12)), rng.integers(17, 70)) for _ in range(4)]
        sequences = [[*token_ids.tolist(), token_ids.item(5)] for token_ids in sequences]
        *_, logits = compute_draft_logits(reference_runner, sequences)
        runner.proposer.prompt_lookup.log_weights[:] = np.log(weight)
        draft_ids, confidences = propose_drafts(runner, sequences, temperature=temperature)
        for index, seed in enumerate(make_draft_seeds(len(sequences))[0].tolist()):
            probabilities = logits[index, 0].softmax(0)
            continuations = torch.tensor(find_continuations(sequences[index]))
            shares = continuations.bincount(minlength=len(probabilities)) / len(continuations)
            mixture = (probabilities + weight * shares) / (1 + weight)
            noise = temperature * compute_gumbel_noise(seed, torch.arange(len(probabilities)))
            model_id = (probabilities.log() + noise).argmax()
            noise_ratios = (noise - noise[model_id]).exp()
            expected_id = (probabilities * noise_ratios + weight * shares * noise_ratios**LOOKUP_NOISE_SCALE).argmax()
            assert draft_ids[index, 0] == expected_id
            assert confidences[index, 0].item() == pytest.approx(mixture[expected_id].item(), rel=1e-3)
            num_revised += expected_id != model_id
    assert num_revised >= 10


def test_prompt_lookup_keeps_valid_weights_at_an_extreme_temperature(tmp_path):
    runner = make_drafting_runner(save_random_pair(tmp_path, "eagle3"), CpuBackend)
    prompt = np.random.default_rng(0).integers(300, size=300).tolist()
    EngineHarness(runner).generate(prompt, max_tokens=100, temperature=1000, seed=0)
    assert not np.isnan(runner.proposer.prompt_lookup.log_weights).any()


@pytest.mark.parametrize("sliding_window", [1, 2])
def test_prompt_lookup_continues_a_repetition_through_its_own_drafts(tmp_path, sliding_window):
    """With a window of 1, the drafter does not run in the step that has the first occurrence."""
    pair = save_random_pair(tmp_path, "eagle3")
    set_eagle3_window(pair, sliding_window)
    runner = make_drafting_runner(pair, CpuBackend)
    assert runner.proposer.spec.needs_every_step == (sliding_window > 1)
    runner.proposer.prompt_lookup.log_weights[:] = 5
    text = list(range(100, 130))
    assert not set(text[10 : 10 + NUM_DRAFTS]) <= set(runner.proposer.model.head.target_ids.tolist())
    draft_ids, _ = propose_drafts(runner, [text + text[:10], [*text, 1, 2, 1]])
    assert draft_ids.tolist() == [text[10 : 10 + NUM_DRAFTS], [2, 1, 2]]


def test_prompt_lookup_reads_no_token_of_an_earlier_request(tmp_path):
    """The hit's first block is from a request that ended at its boundary, and the second is from another request."""
    pair = save_random_pair(tmp_path, "eagle3")
    set_eagle3_window(pair, 1)
    runner = make_drafting_runner(pair, CpuBackend)
    block_size = runner.capacity.block_size
    prompt = list(range(100, 100 + 2 * block_size + 2))
    harness = EngineHarness(runner)
    harness.generate(prompt[:block_size], max_tokens=1)
    harness.generate(prompt, max_tokens=1, prompt_logprobs=0)
    with patch.object(runner, "forward", wraps=runner.forward) as forward:
        assert harness.generate(prompt, max_tokens=1).num_cached_tokens == 2 * block_size
    block_table = forward.call_args.args[0].block_tables[0, 0]
    cached_ids = runner.proposer.prompt_lookup._token_cache.reshape(-1, block_size)[block_table].ravel()
    assert cached_ids[: len(prompt)].tolist() == prompt


@pytest.mark.parametrize("is_drafter_exact", [False, True])
def test_prompt_lookup_gains_weight_only_if_it_corrects_the_drafter(tmp_path, monkeypatch, is_drafter_exact):
    """The target's logits depend only on the last token, so its replies repeat themselves."""
    monkeypatch.setattr("actors.engine.spec_decode.proposer.propose_ngram_draft", lambda *arguments: (0, []))
    pair = save_exact_pair(tmp_path, "eagle3")
    if not is_drafter_exact:
        edit_tensors(pair.drafter_directory, lambda tensors: tensors["lm_head.weight"][::3].zero_())
    runner = make_drafting_runner(pair, CpuBackend)
    harness = EngineHarness(runner)
    for first_token_id in range(3):
        harness.core.pop_iteration_stats()
        harness.generate([first_token_id] * 4, max_tokens=120, temperature=0.6 if is_drafter_exact else 0, seed=0)
    stats = harness.core.pop_iteration_stats()
    assert stats.num_accepted_tokens > 60
    assert stats.num_accepted_tokens > 0.85 * stats.num_draft_tokens
    assert np.isfinite(runner.proposer.prompt_lookup.log_weights).any() != is_drafter_exact
