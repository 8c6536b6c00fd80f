"""The requests of the feature cases. Each function yields rounds without end, and may first send untimed requests."""

import random
from collections.abc import Iterator
from itertools import count, islice, repeat
from pathlib import Path
from typing import Any, NamedTuple

from actors.settings import ModelSettings
from benchmarks.harness import image_requests
from benchmarks.harness.fake_runner import load_tokenizer
from benchmarks.width.clients import EMBEDDINGS_PATH, SCORE_PATH, Client, Round
from benchmarks.width.server_specs import EMBEDDER_ID, MODEL_NAME, get_dynamic_adapter_name
from serve_app.bench.load import API_PATHS
from serve_app.bench.workloads import Workload
from serve_app.client import Json

_RESPONSES_PATH = "/v1/responses"
_QUERY = "Who repaired the wooden bridge?"
_SHORT_TEXT_TOKENS = 24
_ARRAY_PROMPTS = {
    "string": 'List 50 animals as a JSON array, like ["cat", "dog", "horse"].',
    "integer": "List 50 random numbers as a JSON array, like [12, 7, 95].",
}


class LoadContext(NamedTuple):
    client: Client
    seed: int
    prompts_path: Path | None  # replaces generated English where the text affects the speed


def iter_generation_rounds(
    context: LoadContext,
    num_requests: int = 1,
    api: str = "chat",
    input_tokens: int = _SHORT_TEXT_TOKENS,
    output_tokens: int = 16,
    **fields: Any,
) -> Iterator[Round]:
    """`fields` override those of each request body."""
    workload = Workload(
        seed=context.seed,
        api=api,
        input_tokens=input_tokens,
        output_tokens=output_tokens,
        prompts_path=context.prompts_path,
        extra_fields={"stream": False, **fields},
    )
    bodies = workload.iter_request_bodies(MODEL_NAME)
    while True:
        yield Round(f"/v1/{API_PATHS[api]}", list(islice(bodies, num_requests)))


def iter_array_rounds(context: LoadContext, item_type: str, is_unique: bool, **options: Any) -> Iterator[Round]:
    """The prompt asks for short items, and the schema for more of them than fit in `output_tokens`."""
    min_items = options["output_tokens"]
    schema = {"type": "array", "items": {"type": item_type}, "minItems": min_items, "uniqueItems": is_unique}
    fields: Json = {
        "messages": [{"role": "user", "content": _ARRAY_PROMPTS[item_type]}],
        "response_format": {"type": "json_schema", "json_schema": {"name": "reply", "schema": schema}},
        "schema_in_prompt": False,
        "ignore_eos": False,
        "temperature": 0.7,
    }
    seeds = count()
    for requests in iter_generation_rounds(context, **options, **fields):
        yield Round(requests.path, [body | {"seed": next(seeds)} for body in requests.bodies])


def iter_new_adapter_rounds(context: LoadContext, rank: int) -> Iterator[Round]:
    """Each round is the first request for a dynamic adapter."""
    for index, requests in enumerate(iter_generation_rounds(context, output_tokens=1)):
        requests.bodies[0]["model"] = f"{MODEL_NAME}:{get_dynamic_adapter_name(rank, index)}"
        yield requests


def _iter_texts(context: LoadContext) -> Iterator[str]:
    workload = Workload(seed=context.seed, api="completions", input_tokens=_SHORT_TEXT_TOKENS + 8)
    return (body["prompt"] for body in workload.iter_request_bodies(MODEL_NAME))


def iter_embedding_rounds(
    context: LoadContext,
    num_inputs: int = 1,
    num_requests: int = 1,
    encoding_format: str = "base64",
    sends_token_ids: bool = False,
) -> Iterator[Round]:
    inputs: Iterator[Any] = _iter_texts(context)
    if sends_token_ids:
        tokenizer = load_tokenizer(ModelSettings(model=EMBEDDER_ID))
        tokenizer.no_padding()
        inputs = (tokenizer.encode(text).ids for text in _iter_texts(context))
    fields = {"model": MODEL_NAME, "encoding_format": encoding_format}
    while True:
        yield Round(
            EMBEDDINGS_PATH, [fields | {"input": list(islice(inputs, num_inputs))} for _ in range(num_requests)]
        )


def iter_scoring_rounds(context: LoadContext, route: str, num_documents: int) -> Iterator[Round]:
    texts = _iter_texts(context)
    while True:
        documents = list(islice(texts, num_documents))
        if route == "rerank":
            yield Round("/v1/rerank", [{"model": MODEL_NAME, "query": _QUERY, "documents": documents}])
        elif route == "score":
            yield Round(SCORE_PATH, [{"model": MODEL_NAME, "queries": _QUERY, "documents": documents}])
        else:
            yield Round("/classify", [{"model": MODEL_NAME, "input": [f"{_QUERY} {text}" for text in documents]}])


def iter_image_rounds(
    context: LoadContext, api: str, image_size: tuple[int, int], is_repeated: bool
) -> Iterator[Round]:
    """Each request has a new question, and generates one token."""
    rng = random.Random(context.seed)
    data_url = ""
    for requests in iter_generation_rounds(context._replace(prompts_path=None), api=api, output_tokens=1):
        if not (is_repeated and data_url):
            image_seed = 0 if is_repeated else rng.randrange(1, 2**32)  # all repeated cases share one encoding
            data_url = image_requests.encode_data_url(image_requests.draw_noisy_image(image_seed, image_size), "jpeg")
        image_requests.add_images(requests.bodies[0], api, [data_url])
        yield requests


def iter_stored_image_rounds(context: LoadContext, image_size: tuple[int, int]) -> Iterator[Round]:
    """Each request continues a stored response whose input has an image."""
    (response,) = context.client(next(iter_image_rounds(context, "responses", image_size, is_repeated=True))).responses
    return _iter_turn_rounds(context, output_tokens=1, previous_response_id=response["id"])


def _iter_turn_rounds(context: LoadContext, output_tokens: int = 4, **fields: Any) -> Iterator[Round]:
    context = context._replace(prompts_path=None)
    return iter_generation_rounds(context, api="responses", output_tokens=output_tokens, **fields)


def _run_conversation(context: LoadContext, num_turns: int) -> tuple[str, list[Json]]:
    """Run a chain of stored responses. Return the id of the last, and the items of all."""
    response_id = None
    items = []
    for requests in islice(_iter_turn_rounds(context), num_turns):
        (body,) = requests.bodies
        body["previous_response_id"] = response_id
        (response,) = context.client(requests).responses
        response_id = response["id"]
        items += [{"role": "user", "content": body["input"]}, *response["output"]]
    assert response_id
    return response_id, items


def iter_continuation_rounds(context: LoadContext, num_turns: int, is_stored: bool) -> Iterator[Round]:
    """Each request adds a turn to the same conversation: by `previous_response_id`, or else by resending it."""
    response_id, items = _run_conversation(context, num_turns)
    for requests in _iter_turn_rounds(context):
        (body,) = requests.bodies
        if is_stored:
            body["previous_response_id"] = response_id
        else:
            body |= {"input": [*items, {"role": "user", "content": body["input"]}], "store": False}
        yield requests


def iter_retrieval_rounds(context: LoadContext, num_turns: int) -> Iterator[Round]:
    response_id, _ = _run_conversation(context, num_turns)
    return iter_get_rounds(context, f"{_RESPONSES_PATH}/{response_id}")


def iter_get_rounds(context: LoadContext, path: str) -> Iterator[Round]:
    return repeat(Round(path, [{}]))
