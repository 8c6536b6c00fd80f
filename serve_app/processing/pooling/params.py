"""The options that all embedding, classification and scoring requests share, with their valid ranges."""

from typing import Annotated, Literal

from msgspec import Meta, Struct


class PoolingOptions(Struct, kw_only=True):
    """`msgspec.convert` validates the ranges, and the constructor does not."""

    # -1 stands for `max_model_len`. With None, an input that is too long is rejected.
    truncate_prompt_tokens: Annotated[int, Meta(ge=-1, lt=2**31)] | None = None
    truncation_side: Literal["left", "right"] = "right"  # the end from which tokens are removed
    add_special_tokens: bool | None = None  # None adds them to a text, and requires them in token ids
    prompt_name: str | None = None  # a key of the checkpoint's `prompts`; None selects its default
    use_activation: bool = True  # False skips the final normalization, sigmoid or softmax
    cache_salt: Annotated[str, Meta(max_length=1024)] = ""
    store: bool = True  # False bypasses the response cache
    priority: Annotated[int, Meta(ge=-(2**63), le=2**63 - 1)] = 0
