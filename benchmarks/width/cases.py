"""The feature cases. Each compares a small and a large load with the same work without the feature, or on a peer."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any, Literal, NamedTuple

from benchmarks.harness.image_requests import IMAGE_APIS
from benchmarks.width import loads
from benchmarks.width.clients import Round
from benchmarks.width.server_specs import DYNAMIC_ADAPTER_RANKS, NUM_DYNAMIC_ADAPTERS, STATIC_ADAPTER_NAME

type Interface = Literal["http", "cross-origin", "new connections", "handle", "LLM", "run-batch"]


@dataclass(frozen=True)
class Load:
    size: str  # describes one round
    iter_rounds: Callable[..., Iterator[Round]]
    options: tuple[tuple[str, Any], ...]  # the keyword arguments of `iter_rounds`
    num_rounds: int  # the median is reported
    num_warmup_rounds: int


@dataclass(frozen=True)
class Measurement:
    """Cases that have an equal measurement share its result."""

    server: str
    load: Load
    interface: Interface = "http"
    is_peer: bool = False


class Case(NamedTuple):
    name: str
    measurement: Measurement
    baseline_name: str | None
    baseline: Measurement | None
    peer: Measurement | None


class _Target(NamedTuple):
    """A server and an interface, with a small and a large load."""

    server: str
    loads: list[Load]
    interface: Interface = "http"

    def with_options(self, **options: Any) -> "_Target":
        return self._replace(
            loads=[replace(load, options=tuple((dict(load.options) | options).items())) for load in self.loads]
        )


def _make_load(
    size: str, iter_rounds: Callable[..., Iterator[Round]], num_rounds: int, num_warmup_rounds: int = 1, **options: Any
) -> Load:
    return Load(size, iter_rounds, tuple(options.items()), num_rounds, num_warmup_rounds)


def _make_cases(
    name: str, target: _Target, baseline: tuple[str, _Target] | None = None, peer: str | None = None
) -> list[Case]:
    baseline_name, baseline_target = baseline or (None, None)
    cases = []
    for index, load in enumerate(target.loads):
        baseline_measurement = None
        if baseline_target:
            baseline_measurement = Measurement(
                baseline_target.server, baseline_target.loads[index], baseline_target.interface
            )
        measurement = Measurement(target.server, load, target.interface)
        peer_measurement = Measurement(peer, load, is_peer=True) if peer else None
        cases.append(Case(name, measurement, baseline_name, baseline_measurement, peer_measurement))
    return cases


def _compare_interfaces(name: str, target: _Target, interfaces: tuple[Interface, ...]) -> Iterator[Case]:
    for interface in interfaces:
        yield from _make_cases(f"{interface}/{name}", target._replace(interface=interface), ("HTTP", target))


def _compare_batch_job(name: str, server: str, loads_by_size: list[Load]) -> list[Case]:
    """Each round starts a process, so there is only one."""
    single_rounds = [replace(load, num_rounds=1, num_warmup_rounds=0) for load in loads_by_size]
    return _make_cases(
        f"run-batch/{name}", _Target(server, single_rounds, "run-batch"), ("HTTP", _Target(server, loads_by_size))
    )


def _iter_ingress_cases() -> Iterator[Case]:
    generate = loads.iter_generation_rounds
    plain = _Target(
        "fake",
        [
            _make_load("1 request", generate, 100, 20),
            _make_load("64 streams of 256", generate, 5, num_requests=64, output_tokens=256, stream=True),
        ],
    )
    yield from _make_cases("cors", plain._replace(interface="cross-origin"), ("off", plain))
    for feature in ("keys", "tracing", "tls"):
        yield from _make_cases(feature, plain._replace(server=f"fake+{feature}"), ("off", plain))
    reconnecting = plain._replace(interface="new connections")
    yield from _make_cases("tls/handshakes", reconnecting._replace(server="fake+tls"), ("off", reconnecting))


def _iter_stored_response_cases() -> Iterator[Case]:
    def make_target(iter_rounds: Callable[..., Iterator[Round]]) -> _Target:
        sizes = [_make_load(f"after turn {count}", iter_rounds, 20, num_turns=count) for count in (2, 150)]
        return _Target("fake", sizes)

    chain = make_target(loads.iter_continuation_rounds)
    resent = chain.with_options(is_stored=False)
    yield from _make_cases("stored/continue", chain.with_options(is_stored=True), ("resent", resent))
    version = _Target("fake", [_make_load("", loads.iter_get_rounds, 20, path="/version")] * 2)
    yield from _make_cases("stored/get", make_target(loads.iter_retrieval_rounds), ("/version", version))


def _iter_generation_interface_cases() -> Iterator[Case]:
    generate = loads.iter_generation_rounds
    chat = _Target(
        "tiny",
        [_make_load("1 request", generate, 20, 3), _make_load("256 requests", generate, 3, num_requests=256)],
    )
    yield from _compare_interfaces("chat", chat, ("handle", "LLM"))
    yield from _compare_interfaces("completions", chat.with_options(api="completions"), ("handle", "LLM"))
    yield from _compare_batch_job("chat", "tiny", chat.loads)
    streams = [
        _make_load("1 stream of 16", generate, 20, 3, stream=True),
        _make_load("16 streams of 256", generate, 3, num_requests=16, output_tokens=256, stream=True),
    ]
    yield from _compare_interfaces("stream", _Target("tiny", streams), ("handle",))


def _iter_model_cases() -> Iterator[Case]:
    sizes = [
        _make_load("1 request", loads.iter_generation_rounds, 4, output_tokens=48),
        _make_load("16 requests", loads.iter_generation_rounds, 1, 0, num_requests=16, output_tokens=48),
    ]
    plain = _Target("smollm", sizes)
    yield from _make_cases("drafts", plain._replace(server="drafts"), ("off", plain), peer="smollm")
    yield from _make_cases("fallback/smollm", plain._replace(server="transformers"), ("native", plain), peer="smollm")
    yield from _make_cases("fallback/gpt2", _Target("gpt2", sizes).with_options(api="completions"), peer="gpt2")
    yield from _make_cases("lora/static", plain.with_options(model=STATIC_ADAPTER_NAME), ("off", plain), peer="lora")

    first_uses = [
        _make_load(f"rank {rank}", loads.iter_new_adapter_rounds, NUM_DYNAMIC_ADAPTERS, 0, rank=rank)
        for rank in DYNAMIC_ADAPTER_RANKS
    ]
    later_use = _make_load("", loads.iter_generation_rounds, 3, output_tokens=1, model=STATIC_ADAPTER_NAME)
    yield from _make_cases(
        "lora/first-use", _Target("smollm", first_uses), ("loaded", _Target("smollm", [later_use] * 2))
    )

    arrays = _Target("smollm", [replace(load, iter_rounds=loads.iter_array_rounds) for load in sizes])
    for item_type in ("string", "integer"):
        repeating = arrays.with_options(item_type=item_type, is_unique=False)
        yield from _make_cases(f"unique-items/{item_type}", repeating.with_options(is_unique=True), ("off", repeating))


def _iter_pooling_cases() -> Iterator[Case]:
    embed = loads.iter_embedding_rounds
    strings = _Target(
        "embedder", [_make_load("1 text", embed, 20, 3), _make_load("128 texts", embed, 2, num_inputs=128)]
    )
    yield from _make_cases("embeddings/base64", strings, peer="embedder")
    floats = strings.with_options(encoding_format="float")
    yield from _make_cases("embeddings/float", floats, ("base64", strings), peer="embedder")
    token_ids = strings.with_options(sends_token_ids=True)
    yield from _make_cases("embeddings/token-ids", token_ids, ("strings", strings), peer="embedder")
    yield from _compare_interfaces("embeddings", floats, ("handle", "LLM"))
    yield from _compare_batch_job(
        "embeddings", "embedder", [strings.loads[0], _make_load("128 requests", embed, 2, num_requests=128)]
    )

    sizes = [
        _make_load("1 document", loads.iter_scoring_rounds, 20, 3, num_documents=1),
        _make_load("100 documents", loads.iter_scoring_rounds, 2, num_documents=100),
    ]
    rerank = _Target("reranker", sizes).with_options(route="rerank")
    yield from _make_cases("scoring/rerank", rerank, peer="reranker")
    for route in ("score", "classify"):
        yield from _make_cases(f"scoring/{route}", rerank.with_options(route=route), ("rerank", rerank))
    yield from _compare_interfaces("score", rerank.with_options(route="score"), ("handle", "LLM"))


def _iter_image_cases() -> Iterator[Case]:
    def make_target(iter_rounds: Callable[..., Iterator[Round]], num_rounds: int, num_warmup_rounds: int) -> _Target:
        sizes = [
            _make_load(f"{width} x {height}", iter_rounds, num_rounds, num_warmup_rounds, image_size=(width, height))
            for width, height in ((320, 160), (4896, 2448))
        ]
        return _Target("vision", sizes)

    repeated = make_target(loads.iter_image_rounds, 3, 1).with_options(is_repeated=True, api="chat")
    first = make_target(loads.iter_image_rounds, 1, 0).with_options(is_repeated=False, api="chat")
    for use, chat in (("repeated", repeated), ("first", first)):  # the warm-up rounds of `repeated` serve both
        for api in IMAGE_APIS:
            name = f"images/{use}/{api}"
            if api == "chat":
                yield from _make_cases(name, chat, peer="vision")
            else:
                yield from _make_cases(name, chat.with_options(api=api), ("chat", chat))
    yield from _compare_interfaces("images", repeated, ("handle", "LLM"))
    stored = make_target(loads.iter_stored_image_rounds, 3, 1)
    yield from _make_cases("stored/images", stored, ("resent", repeated.with_options(api="responses")))


CASES = [
    *_iter_ingress_cases(),
    *_iter_stored_response_cases(),
    *_iter_generation_interface_cases(),
    *_iter_model_cases(),
    *_iter_pooling_cases(),
    *_iter_image_cases(),
]
