"""DFlash: Qwen3 layers that draft a block of tokens in one pass. DSpark and DFlash2 have the same backbone.

The block is the anchor and then mask tokens. It attends to keys and values that are projected from the target's hidden
states, and to its own.
"""

from functools import partial
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from actors.checkpoint import MASK_EMBEDDING_FILE
from actors.errors import ModelLoadError
from actors.settings import MAX_SPECULATIVE_TOKENS
from actors.worker.kernels.backend import KernelBackend
from actors.worker.kernels.specs import Activations
from actors.worker.layers.attention import Attention
from actors.worker.layers.base import Layer
from actors.worker.layers.kv_cache_writer import KVCacheWriter
from actors.worker.layers.mlp import GatedMLP
from actors.worker.layers.residual import ResidualStream
from actors.worker.loading.draft_loader import DraftWeightLoader, load_pickled_tensors
from actors.worker.loading.weight_loader import WeightLoader
from actors.worker.models.causal_lm import CausalLM, DecoderLayer
from actors.worker.models.drafters.base import DraftModel, check_fits_target
from actors.worker.models.drafters.block_selection import BlockSelector
from actors.worker.models.drafters.config import DraftMethod, build_attention_config, read_decoder_config
from actors.worker.models.drafters.dflash_config import DFlashOptions, read_dflash_options
from actors.worker.models.drafters.head import DraftHead

INPUT_SIDE = 0
OUTPUT_SIDE = 1
NUM_SIDES = 2


class BlockConvolution:
    """DFlash2's causal convolutions of a sublayer's input and output. Each row's input predicts its kernels."""

    def __init__(self, name: str, options: DFlashOptions, hidden_size: int, num_block_rows: int) -> None:
        if hidden_size % options.conv_group_size:
            raise ModelLoadError(f"conv_group_size={options.conv_group_size} must divide hidden_size={hidden_size}")
        self._name = name
        self._hidden_size = hidden_size
        self._num_block_rows = num_block_rows
        self._kernel_size = options.conv_kernel_size
        self._num_groups = hidden_size // options.conv_group_size
        self.projection_size = NUM_SIDES * self._kernel_size * self._num_groups

    def load_weights(self, loader: DraftWeightLoader) -> None:
        base_kernel = loader.load_tensor(f"{self._name}.base_kernel", NUM_SIDES, self._kernel_size, self._hidden_size)
        self._base_kernel = base_kernel.unflatten(2, (self._num_groups, -1))
        self._projection = loader.load_replicated_linear(
            f"{self._name}.kernel_projection", self.projection_size, self._hidden_size
        )

    def run_sublayer(self, backend: KernelBackend, sublayer: Layer, hidden_states: Activations) -> Activations:
        """The convolution is linear in its input, so it applies to a rank's partial output."""
        deltas = backend.linear(hidden_states, self._projection)
        sublayer_input = backend.call_torch(partial(self._convolve, INPUT_SIDE), hidden_states, deltas)
        sublayer_output = sublayer.forward(backend, sublayer_input)
        return backend.call_torch(partial(self._convolve, OUTPUT_SIDE), sublayer_output, deltas)

    def _convolve(self, side: int, x: Tensor, deltas: Tensor) -> Tensor:
        """A row reads only earlier rows of its block, so padding rows affect no other."""
        deltas = deltas.unflatten(1, (NUM_SIDES, self._kernel_size, self._num_groups, 1))
        kernels = (self._base_kernel[side] + deltas[:, side]).flatten(2)
        block_rows = torch.arange(len(x), device=x.device)[:, None] % self._num_block_rows
        output = kernels[:, 0] * x
        for tap in range(1, self._kernel_size):
            earlier_rows = F.pad(x, (0, 0, tap, 0))[: len(x)]
            output += kernels[:, tap] * earlier_rows.masked_fill(block_rows < tap, 0)
        return output


class DFlash2DecoderLayer(DecoderLayer):
    def __init__(self, layer: DecoderLayer, options: DFlashOptions, hidden_size: int, num_block_rows: int) -> None:
        super().__init__(layer.name, layer.attention, layer.mlp)
        self.attention_conv = BlockConvolution(f"{layer.name}.attention_conv", options, hidden_size, num_block_rows)
        self.mlp_conv = BlockConvolution(f"{layer.name}.mlp_conv", options, hidden_size, num_block_rows)

    def load_weights(self, loader: WeightLoader) -> None:
        assert isinstance(loader, DraftWeightLoader)
        super().load_weights(loader)
        self.attention_conv.load_weights(loader)
        self.mlp_conv.load_weights(loader)

    def forward(self, backend: KernelBackend, stream: ResidualStream) -> None:
        attention_input = stream.apply_norm(self.input_layernorm)
        stream.add_partial_output(self.attention_conv.run_sublayer(backend, self.attention, attention_input))
        mlp_input = stream.apply_norm(self.post_attention_layernorm)
        stream.add_partial_output(self.mlp_conv.run_sublayer(backend, self.mlp, mlp_input))


