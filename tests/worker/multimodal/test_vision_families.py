"""Each vision family in the engine, against transformers."""

import dataclasses
from functools import cache, partial

import numpy as np
import pytest
import torch
from msgspec.structs import replace

from actors.engine.core import EngineCore
from actors.errors import ModelLoadError, RequestError
from actors.multimodal.prompt_format import load_image_prompt_format
from actors.protocol.request import TokenLogprob
from actors.worker import load_plan
from actors.worker.kernels.cuda.backend import CudaBackend
from actors.worker.kernels.reference import ReferenceBackend
from actors.worker.multimodal.vision_encoder import VisionEncoder
from tests.worker.checkpoints import edit_tensors
from tests.worker.drafters.checkpoints import add_mtp_head
from tests.worker.multimodal.vision_models import (
    VISION_MODELS,
    Completion,
    assert_matches_transformers,
    build_request,
    draw_noise,
    make_image_input,
    make_text,
    run_request_on_ranks,
    run_requests,
    save_vision_model,
)
from tests.worker.ranks import run_on_ranks
from tests.worker.runner_utils import make_runner, make_settings

DEFAULT_SETTINGS = {"kv_cache_memory_bytes": 2**22, "max_num_batched_tokens": 64}
SIMPLE_PROMPT = [make_text(0, 5), draw_noise(0), make_text(1, 3)]


@pytest.fixture(scope="module")
def get_reference(tmp_path_factory):
    return cache(lambda name: save_vision_model(tmp_path_factory.mktemp("vision"), name))


class Engine:
    """An engine core that records each batch, and each image that it preprocesses."""

    def __init__(self, reference, backend_class=None, **settings):
        settings = DEFAULT_SETTINGS | settings
        self.reference = reference
        self.runner = make_runner(reference.directory, backend_class, **settings)
        # So that the draft budget always finds drafts worthwhile.
        self.runner.capacity = dataclasses.replace(self.runner.capacity, memory_bound_token_count=256)
        self.core = EngineCore(self.runner, make_settings(reference.directory, **settings))
        self.encoder = self.runner.image_encoder
        self.batches = record_arguments(self.runner, "forward")
        self.preprocessed_images = record_arguments(self.encoder, "preprocess_image")

    def build_request(self, parts, **options):
        return build_request(self.encoder.prompt_format, parts, **options)

    def run_and_compare(self, *prompts, atol=2e-4, **options):
        requests = [self.build_request(parts, **options) for parts in prompts]
        completions = run_requests(self.core, requests)
        for parts, request, completion in zip(prompts, requests, completions, strict=True):
            assert_matches_transformers(self.reference, parts, request, completion, atol)
        return completions


def record_arguments(instance, method_name):
    arguments = []
    method = getattr(instance, method_name)

    def call_method(argument):
        arguments.append(argument)
        return method(argument)

    setattr(instance, method_name, call_method)
    return arguments


@pytest.mark.parametrize("name", VISION_MODELS)
def test_family_matches_transformers_with_prefix_hits_before_inside_and_after_image(get_reference, name):
    engine = Engine(get_reference(name))
    block_size = engine.runner.capacity.block_size
    image = draw_noise(1)
    (placeholder,) = engine.build_request([image]).sequences[0].image_placeholders
    # The image ends 4 tokens after a block boundary.
    prefix = make_text(2, block_size + 6 + (-2 - placeholder.end) % block_size)
    start = len(prefix) + placeholder.start
    end = len(prefix) + placeholder.end
    long_prompt = [prefix, image, make_text(4, block_size + 3)]
    prompts = [
        [prefix],
        [prefix, image, make_text(3, 3)],
        long_prompt,
        [*long_prompt, draw_noise(2, width=3, height=30), draw_noise(3, width=30, height=3), make_text(5, 2)],
    ]
    _, before, inside, after = [engine.run_and_compare(parts)[0].num_cached_tokens for parts in prompts]
    assert 0 < before < start < inside < end < after
    assert len(engine.preprocessed_images) == 3


