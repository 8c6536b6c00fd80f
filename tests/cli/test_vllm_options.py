"""vLLM's options, as flags, in config files and as keyword arguments."""

import logging
import shlex

import pytest

from actors.common import vllm_options
from actors.common.logging import logger
from actors.common.vllm_option_table import VLLM_OPTIONS
from actors.errors import ModelLoadError
from actors.settings import ModelSettings
from serve_app.cli.arguments import build_parser, parse_config
from serve_app.cli.config import FLAT_FIELDS

PARSER = build_parser("headrace serve", "")


def parse_model(command_line):
    (model,) = parse_config(PARSER, shlex.split(command_line)).settings.models
    return model


def get_error(command_line):
    with pytest.raises(ModelLoadError) as raised:
        parse_model(command_line)
    return str(raised.value)


def test_redundant_flags_are_logged_and_change_no_setting(caplog, monkeypatch):
    vllm_options._log_ignored_option.cache_clear()
    monkeypatch.setattr(logger, "propagate", True)
    with caplog.at_level(logging.INFO, "headrace"):
        model = parse_model("--block-size 16 --trust_remote_code m --enable-auto-tool-choice -pp 1 --no-enforce-eager")
    assert model == ModelSettings(model="m")
    assert len(caplog.messages) == 5
    assert "Ignoring trust_remote_code: code from a checkpoint is never executed" in caplog.messages


@pytest.mark.parametrize("name", VLLM_OPTIONS)
def test_option_has_same_verdict_as_flag_and_keyword(name):
    option = VLLM_OPTIONS[name]
    assert name not in FLAT_FIELDS
    flag = f"--{name}" if option.is_boolean else f"--{name} 7"
    value = True if option.is_boolean else 7
    if option.accepted_values is None or value in option.accepted_values:
        assert parse_model(f"m {flag}") == ModelSettings(model="m", **{name: value})
        return
    assert option.reason in get_error(f"m {flag}")
    with pytest.raises(ValueError, match="is not supported"):
        ModelSettings(model="m", **{name: value})
    assert ModelSettings(model="m", **{name: option.accepted_values[0]}) == ModelSettings(model="m")


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        ("-dp 3", {"num_replicas": 3}),
        ("-dp 3 --data-parallel-size-local 3", {"num_replicas": 3}),
        ("--cpu-offload-gb 0.0 --scheduler-reserve-full-isl --collect-detailed-traces model worker", {}),
        ("--download_dir=/my_models", {"download_dir": "/my_models"}),
        (
            """--default-chat-template-kwargs '{"enable_thinking":false}'""",
            {"default_chat_template_kwargs": {"enable_thinking": False}},
        ),
        ("""--override-generation-config '{"top_p": 0.90}'""", {"override_generation_config": {"top_p": 0.9}}),
        ("-tp=2 -ep", {"tensor_parallel_size": 2}),
        ("--task embed", {"runner": "pooling"}),
        ("--runner pooling --convert classify", {"runner": "pooling"}),
        ("-q awq_marlin", {"require_quantized_checkpoint": True}),
        ("--model-impl vllm", {"model_impl": "headrace"}),
        ("--load_format mistral --tokenizer_mode mistral --config_format mistral", {"load_format": "auto"}),
        ("--revision v1 --tokenizer-revision v1", {"revision": "v1"}),
        ("-O3 -cc.cudagraph_mode=NONE --cudagraph-capture-sizes 1 2 4", {}),
        ("--limit-mm-per-prompt image=4,audio=1", {"limit_mm_per_prompt": {"image": 4, "audio": 1}}),
        ("--limit-mm-per-prompt.image 2 --limit-mm-per-prompt.video=0", {"limit_mm_per_prompt": {"image": 2}}),
        ("--hf-overrides.a_b.c False --hf-overrides.d+ 1,x", {"hf_overrides": {"a_b": {"c": False}, "d": [1, "x"]}}),
        ("""-sc '{"method":"mtp","moe_backend":"triton"}'""", {"speculative_config": {"method": "mtp"}}),
        (
            """--rope-scaling '{"factor": 4.0}' --rope-theta 1e6 --hf-overrides '{"a": 1}'""",
            {"hf_overrides": {"rope_scaling": {"factor": 4.0}, "rope_theta": 1e6, "a": 1}},
        ),
    ],
)
def test_flag_converts_to_equivalent_setting(flags, expected):
    assert parse_model(f"m {flags}") == ModelSettings(model="m", **expected)


def test_flag_overrides_equivalent_in_config_file(tmp_path):
    path = tmp_path / "c.yaml"
    path.write_text("""data-parallel-size: 2\nserved-model-name: [a, b]\ndefault-chat-template-kwargs: '{"x": 1}'""")
    model = parse_model(f"m --config {path} --num-replicas 3 --served-model-name c")
    assert (model.num_replicas, model.names, model.default_chat_template_kwargs) == (3, ["c"], {"x": 1})


def test_served_model_name_takes_several_names_and_may_precede_model():
    assert parse_model("m --served-model-name small gpt-4o").names == ["small", "gpt-4o"]
    assert parse_model("--served-model-name small m") == ModelSettings(model="m", served_model_name="small")


def test_all_errors_are_reported_at_once(tmp_path):
    path = tmp_path / "c.yaml"
    path.write_text("cpu-offload-gb: 4")
    lines = get_error(f"m --config {path} -pp 2 --hf-token hunter2 --frobnicate hunter2 --dtype int3").splitlines()
    expected_fragments = ["5 errors", "offloaded", "'--pipeline-parallel-size'", "HF_TOKEN", "--frobnicate", "dtype"]
    for line, fragment in zip(lines, expected_fragments, strict=True):
        assert fragment in line
        assert "hunter2" not in line


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("-dp 8 -ep", "expert parallelism across data-parallel ranks"),
        ("-dp 2 --num-replicas 3", "'num_replicas' is set twice"),
        ("-dp 4 --data-parallel-size-local 2", "deploy on a Ray cluster"),
        ("--task reward", "must be one of"),
        ("--max-logprobs 100", "up to 20 logprobs"),
        ("--tokenizer-revision v1", "set `tokenizer`"),
        ("--hf-overrides.a", "needs a value"),
        ("--hf-overrides.a 1 --hf-overrides.a.b 2", "conflicts"),
        ("--hf-overrides {} --hf-overrides.a 1", "both as a whole and by key"),
    ],
)
def test_flag_error_names_cause(flags, message):
    assert message in get_error(f"m {flags}")


@pytest.mark.parametrize(
    ("flag", "expected"),
    [
        ("--max-model-length", "max_model_len"),
        ("--gpu-memory-utilisation", "gpu_memory_utilization"),
        ("--trust-remote-cod", "trust_remote_code"),
        ("--prot", "port"),
        ("--max-retries", None),
        ("--max-total-tokens", None),
        ("--min-replicas", None),
        ("--enable-metrics", None),
        ("--context-length", None),
    ],
)
def test_unknown_flag_gets_suggestion_only_for_near_miss(flag, expected):
    suggestion = get_error(f"m {flag} 1").partition("did you mean ")[2]
    assert suggestion == (f"{expected!r}?" if expected else "")
