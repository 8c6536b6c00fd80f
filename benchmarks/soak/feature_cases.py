"""The soak test's requests with images, adapters, embeddings and stored responses."""

import json
import random
from dataclasses import replace

from PIL import Image

from benchmarks.harness.image_requests import IMAGE_APIS, add_images, encode_data_url
from benchmarks.soak.cases import CACHE_SALT_PLACEHOLDER, PREVIOUS_ID_PLACEHOLDER, Request, build_case
from serve_app.bench.load import API_PATHS
from serve_app.bench.workloads import Workload
from serve_app.client import Json

EMBEDDER_NAME = "embedder"
ADAPTER_NAMES = ("adapter-0", "adapter-1", "adapter-2")

_CASE_TYPES = ("image", "adapter", "image and adapter", "embedding", "stored")
_BASE_CASE_TYPES = ("text", "logprobs", "logprobs", "schema", "tools", "long")
_LONG_STREAM_TOKENS = 256
_FLOOD_FIELDS = {"prompt": "Once upon a time", "n": 16, "max_tokens": 16, "ignore_eos": True, "seed": 0}


def build_feature_cases(num_cases: int, model: str, rng: random.Random) -> list[Request]:
    cases = []
    for index in range(num_cases):
        case_type = _CASE_TYPES[index % len(_CASE_TYPES)]
        if case_type == "embedding":
            cases.append(_build_embedding_case(rng))
        elif case_type == "stored":
            cases.append(_build_stored_case(model, rng))
        else:
            cases.append(_build_generation_case(case_type, model, rng))
    return cases


def build_long_streams(model: str, rng: random.Random) -> list[Request]:
    """Return one long stream with logprobs for each combination of an image and an adapter. All use the draft model."""
    cases = []
    for case_type in ("draft", "image", "adapter", "image and adapter"):
        body = {
            "model": ADAPTER_NAMES[0] if "adapter" in case_type else model,
            "messages": [{"role": "user", "content": "Tell a story."}],
            "stream": True,
            "max_tokens": _LONG_STREAM_TOKENS,
            "ignore_eos": True,
            "logprobs": True,
            "seed": rng.randrange(2**32),
        }
        if "image" in case_type:
            _add_random_images(body, "chat", rng)
        cases.append(Request(case_type, "/v1/chat/completions", json.dumps(body)))
    return cases


def build_flood_case(model: str) -> Request:
    return Request("flood", "/v1/completions", json.dumps(_FLOOD_FIELDS | {"model": model}))


def _build_generation_case(case_type: str, model: str, rng: random.Random) -> Request:
    api = rng.choice(IMAGE_APIS if "image" in case_type else list(API_PATHS))
    if "adapter" in case_type:
        model = rng.choice(ADAPTER_NAMES)
    case = build_case(rng.choice(_BASE_CASE_TYPES), api, rng.choice([True, False]), model, rng)
    body = json.loads(case.body_template)
    if "image" in case_type:
        _add_random_images(body, api, rng)
    return replace(case, case_type=case_type, body_template=json.dumps(body))


def _build_embedding_case(rng: random.Random) -> Request:
    workload = Workload(seed=rng.randrange(2**32), api="completions", input_tokens=rng.randint(12, 200))
    bodies = workload.iter_request_bodies(EMBEDDER_NAME)
    body = {
        "model": EMBEDDER_NAME,
        "input": [next(bodies)["prompt"] for _ in range(rng.randint(1, 4))],
        "encoding_format": rng.choice(["float", "base64"]),
        "cache_salt": CACHE_SALT_PLACEHOLDER,
    }
    return Request("embedding", "/v1/embeddings", json.dumps(body))


def _build_stored_case(model: str, rng: random.Random) -> Request:
    """Return a second turn, whose logprobs depend on the stored input, images and output of the first."""
    first_body = json.loads(build_case("text", "responses", False, model, rng).body_template)
    if rng.choice([True, False]):
        _add_random_images(first_body, "responses", rng)
    case = build_case("logprobs", "responses", rng.choice([True, False]), model, rng)
    body = json.loads(case.body_template) | {"previous_response_id": PREVIOUS_ID_PLACEHOLDER}
    first_turn = Request("stored", case.path, json.dumps(first_body))
    return Request("stored", case.path, json.dumps(body), first_turn=first_turn)


def _add_random_images(body: Json, api: str, rng: random.Random) -> None:
    add_images(body, api, [_generate_data_url(rng) for _ in range(rng.randint(1, 2))])


def _generate_data_url(rng: random.Random) -> str:
    width = rng.randint(8, 64)
    height = rng.randint(8, 64)
    return encode_data_url(Image.frombytes("RGB", (width, height), rng.randbytes(3 * width * height)), "png")
