import json

import jsonschema
import pytest

from tests.api.fake_server import run_server, write_reasoning_checkpoint


@pytest.fixture(scope="package")
def shared_server(smollm_directory):
    with run_server({"small": smollm_directory}) as server:
        yield server


@pytest.fixture
def server(shared_server):
    shared_server.engine_clients["small"].reset()
    return shared_server


@pytest.fixture
def engine(server):
    return server.engine_clients["small"]


@pytest.fixture(scope="package")
def shared_reasoning_server(smollm_directory, shared_data_directory, tmp_path_factory):
    directory = tmp_path_factory.mktemp("reasoning")
    write_reasoning_checkpoint(directory, smollm_directory, shared_data_directory)
    with run_server({"reasoning": directory}) as server:
        yield server


@pytest.fixture
def reasoning_server(shared_reasoning_server):
    shared_reasoning_server.engine_clients["reasoning"].reset()
    return shared_reasoning_server


@pytest.fixture
def reasoning_engine(reasoning_server):
    return reasoning_server.engine_clients["reasoning"]


@pytest.fixture(scope="package")
def shared_vision_server(vision_directory):
    with run_server({"vision": vision_directory}, model_settings={"limit_mm_per_prompt": {"image": 4}}) as server:
        yield server


@pytest.fixture
def vision_server(shared_vision_server):
    shared_vision_server.engine_clients["vision"].reset()
    return shared_vision_server


@pytest.fixture
def vision_engine(vision_server):
    return vision_server.engine_clients["vision"]


def _expand_nullable(node):
    """Rewrite OpenAPI's `nullable` keyword, which JSON Schema ignores, as `anyOf`."""
    if isinstance(node, list):
        return [_expand_nullable(item) for item in node]
    if not isinstance(node, dict):
        return node
    node = {key: _expand_nullable(value) for key, value in node.items()}
    return {"anyOf": [node, {"type": "null"}]} if node.get("nullable") is True else node


@pytest.fixture(scope="package")
def assert_matches_openapi(shared_data_directory):
    """A function that validates a value against a named schema of OpenAI's specification."""
    specification = json.loads((shared_data_directory / "specs/openai-openapi.json").read_bytes())
    components = {"schemas": _expand_nullable(specification["components"]["schemas"])}

    def validate_value(value, schema_name):
        schema = {"$ref": f"#/components/schemas/{schema_name}", "components": components}
        jsonschema.Draft202012Validator(schema).validate(value)

    return validate_value
