"""Image scheduling on a fake runner, whose tokens depend on every image embedding in the context."""

import gc
import random
import weakref
from dataclasses import replace
from zlib import crc32

import numpy as np
import pytest

from actors.errors import RequestError
from actors.multimodal.prompt_format import ImagePromptFormat, TokenGrid
from actors.protocol.request import EngineRequest, ImageInput, SamplingParams, SequenceRequest
from actors.protocol.runner import DrafterSpec
from tests.engine.fake import (
    UNINITIALIZED,
    VOCAB_SIZE,
    EngineHarness,
    FakeRunner,
    generate_greedy_reference,
    make_shared_pool_options,
    make_token_ids,
    parametrize_overlap,
)

IMAGE_TOKEN_ID = VOCAB_SIZE
MAX_IMAGE_TOKENS = 12
NUM_OUTPUT_TOKENS = 6


class FakeFormat(ImagePromptFormat):
    """One token per pixel."""

    default_options = {}  # noqa: RUF012

    def get_token_grid(self, image):
        return TokenGrid(image.height, image.width)

    def expand_placeholder(self, image):
        raise NotImplementedError

    def get_largest_grid(self):
        return TokenGrid(1, MAX_IMAGE_TOKENS)


PROMPT_FORMAT = FakeFormat({"image_token_id": IMAGE_TOKEN_ID}, {})


def make_image(seed):
    rng = random.Random(seed)
    return ImageInput(digest=b"%d" % seed, data=b"pixels", width=rng.randint(1, 4), height=rng.randint(1, 3))


def compute_embeddings(image):
    return [1000 + crc32(image.digest) % 10**6 + index for index in range(image.width * image.height)]


class FakeEncoder:
    prompt_format = PROMPT_FORMAT
    max_image_tokens = MAX_IMAGE_TOKENS
    uses_mrope = False

    def __init__(self, num_cache_rows, is_bidirectional):
        self.num_cache_rows = num_cache_rows
        self.is_bidirectional = is_bidirectional
        self.cache = np.full(num_cache_rows, UNINITIALIZED, np.int32)
        self.encoded_images = []
        self._is_encoding = False

    def preprocess_image(self, image):
        if not image.data:
            raise RequestError("The file is damaged.")
        return image

    def encode_image(self, image, cache_rows):
        assert not self._is_encoding
        self._is_encoding = True
        try:
            self.cache[cache_rows] = UNINITIALIZED
            yield from [0.4] * len(cache_rows)
            self.cache[cache_rows] = compute_embeddings(image)
            self.encoded_images.append(image)
        finally:
            self._is_encoding = False


class FakeVisionRunner(FakeRunner):
    def __init__(self, num_cache_rows=256, is_bidirectional=False, **options):
        super().__init__(**options)
        self.image_encoder = FakeEncoder(num_cache_rows, is_bidirectional)

    def forward(self, batch):
        input_ids = batch.input_ids.copy()
        if batch.image_embedding_indices is not None:
            is_image = batch.image_embedding_indices >= 0  # a draft token may have the image token's id too
            assert (input_ids[is_image] == IMAGE_TOKEN_ID).all()
            input_ids[is_image] = self.image_encoder.cache[batch.image_embedding_indices[is_image]]
            if self.image_encoder.is_bidirectional:
                assert (batch.last_visible_positions < batch.seq_lens.repeat(np.diff(batch.query_start_loc))).all()
        super().forward(replace(batch, input_ids=input_ids))

    def _extend_drafter_cache(self, sequences):
        """A draft model reads the image token's id, not its embedding."""
        super()._extend_drafter_cache([np.minimum(token_ids, IMAGE_TOKEN_ID).tolist() for token_ids in sequences])


class ImageHarness(EngineHarness):
    def __init__(self, runner, **settings):
        super().__init__(runner, **settings)
        self.expected_outputs = {}

    def add_image_request(self, parts, tenant="", n=1):
        """`parts` are lists of token ids, and images. Return the request id."""
        images = [part for part in parts if isinstance(part, ImageInput)]
        context = [value for part in parts for value in (compute_embeddings(part) if part in images else part)]
        prompt = [min(value, IMAGE_TOKEN_ID) for value in context]
        placeholders = PROMPT_FORMAT.find_placeholders(prompt, images, range(len(images)))
        params = SamplingParams(temperature=0, max_tokens=NUM_OUTPUT_TOKENS)
        sequences = [SequenceRequest(prompt, params, index, image_placeholders=placeholders) for index in range(n)]
        request_id = len(self._resumed_counts) + 1
        self._resumed_counts[request_id] = 0
        self.expected_outputs[request_id] = generate_greedy_reference(context, NUM_OUTPUT_TOKENS)
        self.core.add_request(request_id, EngineRequest("request", sequences, tenant, images=images))
        return request_id

    def assert_outputs_match(self, request_ids):
        for request_id in request_ids:
            outputs = [output.token_ids for key, output in self.outputs.items() if key[0] == request_id]
            assert outputs
            assert all(token_ids == self.expected_outputs[request_id] for token_ids in outputs)


