"""Assigns LoRA adapters to the runner's slots, and holds each request back until its adapter is in one.

The scheduler never meets a missing adapter: a request is in its queue only while the request has a slot. Tenants load
adapters in round-robin order, each in order of arrival. An adapter replaces the least recently used idle one. If none
is idle, the victim is a slot of the tenant that has the most. Its requests are preempted if that tenant keeps at least
as many slots as the waiting one reaches. Otherwise it drains: it accepts no new requests, so that steady traffic cannot
starve a waiting adapter.
"""

import itertools
from collections import Counter
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import Any

from actors.checkpoint import get_adapter_directory
from actors.common.logging import logger
from actors.errors import ModelLoadError, RequestError, make_adapter_error
from actors.peft_files import compute_adapter_digest, read_adapter_files
from actors.protocol.lora import AdapterFiles, AdapterLoader, AdapterReference
from actors.settings import ModelSettings

StartRequest = Callable[[int], None]  # takes the slot of the request's adapter


@dataclass(frozen=True, slots=True)
class _Request:
    tenant: str
    adapter: AdapterReference
    start: StartRequest


_Requests = dict[int, _Request]  # by request id


@dataclass(eq=False)
class _Slot:
    index: int
    adapter: AdapterReference | None = None
    pending_load: Future[Any] | None = None  # first of reading the files, then of the runner's load
    requests: _Requests = field(default_factory=dict)  # those that have started
    last_use_index: int = 0


class LoRAManager:
    def __init__(
        self,
        loader: AdapterLoader,
        settings: ModelSettings,
        fail_request: Callable[[int, RequestError], None],
        suspend_request: Callable[[int], None],
    ) -> None:
        """After `suspend_request`, a request must not use its slot until its `start_request` is called again."""
        self._loader = loader
        self._settings = settings
        self._fail_request = fail_request
        self._suspend_request = suspend_request
        self._slots = [_Slot(index) for index in range(settings.max_loras if settings.has_lora else 0)]
        self._draining_slot: _Slot | None = None
        self._requests: _Requests = {}  # waiting or started
        # By tenant in round-robin order, and then by adapter digest in order of arrival. No value is empty.
        self._waiting: dict[str, dict[bytes, _Requests]] = {}
        self._use_counter = itertools.count(1)
        self._executor = ThreadPoolExecutor(thread_name_prefix="read adapter")

    def add_request(self, request_id: int, tenant: str, adapter: AdapterReference, start_request: StartRequest) -> None:
        """A later `update_slots` calls either `start_request` or `fail_request`."""
        if not self._slots:
            self._fail_request(request_id, make_adapter_error(adapter.name, "the model does not set enable_lora"))
            return
        request = _Request(tenant, adapter, start_request)
        self._requests[request_id] = request
        self._waiting.setdefault(tenant, {}).setdefault(adapter.digest, {})[request_id] = request

    def remove_request(self, request_id: int) -> None:
        """Call this when any request ends."""
        request = self._requests.pop(request_id, None)
        if request is None:
            return
        digest = request.adapter.digest
        if slot := self._find_slot(digest):
            slot.requests.pop(request_id, None)
            slot.last_use_index = next(self._use_counter)
        waiting_requests = self._waiting.get(request.tenant, {}).get(digest, {})
        if waiting_requests.pop(request_id, None) and not waiting_requests:
            self._pop_waiting_requests(digest, [request.tenant])

    def update_slots(self) -> None:
        """Advance the loads, and start the requests whose adapter is ready. It never waits for a load."""
        if not self._waiting:
            self._draining_slot = None
            return
        for slot in self._slots:
            if slot.pending_load and slot.pending_load.done():
                self._advance_load(slot)
            if slot.adapter and not slot.pending_load and slot is not self._draining_slot:
                requests = self._pop_waiting_requests(slot.adapter.digest, list(self._waiting))
                slot.requests |= requests
                for request in requests.values():
                    request.start(slot.index)
        while self._try_start_load():
            pass

    def _find_slot(self, digest: bytes) -> _Slot | None:
        return next((slot for slot in self._slots if slot.adapter and slot.adapter.digest == digest), None)

    def _pop_waiting_requests(self, digest: bytes, tenants: list[str]) -> _Requests:
        requests: _Requests = {}
        for tenant in tenants:
            requests |= self._waiting[tenant].pop(digest, {})
            if not self._waiting[tenant]:
                del self._waiting[tenant]
        return requests

    def _get_next_adapters(self) -> dict[str, AdapterReference]:
        """Return each tenant's oldest adapter that has no slot, in round-robin order."""
        adapters = {}
        for tenant, queue in self._waiting.items():
            if digest := next((digest for digest in queue if not self._find_slot(digest)), None):
                adapters[tenant] = next(iter(queue[digest].values())).adapter
        return adapters

    def _try_start_load(self) -> bool:
        """Load one adapter into an idle or preempted slot. If there is none, select one to drain and return False."""
        adapters = self._get_next_adapters()
        if not adapters:
            self._draining_slot = None
            return False
        first_tenant = next(iter(adapters))
        if idle_slots := [slot for slot in self._slots if not slot.pending_load and not slot.requests]:
            self._start_load(min(idle_slots, key=self._get_eviction_order), first_tenant, adapters[first_tenant])
            return True
        slot_tenants = {slot: self._get_slot_tenants(slot) for slot in self._slots}
        for tenant, adapter in adapters.items():
            victim, can_preempt = _select_victim(slot_tenants, tenant)
            if victim.pending_load:  # its requests start first
                continue
            if can_preempt:
                self._preempt_requests(victim)
                self._start_load(victim, tenant, adapter)
                return True
            if self._draining_slot is None:  # only one slot drains, so that the others keep serving
                self._draining_slot = victim
        return False

    def _get_slot_tenants(self, slot: _Slot) -> set[str]:
        """Return the tenants that use the slot's adapter, or wait for it."""
        assert slot.adapter
        waiting_tenants = {tenant for tenant, queue in self._waiting.items() if slot.adapter.digest in queue}
        return waiting_tenants | {request.tenant for request in slot.requests.values()}

    def _get_eviction_order(self, slot: _Slot) -> tuple[bool, int]:
        if slot.adapter is None:
            return False, -1
        return bool(self._get_slot_tenants(slot)), slot.last_use_index

    def _preempt_requests(self, slot: _Slot) -> None:
        """Return the slot's requests to the front of their tenants' queues."""
        assert slot.adapter
        digest = slot.adapter.digest
        for tenant in dict.fromkeys(request.tenant for request in slot.requests.values()):
            queue = self._waiting.get(tenant, {})
            requests = {key: request for key, request in slot.requests.items() if request.tenant == tenant}
            self._waiting[tenant] = {digest: requests | queue.pop(digest, {})} | queue
        for request_id in slot.requests:
            self._suspend_request(request_id)
        slot.requests = {}

    def _start_load(self, slot: _Slot, tenant: str, adapter: AdapterReference) -> None:
        # The draining slot is for the first tenant. Another tenant's preemption must not restart its wait.
        if slot is self._draining_slot or tenant == next(iter(self._get_next_adapters())):
            self._draining_slot = None
        self._waiting[tenant] = self._waiting.pop(tenant)
        slot.adapter = adapter
        slot.pending_load = self._executor.submit(_read_verified_files, self._settings, adapter)

    def _advance_load(self, slot: _Slot) -> None:
        adapter = slot.adapter
        assert adapter and slot.pending_load
        try:
            files = slot.pending_load.result()
        except Exception as error:
            slot.adapter = None
            slot.pending_load = None
            request_error = _convert_load_error(adapter, error)
            for request_id in self._pop_waiting_requests(adapter.digest, list(self._waiting)):
                self._fail_request(request_id, request_error)
            return
        if files is None:
            slot.pending_load = None
            logger.info("Loaded the adapter %r into slot %d", adapter.name, slot.index)
        else:
            slot.pending_load = self._loader.load_adapter(slot.index, files)


