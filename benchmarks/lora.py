"""Throughput of the engine with a mix of LoRA adapters, relative to the base model, without HTTP or Ray.

The adapters are random, and target every linear layer. The cases alternate, and each reports its median round.
"""

import os
import statistics
import tempfile
import time
from pathlib import Path

import numpy as np

from actors.checkpoint import get_model_directory
from actors.engine.core import EngineCore
from actors.protocol.lora import AdapterReference
from actors.protocol.request import EngineRequest, SamplingParams, SequenceRequest
from actors.settings import ModelSettings
from actors.worker.model_runner import TorchModelRunner
from benchmarks.engine import measure_burst
from benchmarks.harness import servers
from benchmarks.harness.random_adapter import save_random_adapter
from serve_app.bench import report
from serve_app.bench.report import Row, parse_positive_int
from serve_app.processing.adapters import AdapterResolver

COLUMNS = ["case", "failed", "tokens/s", "% of base", "prefill tokens/s", "step p50 ms", "step p99 ms"]


def measure_load(core: EngineCore, adapter: AdapterReference, num_streams: int) -> str:
    """Describe the steps of `num_streams` base model streams before and while `adapter` loads."""
    for index in range(num_streams):
        core.add_request(index, EngineRequest(str(index), [SequenceRequest([index + 1], SamplingParams())]))

    def time_step() -> tuple[float, list[int]]:
        start_time = time.monotonic()
        core.step()
        _, finished_request_ids = core.pop_outputs()
        return 1000 * (time.monotonic() - start_time), finished_request_ids

    steps_before_ms = [time_step()[0] for _ in range(20)]
    sequence = SequenceRequest([1], SamplingParams(max_tokens=1))
    core.add_request(num_streams, EngineRequest("adapter", [sequence], adapter=adapter))
    steps_during_ms = []
    finished_request_ids: list[int] = []
    while num_streams not in finished_request_ids:
        step_ms, finished_request_ids = time_step()
        steps_during_ms.append(step_ms)
    for index in range(num_streams):
        core.abort_request(index)
    time_step()
    return (
        f"A new adapter gave its first token after {sum(steps_during_ms):.0f} ms. Meanwhile the longest step of "
        f"{num_streams} running streams took {max(steps_during_ms):.1f} ms; "
        f"the median before was {statistics.median(steps_before_ms):.1f} ms."
    )


def create_adapters(settings: ModelSettings, directory: Path, count: int) -> list[AdapterReference]:
    model_directory = get_model_directory(settings, weights=False)
    adapters = []
    for index in range(count):
        save_random_adapter(model_directory, directory / str(index), settings.max_lora_rank, seed=index)
        adapters.append(AdapterResolver(settings).read_adapter(f"adapter-{index}", str(directory / str(index))))
    return adapters


def main() -> None:
    parser = report.create_parser(__doc__)
    parser.add_argument("--adapters", type=parse_positive_int, default=8, help="adapters in the mix")
    parser.add_argument("--rank", type=parse_positive_int, default=16, help="the rank of each adapter")
    parser.add_argument("--streams", type=parse_positive_int, default=32, help="sequences per burst")
    parser.add_argument("--input-tokens", type=parse_positive_int, default=48, help="random tokens per prompt")
    parser.add_argument("--output-tokens", type=parse_positive_int, default=48, help="output tokens per sequence")
    parser.add_argument("--rounds", type=parse_positive_int, default=3, help="bursts per case; 1 is a quick run")
    parser.add_argument("--threads", type=parse_positive_int, default=os.cpu_count(), help="threads of a CPU model")
    servers.add_server_options(parser)
    options = parser.parse_args()
    overrides = {
        "max_num_seqs": options.streams + 1,
        "speculation": False,
        "gpu_memory_utilization": 0.45,  # the model is loaded twice
        **dict(options.set),
        "tensor_parallel_size": 1,
    }
    base_settings = servers.read_settings(options.config, overrides).models[0]
    lora_settings = base_settings.model_copy(
        update={"enable_lora": True, "max_loras": options.adapters, "max_lora_rank": options.rank}
    )
    report.log_progress(f"loading {base_settings.model}")
    base_runner = TorchModelRunner(base_settings, 0, options.threads)
    base_core = EngineCore(base_runner, base_settings)
    lora_core = EngineCore(TorchModelRunner(lora_settings, 0, options.threads), lora_settings)
    rng = np.random.default_rng(0)

    def measure_case(core: EngineCore, adapters: list[AdapterReference], max_tokens: int) -> Row:
        prompts = rng.integers(base_runner.capacity.vocab_size, size=(options.streams, options.input_tokens)).tolist()
        return measure_burst(core, prompts, SamplingParams(temperature=0, max_tokens=max_tokens), adapters)

    with tempfile.TemporaryDirectory() as directory:
        *adapters, new_adapter = create_adapters(lora_settings, Path(directory), options.adapters + 1)
        cases = {
            "base, LoRA off": (base_core, []),
            "base, adapters idle": (lora_core, []),
            f"{options.adapters} adapters mixed": (lora_core, adapters),
        }
        measure_case(base_core, [], max_tokens=4)  # warm-up
        measure_case(lora_core, adapters, max_tokens=4)
        rounds: dict[str, list[Row]] = {name: [] for name in cases}
        for _ in range(options.rounds):
            for name, (core, case_adapters) in cases.items():
                report.log_progress(name)
                rounds[name].append({"case": name, **measure_case(core, case_adapters, options.output_tokens)})
        load_summary = measure_load(lora_core, new_adapter, options.streams)
    rows = [sorted(case_rows, key=lambda row: row["tokens/s"])[options.rounds // 2] for case_rows in rounds.values()]
    for row in rows:
        row["% of base"] = 100 * row["tokens/s"] / rows[0]["tokens/s"]
    report.write_report(options, rows, COLUMNS)
    report.log_progress(load_summary)


if __name__ == "__main__":
    main()
