"""Saves adapters with PEFT, and runs them on a model runner or an engine core."""

import copy

import numpy as np
import torch
from peft import LoraConfig, get_peft_model

from actors.peft_files import read_adapter_files
from actors.protocol.request import EngineRequest, SamplingParams, SequenceRequest
from tests.worker.runner_utils import make_block_tables, make_runner_batch

ADAPTER_OPTIONS = {
    "all linear": {"r": 16, "lora_alpha": 32, "target_modules": "all-linear"},
    "rsLoRA on a list": {"r": 5, "lora_alpha": 8, "use_rslora": True, "target_modules": ["q_proj", "v_proj"]},
    "patterns on a regex": {
        "r": 4,
        "lora_alpha": 8,
        "target_modules": r".*\.(k|o|up|down)_proj",
        "rank_pattern": {"up_proj": 24, r"layers\.1\.self_attn\.k_proj": 2},
        "alpha_pattern": {"^model.layers.0.mlp.down_proj": 20, "o_proj": 3},
    },
}


def save_adapter(model, directory, seed=0, std=0.05, **options):
    """Save a random adapter for `model`, which stays unchanged, and return the PEFT model."""
    torch.manual_seed(seed)
    peft_model = get_peft_model(copy.deepcopy(model), LoraConfig(**options)).eval().requires_grad_(False)
    for name, parameter in peft_model.named_parameters():
        if "lora_B" in name:
            parameter.normal_(std=std)
    peft_model.save_pretrained(directory)
    return peft_model


def load_adapters(runner, directories):
    for slot, directory in enumerate(directories):
        runner.load_adapter(slot, read_adapter_files(directory)).result()


def compute_mixed_logits(runner, sequences, slots):
    """Return each sequence's logits at its last two positions: from one mixed prefill, and from one mixed decode."""
    block_tables = make_block_tables(len(sequences), max(map(len, sequences)), runner.capacity.block_size)
    prefills = [(token_ids[:-1], 0) for token_ids in sequences]
    decodes = [(token_ids[-1:], len(token_ids) - 1) for token_ids in sequences]
    logits = []
    for queries in (prefills, decodes):
        batch = make_runner_batch(runner, queries, block_tables, list(range(len(sequences))))
        batch.lora_slots = None if slots is None else np.array(slots, np.int32)
        runner.forward(batch)
        logits.append(runner.get_logits().cpu().clone())
    return torch.stack(logits, dim=1)


def compute_expected_logits(models, sequences):
    pairs = zip(models, sequences, strict=True)
    return torch.stack([model(torch.tensor([token_ids])).logits[0, -2:] for model, token_ids in pairs])


def make_request(prompt, adapter, max_tokens=4, resumed_token_ids=(), tenant="", **sampling):
    params = SamplingParams(**{"temperature": 0, "max_tokens": max_tokens} | sampling)
    return EngineRequest(
        "id", [SequenceRequest(prompt, params, resumed_token_ids=[*resumed_token_ids])], tenant, adapter=adapter
    )


def run_requests(core, requests):
    """Run `requests` together, and return each one's outputs, or its error."""
    results = [[] for _ in requests]
    for request_id, request in enumerate(requests):
        core.add_request(request_id, request)
    while True:
        core.step()
        outputs, _ = core.pop_outputs()
        for request_id, output in outputs.outputs:
            results[request_id].append(output)
        for request_id, error in outputs.failures:
            results[request_id] = error
        if not core.has_unfinished_requests():
            return results


def join_token_ids(outputs):
    return [token_id for output in outputs for token_id in output.token_ids]
