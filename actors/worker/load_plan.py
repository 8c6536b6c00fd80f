"""Validates and sizes a model from its config alone, before its weights are downloaded or read."""

import os
from dataclasses import dataclass, replace
from pkgutil import resolve_name
from typing import TYPE_CHECKING

import torch

from actors.checkpoint import get_model_directory
from actors.common.placement import resolve_device
from actors.errors import ModelLoadError
from actors.multimodal.prompt_format import load_image_prompt_format
from actors.settings import ModelSettings
from actors.worker.device_memory import GIB, get_available_memory
from actors.worker.distributed import check_cuda_driver
from actors.worker.kernels.backend import KernelBackend
from actors.worker.kernels.executor import BatchLimits
from actors.worker.loading.weight_loader import WeightLoader
from actors.worker.lora.slots import estimate_slot_bytes
from actors.worker.memory_planner import MemoryPlanner, compute_batch_limits
from actors.worker.models.causal_lm import CausalLM
from actors.worker.models.config import ModelConfig
from actors.worker.models.config_cache import read_config
from actors.worker.models.registry import create_model, get_model_class
from actors.worker.spec_decode.drafter_plan import DrafterPlan, plan_drafter

if TYPE_CHECKING:
    from actors.worker.multimodal.plan import VisionPlan

# Import strings, so that a GPU rank does not import numba, and a CPU rank does not import Triton.
KERNEL_BACKENDS = {
    "cuda": "actors.worker.kernels.cuda.backend:CudaBackend",
    "cpu": "actors.worker.kernels.cpu.backend:CpuBackend",
}


@dataclass(frozen=True)
class LoadPlan:
    model: CausalLM  # without weights
    loader: WeightLoader
    limits: BatchLimits
    memory_planner: MemoryPlanner
    weight_bytes: int  # per rank; includes adapter slots and the recurrent layers' draft records
    available_bytes: int  # per rank, before the weights are loaded
    drafter: DrafterPlan | None  # its memory is part of `weight_bytes`
    vision: "VisionPlan | None" = None  # None if the model takes no images


@dataclass(frozen=True)
class MemoryEstimate:
    """How a model would fit this machine. With several CPU replicas, the per-rank values are the last replica's."""

    gpu_name: str | None  # None on a CPU
    available_bytes: int  # per rank
    weight_bytes: int  # per rank
    kv_cache_bytes: int  # per rank
    kv_cache_tokens: int
    tokens_per_state: int  # of `kv_cache_tokens`, which each sequence's recurrent state takes; 0 if it takes none
    max_model_len: int
    host_bytes: int  # of all ranks of all initial replicas; 0 on a GPU
    implementation: str = CausalLM.implementation  # whose model code runs
    drafter_name: str | None = None
    draft_bytes: int = 0  # per rank, of `weight_bytes`
    encoder_bytes: int = 0  # for the vision encoder's cache and activations; its weights are in `weight_bytes`


def plan_model_load(
    settings: ModelSettings, rank: int = 0, backend_class: type[KernelBackend] | None = None, reserved_bytes: int = 0
) -> LoadPlan:
    """Raise ModelLoadError if the model cannot run. `reserved_bytes` is subtracted from each rank's free memory."""
    device = get_torch_device(settings)
    config = read_config(get_model_directory(settings, weights=False), settings.hf_overrides, settings.model_impl)
    if settings.require_quantized_checkpoint and not config.quantization_config:
        raise ModelLoadError(
            f"`quantization` names a checkpoint format, but {settings.model} is not quantized; "
            "remove it, or set fp8, int8 or int4 to quantize at load time"
        )
    backend = _create_backend(settings, config, device, backend_class)
    vision = _plan_vision(settings, config, backend)
    model = create_model(vision.decoder_config if vision else config, backend, settings.tensor_parallel_size)
    loader = model.create_loader(settings, rank)
    drafter = plan_drafter(settings, model, rank)
    layout = model.get_kv_cache_layout()
    limits = compute_batch_limits(settings, backend, layout, config.max_position_embeddings)
    weight_bytes = model.estimate_weight_bytes(loader.policy) // settings.tensor_parallel_size
    if vision:
        limits = vision.adapt_batch_limits(settings, limits)
        weight_bytes += vision.weight_bytes  # only rank 0 loads them, but all ranks have equal KV caches
    weight_bytes += estimate_slot_bytes(
        settings, model.count_layer_params(), config.hidden_size, backend.dtype.itemsize
    )
    weight_bytes += limits.max_num_recorded_drafts * layout.draft_record_bytes
    if drafter:
        weight_bytes += drafter.estimate_rank_bytes(limits)
    available_bytes = max(0, get_available_memory(settings, device) - reserved_bytes)
    check_weights_fit(weight_bytes, available_bytes)
    if vision:
        vision.fit_memory(available_bytes - weight_bytes)
    memory_planner = MemoryPlanner(
        settings,
        backend,
        layout,
        limits,
        vocab_size=config.vocab_size,
        max_position_embeddings=config.max_position_embeddings,
    )
    return LoadPlan(model, loader, limits, memory_planner, weight_bytes, available_bytes, drafter, vision)


