"""Runs a model without Ray or a server: the `LLM` class, and batch files."""
