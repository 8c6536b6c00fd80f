"""The options of `vllm serve` that have no setting, each with the values that are accepted and the reason."""

from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class VllmOption:
    reason: str  # logged for an accepted value, and reported for any other
    accepted_values: tuple[Any, ...] | None  # None accepts every value
    is_boolean: bool


def _define_options(
    reason: str, names: str = "", *, booleans: str = "", accepted: tuple[Any, ...] | None
) -> dict[str, VllmOption]:
    """`names` and `booleans` are separated by whitespace. A flag in `booleans` takes no value."""
    options = {name: VllmOption(reason, accepted, is_boolean=False) for name in names.split()}
    return options | {name: VllmOption(reason, accepted, is_boolean=True) for name in booleans.split()}


def _accept_all(reason: str, names: str = "", *, booleans: str = "") -> dict[str, VllmOption]:
    return _define_options(reason, names, booleans=booleans, accepted=None)


def _accept_only(reason: str, names: str, *values: Any) -> dict[str, VllmOption]:
    return _define_options(reason, names, accepted=values)


def _require_enabled(feature: str, booleans: str) -> dict[str, VllmOption]:
    return _define_options(f"{feature} is always enabled, and cannot be disabled", booleans=booleans, accepted=(True,))


def _reject(reason: str, names: str = "", *, booleans: str = "") -> dict[str, VllmOption]:
    """Accept only the values that turn the feature off."""
    return _define_options(reason, names, booleans=booleans, accepted=(False, 0, 0.0, "", {}, []))


# The options whose flags take several values.
LIST_OPTIONS = (
    "collect_detailed_traces",
    "cpu_offload_params",
    "cuda_graph_sizes",
    "cudagraph_capture_sizes",
    "ignore_patterns",
    "kv_cache_dtype_skip_layers",
    "logits_processors",
    "lora_target_modules",
    "numa_bind_cpus",
    "numa_bind_nodes",
    "offload_params",
    "sleep_preserve_parameter_names",
)

