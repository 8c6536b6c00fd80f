"""The interface between the engine core and a model runner. Arrays are int32 unless another dtype is stated."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple, Protocol

import numpy as np

from actors.common.math_utils import ceil_div
from actors.protocol.image_encoder import ImageEncoder
from actors.protocol.lora import AdapterLoader

NO_LORA_SLOT = -1


@dataclass(frozen=True, slots=True)
class DrafterSpec:
    """What a draft model requires of the engine."""

    max_num_drafts: int  # per sequence and step
    num_lookahead_slots: int  # the positions after the last valid token that drafting writes, in cache group 0
    kv_depends_on_next_token: bool  # whether its KV cache entry at a position depends on the token that follows
    query_len: int = 1  # the rows per sequence of its widest drafting pass
    needs_every_step: bool = True  # if not, it has no cache to maintain, and runs only in steps that propose


@dataclass(frozen=True, slots=True)
class RunnerCapacity:
    """The cache sizes and batch limits that a runner determined at load time. They are equal on all ranks."""

    num_blocks: int  # of cache group 0, the full-attention layers; block ids are 0 to num_blocks - 1
    block_size: int
    max_model_len: int  # at most num_blocks * block_size
    max_num_batched_tokens: int
    max_num_samples: int  # the maximum number of positions sampled in one step; at least max_num_seqs
    vocab_size: int
    memory_bound_token_count: int  # the approximate batch size at which a forward pass becomes compute-bound
    supports_overlap: bool  # whether a step runs on a device while the host schedules the next
    # (window size, number of blocks) of cache groups 1 and later. Each group has separate block ids.
    sliding_window_groups: tuple[tuple[int, int], ...] = ()
    num_state_slots: int = 0  # for the state of recurrent layers; 0 if the model has none
    # If not 0, state slot i is the same memory as this many blocks of cache group 0, from id i * blocks_per_state on.
    blocks_per_state: int = 0
    attention_parity_len: int = 0  # the context length that doubles the cost of a prefill token; 0 if none does
    drafter: DrafterSpec | None = None
    is_pooling: bool = False  # whether the runner is a `PoolingRunner`
    max_num_draft_tokens: int = 2**30  # per step; recurrent layers record the inputs of at most this many


def get_max_window_blocks(window_size: int, block_size: int) -> int:
    """Return a sequence's maximum number of blocks in a sliding-window group, excluding `query_len // block_size`."""
    return ceil_div(window_size, block_size) + 2


class StateIndices(NamedTuple):
    """One row of `ForwardBatch.state_indices`: the recurrent state slots that a sequence reads and writes.

    The query starts from the state in `input_slot`, or from zeros if that is -1. `snapshot_slot` and `output_slot`,
    unless they are -1, receive the state after their token count, which is then positive. Invariants:

    - 0 <= `snapshot_token_count` <= `output_token_count` <= the query length.
    - `output_slot` may equal `input_slot`, but no sequence uses a slot that another writes in the same batch.
    """

    input_slot: int = -1
    snapshot_slot: int = -1
    snapshot_token_count: int = 0
    output_slot: int = -1
    output_token_count: int = 0


NO_NEXT_TOKEN = -1
# One row of `ForwardBatch.draft_requests`. `num_drafts` is equal in all rows, and `seed` is not hashed with a position.
DRAFT_REQUEST_DTYPE = np.dtype(
    [
        ("seed", np.uint64),
        ("seq_index", np.int32),
        ("num_drafts", np.int32),
        ("temperature", np.float32),
        ("top_k", np.int32),
        ("top_p", np.float32),
        ("min_p", np.float32),
    ]
)


@dataclass(slots=True)
class ForwardBatch:
    """The inputs of one forward pass: the concatenated queries of all sequences. Each query follows its cached tokens.

    Each layer writes all keys and values before it reads any, so a sequence may attend to a shared block that another
    sequence fills in the same pass. Cache slots past a sequence's length contain stale values. Block table entries are
    stale past its length too, and in a sliding-window group wherever the block is outside every query token's window.

    With overlap, the batch is planned before the previous step's result is known, as if all its drafts were accepted.
    A query that starts with input id -1 - k continues the sequence whose last sample in that step was k. The runner
    replaces the id by the token sampled after the accepted drafts, and lowers the query's positions by the number of
    rejected ones. Input id -1 - max_num_samples - k stands for element k of that step's flattened `draft_token_ids`.
    """

    input_ids: np.ndarray  # [num_tokens]; negative ids are placeholders
    positions: np.ndarray  # [num_tokens]
    query_start_loc: np.ndarray  # [num_seqs + 1]: the offset of each query in `input_ids`
    seq_lens: np.ndarray  # [num_seqs], including the query
    block_tables: np.ndarray  # [num_cache_groups, num_seqs, max_num_blocks]
    logits_indices: np.ndarray  # [num_samples]: ascending indices into `input_ids`; may be empty
    prompt_logprob_indices: np.ndarray  # [num_prompt_logprobs]: at most num_tokens indices into `input_ids`
    state_indices: np.ndarray | None = None  # [num_seqs] rows of `StateIndices`; may be None without recurrent layers
    # [num_tokens]: the last position that each token attends to in a `bidirectional` layer; None means `positions`.
    # It is at least the token's position, less than its sequence's length, and non-decreasing within a query.
    last_visible_positions: np.ndarray | None = None
    # [num_seqs]: the number of draft tokens that end each query; None if all are 0. `output_token_count` excludes them:
    # after sampling, the runner replays the accepted ones into the state in `output_slot`.
    draft_counts: np.ndarray | None = None
    # [num_seqs]: the token after each query, or NO_NEXT_TOKEN if the step samples it; None unless a draft model runs.
    next_token_ids: np.ndarray | None = None
    draft_requests: np.ndarray | None = None  # [num_proposals] of DRAFT_REQUEST_DTYPE, by ascending `seq_index`
    # The two float64 arrays of a `DraftStopRule`; None unless the draft model may propose fewer than `num_drafts`.
    draft_bin_rates: np.ndarray | None = None
    min_draft_probabilities: np.ndarray | None = None
    # [num_tokens]: each image token's row in the encoder cache, or -1 for a text token; None without image tokens.
    image_embedding_indices: np.ndarray | None = None
    # [num_tokens, 3]: added to `positions` to give the time, row and column positions of M-RoPE; None means zeros.
    mrope_offsets: np.ndarray | None = None
    lora_slots: np.ndarray | None = None  # [num_seqs]: each adapter's slot or NO_LORA_SLOT; None if none has an adapter


