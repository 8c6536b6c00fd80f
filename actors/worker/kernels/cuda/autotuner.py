"""Chooses among kernel configurations by timing them on this GPU, and keeps the choices on disk."""

import fcntl
import re
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from hashlib import sha256
from pathlib import Path
from typing import Any, NamedTuple, Protocol

import msgspec
import torch
import torch.distributed as dist
import triton
from huggingface_hub import constants
from torch import Tensor

from actors.common.logging import logger
from actors.errors import ModelLoadError
from actors.worker.kernels.cuda.device import DeviceProperties
from actors.worker.kernels.cuda.graphs import GraphTimer
from actors.worker.kernels.cuda.launch import skip_launches

NUM_CHECK_ROWS = 8
CHECK_INDEX = 0  # the call whose output is checked; timed calls have higher indices


class Benchmark(NamedTuple):
    run: Callable[[Any, int], Tensor]  # (config, call index) -> output; the index selects the weights
    check_rows: Tensor  # the output rows that are compared
    expected: Tensor  # those rows for CHECK_INDEX, computed by the library
    tolerance: float  # of each row's relative error


class TunableOp(Protocol):
    """A hashable description of one op at one size. Its `repr` is its key on disk."""

    def list_configs(self, properties: DeviceProperties) -> Sequence[Any]:
        """Return the candidates. The first is the default, which must run on every supported GPU."""

    def build_benchmark(self, properties: DeviceProperties, layers: Sequence[Any]) -> Benchmark: ...


class Autotuner:
    def __init__(self, properties: DeviceProperties) -> None:
        self._properties = properties
        self._configs: dict[TunableOp, Any] = {}
        self._collected: dict[TunableOp, list[Any]] | None = None

    def select_config(self, op: TunableOp, layer: Any) -> Any:
        """Return the tuned config of `op`, or else its default. `layer` has the tensors that a benchmark needs."""
        if self._collected is not None:
            self._collected.setdefault(op, []).append(layer)
        if op not in self._configs:
            self._configs[op] = op.list_configs(self._properties)[0]
        return self._configs[op]

    def tune(self, run_model: Callable[[], None]) -> None:
        """Tune every op that `run_model` calls. All ranks must call this."""
        layers_by_op: dict[TunableOp, list[Any]] = {}
        self._collected = layers_by_op
        try:
            with skip_launches():
                run_model()
        finally:
            self._collected = None
        path = get_choices_path(self._properties)
        choices = _read_choices(path)
        missing = {op: layers for op, layers in layers_by_op.items() if repr(op) not in choices}
        if missing:
            logger.info("Tuning %d kernel shapes for %s; this happens once", len(missing), self._properties.name)
            choices = self._tune_missing(missing, path)
        # Each rank computes the MoE router itself, and must round as the others do to select the same experts.
        choices |= _broadcast_choices(choices)
        for op in layers_by_op:
            configs = op.list_configs(self._properties)
            self._configs[op] = {repr(config): config for config in configs}.get(choices.get(repr(op), ""), configs[0])

    def _tune_missing(self, layers_by_op: dict[TunableOp, list[Any]], path: Path) -> dict[str, str]:
        start_time = time.monotonic()
        with skip_launches():
            for op, layers in layers_by_op.items():
                with suppress(torch.OutOfMemoryError):
                    self._run_candidates(op, layers)
        compile_time = time.monotonic() - start_time
        # The lock keeps processes that share the GPU from disturbing each other's timings, or repeating them.
        with _lock_file(path.with_suffix(".lock")):
            start_time = time.monotonic()
            choices = _read_choices(path)
            timer = GraphTimer()
            for op, layers in layers_by_op.items():
                if repr(op) in choices:
                    continue
                try:
                    choices[repr(op)] = repr(self._find_fastest(op, layers, timer))
                except torch.OutOfMemoryError:
                    logger.warning("Out of memory while tuning %r; using its default config", op)
            _write_choices(path, choices)
        logger.info(
            "Compiled the candidates in %.0f s, and timed them in %.0f s", compile_time, time.monotonic() - start_time
        )
        return choices

    def _run_candidates(self, op: TunableOp, layers: list[Any]) -> None:
        benchmark = op.build_benchmark(self._properties, layers)
        for config in op.list_configs(self._properties):
            with _skip_unsupported(op, config):
                benchmark.run(config, CHECK_INDEX)
                benchmark.run(config, CHECK_INDEX + 1)

    def _find_fastest(self, op: TunableOp, layers: list[Any], timer: GraphTimer) -> Any:
        benchmark = op.build_benchmark(self._properties, layers)
        times_us = {}
        for config in op.list_configs(self._properties):
            error = None
            with _skip_unsupported(op, config):
                error = compute_row_error(benchmark.run(config, CHECK_INDEX)[benchmark.check_rows], benchmark.expected)
            if error is not None and error <= benchmark.tolerance:
                times_us[config] = timer.measure_microseconds(partial(benchmark.run, config))
            elif error is not None:
                logger.warning("Rejected %r for %r: its relative error is %.3g", config, op, error)
        if not times_us:
            raise ModelLoadError(
                f"no kernel candidate runs on {self._properties.name} with a correct result for {op!r}"
            )
        logger.debug("Times of %r in microseconds: %r", op, times_us)
        return min(times_us, key=times_us.__getitem__)


