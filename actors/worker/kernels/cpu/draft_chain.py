"""Runs all passes of a chain of drafts as one launch. A kernel between them advances the batch, or ends the launch."""

from collections.abc import Callable

import numpy as np
from torch import Tensor

from actors.protocol.sampling import NUM_CONFIDENCE_BINS, DraftStopRule
from actors.worker.kernels.cpu.executor import CpuExecutor
from actors.worker.kernels.cpu.jit import Float32Ptr, Int32Ptr, Int64Ptr, kernel_factory
from actors.worker.kernels.cpu.kernel_call import encode_call
from actors.worker.kernels.cpu.metadata import INPUT_IDS, NUM_TOKENS, POSITIONS, get_array
from actors.worker.kernels.cpu.recorder import Recording
from actors.worker.kernels.cpu.thread_pool import claim_chunk, end_launch
from actors.worker.kernels.draft_ops import DraftSamples


class DraftChain:
    def __init__(
        self,
        executor: CpuExecutor,
        pass_seeds: Tensor,
        pass_samples: DraftSamples,
        samples: DraftSamples,
        position_step: int,
    ) -> None:
        """The pass of `executor` reads `pass_seeds` and writes `pass_samples`. `samples` has a column per draft."""
        max_num_rows, max_num_drafts = samples.token_ids.shape
        self._executor = executor
        self._seeds = np.zeros((max_num_rows, max_num_drafts), np.int64)
        self._stop_rule = DraftStopRule(np.ones(NUM_CONFIDENCE_BINS, np.float32), np.zeros(max_num_drafts, np.float32))
        self._num_drafts = np.zeros(1, np.int64)
        self._kernel_arguments = {
            "max_num_drafts": max_num_drafts,
            "num_drafts": self._num_drafts,
            "position_step": position_step,
            "pass_seeds": pass_seeds,
            "pass_token_ids": pass_samples.token_ids,
            "pass_probabilities": pass_samples.probabilities,
            "seeds": self._seeds,
            **samples._asdict(),
            "chain_probabilities": np.zeros(max_num_rows, np.float32),
            **self._stop_rule._asdict(),
        }
        self._recording = self._record_advance(num_finished_passes=0)
        for index in range(max_num_drafts):
            self._recording = self._recording.concat(executor.step_recording).concat(self._record_advance(index + 1))

    def run_passes(self, metadata: np.ndarray, seeds: np.ndarray, stop_rule: DraftStopRule | None) -> int:
        """Run up to one pass per row of `seeds`, starting with `metadata`, and return their number."""
        num_drafts, num_rows = seeds.shape
        self._num_drafts[0] = num_drafts
        self._seeds[:num_rows, :num_drafts] = seeds.T
        if stop_rule:
            self._stop_rule.bin_rates[:] = stop_rule.bin_rates
        self._stop_rule.min_probabilities[:num_drafts] = stop_rule.min_probabilities if stop_rule else 0
        self._executor.replay(self._recording, metadata)
        self._executor.synchronize()
        return self._num_drafts.item()

    def _record_advance(self, num_finished_passes: int) -> Recording:
        call = encode_call(compile_advance_chain(), num_finished_passes=num_finished_passes, **self._kernel_arguments)
        return Recording([], np.array([call], np.int64))


@kernel_factory
def compile_advance_chain() -> Callable:
    def advance_chain_kernel(
        worker: Int64Ptr,
        scratch: Float32Ptr,
        metadata: Int64Ptr,
        num_finished_passes: int,
        max_num_drafts: int,
        num_drafts: Int64Ptr,  # one value: the requested number, which is replaced by the number of passes
        position_step: int,  # per pass
        pass_seeds: Int64Ptr,  # [num_tokens], like the next two
        pass_token_ids: Int32Ptr,
        pass_probabilities: Float32Ptr,
        seeds: Int64Ptr,  # [num_tokens, max_num_drafts], like the next two
        token_ids: Int32Ptr,
        probabilities: Float32Ptr,
        chain_probabilities: Float32Ptr,  # [num_tokens]: that all of a row's drafts so far are accepted
        bin_rates: Float32Ptr,  # this and the next are the fields of `DraftStopRule`
        min_probabilities: Float32Ptr,
    ) -> int:
        """Store the previous pass's results. Then prepare the next pass, or end the launch.

        It changes only arrays of `metadata` that kernels read after claiming a chunk, so a late thread is harmless.
        """
        while claim_chunk(worker, 1):
            probability_sum = 0.0
            for row in range(metadata[NUM_TOKENS]):
                next_index = row * max_num_drafts + num_finished_passes
                if num_finished_passes < max_num_drafts:
                    pass_seeds[row] = seeds[next_index]
                if num_finished_passes == 0:
                    chain_probabilities[row] = 1
                    continue
                token_ids[next_index - 1] = pass_token_ids[row]
                probabilities[next_index - 1] = pass_probabilities[row]
                get_array(metadata, INPUT_IDS)[row] = pass_token_ids[row]
                get_array(metadata, POSITIONS)[row] += position_step
                bin_index = min(int(pass_probabilities[row] * NUM_CONFIDENCE_BINS), NUM_CONFIDENCE_BINS - 1)
                chain_probabilities[row] *= bin_rates[bin_index]
                probability_sum += chain_probabilities[row]
            if num_finished_passes > 0 and (
                num_finished_passes == num_drafts[0]
                or probability_sum < metadata[NUM_TOKENS] * min_probabilities[num_finished_passes]
            ):
                num_drafts[0] = num_finished_passes
                end_launch(worker)
        return 1

    return advance_chain_kernel
