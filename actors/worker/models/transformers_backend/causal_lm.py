"""A causal language model that runs transformers' code, with its attention, linear layers and experts replaced."""

import re
from collections.abc import Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from actors.checkpoint import get_merged_adapter_directory
from actors.common.logging import logger
from actors.errors import ModelLoadError
from actors.settings import ModelSettings
from actors.worker.kernels.backend import KernelBackend
from actors.worker.kernels.specs import Activations
from actors.worker.layers.cache import CacheAllocator, KVCacheConfig, KVCacheLayout
from actors.worker.layers.mlp import can_shard_mlp
from actors.worker.loading.quant_policy import ParamCounts, QuantPolicy
from actors.worker.loading.safetensors_reader import MAX_NAMES_IN_ERROR
from actors.worker.loading.sharding import DimShard
from actors.worker.loading.weight_loader import WeightLoader
from actors.worker.models.causal_lm import CausalLM, DecoderLayer
from actors.worker.models.config import LayerConfig
from actors.worker.models.transformers_backend.attention import PagedAttention, assign_cache_groups, redirect_attention
from actors.worker.models.transformers_backend.config import TransformersModelConfig, freeze_rope_frequencies
from actors.worker.models.transformers_backend.cpu_graph import CpuGraphRunner, StepFunction
from actors.worker.models.transformers_backend.experts import KernelExperts, is_experts_module
from actors.worker.models.transformers_backend.linear import ReplacedLinear
from actors.worker.models.transformers_backend.mlp import KernelGatedMLP
from actors.worker.models.transformers_backend.module_loader import (
    create_weight_loader,
    initialize_buffers,
    load_meta_tensors,
    open_checkpoint,
)
from actors.worker.models.transformers_backend.parallel_linear import replace_linears
from actors.worker.models.transformers_backend.replacement_plan import plan_replacements
from actors.worker.models.transformers_backend.tracer import ModelTrace, trace_step


