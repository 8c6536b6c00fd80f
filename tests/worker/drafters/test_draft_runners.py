"""Tests each method's passes on each backend."""

from functools import partial

import numpy as np
import pytest
import torch
from transformers import AutoModelForCausalLM

from actors.protocol.sampling import NUM_CONFIDENCE_BINS, DraftStopRule, get_confidence_bins
from actors.worker.kernels.cpu.backend import CpuBackend
from actors.worker.kernels.cuda.backend import CudaBackend
from actors.worker.kernels.reference import ReferenceBackend
from actors.worker.layers.attention import Attention
from actors.worker.model_runner import TorchModelRunner
from tests.worker.checkpoints import edit_tensors
from tests.worker.drafters.checkpoints import (
    EXACT_METHODS,
    METHODS,
    save_exact_pair,
    save_random_pair,
    set_eagle3_window,
)
from tests.worker.drafters.draft_steps import (
    NUM_DRAFTS,
    SEQUENCES,
    compute_draft_logits,
    make_draft_seeds,
    make_drafting_runner,
    propose_drafts,
)
from tests.worker.ranks import run_on_ranks
from tests.worker.runner_utils import (
    compute_relative_error,
    make_random_sequences,
    make_sampling_metadata,
    make_settings,
)

SAMPLING = {"temperature": 0.8, "top_p": 0.7, "top_k": 5}


def assert_drafts_close(actual, expected):
    actual_ids, actual_confidences = actual
    expected_ids, expected_confidences = expected
    assert actual_ids.tolist() == expected_ids.tolist()
    torch.testing.assert_close(actual_confidences, expected_confidences, atol=0, rtol=1e-3)


@pytest.mark.parametrize("method", METHODS)
def test_cpu_drafts_match_reference(tmp_path, method):
    pair = save_random_pair(tmp_path, method)
    runner = make_drafting_runner(pair, CpuBackend)
    reference_runner = make_drafting_runner(pair)
    for sampling in ({}, SAMPLING):
        assert_drafts_close(propose_drafts(runner, **sampling), propose_drafts(reference_runner, **sampling))


@pytest.mark.parametrize("backend_class", [CpuBackend, pytest.param(CudaBackend, marks=pytest.mark.slow)])
def test_drafter_with_a_window_of_one_token_needs_no_kv_cache(tmp_path, triton_interpreter, monkeypatch, backend_class):
    pair = save_random_pair(tmp_path, "eagle3")
    set_eagle3_window(pair, 1)
    device = "cuda" if backend_class is CudaBackend and torch.cuda.is_available() else "cpu"
    runner = make_drafting_runner(pair, backend_class, device=device)
    assert not any(
        layer.get_kv_cache_spec(runner.backend, 1).block_bytes for layer in runner.model.draft_attention_layers
    )
    monkeypatch.setattr("actors.worker.models.drafters.eagle3.SingleTokenAttention", Attention)
    sequences = [token_ids[:17] for token_ids in SEQUENCES]
    assert_drafts_close(propose_drafts(runner, sequences), propose_drafts(make_drafting_runner(pair), sequences))


def test_cpu_chain_crosses_attention_segment(tmp_path):
    """The passes of a chain share one metadata array. Here, only the last has a second segment of keys."""
    pair = save_random_pair(tmp_path, "eagle3")
    sequences = make_random_sequences(256)
    runner = TorchModelRunner(
        make_settings(pair.target_directory, speculative_config=pair.build_speculative_config()), num_threads=2
    )
    assert_drafts_close(propose_drafts(runner, sequences), propose_drafts(make_drafting_runner(pair), sequences))


@pytest.mark.parametrize("method", ["eagle3", "assistant"])  # the assistant's head calls torch within a pass
def test_cpu_chain_stops_once_its_mean_acceptance_is_below_the_stop_rule(tmp_path, method):
    runner = make_drafting_runner(save_random_pair(tmp_path, method), CpuBackend)
    all_ids, all_confidences = propose_drafts(runner)
    bin_rates = np.linspace(0.5, 0.9, NUM_CONFIDENCE_BINS)
    mean_probabilities = bin_rates[get_confidence_bins(all_confidences.numpy())].cumprod(1).mean(0)
    for num_drafts in range(1, NUM_DRAFTS + 1):
        min_probabilities = np.append(1, mean_probabilities[:-1]) - 0.01
        min_probabilities[num_drafts:] += 0.02
        actual = propose_drafts(runner, stop_rule=DraftStopRule(bin_rates, min_probabilities))
        assert_drafts_close(actual, (all_ids[:, :num_drafts], all_confidences[:, :num_drafts]))
    assert_drafts_close(propose_drafts(runner), (all_ids, all_confidences))


