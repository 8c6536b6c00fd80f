"""Saves random drafters with the `speculators` package, and their greedy draft logits. It runs in its own environment.

    python speculators_reference.py DIRECTORY

It reads DIRECTORY/inputs.pt, and writes a checkpoint with an expected.pt to DIRECTORY/NAME for each of its cases.
"""

import sys
from pathlib import Path

import torch
from speculators import SpeculatorModel, SpeculatorsConfig, VerifierConfig
from speculators.proposals.greedy import GreedyTokenProposalConfig
from transformers import AutoConfig

PADDING = 12  # speculators never selects an anchor within one block of a sequence's end


def create_model(case, inputs):
    method = case["method"]
    decoder_config = AutoConfig.for_model(**case["decoder"])
    decoder_config._attn_implementation = "eager"
    speculators_config = SpeculatorsConfig(
        algorithm=method,
        proposal_methods=[GreedyTokenProposalConfig()],
        default_proposal_method="greedy",
        verifier=VerifierConfig(name_or_path=None, architectures=["LlamaForCausalLM"]),
    )
    model_class = SpeculatorModel.registry[method]
    config = model_class.config_class(
        transformer_layer_config=decoder_config, speculators_config=speculators_config, **case["options"]
    )
    model = model_class(config).eval().requires_grad_(False)
    torch.manual_seed(0)
    for name, weight in model.named_parameters():
        weight.normal_(*((1, 0.2) if "norm" in name else (0, weight.shape[-1] ** -0.5)))
    if method != "eagle3":  # these are not saved, as the target's are used
        model.embed_tokens.weight.copy_(inputs["embed_tokens"])
        if not model.use_draft_vocab:
            model.lm_head.weight.copy_(inputs["lm_head"])
    target_ids = torch.randperm(decoder_config.vocab_size)[: config.draft_vocab_size].sort().values
    is_in_draft_vocab = torch.isin(torch.arange(decoder_config.vocab_size), target_ids)
    model.load_vocab_mappings(is_in_draft_vocab, target_ids - torch.arange(len(target_ids)))
    return model, target_ids


def pad_rows(tensor):
    return torch.cat([tensor, tensor.new_zeros(PADDING, *tensor.shape[1:])])[None]


def compute_eagle3_logits(model, target_ids, token_ids, hidden_states, num_drafts):
    """Step t of the training pass reads the token t positions later, so each draft is written to the inputs."""
    last_row = len(hidden_states) - 1
    input_ids = pad_rows(torch.tensor(token_ids[1:]))
    head_outputs = []
    hook = model.lm_head.register_forward_hook(lambda module, arguments, output: head_outputs.append(output))
    all_logits = []
    for index in range(num_drafts):
        model(pad_rows(hidden_states), input_ids, torch.zeros_like(input_ids), ttt_steps=index + 1)
        all_logits.append(head_outputs[-1][0, last_row])
        input_ids[0, last_row + index + 1] = target_ids[all_logits[-1].argmax()]
    hook.remove()
    return torch.stack(all_logits), None


def compute_block_logits(model, target_ids, token_ids, hidden_states, num_drafts):
    anchor_position = len(hidden_states)
    input_ids = pad_rows(torch.tensor(token_ids))[:, :-1]
    loss_mask = torch.zeros_like(input_ids)
    loss_mask[0, anchor_position] = 1
    unused_states = torch.zeros(*input_ids.shape, model.hidden_size)
    states, block_logits, *_ = model._backbone_forward(
        pad_rows(hidden_states), input_ids, loss_mask, unused_states, torch.zeros_like(input_ids), max_anchors=1
    )
    first_row = 0 if model.config.sample_from_anchor else 1
    previous_ids = torch.full((1, model.block_size), token_ids[-1])
    all_logits = []
    for row in range(first_row, first_row + num_drafts):
        logits = block_logits[0, row]
        if getattr(model, "markov_head", None):
            logits = logits + model.markov_head.block_bias(prev_token_ids=previous_ids, hidden_states=states)[0, row]
        if hasattr(model, "candidate_selector"):
            candidate_ids, scores = model.candidate_selector.select(logits, states[0, row], previous_ids[0, row])
            logits = torch.full_like(logits, -torch.inf).scatter(0, candidate_ids, scores)
        all_logits.append(logits)
        previous_ids[0, row + 1 :] = target_ids[logits.argmax()]
    confidences = None
    if getattr(model, "confidence_head", None):
        features = states
        if model.config.confidence_head_with_markov:
            features = torch.cat([states, model.markov_head.prev_embeddings(previous_ids)], dim=-1)
        confidences = model.confidence_head(features)[0, first_row : first_row + num_drafts].sigmoid()
    return torch.stack(all_logits), confidences


def main(directory):
    inputs = torch.load(directory / "inputs.pt")
    for name, case in inputs["cases"].items():
        model, target_ids = create_model(case, inputs)
        model.save_pretrained(directory / name)
        compute_logits = compute_eagle3_logits if case["method"] == "eagle3" else compute_block_logits
        results = []
        for token_ids, boundary_states in zip(inputs["sequences"], inputs["boundary_states"], strict=True):
            hidden_states = torch.cat([boundary_states[boundary] for boundary in model.target_layer_ids], dim=1)
            results.append(compute_logits(model, target_ids, token_ids, hidden_states, inputs["num_drafts"]))
        torch.save((target_ids, results), directory / name / "expected.pt")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
