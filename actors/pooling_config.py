"""Determines whether a checkpoint is an embedder or a classifier, and reads its sentence-transformers files."""

import re
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Literal, get_args

from actors.checkpoint import get_model_directory, get_source_directory, read_config_dict, read_json
from actors.errors import ModelLoadError
from actors.settings import ModelSettings

ModelTask = Literal["generate", "embed", "classify"]
PoolingMode = Literal["cls", "max", "mean", "mean_sqrt_len_tokens", "weightedmean", "lasttoken"]
ScoreActivation = Literal["identity", "sigmoid", "softmax"]

CLASSIFIER_SUFFIX = "ForSequenceClassification"
_GENERATIVE_PATTERN = re.compile("ForCausalLM|ForConditionalGeneration|LMHead")
_EMBEDDER_SUFFIXES = ("Model", "ForMaskedLM", "ForPreTraining")
_VECTOR_MODULE_TYPES = ("Dense", "LayerNorm", "Normalize")
# The flags of older checkpoints, in the order in which their results are concatenated.
_POOLING_MODE_BY_FLAG: dict[str, PoolingMode] = {
    "pooling_mode_cls_token": "cls",
    "pooling_mode_max_tokens": "max",
    "pooling_mode_mean_tokens": "mean",
    "pooling_mode_mean_sqrt_len_tokens": "mean_sqrt_len_tokens",
    "pooling_mode_weightedmean_tokens": "weightedmean",
    "pooling_mode_lasttoken": "lasttoken",
}
_POOLING_MODE_BY_SETTING: dict[str, PoolingMode] = {"cls": "cls", "mean": "mean", "last": "lasttoken"}
_SCORE_ACTIVATIONS: dict[str, ScoreActivation] = {"Identity": "identity", "Sigmoid": "sigmoid", "Softmax": "softmax"}


@dataclass(frozen=True)
class VectorModule:
    """A sentence-transformers module that maps the pooled vector to another one."""

    module_type: str  # one of _VECTOR_MODULE_TYPES
    path: str  # relative to the checkpoint's directory
    options: dict[str, Any]  # its config.json


@dataclass(frozen=True)
class PoolingConfig:
    """How a checkpoint turns a text into one vector: an embedding, or one logit per label."""

    model_config: dict[str, Any]  # config.json
    labels: tuple[str, ...]  # empty for an embedder
    has_classifier_head: bool  # whether the architecture does the pooling, which `modes` otherwise describes
    modes: tuple[PoolingMode, ...]  # their results are concatenated; empty selects the architecture's default
    includes_prompt: bool  # whether the prompt's tokens are pooled
    modules: tuple[VectorModule, ...]
    score_tokens: tuple[int | str, ...]  # a causal LM's score: the last one's logit, minus the first one's if two
    normalize: bool  # whether embeddings are finally scaled to unit length
    score_activation: ScoreActivation | None  # None selects the default for the number of labels
    max_seq_length: int | None  # the checkpoint's default limit, which may be below its number of positions
    do_lower_case: bool
    prompts: dict[str, str]
    default_prompt_name: str | None
    chat_template_kwargs: dict[str, Any] | None  # None unless inputs are rendered with the chat template

    @property
    def task(self) -> ModelTask:
        return "classify" if self.labels else "embed"

    def describe(self) -> str:
        if self.labels:
            return "It is a reranker." if len(self.labels) == 1 else f"It is a classifier of {len(self.labels)} labels."
        pooling = " and ".join(self.modes) or "its architecture's default"
        return (
            f"It is an embedding model with {pooling} pooling, {'with' if self.normalize else 'without'} normalization."
        )


