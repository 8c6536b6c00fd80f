"""The socket on which an ingress replica receives engine outputs, and subscriptions from other ingress replicas."""

from collections.abc import Callable
from dataclasses import dataclass

import zmq.asyncio
from msgspec import Struct, msgpack

from actors.common.ipc import bind_router_socket
from actors.protocol.engine import EngineOutputs, FinishSequence
from serve_app.dispatch.generation import Generation


class SubscribeRequest(Struct, tag=True):
    """Requests the outputs of the in-flight generation that has `cache_key`."""

    cache_key: bytes


class StopChoiceRequest(Struct, tag=True):
    """Calls `stop_choice` on the generation to which the sender is subscribed."""

    index: int
    num_tokens: int


PeerRequest = SubscribeRequest | StopChoiceRequest


@dataclass(slots=True)
class PendingAttempt:
    """The destination of one attempt's outputs."""

    generation: Generation
    choice_indices: list[int]  # maps the attempt's sequence index to the generation's choice index
    on_missing_tokens: Callable[[], object]
    engine_identity: bytes | None = None  # the engine's ZeroMQ identity; None until the first output


class OutputReceiver:
    def __init__(self, host: str) -> None:
        self.context = zmq.asyncio.Context.instance()
        self._socket, self.endpoint = bind_router_socket(self.context, host)
        self._socket.router_mandatory = True  # a send to a disconnected peer raises an error
        self.pending_attempts: dict[int, PendingAttempt] = {}  # by attempt id

    async def run_receive_loop(self, on_peer_request: Callable[[bytes, PeerRequest], None]) -> None:
        decode = msgpack.Decoder(EngineOutputs | PeerRequest).decode
        while True:
            identity, payload = await self._socket.recv_multipart()
            message = decode(payload)
            if isinstance(message, EngineOutputs):
                self._route_outputs(identity, message)
            else:
                on_peer_request(identity, message)

    def send_message(self, identity: bytes, message: object) -> bool:
        """Return False if the peer has disconnected. Never blocks, as the socket has no high-water mark."""
        try:
            self._socket.send_multipart([identity, msgpack.encode(message)], zmq.DONTWAIT).result()
        except zmq.ZMQError:
            return False
        return True

    def finish_sequence(self, attempt_id: int, choice_index: int) -> None:
        """Tell the engine to stop generating `choice_index`. Does nothing before the attempt's first output."""
        attempt = self.pending_attempts.get(attempt_id)
        if attempt and attempt.engine_identity and choice_index in attempt.choice_indices:
            sequence_index = attempt.choice_indices.index(choice_index)
            self.send_message(attempt.engine_identity, FinishSequence(attempt_id, sequence_index))

    def _route_outputs(self, engine_identity: bytes, message: EngineOutputs) -> None:
        get_attempt = self.pending_attempts.get
        for attempt_id, output in message.outputs:
            attempt = get_attempt(attempt_id)
            if attempt is None:
                continue
            attempt.engine_identity = engine_identity
            output.index = attempt.choice_indices[output.index]
            if output.index not in attempt.generation.unfinished_indices:
                # The choice may have been stopped before `engine_identity` was known.
                self.finish_sequence(attempt_id, output.index)
            elif not attempt.generation.append_output(output):
                attempt.on_missing_tokens()
        for attempt_id, error in message.failures:
            if attempt := get_attempt(attempt_id):
                attempt.generation.fail(error)
