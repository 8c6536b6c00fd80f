"""Loads a model that has no KV cache, and runs the pooling core's batches on it."""

import time
from collections.abc import Callable
from dataclasses import dataclass
from pkgutil import resolve_name
from typing import Any

import numpy as np
import torch

from actors.common.logging import logger
from actors.common.math_utils import ceil_div
from actors.errors import ModelLoadError
from actors.pooling_config import PoolingConfig, resolve_max_model_len
from actors.protocol.pooling import EncoderBatch
from actors.protocol.runner import RunnerCapacity
from actors.settings import ModelSettings
from actors.worker.device_memory import get_available_memory
from actors.worker.distributed import OUT_OF_MEMORY_ERRORS
from actors.worker.kernels.encoder import EncoderBackend
from actors.worker.kernels.executor import BatchLimits
from actors.worker.load_plan import MemoryEstimate, check_weights_fit, get_torch_device
from actors.worker.pooling.bert import BertEncoder, is_native_bert
from actors.worker.pooling.encoder import Encoder
from actors.worker.pooling.pooler import finish_vectors, load_vector_modules

# Import strings, so that a GPU rank does not import numba, and a CPU rank does not import Triton.
ENCODER_BACKENDS = {
    "cuda": "actors.worker.kernels.cuda.encoder_backend:CudaEncoderBackend",
    "cpu": "actors.worker.kernels.cpu.encoder_backend:CpuEncoderBackend",
}
# MPNet normalizes after each sublayer, as BERT does. Others may have outliers, which fixed point rounds badly.
_INT16_TRANSFORMERS_MODEL_TYPES = ("mpnet",)


@dataclass(frozen=True)
class _EncoderPlan:
    encoder: Encoder  # without weights
    max_model_len: int
    available_bytes: int


class EncoderRunner:
    """Implements `PoolingRunner[EncoderBatch]`."""

    def __init__(
        self,
        settings: ModelSettings,
        config: PoolingConfig,
        num_threads: int | None = None,
        backend_class: type[EncoderBackend] | None = None,
    ) -> None:
        if num_threads:
            torch.set_num_threads(num_threads)
        start_time = time.monotonic()
        plan = _plan_encoder_load(settings, config, backend_class)
        self.encoder = plan.encoder
        backend = self.encoder.backend
        max_num_batched_tokens = settings.max_num_batched_tokens or backend.default_max_num_batched_tokens
        limits = BatchLimits(
            max_num_tokens=max(max_num_batched_tokens, plan.max_model_len),
            max_num_seqs=settings.max_num_seqs,
            max_num_samples=0,
            max_blocks_per_seq=ceil_div(plan.max_model_len, backend.block_size),
        )
        try:
            self.encoder.load(limits)
            self._vector_functions = load_vector_modules(settings, config, backend.device)
        except OUT_OF_MEMORY_ERRORS as error:
            raise ModelLoadError(f"out of memory while loading {settings.model}: {error}") from None
        self.image_encoder = None
        self.capacity = RunnerCapacity(
            num_blocks=0,
            block_size=backend.block_size,
            max_model_len=plan.max_model_len,
            max_num_batched_tokens=max_num_batched_tokens,
            max_num_samples=0,
            vocab_size=self.encoder.vocab_size,
            memory_bound_token_count=backend.memory_bound_token_count,
            supports_overlap=backend.supports_overlap,
            is_pooling=True,
        )
        code = "Headrace's encoder" if isinstance(self.encoder, BertEncoder) else "transformers' model code"
        logger.info("Loaded %s in %.1f s; it runs on %s", settings.name, time.monotonic() - start_time, code)

    def forward(self, batch: EncoderBatch) -> None:
        self._vectors = self.encoder.compute_vectors(batch)

    def pool(self) -> Callable[[], np.ndarray]:
        return finish_vectors(self._vectors, self._vector_functions)


def estimate_encoder_memory(settings: ModelSettings, config: PoolingConfig, reserved_host_bytes: int) -> MemoryEstimate:
    plan = _plan_encoder_load(settings, config)
    weight_bytes = plan.encoder.weight_bytes
    is_cuda = plan.encoder.backend.device.type == "cuda"
    host_bytes = 0 if is_cuda else weight_bytes * max(1, settings.min_replicas)
    available_bytes = plan.available_bytes
    if not is_cuda:
        available_bytes = max(0, available_bytes - reserved_host_bytes - (host_bytes - weight_bytes))
        check_weights_fit(weight_bytes, available_bytes)
    return MemoryEstimate(
        gpu_name=torch.cuda.get_device_name() if is_cuda else None,
        available_bytes=available_bytes,
        weight_bytes=weight_bytes,
        kv_cache_bytes=0,
        kv_cache_tokens=0,
        tokens_per_state=0,
        max_model_len=plan.max_model_len,
        host_bytes=host_bytes,
    )


def _plan_encoder_load(
    settings: ModelSettings, config: PoolingConfig, backend_class: type[EncoderBackend] | None = None
) -> _EncoderPlan:
    """Raise ModelLoadError if the model cannot run. This reads no weights."""
    if settings.tensor_parallel_size > 1:
        raise ModelLoadError("tensor_parallel_size must be 1 for an encoder; use num_replicas instead")
    device = get_torch_device(settings)
    is_native = is_native_bert(config.model_config) and settings.model_impl != "transformers"
    if not is_native and settings.model_impl == "headrace":
        model_type = config.model_config.get("model_type")
        raise ModelLoadError(f"model_impl is headrace, which has no encoder for this {model_type!r} checkpoint")
    dtype = _resolve_dtype(settings, config.model_config, prefers_float16=is_native and device.type == "cuda")
    create_backend = backend_class or resolve_name(ENCODER_BACKENDS[device.type])
    backend = create_backend(device, dtype, "auto", torch.get_num_threads())
    encoder: Encoder
    tolerates_int16 = is_native or config.model_config.get("model_type") in _INT16_TRANSFORMERS_MODEL_TYPES
    backend.allows_int16 = tolerates_int16 and settings.dtype == "auto"
    if is_native:
        encoder = BertEncoder(settings, config, backend)
    else:
        from actors.worker.pooling.transformers_encoder import TransformersEncoder  # imports transformers

        encoder = TransformersEncoder(settings, config, backend)
    available_bytes = max(0, get_available_memory(settings, device))
    check_weights_fit(encoder.weight_bytes, available_bytes)
    return _EncoderPlan(encoder, resolve_max_model_len(settings, config, encoder.num_positions), available_bytes)


def _resolve_dtype(settings: ModelSettings, model_config: dict[str, Any], prefers_float16: bool) -> torch.dtype:
    """Most encoders are stored in float32, for which a GPU has no fast matrix instructions."""
    name: str = settings.dtype
    if name == "auto":
        name = model_config.get("dtype") or model_config.get("torch_dtype") or "float32"
        if name not in ("bfloat16", "float16"):
            name = "float16" if prefers_float16 else "float32"
    return getattr(torch, name)
