"""A program that loads a tokenizer once, and forks a compiler process for each socket that it receives on stdin.

Its arguments are the model's settings as JSON, and `compile_memory_bytes`.
"""

import contextlib
import gc
import os
import resource
import signal
import socket
import sys
import threading
import traceback

import msgspec
import psutil

from actors.checkpoint import get_tokenizer_directory
from actors.errors import RequestError
from actors.grammar.compiler import compile_grammar
from actors.grammar.fork_protocol import START_MARKER, read_request
from actors.grammar.vocabulary import STACK_BYTES, Vocabulary
from actors.settings import ModelSettings

# The step loop has priority, but a compilation gets a quarter of a core that the loop saturates.
_NICENESS = 5


def _load_vocabulary(model: ModelSettings) -> Vocabulary | RequestError:
    try:
        vocabulary = Vocabulary(get_tokenizer_directory(model))
    except RequestError as error:
        return error
    # Evaluate the cached properties before forking, so that all compiler processes share them.
    _ = vocabulary.quote_token_mask
    _ = vocabulary.sorted_token_bytes
    return vocabulary


def _run_fork_server(model: ModelSettings, memory_limit_bytes: int) -> None:
    vocabulary = _load_vocabulary(model)
    gc.freeze()  # otherwise a child's first garbage collection would copy every page
    os.nice(_NICENESS)
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)  # the kernel reaps the children
    control_socket = socket.socket(fileno=sys.stdin.fileno())
    while True:
        _, descriptors, _, _ = socket.recv_fds(control_socket, bufsize=1, maxfds=1)
        if not descriptors:  # the client has exited
            return
        with socket.socket(fileno=descriptors[0]) as connection:
            if os.fork() == 0:
                try:
                    control_socket.close()
                    _handle_request(connection, vocabulary, memory_limit_bytes)
                finally:
                    os._exit(0)


def _handle_request(connection: socket.socket, vocabulary: Vocabulary | RequestError, memory_limit_bytes: int) -> None:
    connection.sendall(START_MARKER)
    request = read_request(connection.makefile("rb"))
    threading.Thread(target=_exit_on_disconnect, args=(connection,)).start()
    _set_resource_limits(request.cpu_timeout_s, memory_limit_bytes)
    try:
        if isinstance(vocabulary, RequestError):
            raise vocabulary
        response = msgspec.msgpack.encode(compile_grammar(request.spec, vocabulary))
    except RequestError as error:
        response = msgspec.msgpack.encode(error.message)
    except MemoryError:
        return
    except Exception as error:
        traceback.print_tb(error.__traceback__)  # omits the message, which may quote the request
        response = msgspec.msgpack.encode(f"The schema or grammar could not be compiled ({type(error).__name__}).")
    connection.sendall(response)


def _set_resource_limits(cpu_timeout_s: float, memory_limit_bytes: int) -> None:
    """Set limits that the kernel enforces, so that they also apply in native code.

    The timeout is in CPU time, because whether a grammar is accepted must not depend on the machine's load.
    """
    signal.setitimer(signal.ITIMER_PROF, cpu_timeout_s)
    address_space_bytes = psutil.Process().memory_info().vms + memory_limit_bytes
    with contextlib.suppress(ValueError):  # under a lower hard limit, deep grammars are rejected sooner
        resource.setrlimit(resource.RLIMIT_STACK, (STACK_BYTES, STACK_BYTES))
    with contextlib.suppress(ValueError):  # macOS does not support this limit
        resource.setrlimit(resource.RLIMIT_AS, (address_space_bytes, address_space_bytes))


def _exit_on_disconnect(connection: socket.socket) -> None:
    with contextlib.suppress(ConnectionError):
        connection.recv(1)
    os._exit(0)


if __name__ == "__main__":
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C reaches the whole process group, but is meant for the client
    _run_fork_server(ModelSettings.model_validate_json(sys.argv[1]), int(sys.argv[2]))
