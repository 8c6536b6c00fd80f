"""Model runners that are slow enough to interrupt mid-generation, and the application builders that use them."""

import os
import time
from pathlib import Path

from actors.worker.worker import RunnerSpec
from serve_app.app import build_app

STEP_DELAY_S = 0.02
# A prompt that starts with one of these special tokens triggers the fault. No text prompt contains them.
OUT_OF_MEMORY_TOKEN_ID = 11
CRASH_TOKEN_ID = 12
LOAD_BLOCKER_NAME = "block-load"  # the fake runner does not load while the model directory has this file


def create_slow_model_runner(settings, rank, num_threads):
    from actors.worker.model_runner import TorchModelRunner

    class SlowRunner(TorchModelRunner):
        def forward(self, batch):
            time.sleep(STEP_DELAY_S)
            first_token_ids = batch.input_ids[batch.positions == 0]
            if OUT_OF_MEMORY_TOKEN_ID in first_token_ids:
                raise MemoryError
            if CRASH_TOKEN_ID in first_token_ids:
                os._exit(1)
            super().forward(batch)

    return SlowRunner(settings, rank, num_threads)


def create_slow_fake_runner(settings, rank, num_threads):
    """Return a runner that needs no torch and no GPU. Its tokens depend only on the seed and the position."""
    from benchmarks.harness.fake_runner import NoOpRunner

    class SlowRunner(NoOpRunner):
        def forward(self, batch):
            time.sleep(STEP_DELAY_S)

    while Path(settings.model, LOAD_BLOCKER_NAME).exists():
        time.sleep(STEP_DELAY_S)
    return SlowRunner(settings, vocab_size=4096)


def build_slow_model_app(args):
    return build_app(args, RunnerSpec("tests.cluster.runners:create_slow_model_runner"))


def build_slow_fake_app(args):
    return build_app(args, RunnerSpec("tests.cluster.runners:create_slow_fake_runner", loads_model=False))
