"""Orders the end of a redeploy: traffic moves to the new ingress before Serve stops the old engine replicas.

Serve stops an old engine replica as soon as a new one is ready, and the old ingress cannot use new weights. So a new
ingress replica that waits for a model puts a key in Ray's key-value store. The first engine replica that has loaded
the model deletes the key, and stays in its constructor while the ingress replica starts to serve.
"""

import asyncio

from actors.common import ray_compat
from actors.settings import ModelSettings

# Covers the ingress's poll, the proxy's reload, and the 3 s for which a stopping ingress replica accepts requests.
CUTOVER_DELAY_S = 5


def request_cutover(app_name: str, settings: ModelSettings) -> None:
    ray_compat.put_kv_entry(_build_namespace(app_name), _build_key(settings), "requested")


def clear_cutover_request(app_name: str, settings: ModelSettings) -> None:
    ray_compat.delete_kv_entry(_build_namespace(app_name), _build_key(settings))


def is_cutover_requested(app_name: str, settings: ModelSettings) -> bool:
    return ray_compat.get_kv_entry(_build_namespace(app_name), _build_key(settings)) is not None


async def run_requested_cutover(app_name: str, settings: ModelSettings) -> None:
    """Release the ingress replicas that wait for the model of `settings`, and wait until they receive the traffic."""
    if is_cutover_requested(app_name, settings):
        clear_cutover_request(app_name, settings)
        await asyncio.sleep(CUTOVER_DELAY_S)


def _build_namespace(app_name: str) -> str:
    return f"headrace-cutover/{app_name}"


def _build_key(settings: ModelSettings) -> bytes:
    return settings.compute_digest().encode()
