"""Copies some of the target's hidden states to a buffer, from which a draft model reads them."""

from collections.abc import Callable, Sequence
from functools import partial

from actors.worker.kernels.draft_ops import DraftOps
from actors.worker.kernels.specs import Activations
from actors.worker.layers.residual import ResidualStream

FINAL_NORM_OUTPUT = -1  # in place of a boundary: the input of lm_head


class HiddenStateCapture:
    """Boundary k is the residual stream after k decoder layers. `buffer` concatenates `boundaries` in each row."""

    def __init__(self, ops: DraftOps, boundaries: Sequence[int], hidden_size: int, max_num_tokens: int) -> None:
        self.buffer = ops.allocate_buffer(max_num_tokens, len(boundaries) * hidden_size)
        self.boundary_buffers = self.buffer.split(hidden_size, dim=1)
        self.extra_op: Callable[[], None] | None = None  # the draft model's, for the end of the target's pass
        self._ops = ops
        self._boundaries = boundaries

    def capture_boundary(self, boundary: int, stream: ResidualStream) -> None:
        """Call it before the layer that reads `boundary`, whose first norm completes the pending addition."""
        stream.on_next_residual = partial(self._store_boundary, boundary)

    def finish_pass(self, num_layers: int, residual: Activations, hidden_states: Activations) -> None:
        """Call it with the input and the output of the final norm."""
        self._store_boundary(num_layers, residual)
        self._store_boundary(FINAL_NORM_OUTPUT, hidden_states)
        if self.extra_op:
            self.extra_op()

    def _store_boundary(self, boundary: int, hidden_states: Activations) -> None:
        for captured_boundary, buffer in zip(self._boundaries, self.boundary_buffers, strict=True):
            if captured_boundary == boundary:
                self._ops.store_rows(hidden_states, buffer)
