"""Downloads the images at HTTP and HTTPS URLs, only from the hosts in `allowed_media_domains`."""

import asyncio
from collections.abc import Sequence
from dataclasses import replace
from http import HTTPStatus

import aiohttp

from actors.errors import RequestError
from serve_app.chat.conversation import Conversation, ImagePart
from serve_app.processing import limits
from serve_app.processing.images import (
    check_total_image_bytes,
    make_image_error,
    omit_tool_images,
    validate_image_count,
)
from serve_app.processing.served_model import LoadedModel

_MAX_CONNECTIONS = 8  # per request
_HEADERS = {"user-agent": "Headrace", "accept": "image/png, image/jpeg, image/webp, image/gif"}


class _HostNotAllowedError(Exception):
    """A URL or a redirect names a host that is not in `allowed_media_domains`."""


async def download_images(model: LoadedModel, conversation: Conversation) -> Conversation:
    """Return `conversation` with each remote image URL replaced by its file."""
    if model.text_config.image_format is None and conversation.images:
        conversation = omit_tool_images(conversation)
    parts = conversation.images
    parts_by_url = {part.source: part for part in reversed(parts) if isinstance(part.source, str) and part.is_remote}
    if not parts_by_url:
        return conversation
    validate_image_count(model, parts)
    downloader = _ImageDownloader(model.text_config.settings.allowed_media_domains)
    files_by_url = await downloader.download_files(parts_by_url)

    def replace_url(part: str | ImagePart) -> str | ImagePart:
        if isinstance(part, ImagePart) and part.is_remote:
            return replace(part, source=files_by_url[str(part.source)])
        return part

    messages = [
        replace(message, content=tuple(map(replace_url, message.content))) if message.images else message
        for message in conversation.messages
    ]
    return replace(conversation, messages=messages)


class _ImageDownloader:
    """The downloads of one request, which share its size and time limits."""

    def __init__(self, allowed_domains: Sequence[str]) -> None:
        self._allowed_domains = allowed_domains
        self._byte_count = 0

    async def download_files(self, parts_by_url: dict[str, ImagePart]) -> dict[str, bytes]:
        session = aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(limit=_MAX_CONNECTIONS),
            headers=_HEADERS,
            timeout=aiohttp.ClientTimeout(total=limits.IMAGE_DOWNLOAD_TIMEOUT_S),  # includes waiting for a connection
            middlewares=[self._check_host],
        )
        try:
            async with session, asyncio.TaskGroup() as group:
                tasks = {
                    url: group.create_task(self._download_file(session, url, part))
                    for url, part in parts_by_url.items()
                }
        except ExceptionGroup as errors:
            raise errors.exceptions[0] from None
        return {url: task.result() for url, task in tasks.items()}

    async def _check_host(
        self, request: aiohttp.ClientRequest, send_request: aiohttp.ClientHandlerType
    ) -> aiohttp.ClientResponse:
        """aiohttp calls this before it resolves a host, for each redirect too, with the URL that it will connect to."""
        url = request.url
        if not {url.host_subcomponent, f"{url.host_subcomponent}:{url.port}"} & set(self._allowed_domains):
            raise _HostNotAllowedError(
                f"the host {str(url.host_port_subcomponent)[:200]!r} is not in the server's `allowed_media_domains`. "
                "Send the image as a `data:` URL"
            )
        return await send_request(request)

    async def _download_file(self, session: aiohttp.ClientSession, url: str, part: ImagePart) -> bytes:
        if len(url) > limits.MAX_IMAGE_URL_CHARS:
            raise make_image_error(part, f"The URL is longer than {limits.MAX_IMAGE_URL_CHARS} characters.")
        chunks = []
        try:
            async with session.get(url, max_redirects=limits.MAX_IMAGE_REDIRECTS + 1) as response:
                if response.status != HTTPStatus.OK:
                    raise _make_download_error(part, f"its host responded with status {response.status}")
                check_total_image_bytes(part, response.content_length or 0)
                async for chunk in response.content.iter_any():
                    self._byte_count += len(chunk)
                    check_total_image_bytes(part, self._byte_count)
                    chunks.append(chunk)
        except TimeoutError:
            raise _make_download_error(part, f"it timed out after {limits.IMAGE_DOWNLOAD_TIMEOUT_S:g} s") from None
        except aiohttp.TooManyRedirects:
            raise _make_download_error(part, f"it has more than {limits.MAX_IMAGE_REDIRECTS} redirects") from None
        except (_HostNotAllowedError, aiohttp.ClientConnectorError) as error:
            raise _make_download_error(part, str(error)[:400]) from None
        except (aiohttp.RedirectClientError, ValueError):
            raise _make_download_error(part, "the URL or a redirect is not a valid HTTP or HTTPS URL") from None
        except aiohttp.ClientError:  # its message can quote the response, which may come from an internal service
            raise _make_download_error(part, "its host did not send a complete HTTP response") from None
        return await asyncio.to_thread(b"".join, chunks)


def _make_download_error(part: ImagePart, reason: str) -> RequestError:
    message = f"Cannot download the image in `{part.param}`: {reason}."
    return RequestError(message, param=part.param, code="invalid_image_url")
