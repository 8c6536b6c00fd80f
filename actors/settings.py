"""The validated `args` of a Serve config."""

import json
from hashlib import sha256
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import (
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    PositiveFloat,
    PositiveInt,
    field_validator,
    model_validator,
)

from actors.common.api_keys import ApiKey, parse_api_keys
from actors.common.settings_errors import join_errors
from actors.common.settings_parsing import (
    convert_auto_to_none,
    normalize_value,
    parse_json_object,
    parse_lora_modules,
    parse_media_domains,
    parse_media_limits,
    parse_nested_numbers,
    parse_origins,
    parse_size,
)
from actors.common.vllm_options import convert_options

MAX_SPECULATIVE_TOKENS = 16
# An ingress replica can use an engine replica whose settings differ only in these. They change neither the logits nor
# the meaning of an `EngineRequest`: they tune the engine, or only the ingress applies them.
_INTERCHANGEABLE_SETTINGS = {
    "served_model_name",
    "download_dir",
    "default_chat_template_kwargs",
    "generation_config",
    "override_generation_config",
    "tool_call_parser",
    "reasoning_parser",
    "allowed_media_domains",
    "tensor_parallel_size",
    "placement_group_strategy",
    "max_model_len",
    "max_num_seqs",
    "max_num_batched_tokens",
    "max_queued_requests",
    "gpu_memory_utilization",
    "kv_cache_memory_bytes",
    "enable_prefix_caching",
    "speculation",
    "speculative_config",
    "max_loras",
    "autotune_kernels",
    "step_timeout_s",
    "load_timeout_s",
    "gpus_per_rank",
    "accelerator_type",
    "cpus_per_rank",
}

NormalizedValue = BeforeValidator(normalize_value)
Size = Annotated[PositiveInt, BeforeValidator(parse_size)]


def _define_setting(default: Any, description: str, **constraints: Any) -> Any:
    """`description` is the flag's help text, and the start of the setting's row in the manual."""
    return Field(default, description=description, **constraints)


class SettingsSection(BaseModel):
    # Errors are logged, so they must not quote their input: it may contain an API key.
    model_config = ConfigDict(frozen=True, hide_input_in_errors=True, coerce_numbers_to_str=True)
    accepts_vllm_options: ClassVar[bool] = False

    @model_validator(mode="before")
    @classmethod
    def _normalize_names(cls, raw_values: Any) -> Any:
        """Accept vLLM's dashed flags as names. A null value counts as absent, except for `api_keys`."""
        if not isinstance(raw_values, dict):
            return raw_values
        converted = convert_options(raw_values, cls.model_fields, accepts_vllm_options=cls.accepts_vllm_options)
        if converted.errors:
            raise ValueError(join_errors(converted.errors))
        return {name: value for name, value in converted.settings.items() if value is not None or name == "api_keys"}


class AutoscalingSettings(SettingsSection):
    min_replicas: int = Field(1, ge=0)
    max_replicas: PositiveInt
    target_ongoing_requests: PositiveFloat | None = None
    upscale_delay_s: float = Field(5, ge=0)
    downscale_delay_s: float = Field(300, ge=0)
    downscale_to_zero_delay_s: float | None = Field(None, ge=0)
    initial_replicas: int | None = None
    upscaling_factor: PositiveFloat | None = None
    downscaling_factor: PositiveFloat | None = None
    look_back_period_s: PositiveFloat = 6
    metrics_interval_s: PositiveFloat = 1

    @model_validator(mode="after")
    def _check_range(self) -> Self:
        if self.min_replicas > self.max_replicas:
            raise ValueError(f"min_replicas={self.min_replicas} exceeds max_replicas={self.max_replicas}")
        if self.initial_replicas is not None and not self.min_replicas <= self.initial_replicas <= self.max_replicas:
            raise ValueError(f"initial_replicas={self.initial_replicas} is not between min_replicas and max_replicas")
        if self.look_back_period_s <= self.metrics_interval_s:
            raise ValueError(f"look_back_period_s={self.look_back_period_s:g} must exceed metrics_interval_s")
        return self


class ReplicaSettings(SettingsSection):
    num_replicas: PositiveInt = _define_setting(1, "The number of engine replicas")
    autoscaling_config: AutoscalingSettings | None = _define_setting(
        None, "Autoscaling, as an alternative to `num_replicas`"
    )

    @model_validator(mode="after")
    def _check_fixed_or_autoscaled(self) -> Self:
        if self.autoscaling_config and self.num_replicas != 1:
            raise ValueError(f"set num_replicas={self.num_replicas} or autoscaling_config, not both")
        return self

    @property
    def min_replicas(self) -> int:
        return self.autoscaling_config.min_replicas if self.autoscaling_config else self.num_replicas

    @property
    def max_replicas(self) -> int:
        return self.autoscaling_config.max_replicas if self.autoscaling_config else self.num_replicas


