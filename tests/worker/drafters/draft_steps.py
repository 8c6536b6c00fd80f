"""Runs a target and its drafter directly, without the engine and without verification."""

from unittest.mock import patch

import numpy as np
import torch

from actors.protocol.runner import DRAFT_REQUEST_DTYPE
from actors.worker.kernels.executor import BatchOverrides
from actors.worker.spec_decode.proposer import DraftBatch, DraftInputs
from tests.worker.runner_utils import make_block_tables, make_random_sequences, make_runner, make_runner_batch

SEQUENCES = make_random_sequences(35, 18)  # each one's last token is its anchor
NUM_DRAFTS = 3
FIRST_CHUNK_SIZE = 14
NUM_EXTRA_SLOTS = 20


def make_drafting_runner(pair, *arguments, speculative_fields=None, **settings):
    speculative_config = pair.build_speculative_config(**speculative_fields or {})
    return make_runner(pair.target_directory, *arguments, speculative_config=speculative_config, **settings)


def make_draft_seeds(num_proposals):
    return np.random.default_rng(0).integers(2**64, size=(NUM_DRAFTS, num_proposals), dtype=np.uint64)


def propose_drafts(runner, sequences=SEQUENCES, **options):
    """Return the drafts after `sequences`. The last step also has one rejected token for each sequence index.

    `options` are those of `_run_step`.
    """
    block_tables = make_block_tables(
        len(sequences), max(map(len, sequences)) + NUM_EXTRA_SLOTS, runner.capacity.block_size
    )
    first_chunks = [token_ids[: FIRST_CHUNK_SIZE + 1] for token_ids in sequences]
    assert _run_step(runner, first_chunks, 0, block_tables, num_drafts=0) is None
    last_chunks = [token_ids[FIRST_CHUNK_SIZE:] + [7] * index for index, token_ids in enumerate(sequences)]
    drafts = _run_step(runner, last_chunks, FIRST_CHUNK_SIZE, block_tables, NUM_DRAFTS, **options)
    return drafts.token_ids.cpu().clone(), drafts.confidences.cpu().clone()


def compute_draft_logits(runner, sequences=SEQUENCES):
    """Return the greedy drafts, their confidences and their [num_seqs, NUM_DRAFTS, vocab_size] logits.

    `runner` must use the reference backend.
    """
    ops = runner.proposer.model.ops
    with patch.object(ops, "sample_tensor", wraps=ops.sample_tensor) as sample_tensor:
        token_ids, confidences = propose_drafts(runner, sequences)
    logits = [call.args[0].unflatten(0, (len(sequences), -1)) for call in sample_tensor.call_args_list]
    return token_ids, confidences, torch.cat(logits, dim=1)[:, :NUM_DRAFTS]


def _run_step(
    runner, chunks, num_computed_tokens, block_tables, num_drafts, temperature=0.0, top_p=1.0, top_k=0, stop_rule=None
):
    """The target computes all but the last token of each chunk."""
    seq_indices = np.arange(len(chunks))
    queries = [(chunk[:-1], num_computed_tokens) for chunk in chunks]
    batch = make_runner_batch(runner, queries, block_tables, seq_indices)
    runner.forward(batch)
    runner.get_logits()

    def to_device(values, dtype=torch.int32):
        return torch.tensor(values, dtype=dtype, device=runner.backend.device)

    if not num_drafts and not runner.proposer.spec.needs_every_step:
        return None
    shifted_ids = to_device([token_id for chunk in chunks for token_id in chunk[1:]])
    runner.proposer.write_context(DraftBatch(batch, BatchOverrides(shifted_ids)))
    if not num_drafts:
        return None
    requests = [(0, index, num_drafts, temperature, top_k, top_p, 0) for index in seq_indices]
    batch.draft_requests = np.array(requests, DRAFT_REQUEST_DTYPE)
    if stop_rule:
        batch.draft_bin_rates, batch.min_draft_probabilities = stop_rule
    last_token_indices = to_device(batch.logits_indices - seq_indices)
    inputs = DraftInputs(
        batch=batch,
        last_token_indices=last_token_indices,
        anchor_ids=shifted_ids[last_token_indices],
        position_offsets=to_device(seq_indices),
        gumbel_seeds=to_device(make_draft_seeds(len(chunks))[:num_drafts].view(np.int64), torch.int64),
    )
    return runner.proposer.propose_drafts(inputs)
