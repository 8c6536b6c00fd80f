"""Process-wide configuration of Ray workers. Serve configs refer to `actors.process.prepare` by name."""

import gc
import logging

# At Python's default threshold, garbage collection takes a fifth of the import time. A step frees its outputs before
# it has allocated this many objects, so steps trigger no collection.
GC_THRESHOLD = 20_000


def set_gc_threshold() -> None:
    gc.set_threshold(GC_THRESHOLD)


def prepare() -> None:
    """Ray's `worker_process_setup_hook`, which runs before a worker imports Serve or the application."""
    set_gc_threshold()
    # Serve logs an application's args, which may contain API keys, at a level that no config can change.
    logging.getLogger("ray.serve").addFilter(lambda record: not str(record.msg).startswith("Importing application"))
