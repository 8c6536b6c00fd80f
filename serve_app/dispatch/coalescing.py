"""Request coalescing: identical in-flight requests share one generation, within and across ingress replicas."""

import asyncio
from contextlib import closing
from typing import NamedTuple

from msgspec import msgpack

from actors.common.ipc import SocketEndpoint, connect_dealer_socket
from actors.errors import RequestError
from actors.protocol.request import SequenceOutput
from serve_app.dispatch.generation import Generation, OutputSubscriber
from serve_app.dispatch.output_receiver import OutputReceiver, PeerRequest, StopChoiceRequest, SubscribeRequest

HEARTBEAT_INTERVAL_S = 0.25
HEARTBEAT_TIMEOUT_MS = 2000

# From the leader to a follower. An empty list is a heartbeat, and None means that the generation is unavailable.
RelayMessage = list[SequenceOutput] | None

_decode_relay_message = msgpack.Decoder(RelayMessage).decode


class _Relay(NamedTuple):
    subscriber: OutputSubscriber
    task: asyncio.Task[None]


class RequestCoalescer:
    """The leader is the ingress replica that runs a generation. Followers are replicas to which it relays outputs."""

    def __init__(self, receiver: OutputReceiver) -> None:
        self._receiver = receiver
        self._generations: dict[bytes, Generation] = {}  # by cache key
        self._relays: dict[bytes, _Relay] = {}  # by the follower's ZeroMQ identity

    def register_generation(self, cache_key: bytes, generation: Generation) -> None:
        self._generations[cache_key] = generation

    def remove_generation(self, cache_key: bytes, generation: Generation) -> None:
        """Remove `generation`, unless a newer one has replaced it under `cache_key`."""
        if self._generations.get(cache_key) is generation:
            del self._generations[cache_key]

    def subscribe_local(self, cache_key: bytes) -> OutputSubscriber | None:
        """Subscribe to this replica's in-flight generation for `cache_key`. Return None if there is none."""
        generation = self._generations.get(cache_key)
        if generation is None or generation.error:
            return None
        return OutputSubscriber(generation, is_coalesced=True)

    async def subscribe_remote(self, generation: Generation, cache_key: bytes, leader: SocketEndpoint) -> None:
        """Append the outputs of `leader` to `generation`, until it completes or `leader` stops relaying."""
        with connect_dealer_socket(self._receiver.context, leader) as socket:
            socket.linger = HEARTBEAT_TIMEOUT_MS  # deliver a final `StopChoiceRequest` after the socket is closed
            await socket.send(msgpack.encode(SubscribeRequest(cache_key)))

            def forward_stop(index: int, num_tokens: int) -> None:
                socket.send(msgpack.encode(StopChoiceRequest(index, num_tokens)))

            generation.on_stop = forward_stop
            try:
                while not generation.completion.done() and await socket.poll(HEARTBEAT_TIMEOUT_MS):
                    outputs = _decode_relay_message(await socket.recv())
                    if outputs is None or not all(map(generation.append_output, outputs)):
                        break
            finally:
                generation.on_stop = None

    def handle_peer_request(self, follower_identity: bytes, request: PeerRequest) -> None:
        if isinstance(request, StopChoiceRequest):
            if relay := self._relays.get(follower_identity):
                relay.subscriber.stop(request.index, request.num_tokens)
            return
        subscriber = self.subscribe_local(request.cache_key)
        if subscriber is None:
            self._receiver.send_message(follower_identity, None)
            return
        task = asyncio.create_task(self._relay_outputs(follower_identity, subscriber))
        self._relays[follower_identity] = _Relay(subscriber, task)
        task.add_done_callback(lambda _: self._relays.pop(follower_identity))

    async def _relay_outputs(self, follower_identity: bytes, subscriber: OutputSubscriber) -> None:
        """Relay until the generation fails or the follower disconnects, which it does after its last output."""
        with closing(subscriber):
            message: RelayMessage = []
            while self._receiver.send_message(follower_identity, message) and message is not None:
                try:
                    message = await asyncio.wait_for(subscriber.read(), HEARTBEAT_INTERVAL_S)
                except TimeoutError:
                    message = []
                except RequestError:
                    message = None
