"""The messages between the fork client and a compiler process.

The client sends a length-prefixed `CompileRequest`. The process sends `START_MARKER` at once, and then a
`CompiledGrammar` or an error message as msgpack. If it exceeds a limit, it exits after the marker.
Closing the socket cancels it.
"""

from typing import BinaryIO

import msgspec

from actors.protocol.request import GrammarSpec

START_MARKER = b"."  # distinguishes a compiler process that was killed from a fork server that was
_LENGTH_PREFIX_BYTES = 8


class CompileRequest(msgspec.Struct, array_like=True):
    spec: GrammarSpec
    cpu_timeout_s: float


def encode_request(request: CompileRequest) -> bytes:
    payload = msgspec.msgpack.encode(request)
    return len(payload).to_bytes(_LENGTH_PREFIX_BYTES) + payload


def read_request(stream: BinaryIO) -> CompileRequest:
    payload_size = int.from_bytes(stream.read(_LENGTH_PREFIX_BYTES))
    return msgspec.msgpack.decode(stream.read(payload_size), type=CompileRequest)
