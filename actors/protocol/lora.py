"""How a request names a LoRA adapter, and how the engine core has a model runner load it."""

from concurrent.futures import Future
from typing import Protocol

from msgspec import Struct


class AdapterReference(Struct, frozen=True):
    """One version of an adapter. `source` is trusted: it never comes from an API client unchecked."""

    name: str  # only for messages
    source: str  # a directory or a Hugging Face model id
    revision: str | None  # the commit, if `source` is a model id
    digest: bytes  # of the content, which identifies the adapter in slots and in cache keys


class AdapterFiles(Struct, frozen=True):
    """The contents of the two files that PEFT saves."""

    config: bytes
    weights: bytes


class AdapterLoader(Protocol):
    def load_adapter(self, slot: int, files: AdapterFiles) -> Future[None]:
        """Start replacing the adapter in `slot` in the background. No batch may use `slot` until that has succeeded.

        The future raises ModelLoadError if the adapter does not fit the model.
        """