def _select_victim(slot_tenants: dict[_Slot, set[str]], tenant: str) -> tuple[_Slot, bool]:
    """Return the slot that `tenant` should get, and whether it may preempt the slot's requests.

    Each preempted tenant keeps at least as many slots as `tenant` reaches, so it cannot preempt back.
    """
    slot_counts = Counter(itertools.chain([tenant], *slot_tenants.values()))
    min_counts = {slot: min(map(slot_counts.__getitem__, tenants), default=0) for slot, tenants in slot_tenants.items()}
    victim = max(min_counts, key=lambda slot: (min_counts[slot], not slot.pending_load, -len(slot.requests)))
    return victim, min_counts[victim] > slot_counts[tenant]


def _read_verified_files(settings: ModelSettings, adapter: AdapterReference) -> AdapterFiles:
    """Files that differ from `adapter.digest` would poison the caches, and change a stream that has failed over."""
    files = read_adapter_files(get_adapter_directory(settings, adapter.source, adapter.revision))
    if compute_adapter_digest(files) != adapter.digest:
        message = f"The files of the adapter {adapter.name!r} changed while the request was in flight."
        raise RequestError(message, 503, "model", "model_unavailable", retry_after=1)
    return files


def _convert_load_error(adapter: AdapterReference, error: Exception) -> RequestError:
    if isinstance(error, RequestError):
        return error
    if isinstance(error, ModelLoadError):
        return make_adapter_error(adapter.name, str(error))
    logger.error("Cannot load the adapter %r", adapter.name, exc_info=error)
    return RequestError(f"The server failed while loading the adapter {adapter.name!r}.", 500)
