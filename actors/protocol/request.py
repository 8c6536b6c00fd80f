"""The requests that the ingress sends to the engine, and their outputs. The engine sees no text."""

from hashlib import sha256
from typing import Literal

from msgspec import Struct

from actors.errors import RequestError
from actors.protocol.lora import AdapterReference

MAX_SPEC_CHARS = 2**20
MAX_GREEDY_TEMPERATURE = 1e-4  # temperatures up to this are treated as 0, as dividing by them could overflow logits


class ModelInfo(Struct, frozen=True):
    """The properties of a loaded model, as its engine reports them."""

    max_model_len: int  # prompt plus output tokens; at most the KV cache's capacity
    vocab_size: int  # of the model, which can exceed that of the tokenizer
    fingerprint: str  # changes with the weights, and with any setting that changes the logits
    kv_cache_tokens: int = 0  # 0 for an encoder


class ThinkingBudget(Struct, frozen=True):
    """After `max_tokens` reasoning tokens, the engine forces `end_token_ids`."""

    max_tokens: int
    start_token_ids: list[int]  # empty if the prompt already opens the reasoning block
    end_token_ids: list[int]


class SamplingParams(Struct, frozen=True):
    """The ingress has validated these: token ids are in the vocabulary, and values are in range."""

    seed: int = 0  # 0 <= seed < 2**64; the ingress draws one if the request has none
    temperature: float = 1.0  # 0 is greedy
    top_p: float = 1.0
    top_k: int = 0  # 0 disables it
    min_p: float = 0.0
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    repetition_penalty: float = 1.0
    logit_bias: dict[int, float] = {}
    max_tokens: int | None = None  # None generates up to `max_model_len`; 0 only prefills, for prompt logprobs
    min_tokens: int = 0
    stop_token_ids: list[int] = []  # includes the model's EOS ids, unless the request sets `ignore_eos`
    logprobs: int | None = None  # the number of top logprobs per token; None disables logprobs
    prompt_logprobs: int | None = None
    thinking_budget: ThinkingBudget | None = None
    bad_words_token_ids: list[list[int]] = []  # the output never completes one of these non-empty sequences
    allowed_token_ids: list[int] = []  # empty allows all tokens, and is the only value that can accompany a grammar


def normalize_top_k(top_k: int, vocab_size: int) -> int:
    """Return 0 (disabled) for a `top_k` that excludes no token."""
    return top_k if 0 < top_k < vocab_size else 0


class GrammarSpec(Struct, frozen=True):
    """An uncompiled structured output constraint. It is also the grammar cache's key, so equal specs compile once.

    `text` is a JSON schema, a regex, a JSON list of choices, or a Lark or GBNF grammar. A grammar refers to each
    of `schemas`, which are (name, JSON schema) pairs, as `@name`.
    """

    grammar_type: Literal["json", "regex", "choice", "grammar"]
    text: str
    schemas: tuple[tuple[str, str], ...] = ()
    content_constraint: "GrammarSpec | None" = None  # the client's constraint, which `text` refers to as `@answer`
    is_server_generated: bool = False

    def __post_init__(self) -> None:
        num_chars = len(self.text) + sum(len(schema) for _, schema in self.schemas)
        if self.content_constraint:
            num_chars += len(self.content_constraint.text)
        if num_chars > MAX_SPEC_CHARS:
            raise RequestError(f"The schema or grammar has {num_chars} characters; the limit is {MAX_SPEC_CHARS}.")


class CompiledGrammar(Struct, frozen=True):
    """A compiled `GrammarSpec`."""

    definition: str  # for llguidance's LLMatcher
    schema_hints: bytes = b""  # the object keys that its schemas declare, from which draft tokens are proposed
    special_token_ids: tuple[int, ...] = ()  # the special tokens that the grammar names explicitly
    choice_index: bytes = b""  # a standalone choice's token automaton, as msgpack; it replaces llguidance's masks
    probe_definition: str = ""  # locates the arrays whose `uniqueItems` the definition does not enforce


class ExtraCacheKey(Struct, frozen=True, array_like=True):
    """An input other than token ids, such as an image, on which the KV cache of a range of positions depends."""

    start: int
    end: int  # exclusive
    digest: bytes


ImageDetail = Literal["low", "high"]


class ImageInput(Struct, frozen=True):
    """An image file whose header the ingress has validated. The engine decodes it only if it must encode it."""

    digest: bytes  # a collision-resistant hash of `data` and `detail`
    data: bytes
    width: int  # after EXIF rotation
    height: int
    detail: ImageDetail = "high"


class ImagePlaceholder(Struct, frozen=True, array_like=True):
    """The prompt positions from an image's first image token to its last. Text tokens may separate its tiles."""

    image_index: int  # into `EngineRequest.images`
    start: int
    end: int  # exclusive


class PoolingParams(Struct, frozen=True, array_like=True):
    """The positions that structure an input of an embedder or a classifier."""

    token_type_start: int = 0  # the first position with token type 1; 0 if there is none
    pooling_start: int = 0  # the first position that is pooled


class SequenceRequest(Struct):
    """One sequence to generate."""

    prompt_token_ids: list[int]
    sampling_params: SamplingParams
    sample_index: int = 0  # among the prompt's `n` samples; with `seed`, it determines the Gumbel noise
    grammar: CompiledGrammar | None = None
    resumed_token_ids: list[int] = []  # the output that a previous replica sent before a failover
    extra_cache_keys: list[ExtraCacheKey] = []  # included in the block hashes of the prefix cache
    image_placeholders: list[ImagePlaceholder] = []  # in ascending order; the engine derives their cache keys
    pooling_params: PoolingParams | None = None


class EngineRequest(Struct):
    """The sequences of one API request: `n` for each prompt."""

    request_id: str
    sequences: list[SequenceRequest]
    tenant: str = ""  # tenants are scheduled fairly, and share no cache entries
    cache_salt: str = ""  # partitions one tenant's cache entries
    priority: int = 0  # orders the requests of one tenant; a lower value is scheduled earlier, as in vLLM
    images: list[ImageInput] = []
    adapter: AdapterReference | None = None
    is_traced: bool = False  # requests `SequenceOutput.prefill_time_s`

    @property
    def salt(self) -> bytes:
        """Two requests share cache entries only if their salts are equal."""
        adapter_digest = self.adapter.digest if self.adapter else b""
        return sha256(repr((self.tenant, self.cache_salt)).encode() + adapter_digest).digest()


class TokenLogprob(Struct, array_like=True):
    """One token's log probability under the raw logits, before temperature, penalties and grammar masks."""

    logprob: float
    top_token_ids: list[int]  # in descending order of probability
    top_logprobs: list[float]


class SequenceOutput(Struct, array_like=True, omit_defaults=True):
    """The new tokens of one sequence. If a stop token finishes the sequence, it is the last of `token_ids`."""

    index: int  # into `EngineRequest.sequences`
    token_ids: list[int]
    finish_reason: Literal["stop", "length"] | None = None
    logprobs: list[TokenLogprob] | None = None  # one for each of `token_ids`
    num_cached_tokens: int = 0  # set only in a sequence's first output
    prompt_logprobs: list[TokenLogprob] | None = None  # likewise; one for each prompt token except the first
    token_offset: int = 0  # the number of earlier output tokens, by which the receiver detects a dropped message
    vector: bytes = b""  # float32: the only output of an embedder or a classifier
    prefill_time_s: float = 0.0  # since the sequence was first scheduled; set only in a traced sequence's first output
