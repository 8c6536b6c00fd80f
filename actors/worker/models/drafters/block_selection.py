"""Chooses a block's drafts from its logits. DSpark and DFlash2 correct each row for the draft before it."""

import torch
import torch.nn.functional as F
from torch import Tensor

from actors.errors import ModelLoadError
from actors.worker.kernels.draft_ops import DraftOps, DraftSamples, DraftSamplingParams, expand_vocabulary
from actors.worker.loading.draft_loader import DraftWeightLoader
from actors.worker.models.drafters.dflash_config import DFlashOptions
from actors.worker.models.drafters.head import DraftHead

NUM_RNN_GATES = 3  # the update gate, the candidate state and the output


class MarkovHead:
    """DSpark's low-rank bias of the draft logits, given the previous token."""

    def __init__(
        self, loader: DraftWeightLoader, options: DFlashOptions, vocab_size: int, draft_vocab_size: int
    ) -> None:
        rank = options.markov_rank
        hidden_size = loader.hidden_dim.size
        self._head_type = options.markov_head_type
        self.token_embeddings = loader.load_tensor("markov_head.markov_w1.weight", vocab_size, rank)
        self._output_weight = loader.load_tensor("markov_head.markov_w2.weight", draft_vocab_size, rank)
        if self._head_type == "gated":
            self._projection = _load_affine(loader, "markov_head.gate_proj", rank, hidden_size + rank)
        elif self._head_type == "rnn":
            self._projection = _load_affine(
                loader, "markov_head.joint_proj", NUM_RNN_GATES * rank, 2 * rank + hidden_size
            )

    def compute_bias(
        self, embeddings: Tensor, hidden_states: Tensor, rnn_state: Tensor | None
    ) -> tuple[Tensor, Tensor | None]:
        """Return the bias and the next `rnn_state`, which is None at a block's start."""
        if self._head_type == "gated":
            embeddings = embeddings * F.linear(torch.cat([hidden_states, embeddings], 1), *self._projection).sigmoid()
        elif self._head_type == "rnn":
            rnn_state = torch.zeros_like(embeddings) if rnn_state is None else rnn_state
            gates = F.linear(torch.cat([rnn_state, embeddings, hidden_states], 1), *self._projection)
            update_gate, candidate_state, output = gates.chunk(NUM_RNN_GATES, dim=1)
            rnn_state = candidate_state.tanh().lerp(rnn_state, update_gate.sigmoid())
            embeddings = output.tanh()
        return F.linear(embeddings, self._output_weight), rnn_state


class CandidateSelector:
    """DFlash2's scores for a row's best tokens, given the previous token."""

    def __init__(self, loader: DraftWeightLoader, options: DFlashOptions, vocab_size: int) -> None:
        rank = options.selector_rank
        self._top_k = options.selector_top_k
        self._predecessors = loader.load_tensor("candidate_selector.predecessor_codebook", vocab_size, rank)
        self._successors = loader.load_tensor("candidate_selector.successor_codebook", vocab_size, rank)
        self._projection = loader.load_tensor(
            "candidate_selector.hidden_projection.weight", rank, loader.hidden_dim.size
        )

    def score_candidates(self, logits: Tensor, hidden_states: Tensor, previous_ids: Tensor) -> Tensor:
        """Return `logits` with the candidates' scores, and -inf for all other tokens."""
        candidates = logits.topk(self._top_k, sorted=False)
        context = self._predecessors[previous_ids] * F.linear(hidden_states, self._projection)
        transition_scores = (self._successors[candidates.indices] @ context[:, :, None])[:, :, 0]
        return torch.full_like(logits, -torch.inf).scatter_(
            1, candidates.indices, candidates.values + transition_scores
        )


