"""A tiny checkpoint of each vision family, and prompts that both transformers and the engine can run."""

import json
from hashlib import sha256
from typing import NamedTuple

import msgspec
import numpy as np
import torch
import torch.distributed as dist
import transformers
from PIL import Image
from transformers import AutoConfig, AutoModelForImageTextToText

from actors.engine.core import EngineCore
from actors.protocol.request import EngineRequest, ImageInput, SamplingParams, SequenceRequest
from actors.settings import ModelSettings
from actors.worker.broadcast import deserialize_batch, serialize_batch
from tests.image_samples import save_image
from tests.worker.checkpoints import TINY_CONFIG, randomize_weights
from tests.worker.families import FAMILIES, GEMMA3, GEMMA4, MOE, QWEN3_5, VARIANTS

IMAGE_TOKEN_ID = 300
NUM_TEXT_TOKEN_IDS = 290
NUM_OUTPUT_TOKENS = 4
NUM_TOP_LOGPROBS = 5

TOWER = {"hidden_size": 32, "intermediate_size": 40, "num_hidden_layers": 2, "num_attention_heads": 2}
QWEN_TOWER = {
    "depth": 3,
    "hidden_size": 32,
    "intermediate_size": 40,
    "num_heads": 2,
    "out_hidden_size": TINY_CONFIG["hidden_size"],
    "patch_size": 4,
    "num_position_embeddings": 16,
}
QWEN_PROCESSOR = {"patch_size": 4, "size": {"shortest_edge": 256, "longest_edge": 2048}}
QWEN3_VL = {
    "num_hidden_layers": 3,
    "head_dim": 32,
    "rope_parameters": {"rope_type": "default", "rope_theta": 100.0, "mrope_section": [8, 5, 3]},
}
QWEN3_VL_TOWER = QWEN_TOWER | {"deepstack_visual_indexes": [0, 1]}
GEMMA4_TOWER = TOWER | {"num_key_value_heads": 1, "head_dim": 16, "patch_size": 2, "position_embedding_size": 256}
GEMMA4_PROCESSOR = {"patch_size": 2, "max_soft_tokens": 70}
GEMMA4_E2B = (FAMILIES | VARIANTS)["gemma 4 e2b"][1] | {"use_bidirectional_attention": None}


class VisionModel(NamedTuple):
    model_type: str
    config: dict
    processor_name: str
    processor_config: dict


def define_model(model_type, text_config, vision_config, processor_name, processor_config, **config):
    config |= {"text_config": TINY_CONFIG | text_config, "vision_config": vision_config}
    return VisionModel(model_type, config | {"image_token_id": IMAGE_TOKEN_ID}, processor_name, processor_config)


VISION_MODELS = {
    "idefics3": define_model(
        "idefics3",
        {"model_type": "llama"},
        TOWER | {"image_size": 16, "patch_size": 4},
        "Idefics3",
        {"size": {"longest_edge": 48}, "max_image_size": {"longest_edge": 16}},
        pad_token_id=0,
    ),
    "qwen3.5": define_model("qwen3_5", QWEN3_5, QWEN_TOWER, "Qwen2VL", QWEN_PROCESSOR),
    "qwen3.5 moe": define_model(
        "qwen3_5_moe", QWEN3_5 | MOE | {"shared_expert_intermediate_size": 64}, QWEN_TOWER, "Qwen2VL", QWEN_PROCESSOR
    ),
    "qwen3-vl": define_model("qwen3_vl", QWEN3_VL, QWEN3_VL_TOWER, "Qwen2VL", QWEN_PROCESSOR),
    "qwen3-vl moe": define_model("qwen3_vl_moe", QWEN3_VL | MOE, QWEN3_VL_TOWER, "Qwen2VL", QWEN_PROCESSOR),
    "gemma 3": define_model(
        "gemma3",
        GEMMA3,
        TOWER | {"image_size": 40, "patch_size": 4, "vision_use_head": False},
        "Gemma3",
        {"size": {"height": 40, "width": 40}},
        mm_tokens_per_image=25,
    ),
    "gemma 4": define_model("gemma4", GEMMA4, GEMMA4_TOWER | {"standardize": True}, "Gemma4", GEMMA4_PROCESSOR),
    "gemma 4 e2b": define_model(
        "gemma4", GEMMA4_E2B, GEMMA4_TOWER | {"use_clipped_linears": True}, "Gemma4", GEMMA4_PROCESSOR
    ),
    "gemma 4 unified": define_model(
        "gemma4_unified",
        GEMMA4,
        {"patch_size": 2, "mm_embed_dim": 32, "output_proj_dims": 32, "mm_posemb_size": 70},
        "Gemma4",
        GEMMA4_PROCESSOR,
    ),
}


class Reference(NamedTuple):
    """A saved checkpoint, with transformers' model and image processor."""

    directory: object
    model: object
    processor: object


def save_vision_model(directory, name):
    return save_vision_spec(directory, VISION_MODELS[name])


