"""Runs transformers' own model code on Headrace's kernels. Importing any module here imports transformers."""
