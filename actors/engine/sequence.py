"""The state of one sequence, and the table that holds the numeric state of all running sequences as arrays."""

import itertools
import time
from functools import cached_property
from hashlib import sha256

import numpy as np

from actors.engine.logits_processors import LogitsProcessor, create_logits_processor
from actors.engine.multimodal.prompt_images import PromptImage
from actors.engine.spec_decode.acceptance import AcceptanceTracker
from actors.grammar.matcher import GrammarMatcher
from actors.protocol.request import MAX_GREEDY_TEMPERATURE, EngineRequest, TokenLogprob, normalize_top_k
from actors.protocol.runner import NO_LORA_SLOT, RunnerCapacity

NO_ROW = -1
NO_LOGPROBS = -1

_arrival_counter = itertools.count()


class Sequence:
    def __init__(self, request_id: int, request: EngineRequest, index: int, max_model_len: int) -> None:
        sequence_request = request.sequences[index]
        params = sequence_request.sampling_params
        self._sequence_request = sequence_request
        self.request_id = request_id
        self.index = index  # into `request.sequences`
        self.tenant = request.tenant
        self.priority = request.priority
        self.arrival_index = next(_arrival_counter)
        self.arrival_time = time.monotonic()
        self.first_scheduled_time = self.arrival_time
        self._is_traced = request.is_traced
        self.sampling_params = params
        self.seed = int.from_bytes(sha256(repr((params.seed, sequence_request.sample_index)).encode()).digest()[:8])
        self.stop_token_ids = frozenset(params.stop_token_ids)
        self.num_prompt_tokens = len(sequence_request.prompt_token_ids)
        self.num_initial_tokens = len(sequence_request.prompt_token_ids) + len(sequence_request.resumed_token_ids)
        self.max_length = max_model_len
        if params.max_tokens is not None:
            self.max_length = min(max_model_len, len(sequence_request.prompt_token_ids) + params.max_tokens)

        self.cache_salt = request.salt
        self.lora_slot = NO_LORA_SLOT
        self.extra_cache_keys = sequence_request.extra_cache_keys
        self.images: list[PromptImage] = []  # set by `ImageScheduler.attach_images`
        self.block_hashes: list[bytes] = []
        self.grammar = sequence_request.grammar
        self.matcher: GrammarMatcher | None = None
        self.acceptance_tracker: AcceptanceTracker | None = None

        self.row = NO_ROW  # in the `SequenceTable`
        self.num_preemptions = 0
        self.is_blocked = False  # not schedulable until a background thread has built its matcher or its mask
        self.is_suspended = False  # not schedulable until its adapter has a slot again
        self.is_finished = False

        # The first output carries `num_cached_tokens` and `prompt_logprobs`. A resumed sequence has sent it already.
        self.has_output = bool(sequence_request.resumed_token_ids)
        self.num_cached_tokens = 0
        self.prompt_logprobs: list[TokenLogprob] | None = None
        if params.prompt_logprobs is not None and not sequence_request.resumed_token_ids:
            self.prompt_logprobs = []

    def mark_scheduled(self) -> float:
        """Record the first admission, and return the time spent in the queue."""
        self.first_scheduled_time = time.monotonic()
        return self.first_scheduled_time - self.arrival_time

    def measure_prefill_time_s(self) -> float:
        """Return 0 unless the request is traced, so that other outputs are deterministic."""
        return time.monotonic() - self.first_scheduled_time if self._is_traced else 0.0

    # The two cached properties are lazy, so that adding a request with many sequences does not delay a step.

    @cached_property
    def initial_token_ids(self) -> np.ndarray:
        """The tokens that the next admission prefills. A preemption replaces them."""
        return np.array(self._sequence_request.prompt_token_ids + self._sequence_request.resumed_token_ids, np.int32)

    @cached_property
    def logits_processor(self) -> LogitsProcessor | None:
        return create_logits_processor(self._sequence_request)

    @cached_property
    def allowed_token_bitmask(self) -> np.ndarray:
        """The leading words of a row of `SamplingMetadata.grammar_bitmask`; the other words are 0."""
        token_ids = np.array(self.sampling_params.allowed_token_ids)
        words = np.zeros(token_ids.max() // 32 + 1, np.uint32)
        np.bitwise_or.at(words, token_ids // 32, (1 << token_ids % 32).astype(np.uint32))
        return words.view(np.int32)

    @property
    def scheduling_order(self) -> tuple[int, int]:
        """Within a tenant, the lowest value is scheduled first and the highest is preempted first, as in vLLM."""
        return self.priority, self.arrival_index

    @property
    def num_pending_prompt_logprobs(self) -> int:
        if self.prompt_logprobs is None:
            return 0
        return self.num_prompt_tokens - 1 - len(self.prompt_logprobs)


class SequenceTable:
    """One row per running sequence, so that a step is scheduled and built with array operations.

    A row of `token_ids` holds `num_tokens` prompt and output tokens, then any placeholders and drafts. The KV cache
    holds, or a launched step is about to write, the first `num_computed_tokens` of them if it accepts all its drafts.
    """

    def __init__(self, num_rows: int, capacity: RunnerCapacity) -> None:
        self.num_rows = num_rows
        self.num_running = 0  # the number of rows that are set in `is_running`
        self.sequences: dict[int, Sequence] = {}
        self._vocab_size = capacity.vocab_size
        self._free_rows = list(reversed(range(num_rows)))
        self._tenant_ids: dict[str, int] = {}

        # The operating system commits the pages of this array only as sequences reach them.
        self.token_ids = np.zeros((num_rows, capacity.max_model_len + 1), np.int32)
        self.num_tokens = np.zeros(num_rows, np.int32)
        self.num_prompt_tokens = np.zeros(num_rows, np.int32)
        self.num_computed_tokens = np.zeros(num_rows, np.int32)
        self.max_lengths = np.zeros(num_rows, np.int32)
        self.num_blocks = np.zeros(num_rows, np.int32)
        self.num_cached_blocks = np.zeros(num_rows, np.int32)

        self.is_running = np.zeros(num_rows, np.bool_)
        self.is_blocked = np.zeros(num_rows, np.bool_)
        self.can_draft = np.zeros(num_rows, np.bool_)  # sampled by the last step, and not blocked since
        self.tenant_ids = np.zeros(num_rows, np.intp)
        self.arrival_indices = np.zeros(num_rows, np.int64)
        self.lora_slots = np.zeros(num_rows, np.int32)
        # For the step being scheduled. `target_lengths` is `num_tokens` plus the most that are in flight.
        self.target_lengths = np.zeros(num_rows, np.int32)
        self.num_scheduled_tokens = np.zeros(num_rows, np.int32)
        self.chunk_limits: np.ndarray | None = None  # for a model with images: the lengths that chunks must not exceed

        self.temperature = np.zeros(num_rows, np.float32)
        self.top_p = np.zeros(num_rows, np.float32)
        self.min_p = np.zeros(num_rows, np.float32)
        self.top_k = np.zeros(num_rows, np.int32)
        self.seeds = np.zeros(num_rows, np.uint64)
        self.num_logprobs = np.zeros(num_rows, np.int32)
        self.needs_prompt_logprobs = np.zeros(num_rows, np.bool_)
        self.has_logits_processor = np.zeros(num_rows, np.bool_)
        self.has_allowed_token_ids = np.zeros(num_rows, np.bool_)
        self.has_grammar = np.zeros(num_rows, np.bool_)

    @property
    def num_tenants(self) -> int:
        return len(self._tenant_ids)

    def get_tenant_id(self, tenant: str) -> int:
        """Return a small integer for `tenant`, for use as an array index."""
        return self._tenant_ids.setdefault(tenant, len(self._tenant_ids))

    def get_running_rows(self) -> np.ndarray:
        return self.is_running.nonzero()[0]

    def add_sequence(self, sequence: Sequence) -> int:
        """Copy `sequence` into a free row, and return the row."""
        row = self._free_rows.pop()
        sequence.row = row
        self.sequences[row] = sequence
        num_tokens = len(sequence.initial_token_ids)
        self.token_ids[row, :num_tokens] = sequence.initial_token_ids
        self.num_tokens[row] = num_tokens
        self.num_prompt_tokens[row] = sequence.num_prompt_tokens
        self.target_lengths[row] = num_tokens
        self.can_draft[row] = False
        self.max_lengths[row] = sequence.max_length
        self.is_blocked[row] = sequence.is_blocked
        self.tenant_ids[row] = self.get_tenant_id(sequence.tenant)
        self.arrival_indices[row] = sequence.arrival_index
        self.lora_slots[row] = sequence.lora_slot

        params = sequence.sampling_params
        self.temperature[row] = params.temperature if params.temperature > MAX_GREEDY_TEMPERATURE else 0
        self.top_p[row] = params.top_p
        self.min_p[row] = params.min_p
        self.top_k[row] = normalize_top_k(params.top_k, self._vocab_size)
        self.seeds[row] = sequence.seed
        self.num_logprobs[row] = NO_LOGPROBS if params.logprobs is None else params.logprobs
        self.needs_prompt_logprobs[row] = sequence.num_pending_prompt_logprobs > 0
        self.has_logits_processor[row] = sequence.logits_processor is not None
        self.has_allowed_token_ids[row] = bool(sequence.sampling_params.allowed_token_ids)
        self.has_grammar[row] = sequence.grammar is not None
        return row

    def remove_sequence(self, sequence: Sequence) -> None:
        del self.sequences[sequence.row]
        self._free_rows.append(sequence.row)
        sequence.row = NO_ROW

    def get_token_ids(self, sequence: Sequence) -> np.ndarray:
        """Return the prompt and output tokens of `sequence`, as a view that is valid while it keeps its row."""
        if sequence.row == NO_ROW:
            return sequence.initial_token_ids
        return self.token_ids[sequence.row, : self.num_tokens[sequence.row]]
