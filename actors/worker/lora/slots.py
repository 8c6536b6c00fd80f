"""The adapter slots of one rank's model, and the loading of adapters into them.

Adapters need no collective of their own. A column-parallel layer has all of A and its rows of B. A row-parallel layer
has its columns of A and all of B, so the layer's all-reduce also sums the adapter's partial outputs.
"""

from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass

import torch
from torch import Tensor

from actors.checkpoint import get_adapter_directory
from actors.common.math_utils import ceil_div
from actors.errors import ModelLoadError
from actors.peft_files import read_adapter_files
from actors.protocol.lora import AdapterFiles
from actors.settings import ModelSettings
from actors.worker.kernels.backend import KernelBackend
from actors.worker.kernels.lora import LORA_BLOCK_SIZE, LoRALinear, LoRASpec
from actors.worker.kernels.specs import PackedWeight
from actors.worker.loading.sharding import DimShard
from actors.worker.lora.adapter import Adapter

_MAX_FUSED_MODULES = 3  # for the memory estimate


@dataclass(frozen=True)
class _FusedLayer:
    """Maps the checkpoint modules of a fused layer to the groups of its `LoRASpec`."""

    outputs: Sequence[tuple[str, DimShard]]
    inputs: DimShard
    row_permutation: Tensor | None
    module_names: list[str]
    # If False, a block of outputs mixes modules. They then form one group, with a block-diagonal B.
    has_group_per_module: bool
    linear: LoRALinear

    def write_slot(self, slot: int, adapter: Adapter) -> None:
        spec = self.linear.spec
        module_rank = _pad_rank(
            max((adapter.modules[name].rank for name in self.module_names if name in adapter.modules), default=0)
        )
        rank = module_rank * len(self.module_names) // spec.num_groups
        lora_a = torch.zeros(len(self.module_names), module_rank, spec.input_size)
        lora_b = torch.zeros(spec.output_size, rank)
        start_row = 0
        for name, rows in self.outputs:
            if name in adapter.modules:
                module_a, module_b = adapter.read_matrices(name, rows, self.inputs)
                index = self.module_names.index(name)
                start_column = 0 if self.has_group_per_module else index * module_rank
                lora_a[index, : len(module_a)] = module_a
                lora_b[start_row : start_row + len(rows), start_column : start_column + len(module_a)] = module_b
            start_row += len(rows)
        if self.row_permutation is not None:
            lora_b = lora_b[self.row_permutation]
        self.linear.write_slot(slot, lora_a.view(spec.num_groups, rank, spec.input_size), lora_b)


class AdapterSlots:
    """The weight loader passes each linear layer to `add_layer`. The engine core decides what each slot holds."""

    def __init__(self, settings: ModelSettings, backend: KernelBackend) -> None:
        self._settings = settings
        self._backend = backend
        self._layers: list[_FusedLayer] = []
        self._shapes: dict[str, tuple[int, int]] = {}  # unsharded, by module name
        self._executor = ThreadPoolExecutor(1, "load adapter")
        self._loads: dict[int, Future[None]] = {}  # the latest of each slot

    def add_layer(
        self,
        base: PackedWeight,
        outputs: Sequence[tuple[str, DimShard]],
        inputs: DimShard,
        row_permutation: Tensor | None,
    ) -> LoRALinear:
        """Return `base` with adapter slots. The other arguments are those of `WeightLoader.load_linear`."""
        module_names = list(dict.fromkeys(name for name, _ in outputs))
        groups = torch.cat([torch.full((len(rows),), module_names.index(name)) for name, rows in outputs])
        if row_permutation is not None:
            groups = groups[row_permutation]
        group_starts = groups.diff().nonzero() + 1
        has_group_per_module = not (group_starts % LORA_BLOCK_SIZE).any()
        num_groups = len(module_names) if has_group_per_module else 1
        spec = LoRASpec(
            num_slots=self._settings.max_loras,
            max_rank=_pad_rank(self._settings.max_lora_rank) * len(module_names) // num_groups,
            input_size=len(inputs),
            output_size=len(groups),
            num_groups=num_groups,
            output_groups=groups if has_group_per_module else torch.zeros_like(groups),
        )
        linear = self._backend.add_lora_slots(base, spec)
        self._layers.append(_FusedLayer(outputs, inputs, row_permutation, module_names, has_group_per_module, linear))
        self._shapes |= {name: (rows.size, inputs.size) for name, rows in outputs}
        return linear

    def check_lora_modules(self) -> None:
        """Raise ModelLoadError if an entry of `lora_modules` does not fit the model."""
        for module in self._settings.lora_modules:
            try:
                self._parse_adapter(read_adapter_files(get_adapter_directory(self._settings, module.path)))
            except ModelLoadError as error:
                raise ModelLoadError(f"cannot load the adapter {module.name!r}: {error}") from None

    def load_adapter(self, slot: int, files: AdapterFiles) -> Future[None]:
        """Implements `AdapterLoader`. It fails on every rank or on none, because each rank checks all of `files`."""
        self._loads[slot] = self._executor.submit(self._write_slot, slot, files)
        return self._loads[slot]

    def wait_for_slots(self, slots: Sequence[int]) -> None:
        """Rank 0 uses a slot once its own load is complete, when that of another rank may still be running."""
        for slot in self._loads.keys() & slots:
            self._loads.pop(slot).result()

    def _parse_adapter(self, files: AdapterFiles) -> Adapter:
        adapter = Adapter(files, self._settings.max_lora_rank)
        adapter.check_modules(self._shapes)
        for name in adapter.modules:
            adapter.check_shape(name, *self._shapes[name])
        return adapter

    def _write_slot(self, slot: int, files: AdapterFiles) -> None:
        adapter = self._parse_adapter(files)
        for layer in self._layers:
            layer.write_slot(slot, adapter)


def estimate_slot_bytes(settings: ModelSettings, param_counts: dict[str, int], hidden_size: int, itemsize: int) -> int:
    """Return about the bytes of all slots on one rank, given that one side of each layer has `hidden_size`."""
    if not settings.has_lora:
        return 0
    size_per_rank = sum(
        _MAX_FUSED_MODULES * hidden_size + num_params // hidden_size // settings.tensor_parallel_size
        for name, num_params in param_counts.items()
        if ".experts." not in name
    )
    return settings.max_loras * _pad_rank(settings.max_lora_rank) * size_per_rank * itemsize


def _pad_rank(rank: int) -> int:
    return ceil_div(rank, LORA_BLOCK_SIZE) * LORA_BLOCK_SIZE
