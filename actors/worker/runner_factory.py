"""Selects the runner of a checkpoint. The pooling runners are imported lazily, so they cost generation nothing."""

from typing import Any

from actors.pooling_config import read_pooling_config
from actors.settings import ModelSettings
from actors.worker.load_plan import MemoryEstimate, estimate_memory
from actors.worker.model_runner import TorchModelRunner


def create_runner(
    settings: ModelSettings, rank: int = 0, num_threads: int | None = None, backend_class: Any = None
) -> Any:
    """Return a `RankRunner`, or a `PoolingRunner` if its `capacity.is_pooling`."""
    config = read_pooling_config(settings)
    if config is None:
        return TorchModelRunner(settings, rank, num_threads, backend_class)
    from actors.worker.pooling.decoder_runner import DecoderPoolingRunner, get_decoder_settings
    from actors.worker.pooling.encoder_runner import EncoderRunner

    if decoder_settings := get_decoder_settings(settings, config):
        return DecoderPoolingRunner(decoder_settings, config, rank, num_threads, backend_class)
    return EncoderRunner(settings, config, num_threads, backend_class)


def estimate_runner_memory(settings: ModelSettings, reserved_host_bytes: int = 0) -> MemoryEstimate:
    """Like `estimate_memory`, for any kind of model."""
    config = read_pooling_config(settings)
    if config is None:
        return estimate_memory(settings, reserved_host_bytes)
    from actors.worker.pooling.decoder_runner import get_decoder_settings
    from actors.worker.pooling.encoder_runner import estimate_encoder_memory

    if decoder_settings := get_decoder_settings(settings, config):
        return estimate_memory(decoder_settings, reserved_host_bytes)
    return estimate_encoder_memory(settings, config, reserved_host_bytes)
