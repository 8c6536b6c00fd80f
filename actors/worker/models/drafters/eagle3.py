"""EAGLE-3: a Llama layer that reads the embedding of the next token and several of the target's hidden states."""

from dataclasses import replace
from pathlib import Path
from typing import Any, Literal

from pydantic import BaseModel, PositiveInt
from torch import Tensor

from actors.errors import ModelLoadError
from actors.worker.kernels.specs import Activations
from actors.worker.layers.attention import Attention, SingleTokenAttention
from actors.worker.layers.kv_cache_writer import KVCacheWriter
from actors.worker.layers.mlp import GatedMLP
from actors.worker.layers.residual import ResidualStream
from actors.worker.loading.draft_loader import DraftWeightLoader
from actors.worker.loading.weight_loader import WeightLoader
from actors.worker.models.causal_lm import CausalLM, DecoderLayer
from actors.worker.models.drafters.base import ChainDraftModel, check_fits_target
from actors.worker.models.drafters.config import (
    build_attention_config,
    convert_layer_ids_to_boundaries,
    parse_options,
    read_decoder_config,
)
from actors.worker.models.drafters.head import DraftHead


class Eagle3Options(BaseModel):
    """The fields at the top level of config.json or in its `eagle_config`."""

    draft_vocab_size: PositiveInt | None = None
    target_hidden_size: PositiveInt | None = None
    eagle_aux_hidden_state_layer_ids: list[int] = []
    target_layer_ids: list[int] = []
    norm_before_residual: bool  # whether the residual stream starts from the normalized state
    norm_before_fc: bool = False  # one norm over all captured hidden states
    fc_norm: bool = False  # one norm for each captured hidden state
    norm_output: bool = False  # whether the next state is normalized
    use_aux_hidden_state: Literal[True] = True


