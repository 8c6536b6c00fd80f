"""The summary that `headrace serve` prints once the server is ready."""

import json
import shlex
import socket
from contextlib import suppress
from urllib.parse import urlsplit

from ray import serve

from actors.errors import ModelLoadError
from actors.pooling_config import PoolingConfig, read_pooling_config
from actors.settings import Settings
from serve_app.app import get_engine_name
from serve_app.cli.config import ServerConfig


def format_summary(config: ServerConfig, url: str, app_name: str) -> str:
    settings = config.settings
    host = (config.tls_address or config.address).host
    if config.tls_address:
        url_host = "localhost" if host in ("0.0.0.0", "127.0.0.1") else host  # certificates rarely list an IP address
        url = f"https://{url_host}:{config.tls_address.port}{urlsplit(url).path}"
    rows = [("API", f"{url}/v1"), ("Playground", f"{url}/")]
    engine_names = {get_engine_name(model) for model in settings.models}
    for name, deployment in serve.status().applications[app_name].deployments.items():
        if name in engine_names and deployment.replica_states:  # a call would start a model that is scaled to zero
            rows += _describe_engine(name, app_name)
    for model in settings.models:
        if model.min_replicas == 0:
            rows.append(("Model", f"{model.name}, which loads at its first request"))
    if not settings.api_keys and not socket.gethostbyname(host).startswith("127."):
        rows.append(("API keys", f"none, so anyone who can reach {host} can use the server; set --api-key"))
    table = "".join(f"  {label:12}{text}\n" for label, text in rows)
    return f"{table}\n{_format_curl_command(settings, url)}\n"


def _describe_engine(deployment_name: str, app_name: str) -> list[tuple[str, str]]:
    handle = serve.get_deployment_handle(deployment_name, app_name)
    model, model_info = handle.describe.remote().result()
    handle.shutdown()
    capacity = f"{model_info.kv_cache_tokens:,} tokens per replica, max_model_len {model_info.max_model_len:,}"
    input_limit = f"max_model_len {model_info.max_model_len:,}"
    return [
        ("Model", ", ".join(model.names)),
        ("  Device", f"{model.device}, {model.min_replicas} replica(s) of {model.tensor_parallel_size} rank(s)"),
        ("  KV cache", capacity) if model_info.kv_cache_tokens else ("  Input", input_limit),
    ]


def _format_curl_command(settings: Settings, url: str) -> str:
    model = settings.models[0]
    pooling_config = None
    with suppress(ModelLoadError):  # a model that is scaled to zero has not been validated
        pooling_config = read_pooling_config(model)
    path, fields = _get_example_request(pooling_config)
    body = {"model": model.name, **fields}
    arguments = ["curl", url + path]
    if settings.api_keys:
        arguments += ["-H", '"Authorization: Bearer $KEY"']
    arguments += ["-H", "'content-type: application/json'", "-d", shlex.quote(json.dumps(body))]
    return " ".join(arguments)


def _get_example_request(pooling_config: PoolingConfig | None) -> tuple[str, dict[str, object]]:
    """Return the path and the body's fields."""
    if pooling_config is None:
        return "/v1/chat/completions", {"messages": [{"role": "user", "content": "Hello"}], "max_tokens": 60}
    if len(pooling_config.labels) == 1:
        return "/v1/rerank", {"query": "Where is Paris?", "documents": ["Cats purr.", "Paris is in France."]}
    return "/classify" if pooling_config.labels else "/v1/embeddings", {"input": "Hello"}