class MediaLimitSettings(SettingsSection):
    """The maximum number of items of each modality in a request. Video and audio are rejected whatever their limit."""

    image: int = Field(default=999, ge=0)
    video: int = Field(default=0, ge=0)
    audio: int = Field(default=0, ge=0)

    @field_validator("*", mode="before")
    @classmethod
    def _read_count(cls, value: Any) -> Any:
        """vLLM also takes `{"count": 4, "width": 512}`, whose other keys only affect its memory profiling."""
        return value.get("count") if isinstance(value, dict) else value


class LoRAModule(SettingsSection):
    name: str = Field(min_length=1)
    path: str = Field(min_length=1)  # a directory or a Hugging Face model id
    base_model_name: str | None = None  # vLLM's field; the base is always the model that lists the adapter


class LoRAConfig(SettingsSection):
    dynamic_lora_loading_path: str | None = Field(None, min_length=1)


class PoolerSettings(SettingsSection):
    pooling_type: Annotated[Literal["cls", "mean", "last"] | None, NormalizedValue] = None
    normalize: bool | None = None


class SpeculativeSettings(SettingsSection):
    """vLLM's `speculative_config`. Without `model`, it refers to the target's own MTP head."""

    accepts_vllm_options = True

    model: str | None = Field(default=None, min_length=1)
    revision: str | None = None
    # By default, it is read from the checkpoint. `ngram` uses no draft model, not even an MTP head.
    method: Literal["eagle3", "mtp", "dflash", "dspark", "dflash2", "ngram"] | None = None
    num_speculative_tokens: int | None = Field(default=None, ge=1, le=MAX_SPECULATIVE_TOKENS)  # an upper bound
    quantization: Annotated[Literal["auto", "fp8", "int8", "int4"] | None, NormalizedValue] = "auto"
    # Accepted and unused: the drafter runs on all ranks, and n-gram matches need no bounds.
    draft_tensor_parallel_size: PositiveInt | None = None
    prompt_lookup_min: PositiveInt | None = None
    prompt_lookup_max: PositiveInt | None = None

    @field_validator("method", mode="before")
    @classmethod
    def _normalize_method(cls, value: Any) -> Any:
        """vLLM also has a name for each family's MTP, such as `qwen3_next_mtp`."""
        method = str(value).strip().lower()
        return "mtp" if method.endswith("_mtp") else method

    @model_validator(mode="after")
    def _check_model_is_set(self) -> Self:
        if not self.model and self.method not in (None, "mtp", "ngram"):
            raise ValueError(f"method {self.method!r} needs `model`, the draft model's id or directory")
        return self


