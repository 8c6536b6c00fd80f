"""The multi-token prediction (MTP) head that a Qwen3.5 checkpoint contains."""

from dataclasses import replace
from typing import Any

from actors.worker.kernels.specs import Activations
from actors.worker.layers.attention import Attention
from actors.worker.layers.kv_cache_writer import KVCacheWriter
from actors.worker.layers.residual import ResidualStream
from actors.worker.loading.draft_loader import DraftWeightLoader
from actors.worker.loading.weight_loader import WeightLoader
from actors.worker.models.config import check_supported
from actors.worker.models.drafters.base import ChainDraftModel
from actors.worker.models.drafters.head import DraftHead
from actors.worker.models.qwen3_5 import Qwen3_5ForCausalLM


class Qwen3_5MtpModel(ChainDraftModel):
    """One more of the target's full-attention layers, between the target's embedding and head."""

    norm_weight_offset = Qwen3_5ForCausalLM.norm_weight_offset

    def __init__(self, text_config_dict: dict[str, Any], target: Qwen3_5ForCausalLM) -> None:
        check_supported("mtp_num_hidden_layers", text_config_dict.get("mtp_num_hidden_layers", 1), (1,))
        check_supported(
            "mtp_use_dedicated_embeddings", text_config_dict.get("mtp_use_dedicated_embeddings", False), (False,)
        )
        super().__init__(target.config, target)
        layer = target.build_layer("mtp.layers.0", replace(target.config.layers[-1], linear_attention=None))
        assert isinstance(layer.attention, Attention)
        self.layers = [layer]
        self._writer = KVCacheWriter(layer.attention)
        self.head = DraftHead(target, target.config.hidden_size, vocab_size=None, has_untied_weight=True)

    def count_replicated_params(self) -> int:
        return 2 * self.config.hidden_size**2

    def count_sharded_params(self) -> int:
        return super().count_sharded_params() + self._writer.count_params(self.config.hidden_size)

    def load_weights(self, loader: DraftWeightLoader, target_loader: WeightLoader) -> None:
        hidden_size = self.config.hidden_size
        self.fc = loader.load_replicated_linear("mtp.fc", hidden_size, 2 * hidden_size)
        self.embedding_norm = loader.load_norm("mtp.pre_fc_norm_embedding")
        self.hidden_norm = loader.load_norm("mtp.pre_fc_norm_hidden")
        self.layers[0].load_weights(loader)
        self._writer.load_weights(loader)
        self.norm = loader.load_norm("mtp.norm")
        self.head.load_quantized_target_head(loader, target_loader)

    def write_context(self) -> None:
        stream = self._start_stream(self.ops.load_rows(self.capture.buffer))
        self._writer.write_cache(self.ops, stream.apply_norm(self.layers[0].input_layernorm))

    def run_draft_step(self, state: Activations) -> tuple[Activations, Activations]:
        stream = self._start_stream(state)
        self.layers[0].forward(self.backend, stream)
        hidden_states = stream.apply_norm(self.norm)
        return hidden_states, hidden_states

    def _start_stream(self, state: Activations) -> ResidualStream:
        embeddings = self.apply_norm(self.embed_input_ids(), self.embedding_norm)
        fc_input = self.ops.concat(embeddings, self.apply_norm(state, self.hidden_norm))
        stream = self.create_stream()
        stream.add_output(self.backend.linear(fc_input, self.fc))
        return stream