class BlockSelector:
    def __init__(self, options: DFlashOptions, head: DraftHead, hidden_size: int, vocab_size: int) -> None:
        if options.selector_rank and options.selector_top_k > head.vocab_size:
            raise ModelLoadError(f"selector_top_k={options.selector_top_k} exceeds the vocabulary of {head.vocab_size}")
        self._options = options
        self._head = head
        self._hidden_size = hidden_size
        self._vocab_size = vocab_size
        self._markov_head: MarkovHead | None = None
        self._candidate_selector: CandidateSelector | None = None
        self._confidence_projection: tuple[Tensor, Tensor] | None = None

    def count_tensor_values(self) -> int:
        num_markov_values = self._options.markov_rank * (self._vocab_size + self._head.vocab_size)
        return num_markov_values + self._options.selector_rank * 2 * self._vocab_size

    def load_weights(self, loader: DraftWeightLoader) -> None:
        options = self._options
        if options.markov_rank:
            self._markov_head = MarkovHead(loader, options, self._vocab_size, self._head.vocab_size)
        if options.selector_rank:
            self._candidate_selector = CandidateSelector(loader, options, self._vocab_size)
        if options.enable_confidence_head or "confidence_head.proj.weight" in loader.reader:
            markov_size = options.markov_rank if options.confidence_head_with_markov else 0
            input_size = self._hidden_size + markov_size
            self._confidence_projection = _load_affine(loader, "confidence_head.proj", 1, input_size)

    def select_drafts(
        self, ops: DraftOps, logits: Tensor, hidden_states: Tensor, anchor_ids: Tensor, params: DraftSamplingParams
    ) -> DraftSamples:
        """`logits` and `hidden_states` are [num_proposals, block rows, width].

        `params` and the results are [num_proposals, num_drafts].
        """
        options = self._options
        logits = logits[:, options.first_draft_row :]
        if options.output_multiplier != 1:
            logits = logits * options.output_multiplier
        if options.final_logit_softcapping:
            logits = (logits / options.final_logit_softcapping).tanh_().mul_(options.final_logit_softcapping)
        if self._markov_head or self._candidate_selector:
            return self._select_in_order(ops, logits, hidden_states, anchor_ids, params)
        flat_params = DraftSamplingParams(*(values.flatten() for values in params))
        samples = ops.sample_tensor(self._expand_vocabulary(logits.flatten(0, 1)), flat_params)
        confidences = self._estimate_confidences(samples, [hidden_states[:, options.first_draft_row :].flatten(0, 1)])
        return DraftSamples(samples.token_ids.view(logits.shape[:2]), confidences.view(logits.shape[:2]))

    def _select_in_order(
        self, ops: DraftOps, logits: Tensor, hidden_states: Tensor, anchor_ids: Tensor, params: DraftSamplingParams
    ) -> DraftSamples:
        token_ids = [anchor_ids]
        confidences = []
        rnn_state = None
        first_row = self._options.first_draft_row
        if self._markov_head and self._options.markov_head_type == "rnn" and first_row:
            # In training, the recurrence includes the anchor's row, although that row predicts nothing.
            anchor_embeddings = self._markov_head.token_embeddings[anchor_ids]
            _, rnn_state = self._markov_head.compute_bias(anchor_embeddings, hidden_states[:, 0], None)
        for index, row_logits in enumerate(logits.unbind(1)):
            row_states = hidden_states[:, first_row + index]
            features = [row_states]
            if self._markov_head:
                embeddings = self._markov_head.token_embeddings[token_ids[-1]]
                bias, rnn_state = self._markov_head.compute_bias(embeddings, row_states, rnn_state)
                row_logits = row_logits + bias
                if self._options.confidence_head_with_markov:
                    features.append(embeddings)
            row_logits = self._expand_vocabulary(row_logits)
            if self._candidate_selector:
                row_logits = self._candidate_selector.score_candidates(row_logits, row_states, token_ids[-1])
            samples = ops.sample_tensor(row_logits, DraftSamplingParams(*(values[:, index] for values in params)))
            token_ids.append(samples.token_ids)
            confidences.append(self._estimate_confidences(samples, features))
        return DraftSamples(torch.stack(token_ids[1:], dim=1), torch.stack(confidences, dim=1))

    def _expand_vocabulary(self, logits: Tensor) -> Tensor:
        return expand_vocabulary(logits, self._head.target_ids, self._vocab_size)

    def _estimate_confidences(self, samples: DraftSamples, features: list[Tensor]) -> Tensor:
        if self._confidence_projection is None:
            return samples.probabilities
        return F.linear(torch.cat(features, 1), *self._confidence_projection)[:, 0].float().sigmoid().nan_to_num(0)


def _load_affine(loader: DraftWeightLoader, name: str, output_size: int, input_size: int) -> tuple[Tensor, Tensor]:
    weight = loader.load_tensor(f"{name}.weight", output_size, input_size)
    return weight, loader.load_tensor(f"{name}.bias", output_size)
