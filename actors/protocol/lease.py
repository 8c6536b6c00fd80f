"""A lease is one streaming Serve call that stands for all the attempts that an ingress replica starts during its term.

The attempts travel over ZeroMQ, which costs a fraction of a Serve call each. The call stays open until the last of them
has finished, so Serve still drains the replica, and a failure of the replica still ends the call.
"""

from msgspec import Struct

from actors.common.ipc import SocketEndpoint
from actors.protocol.engine import AbortRequest, AttemptResult, RequestAttempt

LEASE_TERM_S = 2  # a replica that Serve has removed from routing accepts new attempts for at most this long


class LeaseMessage(Struct, array_like=True):
    """Sent by the ingress replica to `LeaseGranted.endpoint`."""

    lease_id: int
    body: RequestAttempt | AbortRequest


class LeaseGranted(Struct):
    """The call's first event."""

    lease_id: int
    endpoint: SocketEndpoint


class AttemptsFinished(Struct):
    results: dict[int, AttemptResult]  # by attempt id


class LeaseExpired(Struct):
    """The term has ended. Any other attempt that has no result yet was not received, and will never start."""

    open_attempt_ids: set[int]


LeaseEvent = LeaseGranted | AttemptsFinished | LeaseExpired
