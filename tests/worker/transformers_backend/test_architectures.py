"""Every causal architecture of transformers either matches transformers' logits or is refused before any download."""

from collections import Counter

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from actors.checkpoint import get_model_directory
from actors.engine.core import EngineCore
from actors.errors import ModelLoadError
from actors.protocol.request import EngineRequest, SamplingParams, SequenceRequest
from actors.worker.load_plan import plan_model_load
from actors.worker.model_runner import TorchModelRunner
from tests.worker.runner_utils import make_settings
from tests.worker.transformers_backend.architectures import (
    MODEL_TYPES,
    SETTINGS,
    assert_matches_reference,
    find_refusal,
    save_tiny_checkpoint,
    save_tiny_config,
)

SUPPORTED_SAMPLE = {
    "gpt2": {},  # Conv1D layers and learned positions
    "granitemoehybrid": {},  # scaled logits, and one layer for gate and up
    "deepseek_v3": {},  # values narrower than keys, and a sigmoid router
    "gpt_oss": {},  # sinks, a sliding window, and interleaved, transposed experts with biases
    "diffllama": {},  # two attention calls per layer, and parameters that are not created on the meta device
    "phi": {},  # a head with a bias
    "gemma2": {"attn_logit_softcapping": None, "final_logit_softcapping": 2.0},
    "olmoe": {"hidden_act": "relu"},  # experts that the MoE op cannot run
    "llama": {"rope_parameters": {"rope_type": "dynamic", "rope_theta": 1e4, "factor": 2.0}},
}
UNSUPPORTED_SAMPLE = {
    "jamba": r"model.layers.0.mamba (JambaMambaMixer) combines different tokens outside attention",
    "mamba": "none of its layers uses transformers' attention interface",
    "marian": "derives positions from the order of its input",
    "roberta": "(RobertaEmbeddings) combines different tokens",
    "gemma2": "passes `softcap` to attention",
    "llama4_text": "neither causal nor a causal sliding window",
    "doge": "computes its own attention mask",
}


@pytest.mark.parametrize("model_type", SUPPORTED_SAMPLE)
def test_sample_architecture_matches_transformers(tmp_path, model_type):
    assert_matches_reference(tmp_path, save_tiny_checkpoint(tmp_path, model_type, **SUPPORTED_SAMPLE[model_type]))


@pytest.mark.parametrize("model_type", UNSUPPORTED_SAMPLE)
def test_sample_architecture_is_rejected_without_weights(tmp_path, model_type):
    save_tiny_config(tmp_path, model_type)
    assert UNSUPPORTED_SAMPLE[model_type] in find_refusal(tmp_path)


@pytest.fixture(scope="module")
def sweep_counts(pytestconfig):
    """Prints the counts that the manual gives."""
    counts = Counter()
    yield counts
    with pytestconfig.pluginmanager.get_plugin("capturemanager").global_and_fixture_disabled():
        print(f"\nOf {counts['all']} architectures, {counts['matched']} match and {counts['refused']} are refused")


@pytest.mark.slow
@pytest.mark.parametrize("model_type", MODEL_TYPES)
def test_architecture_matches_transformers_or_is_rejected(tmp_path, model_type, sweep_counts, monkeypatch):
    """With `-rs`, pytest lists each refusal's reason."""
    sweep_counts["all"] += 1
    save_tiny_config(tmp_path, model_type)
    try:
        config = plan_model_load(make_settings(tmp_path, **SETTINGS)).model.config
    except ModelLoadError as error:
        assert "cannot run on transformers' model code: " in str(error)
        sweep_counts["refused"] += 1
        pytest.skip(str(error))
    monkeypatch.setattr("actors.worker.load_plan.read_config", lambda *_: config)  # saves a second trace
    assert_matches_reference(tmp_path, save_tiny_checkpoint(tmp_path, model_type))
    sweep_counts["matched"] += 1


@pytest.mark.slow
@pytest.mark.parametrize("model_id", ["openai-community/gpt2", "ibm-granite/granite-4.0-350m"])
def test_real_model_gives_transformers_greedy_text(model_id):
    settings = make_settings(model_id, kv_cache_memory_bytes=2**27, max_model_len=256)
    directory = get_model_directory(settings, weights=True)
    tokenizer = AutoTokenizer.from_pretrained(directory)
    prompts = tokenizer(["The capital of France is", "def fibonacci(n):\n", "Once upon a time, there was"]).input_ids
    core = EngineCore(TorchModelRunner(settings), settings)
    sampling_params = SamplingParams(temperature=0, max_tokens=24)
    for index, prompt in enumerate(prompts):
        core.add_request(index, EngineRequest(str(index), [SequenceRequest(prompt, sampling_params, index)]))
    actual = [list(prompt) for prompt in prompts]
    while core.has_unfinished_requests():
        core.step()
        for index, output in core.pop_outputs()[0].outputs:
            actual[index] += output.token_ids
    model = AutoModelForCausalLM.from_pretrained(directory, dtype=torch.float32)
    for prompt, token_ids in zip(prompts, actual, strict=True):
        expected = model.generate(torch.tensor([prompt]), do_sample=False, max_new_tokens=24)[0].tolist()
        assert token_ids[: len(expected)] == expected
