"""Utilities that the actors and the ingress share."""
