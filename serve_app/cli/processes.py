"""Runs the server in a child process, so that shutdown never waits for Ray and kills every descendant."""

import ctypes
import mmap
import os
import signal
import sys
import threading
import traceback
from collections.abc import Callable
from contextlib import suppress
from typing import NoReturn

import psutil

from actors.errors import ModelLoadError

PR_SET_CHILD_SUBREAPER = 36  # from <linux/prctl.h>
STDERR_FILENO = 2
FORCED_STOP_TIMEOUT_S = 15  # from the second stop signal until the parent kills the server

# The parent forwards the first two stop signals to the child as these bytes.
_DRAIN_COMMAND = b"d"
_FORCED_STOP_COMMAND = b"f"


class _StopHandler:
    """The child's handler for stop signals. `is_set` is in shared memory, so that the parent can read it."""

    def __init__(self) -> None:
        self.callback: Callable[[bool], None] = lambda is_forced: None
        self.is_set = mmap.mmap(-1, 1)


_stop_handler = _StopHandler()


def set_stop_handler(callback: Callable[[bool], None]) -> None:
    """In the child: call `callback(is_forced)` in a thread on the first and on the second stop signal.

    The server exits when either call returns. Without a handler, the first signal kills it.
    """
    _stop_handler.callback = callback
    _stop_handler.is_set[0] = 1


def supervise_child(child_task: Callable[[], None], parent_task: Callable[[], None]) -> NoReturn:
    """Fork, run both tasks concurrently, and exit when the child does. See `set_stop_handler` for stop signals.

    If either process exits, even by SIGKILL, the other one kills all remaining descendants.
    """
    stop_signals = {signal.SIGINT, signal.SIGTERM}
    if signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:  # nohup ignores it
        stop_signals.add(signal.SIGHUP)
    signal.pthread_sigmask(signal.SIG_BLOCK, stop_signals)
    _set_child_subreaper()
    # Only the parent keeps `write_fd` open, so the child reads end-of-file when the parent exits.
    read_fd, write_fd = os.pipe()
    child_pid = os.fork()
    if child_pid == 0:
        os.close(write_fd)
        _run_child(child_task, read_fd)

    commands = iter((_DRAIN_COMMAND, _FORCED_STOP_COMMAND))

    def handle_stop_signal(*_: object) -> None:
        command = next(commands, None)
        if command is None or not _stop_handler.is_set[0]:
            _exit_process_tree(0)
        if command == _FORCED_STOP_COMMAND:
            signal.signal(signal.SIGALRM, handle_stop_signal)
            signal.alarm(FORCED_STOP_TIMEOUT_S)
        os.write(write_fd, command)

    for signal_number in stop_signals:
        signal.signal(signal_number, handle_stop_signal)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, stop_signals)
    _run_or_exit(parent_task)
    _, wait_status = os.waitpid(child_pid, 0)
    exit_code = os.waitstatus_to_exitcode(wait_status)
    if exit_code < 0:
        print(f"headrace: the server was killed by {signal.Signals(-exit_code).name}", file=sys.stderr)
    _exit_process_tree(abs(exit_code))


def wait_for_child_exit(*process_names: str) -> str:
    """Wait until a child in `process_names` exits, and return its name. Reaps other children until then."""
    names_by_pid = {child.pid: child.name() for child in psutil.Process().children() if child.name() in process_names}
    while True:
        pid, _ = os.wait()
        if pid in names_by_pid:
            return names_by_pid[pid]


def _run_child(task: Callable[[], None], parent_pipe_fd: int) -> NoReturn:
    def stop_server(is_forced: bool) -> None:
        _run_or_exit(lambda: _stop_handler.callback(is_forced))
        os._exit(0)  # the parent kills the descendants; here, the main thread would report that as a failure

    def read_parent_commands() -> None:
        while command := os.read(parent_pipe_fd, 1):
            threading.Thread(target=stop_server, args=(command == _FORCED_STOP_COMMAND,), daemon=True).start()
        _exit_process_tree(1)

    # SIGINT and SIGHUP stay blocked: the terminal also sends them to the parent, which handles them.
    signal.pthread_sigmask(signal.SIG_UNBLOCK, {signal.SIGTERM})
    _set_child_subreaper()
    threading.Thread(target=read_parent_commands, daemon=True).start()
    _run_or_exit(task)
    _exit_process_tree(0)


def _run_or_exit(task: Callable[[], None]) -> None:
    """Run `task`. If it raises, print the error and exit with code 1."""
    try:
        task()
    except ModelLoadError as error:
        _exit_process_tree(1, f"headrace: {error}\n")
    except SystemExit:  # raised by Ray's SIGTERM handler
        _exit_process_tree(1)
    except BaseException:
        _exit_process_tree(1, traceback.format_exc())


def _set_child_subreaper() -> None:
    """Reparent orphaned descendants, such as HAProxy, to this process instead of init, so that it can kill them."""
    ctypes.CDLL(None).prctl(PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)


def _exit_process_tree(exit_code: int, message: str = "") -> NoReturn:
    """Kill all descendants, write `message` to stderr, and exit.

    The server has no persistent state, and Ray's graceful shutdown can wait minutes for a model load or a stream.
    """
    while descendants := psutil.Process().children(recursive=True):
        for process in descendants:
            with suppress(psutil.NoSuchProcess):
                process.kill()
        _reap_children()
    with suppress(OSError):
        os.write(STDERR_FILENO, message.encode())
    os._exit(exit_code)


def _reap_children() -> None:
    """Wait for one child to exit, then reap all others that have already exited."""
    with suppress(ChildProcessError):
        pid, _ = os.wait()
        while pid != 0:
            pid, _ = os.waitpid(-1, os.WNOHANG)