@pytest.mark.parametrize(
    "method", [method if method == "eagle3" else pytest.param(method, marks=pytest.mark.slow) for method in METHODS]
)
def test_cuda_drafts_match_reference(tmp_path, triton_interpreter, method):
    pair = save_random_pair(tmp_path, method)
    runner = make_drafting_runner(pair, CudaBackend, device="cuda" if torch.cuda.is_available() else "cpu")
    sequences = [token_ids[:17] for token_ids in SEQUENCES]
    expected = propose_drafts(make_drafting_runner(pair), sequences, **SAMPLING)
    assert_drafts_close(propose_drafts(runner, sequences, **SAMPLING), expected)


@pytest.mark.parametrize("method", EXACT_METHODS)
def test_exact_drafter_samples_the_tokens_of_its_target(tmp_path, method):
    pair = save_exact_pair(tmp_path, method)
    target = AutoModelForCausalLM.from_pretrained(pair.target_directory).requires_grad_(False)
    draft_ids, _ = propose_drafts(make_drafting_runner(pair, CpuBackend), **SAMPLING)
    backend = ReferenceBackend(torch.device("cpu"), torch.float32)
    previous_ids = torch.tensor([token_ids[-1] for token_ids in SEQUENCES])
    for index, seeds in enumerate(make_draft_seeds(len(SEQUENCES))):
        logits = target(previous_ids[:, None], use_cache=False).logits[:, 0]
        previous_ids = backend.sample(logits, make_sampling_metadata(len(SEQUENCES), gumbel_seeds=seeds, **SAMPLING))
        assert draft_ids[:, index].tolist() == previous_ids.tolist()


@pytest.mark.parametrize("method", ["eagle3", "dspark", "dflash2"])
@pytest.mark.parametrize("backend_class", [ReferenceBackend, CpuBackend])
def test_drafts_are_valid_for_nan_logits(tmp_path, method, backend_class):
    pair = save_random_pair(tmp_path, method)
    edit_tensors(pair.drafter_directory, lambda tensors: tensors["fc.weight"].fill_(torch.nan))
    token_ids, confidences = propose_drafts(make_drafting_runner(pair, backend_class), **SAMPLING)
    assert token_ids.shape == (len(SEQUENCES), NUM_DRAFTS)
    assert ((token_ids >= 0) & (token_ids < 301)).all()
    assert ((confidences >= 0) & (confidences <= 1)).all()


@pytest.mark.parametrize("method", ["eagle3", "mtp", "assistant", "dflash"])
def test_int8_drafter_stays_close_to_unquantized(tmp_path, method):
    pair = save_random_pair(tmp_path, method)
    *_, expected = compute_draft_logits(make_drafting_runner(pair))
    *_, actual = compute_draft_logits(make_drafting_runner(pair, speculative_fields={"quantization": "int8"}))
    assert 0 < compute_relative_error(actual[:, 0].nan_to_num(neginf=0), expected[:, 0].nan_to_num(neginf=0)) < 0.05


@pytest.mark.slow
def test_tensor_parallel_drafts_match_one_rank(tmp_path):
    pairs = {method: save_random_pair(tmp_path / method, method) for method in METHODS}
    pairs["single token"] = save_random_pair(tmp_path / "single token", "eagle3")
    set_eagle3_window(pairs["single token"], 1)
    cases = {}
    for method, pair in pairs.items():
        settings = {"speculative_config": pair.build_speculative_config(), "backend_class": CpuBackend}
        cases[method] = (partial(propose_drafts, **SAMPLING), pair.target_directory, settings)
    results = run_on_ranks(2, tmp_path, cases)
    for method, pair in pairs.items():
        assert_drafts_close(results[method], propose_drafts(make_drafting_runner(pair), **SAMPLING))
