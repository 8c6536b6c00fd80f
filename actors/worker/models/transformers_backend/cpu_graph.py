"""The CPU's counterpart of a CUDA graph: it records a step's torch ops once, and replays them on the same buffers.

A replay skips the module code, the views and most allocations, which take a quarter of a small step on a CPU.
"""

from collections.abc import Callable
from contextvars import ContextVar
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_leaves

from actors.worker.kernels.backend import KernelBackend
from actors.worker.kernels.specs import Activations

MAX_GRAPH_TOKENS = 4
MAX_GRAPH_BYTES = 64 * 2**20  # a graph keeps every intermediate tensor

_aten = torch.ops.aten
# The functions that take these ops' arguments and `out`. They are faster to call than the ops.
_FUNCTIONS_BY_OP: dict[Any, Callable[..., Tensor]] = {
    _aten.add.Tensor: torch.add,
    _aten.cat.default: torch.cat,
    _aten.mean.dim: torch.mean,
    _aten.mul.Tensor: torch.mul,
    _aten.neg.default: torch.neg,
    _aten.pow.Tensor_Scalar: torch.pow,
    _aten.rsqrt.default: torch.rsqrt,
    _aten.sub.Tensor: torch.sub,
    _aten.tanh.default: torch.tanh,
}
# With these, a recorded op's effect would depend on the values of the step that was recorded.
_UNSUPPORTED_TAGS = {torch.Tag.inplace_view, torch.Tag.dynamic_output_shape, torch.Tag.data_dependent_output}

type StepFunction = Callable[[Tensor, Tensor], Tensor]


class _Recorder(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()
        self.calls: list[Callable[[], object]] = []
        self.is_replayable = True
        self._written_addresses: set[int] = set()  # of the storages that `calls` fill
        self._num_bytes = 0

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        result = op(*args, **kwargs)
        if self.is_replayable:
            self._record_op(op, args, kwargs, result)
        return result

    def record_call(self, call: Callable[[], object], outputs: list[Tensor]) -> None:
        """`call` overwrites `outputs`."""
        self.calls.append(call)
        self._written_addresses.update(map(_get_storage_address, outputs))
        self._num_bytes += sum(output.nbytes for output in outputs)
        self.is_replayable &= self._num_bytes <= MAX_GRAPH_BYTES

    def _record_op(self, op: Any, args: Any, kwargs: dict[str, Any], result: Any) -> None:
        outputs = tree_leaves(result)
        if _UNSUPPORTED_TAGS.intersection(op.tags) or not all(isinstance(output, Tensor) for output in outputs):
            self.is_replayable = False
            return
        output_addresses = set(map(_get_storage_address, outputs))
        input_addresses = {
            _get_storage_address(leaf) for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, Tensor)
        }
        if op._schema.is_mutable:
            # A replay does not restore any other storage, so the changes would accumulate.
            self.is_replayable = bool(outputs) and output_addresses <= self._written_addresses
            self.record_call(partial(op, *args, **kwargs), [])
        elif output_addresses <= input_addresses:
            pass  # a view stays valid
        elif op in _FUNCTIONS_BY_OP:
            self.record_call(partial(_FUNCTIONS_BY_OP[op], *args, **kwargs, out=result), outputs)
        else:
            self.record_call(partial(_copy_results, partial(op, *args, **kwargs), outputs), outputs)


_active_recorder: ContextVar[_Recorder | None] = ContextVar("active_recorder", default=None)


def run_op(backend: KernelBackend, op: Callable[..., Activations], *inputs: Tensor) -> Tensor:
    """Call `backend.run_op`, whose kernels a graph would otherwise not see."""
    recorder = _active_recorder.get()
    if recorder is None:
        return backend.run_op(op, *inputs)
    with _disable_current_modes():
        output = backend.run_op(op, *inputs)
    recorder.record_call(lambda: output.copy_(backend.run_op(op, *inputs)), [output])
    return output


@dataclass(frozen=True)
class _Graph:
    input_ids: Tensor
    positions: Tensor
    calls: list[Callable[[], object]]
    output: Tensor


class CpuGraphRunner:
    """Wraps a function that could be captured in a CUDA graph. Its result is valid until the next call."""

    def __init__(self, function: StepFunction) -> None:
        self._function = function
        self._graphs: dict[int, _Graph | None] = {}  # by token count; None if the function cannot be replayed

    def __call__(self, input_ids: Tensor, positions: Tensor) -> Tensor:
        num_tokens = len(input_ids)
        if num_tokens <= MAX_GRAPH_TOKENS and num_tokens not in self._graphs:
            return self._capture_graph(input_ids.clone(), positions.clone())
        graph = self._graphs.get(num_tokens)
        if graph is None:
            return self._function(input_ids, positions)
        graph.input_ids.copy_(input_ids)
        graph.positions.copy_(positions)
        for call in graph.calls:
            call()
        return graph.output

    def _capture_graph(self, input_ids: Tensor, positions: Tensor) -> Tensor:
        recorder = _Recorder()
        token = _active_recorder.set(recorder)
        try:
            with recorder:
                output = self._function(input_ids, positions)
        finally:
            _active_recorder.reset(token)
        graph = _Graph(input_ids, positions, recorder.calls, output)
        self._graphs[len(input_ids)] = graph if recorder.is_replayable else None
        return output


def _copy_results(call: Callable[[], Any], outputs: list[Tensor]) -> None:
    results = call()
    for output, result in zip(outputs, [results] if isinstance(results, Tensor) else results, strict=True):
        output.copy_(result)


def _get_storage_address(tensor: Tensor) -> int:
    return tensor.untyped_storage().data_ptr()
