"""Puts a transformers vision tower on the kernel backend, and reports its work so that it can be suspended."""

from collections.abc import Callable
from functools import partial
from typing import Any, TypeGuard

import torch
from torch import Tensor, nn
from transformers import AttentionInterface
from transformers.activations import GELUTanh

from actors.worker.kernels.backend import KernelBackend
from actors.worker.kernels.specs import Activations, LayerNormParams
from actors.worker.models.transformers_backend.linear import KernelLinear

ATTENTION_IMPLEMENTATION = "headrace_vision"  # transformers builds no mask for it, so inputs must have no padding
# The attribute names of the two-layer MLPs of SigLIP and of Qwen: the first layer, the activation and the second layer.
_MLP_LAYOUTS = (("fc1", "activation_fn", "fc2"), ("linear_fc1", "act_fn", "linear_fc2"))
_WARM_UP_HEAD_SIZE = 64
_MIN_ROWS_PER_PART = 128  # amortizes one read of the weights

ReportWork = Callable[[int], None]  # takes the multiply-accumulates (MACs) that have just run, and may suspend


def adapt_tower(tower: nn.Module, backend: KernelBackend, report_work: ReportWork, max_macs: int) -> None:
    """Modify the loaded `tower` in place. Attention and fused MLPs are split into parts of about `max_macs`."""
    for name, module in list(tower.named_modules()):
        if type(module) is nn.LayerNorm and backend.uses_thread_pool:
            tower.set_submodule(name, KernelLayerNorm(backend, module))
        if _is_patch_embedding(module) and backend.uses_thread_pool:
            tower.set_submodule(name, KernelPatchEmbedding(backend, module))
        for layout in _MLP_LAYOUTS:
            fc1, activation, fc2 = (getattr(module, attribute, None) for attribute in layout)
            if isinstance(fc1, KernelLinear) and isinstance(activation, GELUTanh) and isinstance(fc2, KernelLinear):
                tower.set_submodule(name, FusedMLP(fc1, fc2, report_work, max_macs))
    for module in tower.modules():
        if isinstance(module, nn.Linear | KernelLinear):
            module.register_forward_hook(lambda layer, _, output: report_work(layer.in_features * output.numel()))
        elif isinstance(module, nn.Conv2d):
            # The residual stream inherits the patch embedding's layout, and every op would have to transpose it.
            module.register_forward_hook(lambda _, __, output: output.contiguous(memory_format=torch.channels_last))
        elif hasattr(module, "is_causal"):
            module.run_attention = partial(_run_attention, backend, report_work, max_macs)  # type: ignore[assignment]


def warm_up_tower(tower: nn.Module, backend: KernelBackend) -> None:
    """Run each op of the adapted `tower` on one row, so that compiling its kernels does not stall a step."""
    zeros = partial(torch.zeros, dtype=backend.activation_dtype, device=backend.device)
    for module in tower.modules():
        if isinstance(module, KernelLinear | KernelLayerNorm | FusedMLP):
            backend.run_op(module.apply_op, zeros(1, module.in_features))
    head = zeros(1, 1, _WARM_UP_HEAD_SIZE)
    backend.run_dense_attention(head, head, head, scale=1.0)


class KernelLayerNorm(nn.Module):
    def __init__(self, backend: KernelBackend, norm: nn.LayerNorm) -> None:
        super().__init__()
        self.in_features = len(norm.weight)
        self._backend = backend
        self._params = LayerNormParams(backend.pack_vector(norm.weight), backend.pack_vector(norm.bias), norm.eps)

    def forward(self, x: Tensor) -> Tensor:
        return self._backend.run_op(self.apply_op, x.reshape(-1, self.in_features)).view(x.shape)

    def apply_op(self, x: Activations) -> Activations:
        return self._backend.fused_add_layer_norm(x, None, self._params)


