"""Every process logs to stderr, which Ray stores and forwards to the terminal of `serve run`."""

import logging
import re

logger = logging.getLogger("headrace")

_LINE_FORMAT = "{asctime} {levelname} {message}"
_DATE_FORMAT = "%Y-%m-%d %H:%M:%S"
# Derived from the two formats, so that it follows a change to either.
_RECORD_PATTERN = re.compile(
    _LINE_FORMAT.format(
        asctime=re.sub("%.", "[0-9]+", _DATE_FORMAT),
        levelname=f"(?:{'|'.join(logging.getLevelNamesMapping())})",
        message="",
    )
)


def configure_logging() -> None:
    if not logger.handlers:
        handler = logging.StreamHandler()
        handler.setFormatter(create_formatter())
        logger.addHandler(handler)
        logger.setLevel(logging.INFO)
        logger.propagate = False


def create_formatter() -> logging.Formatter:
    return logging.Formatter(_LINE_FORMAT, _DATE_FORMAT, style="{")


def is_log_record(line: str) -> bool:
    """Return whether `line` starts a record of `logger`. Ray forwards a worker's output as plain lines."""
    return _RECORD_PATTERN.match(line) is not None
