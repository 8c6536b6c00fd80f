"""Builds the drafter's embedding table from the target's hidden states."""

from typing import Any

import torch
from torch import Tensor, nn

CONTEXT = "\n and"  # any few words will do; a token at position 0 would get the state of an attention sink
LAYER_FRACTION = 5 / 6
TOKENS_PER_BATCH = 256


@torch.no_grad()
def build_embedding(target: Any, tokenizer: Any) -> Tensor:
    """Return each token's hidden state after CONTEXT, in a late layer of `target`, whose last layers this removes.

    The state tells what tends to follow the token. A short training run could learn that only for frequent tokens.
    """
    decoder = target.base_model.float()
    decoder.layers = decoder.layers[: round(LAYER_FRACTION * len(decoder.layers))]
    decoder.norm = nn.Identity()
    context_ids = torch.tensor(tokenizer.encode(CONTEXT))
    context_len = len(context_ids)
    states = []
    for token_ids in torch.arange(target.config.vocab_size).split(TOKENS_PER_BATCH):
        # The tokens share one copy of the context, and do not attend to each other.
        input_ids = torch.cat([context_ids, token_ids])
        indices = torch.arange(len(input_ids))
        positions = indices.clamp(max=context_len)
        mask = (positions < positions[:, None]) | (indices == indices[:, None])
        output = decoder(input_ids[None], mask[None, None], positions[None], use_cache=False)
        states.append(output.last_hidden_state[0, context_len:])
    embedding = torch.cat(states)
    return embedding - embedding.median(dim=0).values
