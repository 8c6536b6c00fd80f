"""Runs transformers' image processors and vision towers. Importing any module here imports transformers."""
