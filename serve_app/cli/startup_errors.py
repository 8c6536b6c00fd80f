"""Turns a failure of Ray's or Serve's start-up into one line. On a busy machine, it is usually a timeout."""

import os
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from actors.common import ray_compat
from actors.errors import ModelLoadError

_MAX_CAUSE_LENGTH = 300


@contextmanager
def report_startup_failure(verbose: bool) -> Iterator[None]:
    """Raise `ModelLoadError` in place of any other exception. Its traceback is printed if `verbose` is true."""
    try:
        yield
    except ModelLoadError:
        raise
    except Exception as error:
        if verbose:
            traceback.print_exc()
        cause = " ".join(str(error).split())[:_MAX_CAUSE_LENGTH].removesuffix(".")
        load_average = os.getloadavg()[0]
        raise ModelLoadError(
            f"Ray failed to start: {type(error).__name__}: {cause}. "
            f"The load average is {load_average:.0f} on {len(os.sched_getaffinity(0))} core(s). "
            f"Ray's logs are in {_find_log_directory()}, and --verbose shows the traceback"
        ) from None


def _find_log_directory() -> Path:
    """A session's name ends in the pid of the process that started it. `session_latest` may be another server's."""
    root_directory = Path(ray_compat.get_ray_temp_directory())
    return max(root_directory.glob(f"session_*_{os.getpid()}/logs"), default=root_directory)
