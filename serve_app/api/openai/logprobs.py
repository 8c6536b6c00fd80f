"""OpenAI's wire format for logprobs."""

from functools import lru_cache

from msgspec import Raw, Struct
from msgspec.json import encode

from actors.protocol.request import TokenLogprob
from serve_app.api.serializer import JsonObject
from serve_app.processing.output_processor import TokenWithLogprob
from serve_app.processing.tokenizer import Tokenizer

_MIN_LOGPROB = -9999.0  # OpenAI's substitute for negative infinity, which JSON cannot represent
_EMPTY_JSON_ARRAY = Raw(b"[]")


class _TopLogprob(Struct, gc=False):
    token: str
    logprob: float
    bytes: Raw


class _RankedLogprob(Struct, gc=False):
    logprob: float
    rank: int | None  # None for a token that is not among the top logprobs
    decoded_token: str


def clamp_logprob(logprob: float) -> float:
    return logprob if logprob > _MIN_LOGPROB else _MIN_LOGPROB


def format_token(token_bytes: bytes) -> str:
    try:
        return token_bytes.decode()
    except UnicodeDecodeError:
        return "bytes:" + "".join(f"\\x{byte:02x}" for byte in token_bytes)


@lru_cache(maxsize=2**16)
def _format_token_and_bytes(token_bytes: bytes) -> tuple[str, Raw]:
    return format_token(token_bytes), Raw(encode(list(token_bytes)))


def build_logprob_entries(tokenizer: Tokenizer, logprobs: list[TokenWithLogprob] | None) -> list[JsonObject]:
    """Format `logprobs` for Chat Completions and Responses. A skipped token has a `token` but empty `bytes`."""
    get_token_bytes = tokenizer.get_token_bytes
    entries = []
    for token_id, token_bytes, logprob in logprobs or ():
        if token_bytes:
            token, bytes_json = _format_token_and_bytes(token_bytes)
        else:
            token = format_token(get_token_bytes(token_id))
            bytes_json = _EMPTY_JSON_ARRAY
        top_logprobs = []
        for top_token_id, top_value in zip(logprob.top_token_ids, logprob.top_logprobs, strict=True):
            if not top_value > _MIN_LOGPROB:  # also true for NaN
                continue
            if top_token_id == token_id:
                top_logprobs.append(_TopLogprob(token, top_value, bytes_json))
            else:
                top_token, top_bytes_json = _format_token_and_bytes(get_token_bytes(top_token_id))
                top_logprobs.append(_TopLogprob(top_token, top_value, top_bytes_json))
        value = clamp_logprob(logprob.logprob)
        entries.append({"token": token, "logprob": value, "bytes": bytes_json, "top_logprobs": top_logprobs})
    return entries


def build_prompt_logprobs(
    tokenizer: Tokenizer, token_ids: list[int], logprobs: list[TokenLogprob], num_top_logprobs: int
) -> list[dict[int, _RankedLogprob] | None]:
    """Format vLLM's `prompt_logprobs`. A position's first key is its token, and the first position has no entry."""

    def build_entry(token_id: int, logprob: float, rank: int | None) -> _RankedLogprob:
        token, _ = _format_token_and_bytes(tokenizer.get_token_bytes(token_id))
        return _RankedLogprob(clamp_logprob(logprob), rank, token)

    positions: list[dict[int, _RankedLogprob] | None] = [None]
    for token_id, logprob in zip(token_ids[1:], logprobs, strict=True):
        entries = {token_id: build_entry(token_id, logprob.logprob, None)}
        for index, top_token_id in enumerate(logprob.top_token_ids[:num_top_logprobs]):
            entries[top_token_id] = build_entry(top_token_id, logprob.top_logprobs[index], index + 1)
        positions.append(entries)
    return positions
