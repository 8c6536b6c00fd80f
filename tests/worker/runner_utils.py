"""Builds batches and runs a model runner directly, without the scheduler."""

import numpy as np
import torch

from actors.common.math_utils import ceil_div
from actors.protocol.runner import ForwardBatch, SamplingMetadata, StateIndices
from actors.settings import ModelSettings
from actors.worker.kernels.reference import ReferenceBackend
from actors.worker.model_runner import TorchModelRunner
from tests.worker.checkpoints import TINY_CONFIG

NO_SLOT = -1


def to_int32_array(values):
    return np.array(values, np.int32)


def make_settings(model_directory, **settings):
    defaults = {"device": "cpu", "max_num_seqs": 8, "max_num_batched_tokens": 256, "autotune_kernels": False}
    return ModelSettings(model=str(model_directory), **defaults | settings)


def make_runner(model_directory, backend_class=ReferenceBackend, rank=0, **settings):
    """With `backend_class=None`, the runner uses its device's backend."""
    return TorchModelRunner(make_settings(model_directory, **settings), rank, 1, backend_class)


def make_batch(queries, block_tables, prompt_logprobs=False):
    """Return a batch that samples each query's last token.

    `queries` has (token_ids, num_computed_tokens) for each row of `block_tables`.
    """
    input_ids = []
    positions = []
    query_start_loc = [0]
    seq_lens = []
    for token_ids, num_computed_tokens in queries:
        seq_len = num_computed_tokens + len(token_ids)
        input_ids.extend(token_ids)
        positions.extend(range(num_computed_tokens, seq_len))
        query_start_loc.append(len(input_ids))
        seq_lens.append(seq_len)
    return ForwardBatch(
        input_ids=to_int32_array(input_ids),
        positions=to_int32_array(positions),
        query_start_loc=to_int32_array(query_start_loc),
        seq_lens=to_int32_array(seq_lens),
        block_tables=np.array(block_tables, np.int32, ndmin=3),
        logits_indices=to_int32_array(query_start_loc[1:]) - 1,
        prompt_logprob_indices=np.arange(len(input_ids) if prompt_logprobs else 0, dtype=np.int32),
    )


def make_sampling_metadata(num_samples, **fields):
    """Return greedy sampling metadata with `fields` overridden. A scalar is broadcast to all samples."""
    per_sample_defaults = {"temperature": 0.0, "top_p": 1.0, "min_p": 0.0, "top_k": 0, "bitmask_indices": -1}
    for name, default in per_sample_defaults.items():
        dtype = np.float32 if isinstance(default, float) else np.int32
        fields[name] = np.broadcast_to(np.array(fields.get(name, default), dtype), num_samples).copy()
    defaults = {
        "gumbel_seeds": np.random.default_rng(num_samples).integers(2**64, size=num_samples, dtype=np.uint64),
        "logit_adjustments": None,
        "grammar_bitmask": None,
        "logprob_sample_indices": to_int32_array([]),
        "prompt_target_ids": to_int32_array([]),
        "num_top_logprobs": 0,
    }
    return SamplingMetadata(**defaults | fields)


def make_block_tables(num_seqs, seq_len, block_size):
    """Return disjoint block tables whose block ids are shuffled."""
    num_blocks_per_seq = ceil_div(seq_len, block_size)
    return np.random.default_rng(0).permutation(num_seqs * num_blocks_per_seq).reshape(num_seqs, num_blocks_per_seq)


def make_random_sequences(*lengths, vocab_size=TINY_CONFIG["vocab_size"]):
    return [np.random.default_rng(length).integers(vocab_size, size=length).tolist() for length in lengths]


def make_runner_batch(runner, queries, block_tables, state_slots, prompt_logprobs=False):
    """Like `make_batch`, with different block tables for each cache group, and one of `state_slots` per sequence."""
    tables_by_group = [np.array(block_tables) ^ group for group in range(runner.limits.num_cache_groups)]
    batch = make_batch(queries, tables_by_group, prompt_logprobs)
    assert all(batch.block_tables[1:].max() < num_blocks for _, num_blocks in runner.capacity.sliding_window_groups)
    if runner.capacity.blocks_per_state:  # the first slots are the same memory as the first blocks
        state_slots = runner.capacity.num_state_slots - 1 - np.array(state_slots)
        assert batch.block_tables.max() < state_slots.min() * runner.capacity.blocks_per_state
    if runner.capacity.num_state_slots:
        state_indices = []
        for (token_ids, num_computed_tokens), slot in zip(queries, state_slots, strict=True):
            input_slot = slot if num_computed_tokens else NO_SLOT
            state_indices.append(StateIndices(input_slot, output_slot=slot, output_token_count=len(token_ids)))
        batch.state_indices = to_int32_array(state_indices)
    return batch


def compute_all_logits(runner, sequences, chunk_sizes=(23, 17, 3)):
    """Return the logits at every position. `sequences` are batched, prefilled in `chunk_sizes`, and then decoded."""
    max_seq_len = max(map(len, sequences))
    block_tables = make_block_tables(len(sequences), max_seq_len, runner.capacity.block_size)
    logits_by_sequence = [[] for _ in sequences]
    remaining_chunk_sizes = iter(chunk_sizes)
    start = 0
    while start < max_seq_len:
        chunk_size = next(remaining_chunk_sizes, 1)
        is_prefill = chunk_size > 1
        active_indices = [index for index, token_ids in enumerate(sequences) if len(token_ids) > start]
        queries = [(sequences[index][start : start + chunk_size], start) for index in active_indices]
        batch = make_runner_batch(runner, queries, block_tables[active_indices], active_indices, is_prefill)
        runner.forward(batch)
        logits = runner.get_logits().cpu().clone()
        if is_prefill:
            prompt_logits = torch.cat([chunk.cpu().clone() for chunk in runner.iter_prompt_logits()])
            torch.testing.assert_close(prompt_logits[batch.logits_indices], logits, atol=0.05, rtol=0)
            logits = prompt_logits
        query_lens = np.diff(batch.query_start_loc).tolist()
        for index, query_logits in zip(active_indices, logits.split(query_lens), strict=True):
            logits_by_sequence[index].append(query_logits)
        start += chunk_size
    return torch.cat([chunk for chunks in logits_by_sequence for chunk in chunks])


def compute_transformers_logits(model, sequences):
    return torch.cat([model(torch.tensor([token_ids])).logits[0] for token_ids in sequences])


def compute_relative_error(actual, expected):
    return float((actual - expected).norm() / expected.norm())


def assert_matches_transformers(runner, model, sequences, atol=1e-4):
    actual = compute_all_logits(runner, sequences)
    torch.testing.assert_close(actual, compute_transformers_logits(model, sequences), atol=atol, rtol=0)