@pytest.mark.parametrize("name", ["idefics3", "qwen3.5", "qwen3-vl", "gemma 3", "gemma 4"])
def test_family_matches_transformers_with_chunks_that_end_anywhere(get_reference, name):
    engine = Engine(get_reference(name), ReferenceBackend, max_num_batched_tokens=11, enable_prefix_caching=False)
    parts = [make_text(0, 150), draw_noise(1), make_text(1, 14), draw_noise(2, width=20, height=35), make_text(2, 25)]
    engine.run_and_compare(parts)
    chunk_ends = [batch.seq_lens.item() for batch in engine.batches]
    first, second = engine.build_request(parts).sequences[0].image_placeholders
    assert any(end < first.start for end in chunk_ends)
    assert any(first.end <= end <= second.start for end in chunk_ends)
    assert any(first.start < end < first.end for end in chunk_ends) != engine.encoder.is_bidirectional


@pytest.mark.parametrize("name", ["qwen3.5", "qwen3-vl", "gemma 4"])
def test_batch_of_text_and_images_matches_transformers(get_reference, name):
    engine = Engine(get_reference(name), max_num_batched_tokens=24)
    prompts = [
        [make_text(seed, 3 + seed), draw_noise(seed % 3, 20 + 9 * (seed % 3)), make_text(0, 2)] for seed in range(5)
    ]
    engine.run_and_compare([make_text(9, 40)], *prompts, max_tokens=8)
    assert len(engine.preprocessed_images) == 3


@pytest.mark.parametrize(
    "name",
    ["qwen3-vl", pytest.param("qwen3.5", marks=pytest.mark.slow), pytest.param("gemma 3", marks=pytest.mark.slow)],
)
@pytest.mark.usefixtures("triton_interpreter")
def test_cuda_backend_matches_transformers(get_reference, name):
    device = "cuda" if torch.cuda.is_available() else "cpu"
    engine = Engine(get_reference(name), CudaBackend, device=device, max_model_len=64, max_num_seqs=1)
    engine.run_and_compare([make_text(0, 2), draw_noise(0, 24, 16), make_text(1, 1)], max_tokens=2, atol=5e-3)


@pytest.mark.parametrize("name", ["idefics3", "qwen3.5", "gemma 3"])
def test_requests_that_differ_only_in_pixels_share_no_block(get_reference, name):
    engine = Engine(get_reference(name))
    image = draw_noise(0)
    other_image = image.copy()
    other_image.putpixel((43, 26), (0, 0, 0))
    cached_counts = [
        engine.run_and_compare([each_image, make_text(0, 80)])[0].num_cached_tokens
        for each_image in (image, other_image, image)
    ]
    assert cached_counts[:2] == [0, 0]
    assert cached_counts[2] > 64


def test_encoder_cache_is_not_shared_between_tenants(get_reference):
    engine = Engine(get_reference("idefics3"), enable_prefix_caching=False)
    for tenant, expected_count in (("a", 1), ("a", 1), ("b", 2)):
        engine.run_and_compare(SIMPLE_PROMPT, tenant=tenant)
        assert len(engine.preprocessed_images) == expected_count


@pytest.mark.parametrize("name", ["qwen3-vl", "gemma 3"])
def test_preempted_sequence_matches_transformers(get_reference, name):
    engine = Engine(get_reference(name), enable_prefix_caching=False)
    num_steps = 0
    step = engine.core.step

    def preempt_and_step():
        nonlocal num_steps
        if len(engine.batches) > num_steps:
            num_steps = len(engine.batches)
            if num_steps in (1, 5):  # in the prefill, then in the decode
                engine.core.scheduler.preempt_sequence(*engine.core.scheduler.table.sequences.values())
        return step()

    engine.core.step = preempt_and_step
    engine.run_and_compare(SIMPLE_PROMPT, max_tokens=10)
    assert engine.core.pop_iteration_stats().num_preemptions == 2


