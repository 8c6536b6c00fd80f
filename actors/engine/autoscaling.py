"""Computes the target number of Engine replicas. Serve applies the bounds and delays, and scales up from zero."""

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from ray.serve.config import AutoscalingContext

TARGET_KV_USAGE = 0.8


def compute_target_replicas(context: "AutoscalingContext") -> tuple[float, dict[str, Any]]:
    """Return enough replicas for `target_ongoing_requests` sequences each, within `TARGET_KV_USAGE`."""
    assert context.config
    metrics = context.aggregated_metrics or {}
    num_running = sum(metrics.get("running", {}).values())
    num_waiting = sum(metrics.get("waiting", {}).values()) + context.total_queued_requests
    kv_usage = sum(metrics.get("kv_usage", {}).values())
    num_sequences = num_running + num_waiting
    replicas_for_requests = num_sequences / context.config.target_ongoing_requests
    # A waiting sequence is assumed to need as many blocks as a running one.
    replicas_for_kv_cache = kv_usage * num_sequences / max(num_running, 1) / TARGET_KV_USAGE
    # Requests shorter than the interval between two metric samples must still keep the last replica alive.
    min_replicas = min(context.total_num_requests, 1)
    return max(replicas_for_requests, replicas_for_kv_cache, min_replicas), {}
