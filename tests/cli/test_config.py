"""Parsing, merging and validating the arguments and config files of `headrace serve`."""

import codecs
import shlex

import pytest
import yaml

from actors.errors import ModelLoadError
from actors.settings import ModelSettings, Settings
from benchmarks.harness.servers import ROOT
from serve_app.cli.arguments import build_parser, parse_config
from serve_app.cli.validation import check_resources, validate_serve_config

DEFAULT_CONFIG = (ROOT / "config.yaml").read_text()


@pytest.fixture
def load_config(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def load(command_line="c.yaml", contents=""):
        """Write `contents` to c.yaml, then parse and validate `command_line`."""
        (tmp_path / "c.yaml").write_bytes(contents if isinstance(contents, bytes) else contents.encode())
        config = parse_config(build_parser("headrace serve", ""), shlex.split(command_line))
        validate_serve_config(config)
        return config

    return load


def test_config_from_model_name_inherits_config_yaml(load_config):
    expected = load_config(contents=DEFAULT_CONFIG).document
    assert expected == yaml.safe_load(DEFAULT_CONFIG)
    expected["applications"][0]["args"] = {"models": [{"model": "m"}]}
    assert load_config("m").document == expected


def test_config_accepts_vllm_flags_and_flat_file(load_config):
    from_flags = load_config(
        "m -tp 2 --max_model_len=8K --dtype BF16 --no-enable-prefix-caching --port 81 --api-key a b"
    )
    text = "tensor-parallel-size: 2\nmax-model-len: 8K\ndtype: bf16\nenable-prefix-caching: no\nport: 81\napi-key: a,b"
    for config in (from_flags, load_config("m --config c.yaml", text), load_config(contents=f"{text}\nmodel: m")):
        (model,) = config.settings.models
        assert model == ModelSettings(
            model="m", tensor_parallel_size=2, max_model_len=8192, dtype="bfloat16", enable_prefix_caching=False
        )
        assert [key.get_secret_value() for key in config.settings.api_keys] == ["a", "b"]
        assert config.document["http_options"] == {"host": "127.0.0.1", "port": 81}


@pytest.mark.parametrize(
    ("name", "key"),
    [
        ("ingress", "num_replicas"),
        ("grammar", "num_compilers"),
        ("response_cache", "ttl_s"),
        ("stored_responses", "ttl_s"),
        ("autoscaling_config", "max_replicas"),
    ],
)
def test_section_flag_takes_json_or_dotted_key(load_config, name, key):
    expected = load_config(contents=f"model: m\n{name}: {{{key}: 3}}").settings
    assert expected != load_config("m").settings
    assert load_config(f"""m --{name} '{{"{key}": 3}}'""").settings == expected
    assert load_config(f"m --{name}.{key} 3").settings == expected


def test_config_accepts_image_flags_and_rejects_wildcard_domain(load_config):
    flags = """--limit-mm-per-prompt '{"image": {"count": 2, "width": 512}, "video": 0}' --allowed-media-domains"""
    for domains in ("A.example https://bücher.example:81/", "a.example,xn--bcher-kva.example:81"):
        (model,) = load_config(f"m {flags} {domains}").settings.models
        assert model.limit_mm_per_prompt.image == 2
        assert model.allowed_media_domains == ["a.example", "xn--bcher-kva.example:81"]
    with pytest.raises(ModelLoadError, match="is not a host"):
        load_config("m --allowed-media-domains *.example")


def test_config_flag_overrides_every_model_and_alias(load_config):
    contents = "models: [{model: a, max-num-seqs: 1}, {model: b}]"
    settings = load_config("c.yaml --max-num-seqs 3 --response-cache '{\"enabled\": false}'", contents).settings
    assert [model.max_num_seqs for model in settings.models] == [3, 3]
    assert not settings.response_cache.enabled


@pytest.mark.parametrize(
    "encoded",
    [
        DEFAULT_CONFIG.replace("\n", "\r\n").encode(),
        codecs.BOM_UTF8 + DEFAULT_CONFIG.encode(),
        DEFAULT_CONFIG.encode("utf-16"),
    ],
    ids=["crlf", "bom", "utf-16"],
)
def test_config_accepts_windows_encodings(load_config, encoded):
    assert load_config(contents=encoded) == load_config(contents=DEFAULT_CONFIG)


@pytest.mark.parametrize("template", ["{}---\n", "---\n{}...\n", "---\n---\n{}--- # end"])
def test_config_ignores_empty_documents(load_config, template):
    assert load_config(contents=template.format(DEFAULT_CONFIG)) == load_config(contents=DEFAULT_CONFIG)


def test_config_preserves_numeric_strings(load_config):
    settings = load_config(contents="model: m\nrevision: 1.10\napi_keys: [0123]\ngpu_memory_utilization: 0.80").settings
    (model,) = settings.models
    (api_key,) = settings.api_keys
    assert model.revision == "1.10"
    assert api_key.get_secret_value() == "0123"
    assert model.gpu_memory_utilization == 0.8


@pytest.mark.parametrize(
    ("command_line", "contents", "message"),
    [
        ("", "", "specify a model"),
        ("d.yaml", "", "cannot read d.yaml: No such file"),
        ("c.yaml", "", "c.yaml must be a mapping of `name: value` entries"),
        ("c.yaml", "model: m\n\tapi_key: hunter2", "line 2: YAML allows no tab"),
        ("c.yaml", "model: m\napi_key: [hunter2\n", "c.yaml, line 3"),
        ("c.yaml", "model: m\nmodel: n", "'model' is set twice"),
        ("c.yaml", "model: m\nmax-num-seqs: 1\nmax_num_seqs: 2", "'max_num_seqs' is set twice"),
        ("c.yaml", "model: caf\xe9\n".encode("cp1252"), "not valid UTF-8"),
        ("c.yaml", DEFAULT_CONFIG.replace("http_options", "http_option"), "did you mean 'http_options'"),
        ("c.yaml", "applications: []", "a list of one"),
        ("m --apikey hunter2", "", "unknown setting '--apikey'; did you mean 'api_key'"),
        ("m hunter2", "", "a value with no flag"),
        ("c.yaml", "model: m\napi_key:", "not empty"),
        ("c.yaml", "models:\n- model: m\n\xa0 dtype: bf16", "line 3: replace the no-break space"),
        ("m --api-key ''", "", "not empty"),
        ("m --port 99999", "", "port: Input should be less"),
        ("c.yaml", "model: m\n---\napi_key: hunter2", "has 2 YAML documents"),
        ("m --hf-token hunter2", "", "set the HF_TOKEN"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_config_error_names_cause_without_quoting_api_key(load_config, command_line, contents, message):
    with pytest.raises(ModelLoadError, match=message) as raised:
        load_config(command_line, contents)
    assert "hunter2" not in str(raised.value)


def test_check_resources_rejects_unplaceable_ranks():
    settings = Settings(models=[{"model": "m", "tensor_parallel_size": 2, "num_replicas": 2}])
    check_resources(settings, {"CPU": 1})
    check_resources(settings, {"CPU": 1, "GPU": 4})
    with pytest.raises(ModelLoadError, match=r"need 4 GPU.* has 2"):
        check_resources(settings, {"CPU": 1, "GPU": 2})
    fractional_settings = Settings(models=[{"model": "m", "gpus_per_rank": 0.6, "num_replicas": 3}])
    with pytest.raises(ModelLoadError, match="span GPUs"):
        check_resources(fractional_settings, {"CPU": 1, "GPU": 2})


@pytest.mark.parametrize(
    ("command_line", "contents", "expected"),
    [
        ("m --config c.yaml", "no-enable-prefix-caching: true", False),
        ("m --config c.yaml", "no-enable-prefix-caching: 'false'", True),
        ("m --config c.yaml", "no-enable-prefix-caching:", True),
        ("c.yaml", "models: [{model: m, no_enable_prefix_caching: yes}]", False),
        ("c.yaml --enable-prefix-caching", "model: m\nno-enable-prefix-caching: true", True),
        ("c.yaml --enable-prefix-caching", "models: [{model: m, no-enable-prefix-caching: true}]", True),
    ],
)
def test_config_negated_key_inverts_boolean(load_config, command_line, contents, expected):
    assert load_config(command_line, contents).settings.models[0].enable_prefix_caching is expected


@pytest.mark.parametrize(
    ("entry", "message"),
    [
        ("no-speculation: true\nspeculation: true", "'speculation' is set twice"),
        ("no-speculation: maybe", "must be true or false"),
        ("disable-prefix-caching: true", "did you mean 'no_enable_prefix_caching'"),
        ("no-enable-prefix-cache: true", "did you mean 'no_enable_prefix_caching'"),
        ("no-enable-chunked-prefill: true", "cannot be disabled"),
        ("no-quantization: true", "unknown setting 'no-quantization'; (?!did you mean 'quantization')"),
    ],
)
def test_config_negated_key_error_preserves_negation(load_config, entry, message):
    with pytest.raises(ModelLoadError, match=message):
        load_config("m --config c.yaml", entry)
