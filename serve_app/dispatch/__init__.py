"""Executes requests for the HTTP layer: response cache, request coalescing, routing and failover."""
