"""Ray Serve LLM's `llm_configs`."""

import pytest
import yaml

from actors.common.placement import get_rank_resources, resolve_device
from actors.errors import ModelLoadError
from actors.settings import Settings
from benchmarks.harness.servers import ROOT
from serve_app import build_app
from serve_app.cli.arguments import build_parser, parse_config
from serve_app.cli.validation import check_resources
from serve_app.llm_configs import convert_llm_configs

MINIMAL_CONFIG = {"model_loading_config": {"model_id": "org/model"}}


def convert_config(**fields):
    (model,) = Settings.model_validate(convert_llm_configs({"llm_configs": [MINIMAL_CONFIG | fields]})).models
    return model


def test_each_section_maps_to_model_settings():
    model = convert_config(
        model_loading_config={"model_id": "a", "model_source": {"bucket_uri": "s3://b/c"}, "tokenizer_source": "d"},
        engine_kwargs={"tensor_parallel_size": 2, "enable_lora": True, "max_loras": 4},
        deployment_config={
            "autoscaling_config": {"min_replicas": 2, "initial_replicas": 2, "max_replicas": 3},
            "max_ongoing_requests": 64,
            "max_queued_requests": -1,
        },
        accelerator_type="L4",
        lora_config={"dynamic_lora_loading_path": "s3://b/adapters", "max_num_adapters_per_replica": 16},
        llm_engine="vLLM",
        runtime_env={},
    )
    assert (model.name, model.model, model.tokenizer, model.tensor_parallel_size) == ("a", "s3://b/c", "d", 2)
    assert (model.min_replicas, model.max_replicas, model.max_num_seqs, model.max_loras) == (2, 3, 64, 4)
    assert model.lora_config.dynamic_lora_loading_path == "s3://b/adapters"
    assert get_rank_resources(resolve_device(model, has_gpu=False)).keys() == {"CPU", "GPU", "accelerator_type:L4"}


def test_absent_accelerator_type_is_rejected_on_one_machine():
    resources = {"CPU": 8, "GPU": 1, "accelerator_type:H100": 1}
    check_resources(Settings(models=[convert_config(accelerator_type="H100")]), resources)
    with pytest.raises(ModelLoadError, match="L4, but this machine has H100"):
        check_resources(Settings(models=[convert_config(accelerator_type="L4")]), resources)


def test_model_id_and_replicas_have_ray_defaults():
    assert (convert_config().model, convert_config().max_replicas) == ("org/model", 1)
    assert convert_config(deployment_config={"num_replicas": "auto"}).max_replicas == 100


def test_autoscaling_options_reach_serve():
    autoscaling = {"max_replicas": 4, "initial_replicas": 2, "upscaling_factor": 0.5, "look_back_period_s": 30}
    config = MINIMAL_CONFIG | {"deployment_config": {"autoscaling_config": autoscaling}}
    (engine,) = build_app({"llm_configs": [config]})._bound_deployment.init_args[1].values()
    assert engine._bound_deployment._deployment_config.autoscaling_config.model_dump().items() >= autoscaling.items()


def test_llm_config_object_with_vllm_variables_converts():
    from ray.llm._internal.serve.core.configs.llm_config import LLMConfig  # `ray.serve.llm` imports vLLM

    config = LLMConfig(
        **MINIMAL_CONFIG,
        accelerator_type="A10",
        lora_config={"dynamic_lora_loading_path": "s3://b/adapters"},
        runtime_env={"env_vars": {"VLLM_USE_V1": "1"}},
        log_engine_metrics=False,
    )
    (model,) = Settings.model_validate(convert_llm_configs({"llm_configs": [config]})).models
    assert (model.model, model.accelerator_type, model.has_lora) == ("org/model", "A10G", True)
    assert convert_config(accelerator_type="A10").accelerator_type == "A10G"


def test_llm_config_can_be_yaml_path(tmp_path):
    (tmp_path / "model.yaml").write_text(yaml.safe_dump(MINIMAL_CONFIG))
    args = {"llm_configs": [str(tmp_path / "model.yaml")], "ingress_deployment_config": {"num_replicas": 2}}
    settings = Settings.model_validate(convert_llm_configs(args))
    assert (settings.models[0].model, settings.ingress.num_replicas) == ("org/model", 2)


def test_command_line_flags_override_llm_configs():
    config = parse_config(
        build_parser("serve", None), [str(ROOT / "examples/ray_serve_llm.yaml"), "--dtype", "float32"]
    )
    assert [(model.name, model.dtype) for model in config.settings.models] == [("smollm", "float32")]


@pytest.mark.parametrize(
    ("fields", "name"),
    [
        ({"runtime_env": {"env_vars": {"A": "1"}}}, "llm_configs.0.runtime_env.env_vars.A"),
        ({"runtime_env": {"env_vars": {"VLLM_API_KEY": "1"}}}, "VLLM_API_KEY"),
        ({"llm_engine": "other"}, "llm_engine"),
        ({"model_loading_config": {}}, "model_id"),
        ({"engine_kwargs": {"absent_option": 1}}, "absent_option"),
        ({"engine_kwargs": {"model": "other"}}, "engine_kwargs.model"),
        ({"deployment_config": {"user_config": {"a": 1}}}, "deployment_config.user_config"),
        ({"deployment_config": {"autoscaling_config": {"policy": {"a": 1}}}}, "policy"),
        ({"deployment_config": {"autoscaling_config": {"initial_replicas": 2}}}, "initial_replicas"),
        ({"deployment_config": {"autoscaling_config": {"metrics_interval_s": 10}}}, "look_back_period_s"),
        ({"lora_config": {"download_timeout_s": 30}}, "lora_config.download_timeout_s"),
    ],
)
def test_unsupported_option_is_rejected_by_name(fields, name):
    with pytest.raises(ValueError, match=name):
        build_app({"llm_configs": [MINIMAL_CONFIG | fields]})
