"""The function that the Engine passes to rank 0, so that the worker package does not import the engine."""

from pathlib import Path
from typing import cast

from actors.common.ipc import SocketEndpoint
from actors.protocol.pooling import PoolingRunner
from actors.protocol.runner import ModelRunner
from actors.settings import ModelSettings


def run_step_loop(
    settings: ModelSettings,
    engine_endpoint: SocketEndpoint,
    runner: ModelRunner,
    tokenizer_directory: Path,
    recoverable_errors: tuple[type[Exception], ...],
) -> None:
    # Deferred, because the Engine's own process imports this module and does not need these.
    from actors.engine.core import EngineCore
    from actors.engine.loop import StepLoop
    from actors.engine.pooling.core import PoolingCore
    from actors.grammar.matcher import GrammarBackend

    if runner.capacity.is_pooling:
        StepLoop(PoolingCore(cast(PoolingRunner, runner), settings), engine_endpoint, recoverable_errors).run()
        return
    grammar_backend = GrammarBackend(tokenizer_directory, runner.capacity.vocab_size)
    StepLoop(EngineCore(runner, settings, grammar_backend), engine_endpoint, recoverable_errors).run()
