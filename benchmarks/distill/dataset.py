"""Generates replies with Headrace's engine, and keeps the target's hidden states at every position."""

import itertools
import random
import time
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from actors.engine.core import EngineCore
from actors.protocol.request import EngineRequest, SamplingParams, SequenceRequest
from actors.protocol.runner import SamplerOutput, SamplingMetadata
from actors.settings import ModelSettings
from actors.worker.kernels.draft_ops import create_draft_ops
from actors.worker.layers.hidden_state_capture import FINAL_NORM_OUTPUT, HiddenStateCapture
from actors.worker.load_plan import LoadPlan
from actors.worker.model_runner import TorchModelRunner
from benchmarks.distill.prompts import Prompt, PromptGenerator
from serve_app.bench.report import log_progress

BATCH_SIZE = 64
MAX_MODEL_LEN = 1024
MAX_REPLY_TOKENS = 256
TEMPERATURES = (0.4, 0.8, 0.8, 0.9)  # greedy text of a small model is mostly repetition
LOG_INTERVAL_REQUESTS = 200


class Dataset(NamedTuple):
    """The concatenated positions of all sequences."""

    next_token_ids: Tensor  # [num_tokens]: the token after each position
    boundary_states: Tensor  # bfloat16 [num_tokens, num_boundaries * hidden_size]
    final_states: Tensor  # bfloat16 [num_tokens, hidden_size]: the input of `lm_head`
    is_reply: Tensor  # bool [num_tokens]: whether the next token was generated


class _Query(NamedTuple):
    token_ids: Tensor
    states: Tensor


class _RecordingRunner(TorchModelRunner):
    """Needs prefix caching to be off, so that a running sequence's first block id identifies it."""

    def __init__(self, settings: ModelSettings, boundaries: list[int], num_threads: int) -> None:
        self.sequences: list[list[_Query]] = []
        self.num_tokens = 0
        self._boundaries = [*boundaries, FINAL_NORM_OUTPUT]
        self._sequences_by_block: dict[int, list[_Query]] = {}
        super().__init__(settings, num_threads=num_threads)

    def _load_model(self, settings: ModelSettings, plan: LoadPlan) -> None:
        super()._load_model(settings, plan)
        draft_ops = create_draft_ops(self.backend)
        hidden_size = self.model.config.hidden_size
        self._capture = HiddenStateCapture(draft_ops, self._boundaries, hidden_size, plan.limits.max_num_tokens)
        self.model.hidden_state_capture = self._capture

    def sample(self, sampling_metadata: SamplingMetadata) -> Callable[[], SamplerOutput]:
        wait_for_output = super().sample(sampling_metadata)
        batch = self._batch
        for seq_index, (start, end) in enumerate(itertools.pairwise(batch.query_start_loc)):
            block_id = batch.block_tables.item(0, seq_index, 0)
            if batch.positions[start] == 0:
                self.sequences.append([])
                self._sequences_by_block[block_id] = self.sequences[-1]
            query = _Query(torch.tensor(batch.input_ids[start:end]).long(), self._capture.buffer[start:end].bfloat16())
            self._sequences_by_block[block_id].append(query)
        self.num_tokens += len(batch.input_ids)
        return wait_for_output


def generate_dataset(model: str, tokenizer: Any, boundaries: list[int], deadline: float, num_threads: int) -> Dataset:
    """Generate until `time.monotonic()` reaches `deadline`. int8 weights are faster than bfloat16."""
    settings = ModelSettings(
        model=model,
        device="cpu",
        quantization="int8",
        speculation=False,
        enable_prefix_caching=False,
        max_model_len=MAX_MODEL_LEN,
        max_num_seqs=BATCH_SIZE,
    )
    runner = _RecordingRunner(settings, boundaries, num_threads)
    core = EngineCore(runner, settings)
    rng = random.Random(0)
    prompt_generator = PromptGenerator(tokenizer, rng)
    request_ids = itertools.count()
    requests: dict[int, tuple[Prompt, list[int]]] = {}  # with the tokens that each has generated
    while time.monotonic() < deadline:
        while len(requests) < BATCH_SIZE:
            request_id = next(request_ids)
            prompt = prompt_generator.make_prompt()
            sampling_params = SamplingParams(
                seed=request_id, temperature=rng.choice(TEMPERATURES), max_tokens=MAX_REPLY_TOKENS
            )
            sequence_request = SequenceRequest(prompt.token_ids, sampling_params)
            core.add_request(request_id, EngineRequest(str(request_id), [sequence_request]))
            requests[request_id] = (prompt, [])
            if request_id % LOG_INTERVAL_REQUESTS == 0:
                log_progress(f"{runner.num_tokens:,} tokens")
        core.step()
        step_outputs, finished_request_ids = core.pop_outputs()
        for request_id, output in step_outputs.outputs:
            prompt, token_ids = requests[request_id]
            token_ids += output.token_ids
            if token_ids.count(tokenizer.eos_token_id) == prompt.num_turns:
                core.finish_sequence(request_id, 0)
        for request_id in finished_request_ids:
            prompt, token_ids = requests.pop(request_id)
            if prompt.is_document:
                prompt_generator.add_document(prompt.token_ids + token_ids)
    rng.shuffle(runner.sequences)
    parts = [_convert_sequence(queries, runner.model.config.hidden_size) for queries in runner.sequences]
    return Dataset(*map(torch.cat, zip(*parts, strict=True)))


def _convert_sequence(queries: list[_Query], hidden_size: int) -> Dataset:
    token_ids = torch.cat([query.token_ids for query in queries])
    states = torch.cat([query.states for query in queries])[:-1]
    is_decode = torch.cat([torch.full_like(query.token_ids, len(query.token_ids)) == 1 for query in queries])
    return Dataset(token_ids[1:], states[:, :-hidden_size], states[:, -hidden_size:], is_decode[1:])
