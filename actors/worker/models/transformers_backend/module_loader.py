"""Loads the weights of a transformers model that was built on the meta device, or of some of its modules."""

import re
from collections.abc import Callable, Collection
from itertools import chain
from typing import cast

import torch
from torch import nn
from transformers import PreTrainedModel
from transformers.pytorch_utils import Conv1D

from actors.checkpoint import get_model_directory
from actors.errors import ModelLoadError
from actors.settings import ModelSettings
from actors.worker.kernels.backend import KernelBackend
from actors.worker.loading.quant_policy import QuantPolicy
from actors.worker.loading.safetensors_reader import CheckpointReader, DummyCheckpointReader
from actors.worker.loading.sharding import DimShard
from actors.worker.loading.weight_loader import WeightLoader
from actors.worker.models.transformers_backend.checkpoint_reader import ConvertingCheckpointReader
from actors.worker.models.transformers_backend.linear import KernelLinear, get_linear_shape, is_linear
from actors.worker.models.transformers_backend.meta_model import set_tensor
from actors.worker.quantization.quantized_weight import MIN_GROUP_SIZE

ROUTER_PATTERN = re.compile(r"(^|\.)(gate|router|shared_expert_gate)(\.|$)")


def open_checkpoint(
    model: PreTrainedModel, settings: ModelSettings, device: torch.device, expert_names: Collection[str] = ()
) -> CheckpointReader:
    """Download the weights, and return their reader. Call it before any module of `model` is replaced."""
    directory = get_model_directory(settings, weights=True)
    if settings.load_format == "dummy":
        return DummyCheckpointReader(directory, device)
    return ConvertingCheckpointReader(directory, device, model, expert_names)


def load_modules(
    model: PreTrainedModel,
    settings: ModelSettings,
    backend: KernelBackend,
    *,
    prefixes: tuple[str, ...] = ("",),
    uses_kernel: Callable[[str], bool] = lambda name: True,
    quantizes: bool = False,
) -> None:
    """Load the unsharded tensors of `model` whose names start with one of `prefixes`; the others stay on meta.

    A linear layer runs on the backend's kernels if `uses_kernel(its name)`. With `quantizes`, the `quantization`
    setting applies to those layers.
    """
    reader = open_checkpoint(model, settings, backend.device)
    initialize_buffers(model, backend.device)
    linears = {
        name: module
        for name, module in model.named_modules()
        if is_linear(module) and f"{name}.".startswith(prefixes) and uses_kernel(name)
    }
    policy = QuantPolicy(
        settings if quantizes else settings.model_copy(update={"quantization": None}),
        getattr(model.config, "quantization_config", None) or {},
        backend,
        param_counts={name: module.weight.numel() for name, module in linears.items()},
        num_layers=getattr(model.config, "num_hidden_layers", 0),
        unquantized_names={name for name, module in linears.items() if not is_quantizable(name, module)},
    )
    loader = create_weight_loader(settings, backend, policy, rank=0)
    loader.reader = reader
    for name, module in linears.items():
        rows, columns = map(DimShard.unsharded, get_linear_shape(module))
        layer = loader.load_encoder_linear([(name, rows)], columns, has_bias=module.bias is not None)
        model.set_submodule(name, KernelLinear(backend, layer, module))
    load_meta_tensors(model, reader, lambda name: name.startswith(prefixes))


def create_weight_loader(
    settings: ModelSettings, backend: KernelBackend, policy: QuantPolicy, rank: int, hidden_size: int = 0
) -> WeightLoader:
    """Return a loader for linear layers. The arguments for norms are unused, as transformers' code runs those."""
    return WeightLoader(
        settings, backend, rank, policy, hidden_size=hidden_size, rms_norm_eps=0.0, norm_weight_offset=0.0
    )


def is_quantizable(name: str, module: nn.Module) -> bool:
    """MoE routers are small and sensitive to rounding."""
    return not ROUTER_PATTERN.search(name) and get_linear_shape(module)[1] % MIN_GROUP_SIZE == 0


def initialize_buffers(model: PreTrainedModel, device: torch.device) -> None:
    """Compute the buffers that no checkpoint stores, such as RoPE frequencies, as `from_pretrained` does."""
    for tensor in model.state_dict(keep_vars=True).values():
        tensor._is_hf_initialized = True
    for name, buffer in list(model.named_non_persistent_buffers(remove_duplicate=False)):
        if buffer.is_meta:
            set_tensor(model, name, torch.empty_like(buffer, device=device))
        else:
            set_tensor(model, name, buffer.to(device))
    model.initialize_weights()


def load_meta_tensors(model: PreTrainedModel, reader: CheckpointReader, is_needed: Callable[[str], bool]) -> None:
    """Read each parameter and buffer that is still on the meta device, if `is_needed(its name)`."""
    dtype = cast(torch.dtype, model.config.dtype)
    float32_patterns = [pattern.replace("*", ".*") for pattern in model._get_dtype_plan(dtype)]
    tensors = chain(model.named_parameters(remove_duplicate=False), model.named_buffers(remove_duplicate=False))
    for name, meta_tensor in list(tensors):
        if not meta_tensor.is_meta or not is_needed(name):
            continue
        shards = [DimShard.unsharded(size) for size in meta_tensor.shape]
        if isinstance(model.get_submodule(name.rpartition(".")[0]), Conv1D) and meta_tensor.ndim == 2:
            tensor = reader.read(name, *reversed(shards)).T
        else:
            tensor = reader.read(name, *shards)
        if meta_tensor.is_floating_point() and tensor.dtype.itemsize == 1:  # converting it would ignore its scales
            raise ModelLoadError(f"the tensor {name} is {tensor.dtype}, but transformers' code needs it unquantized")
        keeps_float32 = meta_tensor.is_floating_point() and any(re.search(item, name) for item in float32_patterns)
        set_tensor(model, name, tensor.to(torch.float32 if keeps_float32 else meta_tensor.dtype))