class Eagle3DraftModel(ChainDraftModel):
    def __init__(self, config_dict: dict[str, Any], path: Path, target: CausalLM) -> None:
        eagle_config = config_dict.get("eagle_config") or {}
        defaults = {"norm_before_residual": "speculators_model_type" in config_dict}
        self.options = parse_options(Eagle3Options, defaults | eagle_config | config_dict)
        decoder, config = read_decoder_config(config_dict, path)
        boundaries = _select_boundaries(self.options, config_dict, len(target.layers))
        check_fits_target(target, self.options.target_hidden_size or config.hidden_size, boundaries)
        super().__init__(config, target, boundaries)
        self.layers = []
        windows = [
            decoder.sliding_window if decoder.is_sliding_layer(index) else None for index in range(len(config.layers))
        ]
        self.has_kv_cache = any(window != 1 for window in windows)
        attention_class = Attention if self.has_kv_cache else SingleTokenAttention
        for index, (layer_config, window) in enumerate(zip(config.layers, windows, strict=True)):
            attention_config = build_attention_config(layer_config.attention, decoder.model_type == "qwen3", window)
            if index == 0:
                attention_config = replace(attention_config, input_size=2 * config.hidden_size)
            attention = attention_class(f"layers.{index}.self_attn", attention_config)
            mlp = GatedMLP(f"layers.{index}.mlp", layer_config.intermediate_size, "silu", config.mlp_bias)
            self.layers.append(DecoderLayer(f"layers.{index}", attention, mlp))
        self._last_layer_writer = KVCacheWriter(attention) if self.has_kv_cache else None
        self.head = DraftHead(target, config.hidden_size, self.options.draft_vocab_size, has_untied_weight=True)

    @property
    def context_states(self) -> Tensor:
        return self._context_states

    def count_replicated_params(self) -> int:
        return self.config.hidden_size * self.captured_width

    def count_sharded_params(self) -> int:
        writer = self._last_layer_writer
        return super().count_sharded_params() + (writer.count_params(self.config.hidden_size) if writer else 0)

    def load_weights(self, loader: DraftWeightLoader, target_loader: WeightLoader) -> None:
        if "mask_hidden" in loader.reader:
            raise ModelLoadError("it has the tensor mask_hidden of parallel drafting, which is not implemented")
        self.load_untied_embedding(loader, target_loader)
        self.fc = loader.load_replicated_linear("fc", self.config.hidden_size, self.captured_width)
        if self.options.norm_before_fc:
            self.input_norm = loader.build_norm(loader.load_norm_weight("input_norm", self.captured_width))
        if self.options.fc_norm:
            self.fc_norms = [
                loader.build_norm(loader.load_norm_weight(f"fc_norm.{index}", self.target.config.hidden_size))
                for index in range(len(self.boundaries))
            ]
        self.hidden_norm = loader.load_norm("layers.0.hidden_norm")
        for layer in self.layers:
            layer.load_weights(loader)
        if self._last_layer_writer:
            self._last_layer_writer.load_weights(loader)
        self.norm = loader.load_norm("norm")
        self.head.load_weights(loader)

    def attach_to_target(self, max_num_tokens: int) -> None:
        super().attach_to_target(max_num_tokens)
        self._context_states = self.ops.allocate_buffer(max_num_tokens, self.config.hidden_size)

    def write_context(self) -> None:
        """No cache entry depends on the last layer's output, so that layer computes at most keys and values."""
        state = self.backend.linear(self._load_captured_states(), self.fc)
        self.ops.store_rows(state, self._context_states)
        if self._last_layer_writer is None:
            return
        attention_input, stream = self._start_first_layer(state)
        if len(self.layers) > 1:
            self._finish_first_layer(attention_input, stream)
            for layer in self.layers[1:-1]:
                layer.forward(self.backend, stream)
            attention_input = stream.apply_norm(self.layers[-1].input_layernorm)
        self._last_layer_writer.write_cache(self.ops, attention_input)

    def run_draft_step(self, state: Activations) -> tuple[Activations, Activations]:
        attention_input, stream = self._start_first_layer(state)
        self._finish_first_layer(attention_input, stream)
        for layer in self.layers[1:]:
            layer.forward(self.backend, stream)
        hidden_states = stream.apply_norm(self.norm)
        return hidden_states, hidden_states if self.options.norm_output else stream.residual

    def _load_captured_states(self) -> Activations:
        if self.options.fc_norm:
            buffers_and_norms = zip(self.capture.boundary_buffers, self.fc_norms, strict=True)
            return self.ops.concat(
                *(self.apply_norm(self.ops.load_rows(buffer), norm) for buffer, norm in buffers_and_norms)
            )
        captured_states = self.ops.load_rows(self.capture.buffer)
        return self.apply_norm(captured_states, self.input_norm) if self.options.norm_before_fc else captured_states

    def _start_first_layer(self, state: Activations) -> tuple[Activations, ResidualStream]:
        """Return the input of the first attention, and the residual stream to which its output is added."""
        embeddings = self.apply_norm(self.embed_input_ids(), self.layers[0].input_layernorm)
        normalized_state = self.apply_norm(state, self.hidden_norm)
        stream = self.create_stream()
        stream.residual = normalized_state if self.options.norm_before_residual else state
        return self.ops.concat(embeddings, normalized_state), stream

    def _finish_first_layer(self, attention_input: Activations, stream: ResidualStream) -> None:
        layer = self.layers[0]
        stream.add_partial_output(layer.attention.forward(self.backend, attention_input))
        stream.add_partial_output(layer.mlp.forward(self.backend, stream.apply_norm(layer.post_attention_layernorm)))


def _select_boundaries(options: Eagle3Options, config_dict: dict[str, Any], num_target_layers: int) -> list[int]:
    """Each training framework has its own field. Only that of speculators, at the top level, counts boundaries."""
    if config_dict.get("eagle_aux_hidden_state_layer_ids"):
        return options.eagle_aux_hidden_state_layer_ids
    layer_ids = options.eagle_aux_hidden_state_layer_ids or options.target_layer_ids
    return convert_layer_ids_to_boundaries(layer_ids) or [2, num_target_layers // 2, num_target_layers - 3]