VLLM_OPTIONS: dict[str, VllmOption] = {
    # What Headrace always does.
    **_require_enabled("automatic tool choice", "enable_auto_tool_choice"),
    **_require_enabled("chunked prefill", "enable_chunked_prefill"),
    **_accept_all("tools are never rendered for `tool_choice: none`", booleans="exclude_tools_when_tool_choice_none"),
    **_accept_all("`usage` always reports cached tokens", booleans="enable_prompt_tokens_details"),
    **_accept_all("every response has an X-Request-Id header", booleans="enable_request_id_headers"),
    **_accept_all("the reasoning parser is detected from the chat template", booleans="enable_reasoning"),
    **_accept_all("the content format is detected from the chat template", "chat_template_content_format"),
    **_accept_all("images always keep their position in the text", booleans="interleave_mm_strings"),
    **_accept_all("`priority` always applies, within an API key", "scheduling_policy"),
    **_accept_all("code from a checkpoint is never executed", "code_revision", booleans="trust_remote_code"),
    **_accept_all("only a request's own `seed` makes its sampling reproducible", "seed"),
    **_accept_all(
        "tensor parallelism splits the experts across the same ranks",
        "all2all_backend expert_placement_strategy",
        booleans="enable_expert_parallel enable_ep_weight_filter",
    ),
    **_accept_all(
        "requests always fail over, and a replica is replaced after `step_timeout_s`",
        "fault_tolerance_config watchdog_config distributed_timeout_seconds cpu_distributed_timeout_seconds",
        booleans="enable_fault_tolerance",
    ),
    **_accept_all("traces always have spans for queue, prefill and decode", "collect_detailed_traces"),
    **_accept_all("every supported quantization format is always allowed", booleans="allow_deprecated_quantization"),
    # Tuning of vLLM's implementation, which does not change what the server returns.
    **_accept_all(
        "CUDA graphs are captured automatically, and torch.compile is not used",
        """compilation_config optimization_level performance_mode cudagraph_capture_sizes cuda_graph_sizes
        max_cudagraph_capture_size max_seq_len_to_capture ir_op_priority jit_monitor_mode""",
        booleans="enforce_eager jit_monitor_verbose",
    ),
    **_accept_all(
        "kernels are selected automatically; see `autotune_kernels`",
        """attention_backend attention_config kernel_config moe_backend linear_backend mamba_backend
        gdn_prefill_backend mm_encoder_attn_backend mamba_config mamba_ssu_algorithm kda_prefill_backend
        kda_decode_backend sparse_indexer_topk_backend""",
        booleans="""disable_custom_all_reduce disable_cascade_attn enable_flashinfer_autotune monokernel
        enable_batch_sharded_sampling""",
    ),
    **_accept_all(
        "the scheduler needs no tuning beyond `max_num_seqs` and `max_num_batched_tokens`",
        """num_scheduler_steps max_num_partial_prefills max_long_partial_prefills long_prefill_token_threshold
        stream_interval preemption_mode swap_space max_num_scheduled_tokens prefill_schedule_interval watermark""",
        booleans="""async_scheduling disable_async_output_proc scheduler_reserve_full_isl
        long_prefill_token_threshold_adaptive""",
    ),
    **_accept_all(
        "the layout of the KV cache is automatic",
        """block_size prefix_caching_hash_algo mamba_block_size mamba_cache_mode mamba_cache_dtype
        mamba_ssm_cache_dtype prefix_cache_retention_interval prefix_match_unit replayssm_buffer_len
        mamba_cache_philox_rounds""",
        booleans="""disable_hybrid_kv_cache_manager use_v2_block_manager enable_extensible_kv_cache
        kv_sharing_fast_prefill swa_bounded_replay use_replayssm enable_mamba_shared_prefix_checkpoint
        enable_mamba_cache_stochastic_rounding""",
    ),
    **_accept_all(
        "the vision encoder and its caches are sized automatically",
        """mm_encoder_tp_mode mm_processor_cache_gb mm_processor_cache_type mm_shm_cache_max_object_size_mb
        mm_hasher_algorithm mm_tensor_ipc mm_processor_device mm_ipc_gpu_memory_gb ec_manager_config""",
        booleans="skip_mm_profiling disable_mm_preprocessor_cache disable_chunked_mm_input mm_device_do_normalize",
    ),
    **_accept_all(
        "weights are always read from memory-mapped safetensors files",
        """safetensors_load_strategy max_parallel_loading_workers model_loader_extra_config
        safetensors_prefetch_num_threads safetensors_prefetch_block_size pt_load_map_location""",
        booleans="use_tqdm_on_load",
    ),
    **_accept_all(
        "Ray always runs the ranks and the replicas",
        """distributed_executor_backend data_parallel_backend dp_sync_interval shm_tensor_arena_slots
        shm_tensor_arena_slot_mb renderer_num_workers""",
        booleans="disable_frontend_multiprocessing disable_nccl_for_dp_synchronization enable_shm_tensor_arena",
    ),
    **_accept_all("adapters are sharded like the layers that they change", booleans="fully_sharded_loras"),
    **_accept_all("adapters follow the model's dtype", "lora_dtype"),
    **_accept_all("an adapter that has no slot is read from its files again", "max_cpu_loras"),
    **_accept_all("structured output always uses llguidance", "guided_decoding_backend"),
    **_accept_all(
        "the log has one line per request and no prompt text, and statistics are at /metrics",
        "uvicorn_log_level max_log_len disable_access_log_for_endpoints log_level",
        booleans="""disable_log_requests enable_log_requests disable_log_stats disable_uvicorn_access_log
        aggregate_engine_logging enable_log_deltas log_error_stack enable_logging_iteration_details""",
    ),
    **_accept_all("there is no /docs page", booleans="disable_fastapi_docs enable_offline_docs"),
    **_accept_all("kernels always follow the ranks of a batch's adapters", booleans="specialize_active_lora"),
    **_accept_all("HAProxy parses HTTP, with its own limits", "h11_max_incomplete_event_size h11_max_header_count"),
    **_accept_all("of vLLM's environment variables, only VLLM_API_KEY is read", booleans="fail_on_environ_validation"),
    **_accept_all(
        "/metrics has a fixed set of metrics; see docs/deploy/monitoring.md",
        "show_hidden_metrics_for_version kv_cache_metrics_sample custom_histogram_buckets",
        booleans="kv_cache_metrics cudagraph_metrics enable_mfu_metrics enable_mm_processor_stats",
    ),
    # Accepted with some values.
    **_accept_only("the tokenizer is always read from tokenizer.json", "tokenizer_mode", "auto", "hf", "mistral"),
    **_accept_only("the config is always read from config.json", "config_format", "auto", "hf", "mistral"),
    **_accept_only("a request can ask for up to 20 logprobs", "max_logprobs", 20),
    **_accept_only("logprobs are always those of the unmodified logits", "logprobs_mode", "raw_logprobs"),
    **_accept_only("responses always have the role `assistant`", "response_role", "assistant"),
    **_accept_only("pipeline parallelism is not implemented; use `tensor_parallel_size`", "pipeline_parallel_size", 1),
    **_accept_only(
        "context parallelism is not implemented; use `tensor_parallel_size`",
        """decode_context_parallel_size prefill_context_parallel_size cp_kv_cache_interleave_size
        dcp_kv_cache_interleave_size""",
        1,
    ),
    **_accept_only("responses have no `system_fingerprint`", "fingerprint_mode fingerprint_value", "none"),
    **_accept_only("for several nodes, deploy on a Ray cluster; see docs/use/gpu.md", "nnodes", 1),
    **_accept_only("set `num_replicas` in `ingress`", "api_server_count", 1),
    **_accept_only("only `allowed_origins` restricts CORS", "allowed_methods allowed_headers", '["*"]', ["*"]),
    # Features that Headrace lacks, or provides in another way.
    **_reject(
        "for several nodes, deploy on a Ray cluster; see docs/use/gpu.md",
        """node_rank master_addr master_port data_parallel_size_local data_parallel_rank data_parallel_start_rank
        data_parallel_address data_parallel_rpc_port data_parallel_supervisor_port dp_supervisor_probe_interval_s
        dp_supervisor_probe_timeout_s dp_supervisor_probe_failure_threshold""",
        booleans="headless data_parallel_hybrid_lb data_parallel_external_lb data_parallel_multi_port_external_lb",
    ),
    **_reject(
        "expert parallelism is not implemented",
        "eplb_config elastic_ep_max_dp_size ubatch_size dbo_decode_token_threshold dbo_prefill_token_threshold",
        booleans="enable_eplb enable_dbo enable_elastic_ep",
    ),
    **_reject(
        "weights cannot be offloaded; use `quantization` or `tensor_parallel_size`",
        """cpu_offload_gb cpu_offload_params offload_backend offload_group_size offload_num_in_group
        offload_prefetch_step offload_params""",
    ),
    **_reject(
        "KV cache transfer, offloading and events are not implemented",
        "kv_transfer_config kv_events_config kv_offloading_size kv_offloading_backend ec_transfer_config",
    ),
    **_reject(
        "context and sequence parallelism are not implemented; use `tensor_parallel_size`",
        "dcp_comm_backend",
        booleans="dcp_q_replicate enable_hc_sp",
    ),
    **_reject("disaggregated serving is not implemented", booleans="tokens_only mm_encoder_only"),
    **_reject("weights cannot be updated in a running replica; redeploy the model", "weight_transfer_config"),
    **_reject("ranks are not bound to NUMA nodes; use numactl", "numa_bind_nodes numa_bind_cpus", booleans="numa_bind"),
    **_reject(
        "responses contain no routing or sampling state",
        "aux_output_config",
        booleans="enable_return_routed_experts return_sampling_mask enable_trace_replay",
    ),
    **_reject("the sampler uses float32 noise, and adds no watermark", "watermark_config", booleans="use_fp64_gumbel"),
    **_reject("diffusion and Engram models are not implemented", "diffusion_config engram_config"),
    **_reject("multi-vector embeddings are not implemented", booleans="enable_flash_late_interaction"),
    **_reject("Cohere's chat API is not implemented", "cohere_format", booleans="cohere_is_reasoning_model"),
    **_reject(
        "the vision encoder has no fp8 attention",
        """mm_encoder_attn_dtype mm_encoder_fp8_scale_path mm_encoder_fp8_scale_save_path
        mm_encoder_fp8_scale_save_margin""",
    ),
    **_reject(
        "adapters apply to a decoder's dense linear layers; see docs/use/lora.md",
        "lora_target_modules max_lora_cls_labels",
        booleans="enable_tower_connector_lora enable_mixed_moe_lora_format enable_moe_shared_loras",
    ),
    **_reject("`kv_cache_dtype` applies to all layers", "kv_cache_dtype_skip_layers"),
    **_reject("use `dtype`", "override_attention_dtype"),
    **_reject("use `max_num_seqs`", "max_num_active_seqs"),
    **_reject("use `reasoning_parser`", "reasoning_config"),
    **_reject("the log's format is fixed; see docs/deploy/monitoring.md", "logging_config log_config_file"),
    **_reject("there is no /tokenizer_info route", booleans="enable_tokenizer_info_endpoint"),
    **_reject("use `kv_cache_memory_bytes`", "num_gpu_blocks_override"),
    **_reject("an fp8 KV cache has no calibration step", booleans="calculate_kv_scales"),
    **_reject("sliding windows follow config.json; change it with `hf_overrides`", booleans="disable_sliding_window"),
    **_reject("use `hf_overrides`", "hf_config_path"),
    **_reject("use `quantization`", "quantization_config"),
    **_reject("use `pooler_config`", "override_pooler_config"),
    **_reject(
        "use `speculative_config`",
        "speculative_model num_speculative_tokens ngram_prompt_lookup_max spec_method spec_model spec_tokens",
    ),
    **_reject("use `max_queued_requests`", "max_num_queued_reqs max_num_queued_tokens"),
    **_reject("use `drain_timeout_s`", "shutdown_timeout"),
    **_reject("set the HF_TOKEN environment variable", "hf_token"),
    **_reject("set the CUDA_VISIBLE_DEVICES environment variable", "device_ids"),
    **_reject("download the tokenizer's revision, and set `tokenizer` to its directory", "tokenizer_revision"),
    **_reject("only the files that the model needs are downloaded", "ignore_patterns"),
    **_reject("the tokenizer is always loaded; a prompt can still be token ids", booleans="skip_tokenizer_init"),
    **_reject("embeddings are not accepted as input", booleans="enable_prompt_embeds enable_mm_embeds"),
    **_reject("local files are never read; send a data URL", "allowed_local_media_path"),
    **_reject(
        "video and audio are not implemented",
        "media_io_kwargs video_pruning_rate default_mm_loras video_pruning_method",
    ),
    **_reject(
        "sleep mode is not implemented; set `min_replicas: 0` to free idle GPUs",
        "sleep_mode_backend sleep_preserve_parameter_names",
        booleans="""enable_sleep_mode sleep_mode_offload_cudagraph enable_cumem_allocator enable_nccl_comm_suspend
        checkpoint_prepare_on_startup""",
    ),
    **_reject("the server runs no tools; clients do", "tool_server"),
    **_reject(
        "plugins are not loaded",
        """tool_parser_plugin reasoning_parser_plugin io_processor_plugin logits_processors logits_processor_pattern
        middleware scheduler_cls worker_cls worker_extension_cls additional_config model_class_overrides""",
    ),
    **_reject(
        "structured output always uses llguidance; `reasoning_parser` is a setting of its own",
        "structured_outputs_config",
        booleans="guided_decoding_disable_any_whitespace guided_decoding_disable_additional_properties",
    ),
    **_reject("requests cannot supply a template; set `chat_template`", booleans="trust_request_chat_template"),
    **_reject("set `stream_options.include_usage` in the request", booleans="enable_force_include_usage"),
    **_reject("logprobs always name tokens by their text", booleans="return_tokens_as_token_ids"),
    **_reject("generated text is never logged", booleans="enable_log_outputs"),
    **_reject(
        "use /metrics",
        "per_request_spec_decode_metrics",
        booleans="enable_server_load_tracking enable_per_request_metrics",
    ),
    **_reject(
        "there is no profiler endpoint",
        "profiler_config",
        booleans="ray_workers_use_nsight enable_layerwise_nvtx_tracing",
    ),
    **_reject("set `route_prefix` in a Serve config", "root_path"),
    **_reject("the server listens only on TCP; use `host` and `port`", "uds"),
    **_reject("clients authenticate with an API key header, which needs no cookies", booleans="allow_credentials"),
    **_reject("restart the server to load a renewed certificate", booleans="enable_ssl_refresh"),
    **_reject("TLS 1.2 and 1.3 are offered with OpenSSL's default ciphers", "ssl_ciphers"),
}
