"""Decodes token ids of OpenAI's cl100k_base encoding, which LangChain sends to /v1/embeddings in place of texts.

No header identifies that client, so its requests are recognized by their ids.
"""

import re
from functools import cache
from pathlib import Path

from huggingface_hub import hf_hub_download, try_to_load_from_cache
from tokenizers import Tokenizer

from actors.checkpoint import OBJECT_STORE_SCHEMES
from actors.common.logging import logger
from actors.errors import RequestError
from actors.settings import ModelSettings
from serve_app.processing import limits

# OpenAI does not publish cl100k_base on the Hub. This model's tokenizer is cl100k_base with other special tokens.
TOKENIZER_MODEL_ID = "ibm-granite/granite-4.0-350m"
_TOKENIZER_FILE_NAME = "tokenizer.json"
_NUM_ORDINARY_TOKENS = 100_256
# A query of a word or two often consists of ids that both tokenizers produce. An encoder's own input would have its
# special tokens, so cl100k_base is the only valid reading. Longer inputs are checked, to catch clients that omit them.
_MAX_UNCHECKED_TOKENS = 4
# BERT's vocabulary reserves these, at the ids of cl100k_base's punctuation and most frequent words.
_UNUSED_TOKEN_PATTERN = re.compile(r"\[unused\d+\]")
_AMBIGUITY = "could be this model's or OpenAI's, and the server does not set assume_openai_token_ids"
_REMEDY = (
    "If they are from this model's tokenizer, set `add_special_tokens` to true or false. "
    "Otherwise send text: in LangChain, set check_embedding_ctx_length=False."
)


def download_openai_tokenizer(settings: ModelSettings) -> None:
    """Fill the Hub's cache, which is all that requests read. A model from elsewhere causes no request to the Hub."""
    is_from_hub = not settings.model.startswith(OBJECT_STORE_SCHEMES) and not Path(settings.model).expanduser().is_dir()
    if not is_from_hub or _find_cached_tokenizer():
        return
    try:
        hf_hub_download(TOKENIZER_MODEL_ID, _TOKENIZER_FILE_NAME)
    except Exception as error:  # the Hub's client and its transports raise many types
        logger.warning("%s will reject OpenAI's token ids, as a tokenizer's download failed: %s", settings.name, error)


def decode_openai_inputs(
    inputs: list[list[int]],
    model_tokenizer: Tokenizer,
    prefix: list[int],
    suffix: list[int],
    assume_openai_token_ids: bool = False,
) -> list[str] | None:
    """Return the texts of cl100k_base ids, or None for the model's own ids. Raise RequestError if neither is evident.

    `prefix` and `suffix` are the special tokens that `model_tokenizer` puts around a text. With
    `assume_openai_token_ids`, ids that are valid in both tokenizers are cl100k_base.
    """
    if all(has_special_tokens(token_ids, prefix, suffix) for token_ids in inputs):
        # One low id is no evidence: in cl100k_base, ids 0, 1 and 2 are `!`, `"` and `#`.
        if (prefix and suffix) or max(prefix + suffix, default=0) >= _NUM_ORDINARY_TOKENS:
            return None
        if not assume_openai_token_ids:
            raise _make_token_ids_error(_AMBIGUITY)
    num_tokens = sum(map(len, inputs))
    if num_tokens > limits.MAX_POOLING_TOKENS:
        raise _make_token_ids_error(f"number more than {limits.MAX_POOLING_TOKENS}")
    reason = f"do not all start with {prefix} and end with {suffix}"
    path = _find_cached_tokenizer()
    if path is None:
        command = f"hf download {TOKENIZER_MODEL_ID} {_TOKENIZER_FILE_NAME}"
        raise _make_token_ids_error(f"{reason}, and OpenAI's ids need `{command}` on the server")
    texts = _decode_exactly(_load_tokenizer(path), inputs)
    if texts is None:
        raise _make_token_ids_error(f"{reason}, and are not a cl100k_base encoding of any text")
    if assume_openai_token_ids or (prefix and suffix and num_tokens <= _MAX_UNCHECKED_TOKENS):
        return texts
    if all(_could_be_encoded_by(model_tokenizer, token_ids) for token_ids in inputs):
        raise _make_token_ids_error(_AMBIGUITY)
    return texts


def has_special_tokens(token_ids: list[int], prefix: list[int], suffix: list[int]) -> bool:
    end = len(token_ids) - len(suffix)
    return end >= len(prefix) and token_ids[: len(prefix)] == prefix and token_ids[end:] == suffix


def _could_be_encoded_by(tokenizer: Tokenizer, token_ids: list[int]) -> bool:
    """Return whether `token_ids` could be a slice of `tokenizer`'s encoding of some text."""
    tokens = list(map(tokenizer.id_to_token, token_ids))
    if any(token is None or _UNUSED_TOKEN_PATTERN.fullmatch(token) for token in tokens):
        return False
    # A slice can start and end inside a word, so only the words between its first and last must encode to the same ids.
    _, _, text = tokenizer.decode(token_ids, skip_special_tokens=False).strip().partition(" ")
    inner_text = text.rpartition(" ")[0].strip()
    if not inner_text or "<unk>" in tokens:  # SentencePiece adds a space where it encodes that token's text
        return True
    inner_ids = tokenizer.encode(f" {inner_text}", add_special_tokens=False).ids
    return "".join(map(chr, inner_ids)) in "".join(map(chr, token_ids))


def _decode_exactly(tokenizer: Tokenizer, inputs: list[list[int]]) -> list[str] | None:
    """Return the texts that `tokenizer` encodes to `inputs`, or None if there are none."""
    if not all(token_ids and 0 <= min(token_ids) <= max(token_ids) < _NUM_ORDINARY_TOKENS for token_ids in inputs):
        return None
    texts = tokenizer.decode_batch(inputs, skip_special_tokens=False)
    encodings = tokenizer.encode_batch_fast(texts, add_special_tokens=False)
    return texts if [encoding.ids for encoding in encodings] == inputs else None


def _make_token_ids_error(reason: str) -> RequestError:
    return RequestError(f"The token ids in `input` {reason}. {_REMEDY}", param="input")


def _find_cached_tokenizer() -> str | None:
    path = try_to_load_from_cache(TOKENIZER_MODEL_ID, _TOKENIZER_FILE_NAME)
    return path if isinstance(path, str) else None


@cache
def _load_tokenizer(path: str) -> Tokenizer:
    """Omit the added tokens, which cl100k_base encodes as ordinary text."""
    source = Tokenizer.from_file(path)
    tokenizer = Tokenizer(source.model)
    tokenizer.pre_tokenizer = source.pre_tokenizer
    tokenizer.decoder = source.decoder
    return tokenizer
