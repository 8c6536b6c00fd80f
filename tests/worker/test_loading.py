"""Checkpoint reading, load errors and KV cache sizing."""

import json
import shutil
from fnmatch import fnmatch

import psutil
import pytest
import torch

from actors.checkpoint import compute_fingerprint, get_model_directory
from actors.errors import ModelLoadError
from actors.settings import ModelSettings
from actors.worker.kernels.reference import ReferenceBackend
from actors.worker.loading.safetensors_reader import CheckpointReader
from actors.worker.loading.sharding import DimShard
from tests.worker.checkpoints import edit_config, edit_tensors, save_checkpoint
from tests.worker.runner_utils import compute_all_logits, make_random_sequences, make_runner

KV_BYTES_PER_TOKEN = 2 * 2 * 2 * 16 * 4  # layers, keys and values, heads, head size, float32


@pytest.fixture
def model_directory(tmp_path):
    save_checkpoint(tmp_path)
    return tmp_path


def assert_load_error(model_directory, message, **settings):
    with pytest.raises(ModelLoadError, match=message):
        make_runner(model_directory, **settings)


@pytest.mark.parametrize(
    ("config_fields", "message"),
    [
        ({"architectures": ["MambaForCausalLM"]}, "MambaForCausalLM.*not transformers' causal language model"),
        ({"architectures": ["LlamaForSequenceClassification"]}, "LlamaForSequenceClassification"),
        ({"hidden_act": "relu"}, "hidden_act 'relu'"),
        ({"rope_parameters": {"rope_type": "dynamic", "rope_theta": 1e4, "factor": 2.0}}, "rope_type 'dynamic'"),
        ({"partial_rotary_factor": 0.5}, "partial_rotary_factor"),
        ({"hidden_size": "wide"}, "config.json is not valid"),
        ({"intermediate_size": 96}, r"gate_proj.weight has shape \[128, 64\], but the config implies \[96, 64\]"),
        ({"num_hidden_layers": 3}, "lacks the tensor model.layers.2"),
        ({"num_hidden_layers": 1}, "does not use: model.layers.1"),
        ({"vocab_size": 10**11}, "out of memory: the weights need"),
    ],
)
def test_load_error_names_unsupported_config_value(model_directory, config_fields, message):
    edit_config(model_directory, **config_fields)
    assert_load_error(model_directory, message)


def test_load_error_names_missing_lm_head(model_directory):
    edit_tensors(model_directory, lambda tensors: tensors.pop("lm_head.weight"))
    assert_load_error(model_directory, "lacks the tensor lm_head.weight")


def test_load_error_names_truncated_or_missing_file(model_directory):
    path = model_directory / "model.safetensors"
    path.write_bytes(path.read_bytes()[:-100])
    assert_load_error(model_directory, "cannot read .*model.safetensors")
    path.unlink()
    assert_load_error(model_directory, r"has no model\*.safetensors")


def write_index(model_directory, file_name):
    (model_directory / "model.safetensors.index.json").write_text(
        json.dumps({"weight_map": {"lm_head.weight": file_name}})
    )


def test_download_and_fingerprint_include_files_named_by_index(model_directory, monkeypatch):
    (model_directory / "model.safetensors").rename(
        model_directory / "layers-0.safetensors"
    )  # as in Qwen3.6's FP8 checkpoints
    (model_directory / "consolidated.safetensors").touch()
    write_index(model_directory, "layers-0.safetensors")
    snapshot = model_directory / "snapshots" / "abc"
    snapshot.mkdir(parents=True)

    def download_snapshot(source, allow_patterns, **kwargs):
        for path in model_directory.iterdir():
            if any(fnmatch(path.name, pattern) for pattern in allow_patterns):
                shutil.copy(path, snapshot)
        return snapshot

    monkeypatch.setattr("actors.checkpoint.snapshot_download", download_snapshot)
    settings = ModelSettings(model="someone/model")
    without_weights = compute_fingerprint(settings, get_model_directory(settings, weights=False))
    assert compute_fingerprint(settings, get_model_directory(settings, weights=True)) != without_weights
    assert [path.name for path in snapshot.glob("*.safetensors")] == ["layers-0.safetensors"]


