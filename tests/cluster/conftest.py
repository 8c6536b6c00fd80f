"""One Ray cluster for this package, started by `headrace serve`. Each module deploys its own application on it."""

import pytest
import yaml

from benchmarks.harness.servers import DEFAULT_CONFIG_PATH, read_config, run_headrace
from benchmarks.harness.tiny_model import save_tiny_model
from tests.cluster.cluster import ClusterFixture


@pytest.fixture(scope="package")
def cluster(smollm_directory, tmp_path_factory):
    config = read_config(DEFAULT_CONFIG_PATH)
    config["proxy_location"] = "HeadOnly"  # the proxies of several nodes on one machine would bind the same port
    # These set how soon and how often the deployment status reports a replica's missing resources.
    config["controller_options"]["runtime_env"]["env_vars"] |= {
        "RAY_SERVE_SLOW_STARTUP_WARNING_S": "5",
        "RAY_SERVE_SLOW_STARTUP_WARNING_PERIOD_S": "5",
    }
    config_path = tmp_path_factory.mktemp("cluster") / "config.yaml"
    config_path.write_text(yaml.safe_dump(config))
    with run_headrace(config_path=config_path) as server:
        yield ClusterFixture(server, config)


@pytest.fixture(scope="package")
def tiny_model_settings(smollm_directory, tmp_path_factory):
    """The settings of a tiny random model with a real tokenizer."""
    model_directory = tmp_path_factory.mktemp("tiny")
    save_tiny_model(model_directory, smollm_directory)
    return {
        "model": str(model_directory),
        "served_model_name": "tiny",
        "device": "cpu",
        "dtype": "float32",
        "kv_cache_memory_bytes": 2**24,
    }
