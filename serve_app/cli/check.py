"""Validate the arguments of `headrace serve`, and report whether the models fit this machine.

It does not start Ray, and downloads configs, tokenizers and LoRA adapters but no model's weights.
"""

from importlib import import_module
from typing import Any

from actors.errors import ModelLoadError
from serve_app.cli.arguments import build_parser, parse_config


def main(argv: list[str]) -> None:
    config = parse_config(build_parser("headrace check", __doc__), argv)
    # Imported lazily, so that `--help` and argument errors do not wait for Ray and transformers.
    from serve_app.cli.validation import check_resources, validate_serve_config
    from serve_app.processing.adapters import check_lora_settings
    from serve_app.processing.text_config import ModelTextConfig

    validate_serve_config(config)
    print("The settings are valid.", flush=True)
    load_plan = import_module("actors.worker.load_plan")  # by name, because `serve_app` must not import torch
    runner_factory = import_module("actors.worker.runner_factory")
    reserved_host_bytes = 0
    check_resources(config.settings, load_plan.count_devices())
    for model in config.settings.models:
        try:
            estimate = runner_factory.estimate_runner_memory(model, reserved_host_bytes)
            text_config = ModelTextConfig(model)
            check_lora_settings(model)
            if model.lora_modules:
                import_module("actors.worker.lora.shape_check").check_adapter_shapes(model)
        except ModelLoadError as error:
            raise ModelLoadError(f"{model.name}: {error}") from None
        print(model.name, _format_estimate(estimate, model.tensor_parallel_size), flush=True)
        if text_config.input_encoder:
            print(f"  {text_config.input_encoder.config.describe()}", flush=True)
        reserved_host_bytes += estimate.host_bytes


def _format_estimate(estimate: Any, tp_size: int) -> str:
    """Describe `estimate`, a `MemoryEstimate`."""
    description = (
        f"fits {estimate.gpu_name or 'the CPU'}. "
        f"Each of {tp_size} rank(s) has {_format_gib(estimate.available_bytes)} free, "
        f"for {_format_gib(estimate.weight_bytes)} of weights"
    )
    if not estimate.kv_cache_tokens:
        return f"{description}.\n  An input can have up to {estimate.max_model_len:,} tokens."
    description += (
        f" and a KV cache of {_format_gib(estimate.kv_cache_bytes)}.\n"
        f"  The cache holds {estimate.kv_cache_tokens:,} tokens, and a context up to {estimate.max_model_len:,}."
    )
    description += f"\n  It runs on {estimate.implementation}."
    if estimate.drafter_name:
        description += f"\n  The weights include {_format_gib(estimate.draft_bytes)} for {estimate.drafter_name}."
    if estimate.tokens_per_state:
        description += f"\n  Each sequence's recurrent state takes {estimate.tokens_per_state:,} of those tokens."
    if estimate.encoder_bytes:
        description += (
            f"\n  Images take a further {_format_gib(estimate.encoder_bytes)}, for the vision encoder's cache and "
            "activations; `language_model_only` frees that."
        )
    return description


def _format_gib(num_bytes: int) -> str:
    return f"{num_bytes / 2**30:.2f} GiB"