def test_reader_strips_repeated_language_model_prefix(model_directory):
    name = "model.norm.weight"
    prefix = "model." + 3 * "language_model."
    edit_tensors(model_directory, lambda tensors: tensors.update({f"{prefix}norm.weight": tensors.pop(name)}))
    assert name in CheckpointReader(model_directory, torch.device("cpu"))


def test_reader_prefers_single_file_to_stale_index(model_directory):
    write_index(model_directory, "model-00001-of-00002.safetensors")
    assert "lm_head.weight" in CheckpointReader(model_directory, torch.device("cpu"))


def test_reader_reads_shard_of_file_larger_than_memory(tmp_path):
    num_rows = 2 * (psutil.virtual_memory().total + psutil.swap_memory().total) >> 20
    header = json.dumps(
        {"a": {"dtype": "I8", "shape": [num_rows, 2**20], "data_offsets": [0, num_rows << 20]}}
    ).encode()
    with (tmp_path / "model.safetensors").open("wb") as file:
        file.write(len(header).to_bytes(8, "little") + header)
        file.seek((num_rows << 20) - 2, 1)  # a sparse file, which takes no disk space
        file.write(bytes([3, 255]))
    last_shards = DimShard(num_rows, num_rows - 2, num_rows), DimShard(2**20, 2**20 - 2, 2**20)
    assert CheckpointReader(tmp_path, torch.device("cpu")).read("a", *last_shards).tolist() == [[0, 0], [3, -1]]


def test_max_model_len_is_trained_length_with_dual_chunk_attention(model_directory):
    edit_config(
        model_directory, dual_chunk_attention_config={"chunk_size": 128, "original_max_position_embeddings": 128}
    )
    assert make_runner(model_directory).capacity.max_model_len == 128


def test_load_error_lists_valid_tensor_parallel_sizes(model_directory):
    assert_load_error(model_directory, "these sizes work: 1, 2, 4$", tensor_parallel_size=3)
    assert_load_error(model_directory, "these sizes work: 1, 2$", tensor_parallel_size=4, quantization="int8")


def test_load_error_lists_supported_schemes_and_cache_dtypes(model_directory):
    class LimitedBackend(ReferenceBackend):
        supported_schemes = ("int8", "int4")
        supported_cache_dtypes = ("auto", "int8")

    assert_load_error(
        model_directory,
        "cannot run fp8 weights; it can run int8, int4",
        backend_class=LimitedBackend,
        quantization="fp8",
    )
    assert_load_error(
        model_directory, "kv_cache_dtype fp8; it can run auto, int8", backend_class=LimitedBackend, kv_cache_dtype="fp8"
    )


def test_dummy_weights_are_deterministic_and_need_no_file(model_directory):
    (model_directory / "model.safetensors").unlink()
    first, second = (
        compute_all_logits(make_runner(model_directory, load_format="dummy"), make_random_sequences(5))
        for _ in range(2)
    )
    assert torch.equal(first, second)
    assert first.isfinite().all()
    assert first.std() > 0


def test_default_cpu_kv_cache_is_capped_at_max_num_seqs_full_sequences(model_directory):
    capacity = make_runner(model_directory, max_num_seqs=3).capacity
    assert (capacity.num_blocks * capacity.block_size, capacity.max_model_len) == (3 * 512, 512)


def test_max_model_len_is_lowered_if_automatic_and_rejected_if_explicit(model_directory):
    cache_settings = {"kv_cache_memory_bytes": 160 * KV_BYTES_PER_TOKEN}
    assert make_runner(model_directory, **cache_settings).capacity.max_model_len == 160
    assert make_runner(model_directory, max_model_len=160, **cache_settings).capacity.max_model_len == 160
    assert_load_error(
        model_directory, "holds 160 tokens, and max_model_len is 161", max_model_len=161, **cache_settings
    )
    assert_load_error(model_directory, "max_model_len 513 is more than the model's 512", max_model_len=513)
    assert_load_error(model_directory, "out of memory", kv_cache_memory_bytes=10**15)
    assert_load_error(model_directory, "holds 0 tokens", kv_cache_memory_bytes=1)
