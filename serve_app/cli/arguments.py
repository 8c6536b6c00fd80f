"""The command-line arguments of `headrace serve` and `headrace check`, generated from the settings' fields."""

import argparse
import re
from pathlib import Path
from types import UnionType
from typing import Any, Union, get_args, get_origin

from pydantic import BaseModel
from pydantic.fields import FieldInfo

from actors.common.vllm_option_table import LIST_OPTIONS, VLLM_OPTIONS
from actors.common.vllm_options import CONVERTERS
from actors.errors import ModelLoadError
from actors.settings import ModelSettings, Settings
from serve_app.cli.config import FLAT_FIELDS, ListenAddress, ServerConfig, merge_config
from serve_app.cli.flag_syntax import normalize_arguments
from serve_app.cli.strict_yaml import parse_yaml_mapping, read_yaml_file
from serve_app.cli.tls import TlsSettings

SHORT_FLAGS = {"tensor_parallel_size": ["-tp"], "quantization": ["-q"]}


def build_parser(program_name: str, description: str | None) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog=program_name,
        usage="%(prog)s MODEL|CONFIG [options]",
        description=description,
        allow_abbrev=False,
        argument_default=argparse.SUPPRESS,  # so that only flags that are present override the config file
    )
    parser.add_argument(
        "source", nargs="?", metavar="MODEL|CONFIG", help="A Hugging Face model id, a model directory or a YAML file"
    )
    parser.add_argument("--config", type=Path, metavar="FILE", help="A YAML file to use together with MODEL")
    parser.add_argument("--api-key", nargs="+", action="extend", metavar="KEY", help="API keys that clients must send")
    parser.add_argument("--dashboard", action="store_true", help="Also start Ray's dashboard, for `serve status`")
    parser.add_argument("--verbose", action="store_true", help="Also show Ray's log during start-up")
    sections: dict[str, type[BaseModel]] = {
        "address": ListenAddress,
        "TLS": TlsSettings,
        "model": ModelSettings,
        "application": Settings,
    }
    for title, settings_class in sections.items():
        group = parser.add_argument_group(title)
        for name, field in settings_class.model_fields.items():
            if field.description:
                flags = [*SHORT_FLAGS.get(name, []), _format_flag(name)]
                group.add_argument(*flags, **_build_flag_options(name, field))
    _add_vllm_flags(parser)
    return parser


def parse_config(parser: argparse.ArgumentParser, argv: list[str]) -> ServerConfig:
    """Parse `argv`, and merge it with the config file that it names. Raise `ModelLoadError` for an invalid setting."""
    try:
        return _parse_config(parser, argv)
    except ValueError as error:
        raise ModelLoadError(str(error)) from None


def _parse_config(parser: argparse.ArgumentParser, argv: list[str]) -> ServerConfig:
    namespace, unknown_arguments = parser.parse_known_args(normalize_arguments(argv))
    flags = vars(namespace)
    source = flags.pop("source", None)
    config_path = flags.pop("config", None)
    dashboard = flags.pop("dashboard", False)
    verbose = flags.pop("verbose", False)
    if not (source or config_path or "model" in flags) and len(flags.get("served_model_name", ())) > 1:
        source = flags["served_model_name"].pop()  # `--served-model-name NAME MODEL`
    if source and not config_path and _is_config_path(source):
        config_path = Path(source)
    elif source:
        flags["model"] = source
    # Keep only the names: a value may be an API key.
    unknown_flags = [argument.partition("=")[0] for argument in unknown_arguments if re.match("--?[A-Za-z]", argument)]
    if unknown_arguments and not unknown_flags:
        raise ValueError("the command line has a value with no flag")
    if not config_path and "model" not in flags:
        raise ValueError("specify a model or a config file, as in `headrace serve HuggingFaceTB/SmolLM2-135M-Instruct`")
    for name, value in flags.items():
        is_media_count_list = name == "limit_mm_per_prompt" and ":" not in value  # as in `image=4,video=0`
        if name in FLAT_FIELDS and _takes_json_object(FLAT_FIELDS[name].annotation) and not is_media_count_list:
            flags[name] = parse_yaml_mapping(value, source_name=f"--{name}")
    file_contents = read_yaml_file(config_path) if config_path else {}
    options = {_format_flag(name): value for name, value in flags.items()} | dict.fromkeys(unknown_flags, True)
    return merge_config(file_contents, options, dashboard=dashboard, verbose=verbose)


def _add_vllm_flags(parser: argparse.ArgumentParser) -> None:
    """Define vLLM's other flags, so that their values are not mistaken for the model. `--help` omits them."""
    for name in sorted({*VLLM_OPTIONS, *CONVERTERS} - FLAT_FIELDS.keys()):
        if name in CONVERTERS:
            parser.add_argument(_format_flag(name), help=argparse.SUPPRESS)
        elif VLLM_OPTIONS[name].is_boolean:
            parser.add_argument(_format_flag(name), action="store_true", help=argparse.SUPPRESS)
            parser.add_argument(_format_flag(f"no_{name}"), action="store_true", help=argparse.SUPPRESS)
        else:
            parser.add_argument(_format_flag(name), nargs="+" if name in LIST_OPTIONS else None, help=argparse.SUPPRESS)


def _format_flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def _takes_json_object(annotation: Any) -> bool:
    """Return whether `annotation` is a section or a mapping, which may be optional."""
    origin = get_origin(annotation)
    if origin in (Union, UnionType):
        return any(map(_takes_json_object, get_args(annotation)))
    return origin is dict or (origin is None and isinstance(annotation, type) and issubclass(annotation, BaseModel))


def _build_flag_options(name: str, field: FieldInfo) -> dict[str, Any]:
    help_text = field.description
    if isinstance(field.default, str | int | float):
        help_text = f"{help_text} (default: {field.default})"
    if field.annotation is bool:
        return {"help": help_text, "action": argparse.BooleanOptionalAction}
    if field.annotation == list[str]:
        return {"help": help_text, "metavar": "VALUE", "nargs": "+", "action": "extend"}
    if name == "served_model_name":
        return {"help": help_text, "metavar": "NAME", "nargs": "+"}
    if name == "lora_modules":
        return {"help": help_text, "metavar": "NAME=PATH", "nargs": "+", "action": "extend"}
    return {"help": help_text, "metavar": "JSON" if _takes_json_object(field.annotation) else "VALUE"}


def _is_config_path(source: str) -> bool:
    return source.lower().endswith((".yaml", ".yml")) or Path(source).expanduser().is_file()
