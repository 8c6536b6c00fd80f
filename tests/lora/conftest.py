from types import SimpleNamespace

import pytest

from tests.lora.adapters import ADAPTER_OPTIONS, save_adapter
from tests.worker.checkpoints import save_checkpoint
from tests.worker.conftest import triton_interpreter

__all__ = ["triton_interpreter"]


@pytest.fixture(scope="session")
def tiny_llama(tmp_path_factory):
    """A tiny model, and one adapter for each entry of ADAPTER_OPTIONS."""
    root = tmp_path_factory.mktemp("lora")
    model = save_checkpoint(root / "base", attention_bias=True, mlp_bias=True)
    model.name_or_path = str(root / "base")
    directories = [root / "adapters" / str(index) for index in range(len(ADAPTER_OPTIONS))]
    peft_models = [
        save_adapter(model, directories[index], seed=index, **options)
        for index, options in enumerate(ADAPTER_OPTIONS.values())
    ]
    return SimpleNamespace(
        directory=root / "base", model=model, adapter_directories=directories, peft_models=peft_models
    )
