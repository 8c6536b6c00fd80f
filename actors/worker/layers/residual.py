"""The residual stream of one forward pass."""

from collections.abc import Callable

from actors.worker.kernels.backend import KernelBackend
from actors.worker.kernels.specs import Activations, RMSNormParams


class ResidualStream:
    """Defers each residual addition to the next norm, so that `fused_add_rms_norm` does both in one kernel.

    Calls to `add_*` and `apply_norm` must alternate.
    """

    def __init__(self, backend: KernelBackend, tp_size: int) -> None:
        self.residual: Activations | None = None  # as of the last `apply_norm`
        self.per_layer_inputs: Activations | None = None  # of all layers, in a model that has them
        self.on_next_residual: Callable[[Activations], None] | None = None  # called once, by the next `apply_norm`
        self._backend = backend
        self._tp_size = tp_size
        self._pending_output: Activations | None = None
        self._output_norm: RMSNormParams | None = None
        self._scale = 1.0

    def all_reduce(self, partial_output: Activations) -> Activations:
        return self._backend.all_reduce(partial_output) if self._tp_size > 1 else partial_output

    def add_partial_output(
        self, partial_output: Activations, output_norm: RMSNormParams | None = None, scale: float = 1.0
    ) -> None:
        """All-reduce `partial_output`, then `add_output` it."""
        self.add_output(self.all_reduce(partial_output), output_norm, scale)

    def add_output(self, output: Activations, output_norm: RMSNormParams | None = None, scale: float = 1.0) -> None:
        """Schedule residual = (residual + output_norm(output)) * scale."""
        self._pending_output = output
        self._output_norm = output_norm
        self._scale = scale

    def apply_norm(self, norm: RMSNormParams) -> Activations:
        """Perform the pending addition, and return norm(residual)."""
        hidden_states, self.residual = self._backend.fused_add_rms_norm(
            self._pending_output, self.residual, norm, self._output_norm, self._scale
        )
        self._pending_output = None  # lets the backend reuse its memory
        if self.on_next_residual:
            self.on_next_residual(self.residual)
            self.on_next_residual = None
        return hidden_states
