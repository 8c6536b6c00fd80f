"""Suspends a function in the middle of its call stack, which a generator cannot do inside transformers' code."""

import sys
import threading
import weakref
from collections.abc import Callable, Generator
from queue import SimpleQueue

_Event = float | BaseException | None  # a yielded value, the function's error, or its return


class CoroutineThread:
    """Runs one function at a time on a thread that alternates with the caller's, so the two never run concurrently.

    The thread is reused, because torch and CUDA's libraries keep caches per thread.
    """

    def __init__(self, name: str) -> None:
        self._functions: SimpleQueue[Callable[[], None] | None] = SimpleQueue()
        self._events: SimpleQueue[_Event] = SimpleQueue()
        self._cancel_flags: SimpleQueue[bool] = SimpleQueue()
        # A daemon thread, so that a suspended function does not block the process's exit.
        threading.Thread(target=_run_functions, args=(self._functions, self._events), name=name, daemon=True).start()
        weakref.finalize(self, self._functions.put, None)

    def run_as_generator(self, function: Callable[[], None]) -> Generator[float]:
        """Yield each value that `function` passes to `yield_value`, and raise any error that it raises."""
        self._functions.put(function)
        while (event := self._events.get()) is not None:
            if isinstance(event, BaseException):
                raise event
            try:
                yield event
            except GeneratorExit:
                if not sys.is_finalizing():  # daemon threads have stopped by then
                    self._cancel_flags.put(True)
                    self._events.get()
                raise
            self._cancel_flags.put(False)

    def yield_value(self, value: float) -> None:
        """Suspend the running function. Raise GeneratorExit in it if its generator is closed."""
        self._events.put(value)
        if self._cancel_flags.get():
            raise GeneratorExit


def _run_functions(functions: SimpleQueue[Callable[[], None] | None], events: SimpleQueue[_Event]) -> None:
    while function := functions.get():
        try:
            function()
            events.put(None)
        except (Exception, GeneratorExit) as error:
            events.put(error)
        del function  # it refers to the `CoroutineThread`, which could otherwise never be collected
