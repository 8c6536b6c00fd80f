"""The options of DFlash, DSpark and DFlash2, in the layouts of z-lab, SpecForge, DeepSpec and speculators."""

from typing import Any, Literal

from pydantic import BaseModel, Field, NonNegativeInt, PositiveFloat, PositiveInt

from actors.errors import ModelLoadError
from actors.worker.models.config import check_supported
from actors.worker.models.drafters.config import (
    DecoderOptions,
    DraftMethod,
    convert_layer_ids_to_boundaries,
    parse_options,
)

# If a config has one of these fields, it must have one of the listed values.
SUPPORTED_VALUES: dict[str, tuple[Any, ...]] = {
    "projector_type": (None, "dspark"),
    "attention_mode": (None, "gqa", "mha"),
    "attention_sink_bias": (None, False),
}


class DFlashOptions(BaseModel):
    """The fields at the top level of config.json or in its `dflash_config`."""

    block_size: int = Field(ge=2)  # the rows of a block in training
    mask_token_id: NonNegativeInt
    sample_from_anchor: bool  # whether a row predicts the next position; otherwise its own, and row 0 is unused
    aux_hidden_state_layer_ids: list[int] = []
    target_layer_ids: list[int] = []
    num_target_layers: PositiveInt | None = None
    target_hidden_size: PositiveInt | None = None
    draft_vocab_size: PositiveInt | None = None
    input_embedding_scale: PositiveFloat = 1.0
    output_multiplier: PositiveFloat = 1.0
    final_logit_softcapping: float = 0.0

    # The attention mask
    is_causal: bool | None = None
    causal: bool | None = None
    sliding_window_non_causal: bool = False
    use_swa: bool = False
    swa_window_size: PositiveInt | None = None

    # DSpark
    markov_rank: NonNegativeInt = 0
    markov_head_type: Literal["vanilla", "gated", "rnn"] = "vanilla"
    enable_confidence_head: bool = False
    confidence_head_with_markov: bool = True

    # DFlash2
    conv_kernel_size: NonNegativeInt = 0
    conv_group_size: PositiveInt = 16
    selector_rank: NonNegativeInt = 0
    selector_top_k: PositiveInt = 16

    @property
    def boundaries(self) -> list[int]:
        return self.aux_hidden_state_layer_ids or convert_layer_ids_to_boundaries(self.target_layer_ids)

    @property
    def first_draft_row(self) -> int:
        return 0 if self.sample_from_anchor else 1

    def get_sliding_window(self, decoder: DecoderOptions, layer_index: int) -> int | None:
        is_sliding = self.use_swa or decoder.is_sliding_layer(layer_index)
        return (self.swa_window_size or decoder.sliding_window) if is_sliding else None

    def is_causal_layer(self, decoder: DecoderOptions, layer_index: int) -> bool:
        for explicit_value in (self.is_causal, self.causal):
            if explicit_value is not None:
                return explicit_value
        has_window = self.get_sliding_window(decoder, layer_index) is not None
        return decoder.is_sliding_layer(layer_index) and has_window and not self.sliding_window_non_causal


def read_dflash_options(config_dict: dict[str, Any], method: DraftMethod) -> DFlashOptions:
    defaults: dict[str, Any] = {
        "sample_from_anchor": method == "dspark" and "speculators_model_type" not in config_dict
    }
    if method == "dspark":
        defaults |= {"markov_rank": 256}
    if method == "dflash2":
        defaults |= {"conv_kernel_size": 2, "selector_rank": 256}
    fields = defaults | config_dict | (config_dict.get("dflash_config") or {})
    for name, supported_values in SUPPORTED_VALUES.items():
        check_supported(name, fields.get(name), supported_values)
    options = parse_options(DFlashOptions, fields)
    if not options.boundaries:
        raise ModelLoadError("config.json has neither target_layer_ids nor aux_hidden_state_layer_ids")
    return options
