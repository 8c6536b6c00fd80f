"""Sampling semantics on the reference backend. `test_ops.py` tests the other backends against it."""

import numpy as np
import pytest
import torch
from transformers import MinPLogitsWarper, TemperatureLogitsWarper, TopKLogitsWarper, TopPLogitsWarper

from actors.protocol.runner import LogitAdjustments
from actors.worker.kernels.gumbel import compute_gumbel_noise
from actors.worker.kernels.reference import ReferenceBackend
from tests.worker.checkpoints import save_checkpoint
from tests.worker.runner_utils import (
    compute_transformers_logits,
    make_batch,
    make_block_tables,
    make_random_sequences,
    make_runner,
    make_sampling_metadata,
    to_int32_array,
)

BACKEND = ReferenceBackend(torch.device("cpu"), torch.float32)


@pytest.mark.parametrize(
    ("sampling_params", "warpers"),
    [
        ({"temperature": 1}, []),
        ({"temperature": 0.6, "top_p": 0.8}, [TemperatureLogitsWarper(0.6), TopPLogitsWarper(0.8)]),
        ({"temperature": 1, "top_k": 5, "top_p": 0.8}, [TopKLogitsWarper(5), TopPLogitsWarper(0.8)]),
        ({"temperature": 2, "min_p": 0.4}, [TemperatureLogitsWarper(2.0), MinPLogitsWarper(0.4)]),
    ],
)
def test_sample_distribution_matches_transformers(sampling_params, warpers):
    num_samples = 3000
    logits = torch.randn(1, 20, generator=torch.Generator().manual_seed(0))
    actual_counts = BACKEND.sample(
        logits.repeat(num_samples, 1), make_sampling_metadata(num_samples, **sampling_params)
    ).bincount(minlength=20)
    for warper in warpers:
        logits = warper(None, logits)
    expected_counts = logits[0].softmax(0) * num_samples
    assert ((actual_counts - expected_counts).abs() <= 4 * expected_counts.sqrt()).all()


def test_gumbel_noise_has_expected_moments_and_is_uncorrelated():
    token_ids = torch.arange(200_000)
    noise = compute_gumbel_noise(0x0123456789ABCDEF, token_ids)
    other_seed_noise = compute_gumbel_noise(0xF123456789ABCDEF, token_ids)
    assert noise.isfinite().all()
    assert abs(noise.mean() - np.euler_gamma) < 0.01
    assert abs(noise.var() - np.pi**2 / 6) < 0.03
    assert torch.stack([noise[1:], noise[:-1], other_seed_noise[1:]]).corrcoef().triu(1).abs().max() < 0.01


def test_sample_applies_logit_adjustments_and_bitmask():
    logits = torch.tensor([[4.0, 3.0, -1.0], [-1.0, -1.5, -9.0], [4.0, 3.0, -1.0], [4.0, 3.0, -1.0]])
    adjustments = LogitAdjustments(
        to_int32_array([0, 1, 2]), to_int32_array([0, 0, 2]), np.float32([2, 2, 1]), np.float32([0, 0, 100])
    )
    metadata = make_sampling_metadata(
        4, logit_adjustments=adjustments, grammar_bitmask=to_int32_array([[0b100]]), bitmask_indices=[-1, -1, -1, 0]
    )
    assert BACKEND.sample(logits, metadata).tolist() == [1, 1, 2, 2]


def test_logprobs_use_raw_logits_and_survive_next_forward(tmp_path):
    model = save_checkpoint(tmp_path)
    sequences = make_random_sequences(70, 9)
    runner = make_runner(tmp_path)
    expected = compute_transformers_logits(model, sequences).log_softmax(1)
    batch = make_batch([(token_ids, 0) for token_ids in sequences], make_block_tables(2, 70, 16), prompt_logprobs=True)
    assert len(batch.prompt_logprob_indices) > 2 * runner.capacity.max_num_samples
    adjustments = LogitAdjustments(to_int32_array([1]), to_int32_array([7]), np.float32([1]), np.float32([100]))
    top_token_ids = expected.argmax(1).int().numpy()
    metadata = make_sampling_metadata(
        2,
        temperature=0.5,
        logit_adjustments=adjustments,
        logprob_sample_indices=to_int32_array([1]),
        prompt_target_ids=top_token_ids,
        num_top_logprobs=3,
    )
    runner.forward(batch)
    wait_for_output = runner.sample(metadata)
    runner.forward(make_batch([([1], 0)], [[0]]))
    output = wait_for_output()
    assert output.token_ids[1] == 7
    np.testing.assert_allclose(output.logprobs.token_logprobs, [expected[-1, 7]], atol=1e-4)
    np.testing.assert_allclose(output.prompt_logprobs.top_logprobs, expected.topk(3).values, atol=1e-4)
    assert (output.prompt_logprobs.top_token_ids[:, 0] == top_token_ids).all()
    assert (output.prompt_logprobs.token_logprobs == output.prompt_logprobs.top_logprobs[:, 0]).all()
