"""A runner that takes images and needs no torch, and the application builder that uses it."""

import os
import time
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import numpy as np

from actors.multimodal.image_decoding import decode_image
from actors.multimodal.prompt_format import load_image_prompt_format
from actors.protocol.runner import SamplerOutput
from actors.worker.worker import RunnerSpec
from benchmarks.harness.fake_runner import NoOpRunner, get_word_tokens, load_tokenizer
from serve_app.app import build_app
from tests.cluster.runners import STEP_DELAY_S

CRASH_FILE_NAME = "crash"  # in the model's directory. The next rank that runs a step deletes it and exits


class PixelEncoder:
    """Every embedding of an image is the red value of its first pixel."""

    max_image_tokens = 64
    num_cache_rows = 256
    uses_mrope = False
    is_bidirectional = False

    def __init__(self, settings):
        self.prompt_format = load_image_prompt_format(settings)
        self.cache = np.zeros(self.num_cache_rows, np.int32)

    def preprocess_image(self, image):
        red, _, _ = decode_image(image.data).getpixel((0, 0))
        return red

    def encode_image(self, red, cache_rows):
        self.cache[cache_rows] = red
        yield 1.0


class ImageRunner(NoOpRunner):
    """The token at `position` is the word at index `red + position` of `get_word_tokens`.

    It runs one sequence at a time, and needs prefix caching and speculation to be disabled.
    """

    def __init__(self, settings, rank, num_threads):
        super().__init__(settings, load_tokenizer(settings).get_vocab_size())
        self.capacity = replace(self.capacity, supports_overlap=False)
        self.image_encoder = PixelEncoder(settings)
        self._word_token_ids = np.array(list(get_word_tokens(settings).values()), np.int32)
        self._crash_path = Path(settings.model) / CRASH_FILE_NAME

    def forward(self, batch):
        time.sleep(STEP_DELAY_S)
        with suppress(FileNotFoundError):
            self._crash_path.unlink()
            os._exit(1)
        if batch.positions[0] == 0:
            self._red = 0
        if batch.image_embedding_indices is not None:
            self._red = self.image_encoder.cache[batch.image_embedding_indices.max()]
        self._token_ids = self._word_token_ids[self._red + batch.positions[batch.logits_indices] + 1]

    def sample(self, metadata):
        output = SamplerOutput(self._token_ids, None, None)
        return lambda: output


def build_image_app(args):
    return build_app(args, RunnerSpec("tests.cluster.image_runner:ImageRunner", loads_model=False))
