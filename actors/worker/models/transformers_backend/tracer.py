"""Runs a causal model once on the meta device, to learn its structure and to reject what a step cannot run.

The trace needs no weights, so `headrace check` runs it before any download.
"""

from collections import Counter
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from actors.errors import ModelLoadError
from actors.worker.kernels.specs import AttentionSpec
from actors.worker.models.transformers_backend.attention import AttentionCall, redirect_attention
from actors.worker.models.transformers_backend.attention_mask import MASK_TRACING_IMPLEMENTATION, get_sliding_window
from actors.worker.models.transformers_backend.dataflow import HostCopyDetector, TokenDataflow, select_traced_length
from actors.worker.models.transformers_backend.experts import is_experts_module
from actors.worker.models.transformers_backend.linear import get_linear_shape, is_linear
from actors.worker.models.transformers_backend.logits import LogitsTransform, fit_logits_transform, make_probe_logits
from actors.worker.models.transformers_backend.meta_model import describe_error

# Arguments of the attention interface that do not change its result at inference, given the mask.
IGNORED_ATTENTION_OPTIONS = ("dropout", "sliding_window", "position_ids", "cache_position", "logits_to_keep")


class LinearCall(NamedTuple):
    name: str
    input_key: tuple[int, int]  # equal for calls that have the same input: its id and its version
    input_dtype: torch.dtype


@dataclass
class ModelTrace:
    num_tokens: int
    attention_calls: list[AttentionCall] = field(default_factory=list)
    linear_calls: list[LinearCall] = field(default_factory=list)  # without the head
    expert_names: list[str] = field(default_factory=list)
    # The tensors that the model's own code reads, outside linear layers, experts and the head.
    read_tensor_names: set[str] = field(default_factory=set)
    logits_transform: LogitsTransform | None = None
    copies_from_host: bool = False

    def count_linear_calls(self) -> Counter[str]:
        return Counter(call.name for call in self.linear_calls)


def trace_reference_pass(model: PreTrainedModel, context_length: int) -> ModelTrace:
    """Trace `model` as transformers runs one whole sequence, with its own masks and positions. Modifies `model`."""
    return _Tracer(model, select_traced_length(context_length), windows=None, linear_shapes={}).run()


def trace_step(model: PreTrainedModel, reference: ModelTrace, linear_shapes: dict[str, tuple[int, int]]) -> ModelTrace:
    """Trace `model` as a step runs it, with no mask and with `position_ids`. Modifies `model`.

    `linear_shapes` has the output size and input size that the model sees of each sharded linear layer.
    """
    windows = [call.spec.sliding_window for call in reference.attention_calls]
    return _Tracer(model, reference.num_tokens, windows, linear_shapes).run()


