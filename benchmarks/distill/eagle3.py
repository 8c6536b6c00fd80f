"""A trainable EAGLE-3 drafter, with the tensor names and config of the `speculators` layout.

Its attention has a window of one token, and so reduces to `v_proj`. A short training run learns little from a longer
window that the target's hidden states and prompt lookup do not provide, and each position can be a separate sample.
"""

import json
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from safetensors.torch import save_file
from torch import Tensor, nn
from transformers import LlamaConfig

from benchmarks.distill.linear import Linear

DEFAULT_DRAFT_COUNT = 3
VALUE_INIT_SCALE = 0.3


class DraftLayer(nn.Module):
    def __init__(self, config: LlamaConfig) -> None:
        super().__init__()
        hidden_size = config.hidden_size
        self.input_layernorm = nn.RMSNorm(hidden_size, config.rms_norm_eps)
        self.hidden_norm = nn.RMSNorm(hidden_size, config.rms_norm_eps)
        self.post_attention_layernorm = nn.RMSNorm(hidden_size, config.rms_norm_eps)
        self.self_attn = nn.ModuleDict({"v_proj": Linear(2 * hidden_size, hidden_size)})
        self.mlp = nn.ModuleDict(
            {
                "gate_proj": Linear(hidden_size, config.intermediate_size),
                "up_proj": Linear(hidden_size, config.intermediate_size),
                "down_proj": Linear(config.intermediate_size, hidden_size),
            }
        )
        value_weight: Any = self.self_attn["v_proj"].weight
        with torch.no_grad():  # the layer starts by adding the embedding to the state
            value_weight.mul_(VALUE_INIT_SCALE).add_(torch.eye(*value_weight.shape))

    def forward(self, embeddings: Tensor, states: Tensor) -> Tensor:
        residual = self.hidden_norm(states)
        residual = residual + self.self_attn["v_proj"](torch.cat([self.input_layernorm(embeddings), residual], dim=-1))
        x = self.post_attention_layernorm(residual)
        return residual + self.mlp["down_proj"](F.silu(self.mlp["gate_proj"](x)) * self.mlp["up_proj"](x))


class Eagle3Drafter(nn.Module):
    """Its head is the rows `draft_token_ids` of the target's. Neither that nor `embedding` is trained."""

    def __init__(
        self, target_config: Any, boundaries: list[int], embedding: Tensor, target_head: Tensor, draft_token_ids: Tensor
    ) -> None:
        super().__init__()
        hidden_size = target_config.hidden_size
        self.config = LlamaConfig(
            vocab_size=target_config.vocab_size,
            hidden_size=hidden_size,
            intermediate_size=target_config.intermediate_size,
            num_hidden_layers=1,
            num_attention_heads=target_config.num_attention_heads,
            max_position_embeddings=target_config.max_position_embeddings,
            rms_norm_eps=target_config.rms_norm_eps,
        )
        self.boundaries = boundaries
        self.draft_token_ids = draft_token_ids
        self.embed_tokens = nn.Embedding.from_pretrained(embedding)
        self.fc_norm = nn.ModuleList(nn.RMSNorm(hidden_size, self.config.rms_norm_eps) for _ in boundaries)
        self.fc = Linear(len(boundaries) * hidden_size, hidden_size)
        self.layers = nn.ModuleList([DraftLayer(self.config)])
        self.norm = nn.RMSNorm(hidden_size, self.config.rms_norm_eps)
        # Subtracting the mean row changes no softmax, and lowers the error of quantization.
        self.head = target_head[draft_token_ids] - target_head[draft_token_ids].mean(dim=0)

    @torch.no_grad()
    def equalize_inputs(self, token_ids: Tensor, boundary_states: Tensor) -> None:
        """Set the input norms' weights so that no channel of these samples dominates."""
        norms: list[Any] = [self.layers[0].input_layernorm, *self.fc_norm]
        samples = [self.embed_tokens(token_ids), *boundary_states.chunk(len(self.boundaries), dim=-1)]
        for norm, sample in zip(norms, samples, strict=True):
            norm.weight /= norm(sample).square().mean(dim=0).sqrt()
            norm.requires_grad_(False)  # so that the backward pass ends at `fc`

    def normalize_states(self, boundary_states: Tensor) -> Tensor:
        """Return the input of `fc`."""
        chunks = boundary_states.chunk(len(self.boundaries), dim=-1)
        return torch.cat([norm(chunk) for norm, chunk in zip(self.fc_norm, chunks, strict=True)], dim=-1)

    def forward(self, token_ids: Tensor, states: Tensor) -> Tensor:
        """Return the next draft step's `states`."""
        return self.layers[0](self.embed_tokens(token_ids), states)

    def save_checkpoint(self, output_directory: Path, target_name: str) -> None:
        hidden_size = self.config.hidden_size
        draft_vocab_size = len(self.draft_token_ids)
        weights = self.state_dict() | {
            "layers.0.self_attn.q_proj.weight": torch.zeros(hidden_size, 2 * hidden_size),
            "layers.0.self_attn.k_proj.weight": torch.zeros(hidden_size, 2 * hidden_size),
            "layers.0.self_attn.o_proj.weight": torch.eye(hidden_size),
            "lm_head.weight": self.head,
        }
        tensors = {name: weight.bfloat16() for name, weight in weights.items()}
        tensors["d2t"] = self.draft_token_ids - torch.arange(draft_vocab_size)
        tensors["t2d"] = torch.isin(torch.arange(self.config.vocab_size), self.draft_token_ids)
        window_fields = {"layer_types": ["sliding_attention"], "sliding_window": 1}
        config = {
            "architectures": ["Eagle3DraftModel"],
            "speculators_model_type": "eagle3",
            "speculators_config": {
                "algorithm": "eagle3",
                "default_proposal_method": "greedy",
                "proposal_methods": [{"proposal_type": "greedy", "speculative_tokens": DEFAULT_DRAFT_COUNT}],
                "verifier": {"architectures": [], "name_or_path": target_name},
            },
            "transformer_layer_config": self.config.to_diff_dict() | window_fields,
            "draft_vocab_size": draft_vocab_size,
            "eagle_aux_hidden_state_layer_ids": self.boundaries,
            "norm_before_residual": True,
            "fc_norm": True,
            "dtype": "bfloat16",
        }
        output_directory.mkdir(parents=True, exist_ok=True)
        save_file(tensors, output_directory / "model.safetensors")
        (output_directory / "config.json").write_text(json.dumps(config, indent=2))
