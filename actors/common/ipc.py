"""ZeroMQ sockets for per-step messages, for which a Ray call would cost ten times as much.

Ray's token authentication does not cover them, so each uses CURVE encryption, and only a peer that has the bound
socket's public key can connect. That key is sent only in Ray calls. Messages are MessagePack, never pickles.
"""

from typing import Any

import zmq
from msgspec import Struct

AnySocket = Any  # blocking or asyncio, depending on its context


class SocketEndpoint(Struct, frozen=True):
    address: str
    key: bytes  # the CURVE public key, which serves as a shared secret


def bind_router_socket(context: zmq.Context, host: str) -> tuple[AnySocket, SocketEndpoint]:
    """Bind a free port of `host`. The socket sends and receives multipart messages of the form [peer id, payload]."""
    socket = _create_socket(context, zmq.ROUTER, host)
    # The handshake proves that a peer has the public key, without transmitting it.
    public_key, secret_key = zmq.curve_keypair()
    socket.curve_secretkey = secret_key
    socket.curve_server = True
    socket.bind(f"tcp://[{host}]:*" if ":" in host else f"tcp://{host}:*")
    return socket, SocketEndpoint(socket.getsockopt_string(zmq.LAST_ENDPOINT), public_key)


def connect_dealer_socket(context: zmq.Context, endpoint: SocketEndpoint) -> AnySocket:
    socket = _create_socket(context, zmq.DEALER, endpoint.address)
    socket.curve_publickey, socket.curve_secretkey = zmq.curve_keypair()
    socket.curve_serverkey = endpoint.key
    socket.connect(endpoint.address)
    return socket


def _create_socket(context: zmq.Context, socket_type: int, address: str) -> AnySocket:
    socket = context.socket(socket_type)
    socket.ipv6 = address.count(":") > 2 or "::" in address
    # With no high-water marks, a sender never blocks or drops messages. The open request attempts bound the queues.
    socket.sndhwm = 0
    socket.rcvhwm = 0
    socket.linger = 0
    return socket
