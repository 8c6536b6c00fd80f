"""Rewrites the forms of flags that vLLM accepts and argparse does not."""

import json
import re
from typing import Any

_LONG_FLAGS = {
    "-tp": "--tensor-parallel-size",
    "-dp": "--data-parallel-size",
    "-pp": "--pipeline-parallel-size",
    "-ep": "--enable-expert-parallel",
    "-dcp": "--decode-context-parallel-size",
    "-pcp": "--prefill-context-parallel-size",
    "-dpl": "--data-parallel-size-local",
    "-dpr": "--data-parallel-start-rank",
    "-dpn": "--data-parallel-rank",
    "-dpa": "--data-parallel-address",
    "-dpp": "--data-parallel-rpc-port",
    "-dpb": "--data-parallel-backend",
    "-asc": "--api-server-count",
    "-sc": "--speculative-config",
    "-ac": "--attention-config",
    "-cc": "--compilation-config",
    "-O": "--compilation-config",
}
_FLAG_PATTERN = re.compile(r"(?P<flag>--?[A-Za-z][\w-]*)(?:\.(?P<path>[^=\s]+))?(?:=(?P<value>.*))?", re.DOTALL)


def normalize_arguments(argv: list[str]) -> list[str]:
    """Expand short flags, replace underscores in flags by dashes, and merge `--flag.key value` into `--flag JSON`."""
    arguments = []
    objects_by_flag: dict[str, dict[str, Any]] = {}
    remaining_arguments = iter(argv)
    for argument in remaining_arguments:
        match = _FLAG_PATTERN.fullmatch(re.sub(r"^-O(\d)$", r"--optimization-level=\1", argument))
        if match is None:
            arguments.append(argument)
            continue
        flag = _LONG_FLAGS.get(match["flag"], match["flag"]).replace("_", "-")
        value = match["value"]
        if match["path"] is None:
            arguments.append(flag if value is None else f"{flag}={value}")
            continue
        if value is None:
            value = next(remaining_arguments, None)
        if value is None or value.startswith("--"):
            raise ValueError(f"{flag}.{match['path']} needs a value")
        _set_nested_value(objects_by_flag.setdefault(flag, {}), flag, match["path"], value)
    for flag, value_object in objects_by_flag.items():
        if any(argument.partition("=")[0] == flag for argument in arguments):
            raise ValueError(f"{flag} is set both as a whole and by key; use one form")
        arguments.append(f"{flag}={json.dumps(value_object, ensure_ascii=False)}")
    return arguments


def _set_nested_value(root: dict[str, Any], flag: str, path: str, text: str) -> None:
    """A `path` that ends in `+` appends the comma-separated items of `text` to a list."""
    *parent_keys, key = path.removesuffix("+").split(".")
    section = root
    for parent_key in parent_keys:
        section = section.setdefault(parent_key, {})
        if not isinstance(section, dict):
            raise ValueError(f"{flag}.{path} conflicts with an earlier value of {parent_key!r}")
    if not path.endswith("+"):
        section[key] = _parse_value(text)
    elif isinstance(section.setdefault(key, []), list):
        section[key] += map(_parse_value, text.split(","))
    else:
        raise ValueError(f"{flag}.{path} conflicts with an earlier value of {key!r}")


def _parse_value(text: str) -> Any:
    try:
        return json.loads(text.lower() if text in ("True", "False") else text)
    except ValueError:
        return text
