"""Loads a model's weights with its LoRA settings: the adapter to merge into them, and the slots for other adapters."""

from torch import Tensor

from actors.checkpoint import get_merged_adapter_directory
from actors.errors import ModelLoadError
from actors.peft_files import read_adapter_files
from actors.settings import ModelSettings
from actors.worker.loading.sharding import DimShard
from actors.worker.loading.weight_loader import WeightLoader
from actors.worker.lora.adapter import Adapter
from actors.worker.lora.slots import AdapterSlots
from actors.worker.models.causal_lm import CausalLM
from actors.worker.quantization.quantized_weight import Weight


class _AdapterMerger:
    def __init__(self, adapter: Adapter) -> None:
        self.adapter = adapter
        self.merged_names: set[str] = set()

    def merge_weight(self, weight: Weight, name: str, rows: DimShard, columns: DimShard) -> Weight:
        if name not in self.adapter.modules:
            return weight
        if not isinstance(weight, Tensor):  # quantizing the sum again would round most of the adapter's change away
            raise ModelLoadError(
                "an adapter cannot be merged into a quantized checkpoint; serve the base model with `lora_modules`"
            )
        self.merged_names.add(name)
        return self.adapter.merge_into(weight, name, rows, columns)


def load_weights_with_lora(model: CausalLM, loader: WeightLoader, settings: ModelSettings) -> AdapterSlots:
    slots = AdapterSlots(settings, loader.backend)
    if settings.has_lora:
        loader.add_lora_slots = slots.add_layer
    merger = None
    if adapter_directory := get_merged_adapter_directory(settings):
        merger = _AdapterMerger(Adapter(read_adapter_files(adapter_directory)))
        loader.merge_adapter = merger.merge_weight
    model.load_weights(loader)
    loader.add_lora_slots = None
    loader.merge_adapter = None
    if merger:
        merger.adapter.check_modules(merger.merged_names)
    slots.check_lora_modules()
    return slots
