"""A fake runner whose tokens depend on the full cached context, so that any lost, repeated or misplaced token shows."""

import random
import time
from collections import defaultdict
from dataclasses import fields, replace
from zlib import crc32

import numpy as np
import pytest

from actors.common.math_utils import ceil_div
from actors.engine.core import EngineCore
from actors.protocol.request import EngineRequest, SamplingParams, SequenceOutput, SequenceRequest
from actors.protocol.runner import NO_NEXT_TOKEN, LogprobArrays, RunnerCapacity, SamplerOutput, StateIndices
from actors.protocol.sampling import compute_gumbel_seeds, get_confidence_bins
from actors.settings import ModelSettings

VOCAB_SIZE = 64
UNINITIALIZED = -9
TIMEOUT_S = 120

parametrize_overlap = pytest.mark.parametrize("supports_overlap", [False, True], ids=["synchronous", "overlapped"])


def make_token_ids(count, seed=0):
    return random.Random(seed).choices(range(VOCAB_SIZE), k=count)


def compute_fake_logits(context):
    """Usually favor the token five positions back, so that n-gram drafts are sometimes accepted."""
    rng = np.random.default_rng(crc32(np.array(context, np.int32).tobytes()))
    logits = rng.normal(size=VOCAB_SIZE).astype(np.float32)
    if len(context) >= 5 and rng.random() < 0.85:
        logits[context[-5] % VOCAB_SIZE] += 12  # an image embedding may exceed the vocabulary
    return logits


def generate_greedy_reference(prompt, num_tokens):
    context = list(prompt)
    for _ in range(num_tokens):
        context.append(int(compute_fake_logits(context).argmax()))
    return context[len(prompt) :]


def make_shared_pool_options(num_frames, blocks_per_state):
    """Return the `FakeRunner` options for one pool of blocks and recurrent states."""
    return {
        "num_blocks": num_frames * blocks_per_state,
        "num_state_slots": num_frames,
        "blocks_per_state": blocks_per_state,
    }


