"""How settings and requests name adapters, and how adapters enter cache keys and routing."""

import shlex
import shutil
from collections import Counter
from types import SimpleNamespace

import pytest

from actors.errors import ModelLoadError
from actors.peft_files import CONFIG_FILE_NAME
from actors.protocol.lora import AdapterReference
from serve_app.cli import check
from serve_app.cli.arguments import build_parser, parse_config
from serve_app.dispatch.dispatcher import compute_cache_key
from serve_app.dispatch.prefix_affinity import PrefixAffinity
from tests.api.fake_server import USER_MESSAGES, assert_error_response, run_server
from tests.lora.adapters import make_request


@pytest.fixture(scope="module")
def site(tiny_llama, smollm_directory, tmp_path_factory):
    directory = tmp_path_factory.mktemp("site")
    root = directory / "root"
    for path in (root / "team" / "sql", directory / "outside", directory / "root-sibling"):
        shutil.copytree(tiny_llama.adapter_directories[0], path)
    (root / "link").symlink_to(directory / "outside")
    model_settings = {
        "lora_modules": {"static": str(tiny_llama.adapter_directories[1])},
        "lora_config": {"dynamic_lora_loading_path": str(root)},
    }
    with run_server({"small": smollm_directory}, model_settings=model_settings) as server:
        yield SimpleNamespace(server=server, engine=server.engine_clients["small"], root=root, directory=directory)


def parse_model_settings(command_line):
    return parse_config(build_parser("headrace serve", ""), shlex.split(command_line)).settings.models[0]


def test_flags_accept_vllm_forms():
    settings = parse_model_settings(
        """m --enable-lora --max-loras 4 --max-lora-rank 64 --lora-modules a=/x=1 """
        """'{"name": "b", "path": "org/b", "base_model_name": "m"}' """
        """--lora-config '{"dynamic_lora_loading_path": "/d"}'"""
    )
    assert [(module.name, module.path) for module in settings.lora_modules] == [("a", "/x=1"), ("b", "org/b")]
    assert (settings.max_loras, settings.max_lora_rank) == (4, 64)
    assert settings.lora_config.dynamic_lora_loading_path == "/d"


@pytest.mark.parametrize(("modules", "message"), [("/x", "NAME=PATH"), ("a=x a=y", "in use"), ("m=x", "in use")])
def test_flags_reject_invalid_lora_modules(modules, message):
    with pytest.raises(ModelLoadError, match=message):
        parse_model_settings(f"m --lora-modules {modules}")


def test_check_names_invalid_adapter(tiny_llama, smollm_directory):
    with pytest.raises(ModelLoadError, match="adapter 'big': its rank is 24"):
        check.main([str(smollm_directory), "--lora-modules", f"big={tiny_llama.adapter_directories[2]}"])
    with pytest.raises(ModelLoadError, match="adapter 'other': it is for another base model"):
        check.main([str(smollm_directory), "--lora-modules", f"other={tiny_llama.adapter_directories[0]}"])


def test_models_route_lists_adapter_with_parent(site):
    cards = site.server.http.get("/v1/models").json()["data"]
    assert [(card["id"], card.get("parent")) for card in cards] == [("small", None), ("static", "small")]
    assert site.server.openai.models.retrieve("small:team/sql").id == "small:team/sql"
    assert_error_response(site.server.http.get("/v1/models/small:absent"), 404)


@pytest.mark.parametrize("name", ["static", "small:team/sql"])
def test_request_names_adapter_as_model(site, name):
    assert site.server.post_chat(model=name).json()["model"] == name
    assert site.engine.request.adapter.name == name
    assert site.server.anthropic.messages.create(model=name, messages=USER_MESSAGES, max_tokens=4).model == name
    assert site.server.post("/tokenize", model=name, prompt="hi").is_success
    site.server.post_chat()
    assert site.engine.request.adapter is None


@pytest.mark.parametrize(
    "adapter_id",
    [
        "../outside",
        "team/../../outside",
        "../root-sibling",
        "{directory}/outside",
        "link",
        "",
        ".",
        "team",
        "a\0",
        "é" * 200,
        "x" * 5000,
    ],
    ids=range(11),
)
def test_request_cannot_name_path_outside_dynamic_directory(site, adapter_id):
    response = site.server.post_chat(model=f"small:{adapter_id.format(directory=site.directory)}")
    assert assert_error_response(response, 404)["code"] == "model_not_found"


def test_rewritten_adapter_changes_response_cache_key(site, tiny_llama):
    def get_cache_key():
        assert site.server.post_chat(model="small:new", temperature=0).is_success
        return compute_cache_key(site.engine.request, "fingerprint", None)

    assert_error_response(site.server.post_chat(model="small:new"), 404)
    shutil.copytree(tiny_llama.adapter_directories[0], site.root / "new")
    first_key = get_cache_key()
    assert get_cache_key() == first_key
    shutil.copytree(tiny_llama.adapter_directories[1], site.root / "new", dirs_exist_ok=True)
    assert get_cache_key() != first_key
    (site.root / "new" / CONFIG_FILE_NAME).write_text('{"use_dora": true}')
    error = assert_error_response(site.server.post_chat(model="small:new"))
    assert "DoRA" in error["message"]
    assert str(site.root) not in error["message"]


def make_adapter_request(index, token_id=1):
    return make_request([token_id], AdapterReference("name", "source", None, b"%d" % index))


def test_affinity_keeps_adapter_on_its_replicas_until_overloaded():
    affinity = PrefixAffinity()
    assert affinity.select_replica(make_adapter_request(0), {"a": 0}) == "a"
    assert affinity.select_replica(make_adapter_request(0, 2), {"a": 3, "b": 0, "c": 0}) == "a"
    assert affinity.select_replica(make_adapter_request(0, 3), {"a": 9, "b": 0}) == "b"
    assert affinity.select_replica(make_adapter_request(0, 4), {"a": 3, "b": 2, "c": 0}) == "b"


def test_affinity_instances_agree_on_and_spread_unseen_adapters():
    loads = dict.fromkeys("abc", 0)
    first, second = (
        [PrefixAffinity().select_replica(make_adapter_request(i), loads) for i in range(60)] for _ in range(2)
    )
    assert first == second
    assert min(Counter(first)[replica_id] for replica_id in loads) >= 10
