"""Merges the defaults, a config file and command-line flags into one Serve config."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pydantic import BaseModel, Field, ValidationError

from actors.common.settings_errors import format_validation_errors, join_errors
from actors.common.settings_parsing import normalize_setting_name
from actors.common.vllm_options import convert_options
from actors.settings import ModelSettings, Settings
from serve_app.cli.strict_yaml import read_yaml_file, require_mapping
from serve_app.cli.tls import TlsSettings
from serve_app.llm_configs import convert_llm_configs

DEFAULTS_PATH = Path(__file__).with_name("defaults.yaml")  # a symlink to config.yaml; a wheel contains a copy


class ListenAddress(BaseModel):
    host: str = Field("127.0.0.1", min_length=1, description="The IPv4 address to listen on; 0.0.0.0 is all interfaces")
    port: int = Field(8000, ge=1, le=65535, description="The port to listen on")


@dataclass(frozen=True)
class ServerConfig:
    document: dict[str, Any]  # the Serve config
    settings: Settings  # the validated `args` of its application
    address: ListenAddress
    tls: TlsSettings
    dashboard: bool
    verbose: bool
    tls_address: ListenAddress | None = None  # of a running TLS proxy, which forwards to `address`


# The settings that a flag or a flat file can name.
FLAT_FIELDS = ListenAddress.model_fields | TlsSettings.model_fields | Settings.model_fields | ModelSettings.model_fields


def merge_config(
    file_contents: dict[str, Any], flags: dict[str, Any], *, dashboard: bool, verbose: bool
) -> ServerConfig:
    """Apply `flags` over `file_contents`, which is a Serve config or, as in vLLM, a flat mapping of flag names.

    Raise a `ValueError` that names every invalid setting.
    """
    if "applications" in file_contents:
        document = file_contents
        flat_settings = {}
    else:
        document = {"applications": [{"import_path": "serve_app:build_app"}]}
        flat_settings = file_contents
    if not isinstance(document["applications"], list) or len(document["applications"]) != 1:
        raise ValueError("`applications` must be a list of one application; use `serve run` to deploy several")
    application = require_mapping(document["applications"][0], "an entry of `applications`")
    application.setdefault("name", "headrace")

    defaults = read_yaml_file(DEFAULTS_PATH)
    _apply_defaults(document, defaults, "logging_config")
    _apply_defaults(document, defaults, "controller_options", "runtime_env", "env_vars")
    _apply_defaults(application, defaults["applications"][0], "runtime_env", "env_vars")

    http_options = _ensure_section(document, "http_options")
    args = convert_llm_configs(_ensure_section(application, "args"))
    application["args"] = args
    errors = []
    for options in (flat_settings, flags):
        converted = convert_options(options, FLAT_FIELDS)
        errors += converted.errors
        _apply_overrides(http_options, args, converted.settings)
    # Serve must not see these: its replicas would use TLS, which its HAProxy does not.
    tls_options = {name: http_options.pop(name, None) for name in TlsSettings.model_fields}
    try:
        settings = Settings.model_validate(args)
        address = ListenAddress.model_validate(http_options)
        tls = TlsSettings.model_validate(tls_options)
    except ValidationError as error:
        raise ValueError(join_errors([*errors, format_validation_errors(error)])) from None
    if errors:
        raise ValueError(join_errors(errors))
    http_options.update(address.model_dump())
    return ServerConfig(document, settings, address, tls, dashboard=dashboard, verbose=verbose)


def _ensure_section(root: dict[str, Any], *path: str) -> dict[str, Any]:
    """Return the nested mapping at `path`, creating any missing level."""
    section = root
    for key in path:
        section[key] = require_mapping(section.get(key) or {}, f"`{key}`")
        section = section[key]
    return section


def _apply_defaults(root: dict[str, Any], default_root: dict[str, Any], *path: str) -> None:
    section = _ensure_section(root, *path)
    for key, default_value in _ensure_section(default_root, *path).items():
        section.setdefault(key, default_value)


def _apply_overrides(http_options: dict[str, Any], args: dict[str, Any], overrides: dict[str, Any]) -> None:
    """Write each of `overrides` to the section that defines it, replacing any alias of the same setting."""
    # Apply `models` first, so that per-model settings reach its entries.
    for name, value in sorted(overrides.items(), key=lambda item: item[0] != "models"):
        for section in _get_target_sections(name, http_options, args):
            aliases = [key for key in section if normalize_setting_name(key) in (name, f"no_{name}")]
            for alias in aliases:
                del section[alias]
            section[name] = value


def _get_target_sections(name: str, http_options: dict[str, Any], args: dict[str, Any]) -> list[dict[str, Any]]:
    """Return the sections that setting `name` belongs in. A per-model setting applies to every model."""
    if name in ModelSettings.model_fields:
        models = args.setdefault("models", [{}])
        if not isinstance(models, list):
            return []  # `Settings` reports the type error
        return [require_mapping(model, "an entry of `models`") for model in models]
    if name in ListenAddress.model_fields or name in TlsSettings.model_fields:
        return [http_options]
    return [args]