class DFlashDraftModel(DraftModel):
    def __init__(
        self, config_dict: dict[str, Any], path: Path, target: CausalLM, method: DraftMethod, max_num_drafts: int | None
    ) -> None:
        """By default, `max_num_drafts` is the most that the trained block size allows."""
        options = read_dflash_options(config_dict, method)
        decoder, config = read_decoder_config(config_dict, path)
        check_fits_target(target, options.target_hidden_size or config.hidden_size, options.boundaries)
        super().__init__(config, target, options.boundaries)
        self.options = options
        self._check_options()
        self.max_num_drafts = self._resolve_max_num_drafts(max_num_drafts)
        self.num_block_rows = options.first_draft_row + self.max_num_drafts
        self.layers = []
        self._writers = []
        for index, layer_config in enumerate(config.layers):
            attention_config = build_attention_config(
                layer_config.attention,
                qk_norm=True,
                sliding_window=options.get_sliding_window(decoder, index),
                bidirectional=not options.is_causal_layer(decoder, index),
            )
            attention = Attention(f"layers.{index}.self_attn", attention_config)
            mlp = GatedMLP(f"layers.{index}.mlp", layer_config.intermediate_size, "silu", config.mlp_bias)
            layer = DecoderLayer(f"layers.{index}", attention, mlp)
            if options.conv_kernel_size:
                layer = DFlash2DecoderLayer(layer, options, config.hidden_size, self.num_block_rows)
            self.layers.append(layer)
            self._writers.append(KVCacheWriter(attention))
        self.head = DraftHead(target, config.hidden_size, options.draft_vocab_size, has_untied_weight=False)
        self.selector = BlockSelector(options, self.head, config.hidden_size, config.vocab_size)

    def count_replicated_params(self) -> int:
        num_outputs = self.captured_width
        for layer in self.layers:
            if isinstance(layer, DFlash2DecoderLayer):
                num_outputs += layer.attention_conv.projection_size + layer.mlp_conv.projection_size
        return self.config.hidden_size * num_outputs

    def count_sharded_params(self) -> int:
        num_writer_params = sum(writer.count_params(self.config.hidden_size) for writer in self._writers)
        return super().count_sharded_params() + num_writer_params

    def count_tensor_values(self) -> int:
        return self.selector.count_tensor_values()

    def load_weights(self, loader: DraftWeightLoader, target_loader: WeightLoader) -> None:
        self.load_untied_embedding(loader, target_loader)
        self._mask_embedding = self._load_mask_embedding(loader.directory / MASK_EMBEDDING_FILE)
        self.fc = loader.load_replicated_linear("fc", self.config.hidden_size, self.captured_width)
        self.hidden_norm = loader.load_norm("hidden_norm")
        for layer, writer in zip(self.layers, self._writers, strict=True):
            layer.load_weights(loader)
            writer.load_weights(loader)
        self.norm = loader.load_norm("norm")
        self.head.load_weights(loader)
        self.selector.load_weights(loader)

    def write_context(self) -> None:
        context = self.backend.linear(self.ops.load_rows(self.capture.buffer), self.fc)
        context = self.apply_norm(context, self.hidden_norm)
        for writer in self._writers:
            writer.write_cache(self.ops, context)

    def run_block(self) -> Activations:
        """Return the normalized hidden states. Every query of the batch must have `num_block_rows` tokens."""
        embeddings = self.embed_input_ids()
        if self._mask_embedding is not None:
            embeddings = self.backend.call_torch(self._replace_mask_embeddings, embeddings)
        stream = self.create_stream()
        stream.add_output(embeddings, scale=self.options.input_embedding_scale)
        for layer in self.layers:
            layer.forward(self.backend, stream)
        return stream.apply_norm(self.norm)

    def _check_options(self) -> None:
        options = self.options
        num_target_layers = len(self.target.layers)
        if options.num_target_layers not in (None, num_target_layers):
            raise ModelLoadError(
                f"it is for a target of {options.num_target_layers} layers, and this one has {num_target_layers}"
            )
        vocab_size = self.config.vocab_size
        if options.mask_token_id >= vocab_size:
            raise ModelLoadError(f"mask_token_id={options.mask_token_id} is outside the vocabulary of {vocab_size}")

    def _resolve_max_num_drafts(self, requested_count: int | None) -> int:
        trained_count = self.options.block_size - self.options.first_draft_row
        if requested_count and requested_count > trained_count:
            raise ModelLoadError(
                f"num_speculative_tokens is {requested_count}, and its block_size allows at most {trained_count}"
            )
        return requested_count or min(trained_count, MAX_SPECULATIVE_TOKENS)

    def _load_mask_embedding(self, path: Path) -> Tensor | None:
        if not path.exists():
            return None
        contents = load_pickled_tensors(path)
        embedding = contents.get("embedding") if isinstance(contents, dict) else contents
        if not isinstance(embedding, Tensor) or embedding.numel() != self.config.hidden_size:
            raise ModelLoadError(f"{path} must contain an `embedding` of {self.config.hidden_size} values")
        return embedding.detach().flatten().to(self.backend.device, self.backend.activation_dtype)

    def _replace_mask_embeddings(self, embeddings: Tensor) -> Tensor:
        assert self._mask_embedding is not None
        is_anchor = torch.arange(len(embeddings), device=embeddings.device)[:, None] % self.num_block_rows == 0
        return torch.where(is_anchor, embeddings, self._mask_embedding)
