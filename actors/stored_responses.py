"""The responses that the Responses API stores, in memory. One replica serves all ingress replicas."""

import asyncio
from collections import Counter
from dataclasses import dataclass, field
from typing import NamedTuple, Protocol

from actors.settings import StoredResponseSettings

# The Python objects around the JSON of a response, of an item, and of one response's reference to an item.
RESPONSE_OVERHEAD_BYTES = 1000
ITEM_OVERHEAD_BYTES = 650
REFERENCE_BYTES = 8


class StoredItem(NamedTuple):
    id: str
    json: bytes


class StoredResponse(NamedTuple):
    body: bytes
    input_items: list[StoredItem]  # includes the history, so a response outlives those that it continues
    output_items: list[StoredItem]


class ResponseStorage(Protocol):
    """Each tenant has its own ids. An id that is missing for any reason gives None or False."""

    async def put_response(self, tenant: str, response_id: str, response: StoredResponse) -> bool: ...

    async def get_response(self, tenant: str, response_id: str) -> StoredResponse | None: ...

    async def get_items(self, tenant: str, item_ids: list[str]) -> list[StoredItem | None]: ...

    async def delete_response(self, tenant: str, response_id: str) -> bool: ...


class _Entry(NamedTuple):
    response: StoredResponse
    expiry_timer: asyncio.TimerHandle


@dataclass(slots=True)
class _Partition:
    """One tenant's responses. An item that several of them contain is stored and counted once."""

    entries: dict[str, _Entry] = field(default_factory=dict)  # oldest first
    # By id and then by JSON, as a client can give one id to any number of different items.
    items_by_id: dict[str, dict[bytes, StoredItem]] = field(default_factory=dict)
    reference_counts: Counter[StoredItem] = field(default_factory=Counter)
    num_bytes: int = 0

    def get_item(self, item_id: str) -> StoredItem | None:
        """Return the oldest item with `item_id`."""
        return next(iter(self.items_by_id.get(item_id, {}).values()), None)

    def retain_item(self, item: StoredItem) -> StoredItem:
        """Return the shared copy of `item`."""
        versions = self.items_by_id.setdefault(item.id, {})
        if item.json not in versions:
            self.num_bytes += _get_item_size(item)
        item = versions.setdefault(item.json, item)
        self.reference_counts[item] += 1
        return item

    def release_item(self, item: StoredItem) -> None:
        self.reference_counts[item] -= 1
        if self.reference_counts[item]:
            return
        del self.reference_counts[item]
        del self.items_by_id[item.id][item.json]
        if not self.items_by_id[item.id]:
            del self.items_by_id[item.id]
        self.num_bytes -= _get_item_size(item)


class StoredResponses:
    """Implements `ResponseStorage`, as a Serve deployment or in the caller's process."""

    def __init__(self, settings: StoredResponseSettings) -> None:
        self._settings = settings
        self._partitions: dict[str, _Partition] = {}

    @property
    def num_bytes(self) -> int:
        return sum(partition.num_bytes for partition in self._partitions.values())

    async def put_response(self, tenant: str, response_id: str, response: StoredResponse) -> bool:
        """Return whether `response` is stored. Eviction takes the oldest responses of the tenant with most bytes."""
        item_bytes = sum(map(_get_item_size, {*response.input_items, *response.output_items}))
        if _get_response_size(response) + item_bytes > self._settings.max_bytes:
            return False
        self._discard_response(tenant, response_id)
        partition = self._partitions.setdefault(tenant, _Partition())
        response = response._replace(
            input_items=list(map(partition.retain_item, response.input_items)),
            output_items=list(map(partition.retain_item, response.output_items)),
        )
        timer = asyncio.get_running_loop().call_later(self._settings.ttl_s, self._discard_response, tenant, response_id)
        partition.entries[response_id] = _Entry(response, timer)
        partition.num_bytes += _get_response_size(response)
        while self.num_bytes > self._settings.max_bytes:
            largest_tenant = max(self._partitions, key=lambda name: self._partitions[name].num_bytes)
            self._discard_response(largest_tenant, next(iter(self._partitions[largest_tenant].entries)))
        return response_id in partition.entries

    async def get_response(self, tenant: str, response_id: str) -> StoredResponse | None:
        entry = self._partitions.get(tenant, _Partition()).entries.get(response_id)
        return entry.response if entry else None

    async def get_items(self, tenant: str, item_ids: list[str]) -> list[StoredItem | None]:
        return list(map(self._partitions.get(tenant, _Partition()).get_item, item_ids))

    async def delete_response(self, tenant: str, response_id: str) -> bool:
        return self._discard_response(tenant, response_id)

    def _discard_response(self, tenant: str, response_id: str) -> bool:
        partition = self._partitions.get(tenant)
        if partition is None or response_id not in partition.entries:
            return False
        response, expiry_timer = partition.entries.pop(response_id)
        expiry_timer.cancel()
        partition.num_bytes -= _get_response_size(response)
        for item in response.input_items + response.output_items:
            partition.release_item(item)
        if not partition.entries:
            del self._partitions[tenant]
        return True


def _get_item_size(item: StoredItem) -> int:
    return len(item.id) + len(item.json) + ITEM_OVERHEAD_BYTES


def _get_response_size(response: StoredResponse) -> int:
    """Return the size of `response` without the items themselves."""
    num_items = len(response.input_items) + len(response.output_items)
    return len(response.body) + num_items * REFERENCE_BYTES + RESPONSE_OVERHEAD_BYTES
