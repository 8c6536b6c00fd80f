"""Throughput of one model on transformers' code, relative to Headrace's own, without HTTP or Ray."""

import os

import numpy as np

from actors.engine.core import EngineCore
from actors.protocol.request import SamplingParams
from benchmarks.engine import measure_burst
from benchmarks.harness import servers
from serve_app.bench import report
from serve_app.bench.report import parse_positive_int

COLUMNS = ["model_impl", "streams", "failed", "tokens/s", "prefill tokens/s", "step p50 ms", "% of native"]


def main() -> None:
    parser = report.create_parser(__doc__)
    parser.add_argument("--streams", type=parse_positive_int, nargs="+", default=[1, 32], help="sequences per burst")
    parser.add_argument("--input-tokens", type=parse_positive_int, default=120, help="random tokens per prompt")
    parser.add_argument("--output-tokens", type=parse_positive_int, default=128, help="output tokens per sequence")
    parser.add_argument("--threads", type=parse_positive_int, default=os.cpu_count(), help="threads of a CPU model")
    servers.add_server_options(parser)
    options = parser.parse_args()
    from actors.worker.model_runner import TorchModelRunner  # imports torch, which --help does not need

    overrides = {"max_num_seqs": max(options.streams), "speculation": False, **dict(options.set)}
    cores = {}
    for model_impl in ("headrace", "transformers"):
        settings = servers.read_settings(options.config, overrides | {"model_impl": model_impl}).models[0]
        report.log_progress(f"loading {settings.model} with model_impl {model_impl}")
        runner = TorchModelRunner(settings, 0, options.threads)
        cores[model_impl] = EngineCore(runner, settings)
        measure_burst(cores[model_impl], [[1, 2, 3]] * 2, SamplingParams(temperature=0, max_tokens=4))  # warm-up
    rng = np.random.default_rng(0)
    sampling_params = SamplingParams(temperature=0, max_tokens=options.output_tokens)
    rows = []
    for num_streams in options.streams:
        prompts = rng.integers(runner.capacity.vocab_size, size=(num_streams, options.input_tokens)).tolist()
        results = {name: measure_burst(core, prompts, sampling_params) for name, core in cores.items()}
        for model_impl, row in results.items():
            percentage = 100 * row["tokens/s"] / results["headrace"]["tokens/s"]
            rows.append({"model_impl": model_impl, **row, "% of native": percentage})
    report.write_report(options, rows, COLUMNS)


if __name__ == "__main__":
    main()