@parametrize_overlap
@pytest.mark.parametrize("is_bidirectional", [False, True], ids=["causal", "bidirectional"])
@pytest.mark.parametrize("seed", range(4))
def test_random_image_requests_match_reference_under_scarce_memory(seed, is_bidirectional, supports_overlap):
    rng = random.Random(seed)
    layer_options = rng.choice([{}, {"sliding_window_groups": ((6, 40),)}])
    if not is_bidirectional and seed % 2:
        layer_options = {"num_state_slots": 9}
    runner = FakeVisionRunner(
        num_cache_rows=rng.choice([MAX_IMAGE_TOKENS, 40]),
        is_bidirectional=is_bidirectional,
        num_blocks=30,
        max_model_len=100,
        token_budget=2 * MAX_IMAGE_TOKENS,
        supports_overlap=supports_overlap,
        drafter=DrafterSpec(4, 3, True) if seed > 1 else None,
        **layer_options,
    )
    engine = ImageHarness(runner)
    damaged_image = ImageInput(b"damaged", b"", 2, 2)
    damaged_ids = set()
    aborted_ids = set()
    for _ in range(30):
        parts = []
        for _ in range(rng.randint(1, 4)):
            parts += [make_token_ids(rng.choice([0, 1, 9]), rng.randrange(2)), make_image(rng.randrange(5))]
        is_damaged = rng.random() < 0.1
        parts.append(damaged_image if is_damaged else make_token_ids(rng.randrange(3)))
        request_id = engine.add_image_request(parts, tenant=rng.choice("ab"), n=rng.choice([1, 1, 3]))
        engine.step(rng.randrange(12))
        if rng.random() < 0.15:
            engine.core.abort_request(request_id)
            aborted_ids.add(request_id)
        elif is_damaged:
            damaged_ids.add(request_id)
    engine.run_until_finished()
    assert engine.failures.keys() - aborted_ids == damaged_ids
    engine.assert_outputs_match(engine.expected_outputs.keys() - damaged_ids - aborted_ids)
    cache = engine.core.scheduler.images._cache
    assert cache._num_available_rows == runner.image_encoder.num_cache_rows
    assert not cache._pending


def test_image_inside_prefix_hit_is_not_encoded_after_eviction():
    runner = FakeVisionRunner(num_cache_rows=MAX_IMAGE_TOKENS)
    engine = ImageHarness(runner)
    first_image = ImageInput(b"first", b"pixels", 4, 3)
    second_image = ImageInput(b"second", b"pixels", 4, 3)
    for image in (first_image, second_image, first_image):
        request_id = engine.add_image_request([image, make_token_ids(9)])
        engine.run_until_finished()
        engine.assert_outputs_match([request_id])
    assert runner.image_encoder.encoded_images == [first_image, second_image]


def test_encoder_cache_evicts_least_recently_used_image():
    runner = FakeVisionRunner(num_cache_rows=8)
    engine = ImageHarness(runner, enable_prefix_caching=False)
    for name in (b"a", b"b", b"a", b"c", b"a", b"b"):
        engine.add_image_request([ImageInput(name, b"pixels", 2, 2)])
        engine.run_until_finished()
    assert [image.digest for image in runner.image_encoder.encoded_images] == [b"a", b"b", b"c", b"b"]


def test_many_images_of_one_tenant_do_not_delay_another_tenant():
    runner = FakeVisionRunner()
    engine = ImageHarness(runner)
    engine.add_image_request([make_image(seed) for seed in range(20)], tenant="a")
    engine.step(2)
    engine.add_image_request([make_image(99)], tenant="b")
    engine.run_until_finished()
    assert runner.image_encoder.encoded_images.index(make_image(99)) < 8


@pytest.mark.parametrize("is_aborted", [False, True], ids=["finished", "aborted"])
@pytest.mark.parametrize("options", [{"num_state_slots": 4}, make_shared_pool_options(8, 8)], ids=["slots", "shared"])
def test_recurrent_snapshot_is_kept_while_sequence_waits_for_encoder(options, is_aborted):
    engine = ImageHarness(FakeVisionRunner(**options))
    prefix = make_token_ids(8)
    engine.generate(prefix + make_token_ids(6, seed=1))
    image_encoder = engine.runner.image_encoder
    encode_image = image_encoder.encode_image

    def encode_after_other_requests(*arguments):
        while len(engine.finished_request_ids) < 13:
            yield 1.0
        yield from encode_image(*arguments)

    image_encoder.encode_image = encode_after_other_requests
    request_id = engine.add_image_request([prefix, make_image(0), make_token_ids(3)])
    engine.step()
    # These requests take every slot that is not referenced.
    for seed in range(12):
        engine.add_request(make_token_ids(14, seed=10 + seed), tenant="other", max_tokens=2)
    if is_aborted:
        engine.core.abort_request(request_id)
    engine.run_until_finished()  # asserts that no slot has leaked
    if not is_aborted:
        assert engine.outputs[request_id, 0].num_cached_tokens == len(prefix)
        engine.assert_outputs_match([request_id])


def test_encoder_error_frees_activations_without_garbage_collection():
    runner = FakeVisionRunner()
    engine = ImageHarness(runner)
    references = []

    def fail_encoding(image, cache_rows):
        activations = np.zeros(1)
        references.append(weakref.ref(activations))
        yield 0.1
        error = MemoryError()  # its traceback will refer to this frame, which makes a reference cycle
        raise error

    runner.image_encoder.encode_image = fail_encoding
    request_id = engine.add_image_request([make_image(0)])
    gc.disable()
    try:
        engine.run_until_finished()
        assert [reference() for reference in references] == [None]
    finally:
        gc.enable()
    assert engine.failures[request_id].status == 500


def test_samples_of_one_prompt_share_their_image_list():
    engine = ImageHarness(FakeVisionRunner())
    request_id = engine.add_image_request([make_image(0), make_image(1)], n=3)
    sequences = engine.core._output_processor.requests[request_id].values()
    assert len({id(sequence.images) for sequence in sequences}) == 1
