"""The version, as in pyproject.toml. A clone that runs without being installed has no package metadata."""

__version__ = "0.1.0"