def estimate_memory(settings: ModelSettings, reserved_host_bytes: int = 0) -> MemoryEstimate:
    """Run the memory calculation of start-up without loading. Other models use `reserved_host_bytes`."""
    if get_torch_device(settings).type == "cuda":
        return _estimate_replica_memory(settings, reserved_bytes=0)
    tp_size = settings.tensor_parallel_size
    host_bytes = 0
    for _ in range(max(1, settings.min_replicas)):  # each replica has the memory that the earlier ones left
        estimate = _estimate_replica_memory(settings, (reserved_host_bytes + host_bytes) // tp_size)
        host_bytes += tp_size * (estimate.weight_bytes + estimate.kv_cache_bytes) + estimate.encoder_bytes
    return replace(estimate, host_bytes=host_bytes)


def check_weights_fit(weight_bytes: int, available_bytes: int) -> None:
    if weight_bytes > available_bytes:
        raise ModelLoadError(
            f"out of memory: the weights need {weight_bytes / GIB:.1f} GiB on each rank, and "
            f"{available_bytes / GIB:.1f} GiB is available; set `quantization`, or use more or larger devices"
        )


def count_devices() -> dict[str, float]:
    """Return this machine's resources, by Ray's names."""
    return {"CPU": os.cpu_count() or 1, "GPU": torch.cuda.device_count()}


def _estimate_replica_memory(settings: ModelSettings, reserved_bytes: int) -> MemoryEstimate:
    plan = plan_model_load(settings, reserved_bytes=reserved_bytes)
    backend = plan.model.backend
    encoder_bytes = plan.vision.cache_bytes + plan.vision.activation_bytes if plan.vision else 0
    remaining_bytes = plan.available_bytes - plan.weight_bytes - encoder_bytes
    gpu_name = None
    if backend.device.type == "cuda":
        gpu_name = torch.cuda.get_device_name()
        # Start-up profiles the activations. Approximate them by the widest layer's intermediate values in float32.
        num_values = plan.limits.max_num_tokens * plan.model.get_max_activation_width()
        remaining_bytes -= torch.float32.itemsize * num_values // settings.tensor_parallel_size
    cache_config = plan.memory_planner.determine_kv_cache_config(remaining_bytes)
    return MemoryEstimate(
        gpu_name=gpu_name,
        available_bytes=plan.available_bytes,
        weight_bytes=plan.weight_bytes,
        kv_cache_bytes=plan.memory_planner.get_cache_bytes(cache_config),
        kv_cache_tokens=cache_config.num_blocks[0] * backend.block_size,
        tokens_per_state=plan.model.get_kv_cache_layout().get_blocks_per_state(backend) * backend.block_size,
        max_model_len=cache_config.max_model_len,
        host_bytes=0,
        implementation=plan.model.implementation,
        drafter_name=plan.drafter.name if plan.drafter else None,
        draft_bytes=plan.drafter.estimate_rank_bytes(plan.limits) if plan.drafter else 0,
        encoder_bytes=encoder_bytes,
    )


def _plan_vision(settings: ModelSettings, config: ModelConfig, backend: KernelBackend) -> "VisionPlan | None":
    prompt_format = load_image_prompt_format(settings)
    if prompt_format is None or not get_model_class(config).is_native:
        return None
    from actors.worker.multimodal.plan import VisionPlan  # imports transformers

    return VisionPlan(settings, prompt_format, config, backend)


def get_torch_device(settings: ModelSettings) -> torch.device:
    # Do not query CUDA for `device: cpu`, as that loads the driver.
    has_gpu = settings.device != "cpu" and torch.cuda.is_available()
    if not has_gpu and settings.device != "cpu":
        check_cuda_driver()
    if resolve_device(settings, has_gpu).device == "cpu":
        return torch.device("cpu")
    if not has_gpu:
        raise ModelLoadError(f"device is cuda, but torch {torch.__version__} finds no CUDA device")
    return torch.device("cuda", torch.cuda.current_device())


def _create_backend(
    settings: ModelSettings, config: ModelConfig, device: torch.device, backend_class: type[KernelBackend] | None
) -> KernelBackend:
    dtype = getattr(torch, config.dtype if settings.dtype == "auto" else settings.dtype)
    supports_float16 = get_model_class(config).supports_float16
    if dtype == torch.float16 and not supports_float16 and device.type == "cuda":  # CPU activations are float32
        raise ModelLoadError(f"dtype is float16, which the activations of {config.architecture} overflow; use bfloat16")
    create_backend = backend_class or resolve_name(KERNEL_BACKENDS[device.type])
    backend: KernelBackend = create_backend(device, dtype, settings.kv_cache_dtype, torch.get_num_threads())
    if settings.kv_cache_dtype not in backend.supported_cache_dtypes:
        choices = ", ".join(backend.supported_cache_dtypes)
        raise ModelLoadError(f"this device cannot run kv_cache_dtype {settings.kv_cache_dtype}; it can run {choices}")
    return backend
