"""Error messages for unknown and invalid settings."""

import difflib
import re
from collections.abc import Collection, Mapping

from pydantic import ValidationError
from pydantic.fields import FieldInfo

from actors.common.settings_parsing import get_boolean_names, normalize_setting_name

# At difflib's default of 0.6, names that share only a prefix or a suffix, such as `max_`, match.
_MIN_NAME_SIMILARITY = 0.84
_MAX_LISTED_SETTINGS = 16


def make_unknown_setting_error(
    raw_name: object, fields: Mapping[str, FieldInfo], other_names: Collection[str] = ()
) -> ValueError:
    """`other_names` are recognized like those of `fields`, and so can be suggested too."""
    name = normalize_setting_name(raw_name)
    if suggestion := _suggest_name(name, fields, other_names):
        hint = f"did you mean {suggestion!r}?"
    elif len(fields) <= _MAX_LISTED_SETTINGS:
        hint = f"valid settings: {', '.join(fields)}"
    else:
        hint = "`headrace serve --help` lists the settings"
    return ValueError(f"unknown setting {raw_name!r}; {hint}")


def join_errors(messages: list[str]) -> str:
    if len(messages) == 1:
        return messages[0]
    return "\n  ".join([f"{len(messages)} errors in the settings:", *messages])


def _suggest_name(name: str, fields: Mapping[str, FieldInfo], other_names: Collection[str]) -> str | None:
    negation_match = re.fullmatch("(?:no|disable)_(?:enable_)?(.+)", name)
    if not negation_match:
        # vLLM has hundreds of options, so one with an additional word is more likely to be another feature.
        similar_names = [other for other in other_names if not set(name.split("_")) <= set(other.split("_"))]
        return _find_near_miss(name, [*fields, *similar_names])
    # Suggest only a negated name, because the positive setting would enable the feature.
    names_by_feature = {name.removeprefix("enable_"): name for name in get_boolean_names(fields)}
    feature = _find_near_miss(negation_match[1], names_by_feature)
    return f"no_{names_by_feature[feature]}" if feature else None


def _find_near_miss(name: str, candidates: Collection[str]) -> str | None:
    close_matches = difflib.get_close_matches(name, candidates, n=1, cutoff=_MIN_NAME_SIMILARITY)
    # In a short name, transposed letters lower the similarity below the cutoff.
    close_matches += [candidate for candidate in candidates if sorted(candidate) == sorted(name)]
    return close_matches[0] if close_matches else None


def format_validation_errors(error: ValidationError, *root_path: str) -> str:
    """Return the path and message of each error. Input values are omitted, as they may contain an API key."""
    messages = []
    for details in error.errors():
        path = ".".join(map(str, (*root_path, *details["loc"])))
        message = details["msg"].removeprefix("Value error, ")
        messages.append(f"{path}: {message}" if path else message)
    return "; ".join(messages)
