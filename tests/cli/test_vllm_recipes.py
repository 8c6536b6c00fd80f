"""`headrace check` on the command lines of github.com/vllm-project/recipes, with real configs and chat templates.

Each line's model is replaced by a config of its family, with a stand-in tokenizer, on a CPU with an H200's memory.
"""

import shlex

import pytest

from serve_app.cli import main

AVAILABLE_BYTES = 141 * 10**9
CONFIG_FILES = {
    "GPT-OSS_Hopper.yaml": """
async-scheduling: true
no-enable-prefix-caching: true
max-cudagraph-capture-size: 2048
max-num-batched-tokens: 8192
stream-interval: 20
""",
    "Llama3.3_Hopper.yaml": """
kv-cache-dtype: fp8
async-scheduling: true
no-enable-prefix-caching: true
max-num-batched-tokens: 8192
""",
}
ACCEPTED_RECIPES = [
    ("gpt-oss-20b", "--async-scheduling"),
    ("gpt-oss-20b", "--config GPT-OSS_Hopper.yaml"),
    (
        "gpt-oss-20b",
        """--compilation-config '{"compile_sizes": [1, 2, 4, 8, 16, 24, 32, 64, 128, 256, 4096, 8192],
        "full_cuda_graph": true}' --block-size 64""",
    ),
    (
        "gpt-oss-20b",
        """--tensor_parallel_size 8 --max-model-len 131072 --max-num-batched-tokens 10240 --max-num-seqs 128
        --gpu-memory-utilization 0.85 --no-enable-prefix-caching""",
    ),
    (
        "gemma-4-26b-a4b",
        "--max-model-len 16384 --enable-auto-tool-choice --reasoning-parser gemma4 --tool-call-parser gemma4",
    ),
    ("gemma-4-e4b", "--max-model-len 8192 --limit-mm-per-prompt image=4,video=1"),
    (
        "qwen3-coder-480b",
        "--tensor-parallel-size 8 --max-model-len 32000 --enable-auto-tool-choice --tool-call-parser qwen3_coder",
    ),
    (
        "qwen3-vl-2b-instruct",
        """--tensor-parallel-size 8 --limit-mm-per-prompt.video 0 --mm-encoder-tp-mode data
        --mm-processor-cache-type shm --async-scheduling --gpu-memory-utilization 0.95""",
    ),
    (
        "qwen3.5-27b",
        """--tensor-parallel-size 8 --speculative-config '{"method": "mtp", "num_speculative_tokens": 1}'
        --reasoning-parser qwen3""",
    ),
    (
        "qwen3.6-35b-a3b-nvfp4",
        "-tp 2 --enable-expert-parallel --language-model-only --reasoning-parser qwen3 --enable-prefix-caching",
    ),
]
REJECTED_RECIPES = [
    (
        "qwen3-coder-480b",
        "--enable-expert-parallel --data-parallel-size 8 --enable-auto-tool-choice --tool-call-parser qwen3_coder",
        "expert parallelism across data-parallel ranks is not implemented",
    ),
    ("gpt-oss-20b", "--tool-server demo", "'--tool-server' is not supported: the server runs no tools"),
    # The remaining lines need a GPU only for their KV cache's type.
    ("llama-3.1-8b-instruct", "--config Llama3.3_Hopper.yaml", "this device cannot run kv_cache_dtype fp8"),
    (
        "qwen3.6-35b-a3b-nvfp4",
        """--trust-remote-code --quantization modelopt_fp4 --kv-cache-dtype fp8 --block-size 128 --moe-backend marlin
        --attention-backend flashinfer --attention-config '{"use_trtllm_attention":true}' --gpu-memory-utilization 0.9
        --max-num-seqs 8 --max-num-batched-tokens 8192 --async-scheduling --enable-chunked-prefill
        --enable-prefix-caching --skip-mm-profiling --load-format fastsafetensors""",
        "this device cannot run kv_cache_dtype fp8",
    ),
]


@pytest.fixture
def check_recipe(shared_data_directory, smollm_directory, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr("actors.worker.load_plan.get_available_memory", lambda settings, device: AVAILABLE_BYTES)
    monkeypatch.chdir(tmp_path)
    for name, contents in CONFIG_FILES.items():
        (tmp_path / name).write_text(contents)

    def run_check(model_name, flags):
        directory = tmp_path / model_name
        directory.mkdir()
        for name in ("tokenizer.json", "tokenizer_config.json"):
            (directory / name).symlink_to(smollm_directory / name)
        for path in (shared_data_directory / "models" / model_name).iterdir():
            (directory / path.name).unlink(missing_ok=True)
            (directory / path.name).symlink_to(path)
        main(["check", model_name, "--device=cpu", *shlex.split(flags)])
        return capsys.readouterr().out

    return run_check


@pytest.mark.parametrize(("model_name", "flags"), ACCEPTED_RECIPES, ids=lambda value: value[:24])
def test_check_accepts_recipe(check_recipe, model_name, flags):
    assert f"{model_name} fits" in check_recipe(model_name, flags)


@pytest.mark.parametrize(("model_name", "flags", "message"), REJECTED_RECIPES, ids=lambda value: value[:24])
def test_check_rejects_recipe_and_names_feature(check_recipe, model_name, flags, message):
    with pytest.raises(SystemExit, match=message):
        check_recipe(model_name, flags)


def test_check_rejects_format_name_for_unquantized_checkpoint(check_recipe):
    with pytest.raises(SystemExit, match="is not quantized"):
        check_recipe("qwen3-8b", "--quantization awq")
