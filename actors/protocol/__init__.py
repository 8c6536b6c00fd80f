"""The messages and interfaces between the ingress, the engine and the worker."""
