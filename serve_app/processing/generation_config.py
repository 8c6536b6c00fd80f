"""Reads the sampling defaults in a checkpoint's generation_config.json."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Annotated, Any, Self

import msgspec
from msgspec import Meta, Struct

from actors.common.logging import logger
from actors.errors import ModelLoadError

# Below any logit, but finite: if a grammar allows only suppressed tokens, one of them can be sampled.
SUPPRESSION_BIAS = -1e4

# The fields that transformers applies and this server does not, each with its neutral value.
_UNSUPPORTED_FIELDS = {
    "begin_suppress_tokens": [],
    "epsilon_cutoff": 0,
    "eta_cutoff": 0,
    "exponential_decay_length_penalty": None,
    "forced_bos_token_id": None,
    "forced_eos_token_id": None,
    "guidance_scale": 1,
    "min_length": 0,
    "min_new_tokens": 0,
    "no_repeat_ngram_size": 0,
    "num_beams": 1,
    "penalty_alpha": 0,
    "stop_strings": [],
    "top_h": None,
    "typical_p": 1,
    "watermarking_config": None,
}

_Probability = Annotated[float, Meta(ge=0, le=1)]


class _SamplingFields(Struct):
    temperature: Annotated[float, Meta(ge=0)] = 1.0
    top_p: _Probability = 1.0
    top_k: int = 0
    min_p: _Probability = 0.0
    repetition_penalty: Annotated[float, Meta(gt=0)] = 1.0
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0


class _TokenFields(Struct):
    suppress_tokens: list[int] = []
    bad_words_ids: list[list[int]] = []
    sequence_bias: list[tuple[list[int], float]] = []


class _OverrideFields(_SamplingFields, forbid_unknown_fields=True):
    do_sample: bool = True
    max_new_tokens: Annotated[int, Meta(ge=1)] | None = None


@dataclass(frozen=True, slots=True)
class GenerationDefaults:
    sampling: dict[str, Any]  # keyed by the names of the request fields that override them
    logit_bias: dict[int, float]
    suppressed_tokens: frozenset[int]
    max_output_tokens: int | None = None  # a limit for every request

    @classmethod
    def from_config(cls, config: dict[str, Any], model_name: str, overrides: Mapping[str, Any] = {}) -> Self:
        """Log a warning that names the fields of `config` that are not applied. In `overrides`, they are errors."""
        max_output_tokens = _parse_overrides(overrides).max_new_tokens
        if overrides.get("temperature") is not None:  # the checkpoint's `do_sample: false` would replace it
            config = config | {"do_sample": True}
        config = {name: value for name, value in {**config, **overrides}.items() if value is not None}
        try:
            sampling = msgspec.convert(config, _SamplingFields, strict=False)
            tokens = msgspec.convert(config, _TokenFields, strict=False)
        except msgspec.ValidationError as error:
            raise ModelLoadError(f"generation_config.json is invalid: {error}") from None
        if config.get("do_sample") is False:
            sampling.temperature = 0.0
        if ignored_fields := _find_ignored_fields(config, tokens):
            logger.warning("Not applied from generation_config.json of %s: %s", model_name, ", ".join(ignored_fields))
        bad_tokens = [token_ids[0] for token_ids in tokens.bad_words_ids if len(token_ids) == 1]
        return cls(
            sampling=msgspec.structs.asdict(sampling),
            logit_bias={token_ids[0]: bias for token_ids, bias in tokens.sequence_bias if len(token_ids) == 1},
            suppressed_tokens=frozenset([*tokens.suppress_tokens, *bad_tokens]),
            max_output_tokens=max_output_tokens,
        )

    def limit_max_tokens(self, max_tokens: int | None, remaining_context: int) -> int | None:
        """Return the request's `max_tokens`, lowered to `max_output_tokens`."""
        if self.max_output_tokens is None:
            return max_tokens
        return min(self.max_output_tokens, max(1, remaining_context) if max_tokens is None else max_tokens)

    def merge_logit_bias(self, request_bias: dict[int, float], vocab_size: int) -> dict[int, float]:
        """`request_bias` overrides the checkpoint's bias, but cannot restore a suppressed token."""
        if not self.logit_bias and not self.suppressed_tokens:
            return request_bias
        merged = self.logit_bias | request_bias | dict.fromkeys(sorted(self.suppressed_tokens), SUPPRESSION_BIAS)
        return {token: bias for token, bias in merged.items() if 0 <= token < vocab_size}


def _parse_overrides(overrides: Mapping[str, Any]) -> _OverrideFields:
    values = {name: value for name, value in overrides.items() if value is not None}
    token_values = {name: values.pop(name) for name in _TokenFields.__struct_fields__ if name in values}
    try:
        msgspec.convert(token_values, _TokenFields, strict=False)
        return msgspec.convert(values, _OverrideFields, strict=False)
    except msgspec.ValidationError as error:
        raise ModelLoadError(f"override_generation_config is invalid: {error}") from None


def _find_ignored_fields(config: dict[str, Any], tokens: _TokenFields) -> list[str]:
    names = [name for name, neutral in _UNSUPPORTED_FIELDS.items() if config.get(name, neutral) != neutral]
    if any(len(token_ids) > 1 for token_ids in tokens.bad_words_ids):
        names.append("multi-token entries of bad_words_ids")
    if any(len(token_ids) > 1 for token_ids, _ in tokens.sequence_bias):
        names.append("multi-token entries of sequence_bias")
    return names