@dataclass(slots=True)
class LogitAdjustments:
    """logit = (logit / penalty if logit > 0 else logit * penalty) + bias. Each (sample, token) pair is unique."""

    sample_indices: np.ndarray
    token_ids: np.ndarray
    penalties: np.ndarray  # float32
    biases: np.ndarray  # float32; -inf bans the token


@dataclass(slots=True)
class SamplingMetadata:
    """The sampling parameters for each of `ForwardBatch.logits_indices`.

    They apply in this order: logit adjustments, grammar bitmask, temperature, min-p, top-k, top-p, Gumbel-max.
    A token's Gumbel noise depends only on its id and the sample's seed, and is equal on every kernel backend.
    """

    temperature: np.ndarray  # float32 [num_samples]; 0 is greedy, and any other value is at least 1e-5
    top_k: np.ndarray  # [num_samples]; 0 disables it, and any other value is below vocab_size
    top_p: np.ndarray  # float32 [num_samples]; 1 disables it
    min_p: np.ndarray  # float32 [num_samples]; 0 disables it
    gumbel_seeds: np.ndarray  # uint64 [num_samples], already hashed
    logit_adjustments: LogitAdjustments | None
    # The masks of grammars and of `allowed_token_ids`.
    grammar_bitmask: np.ndarray | None  # [num_masks, ceil(vocab_size / 32)]; bit t % 32 of word t // 32 allows token t
    bitmask_indices: np.ndarray  # [num_samples]: rows of `grammar_bitmask`, or -1 for an unconstrained sample
    logprob_sample_indices: np.ndarray  # the samples whose logprobs are returned
    prompt_target_ids: np.ndarray  # the next prompt token at each of `ForwardBatch.prompt_logprob_indices`
    num_top_logprobs: int


@dataclass(slots=True)
class LogprobArrays:
    """Logprobs of the raw logits. A token's entries in `token_logprobs` and `top_logprobs` are bitwise equal."""

    token_logprobs: np.ndarray  # float32 [num_rows]
    top_token_ids: np.ndarray  # [num_rows, num_top_logprobs], in descending order of probability
    top_logprobs: np.ndarray  # float32 [num_rows, num_top_logprobs]


@dataclass(slots=True)
class SamplerOutput:
    token_ids: np.ndarray  # [num_samples]; always in the vocabulary, even for NaN logits or an all-zero bitmask
    logprobs: LogprobArrays | None  # one row for each of `logprob_sample_indices`; None if that is empty
    prompt_logprobs: LogprobArrays | None  # one row for each of `prompt_target_ids`; None if that is empty
    draft_token_ids: np.ndarray | None = None  # [num_proposals, at most num_drafts]; None without `draft_requests`
    draft_confidences: np.ndarray | None = None  # float32, of the same shape, from 0 to 1; None if the drafter has none


class ModelRunner(AdapterLoader, Protocol):
    """The model as the engine core on rank 0 uses it: each step calls `forward` and then `sample`."""

    capacity: RunnerCapacity

    @property
    def image_encoder(self) -> ImageEncoder | None:
        """None if the model takes no images."""

    def forward(self, batch: ForwardBatch) -> None:
        """Launch the forward pass without waiting for it, so that the host can fill grammar bitmasks concurrently."""

    def sample(self, metadata: SamplingMetadata) -> Callable[[], SamplerOutput]:
        """Launch sampling. The returned function waits for the result, and may be called after the next `forward`."""


class RankRunner(ModelRunner, Protocol):
    """The runner that each rank creates. Ranks other than 0 call only `execute_follower_step`, once per step."""

    def execute_follower_step(self, batch: ForwardBatch) -> None:
        """Run this rank's shard of `forward` and `sample` for the same `batch` as rank 0."""
