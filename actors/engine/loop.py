"""The step loop of rank 0: receives requests from its Engine, steps, and sends tokens to the ingress replicas."""

import time
from collections import Counter, defaultdict

import zmq
from msgspec import msgpack

from actors.common.ipc import SocketEndpoint, connect_dealer_socket
from actors.common.logging import logger
from actors.engine.core import EngineCore
from actors.engine.pooling.core import PoolingCore
from actors.errors import RequestError
from actors.protocol.engine import AbortRequest, EngineHeartbeat, EngineOutputs, FinishSequence, RequestAttempt

HEARTBEAT_INTERVAL_S = 0.25
IDLE_SOCKET_TIMEOUT_S = 60
BLOCKED_POLL_TIMEOUT_MS = 1

_decode = msgpack.Decoder(RequestAttempt | AbortRequest | FinishSequence).decode
_encode = msgpack.Encoder().encode


class StepLoop:
    def __init__(
        self,
        core: EngineCore | PoolingCore,
        engine_endpoint: SocketEndpoint,
        recoverable_errors: tuple[type[Exception], ...],
    ) -> None:
        """One of `recoverable_errors` fails the requests of its step. Any other error ends the loop and the replica."""
        self._core = core
        self._recoverable_errors = recoverable_errors
        self._poller = zmq.Poller()
        self._engine_socket = self._connect_socket(engine_endpoint)
        self._ingress_sockets: dict[SocketEndpoint, zmq.Socket] = {}
        self._last_use_times: dict[SocketEndpoint, float] = {}
        self._request_counts: Counter[SocketEndpoint] = Counter()
        self._output_endpoints: dict[int, SocketEndpoint] = {}  # by request id
        self._next_heartbeat_time = 0.0

    def run(self) -> None:
        while True:
            self.run_iteration()

    def run_iteration(self) -> None:
        try:
            has_stepped = self._core.step()
        except self._recoverable_errors as error:
            logger.error("A step ran out of memory, and its requests have failed: %s", error)
            self._core.abort_step(RequestError("The model ran out of memory while running this request.", 500))
            has_stepped = True
        self._send_outputs()
        if has_stepped:
            timeout_ms = 0
        elif self._core.has_unfinished_requests():
            timeout_ms = BLOCKED_POLL_TIMEOUT_MS  # a background thread is preparing a matcher, a mask or an adapter
        else:
            timeout_ms = int(HEARTBEAT_INTERVAL_S * 1000)
        self._receive_messages(timeout_ms)

    def _receive_messages(self, timeout_ms: int) -> None:
        while ready_sockets := self._poller.poll(timeout_ms):
            timeout_ms = 0
            for socket, _ in ready_sockets:
                match _decode(socket.recv()):
                    case RequestAttempt() as attempt:
                        self._add_request(attempt)
                    case AbortRequest(request_id):
                        self._core.abort_request(request_id)
                    case FinishSequence(request_id, index):
                        self._core.finish_sequence(request_id, index)

    def _add_request(self, attempt: RequestAttempt) -> None:
        endpoint = attempt.output_endpoint
        if endpoint not in self._ingress_sockets:
            self._ingress_sockets[endpoint] = self._connect_socket(endpoint)
        self._output_endpoints[attempt.attempt_id] = endpoint
        self._request_counts[endpoint] += 1
        self._core.add_request(attempt.attempt_id, attempt.request)

    def _send_outputs(self) -> None:
        outputs, finished_request_ids = self._core.pop_outputs()
        for endpoint, ingress_outputs in self._group_by_ingress(outputs).items():
            self._ingress_sockets[endpoint].send(_encode(ingress_outputs))
        now = time.monotonic()
        for request_id in finished_request_ids:
            endpoint = self._output_endpoints.pop(request_id)
            self._request_counts[endpoint] -= 1
            self._last_use_times[endpoint] = now
        if finished_request_ids or now >= self._next_heartbeat_time:
            heartbeat = EngineHeartbeat(
                finished_request_ids, self._core.get_scheduler_stats(), self._core.pop_iteration_stats()
            )
            self._engine_socket.send(_encode(heartbeat))
            self._next_heartbeat_time = now + HEARTBEAT_INTERVAL_S
            self._close_idle_sockets(now)

    def _group_by_ingress(self, outputs: EngineOutputs) -> dict[SocketEndpoint, EngineOutputs]:
        if not outputs.outputs and not outputs.failures:
            return {}
        if len(self._ingress_sockets) == 1:
            return dict.fromkeys(self._ingress_sockets, outputs)
        groups: dict[SocketEndpoint, EngineOutputs] = defaultdict(EngineOutputs)
        for request_id, output in outputs.outputs:
            groups[self._output_endpoints[request_id]].outputs.append((request_id, output))
        for request_id, error in outputs.failures:
            groups[self._output_endpoints[request_id]].failures.append((request_id, error))
        return groups

    def _close_idle_sockets(self, now: float) -> None:
        for endpoint, last_use_time in list(self._last_use_times.items()):
            if now - last_use_time > IDLE_SOCKET_TIMEOUT_S and self._request_counts[endpoint] == 0:
                del self._last_use_times[endpoint]
                del self._request_counts[endpoint]
                socket = self._ingress_sockets.pop(endpoint)
                self._poller.unregister(socket)
                socket.close()

    def _connect_socket(self, endpoint: SocketEndpoint) -> zmq.Socket:
        socket = connect_dealer_socket(zmq.Context.instance(), endpoint)
        self._poller.register(socket, zmq.POLLIN)
        return socket