def read_pooling_config(settings: ModelSettings) -> PoolingConfig | None:
    """Return None for a model that generates text. Raise ModelLoadError for a module that is not implemented."""
    directory = get_model_directory(settings, weights=False)
    model_config = read_config_dict(directory, settings.hf_overrides)
    architecture = (model_config.get("architectures") or [""])[0]
    if not _is_pooling_model(settings, directory, architecture):
        if settings.pooler_config:
            raise ModelLoadError("pooler_config is set, but the model generates text; add `runner: pooling`")
        return None
    if settings.has_lora or get_source_directory(settings) != directory:
        raise ModelLoadError("LoRA adapters are not implemented for embedders and rerankers; merge the adapter first")
    modules = _read_modules(directory)
    _check_model_config(model_config, directory)
    pooling_options = _pop_module_options(modules, "Pooling")
    score_tokens = _get_score_tokens(_pop_module_options(modules, "LogitScore"), model_config)
    _check_vector_modules(modules)
    normalize = not pooling_options  # as in vLLM, a checkpoint without a pooling module gives unit vectors
    if modules and modules[-1].module_type == "Normalize":
        normalize = True
        modules.pop()
    pipeline_options = read_json(directory, "config_sentence_transformers.json")
    transformer_options = read_json(directory, "sentence_bert_config.json")
    has_classifier_head = architecture.endswith(CLASSIFIER_SUFFIX) and not (pooling_options or score_tokens)
    labels: tuple[str, ...] = ()
    if has_classifier_head:
        labels = _get_labels(model_config)
    elif score_tokens or pipeline_options.get("model_type") == "CrossEncoder":
        labels = ("LABEL_0",)
    config = PoolingConfig(
        model_config=model_config,
        labels=labels,
        has_classifier_head=has_classifier_head,
        modes=("lasttoken",) if score_tokens else _get_pooling_modes(pooling_options),
        includes_prompt=pooling_options.get("include_prompt", True),
        modules=tuple(modules),
        score_tokens=score_tokens,
        normalize=normalize,
        score_activation=_get_score_activation(pipeline_options, model_config),
        max_seq_length=_get_max_seq_length(directory, transformer_options),
        do_lower_case=bool(transformer_options.get("do_lower_case")),
        prompts={name: prompt or "" for name, prompt in (pipeline_options.get("prompts") or {}).items()},
        default_prompt_name=pipeline_options.get("default_prompt_name"),
        chat_template_kwargs=_get_chat_template_kwargs(settings, transformer_options),
    )
    return _apply_pooler_settings(config, settings)


def resolve_max_model_len(settings: ModelSettings, config: PoolingConfig, num_positions: int) -> int:
    if settings.max_model_len and settings.max_model_len > num_positions:
        raise ModelLoadError(
            f"max_model_len {settings.max_model_len} is more than the model's {num_positions} positions"
        )
    return settings.max_model_len or min(config.max_seq_length or num_positions, num_positions)


def _is_pooling_model(settings: ModelSettings, directory: Path, architecture: str) -> bool:
    if settings.runner != "auto":
        return settings.runner == "pooling"
    if (directory / "modules.json").exists() or architecture.endswith(CLASSIFIER_SUFFIX):
        return True
    return architecture.endswith(_EMBEDDER_SUFFIXES) and not _GENERATIVE_PATTERN.search(architecture)


def _check_model_config(model_config: dict[str, Any], directory: Path) -> None:
    if not model_config:
        raise ModelLoadError(f"{directory} has no config.json")
    # Such checkpoints often keep a known `model_type`, but change its attention or its pooling.
    if any(name.startswith("AutoModel") for name in model_config.get("auto_map") or {}):
        raise ModelLoadError(
            "config.json has an auto_map, and code from a checkpoint is never run. If transformers' own class "
            'computes the same, set hf_overrides to {"auto_map": null}'
        )


def _read_modules(directory: Path) -> list[VectorModule]:
    """Return the modules that follow the transformer."""
    entries: Any = read_json(directory, "modules.json")
    modules = []
    for index, entry in enumerate(entries):
        if not isinstance(entry, dict) or not isinstance(entry.get("type"), str):
            raise ModelLoadError(f"entry {index} of modules.json has no type")
        module_type = entry["type"].rpartition(".")[2]
        path = entry.get("path", "")
        if not entry["type"].startswith("sentence_transformers."):
            raise ModelLoadError(f"modules.json names {entry['type']}, and code from a checkpoint is never run")
        if index == 0:
            if module_type != "Transformer" or path:
                raise ModelLoadError(
                    f"modules.json starts with {module_type} at {path!r}; only a Transformer in the checkpoint's "
                    "root directory is implemented"
                )
        elif module_type != "Dropout":
            if Path(path).name != path or path == "..":
                raise ModelLoadError(f"modules.json has the path {path!r}, which is not a subdirectory's name")
            modules.append(VectorModule(module_type, path, read_json(directory / path, "config.json")))
    return modules