class _Tracer:
    def __init__(
        self,
        model: PreTrainedModel,
        num_tokens: int,
        windows: list[int | None] | None,
        linear_shapes: dict[str, tuple[int, int]],
    ) -> None:
        self._model = model
        self._windows = windows  # None in the reference pass, which finds them
        self._num_tokens = num_tokens
        self._trace = ModelTrace(num_tokens)
        self._module_stack: list[tuple[str, nn.Module]] = [("", model)]
        self._dataflow = TokenDataflow(num_tokens, self._describe_location, allows_row_indices=windows is None)
        self._linear_inputs: list[Tensor] = []  # the references keep their ids unique
        self._probe_logits: Tensor | None = None
        head = model.get_output_embeddings()
        for name, module in model.named_modules():
            if module is head:
                module.forward = partial(self._trace_head, get_linear_shape(module)[0])
            elif is_linear(module):
                module.forward = partial(self._trace_linear, name, linear_shapes.get(name, get_linear_shape(module)))
            elif is_experts_module(module):
                module.forward = partial(self._trace_experts, name)
            if name:
                module.register_forward_pre_hook(partial(self._enter_module, name))
                module.register_forward_hook(self._exit_module)

    def run(self) -> ModelTrace:
        inputs = {"input_ids": self._create_token_input()}
        if self._windows is None:
            redirect_attention(self._model, self._trace_attention, MASK_TRACING_IMPLEMENTATION)
            inputs["attention_mask"] = torch.ones(1, self._num_tokens, dtype=torch.int64)  # models read its values
        else:
            redirect_attention(self._model, self._trace_attention)
            inputs["position_ids"] = self._create_token_input()
        host_copy_detector = HostCopyDetector()
        try:
            with torch.no_grad(), self._dataflow, host_copy_detector:
                logits = self._model(**inputs, use_cache=False, return_dict=True).logits
        except ModelLoadError:
            raise
        except Exception as error:  # the model's code may raise any type
            raise ModelLoadError(self._describe_failure(error)) from error
        trace = self._trace
        if not trace.attention_calls or self._probe_logits is None:
            raise ModelLoadError("it does not call transformers' attention interface and then its output embedding")
        trace.logits_transform = fit_logits_transform(self._probe_logits, logits)
        tensors = self._model.state_dict(keep_vars=True)
        trace.read_tensor_names = {name for name, tensor in tensors.items() if self._dataflow.was_read(tensor)}
        trace.copies_from_host = self._dataflow.copies_from_host or host_copy_detector.copies_from_host
        return trace

    def _create_token_input(self) -> Tensor:
        return self._dataflow.mark_per_token(torch.empty(1, self._num_tokens, dtype=torch.int64, device="meta"))

    def _describe_failure(self, error: Exception) -> str:
        if self._dataflow.first_violation:
            return self._dataflow.first_violation
        if "meta" in str(error).lower() or "data-dependent" in str(error):
            return f"{self._describe_location()} has control flow or shapes that depend on the values of its input"
        return f"{self._describe_location()} fails on a packed batch with {describe_error(error)}"

    def _describe_location(self) -> str:
        """Name the innermost running module that is not one of torch's own."""
        name, module = next(
            entry for entry in reversed(self._module_stack) if not type(entry[1]).__module__.startswith("torch.")
        )
        return f"{name} ({type(module).__name__})" if name else type(module).__name__

    def _enter_module(self, name: str, module: nn.Module, args: Any) -> None:
        self._module_stack.append((name, module))

    def _exit_module(self, module: nn.Module, args: Any, output: Any) -> None:
        self._module_stack.pop()

    def _check_independent(self, *tensors: Tensor) -> None:
        if violation := self._dataflow.get_violation(*tensors):
            raise ModelLoadError(violation)

    def _trace_linear(self, name: str, shape: tuple[int, int], x: Tensor) -> Tensor:
        output_size, input_size = shape
        if x.shape[-1] != input_size:
            raise ValueError(f"{name} has {input_size} inputs, but got {x.shape[-1]}")
        self._linear_inputs.append(x)
        self._trace.linear_calls.append(LinearCall(name, (id(x), x._version), x.dtype))
        return x.sum(-1, keepdim=True).expand(*x.shape[:-1], output_size).clone(memory_format=torch.contiguous_format)

    def _trace_experts(self, name: str, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
        self._trace.expert_names.append(name)
        return self._dataflow.mark_per_token(torch.empty_like(hidden_states), hidden_states, top_k_index, top_k_weights)

    def _trace_head(self, vocab_size: int, hidden_states: Tensor) -> Tensor:
        self._check_independent(hidden_states)
        if self._probe_logits is not None or hidden_states.shape[:-1] != (1, self._num_tokens):
            raise ModelLoadError("it does not apply its output embedding once to each token")
        self._probe_logits = make_probe_logits(vocab_size)
        return self._probe_logits.clone()

    def _trace_attention(
        self, module: nn.Module, query: Tensor, key: Tensor, value: Tensor, attention_mask: Any = None, **options: Any
    ) -> Tensor:
        self._check_independent(query, key, value)
        try:
            self._trace.attention_calls.append(self._describe_attention(query, key, value, attention_mask, options))
        except ModelLoadError as error:
            raise ModelLoadError(f"{self._describe_location()} {error}") from None
        return self._dataflow.mark_per_token(value.new_empty(1, self._num_tokens, query.shape[1], value.shape[3]))

    def _describe_attention(
        self, query: Tensor, key: Tensor, value: Tensor, mask: Any, options: dict[str, Any]
    ) -> AttentionCall:
        if any((len(tensor), tensor.shape[2]) != (1, self._num_tokens) for tensor in (query, key, value)):
            raise ModelLoadError("does not attend with one query, key and value per token")
        if key.shape[1] != value.shape[1] or query.shape[1] % key.shape[1]:
            raise ModelLoadError(f"has {query.shape[1]} query, {key.shape[1]} key and {value.shape[1]} value heads")
        scale = options.pop("scaling", None) or query.shape[3] ** -0.5
        sinks = options.pop("s_aux", None)
        sinks_name = next((name for name, tensor in self._model.named_parameters() if tensor is sinks), None)
        if isinstance(scale, Tensor) or (sinks is not None and sinks_name is None):
            raise ModelLoadError("computes its attention scale or its sinks at run time")
        for name, option in options.items():
            if name not in IGNORED_ATTENTION_OPTIONS and option is not None and not isinstance(option, bool):
                raise ModelLoadError(f"passes `{name}` to attention, which paged attention does not implement")
        head_size = max(query.shape[3], value.shape[3])
        spec = AttentionSpec(
            num_heads=query.shape[1],
            num_kv_heads=key.shape[1],
            head_size=head_size + head_size % 2,
            scale=scale,
            sliding_window=self._resolve_window(mask),
        )
        return AttentionCall(self._module_stack[-1][0], spec, sinks_name)

    def _resolve_window(self, mask: Any) -> int | None:
        if self._windows is None:
            if mask is None:
                raise ModelLoadError("has no causal attention mask")
            return get_sliding_window(mask)
        if mask is not None:
            raise ModelLoadError("computes its own attention mask")
        return self._windows[len(self._trace.attention_calls)]
