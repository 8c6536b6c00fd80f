import json
import os
from pathlib import Path

import pytest
import torch
from tokenizers import Tokenizer

from actors.checkpoint import get_model_directory
from actors.settings import ModelSettings

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"

# Triton reads this variable on import, and transformers imports Triton. With a GPU, tests run the compiled kernels.
if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"


def is_xdist_worker(config):
    return hasattr(config, "workerinput")


def is_cluster_test(item):
    return item.path.parent.name == "cluster"


def pytest_configure(config):
    if is_xdist_worker(config):  # with several workers, OpenMP threads would oversubscribe the cores and spin-wait
        torch.set_num_threads(1)


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(config, items):
    """Group tests by module, so that each fixture is built once. All tests that need Ray form the first group."""
    if is_xdist_worker(config):
        items.sort(key=lambda item: not is_cluster_test(item))
        for item in items:
            item.add_marker(pytest.mark.xdist_group("ray" if is_cluster_test(item) else item.path.stem))


@pytest.fixture(scope="session")
def shared_data_directory():
    """External data sets, in ../shared/data relative to the repository. Skips the test if they are absent."""
    directory = Path(__file__).parents[2] / "shared" / "data"
    if not directory.is_dir():
        pytest.skip("../shared/data does not exist")
    return directory


@pytest.fixture(scope="session")
def smollm_directory():
    """The default model's directory, which `make test` downloads."""
    return get_model_directory(ModelSettings(model=DEFAULT_MODEL), weights=True)


@pytest.fixture(scope="session")
def vision_directory(smollm_directory, tmp_path_factory):
    """SmolLM2's vocabulary, with the image tokens and template of Idefics3. An image tile has 4 tokens."""
    directory = tmp_path_factory.mktemp("vision")
    tokenizer = Tokenizer.from_file(str(smollm_directory / "tokenizer.json"))
    tile_tokens = [f"<row_{row}_col_{column}>" for row in (1, 2) for column in (1, 2)]
    tokenizer.add_special_tokens(["<image>", "<fake_token_around_image>", "<global-img>", *tile_tokens])
    tokenizer.save(str(directory / "tokenizer.json"))
    template = (
        "<|im_start|>{% for m in messages %}{{ m.role | capitalize }}:{{ ' ' if m.content[0].type != 'image' }}"
        "{% for part in m.content %}{{ '<image>' if part.type == 'image' else part.text }}{% endfor %}<|im_end|>\n"
        "{% endfor %}{{ 'Assistant:' if add_generation_prompt }}"
    )
    files = {
        "config.json": {
            "model_type": "idefics3",
            "image_token_id": tokenizer.token_to_id("<image>"),
            "vision_config": {"patch_size": 16},
        },
        "preprocessor_config.json": {"size": {"longest_edge": 128}, "max_image_size": {"longest_edge": 64}},
        "tokenizer_config.json": {"eos_token": "<|im_end|>"},
        "chat_template.json": {"chat_template": template},
    }
    for name, contents in files.items():
        (directory / name).write_text(json.dumps(contents))
    return directory