class TransformersForCausalLM(CausalLM):
    """A step is one sequence to transformers' code: all its tokens with their positions, and no mask or cache."""

    implementation = "transformers' model code"
    is_native = False
    config: TransformersModelConfig

    def __init__(self, config: TransformersModelConfig, backend: KernelBackend, tp_size: int) -> None:
        super().__init__(config, backend, tp_size)
        self.module = config.builder.build_model(backend.activation_dtype)
        self.plan = plan_replacements(self.module, config.step_trace, tp_size)
        trace = config.step_trace if tp_size == 1 else self._trace_sharded_step()
        self._attentions = [PagedAttention(backend, call) for call in assign_cache_groups(trace.attention_calls)]
        self._pending_attentions: Iterator[PagedAttention] = iter(())
        assert trace.logits_transform is not None
        self._logits_scale = trace.logits_transform.scale
        # transformers' experts synchronize with the host to loop over the selected ones.
        has_torch_experts = any(name in trace.expert_names for name in self.plan.torch_module_names)
        self._is_capturable = not trace.copies_from_host and not has_torch_experts
        self._torch_tensors = self._find_torch_tensors()

    def build_layer(self, name: str, layer_config: LayerConfig) -> DecoderLayer:
        raise NotImplementedError("transformers builds the layers")

    # Memory planning

    def count_layer_params(self) -> ParamCounts:
        return self.plan.count_params()

    def estimate_weight_bytes(self, policy: QuantPolicy) -> int:
        replicated_bytes = sum(tensor.nbytes for tensor in self._torch_tensors.values())
        head_size = self.config.vocab_size * self.config.hidden_size
        return policy.estimate_weight_bytes(head_size) + self.tp_size * replicated_bytes

    def get_max_activation_width(self) -> int:
        """transformers' code keeps several copies of the widest activations."""
        widths = [3 * plan.intermediate_size for plan in self.plan.list_feedforward_plans()]
        return 4 * max([self.config.hidden_size, *widths, *(plan.output_size for plan in self.plan.linears)])

    def estimate_attention_parity_len(self) -> int:
        specs = [call.spec for call in self.config.step_trace.attention_calls if not call.spec.sliding_window]
        attention_macs = sum(2 * spec.num_heads * spec.head_size for spec in specs)
        dense_macs = sum(count for name, count in self.count_layer_params().items() if ".experts." not in name)
        return dense_macs // attention_macs if attention_macs else 0

    def get_kv_cache_layout(self) -> KVCacheLayout:
        return KVCacheLayout.from_specs([attention.get_kv_cache_spec() for attention in self._attentions])

    # Loading

    def create_loader(self, settings: ModelSettings, rank: int) -> WeightLoader:
        _check_settings(settings, self.config.architecture)
        self._settings = settings
        policy = QuantPolicy(
            settings,
            self.config.quantization_config,
            self.backend,
            self.count_layer_params(),
            num_layers=len(self._attentions),
            unquantized_names=set(self.plan.list_unaligned_names()),
        )
        self._check_expert_quantization(policy)
        return create_weight_loader(settings, self.backend, policy, rank, self.config.hidden_size)

    def load_weights(self, loader: WeightLoader) -> None:
        module = self.module
        device = self.backend.device
        loader.reader = open_checkpoint(module, self._settings, device, [plan.name for plan in self.plan.experts])
        loader.reader.ignore_suffixes(loader.policy.checkpoint_format.ignored_suffixes)
        expected_names = _select_expected_names(module, loader.reader.unused_names)
        initialize_buffers(module, device)
        freeze_rope_frequencies(module)
        self._load_head(loader)
        self._load_sinks(loader)
        load_meta_tensors(module, loader.reader, self._torch_tensors.__contains__)
        for plans in self.plan.linear_groups:
            replace_linears(module, plans, loader)
        for mlp_plan in self.plan.mlps:
            module.set_submodule(mlp_plan.name, KernelGatedMLP(mlp_plan, loader))
        for experts_plan in self.plan.experts:
            module.set_submodule(experts_plan.name, KernelExperts(experts_plan, loader))
        submodule: Any
        for submodule in filter(is_experts_module, module.modules()):
            submodule.config._experts_implementation = "eager"
        redirect_attention(module, self._run_attention)
        unexpected_names = sorted(loader.reader.unused_names - expected_names)
        if unexpected_names and loader.rank == 0:  # as in transformers, since many checkpoints have obsolete buffers
            examples = ", ".join(unexpected_names[:MAX_NAMES_IN_ERROR])
            logger.warning("The model does not use %d tensor(s) of the checkpoint: %s", len(unexpected_names), examples)

    def allocate_kv_cache(self, cache_config: KVCacheConfig) -> None:
        allocator = CacheAllocator(self.backend, self.get_kv_cache_layout(), cache_config)
        for attention in self._attentions:
            attention.allocate_cache(allocator)

    # The `Model` protocol of `ModelExecutor`

    def forward(self) -> Activations:
        function: StepFunction = self._compute_hidden_states
        if self._is_capturable and self.backend.uses_thread_pool:  # the CUDA executor captures its own graphs
            function = CpuGraphRunner(function)
        return self.backend.call_eager(function, self.config.hidden_size, self._is_capturable)

    def _compute_hidden_states(self, input_ids: Tensor, positions: Tensor) -> Tensor:
        self._pending_attentions = iter(self._attentions)
        self.module(input_ids=input_ids[None], position_ids=positions[None], use_cache=False)
        return self._head.take_input()[0] * self._logits_scale

    def _run_attention(
        self, module: nn.Module, query: Tensor, key: Tensor, value: Tensor, *_: Any, **__: Any
    ) -> Tensor:
        return next(self._pending_attentions).forward(query, key, value)

    def _trace_sharded_step(self) -> ModelTrace:
        error_prefix = f"tensor_parallel_size {self.tp_size} does not work for {self.config.architecture}"
        if all(plan.style == "replicate" for plan in self.plan.linears) and not self.plan.list_feedforward_plans():
            raise ModelLoadError(f"{error_prefix}: transformers has no tp_plan for it; use num_replicas instead")
        if not self.plan.is_shardable():
            raise ModelLoadError(f"{error_prefix}: it does not divide the model's heads and weights")
        shapes = {plan.name: plan.get_local_shape(self.tp_size) for plan in self.plan.linears}
        try:
            return trace_step(self.config.builder.build_traceable_model(), self.config.reference_trace, shapes)
        except ModelLoadError as error:
            raise ModelLoadError(f"{error_prefix}: sharded by its tp_plan, {error}") from error

    def _find_torch_tensors(self) -> dict[str, Tensor]:
        """Return the tensors that transformers' code reads. Every rank has all of them."""
        # The embedding table is large, and only its selected rows need the activations' dtype.
        embedding = self.module.get_input_embeddings()
        if isinstance(embedding, nn.Embedding):
            embedding.weight = nn.Parameter(embedding.weight.to(self.backend.dtype), requires_grad=False)
            embedding.register_forward_hook(partial(_convert_output, self.backend.activation_dtype))
        head_prefix = f"{_get_head_name(self.module)}."
        prefixes = tuple(f"{name}." for name in self.plan.torch_module_names)
        read_names = self.config.step_trace.read_tensor_names
        return {
            name: tensor
            for name, tensor in self.module.state_dict().items()
            if (name in read_names or name.startswith(prefixes)) and not name.startswith(head_prefix)
        }

    def _check_expert_quantization(self, policy: QuantPolicy) -> None:
        for plan in self.plan.experts:
            if plan.hidden_size % policy.alignment or not can_shard_mlp(
                plan.intermediate_size, self.tp_size, policy.alignment
            ):
                raise ModelLoadError(
                    f"quantization {policy.expert_scheme} needs shards of {plan.name} "
                    f"whose width is a multiple of {policy.alignment}"
                )
        for name in set(self.plan.torch_module_names).intersection(self.config.step_trace.expert_names):
            if policy.expert_scheme:
                raise ModelLoadError(f"{name} runs transformers' code, which does not support {policy.expert_scheme}")

    def _load_head(self, loader: WeightLoader) -> None:
        name = _get_head_name(self.module)
        original = self.module.get_submodule(name)
        self.lm_head = loader.load_lm_head(
            name, self.config.vocab_size, bias_scale=None if original.bias is None else self._logits_scale
        )
        self._head = _DeferredHead(self.backend, original)
        self.module.set_submodule(name, self._head)

    def _load_sinks(self, loader: WeightLoader) -> None:
        for attention, full_call in zip(self._attentions, self.config.step_trace.attention_calls, strict=True):
            if full_call.sinks_name:
                num_heads = full_call.spec.num_heads
                is_sharded = attention.call.spec.num_heads < num_heads
                shard = loader.get_shard(num_heads) if is_sharded else DimShard.unsharded(num_heads)
                attention.sinks = loader.load_vector(full_call.sinks_name, shard)