class KernelPatchEmbedding(nn.Module):
    """Runs a convolution of disjoint patches as a linear layer, because torch's own ops have only one thread."""

    def __init__(self, backend: KernelBackend, convolution: nn.Conv2d | nn.Conv3d) -> None:
        super().__init__()
        weight = convolution.weight.detach().flatten(1)
        bias = None if convolution.bias is None else convolution.bias.detach().float()
        layer = backend.pack_encoder_linear(weight.to(backend.dtype), bias)
        self.linear = KernelLinear(backend, layer, nn.Linear(weight.shape[1], len(weight), device="meta"))
        self.weight = self.linear.weight  # model code reads its dtype
        self._patch_shape = convolution.kernel_size

    def forward(self, x: Tensor) -> Tensor:
        for dim, size in enumerate(self._patch_shape, start=2):
            x = x.unfold(dim, size, size)
        patch_dim = 1 + len(self._patch_shape)
        return self.linear(x.movedim(1, patch_dim).flatten(patch_dim)).movedim(-1, 1)


def _is_patch_embedding(module: nn.Module) -> TypeGuard[nn.Conv2d | nn.Conv3d]:
    if not isinstance(module, nn.Conv2d | nn.Conv3d):
        return False
    is_unpadded = module.padding == "valid" or not any(module.padding)
    return is_unpadded and module.stride == module.kernel_size and module.groups == 1 and max(module.dilation) == 1


class FusedMLP(nn.Module):
    """Runs both layers and the GELU as one op, so that the wide intermediate values never become a torch tensor."""

    def __init__(self, fc1: KernelLinear, fc2: KernelLinear, report_work: ReportWork, max_macs: int) -> None:
        super().__init__()
        self.in_features = fc1.in_features
        self._backend = fc1.backend
        self._layers = (fc1.layer, fc2.layer)
        self._report_work = report_work
        self._macs_per_row = fc1.out_features * (fc1.in_features + fc2.out_features)
        self._max_macs = max_macs

    def forward(self, x: Tensor) -> Tensor:
        rows = x.reshape(-1, x.shape[-1])
        num_parts = _count_parts(len(rows) * self._macs_per_row, self._max_macs, len(rows) // _MIN_ROWS_PER_PART)
        outputs = []
        for part in rows.tensor_split(num_parts):
            outputs.append(self._backend.run_op(self.apply_op, part))
            self._report_work(len(part) * self._macs_per_row)
        return _concat_parts(outputs, dim=0).view(*x.shape[:-1], -1)

    def apply_op(self, x: Activations) -> Activations:
        fc1, fc2 = self._layers
        return self._backend.linear(self._backend.tanh_gelu(self._backend.linear(x, fc1)), fc2)


def _run_attention(
    backend: KernelBackend, report_work: ReportWork, max_macs: int, q: Tensor, k: Tensor, v: Tensor, scale: float
) -> Tensor:
    """Map [batch, heads, tokens, head_size] inputs to a [batch, tokens, heads, head_size] output."""
    batch_size, num_heads, num_tokens, head_size = q.shape
    if k.shape[1] != num_heads:
        k, v = (x.repeat_interleave(num_heads // x.shape[1], dim=1) for x in (k, v))
    q, k, v = (x.permute(2, 0, 1, 3).flatten(1, 2) for x in (q, k, v))  # each image's heads count as further heads
    macs_per_head = 2 * num_tokens**2 * head_size
    num_parts = _count_parts(q.shape[1] * macs_per_head, max_macs, max_num_parts=q.shape[1])
    outputs = []
    for q_part, k_part, v_part in zip(*(x.tensor_split(num_parts, dim=1) for x in (q, k, v)), strict=True):
        outputs.append(backend.run_dense_attention(q_part, k_part, v_part, scale))
        report_work(q_part.shape[1] * macs_per_head)
    return _concat_parts(outputs, dim=1).unflatten(1, (batch_size, num_heads)).transpose(0, 1)


def _count_parts(num_macs: int, max_macs: int, max_num_parts: int) -> int:
    return max(1, min(max_num_parts, round(num_macs / max_macs)))


def _concat_parts(parts: list[Tensor], dim: int) -> Tensor:
    return parts[0] if len(parts) == 1 else torch.cat(parts, dim)


def _dispatch_attention(
    module: Any, q: Tensor, k: Tensor, v: Tensor, attention_mask: None, scaling: float, **_: Any
) -> tuple[Tensor, None]:
    return module.run_attention(q, k, v, scaling), None


AttentionInterface.register(ATTENTION_IMPLEMENTATION, _dispatch_attention)
