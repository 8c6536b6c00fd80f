"""Model runners that run no model, for measuring the overhead of the rest of the server."""

import math
import re
import time
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import replace

import numpy as np
from tokenizers import Tokenizer

from actors.checkpoint import get_tokenizer_directory
from actors.protocol.lora import AdapterFiles
from actors.protocol.runner import (
    DrafterSpec,
    ForwardBatch,
    LogprobArrays,
    RunnerCapacity,
    SamplerOutput,
    SamplingMetadata,
)
from actors.settings import ModelSettings

STEP_DURATION_S = 0.01  # of FixedLatencyRunner
DRAFT_ACCEPTANCE_RATE = 0.75  # of DraftingNoOpRunner
_DEFAULT_MAX_MODEL_LEN = 8192
_DEFAULT_MAX_NUM_BATCHED_TOKENS = 8192
_BLOCK_SIZE = 16


class NoOpRunner:
    """Returns random tokens immediately. It reports a GPU-like capacity, and ignores grammar masks and logprobs."""

    def __init__(self, settings: ModelSettings, vocab_size: int = 128_256) -> None:
        max_model_len = settings.max_model_len or _DEFAULT_MAX_MODEL_LEN
        self.image_encoder = None
        self.capacity = RunnerCapacity(
            num_blocks=settings.max_num_seqs * math.ceil(max_model_len / _BLOCK_SIZE),
            block_size=_BLOCK_SIZE,
            max_model_len=max_model_len,
            max_num_batched_tokens=settings.max_num_batched_tokens or _DEFAULT_MAX_NUM_BATCHED_TOKENS,
            max_num_samples=2 * settings.max_num_seqs,
            vocab_size=vocab_size,
            memory_bound_token_count=128,
            supports_overlap=True,
        )

    def forward(self, batch: ForwardBatch) -> None:
        pass

    def execute_follower_step(self, batch: ForwardBatch) -> None:
        pass

    def load_adapter(self, slot: int, files: AdapterFiles) -> Future[None]:
        future: Future[None] = Future()
        future.set_result(None)
        return future

    def sample(self, metadata: SamplingMetadata) -> Callable[[], SamplerOutput]:
        token_ids = (metadata.gumbel_seeds % np.uint64(self.capacity.vocab_size)).astype(np.int32)
        return lambda: SamplerOutput(token_ids, None, None)


class DraftingNoOpRunner(NoOpRunner):
    """Also proposes random drafts, and samples each of their tokens with probability `DRAFT_ACCEPTANCE_RATE`."""

    def __init__(self, settings: ModelSettings, num_drafts: int) -> None:
        super().__init__(settings)
        self.capacity = replace(
            self.capacity,
            max_num_samples=(1 + num_drafts) * settings.max_num_seqs,
            memory_bound_token_count=64 * settings.max_num_seqs,  # so that the draft budget is full at any batch size
            drafter=DrafterSpec(num_drafts, num_lookahead_slots=num_drafts - 1, kv_depends_on_next_token=True),
        )
        self._rng = np.random.default_rng(0)
        self._placeholder_values = np.zeros(2 * self.capacity.max_num_samples, np.int32)

    def forward(self, batch: ForwardBatch) -> None:
        self._batch = batch

    def sample(self, metadata: SamplingMetadata) -> Callable[[], SamplerOutput]:
        output = super().sample(metadata)()
        next_ids = self._batch.input_ids[self._batch.logits_indices[1:]]
        first_draft_index = self.capacity.max_num_samples
        is_accepted = (next_ids < -first_draft_index) & (self._rng.random(len(next_ids)) < DRAFT_ACCEPTANCE_RATE)
        output.token_ids[:-1][is_accepted] = self._placeholder_values[-1 - next_ids[is_accepted]]
        if (requests := self._batch.draft_requests) is not None:
            shape = (len(requests), requests["num_drafts"][0])
            output.draft_token_ids = self._rng.integers(self.capacity.vocab_size, size=shape, dtype=np.int32)
            output.draft_confidences = self._rng.random(shape, np.float32)
            self._placeholder_values[first_draft_index:][: math.prod(shape)] = output.draft_token_ids.ravel()
        return lambda: output


class FixedLatencyRunner(NoOpRunner):
    """Finishes each step on a tick of the monotonic clock, which ticks every `STEP_DURATION_S`.

    A step's token is the word at index `tick % num_words` of `get_word_tokens`, so a client can compute the
    delivery delay of each token from its text.
    """

    def __init__(self, settings: ModelSettings, rank: int, num_threads: int) -> None:
        super().__init__(settings, load_tokenizer(settings).get_vocab_size())
        self._word_token_ids = np.array(list(get_word_tokens(settings).values()), np.int32)
        self._last_tick = 0

    def sample(self, metadata: SamplingMetadata) -> Callable[[], SamplerOutput]:
        # Ticks that passed with no step are skipped, like the idle time of a device.
        tick = max(self._last_tick, int(time.monotonic() / STEP_DURATION_S)) + 1
        self._last_tick = tick
        token_id = self._word_token_ids[tick % len(self._word_token_ids)]
        token_ids = np.full(len(metadata.temperature), token_id, np.int32)
        logprobs = self._build_logprobs(tick, len(metadata.logprob_sample_indices), metadata.num_top_logprobs)

        def wait_for_tick() -> SamplerOutput:
            time.sleep(max(0, tick * STEP_DURATION_S - time.monotonic()))
            return SamplerOutput(token_ids, logprobs, None)

        return wait_for_tick

    def _build_logprobs(self, tick: int, num_rows: int, num_top_logprobs: int) -> LogprobArrays | None:
        if not num_rows:
            return None
        top_token_ids = np.tile(np.roll(self._word_token_ids, -tick)[:num_top_logprobs], (num_rows, 1))
        # Like a real logprob, pi has a long decimal form to serialize.
        sampled_logprobs = np.full(num_rows, -np.pi, np.float32)
        top_logprobs = np.full((num_rows, num_top_logprobs), -np.pi, np.float32)
        return LogprobArrays(sampled_logprobs, top_token_ids, top_logprobs)


def get_word_tokens(settings: ModelSettings) -> dict[str, int]:
    """Return {word: token id} for the tokens that are a space and a lowercase word, in order of token id."""
    tokenizer = load_tokenizer(settings)
    texts = tokenizer.decode_batch([[token_id] for token_id in range(tokenizer.get_vocab_size())])
    return {text.lstrip(): token_id for token_id, text in enumerate(texts) if re.fullmatch(" [a-z]+", text)}


def load_tokenizer(settings: ModelSettings) -> Tokenizer:
    return Tokenizer.from_file(str(get_tokenizer_directory(settings) / "tokenizer.json"))
