"""Follows the runner's draft verification on the host, one step late if steps overlap."""

import numpy as np

from actors.engine.batch_builder import SchedulerOutput
from actors.protocol.runner import SamplerOutput
from actors.protocol.sampling import count_accepted_drafts


def verify_drafts(step: SchedulerOutput, output: SamplerOutput) -> np.ndarray:
    """Return the number of accepted draft tokens of each of `step.sampled_sequences`."""
    if not step.has_draft_tokens:
        return np.zeros(len(step.sampled_rows), np.intp)
    return count_accepted_drafts(step.sample_input_ids, output.token_ids, step.sample_ends - 1, step.sample_counts - 1)


def correct_launched_step(
    step: SchedulerOutput,
    previous_step: SchedulerOutput,
    previous_output: SamplerOutput,
    accepted_counts: np.ndarray,
    max_num_samples: int,
) -> None:
    """Give the samples of `step`, planned before `previous_output` was read, their true positions and drafts."""
    input_ids = step.sample_input_ids
    if previous_step.has_draft_tokens:
        rejected_counts = np.zeros(len(previous_output.token_ids) + 1, np.int32)  # the last entry stays 0
        rejected_counts[previous_step.sample_ends - 1] = previous_step.sample_counts - 1 - accepted_counts
        first_input_ids = input_ids[step.sample_ends - step.sample_counts]
        previous_sample_indices = np.maximum(-1 - first_input_ids, -1)
        step.sample_positions -= rejected_counts[previous_sample_indices].repeat(step.sample_counts)
    if step.has_draft_tokens and previous_output.draft_token_ids is not None:
        draft_indices = -1 - max_num_samples - input_ids
        is_model_draft = draft_indices >= 0
        input_ids[is_model_draft] = previous_output.draft_token_ids.ravel()[draft_indices[is_model_draft]]
