"""Parses YAML strictly, with error messages that never quote the input, which may contain an API key."""

import re
from pathlib import Path
from typing import Any

import yaml

# A UTF-8 no-break space in the indentation or after a key, as in text copied from a web page.
# YAML would parse it as part of a scalar.
_NO_BREAK_SPACE_PATTERN = re.compile(rb"[ -]*+([\w-]+:)?\xc2\xa0")


class _StrictYamlLoader(yaml.SafeLoader):
    """Rejects duplicate keys, and keeps a number as a string if parsing would change it (1.10 to 1.1, 017 to 15)."""

    def construct_object(self, node: yaml.Node, deep: bool = False) -> Any:
        if isinstance(node, yaml.MappingNode):
            keys = [str(key_node.value) for key_node, _ in node.value]
            for key in keys:
                if keys.count(key) > 1:
                    raise yaml.MarkedYAMLError(None, None, f"{key!r} is set twice in this mapping", node.start_mark)
        value = super().construct_object(node, deep)
        if type(value) in (int, float) and str(value) != node.value:
            return node.value
        return value


def read_yaml_file(path: Path) -> dict[str, Any]:
    try:
        data = path.expanduser().read_bytes()
    except OSError as error:
        raise ValueError(f"cannot read {path}: {error.strerror}") from None
    for line_number, line in enumerate(data.splitlines(), start=1):
        if _NO_BREAK_SPACE_PATTERN.match(line):
            raise ValueError(f"{path}, line {line_number}: replace the no-break space (U+00A0) with an ASCII space")
    return parse_yaml_mapping(data, source_name=str(path))


def parse_yaml_mapping(text: str | bytes, source_name: str) -> dict[str, Any]:
    """Parse `text`. Raise `ValueError` instead of PyYAML's exceptions, whose messages quote the invalid line."""
    try:
        # A leading or trailing `---` may add an empty document.
        documents = [document for document in yaml.load_all(text, _StrictYamlLoader) if document is not None]
    except yaml.MarkedYAMLError as error:
        location = f"{source_name}, line {error.problem_mark.line + 1}" if error.problem_mark else source_name
        if "'\\t'" in str(error.problem):
            raise ValueError(f"{location}: YAML allows no tab here; use spaces") from None
        raise ValueError(f"{location}: {error.problem}") from None
    except yaml.reader.ReaderError as error:
        raise ValueError(f"{source_name} is not valid UTF-8 text at byte {error.position}; save it as UTF-8") from None
    if len(documents) > 1:
        raise ValueError(f"{source_name} has {len(documents)} YAML documents, separated by `---`; it must have one")
    return require_mapping(documents[0] if documents else None, source_name)


def require_mapping(value: Any, source_name: str) -> dict[str, Any]:
    if not isinstance(value, dict):
        raise ValueError(f"{source_name} must be a mapping of `name: value` entries")
    return value