def save_vision_spec(directory, spec):
    config = AutoConfig.for_model(spec.model_type, **json.loads(json.dumps(spec.config)))
    model = randomize_weights(AutoModelForImageTextToText.from_config(config))
    for buffer_name, buffer in model.named_buffers():
        if buffer_name.endswith(("put_min", "put_max")):  # the bounds of Gemma 4's clipped linear layers
            buffer.fill_(-2.0 if buffer_name.endswith("min") else 2.0)
    model.save_pretrained(directory)
    (directory / "preprocessor_config.json").write_text(json.dumps(spec.processor_config))
    processor_config = dict(spec.processor_config)
    if spec.model_type == "gemma4_unified":  # its own processor needs torchvision
        processor_config |= {"patch_size": 6, "pooling_kernel_size": 1}
    processor = getattr(transformers, f"{spec.processor_name}ImageProcessorPil")(**processor_config)
    return Reference(directory, model, processor)


def draw_noise(seed, width=44, height=27):
    return Image.fromarray(np.random.default_rng(seed).integers(256, size=(height, width, 3), dtype=np.uint8))


def make_image_input(image, detail="high"):
    data = save_image(image)
    return ImageInput(sha256(data + detail.encode()).digest(), data, image.width, image.height, detail)


def make_text(seed, length):
    return np.random.default_rng(seed).integers(1, NUM_TEXT_TOKEN_IDS, length).tolist()


def build_request(prompt_format, parts, tenant="", **sampling_options):
    """`parts` are lists of token ids, and Pillow images. A text token surrounds each tile, as in real prompts."""
    token_ids = []
    images = []
    for part in parts:
        if isinstance(part, list):
            token_ids += part
            continue
        images.append(make_image_input(part))
        grid = prompt_format.get_token_grid(images[-1])
        token_ids += ([1] + [IMAGE_TOKEN_ID] * (grid.num_rows * grid.num_columns)) * grid.num_tiles + [2]
    defaults = {
        "temperature": 0,
        "max_tokens": NUM_OUTPUT_TOKENS,
        "logprobs": NUM_TOP_LOGPROBS,
        "logit_bias": {IMAGE_TOKEN_ID: -100.0},  # transformers would take a generated one for an image's
    }
    placeholders = prompt_format.find_placeholders(token_ids, images, range(len(images)))
    sequence = SequenceRequest(
        token_ids, SamplingParams(**defaults | sampling_options), image_placeholders=placeholders
    )
    return EngineRequest("test", [sequence], tenant, images=images)


class Completion(NamedTuple):
    token_ids: list
    logprobs: list
    num_cached_tokens: int


def run_requests(core: EngineCore, requests):
    """Return each request's `Completion` or RequestError."""
    outputs = {index: [] for index in range(len(requests))}
    errors = {}
    for index, request in enumerate(requests):
        core.add_request(index, request)
    while True:
        step_outputs, _ = core.pop_outputs()
        errors |= dict(step_outputs.failures)
        for index, output in step_outputs.outputs:
            outputs[index].append(output)
        if not core.has_unfinished_requests():
            return [errors.get(index) or _join_outputs(parts) for index, parts in outputs.items()]
        core.step()


def run_request_on_ranks(request, runner):
    """Run `request` in an engine on rank 0, which sends each batch to the other ranks. Rank 0 returns its result."""

    def broadcast_batch(batch):
        message = [batch and serialize_batch(batch)]
        dist.broadcast_object_list(message)
        return message[0] and deserialize_batch(message[0])

    if runner.rank:
        while batch := broadcast_batch(None):
            runner.execute_follower_step(batch)
        return None
    forward = runner.forward
    runner.forward = lambda batch: forward(broadcast_batch(batch))
    (completion,) = run_requests(EngineCore(runner, ModelSettings(model="tiny", max_num_seqs=8)), [request])
    broadcast_batch(None)
    return msgspec.to_builtins(completion)


def _join_outputs(outputs):
    token_ids = [token_id for output in outputs for token_id in output.token_ids]
    logprobs = [logprob for output in outputs for logprob in output.logprobs or ()]
    return Completion(token_ids, logprobs, outputs[0].num_cached_tokens)


def assert_matches_transformers(reference, parts, request, completion, atol=2e-4):
    """Compare the top logprobs of each generated token."""
    input_ids = torch.tensor([request.sequences[0].prompt_token_ids + completion.token_ids[:-1]])
    inputs = {}
    if images := [part for part in parts if not isinstance(part, list)]:
        inputs = dict(reference.processor(images=images, return_tensors="pt"))
        inputs.pop("num_soft_tokens_per_image", None)
        inputs.pop("num_crops", None)
        model_type = reference.model.config.model_type
        if model_type != "idefics3":
            name = "token_type_ids" if model_type == "gemma3" else "mm_token_type_ids"
            inputs[name] = (input_ids == reference.model.config.image_token_id).long()
        if model_type == "gemma4_unified":  # only `generate` keeps its full-attention layers causal
            embeddings = reference.model.get_input_embeddings()(input_ids)
            inputs["attention_mask"] = reference.model.create_masks_for_generate(
                reference.model.config, embeddings, None, None, None, inputs[name], is_first_iteration=True
            )
    reference.model.base_model.rope_deltas = None  # Qwen keeps the previous call's
    logits = reference.model(input_ids=input_ids, use_cache=False, **inputs).logits[0, -len(completion.token_ids) :]
    top_token_ids = torch.tensor([logprob.top_token_ids for logprob in completion.logprobs])
    actual = torch.tensor([logprob.top_logprobs for logprob in completion.logprobs])
    torch.testing.assert_close(actual, logits.log_softmax(1).gather(1, top_token_ids), atol=atol, rtol=0)
