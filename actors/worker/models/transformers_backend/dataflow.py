"""Follows the token dimension through a forward pass on the meta device, to find ops that combine different tokens.

A step packs chunks of many sequences into one. That is only correct if every op outside attention treats each token
independently, and takes its position from `position_ids`.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from math import isqrt
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from actors.errors import ModelLoadError

MAX_TRACED_TOKENS = 2**15
MAX_VIOLATING_OPS = 1000  # ends the trace of a model that loops over its tokens

# Ops whose values depend on no input's values.
CONSTANT_OPS = frozenset({
    "empty", "empty_like", "empty_strided", "full", "full_like", "new_empty", "new_full", "new_ones", "new_zeros",
    "ones", "ones_like", "zeros", "zeros_like",
})  # fmt: skip
BROADCAST_OPS = frozenset(("expand", "repeat"))
# Ops that cannot combine tokens if each output has one token dimension and no argument selects that dimension. Views,
# pointwise ops and ops with a `dim` argument also count.
INDEPENDENT_OPS = frozenset({
    "_to_copy", "_unsafe_view", "addmm", "baddbmm", "bmm", "clone", "constant_pad_nd", "convolution", "copy",
    "embedding", "fill", "floor_divide", "index", "index_put", "masked_fill", "mm", "native_layer_norm",
    "_fused_rms_norm", "polar", "repeat", "zero",
})  # fmt: skip


@dataclass(frozen=True)
class _Mark:
    """Marks a tensor that has one value per token. `violation` describes the op that made it depend on other rows."""

    violation: str | None = None


class TokenDataflow(TorchDispatchMode):
    """A violation is only recorded, as models also compute values that the logits do not depend on."""

    def __init__(self, num_tokens: int, describe_location: Callable[[], str], allows_row_indices: bool) -> None:
        """`num_tokens` is prime, so that a dimension whose size is a multiple of it is the token dimension.

        With `allows_row_indices`, the model may derive positions from a token's index in the input.
        """
        super().__init__()
        self.first_violation: str | None = None
        self.copies_from_host = False
        self._num_tokens = num_tokens
        self._num_violating_ops = 0
        self._describe_location = describe_location
        self._allows_row_indices = allows_row_indices
        self._operands: dict[int, Tensor] = {}  # by id; the references keep the ids unique
        self._marks: dict[int, _Mark] = {}
        self._violations_by_storage: dict[int, str] = {}  # of in-place ops, which also change other views

    def was_read(self, tensor: Tensor) -> bool:
        return id(tensor) in self._operands

    def get_violation(self, *tensors: Tensor) -> str | None:
        for tensor in tensors:
            violation = self._marks.get(id(tensor), _Mark()).violation
            violation = violation or self._violations_by_storage.get(tensor.untyped_storage()._cdata)
            if violation:
                return violation
        return None

    def mark_per_token(self, tensor: Tensor, *sources: Tensor) -> Tensor:
        """Declare that `tensor` is computed from `sources` token by token, and return it."""
        self._set_mark(tensor, _Mark(self.get_violation(*sources)))
        return tensor

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        inputs = _list_tensors((args, kwargs))
        result = op(*args, **kwargs)
        outputs = _list_tensors(result)
        name = op.overloadpacket.__name__.removesuffix("_")
        if name in CONSTANT_OPS:
            inputs = []
        self._operands |= {id(tensor): tensor for tensor in inputs}
        if any(output.is_meta for output in outputs) and any(tensor.is_cpu and tensor.ndim for tensor in inputs):
            self.copies_from_host = True
        mark = self._derive_mark(op, name, _bind_arguments(op, args, kwargs), inputs, outputs)
        if mark is None:
            return result
        if mark.violation:
            self._num_violating_ops += 1
            if self._num_violating_ops > MAX_VIOLATING_OPS:
                raise ModelLoadError(mark.violation)
        for output in outputs:
            self._set_mark(output, mark)
            if mark.violation and op._schema.is_mutable:
                self._violations_by_storage[output.untyped_storage()._cdata] = mark.violation
        return result

    def _derive_mark(
        self, op: Any, name: str, arguments: dict[str, Any], inputs: list[Tensor], outputs: list[Tensor]
    ) -> _Mark | None:
        if violation := self.get_violation(*inputs):
            return _Mark(violation)
        if not any(id(tensor) in self._marks for tensor in inputs):
            if self._allows_row_indices or not any(_list_token_dims(output, self._num_tokens) for output in outputs):
                return None
            if name in CONSTANT_OPS or name in BROADCAST_OPS:
                return _Mark()
            return self._report(f"derives positions from the order of its input ({name}), not from position_ids")
        if _combines_tokens(op, name, arguments, outputs, self._num_tokens):
            return self._report(f"combines different tokens outside attention ({name})")
        return _Mark()

    def _report(self, description: str) -> _Mark:
        violation = f"{self._describe_location()} {description}"
        self.first_violation = self.first_violation or violation
        return _Mark(violation)

    def _set_mark(self, tensor: Tensor, mark: _Mark) -> None:
        self._operands[id(tensor)] = tensor
        self._marks[id(tensor)] = mark


class HostCopyDetector(TorchFunctionMode):
    """Finds device tensors that are created from Python values, which `TokenDataflow` does not see."""

    copies_from_host = False

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = function(*args, **(kwargs or {}))
        if function in (torch.tensor, torch.as_tensor, Tensor.new_tensor) and result.is_meta:
            self.copies_from_host = True
        return result


def select_traced_length(context_length: int) -> int:
    """Return a prime near `context_length`, so that the trace takes the branches that only long inputs take."""
    candidates = range(max(2, min(context_length, MAX_TRACED_TOKENS)), 1, -1)
    return next(length for length in candidates if all(length % divisor for divisor in range(2, isqrt(length) + 1)))


def _combines_tokens(op: Any, name: str, arguments: dict[str, Any], outputs: list[Tensor], num_tokens: int) -> bool:
    if any(len(_list_token_dims(output, num_tokens)) != 1 for output in outputs):
        return True
    if op.is_view or torch.Tag.pointwise in op.tags:
        return False
    if name not in INDEPENDENT_OPS and "dim" not in arguments and "dims" not in arguments:
        return True
    if name == "stack":  # its `dim` is a new dimension
        return False
    operands = _list_tensors(next(iter(arguments.values())))
    return any(
        dim % operand.ndim in _list_token_dims(operand, num_tokens)
        for operand in operands
        for dim in _iter_selected_dims(name, arguments, operand)
        if operand.ndim
    )


def _iter_selected_dims(name: str, arguments: dict[str, Any], operand: Tensor) -> Iterator[int]:
    """Yield the dimensions of the op's first operand along which the op reads or moves values."""
    if name == "convolution":
        yield from range(1, operand.ndim)
    elif name == "constant_pad_nd":
        yield from (-1 - index // 2 for index, amount in enumerate(arguments["pad"]) if amount)
    elif name in ("index", "index_put"):
        yield from (dim for dim, indices in enumerate(arguments["indices"]) if indices is not None)
    elif name == "embedding":
        yield 0
    elif name not in INDEPENDENT_OPS:
        dims = arguments.get("dim", arguments.get("dims"))
        yield from [dims] if isinstance(dims, int) else dims or range(operand.ndim)


def _bind_arguments(op: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> dict[str, Any]:
    parameters = op._schema.arguments
    defaults = {parameter.name: parameter.default_value for parameter in parameters}
    return defaults | {parameter.name: value for parameter, value in zip(parameters, args, strict=False)} | kwargs


def _list_token_dims(tensor: Tensor, num_tokens: int) -> list[int]:
    return [dim for dim, size in enumerate(tensor.shape) if size and size % num_tokens == 0]


def _list_tensors(value: Any) -> list[Tensor]:
    return [leaf for leaf in tree_leaves(value) if isinstance(leaf, Tensor)]
