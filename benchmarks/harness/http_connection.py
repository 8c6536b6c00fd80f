"""A keep-alive HTTP client for load that shares the server's cores. It takes a third of aiohttp's CPU time."""

import asyncio
from typing import Any, cast
from urllib.parse import urlsplit

import httptools
import msgspec

from benchmarks.harness.servers import ServerError


class JsonConnection(asyncio.Protocol):
    """Sends one request at a time, and reconnects after a response with `Connection: close`."""

    def __init__(self, url: str) -> None:
        self._url = urlsplit(url)
        self._transport: asyncio.Transport | None = None

    async def post_json(self, value: Any) -> Any:
        loop = asyncio.get_running_loop()
        if self._transport is None:
            self._transport, _ = await loop.create_connection(
                lambda: self, cast(str, self._url.hostname), self._url.port or 80
            )
        self._parser = httptools.HttpResponseParser(self)
        self._body = bytearray()
        self._response: asyncio.Future[None] = loop.create_future()
        body = msgspec.json.encode(value)
        head = (
            f"POST {self._url.path} HTTP/1.1\r\nHost: {self._url.netloc}\r\n"
            f"Content-Type: application/json\r\nContent-Length: {len(body)}\r\n\r\n"
        )
        self._transport.write(head.encode() + body)
        await self._response
        if (status := self._parser.get_status_code()) != 200:
            raise ServerError(f"{self._url.path} returned {status}: {bytes(self._body[:300])!r}")
        return msgspec.json.decode(self._body)

    def close(self) -> None:
        if self._transport:
            self._transport.set_protocol(asyncio.Protocol())  # so that `connection_lost` cannot fail the next request
            self._transport.close()
            self._transport = None

    def data_received(self, data: bytes) -> None:
        self._parser.feed_data(data)

    def on_body(self, body: bytes) -> None:
        self._body += body

    def on_message_complete(self) -> None:
        if not self._parser.should_keep_alive():
            self.close()
        self._response.set_result(None)

    def connection_lost(self, error: Exception | None) -> None:
        self._transport = None
        if not self._response.done():
            self._response.set_exception(ServerError(f"The connection to {self._url.netloc} closed: {error}"))
