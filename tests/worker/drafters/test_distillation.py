"""The drafter that `benchmarks.distill` trains is the one that the engine runs."""

import time

import torch
from transformers import AutoModelForCausalLM

from benchmarks.distill.dataset import Dataset
from benchmarks.distill.eagle3 import Eagle3Drafter
from benchmarks.distill.linear import matmul
from benchmarks.distill.training import train_drafter
from tests.worker.checkpoints import save_checkpoint
from tests.worker.drafters.checkpoints import NUM_TARGET_LAYERS, ModelPair
from tests.worker.drafters.draft_steps import SEQUENCES, compute_draft_logits, make_drafting_runner

BOUNDARIES = [0, 1, 2]


def test_matmul_has_the_gradients_of_a_matrix_product():
    generator = torch.Generator().manual_seed(0)
    operands = [torch.randn(shape, generator=generator, dtype=torch.float64) for shape in ((3, 4), (4, 5))]
    assert torch.autograd.gradcheck(matmul, [operand.requires_grad_() for operand in operands])


def test_saved_drafter_has_the_trained_logits_in_the_engine(tmp_path):
    torch.manual_seed(0)
    pair = ModelPair(tmp_path / "target", tmp_path / "drafter")
    save_checkpoint(pair.target_directory, num_hidden_layers=NUM_TARGET_LAYERS)
    target = AutoModelForCausalLM.from_pretrained(pair.target_directory, dtype=torch.float32).requires_grad_(False)
    token_ids = torch.tensor(SEQUENCES[0])
    hidden_states = target(token_ids[None, :-1], output_hidden_states=True).hidden_states
    boundary_states = torch.cat([hidden_states[boundary][0] for boundary in BOUNDARIES], dim=1)
    dataset = Dataset(token_ids[1:], boundary_states, hidden_states[-1][0], torch.ones(len(boundary_states)).bool())
    head = target.lm_head.weight
    draft_token_ids = torch.arange(0, len(head), 2)
    drafter = Eagle3Drafter(target.config, BOUNDARIES, torch.randn_like(head), head, draft_token_ids)
    train_drafter(drafter, dataset, torch.arange(30), time.monotonic() + 0.1, num_threads=2)
    drafter.save_checkpoint(pair.drafter_directory, "target")

    draft_ids, _, logits = compute_draft_logits(make_drafting_runner(pair), SEQUENCES[:1])
    states = drafter.fc(drafter.normalize_states(boundary_states[-1:]))
    for input_id, actual in zip([token_ids[-1], *draft_ids[0]], logits[0], strict=False):
        states = drafter(input_id[None], states)
        expected = drafter.head @ drafter.norm(states)[0]
        torch.testing.assert_close(actual[draft_token_ids], expected, atol=0.02 * expected.abs().max().item(), rtol=0)
