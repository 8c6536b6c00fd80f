"""Trains a drafter to reproduce the target's distributions, also from the drafter's own states."""

import itertools
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import torch
import torch.nn.functional as F
from threadpoolctl import threadpool_limits
from torch import Tensor

from benchmarks.distill.dataset import Dataset
from benchmarks.distill.eagle3 import Eagle3Drafter
from benchmarks.distill.linear import matmul
from benchmarks.distill.muon import Muon
from serve_app.bench.report import log_progress

DRAFT_VOCAB_SIZE = 3072  # the drafter rarely predicts a rarer token, and prompt lookup supplies those of the context
TEMPERATURE = 0.8
ACCEPTANCE_LOSS_RATE = 3.0
REGRESSION_LOSS_WEIGHT = 0.25
BATCH_SIZE = 1280
STEP_FRACTIONS = (1, 1 / 4, 1 / 8)  # of a batch's chains reach each draft step
STEP_WEIGHTS = (1, 0.25, 0.25)
STATE_DROPOUT = 0.1  # the target's states identify a position, so without it the drafter memorizes the training set
MATRIX_LEARNING_RATE = 0.02
NORM_LEARNING_RATE = 0.01
NUM_WARMUP_STEPS = 10
DECAY_FRACTION = 0.7
LOG_INTERVAL = 50
LOGIT_SCALES = (1.0, 1.2, 1.4, 1.6, 2.0)
_NUM_EQUALIZATION_SAMPLES = 4096


def select_draft_vocabulary(dataset: Dataset, vocab_size: int) -> Tensor:
    """Return the most frequent tokens, by id. Of two rare tokens, the lower id is the more common merge."""
    counts = dataset.next_token_ids[dataset.is_reply].bincount(minlength=vocab_size)
    scores = counts - 3 * torch.arange(1, vocab_size + 1).log()
    return scores.topk(min(DRAFT_VOCAB_SIZE, vocab_size)).indices.sort().values


def find_chain_starts(dataset: Dataset, draft_token_ids: Tensor) -> Tensor:
    """Return the positions from which a chain stays within a reply, and whose first token the drafter can name."""
    starts = dataset.is_reply.unfold(0, len(STEP_FRACTIONS) + 1, 1).all(dim=1).nonzero()[:, 0]
    return starts[torch.isin(dataset.next_token_ids[starts + 1], draft_token_ids)]


