"""Compares the draft logits of EAGLE-3 and the DFlash family with the `speculators` package.

That package pins older versions of torch and transformers. `make test-slow` installs it in .venv-speculators.
"""

import subprocess
from pathlib import Path

import pytest
import torch

from tests.worker.checkpoints import TINY_CONFIG, save_checkpoint
from tests.worker.drafters.checkpoints import DECODER_CONFIG, ModelPair
from tests.worker.drafters.draft_steps import NUM_DRAFTS, SEQUENCES, compute_draft_logits, make_drafting_runner

pytestmark = pytest.mark.slow

PYTHON_PATH = Path(__file__).parents[3] / ".venv-speculators" / "bin" / "python"
VOCAB_SIZE = TINY_CONFIG["vocab_size"]
# In DFlash, speculators starts the window of all rows at the anchor, and the authors' code at each row.
MIXED_LAYERS = {"num_hidden_layers": 2, "layer_types": ["sliding_attention", "full_attention"], "sliding_window": 64}
MIXED_LAYERS["use_sliding_window"] = True


def make_eagle3_case(decoder=None, **options):
    defaults = {"draft_vocab_size": 100, "eagle_aux_hidden_state_layer_ids": [0, 2, 3]}
    decoder = DECODER_CONFIG | {"vocab_size": VOCAB_SIZE, "num_key_value_heads": 1} | (decoder or {})
    return {"method": "eagle3", "decoder": decoder, "options": defaults | options}


def make_block_case(method, decoder=None, **options):
    defaults = {"draft_vocab_size": VOCAB_SIZE, "aux_hidden_state_layer_ids": [1, 3], "mask_token_id": 3}
    defaults["block_size"] = NUM_DRAFTS + 1
    decoder = DECODER_CONFIG | MIXED_LAYERS | {"model_type": "qwen3", "vocab_size": VOCAB_SIZE} | (decoder or {})
    return {"method": method, "decoder": decoder, "options": defaults | options}


CASES = {
    "eagle3": make_eagle3_case(),
    "eagle3_norm_before_residual": make_eagle3_case(norm_before_residual=True, draft_vocab_size=VOCAB_SIZE),
    "eagle3_norm_before_fc": make_eagle3_case({"attention_bias": True}, norm_before_fc=True),
    "eagle3.1": make_eagle3_case(fc_norm=True, norm_output=True),
    "eagle3_qwen3_three_layers": make_eagle3_case({"model_type": "qwen3", "num_hidden_layers": 3, "rope_theta": 100}),
    "dflash": make_block_case("dflash"),
    "dflash_non_causal": make_block_case("dflash", sliding_window_non_causal=True, draft_vocab_size=100),
    "dflash_no_window": make_block_case("dflash", {"use_sliding_window": False}),
    "dspark": make_block_case("dspark", markov_rank=8, sample_from_anchor=True, draft_vocab_size=100),
    "dspark_fill_in": make_block_case("dspark", markov_rank=8, sample_from_anchor=False),
    "dspark_gated": make_block_case("dspark", markov_head_type="gated", confidence_head_with_markov=False),
    "dspark_rnn": make_block_case("dspark", markov_rank=8, markov_head_type="rnn"),
    "dspark_rnn_fill_in": make_block_case("dspark", markov_rank=8, markov_head_type="rnn", sample_from_anchor=False),
    "dflash2": make_block_case("dflash2", selector_rank=8),
    "dflash2_three_taps": make_block_case("dflash2", conv_kernel_size=3, conv_group_size=8, selector_top_k=4),
}


@pytest.fixture(scope="module")
def reference_directory(tmp_path_factory):
    if not PYTHON_PATH.exists():
        pytest.skip("run `make .venv-speculators/installed`")
    directory = tmp_path_factory.mktemp("speculators")
    target = save_checkpoint(directory / "target", num_hidden_layers=4)
    outputs = [target(torch.tensor([token_ids[:-1]]), output_hidden_states=True) for token_ids in SEQUENCES]
    inputs = {
        "cases": CASES,
        "sequences": SEQUENCES,
        "num_drafts": NUM_DRAFTS,
        "boundary_states": [[states[0] for states in output.hidden_states] for output in outputs],
        "embed_tokens": target.model.embed_tokens.weight,
        "lm_head": target.lm_head.weight,
    }
    torch.save(inputs, directory / "inputs.pt")
    subprocess.run([PYTHON_PATH, Path(__file__).with_name("speculators_reference.py"), directory], check=True)
    return directory


@pytest.mark.parametrize("case_name", CASES)
def test_draft_logits_match_speculators(reference_directory, case_name):
    pair = ModelPair(reference_directory / "target", reference_directory / case_name)
    _, confidences, logits = compute_draft_logits(make_drafting_runner(pair))
    target_ids, results = torch.load(pair.drafter_directory / "expected.pt")
    for index, (expected_logits, expected_confidences) in enumerate(results):
        torch.testing.assert_close(logits[index][:, target_ids], expected_logits, atol=2e-4, rtol=0)
        assert logits[index].isfinite().sum() == expected_logits.isfinite().sum()
        if expected_confidences is not None:
            torch.testing.assert_close(confidences[index], expected_confidences, atol=1e-4, rtol=0)