def _pop_module_options(modules: list[VectorModule], module_type: str) -> dict[str, Any]:
    """Remove the first of `modules` if it has `module_type`, and return its options."""
    if not modules or modules[0].module_type != module_type:
        return {}
    module = modules.pop(0)
    if not module.options:
        raise ModelLoadError(f"modules.json names {module.path}, but {module.path}/config.json is missing")
    return module.options


def _check_vector_modules(modules: list[VectorModule]) -> None:
    for module in modules:
        input_name = module.options.get("module_input_name", "sentence_embedding")
        if module.module_type not in _VECTOR_MODULE_TYPES or input_name != "sentence_embedding":
            raise ModelLoadError(
                f"the sentence-transformers module {module.module_type} on {input_name} is not implemented; "
                f"after Pooling, the supported modules are: {', '.join(_VECTOR_MODULE_TYPES)}"
            )


def _get_pooling_modes(options: dict[str, Any]) -> tuple[PoolingMode, ...]:
    if not options:
        return ()
    flagged_modes = [mode for flag, mode in _POOLING_MODE_BY_FLAG.items() if options.get(flag)]
    value = options.get("pooling_mode") or flagged_modes or "mean"
    modes: Any = (value,) if isinstance(value, str) else tuple(value)
    if not set(modes) <= set(get_args(PoolingMode)):
        raise ModelLoadError(f"pooling_mode {value!r} is not implemented")
    return modes


def _get_score_tokens(logit_score_options: dict[str, Any], model_config: dict[str, Any]) -> tuple[int | str, ...]:
    """`classifier_from_token` is vLLM's config field for the same purpose as the LogitScore module."""
    token_ids = [logit_score_options.get(name) for name in ("false_token_id", "true_token_id")]
    tokens = [token_id for token_id in token_ids if token_id is not None] or model_config.get("classifier_from_token")
    if tokens and len(tokens) > 2:
        raise ModelLoadError(f"classifier_from_token has {len(tokens)} tokens; at most 2 are implemented")
    return tuple(tokens or ())


def _get_labels(model_config: dict[str, Any]) -> tuple[str, ...]:
    names = model_config.get("id2label") or {}
    num_labels = len(names) or model_config.get("num_labels", 2)
    return tuple(str(names.get(str(index), f"LABEL_{index}")) for index in range(num_labels))


def _get_score_activation(pipeline_options: dict[str, Any], model_config: dict[str, Any]) -> ScoreActivation | None:
    """Look in the three locations that versions of sentence-transformers have used, then at `problem_type`."""
    class_path = (
        pipeline_options.get("activation_fn")
        or (model_config.get("sentence_transformers") or {}).get("activation_fn")
        or model_config.get("sbert_ce_default_activation_function")
    )
    if not class_path:
        return "sigmoid" if model_config.get("problem_type") == "multi_label_classification" else None
    class_name = class_path.rpartition(".")[2]
    if class_name not in _SCORE_ACTIVATIONS:
        raise ModelLoadError(f"the score activation {class_path} is not implemented")
    return _SCORE_ACTIVATIONS[class_name]


def _get_max_seq_length(directory: Path, transformer_options: dict[str, Any]) -> int | None:
    tokenizer_limit = read_json(directory, "tokenizer_config.json").get("model_max_length")
    limit = transformer_options.get("max_seq_length") or tokenizer_limit
    return int(limit) if limit else None


def _get_chat_template_kwargs(settings: ModelSettings, transformer_options: dict[str, Any]) -> dict[str, Any] | None:
    if not settings.chat_template and "message" not in (transformer_options.get("modality_config") or {}):
        return None
    kwargs = (transformer_options.get("processing_kwargs") or {}).get("chat_template") or {}
    return {name: value for name, value in kwargs.items() if name != "restore_suffix"}


def _apply_pooler_settings(config: PoolingConfig, settings: ModelSettings) -> PoolingConfig:
    overrides = settings.pooler_config
    if overrides is None:
        return config
    if config.labels:
        raise ModelLoadError("pooler_config applies to embedding models, and this model is a classifier")
    if overrides.pooling_type:
        config = replace(config, modes=(_POOLING_MODE_BY_SETTING[overrides.pooling_type],))
    return config if overrides.normalize is None else replace(config, normalize=overrides.normalize)
