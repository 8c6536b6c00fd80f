import pytest
import torch
import transformers
from transformers import AutoModel

from actors.checkpoint import read_json
from actors.errors import ModelLoadError
from actors.settings import ModelSettings
from actors.worker.kernels.cpu.backend import CpuBackend
from actors.worker.models.transformers_backend.linear import KernelLinear
from actors.worker.models.transformers_backend.meta_model import build_meta_model, parse_hf_config
from actors.worker.models.transformers_backend.module_loader import load_modules

SIZES = {"vocab_size": 99, "hidden_size": 64, "num_hidden_layers": 2, "num_attention_heads": 2}


def load_base_model(directory, **options):
    backend = CpuBackend(torch.device("cpu"), torch.float32, num_threads=2)
    model = build_meta_model(AutoModel, parse_hf_config(read_json(directory, "config.json")), backend.activation_dtype)
    load_modules(model, ModelSettings(model=str(directory)), backend, **options)
    return model


@pytest.mark.parametrize("class_name", ["MPNetForMaskedLM", "GPT2LMHeadModel"])
@torch.inference_mode()
def test_load_modules_matches_transformers(tmp_path, class_name):
    torch.manual_seed(0)
    model_class = getattr(transformers, class_name)
    reference = model_class(model_class.config_class(**SIZES)).eval()
    reference.save_pretrained(tmp_path)
    model = load_base_model(tmp_path, prefixes=("embeddings.", "encoder.", "w", "h.", "ln_f."))
    model.pooler = None
    assert any(isinstance(module, KernelLinear) for module in model.modules())
    input_ids = torch.randint(2, 99, (7, 90))  # more rows than one chunk
    torch.testing.assert_close(model(input_ids)[0], reference.base_model(input_ids)[0], atol=1e-4, rtol=1e-4)


def test_load_modules_rejects_missing_tensor(tmp_path):
    transformers.MPNetForMaskedLM(transformers.MPNetConfig(**SIZES)).save_pretrained(tmp_path)
    with pytest.raises(ModelLoadError, match=r"lacks the tensor pooler\.dense\.weight"):
        load_base_model(tmp_path)