def test_draft_tokens_after_image_match_transformers(get_reference):
    engine = Engine(get_reference("qwen3-vl"))
    engine.run_and_compare([draw_noise(0), [7] * 12], max_tokens=24, logit_bias={7: 100.0})
    assert engine.core.pop_iteration_stats().num_accepted_tokens > 0


def test_mtp_drafts_after_image_match_transformers(tmp_path):
    reference = save_vision_model(tmp_path, "qwen3.5")
    add_mtp_head(tmp_path, "model.language_model.layers.1.")
    engine = Engine(reference, speculative_config={"method": "mtp"}, max_num_batched_tokens=16)
    engine.run_and_compare(SIMPLE_PROMPT, max_tokens=24)
    assert engine.core.pop_iteration_stats().num_draft_tokens > 0


def test_quantized_model_stays_close_to_transformers(get_reference):
    Engine(get_reference("qwen3-vl"), quantization="int8", dtype="bfloat16").run_and_compare(SIMPLE_PROMPT, atol=0.15)


@pytest.mark.slow
def test_two_ranks_match_transformers(get_reference, tmp_path):
    requests = {}
    cases = {}
    for name in ("idefics3", "qwen3.5", "qwen3-vl moe", "gemma 3", "gemma 4 e2b"):
        directory = get_reference(name).directory
        requests[name] = build_request(load_image_prompt_format(make_settings(directory)), SIMPLE_PROMPT)
        cases[name] = (partial(run_request_on_ranks, requests[name]), directory, {"backend_class": None})
    for name, (token_ids, logprobs, _) in run_on_ranks(2, tmp_path, cases).items():
        completion = Completion(token_ids, [TokenLogprob(*logprob) for logprob in logprobs], 0)
        assert_matches_transformers(get_reference(name), SIMPLE_PROMPT, requests[name], completion)


def test_text_stream_decodes_while_image_is_encoded(get_reference):
    engine = Engine(get_reference("idefics3"), max_num_batched_tokens=16, speculation=False)
    requests = [engine.build_request([make_text(0, 4)], max_tokens=400), engine.build_request(SIMPLE_PROMPT)]
    batch_counts = []
    encode_image = engine.encoder.encode_image

    def record_progress(*arguments):
        batch_counts.append(len(engine.batches))
        yield from encode_image(*arguments)
        batch_counts.append(len(engine.batches))

    engine.encoder.encode_image = record_progress
    run_requests(engine.core, requests)
    assert np.diff(batch_counts).item() >= 10


def test_damaged_image_fails_only_its_request(get_reference):
    engine = Engine(get_reference("idefics3"))
    request = engine.build_request(SIMPLE_PROMPT)
    (image,) = request.images
    damaged_request = replace(request, images=[replace(image, data=image.data[:200], digest=b"damaged")])
    error, completion = run_requests(engine.core, [damaged_request, request])
    assert isinstance(error, RequestError)
    assert error.status == 400
    assert_matches_transformers(engine.reference, SIMPLE_PROMPT, request, completion)


def test_abort_during_encoding_leaves_encoder_usable(get_reference):
    engine = Engine(get_reference("idefics3"), max_num_batched_tokens=16)
    reports = record_arguments(engine.encoder._thread, "yield_value")
    engine.core.add_request(99, engine.build_request(SIMPLE_PROMPT))
    while not reports:
        engine.core.step()
    engine.core.abort_request(99)
    engine.run_and_compare(SIMPLE_PROMPT)
    assert len(engine.preprocessed_images) == 2