class ModelSettings(ReplicaSettings):
    accepts_vllm_options = True

    model: str = _define_setting(
        ..., "A Hugging Face model id, a local directory, or an `s3://` or `gs://` URL", min_length=1
    )
    revision: str | None = _define_setting(None, "A branch, tag or commit of the model's repository")
    download_dir: str | None = _define_setting(None, "The cache directory for downloaded checkpoints", min_length=1)
    served_model_name: str | list[Annotated[str, Field(min_length=1)]] | None = _define_setting(
        None, "The model name in API requests"
    )
    tokenizer: str | None = _define_setting(None, "A model id, directory or URL that contains the tokenizer")
    chat_template: str | None = _define_setting(None, "A Jinja chat template, or the path of one")
    default_chat_template_kwargs: dict[str, Any] = _define_setting(
        {}, "Chat template variables for every request, which a request can override"
    )
    generation_config: str = _define_setting(
        "auto", "The source of the sampling defaults: `auto` for the checkpoint, `vllm` for none, or a directory"
    )
    override_generation_config: Annotated[dict[str, Any], BeforeValidator(parse_nested_numbers)] = _define_setting(
        {}, "Values that override those of generation_config.json"
    )
    runner: Annotated[Literal["auto", "generate", "pooling"], NormalizedValue] = _define_setting(
        "auto", "`generate` for text generation, or `pooling` for embeddings and scores"
    )
    pooler_config: PoolerSettings | None = _define_setting(
        None, "Overrides an embedding model's `pooling_type` and `normalize`"
    )
    assume_openai_token_ids: bool = _define_setting(
        False, "Read ambiguous token ids on `/v1/embeddings` as OpenAI's, which LangChain sends"
    )
    tool_call_parser: str = _define_setting("auto", "The model's tool call format")
    reasoning_parser: str = _define_setting("auto", "The model's reasoning format")
    dtype: Annotated[Literal["auto", "bfloat16", "float16", "float32"], NormalizedValue] = _define_setting(
        "auto", "`bfloat16`, `float16` or `float32`; `auto` uses the checkpoint's dtype"
    )
    quantization: Annotated[Literal["fp8", "int8", "int4"] | None, NormalizedValue] = _define_setting(
        None, "Quantize the weights at load time to `fp8`, `int8` or `int4`"
    )
    require_quantized_checkpoint: bool = _define_setting(False, "Reject a checkpoint that is not quantized")
    kv_cache_dtype: Annotated[Literal["auto", "fp8", "int8"], NormalizedValue] = _define_setting(
        "auto", "Quantize the KV cache to `int8`, or to `fp8` on GPUs"
    )
    load_format: Annotated[Literal["auto", "dummy"], NormalizedValue] = _define_setting(
        "auto", "`dummy` loads random weights"
    )
    model_impl: Annotated[Literal["auto", "headrace", "transformers"], NormalizedValue] = _define_setting(
        "auto", "Whose model code runs: `headrace` or `transformers`; `auto` prefers Headrace's"
    )
    hf_overrides: Annotated[dict[str, Any] | None, BeforeValidator(parse_nested_numbers)] = _define_setting(
        None, "Values that override those of the model's config.json"
    )
    device: Annotated[Literal["auto", "cuda", "cpu"], NormalizedValue] = _define_setting("auto", "`cuda` or `cpu`")
    tensor_parallel_size: PositiveInt = _define_setting(1, "The number of tensor-parallel ranks per replica")
    placement_group_strategy: Literal["auto", "STRICT_PACK", "PACK"] = _define_setting(
        "auto", "`STRICT_PACK` keeps a replica's ranks on one node, and `PACK` lets them span nodes"
    )
    max_model_len: Annotated[Size | None, BeforeValidator(convert_auto_to_none)] = _define_setting(
        None, "The maximum context length: prompt plus output tokens"
    )
    max_num_seqs: Size = _define_setting(256, "The maximum number of running sequences per replica")
    max_num_batched_tokens: Size | None = _define_setting(None, "The maximum number of tokens per step")
    max_queued_requests: Size = _define_setting(
        2048, "The maximum number of waiting sequences per replica; more get a 429"
    )
    gpu_memory_utilization: float = _define_setting(
        0.9, "The fraction of GPU memory that the model may use", gt=0, le=1
    )
    kv_cache_memory_bytes: Size | None = _define_setting(None, "The size of the KV cache per rank")
    enable_prefix_caching: bool = _define_setting(True, "Prefix caching: reuse the KV cache of shared prompt prefixes")
    speculation: bool = _define_setting(True, "Speculative decoding and jump-forward decoding")
    limit_mm_per_prompt: Annotated[MediaLimitSettings, BeforeValidator(parse_media_limits)] = _define_setting(
        MediaLimitSettings(), 'The maximum number of images in a request, as in `{"image": 4}`'
    )
    allowed_media_domains: Annotated[list[str], BeforeValidator(parse_media_domains)] = _define_setting(
        [], "The hosts from which the server downloads image URLs"
    )
    language_model_only: bool = _define_setting(False, "Load no vision encoder, and reject images")
    mm_processor_kwargs: dict[str, Any] = _define_setting(
        {}, "Options that override those of the checkpoint's image processor"
    )
    speculative_config: SpeculativeSettings | None = _define_setting(
        None, "A draft model: `model`, and optionally `method` and `num_speculative_tokens`"
    )
    enable_lora: bool = _define_setting(False, "Reserve slots for LoRA adapters; the next two settings imply it")
    lora_modules: Annotated[list[LoRAModule], BeforeValidator(parse_lora_modules)] = _define_setting(
        [], "The LoRA adapters that requests can name as their model, each as `NAME=PATH`"
    )
    lora_config: LoRAConfig | None = _define_setting(
        None, "`dynamic_lora_loading_path`: a directory of adapters, which requests name as `MODEL:SUBDIRECTORY`"
    )
    max_loras: PositiveInt = _define_setting(8, "The maximum number of adapters in one batch")
    max_lora_rank: PositiveInt = _define_setting(16, "The maximum rank of an adapter")
    autotune_kernels: bool = _define_setting(
        True, "Time the GPU kernel candidates once per GPU model, and use the fastest"
    )
    step_timeout_s: PositiveFloat = _define_setting(
        120, "The timeout for one step, after which the replica is replaced"
    )
    load_timeout_s: PositiveFloat = _define_setting(1800, "The timeout for loading the model, excluding its download")
    gpus_per_rank: float = _define_setting(1, "GPUs per rank; below 1, ranks and models can share a GPU", gt=0, le=1)
    accelerator_type: str | None = _define_setting(
        None, "The GPU type that the ranks need, by Ray's name: `L4`, `H100`"
    )
    cpus_per_rank: PositiveInt | None = _define_setting(
        None, "The number of CPU cores that each rank reserves and uses"
    )

    @field_validator(
        "speculative_config",
        "pooler_config",
        "hf_overrides",
        "mm_processor_kwargs",
        "default_chat_template_kwargs",
        "override_generation_config",
        mode="before",
    )
    @classmethod
    def _parse_json_string(cls, value: Any) -> Any:
        return parse_json_object(value)

    @field_validator("served_model_name", mode="before")
    @classmethod
    def _unwrap_single_name(cls, value: Any) -> Any:
        return value[0] if isinstance(value, list | tuple) and len(value) == 1 else value

    @property
    def names(self) -> list[str]:
        """The names that requests can use. Responses, logs and metrics have the first."""
        names = self.served_model_name or self.model
        return [names] if isinstance(names, str) else list(dict.fromkeys(names))

    @property
    def name(self) -> str:
        return self.names[0]

    def compute_digest(self) -> str:
        """Hash the settings that a replica depends on, which excludes the number of replicas."""
        values = self.model_dump(mode="json", exclude=set(ReplicaSettings.model_fields))
        return sha256(json.dumps(values, sort_keys=True).encode()).hexdigest()

    def is_compatible(self, other: "ModelSettings") -> bool:
        """Return whether an ingress replica with these settings can use an engine replica that has `other`."""
        ignored_names = {*_INTERCHANGEABLE_SETTINGS, *ReplicaSettings.model_fields}
        return self.model_dump(exclude=ignored_names) == other.model_dump(exclude=ignored_names)

    @property
    def has_lora(self) -> bool:
        return self.enable_lora or bool(self.lora_modules) or self.lora_config is not None

    @property
    def draft_model(self) -> str | None:
        """The id or directory of the draft model in use, unless that is part of the target's checkpoint."""
        speculative = self.speculative_config
        if not self.speculation or not speculative or speculative.method == "ngram":
            return None
        return None if speculative.model == self.model else speculative.model


