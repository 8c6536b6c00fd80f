"""Selects and validates a model's drafter from configs alone, and loads it."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from actors.checkpoint import (
    get_drafter_directory,
    get_model_directory,
    list_weight_files,
    read_config_dict,
    read_json,
)
from actors.common.logging import logger
from actors.errors import ModelLoadError
from actors.settings import ModelSettings, SpeculativeSettings
from actors.worker.kernels.backend import KernelBackend
from actors.worker.kernels.executor import BatchLimits
from actors.worker.loading.draft_loader import (
    MTP_PREFIX,
    DraftCheckpointReader,
    DraftQuantPolicy,
    DraftWeightLoader,
    MtpCheckpointReader,
)
from actors.worker.loading.weight_loader import WeightLoader
from actors.worker.models.causal_lm import CausalLM
from actors.worker.models.drafters.base import DEFAULT_MAX_CHAIN_DRAFTS, ChainDraftModel, DraftModel
from actors.worker.models.drafters.config import detect_draft_method
from actors.worker.models.drafters.dflash import DFlashDraftModel
from actors.worker.models.drafters.eagle3 import Eagle3DraftModel
from actors.worker.models.drafters.gemma4_assistant import Gemma4AssistantModel
from actors.worker.models.drafters.mtp import Qwen3_5MtpModel
from actors.worker.models.qwen3_5 import Qwen3_5ForCausalLM
from actors.worker.quantization.quantized_weight import MIN_GROUP_SIZE, QuantScheme
from actors.worker.spec_decode.draft_runners import BlockDraftRunner, ChainDraftRunner, DraftRunner

BLOCK_METHODS = {"dflash", "dspark", "dflash2"}


@dataclass(frozen=True)
class DrafterPlan:
    name: str  # for messages
    model: DraftModel  # without weights
    loader: DraftWeightLoader
    num_speculative_tokens: int | None

    def estimate_rank_bytes(self, limits: BatchLimits) -> int:
        return self.model.estimate_rank_bytes(self.loader.policy.bytes_per_param, limits.max_num_tokens)


def plan_drafter(settings: ModelSettings, target: CausalLM, rank: int) -> DrafterPlan | None:
    """Return None if there is no drafter. Otherwise, add its layers to the KV cache layout of `target`."""
    speculative = settings.speculative_config or SpeculativeSettings()
    if not settings.speculation or speculative.method == "ngram" or not target.is_native:
        return None
    name = f"the draft model {settings.draft_model}" if settings.draft_model else "the MTP head"
    with _report_drafter_errors(settings, name):
        if settings.draft_model:
            model = _create_separate_model(speculative, get_drafter_directory(settings, weights=False), target)
        elif mtp_model := _create_mtp_model(settings, target):
            model = mtp_model
        else:
            return None
        loader = _create_loader(settings, speculative, model, rank)
        target.draft_attention_layers = [layer.attention for layer in model.layers]
        return DrafterPlan(name, model, loader, speculative.num_speculative_tokens)
    return None


def load_drafter(
    settings: ModelSettings, plan: DrafterPlan | None, target_loader: WeightLoader, limits: BatchLimits
) -> DraftRunner | None:
    """Call it before the target is loaded. If an optional `plan` fails, return None; the target needs a new plan."""
    if plan is None:
        return None
    model = plan.model
    with _report_drafter_errors(settings, plan.name):
        model.load_weights(plan.loader, target_loader)
        plan.loader.reader.check_all_loaded()
        del plan.loader.reader  # it holds all tensors of a pickled checkpoint
        model.attach_to_target(limits.max_num_tokens)
        if plan.loader.rank == 0:
            logger.info("Loaded %s", plan.name)
        if isinstance(model, DFlashDraftModel):
            return BlockDraftRunner(model, limits)
        assert isinstance(model, ChainDraftModel)
        return _select_chain_runner(model.backend)(
            model, plan.num_speculative_tokens or DEFAULT_MAX_CHAIN_DRAFTS, limits
        )
    return None


def _select_chain_runner(backend: KernelBackend) -> type[ChainDraftRunner]:
    if not backend.uses_thread_pool:
        return ChainDraftRunner
    from actors.worker.spec_decode.cpu_chain_runner import CpuChainDraftRunner  # imports numba

    return CpuChainDraftRunner


def disable_drafter(settings: ModelSettings) -> ModelSettings:
    return settings.model_copy(update={"speculative_config": SpeculativeSettings(method="ngram")})


def _create_separate_model(speculative: SpeculativeSettings, directory: Path, target: CausalLM) -> DraftModel:
    config_dict = read_config_dict(directory, hf_overrides=None)
    if not config_dict:
        raise ModelLoadError(f"{directory} has no config.json")
    method = detect_draft_method(config_dict)
    if speculative.method not in (None, method) and not {speculative.method, method} <= BLOCK_METHODS:
        raise ModelLoadError(f"its method is {method}; remove `method: {speculative.method}`")
    path = directory / "config.json"
    if method == "eagle3":
        return Eagle3DraftModel(config_dict, path, target)
    if method == "mtp":
        return Gemma4AssistantModel(config_dict, path, target)
    return DFlashDraftModel(config_dict, path, target, method, speculative.num_speculative_tokens)


def _create_mtp_model(settings: ModelSettings, target: CausalLM) -> DraftModel | None:
    directory = get_model_directory(settings, weights=False)
    if isinstance(target, Qwen3_5ForCausalLM):
        config_dict = read_config_dict(directory, settings.hf_overrides)
        text_config_dict = config_dict.get("text_config") or config_dict
        has_tensors = None if settings.load_format == "dummy" else _has_mtp_tensors(directory, target)
        if text_config_dict.get("mtp_num_hidden_layers") if has_tensors is None else has_tensors:
            return Qwen3_5MtpModel(text_config_dict, target)
    if settings.speculative_config:
        raise ModelLoadError(f"{settings.model} has no Qwen3.5 `mtp.*` tensors; set `model` in speculative_config")
    return None


def _has_mtp_tensors(directory: Path, target: CausalLM) -> bool | None:
    """Return None if only the weights can tell. A fine-tune may keep the config's field and drop the tensors."""
    paths = list_weight_files(directory)
    if paths and all(path.exists() for path in paths):
        return bool(MtpCheckpointReader(directory, target.backend.device).metadata)
    names = read_json(directory, "model.safetensors.index.json").get("weight_map")
    return any(name.startswith(MTP_PREFIX) for name in names) if names else None