class FakeRunner:
    """`layer_options` are the fields of its capacity that describe the other caches. Every step checks those caches.

    With a `drafter`, each draft token is the target's own with probability `draft_accuracy`. The clock advances by
    `get_step_duration(batch)`.
    """

    def __init__(
        self,
        num_blocks=256,
        block_size=4,
        max_model_len=256,
        token_budget=64,
        supports_overlap=False,
        memory_bound_token_count=64,
        max_num_samples=24,
        draft_accuracy=1.0,
        has_confidences=False,
        **layer_options,
    ):
        self.image_encoder = None
        self.capacity = RunnerCapacity(
            num_blocks=num_blocks,
            block_size=block_size,
            max_model_len=max_model_len,
            max_num_batched_tokens=token_budget,
            max_num_samples=max_num_samples,
            vocab_size=VOCAB_SIZE,
            memory_bound_token_count=memory_bound_token_count,
            supports_overlap=supports_overlap,
            **layer_options,
        )
        self.batches = []
        self.injected_error = None
        self._full_cache = np.full((num_blocks, block_size), UNINITIALIZED, np.int32)
        self._window_caches = [
            np.full((count, block_size), UNINITIALIZED) for _, count in self.capacity.sliding_window_groups
        ]
        self._states = [None] * self.capacity.num_state_slots
        self._placeholder_values = {}
        self._rejected_counts = {}  # by the placeholder of the anchor
        self._drafter_cache = np.full((num_blocks, block_size), UNINITIALIZED, np.int32)
        self.draft_accuracy = draft_accuracy
        self._has_confidences = has_confidences
        self._rng = random.Random(0)
        self.time = 0.0
        self.model_draft_counts = []  # per step

    def get_step_duration(self, batch):
        num_drafts = self.model_draft_counts[-1]
        cost = self.capacity.memory_bound_token_count + len(batch.input_ids)
        return cost + 0.05 * num_drafts * (self.capacity.memory_bound_token_count + len(batch.seq_lens))

    def count_computed_tokens(self):
        return sum(len(batch.input_ids) for batch in self.batches)

    def forward(self, batch):
        if error := self.injected_error:
            self.injected_error = None
            raise error
        capacity = self.capacity
        self.batches.append(batch)
        batch = self._batch = self._resolve_placeholders(batch)
        input_ids = batch.input_ids
        assert 0 < len(input_ids) <= capacity.max_num_batched_tokens
        assert len(batch.logits_indices) <= capacity.max_num_samples
        arrays = [getattr(batch, field.name) for field in fields(batch) if "draft" not in field.name]
        assert all(array is None or array.dtype == np.int32 for array in arrays)
        sequence_indices = np.repeat(np.arange(len(batch.seq_lens)), np.diff(batch.query_start_loc))
        assert (batch.positions[batch.query_start_loc[1:] - 1] + 1 == batch.seq_lens).all()
        block_indices, offsets = np.divmod(batch.positions, capacity.block_size)
        self._full_cache[batch.block_tables[0, sequence_indices, block_indices], offsets] = input_ids
        contexts = [
            self._full_cache[block_table].ravel()[:length]
            for block_table, length in zip(batch.block_tables[0], batch.seq_lens, strict=True)
        ]
        assert all(UNINITIALIZED not in context for context in contexts)
        self._check_windows(batch, contexts, sequence_indices)
        if capacity.blocks_per_state:
            self._invalidate_aliases(batch)
        if self._states:
            self._check_states(batch, contexts)

        def compute_logits(index):
            return compute_fake_logits(contexts[sequence_indices[index]][: batch.positions[index] + 1])

        self._sample_logits = [compute_logits(index) for index in batch.logits_indices]
        self._prompt_logits = [compute_logits(index) for index in batch.prompt_logprob_indices]
        self._contexts = [context.tolist() for context in contexts]

    def _resolve_placeholders(self, batch):
        assert self.capacity.supports_overlap or (batch.input_ids >= 0).all()
        first_ids = batch.input_ids[batch.query_start_loc[:-1]]
        offsets = np.array([self._rejected_counts[token_id] if token_id < 0 else 0 for token_id in first_ids], np.int32)
        input_ids = [self._placeholder_values[token_id] if token_id < 0 else token_id for token_id in batch.input_ids]
        return replace(
            batch,
            input_ids=np.array(input_ids, np.int32),
            positions=batch.positions - offsets.repeat(np.diff(batch.query_start_loc)),
            seq_lens=batch.seq_lens - offsets,
        )

    def _check_windows(self, batch, contexts, sequence_indices):
        """Like an attention key, each cache entry depends on all tokens up to its position."""
        block_indices, offsets = np.divmod(batch.positions, self.capacity.block_size)
        chunk_starts = batch.positions[batch.query_start_loc[:-1]]
        groups = zip(self._window_caches, batch.block_tables[1:], self.capacity.sliding_window_groups, strict=True)
        for cache, block_tables, (window_size, _) in groups:
            keys = [np.cumsum((context + 1) * np.arange(1, len(context) + 1) ** 3) for context in contexts]
            new_keys = [
                keys[index][position] for index, position in zip(sequence_indices, batch.positions, strict=True)
            ]
            cache[block_tables[sequence_indices, block_indices], offsets] = new_keys
            for expected, block_table, start in zip(keys, block_tables, chunk_starts, strict=True):
                window = slice(max(0, start + 1 - window_size), len(expected))
                assert (cache[block_table].ravel()[window] == expected[window]).all()

    def _invalidate_aliases(self, batch):
        """Using a frame for blocks destroys the state in it, and using it for a state destroys its blocks."""
        capacity = self.capacity
        block_frames = set()
        for block_table, length in zip(batch.block_tables[0], batch.seq_lens, strict=True):
            block_frames.update(block_table[: ceil_div(length, capacity.block_size)] // capacity.blocks_per_state)
        input_slots, snapshot_slots, _, output_slots, _ = batch.state_indices.T
        state_frames = {*input_slots, *snapshot_slots, *output_slots} - {-1}
        assert block_frames.isdisjoint(state_frames)
        for frame in block_frames:
            self._states[frame] = None
        self._full_cache.reshape(len(self._states), -1)[list(state_frames)] = UNINITIALIZED

    def _check_states(self, batch, contexts):
        """A recurrent state is the list of tokens that it has consumed."""
        columns = StateIndices(*batch.state_indices.T)
        destination_slots = [slot for slot in (*columns.snapshot_slot, *columns.output_slot) if slot >= 0]
        assert len(set(destination_slots)) == len(destination_slots)
        chunk_starts = batch.positions[batch.query_start_loc[:-1]]
        for context, start, row in zip(contexts, chunk_starts, batch.state_indices, strict=True):
            indices = StateIndices(*row)
            assert indices.input_slot == indices.output_slot or indices.input_slot not in destination_slots
            assert (self._states[indices.input_slot] if indices.input_slot >= 0 else []) == context[:start].tolist()
            assert 0 <= indices.snapshot_token_count <= indices.output_token_count <= len(context) - start
            assert indices.output_token_count > 0
            if indices.snapshot_slot >= 0:
                assert indices.snapshot_token_count > 0
                self._states[indices.snapshot_slot] = context[: start + indices.snapshot_token_count].tolist()
            self._states[indices.output_slot] = context[: start + indices.output_token_count].tolist()

    def sample(self, metadata):
        token_ids = np.array(
            [_sample_token(index, logits.copy(), metadata) for index, logits in enumerate(self._sample_logits)],
            np.int32,
        )
        indices = metadata.logprob_sample_indices
        logprob_logits = [self._sample_logits[index] for index in indices]
        logprobs = _compute_logprobs(logprob_logits, token_ids[indices], metadata.num_top_logprobs)
        prompt_logprobs = _compute_logprobs(self._prompt_logits, metadata.prompt_target_ids, metadata.num_top_logprobs)
        output = SamplerOutput(token_ids, logprobs, prompt_logprobs)
        sequences = self._accept_drafts(token_ids)
        if self._batch.next_token_ids is not None and self.capacity.drafter.needs_every_step:
            self._extend_drafter_cache(sequences)
        self.model_draft_counts.append(0)
        if self._batch.draft_requests is not None:
            self._propose_drafts(sequences, output)
        duration = self.get_step_duration(self._batch)

        def wait_for_output():
            self.time += duration
            return output

        return wait_for_output

    def _accept_drafts(self, sampled_ids):
        """Return each sequence's valid tokens, and the token that follows them."""
        batch = self._batch
        sample_by_token_index = {token_index: index for index, token_index in enumerate(batch.logits_indices)}
        assert batch.draft_counts is None or 0 < batch.draft_counts.sum() <= self.capacity.max_num_draft_tokens
        self._placeholder_values = {}
        self._rejected_counts = {}
        sequences = []
        for seq_index, context in enumerate(self._contexts):
            last_sample = sample_by_token_index.get(batch.query_start_loc[seq_index + 1] - 1)
            if batch.next_token_ids is not None:
                assert (batch.next_token_ids[seq_index] == NO_NEXT_TOKEN) == (last_sample is not None)
            if last_sample is None:
                sequences.append([*context, None if batch.next_token_ids is None else batch.next_token_ids[seq_index]])
                continue
            num_rejected = 0 if batch.draft_counts is None else batch.draft_counts[seq_index]
            while num_rejected and context[-num_rejected] == sampled_ids[last_sample - num_rejected]:
                num_rejected -= 1
            anchor_id = sampled_ids[last_sample - num_rejected]
            self._placeholder_values[-1 - last_sample] = anchor_id
            self._rejected_counts[-1 - last_sample] = num_rejected
            valid_ids = context[: len(context) - num_rejected]
            if self._states:
                self._states[StateIndices(*batch.state_indices[seq_index]).output_slot] = valid_ids
            sequences.append([*valid_ids, anchor_id])
        return sequences

    def _extend_drafter_cache(self, sequences):
        """An entry is the next token or the position's own, and must be right for every cached position."""
        batch = self._batch
        shift = 1 if self.capacity.drafter.kv_depends_on_next_token else 0
        entries = [token_ids[shift:][: len(token_ids) - 1] for token_ids in sequences]
        for seq_index, start in enumerate(batch.positions[batch.query_start_loc[:-1]]):
            self._write_drafter_cache(seq_index, range(start, batch.seq_lens[seq_index]), UNINITIALIZED)
            self._write_drafter_cache(seq_index, range(start, len(entries[seq_index])), entries[seq_index][start:])
        for block_table, expected in zip(batch.block_tables[0], entries, strict=True):
            assert self._drafter_cache[block_table].ravel()[: len(expected)].tolist() == expected

    def _write_drafter_cache(self, seq_index, positions, values):
        block_indices, offsets = np.divmod(np.array(positions, int), self.capacity.block_size)
        self._drafter_cache[self._batch.block_tables[0, seq_index, block_indices], offsets] = values

    def _propose_drafts(self, sequences, output):
        capacity = self.capacity
        requests = self._batch.draft_requests
        num_drafts = requests["num_drafts"][0]
        assert 0 < num_drafts <= capacity.drafter.max_num_drafts
        assert len(requests) * max(num_drafts, capacity.drafter.query_len) <= capacity.max_num_samples
        output.draft_token_ids = np.zeros((len(requests), num_drafts), np.int32)
        confidences = np.zeros(output.draft_token_ids.shape, np.float32)
        for index, request in enumerate(requests):
            context = list(sequences[request["seq_index"]])
            lookahead = range(len(context) - 1, len(context) - 1 + capacity.drafter.num_lookahead_slots)
            assert lookahead.stop <= capacity.max_model_len
            self._write_drafter_cache(request["seq_index"], lookahead, UNINITIALIZED)
            for depth in range(num_drafts):
                [seed] = compute_gumbel_seeds(request["seed"], np.array([len(context) - 1]))
                token_id = _sample_gumbel_max(compute_fake_logits(context), request["temperature"], seed)
                is_right = self._rng.random() < self.draft_accuracy
                context.append(token_id if is_right else (token_id + 1) % VOCAB_SIZE)
                output.draft_token_ids[index, depth] = context[-1]
                confidences[index, depth] = 0.6 if is_right else 0.4
        if self._batch.draft_bin_rates is not None:
            mean_probabilities = self._batch.draft_bin_rates[get_confidence_bins(confidences)].cumprod(1).mean(0)
            num_drafts = 1 + np.append(mean_probabilities[:-1] < self._batch.min_draft_probabilities[1:], True).argmax()
            output.draft_token_ids = output.draft_token_ids[:, :num_drafts]
        self.model_draft_counts[-1] = num_drafts
        if self._has_confidences:
            output.draft_confidences = confidences[:, :num_drafts]
        for index, token_id in enumerate(output.draft_token_ids.ravel()):
            self._placeholder_values[-1 - capacity.max_num_samples - index] = token_id


def _sample_token(index, logits, metadata):
    if adjustments := metadata.logit_adjustments:
        is_selected = adjustments.sample_indices == index
        token_ids = adjustments.token_ids[is_selected]
        penalties = adjustments.penalties[is_selected]
        assert len(set(token_ids)) == len(token_ids)
        values = logits[token_ids]
        logits[token_ids] = (
            np.where(values > 0, values / penalties, values * penalties) + adjustments.biases[is_selected]
        )
    if metadata.bitmask_indices[index] >= 0:
        is_allowed = np.unpackbits(
            metadata.grammar_bitmask[metadata.bitmask_indices[index]].view(np.uint8), bitorder="little"
        )
        logits[is_allowed == 0] = -np.inf
    return _sample_gumbel_max(logits, metadata.temperature[index], metadata.gumbel_seeds[index])


def _sample_gumbel_max(logits, temperature, seed):
    if temperature:
        logits = logits / temperature + np.random.default_rng(seed).gumbel(size=VOCAB_SIZE)
    return logits.argmax()


def _compute_logprobs(logit_rows, token_ids, num_top_logprobs):
    if not logit_rows:
        return None
    logprobs = np.array([row - np.logaddexp.reduce(row) for row in logit_rows])
    top_token_ids = np.argsort(-logprobs)[:, :num_top_logprobs]
    top_logprobs = np.take_along_axis(logprobs, top_token_ids, 1)
    return LogprobArrays(logprobs[np.arange(len(logit_rows)), token_ids], top_token_ids, top_logprobs)


class EngineHarness:
    """Drives an `EngineCore`, and accumulates the outputs of each sequence by (request id, index)."""

    def __init__(self, runner=None, matchers=None, **settings):
        self.runner = runner or FakeRunner()
        model_settings = ModelSettings(**{"model": "m", "max_num_seqs": 8} | settings)
        # A real runner's clock stands still, so that the machine's load cannot change the drafts.
        self.core = EngineCore(self.runner, model_settings, matchers, clock=lambda: getattr(self.runner, "time", 0.0))
        self.outputs = {}
        self.failures = {}
        self.finished_request_ids = []
        self.output_deltas = defaultdict(list)
        self._resumed_counts = {}

    @property
    def stats(self):
        return self.core.scheduler.stats

    def add_request(
        self,
        prompt,
        tenant="",
        grammar=None,
        resumed=(),
        n=1,
        priority=0,
        extra_cache_keys=(),
        adapter=None,
        **sampling_options,
    ):
        params = SamplingParams(**{"temperature": 0, "max_tokens": 12} | sampling_options)
        sequences = [
            SequenceRequest(list(prompt), params, index, grammar, list(resumed), list(extra_cache_keys))
            for index in range(n)
        ]
        request_id = len(self._resumed_counts) + 1
        self._resumed_counts[request_id] = len(resumed)
        self.core.add_request(
            request_id, EngineRequest("request", sequences, tenant, priority=priority, adapter=adapter)
        )
        return request_id

    def step(self, count=1):
        for _ in range(count):
            has_stepped = self.core.step()
            outputs, finished_request_ids = self.core.pop_outputs()
            self.finished_request_ids += finished_request_ids
            self.failures.update(outputs.failures)
            for request_id, delta in outputs.outputs:
                self._accumulate_output(request_id, delta)
            if not has_stepped:
                time.sleep(0.0002)  # releases the GIL to the grammar threads

    def wait_for_matchers(self):
        """Wait until the matchers of all added requests are built, so that thread timing cannot affect the schedule."""
        for executor in self.core._structured_output._build_executors.values():
            executor.submit(lambda: None).result(TIMEOUT_S)

    def run_until(self, condition):
        deadline = time.monotonic() + TIMEOUT_S
        while not condition():
            assert time.monotonic() < deadline, f"the condition was still false after {TIMEOUT_S} s"
            self.step()

    def run_until_finished(self):
        self.run_until(lambda: not self.core.has_unfinished_requests())
        self.step(2)
        assert self.core.scheduler.kv_cache.get_usage() == 0
        assert not self.core.scheduler.table.sequences
        assert sorted(self.finished_request_ids) == list(self._resumed_counts)

    def generate(self, prompt, **options):
        """Run one request, and return the output of its first sequence. Raise its error if it fails."""
        request_id = self.add_request(prompt, **options)
        self.wait_for_matchers()
        self.run_until_finished()
        if request_id in self.failures:
            raise self.failures[request_id]
        return self.outputs[request_id, 0]

    def count_output_tokens(self, request_id):
        return sum(len(delta.token_ids) for delta in self.output_deltas.get(request_id, ()))

    def _accumulate_output(self, request_id, delta):
        self.output_deltas[request_id].append(delta)
        empty_output = SequenceOutput(delta.index, [], None, [], delta.num_cached_tokens, delta.prompt_logprobs)
        output = self.outputs.setdefault((request_id, delta.index), empty_output)
        assert output.finish_reason is None
        assert delta.token_offset == self._resumed_counts[request_id] + len(output.token_ids)
        output.token_ids += delta.token_ids
        output.logprobs += delta.logprobs or []
        output.finish_reason = delta.finish_reason