def iter_draft_states(drafter: Eagle3Drafter, dataset: Dataset, starts: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
    """For each draft step, yield the inputs of the drafter's head and of the target's."""
    inputs = drafter.normalize_states(dataset.boundary_states[starts].float())
    states = drafter.fc(F.dropout(inputs, STATE_DROPOUT, drafter.training))
    for draft_step, fraction in enumerate(STEP_FRACTIONS):
        indices = starts[: round(fraction * len(starts))] + draft_step
        states = drafter(dataset.next_token_ids[indices], states[: len(indices)])
        yield drafter.norm(states), dataset.final_states[indices + 1].float()


def compute_loss(states: Tensor, target_states: Tensor, head: Tensor) -> tuple[Tensor, Tensor]:
    """Return the loss, and the mean overlap of the two distributions, which bounds the acceptance rate.

    A drafter too small to match the target does best to maximize the overlap. That has little gradient while it is
    low, so the loss starts as the cross-entropy.
    """
    logprobs = matmul(states / TEMPERATURE, head.T).log_softmax(dim=-1)
    target_probabilities = matmul(target_states / TEMPERATURE, head.T).softmax(dim=-1)
    cross_entropy = -logprobs.flatten().dot(target_probabilities.flatten()) / len(states)
    overlap = logprobs.exp().clamp(max=target_probabilities).sum() / len(states)
    cross_entropy_weight = torch.exp(-ACCEPTANCE_LOSS_RATE * overlap.detach())
    regression_loss = REGRESSION_LOSS_WEIGHT * F.mse_loss(states, target_states)
    return torch.lerp(-overlap, cross_entropy, cross_entropy_weight) + regression_loss, overlap.detach()


def _accumulate_gradients(drafter: Eagle3Drafter, dataset: Dataset, starts: Tensor) -> Tensor:
    """Return each draft step's overlap. Threads may call it concurrently, as autograd locks each accumulation."""
    results = [compute_loss(*states, drafter.head) for states in iter_draft_states(drafter, dataset, starts)]
    losses, overlaps = map(torch.stack, zip(*results, strict=True))
    losses.dot(torch.tensor(STEP_WEIGHTS)).backward()
    return overlaps


def _iter_batches(starts: Tensor) -> Iterator[Tensor]:
    while True:
        yield from starts[torch.randperm(len(starts))].tensor_split(max(1, len(starts) // BATCH_SIZE))


def train_drafter(drafter: Eagle3Drafter, dataset: Dataset, starts: Tensor, deadline: float, num_threads: int) -> None:
    """Train until `deadline`. Each thread takes a part of a batch, which scales better than threads within an op."""
    samples = starts[torch.randint(len(starts), (_NUM_EQUALIZATION_SAMPLES,))]
    drafter.equalize_inputs(dataset.next_token_ids[samples], dataset.boundary_states[samples].float())
    parameters = [parameter for parameter in drafter.parameters() if parameter.requires_grad]
    matrix_optimizers = [Muon(parameter) for parameter in parameters if parameter.dim() == 2]
    norm_optimizer = torch.optim.Adam([parameter for parameter in parameters if parameter.dim() == 1])
    decay_duration_s = DECAY_FRACTION * (deadline - time.monotonic())
    overlaps: list[Tensor] = []
    with threadpool_limits(1), ThreadPoolExecutor(num_threads, initializer=_initialize_thread) as pool:
        for step, batch in zip(itertools.count(1), _iter_batches(starts)):
            remaining_s = deadline - time.monotonic()
            if remaining_s <= 0:
                break
            factor = min(1, step / NUM_WARMUP_STEPS, remaining_s / decay_duration_s)
            overlaps += pool.map(partial(_accumulate_gradients, drafter, dataset), batch.chunk(num_threads))
            list(pool.map(partial(Muon.step, learning_rate=factor * MATRIX_LEARNING_RATE), matrix_optimizers))
            norm_optimizer.param_groups[0]["lr"] = factor * NORM_LEARNING_RATE
            norm_optimizer.step()
            drafter.zero_grad()
            if step % LOG_INTERVAL == 0:
                means = ", ".join(f"{mean:.1%}" for mean in torch.stack(overlaps).mean(dim=0))
                log_progress(f"step {step}, epoch {step * BATCH_SIZE / len(starts):.1f}: overlap {means}")
                overlaps.clear()


def _initialize_thread() -> None:
    torch.set_num_threads(1)
    torch.set_flush_denormal(True)  # softmax gradients have many, and they slow down matrix multiplication


@torch.no_grad()
def calibrate_logit_scale(drafter: Eagle3Drafter, dataset: Dataset, held_out_starts: Tensor) -> None:
    """Scale the drafter's logits by the factor with which it most often samples the target's token, given equal noise.

    A drafter's uncertainty is partly its own error, which the noise does not resolve. So the best factor exceeds 1.
    """
    states, target_states = next(iter_draft_states(drafter.eval(), dataset, held_out_starts))
    logits = F.linear(states, drafter.head)
    noise = -TEMPERATURE * torch.empty_like(logits).exponential_().log()
    target_ids = (F.linear(target_states, drafter.head) + noise).argmax(dim=-1)
    match_rates = {
        scale: ((scale * logits + noise).argmax(dim=-1) == target_ids).float().mean() for scale in LOGIT_SCALES
    }
    best_scale = max(LOGIT_SCALES, key=lambda scale: match_rates[scale].item())
    log_progress(f"logit scale {best_scale}: {match_rates[best_scale]:.1%} of held-out first drafts match")
    drafter.norm.weight.mul_(best_scale)
