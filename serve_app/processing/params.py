"""The generation parameters that all APIs share, with their valid ranges."""

from typing import Annotated

from msgspec import Meta, Struct

from serve_app.processing import limits

NonNegativeInt = Annotated[int, Meta(ge=0, lt=2**63 - 1)]
PositiveInt = Annotated[int, Meta(ge=1, lt=2**63 - 1)]
TopLogprobsCount = Annotated[int, Meta(ge=0, le=limits.MAX_TOP_LOGPROBS)]
StopString = Annotated[str, Meta(max_length=limits.MAX_STOP_STRING_CHARS)]
StopStringList = Annotated[list[StopString], Meta(max_length=limits.MAX_STOP_STRINGS)]
_BadWord = Annotated[str, Meta(pattern=r"\S", max_length=limits.MAX_STOP_STRING_CHARS)]
_Probability = Annotated[float, Meta(ge=0, le=1)]
_Penalty = Annotated[float, Meta(ge=-2, le=2)]
_Bias = Annotated[float, Meta(ge=-100, le=100)]


class GenerationParams(Struct, kw_only=True):
    """`msgspec.convert` validates the ranges, and the constructor does not. None selects the checkpoint's default."""

    n: Annotated[int, Meta(ge=1, le=limits.MAX_N)] = 1
    seed: int | None = None
    temperature: Annotated[float, Meta(ge=0, le=2)] | None = None
    top_p: _Probability | None = None
    top_k: Annotated[int, Meta(ge=-1)] | None = None
    min_p: _Probability | None = None
    presence_penalty: _Penalty | None = None
    frequency_penalty: _Penalty | None = None
    repetition_penalty: Annotated[float, Meta(ge=0.01, le=100)] | None = None
    logit_bias: Annotated[dict[int, _Bias], Meta(max_length=limits.MAX_TOKEN_IDS)] = {}
    stop: StopString | StopStringList = []
    stop_token_ids: Annotated[list[int], Meta(max_length=limits.MAX_TOKEN_IDS)] = []
    allowed_token_ids: Annotated[list[int], Meta(min_length=1, max_length=limits.MAX_TOKEN_IDS)] | None = None
    bad_words: Annotated[list[_BadWord], Meta(max_length=limits.MAX_STOP_STRINGS)] = []
    truncate_prompt_tokens: Annotated[int, Meta(ge=-1, lt=2**63 - 1)] | None = None  # -1 fits the context
    include_stop_str_in_output: bool = False
    ignore_eos: bool = False
    min_tokens: NonNegativeInt = 0
    skip_special_tokens: bool = True
    cache_salt: Annotated[str, Meta(max_length=1024)] = ""
    store: bool = True  # False bypasses the response cache
    priority: Annotated[int, Meta(ge=-(2**63), le=2**63 - 1)] = 0

    def get_stop_strings(self) -> list[str]:
        return [self.stop] if isinstance(self.stop, str) else self.stop