def _create_loader(
    settings: ModelSettings, speculative: SpeculativeSettings, model: DraftModel, rank: int
) -> DraftWeightLoader:
    draft_settings = settings.model_copy(update={"quantization": _select_scheme(settings, speculative, model)})
    policy = DraftQuantPolicy(draft_settings, model.config.quantization_config, model.backend)
    if not model.supports_alignment(policy.alignment):
        raise ModelLoadError(
            f"its heads and weights cannot be divided among {settings.tensor_parallel_size} rank(s) "
            f"in widths that are multiples of {policy.alignment}"
        )
    get_directory = get_drafter_directory if settings.draft_model else get_model_directory
    return DraftWeightLoader(
        DraftCheckpointReader if settings.draft_model else MtpCheckpointReader,
        partial(get_directory, settings, weights=True),
        draft_settings,
        model.backend,
        rank,
        policy,
        hidden_size=model.config.hidden_size,
        rms_norm_eps=model.config.rms_norm_eps,
        norm_weight_offset=model.norm_weight_offset,
    )


def _select_scheme(settings: ModelSettings, speculative: SpeculativeSettings, model: DraftModel) -> QuantScheme | None:
    """A draft pass is bound by reading its weights, and its rounding cannot change the output. So `auto` is int8."""
    if speculative.quantization != "auto":
        return speculative.quantization
    is_full_precision = model.backend.dtype.itemsize == 4 and not settings.quantization
    return "int8" if model.supports_alignment(MIN_GROUP_SIZE) and not is_full_precision else None


@contextmanager
def _report_drafter_errors(settings: ModelSettings, name: str) -> Iterator[None]:
    """Only a drafter that `speculative_config` asks for stops start-up. Otherwise, the error is suppressed."""
    try:
        yield
    except ModelLoadError as error:
        if settings.speculative_config:
            raise ModelLoadError(f"cannot use {name}: {error}") from None
        logger.warning("Serving without %s: %s", name, error)