class _DeferredHead(ReplacedLinear):
    """Keeps its input and returns no logits, as the executor applies the head to the sampled tokens only."""

    def forward(self, hidden_states: Tensor) -> Tensor:
        self._inputs = [hidden_states]
        return hidden_states[..., :0]

    def take_input(self) -> Tensor:
        return self._inputs.pop()


def _check_settings(settings: ModelSettings, architecture: str) -> None:
    suffix = f"is not implemented for {architecture} on transformers' model code"
    if settings.has_lora:
        raise ModelLoadError(f"LoRA {suffix}; remove enable_lora, lora_modules and lora_config")
    if get_merged_adapter_directory(settings):
        raise ModelLoadError(f"merging a LoRA adapter {suffix}; merge it with PEFT's merge_and_unload()")
    speculative = settings.speculative_config
    if settings.speculation and speculative and speculative.method != "ngram":
        raise ModelLoadError(f"a draft model or MTP head {suffix}; remove speculative_config")


def _select_expected_names(model: PreTrainedModel, names: set[str]) -> set[str]:
    """Return those of `names` that `model` has, such as a vision tower's, or that it declares as ignored."""
    patterns = model._keys_to_ignore_on_load_unexpected or ()
    ignored_names = {name for name in names if any(re.search(pattern, name) for pattern in patterns)}
    return ignored_names | names.intersection(model.state_dict())


def _get_head_name(model: PreTrainedModel) -> str:
    head = model.get_output_embeddings()
    return next(name for name, module in model.named_modules() if module is head)


def _convert_output(dtype: torch.dtype, module: nn.Module, args: Any, output: Tensor) -> Tensor:
    return output.to(dtype)
