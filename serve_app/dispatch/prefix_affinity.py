"""Prefix-aware load balancing: prefer the engine replica that has the adapter and the prefix, unless overloaded."""

from collections import OrderedDict
from hashlib import sha256
from zlib import crc32

import numpy as np

from actors.protocol.request import EngineRequest

PREFIX_STEP_TOKENS = 16  # every hashed prefix length is a multiple of this
RENDEZVOUS_PREFIX_TOKENS = 256
MIN_ADVANTAGE_TOKENS = 32  # a shorter match, such as a chat template's preamble, does not justify an uneven load
MAX_TRACKED_PREFIXES = 200_000
# A replica is overloaded if its load exceeds `MAX_LOAD_RATIO * min_load + MAX_LOAD_OFFSET`.
MAX_LOAD_RATIO = 1.5
MAX_LOAD_OFFSET = 4


def hash_prefixes(request: EngineRequest) -> dict[int, int]:
    """Return hashes of the first prompt's prefixes by length. Lengths grow by about 10% each.

    CRC32 is sufficient, because a collision costs only a prefix cache miss.
    """
    sequence = request.sequences[0]
    token_ids = np.array(sequence.prompt_token_ids, np.uint32)
    for placeholder in sequence.image_placeholders:  # all images have the same token ids
        token_ids[placeholder.start] = crc32(request.images[placeholder.image_index].digest)
    hashes_by_length = {}
    prefix_hash = crc32(request.salt)
    start = 0
    end = PREFIX_STEP_TOKENS
    while end <= len(token_ids):
        prefix_hash = crc32(token_ids[start:end].data, prefix_hash)
        hashes_by_length[end] = prefix_hash
        start = end
        end += PREFIX_STEP_TOKENS * max(1, end // (10 * PREFIX_STEP_TOKENS))
    return hashes_by_length


class PrefixAffinity:
    """Tracks the engine replicas to which this ingress replica has routed each prefix.

    A prefix of `RENDEZVOUS_PREFIX_TOKENS` also has a default replica, selected by rendezvous hashing, so that all
    ingress replicas agree on prefixes that they have not seen.
    """

    def __init__(self) -> None:
        self._replicas_by_prefix: OrderedDict[int, tuple[str, ...]] = OrderedDict()  # least recently used first

    def select_replica(self, request: EngineRequest, loads: dict[str, int]) -> str:
        """Return a key of `loads`, which maps each candidate's replica id to its number of ongoing requests."""
        hashes_by_length = hash_prefixes(request)
        match_lengths = self._compute_match_lengths(hashes_by_length, loads)
        max_load = MAX_LOAD_RATIO * min(loads.values()) + MAX_LOAD_OFFSET
        eligible_ids = [replica_id for replica_id, load in loads.items() if load <= max_load]
        if request.adapter:
            eligible_ids = self._prefer_loaded_replicas(request.adapter.digest, eligible_ids)
        match_threshold = max(match_lengths[replica_id] for replica_id in eligible_ids) - MIN_ADVANTAGE_TOKENS
        best_match_ids = [replica_id for replica_id in eligible_ids if match_lengths[replica_id] > match_threshold]
        selected_id = min(best_match_ids, key=lambda replica_id: (loads[replica_id], -match_lengths[replica_id]))
        self._record_prefixes(hashes_by_length, selected_id, loads)
        if request.adapter:
            self._record_prefixes({0: crc32(request.adapter.digest)}, selected_id, loads)
        return selected_id

    def _prefer_loaded_replicas(self, adapter_digest: bytes, replica_ids: list[str]) -> list[str]:
        """Return those of `replica_ids` that have served the adapter, or else its default replica among them.

        An adapter is tracked like a prefix of length 0 that all tenants share.
        """
        adapter_hash = crc32(adapter_digest)
        previous_ids = self._replicas_by_prefix.get(adapter_hash, ())
        loaded_ids = [replica_id for replica_id in replica_ids if replica_id in previous_ids]
        return loaded_ids or [
            max(replica_ids, key=lambda replica_id: _compute_rendezvous_score(adapter_hash, replica_id))
        ]

    def _compute_match_lengths(self, hashes_by_length: dict[int, int], loads: dict[str, int]) -> dict[str, int]:
        """Return the length of the longest prefix that each replica in `loads` is expected to have cached."""
        match_lengths = dict.fromkeys(loads, 0)
        for length, prefix_hash in hashes_by_length.items():
            for replica_id in self._replicas_by_prefix.get(prefix_hash, ()):
                if replica_id in loads:
                    match_lengths[replica_id] = length
        rendezvous_hash = hashes_by_length.get(RENDEZVOUS_PREFIX_TOKENS)
        if rendezvous_hash is not None:
            default_id = max(loads, key=lambda replica_id: _compute_rendezvous_score(rendezvous_hash, replica_id))
            match_lengths[default_id] = max(match_lengths[default_id], RENDEZVOUS_PREFIX_TOKENS)
        return match_lengths

    def _record_prefixes(self, hashes_by_length: dict[int, int], selected_id: str, loads: dict[str, int]) -> None:
        """Add `selected_id` to each prefix, and drop replicas that are no longer in `loads`."""
        for prefix_hash in hashes_by_length.values():
            previous_ids = self._replicas_by_prefix.pop(prefix_hash, ())
            remaining_ids = {replica_id for replica_id in previous_ids if replica_id in loads}
            self._replicas_by_prefix[prefix_hash] = tuple(remaining_ids | {selected_id})
        while len(self._replicas_by_prefix) > MAX_TRACKED_PREFIXES:
            self._replicas_by_prefix.popitem(last=False)


def _compute_rendezvous_score(prefix_hash: int, replica_id: str) -> bytes:
    return sha256(f"{prefix_hash} {replica_id}".encode()).digest()