@contextmanager
def _skip_unsupported(op: TunableOp, config: Any) -> Iterator[None]:
    """Ignore a candidate that exceeds the GPU's resources or that this library build lacks."""
    try:
        yield
    except (torch.OutOfMemoryError, torch.AcceleratorError) as error:  # not a property of this candidate alone
        error.add_note(f"while autotuning {config!r} for {op!r}; `autotune_kernels: false` skips this")
        raise
    except (RuntimeError, ValueError, triton.TritonError) as error:
        logger.debug("Skipped %r for %r: %s", config, op, error)


def compute_row_error(actual: Tensor, expected: Tensor) -> float:
    """Return the largest relative error of a row; NaN if `actual` contains one."""
    return float(((actual.float() - expected).norm(dim=-1) / expected.norm(dim=-1).clamp_min(1e-20)).max())


def select_check_rows(num_rows: int, device: torch.device) -> Tensor:
    return torch.linspace(0, num_rows - 1, min(num_rows, NUM_CHECK_ROWS), device=device).long()


def get_choices_path(properties: DeviceProperties) -> Path:
    """Choices are valid for one GPU model, one version of the libraries and one version of the kernels."""
    digest = sha256(f"{torch.__version__} {triton.__version__} {properties.num_sms}".encode())
    for source in sorted(Path(__file__).parent.glob("*.py")):
        digest.update(source.read_bytes())
    gpu_name = re.sub(r"\W+", "-", properties.name)
    return Path(constants.HF_ASSETS_CACHE, "headrace", "autotune", f"{gpu_name}-{digest.hexdigest()[:16]}.json")


def _read_choices(path: Path) -> dict[str, str]:
    try:
        return msgspec.json.decode(path.read_bytes(), type=dict[str, str])
    except (OSError, msgspec.DecodeError):  # missing or corrupt: tune again
        return {}


def _write_choices(path: Path, choices: dict[str, str]) -> None:
    with suppress(OSError):  # a read-only cache
        temporary_path = path.with_suffix(".tmp")
        temporary_path.write_bytes(msgspec.json.format(msgspec.json.encode(choices)))
        temporary_path.replace(path)


@contextmanager
def _lock_file(path: Path) -> Iterator[None]:
    with ExitStack() as stack:
        with suppress(OSError):  # a read-only cache, or a file system with no locks
            path.parent.mkdir(parents=True, exist_ok=True)
            fcntl.flock(stack.enter_context(path.open("w")), fcntl.LOCK_EX)
        yield


def _broadcast_choices(choices: dict[str, str]) -> dict[str, str]:
    """Return rank 0's `choices`."""
    if not dist.is_initialized():
        return choices
    encoded = torch.frombuffer(bytearray(msgspec.json.encode(choices)), dtype=torch.uint8).cuda()
    length = torch.tensor([len(encoded)], device=encoded.device)
    dist.broadcast(length, src=0)
    encoded = encoded.resize_(int(length))
    dist.broadcast(encoded, src=0)
    return msgspec.json.decode(encoded.cpu().numpy().tobytes(), type=dict[str, str])
