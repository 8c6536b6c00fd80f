"""Prometheus metrics, and their aggregation across replicas."""