@pytest.mark.parametrize("name", ["idefics3", "qwen3.5", "gemma 3", "gemma 4", "gemma 4 unified"])
def test_prompt_format_predicts_processor_token_count(get_reference, name):
    engine = Engine(get_reference(name), ReferenceBackend)
    rng = np.random.default_rng(0)
    sizes = [(1, 1), (3, 3), (1, 150), (150, 1), (48, 48), (33, 32), *rng.integers(1, 200, (6, 2)).tolist()]
    for index, (width, height) in enumerate(sizes):
        image = make_image_input(draw_noise(0, width, height), "low" if index % 3 == 2 else "high")
        num_tokens = engine.encoder.prompt_format.get_token_grid(image).num_tokens
        assert num_tokens <= engine.encoder.max_image_tokens
        # The encoder raises unless it has one row for each embedding.
        used_budget = sum(engine.encoder.encode_image(engine.encoder.preprocess_image(image), np.arange(num_tokens)))
        assert used_budget > 0


def test_size_option_overrides_one_bound(get_reference):
    settings = make_settings(get_reference("qwen3-vl").directory, mm_processor_kwargs={"size": {"longest_edge": 1024}})
    options = load_image_prompt_format(settings).get_processor_options("high")
    assert options == {"size": {"shortest_edge": 256, "longest_edge": 1024}}


@pytest.mark.parametrize("settings", [{"language_model_only": True}, {"model_impl": "transformers"}], ids=str)
def test_text_only_setting_loads_no_encoder(get_reference, settings):
    reference = get_reference("idefics3")
    request = build_request(load_image_prompt_format(make_settings(reference.directory)), SIMPLE_PROMPT)
    runner = make_runner(reference.directory, **settings)
    (error,) = run_requests(EngineCore(runner, make_settings(reference.directory)), [request])
    assert runner.image_encoder is None
    assert error.status == 400
    assert "does not accept images" in error.message


def test_checkpoint_without_vision_weights_serves_text(tmp_path):
    save_vision_model(tmp_path, "qwen3.5")
    edit_tensors(tmp_path, lambda tensors: [tensors.pop(name) for name in list(tensors) if "visual" in name])
    assert make_runner(tmp_path).image_encoder is None


def test_checkpoint_with_missing_vision_tensor_is_rejected(tmp_path):
    save_vision_model(tmp_path, "qwen3.5")
    edit_tensors(tmp_path, lambda tensors: tensors.pop(next(name for name in tensors if "merger.norm" in name)))
    with pytest.raises(ModelLoadError, match=r"lacks the tensor.*language_model_only"):
        make_runner(tmp_path)


def test_dummy_weights_include_encoder(get_reference):
    assert isinstance(make_runner(get_reference("gemma 3").directory, load_format="dummy").image_encoder, VisionEncoder)


def test_qwen3_vl_moe_loads_transposed_experts(tmp_path):
    reference = save_vision_model(tmp_path, "qwen3-vl moe")

    def store_as_published(tensors):
        for name, parameter in reference.model.named_parameters():
            if ".experts." in name:
                assert name in tensors
                tensors[name] = parameter.mT

    edit_tensors(tmp_path, store_as_published)
    Engine(reference).run_and_compare(SIMPLE_PROMPT)


def test_memory_estimate_includes_encoder(get_reference):
    directory = get_reference("qwen3-vl").directory
    estimate = load_plan.estimate_memory(make_settings(directory))
    text_estimate = load_plan.estimate_memory(make_settings(directory, language_model_only=True))
    tower_bytes = sum(parameter.nbytes for parameter in get_reference("qwen3-vl").model.model.visual.parameters())
    assert estimate.weight_bytes == text_estimate.weight_bytes + tower_bytes
    assert estimate.encoder_bytes > text_estimate.encoder_bytes == 0


def test_scarce_memory_limits_image_size(get_reference, monkeypatch):
    monkeypatch.setattr(load_plan, "get_available_memory", lambda *_: 64 * 2**20)
    engine = Engine(
        get_reference("qwen3-vl"),
        mm_processor_kwargs={"max_pixels": 2**20},
        hf_overrides={"text_config": {"max_position_embeddings": 4096}},
    )
    (error,) = run_requests(engine.core, [engine.build_request([draw_noise(0, 400, 400)])])
    assert "400x400 pixels has 2500 tokens" in error.message
    engine.run_and_compare([draw_noise(0, 32, 32)])
