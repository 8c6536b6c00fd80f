"""Broadcasts each batch and LoRA adapter from rank 0 to the other ranks of a tensor-parallel group."""

import io
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import fields
from typing import Any, cast

import numpy as np
import zmq
from msgspec import Struct, msgpack
from numpy.lib.format import descr_to_dtype, dtype_to_descr

from actors.common.ipc import SocketEndpoint, connect_dealer_socket
from actors.protocol.lora import AdapterFiles
from actors.protocol.pooling import PoolingRunner
from actors.protocol.runner import ForwardBatch, ModelRunner, RankRunner, SamplerOutput, SamplingMetadata

# An adapter is sent in paced chunks, because the batches that follow it on the same socket would wait for all of it.
_ADAPTER_CHUNK_BYTES = 256 << 10
_ADAPTER_CHUNK_INTERVAL_S = 0.002


class _SerializedArray(Struct, array_like=True):
    dtype: Any  # a string, or the fields of a structured dtype
    shape: tuple[int, ...]
    data: bytearray  # writable, as torch.from_numpy requires


_BATCH_FIELD_NAMES = [field.name for field in fields(ForwardBatch)]
_batch_decoder = msgpack.Decoder(dict[str, _SerializedArray | None])


def serialize_batch(batch: ForwardBatch) -> bytes:
    """Encode every field of `batch` by name, with its dtype and shape."""
    arrays: dict[str, _SerializedArray | None] = {}
    for name in _BATCH_FIELD_NAMES:
        array = getattr(batch, name)
        arrays[name] = None
        if array is not None:
            arrays[name] = _SerializedArray(dtype_to_descr(array.dtype), array.shape, array.tobytes())
    return msgpack.encode(arrays)


def deserialize_batch(message: bytes) -> ForwardBatch:
    arrays: dict = {}
    for name, array in _batch_decoder.decode(message).items():
        arrays[name] = (
            None if array is None else np.frombuffer(array.data, descr_to_dtype(array.dtype)).reshape(array.shape)
        )
    return ForwardBatch(**arrays)


class BroadcastingRunner:
    """The runner of rank 0. It sends each batch to the other ranks before its own forward pass."""

    def __init__(self, runner: ModelRunner, follower_endpoints: list[SocketEndpoint]) -> None:
        self.capacity = runner.capacity
        self.image_encoder = runner.image_encoder
        self._runner = runner
        self._follower_sockets = [
            connect_dealer_socket(zmq.Context.instance(), endpoint) for endpoint in follower_endpoints
        ]
        self._send_lock = threading.Lock()
        self._adapter_executor = ThreadPoolExecutor(1, "broadcast adapter")

    def forward(self, batch: ForwardBatch) -> None:
        self._send_frames([serialize_batch(batch)])
        self._runner.forward(batch)

    def load_adapter(self, slot: int, files: AdapterFiles) -> Future[None]:
        return self._adapter_executor.submit(self._broadcast_adapter, slot, files)

    def sample(self, sampling_metadata: SamplingMetadata) -> Callable[[], SamplerOutput]:
        return self._runner.sample(sampling_metadata)

    def pool(self) -> Callable[[], np.ndarray]:
        return cast(PoolingRunner, self._runner).pool()

    def _send_frames(self, frames: list[bytes]) -> None:
        with self._send_lock:
            for socket in self._follower_sockets:
                socket.send_multipart(frames)

    def _broadcast_adapter(self, slot: int, files: AdapterFiles) -> None:
        for start in range(0, len(files.weights), _ADAPTER_CHUNK_BYTES):
            self._send_frames([b"adapter chunk", files.weights[start : start + _ADAPTER_CHUNK_BYTES]])
            time.sleep(_ADAPTER_CHUNK_INTERVAL_S)
        self._send_frames([b"load adapter", b"%d" % slot, files.config])
        self._runner.load_adapter(slot, files).result()


def run_follower_loop(runner: RankRunner, socket: zmq.Socket) -> None:
    adapter_weights = io.BytesIO()
    while True:
        match socket.recv_multipart()[1:]:
            case [message]:
                runner.execute_follower_step(deserialize_batch(message))
            case [b"adapter chunk", chunk]:
                adapter_weights.write(chunk)
            case [b"load adapter", slot, config]:
                runner.load_adapter(int(slot), AdapterFiles(config, adapter_weights.getvalue()))
                adapter_weights = io.BytesIO()