class GrammarSettings(SettingsSection):
    num_compilers: PositiveInt = 1
    compile_timeout_s: PositiveFloat = 10
    compile_memory_bytes: Size = 2**30
    cache_bytes: Size = 64 * 2**20


class CacheSettings(SettingsSection):
    enabled: bool = True
    max_bytes: Size = 256 * 2**20
    ttl_s: PositiveFloat = 3600


class StoredResponseSettings(SettingsSection):
    enabled: bool = True
    max_bytes: Size = 512 * 2**20
    ttl_s: PositiveFloat = 24 * 3600


class Settings(SettingsSection):
    api_keys: list[ApiKey] = Field([], validate_default=True)
    models: list[ModelSettings] = Field(min_length=1)
    allowed_origins: list[str] | None = _define_setting(None, "The origins of web pages that may call the API (CORS)")
    ingress: ReplicaSettings = _define_setting(
        ReplicaSettings(), "`num_replicas` or `autoscaling_config` of the HTTP ingress"
    )
    grammar: GrammarSettings = _define_setting(GrammarSettings(), "The grammar compiler pool for structured output")
    response_cache: CacheSettings = _define_setting(CacheSettings(), "The cache of responses to deterministic requests")
    stored_responses: StoredResponseSettings = _define_setting(
        StoredResponseSettings(), "The responses that the Responses API stores in memory"
    )
    max_failovers: int = _define_setting(
        2, "The maximum number of times that a request resumes after a replica failure", ge=0
    )
    engine_wait_s: PositiveFloat = _define_setting(300, "The timeout for a request whose model has no ready replica")
    drain_timeout_s: PositiveFloat = _define_setting(300, "The time that a stopping replica has to finish its requests")
    otlp_traces_endpoint: str | None = _define_setting(
        None, "The URL of an OpenTelemetry collector, to which traces are exported", min_length=1
    )

    @field_validator("api_keys", mode="before")
    @classmethod
    def _parse_api_keys(cls, value: Any) -> list[ApiKey]:
        return parse_api_keys(value)

    @field_validator("allowed_origins", mode="before")
    @classmethod
    def _parse_origins(cls, value: Any) -> list[str]:
        return parse_origins(value)

    @model_validator(mode="after")
    def _check_keys_not_empty(self) -> Self:
        # `api_keys: [$KEY]` becomes an empty list when a template's variable is unset.
        if "api_keys" in self.model_fields_set and not self.api_keys:
            raise ValueError("api_keys is empty; add a key, or remove the setting to serve without authentication")
        return self

    @model_validator(mode="after")
    def _check_model_names(self) -> Self:
        names = [name for model in self.models for name in model.names]
        for name in names:
            if names.count(name) > 1:
                raise ValueError(f"two models are named {name!r}; set a distinct served_model_name for each")
        for module in (module for model in self.models for module in model.lora_modules):
            if module.name in names:
                raise ValueError(f"the adapter name {module.name!r} in lora_modules is already in use")
            names.append(module.name)
        return self
