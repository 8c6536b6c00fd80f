"""Implements `ImageEncoder` with transformers' image processor and vision tower."""

from collections.abc import Callable, Generator
from functools import partial

import numpy as np
import torch
import transformers

from actors.checkpoint import get_model_directory
from actors.common.logging import logger
from actors.errors import ModelLoadError
from actors.multimodal.image_decoding import decode_image
from actors.multimodal.prompt_format import read_processor_options
from actors.protocol.request import ImageInput
from actors.settings import ModelSettings
from actors.worker.kernels.backend import KernelBackend
from actors.worker.kernels.transfer import copy_to_device
from actors.worker.models.causal_lm import CausalLM
from actors.worker.models.transformers_backend.module_loader import load_modules, open_checkpoint
from actors.worker.multimodal.coroutine import CoroutineThread
from actors.worker.multimodal.families import ProcessorOutput
from actors.worker.multimodal.plan import VisionPlan
from actors.worker.multimodal.tower import adapt_tower, warm_up_tower

# The encoder's budget per step, as a fraction of the decoder's work for `max_num_batched_tokens` tokens.
STEP_BUDGET_FRACTION = 0.125
YIELDS_PER_BUDGET = 4
UNQUANTIZED_DTYPES = ("F32", "F16", "BF16")


def load_vision_encoder(
    settings: ModelSettings, plan: VisionPlan, decoder: CausalLM, max_num_tokens: int
) -> "VisionEncoder | None":
    """Return None for a text-only checkpoint that has kept the configs of its vision model."""
    tensor_names = open_checkpoint(plan.meta_model, settings, decoder.backend.device).metadata
    if settings.load_format != "dummy" and not any(name.startswith(plan.module_prefixes) for name in tensor_names):
        logger.warning("%s has no vision encoder's weights, so it does not accept images", settings.name)
        return None
    return VisionEncoder(settings, plan, decoder, max_num_tokens)


class VisionEncoder:
    def __init__(self, settings: ModelSettings, plan: VisionPlan, decoder: CausalLM, max_num_tokens: int) -> None:
        """Load the tower, and attach the cache to `decoder`.

        `max_num_tokens` is the token budget of a step of `decoder`.
        """
        backend = decoder.backend
        decoder_macs = max_num_tokens * decoder.estimate_macs_per_token() // decoder.tp_size
        self.prompt_format = plan.prompt_format
        self.max_image_tokens = plan.max_image_tokens
        self.num_cache_rows = plan.num_cache_rows
        self.uses_mrope = plan.uses_mrope
        self.is_bidirectional = plan.is_bidirectional
        self._plan = plan
        self._embedding_scale = decoder.embedding_scale
        self._device = backend.device
        self._budget_macs = max(1, int(STEP_BUDGET_FRACTION * decoder_macs))
        self._num_unreported_macs = 0
        self._thread = CoroutineThread("encode images")

        processor_config = read_processor_options(get_model_directory(settings, weights=False))
        processor_class = getattr(transformers, plan.family.processor_name)
        self._processor = processor_class.from_dict(plan.family.adapt_processor_config(processor_config))
        self._load_modules(settings, backend)
        cache_shape = (plan.num_cache_layers, plan.num_cache_rows, plan.decoder_config.hidden_size)
        self._cache = torch.zeros(cache_shape, dtype=backend.activation_dtype, device=backend.device)
        decoder.image_embeddings.attach_cache(self._cache)

    def preprocess_image(self, image: ImageInput) -> ProcessorOutput:
        options = self.prompt_format.get_processor_options(image.detail)
        return dict(self._processor(images=[decode_image(image.data)], return_tensors="pt", **options))

    def encode_image(self, image: ProcessorOutput, cache_rows: np.ndarray) -> Generator[float]:
        self._num_unreported_macs = 0
        yield from self._thread.run_as_generator(partial(self._write_embeddings, image, cache_rows))
        yield self._num_unreported_macs / self._budget_macs

    def _load_modules(self, settings: ModelSettings, backend: KernelBackend) -> None:
        model = self._plan.meta_model
        prefixes = self._plan.module_prefixes
        uses_kernel = self._select_kernel_layers(settings)
        # A tower is compute-bound, and only a CPU's integer kernels speed that up. int4 would be no faster than int8.
        quantizes = self._device.type == "cpu" and settings.quantization in ("int8", "int4")
        settings = settings.model_copy(update={"quantization": "int8" if quantizes else None})
        try:
            load_modules(model, settings, backend, prefixes=prefixes, uses_kernel=uses_kernel, quantizes=quantizes)
        except ModelLoadError as error:
            raise ModelLoadError(f"{error}; set language_model_only to serve the model without images") from None
        for module in self._plan.modules:
            adapt_tower(module, backend, self._report_work, self._budget_macs)
            warm_up_tower(module, backend)

    def _select_kernel_layers(self, settings: ModelSettings) -> Callable[[str], bool]:
        """On a GPU, a tower's unquantized layers use cuBLAS, which needs no compilation or tuning for their shapes."""
        if self._device.type != "cuda":
            return lambda name: True
        if not self._plan.decoder_config.quantization_config:
            return lambda name: False
        tensors = open_checkpoint(self._plan.meta_model, settings, self._device).metadata
        unquantized_names = {name for name, tensor in tensors.items() if tensor.dtype in UNQUANTIZED_DTYPES}
        return lambda name: f"{name}.weight" not in unquantized_names

    @torch.inference_mode()
    def _write_embeddings(self, image: ProcessorOutput, cache_rows: np.ndarray) -> None:
        if self._device.type == "cuda":
            torch.cuda.set_device(self._device)  # each thread has its own current device
        family = self._plan.family
        parts = []
        for inputs in family.split_inputs(image, self._plan.max_tiles_per_call):
            arguments = {name: tensor.to(self._device) for name, tensor in inputs.items()}
            parts.append(family.get_embeddings(self._plan.meta_model.base_model.get_image_features(**arguments)))
        row_indices = copy_to_device(cache_rows.astype(np.int64), self._device)
        embeddings = torch.cat(parts, dim=1)
        embeddings[0] /= self._embedding_scale  # the decoder scales all input embeddings, and transformers only text's
        self._cache.index_copy_(1, row_indices, embeddings.to(self._cache.dtype))

    def _report_work(self, num_macs: int) -> None:
        self._num_unreported_macs += num_macs
        used_budget = self._num_unreported_macs / self._budget_macs
        if used_budget >= 1 / YIELDS_PER_BUDGET:
            self._num_unreported_macs = 0
            self._thread.yield_value(used_budget)
