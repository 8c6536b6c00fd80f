"""The soak test's requests: a pool of distinct cases, and random variations in how a client sends them."""

import json
import random
from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import count

from serve_app.bench.load import API_PATHS
from serve_app.bench.workloads import Workload, build_object_schema
from serve_app.client import Json

# Substituted per request. Their values affect cache hits but never the response.
CACHE_SALT_PLACEHOLDER = "@salt@"
SCHEMA_NONCE_PLACEHOLDER = "@mark@"
PREVIOUS_ID_PLACEHOLDER = "@previous@"

# A case type is repeated in proportion to its weight.
_CASE_TYPES = ["text"] * 4 + ["schema"] * 3 + ["tools"] * 2 + ["stop", "logprobs", "regex", "long", "invalid"]
_SAMPLING_FIELDS: list[Json] = [
    {"temperature": 0},
    {"temperature": 1},
    {"temperature": 0.7, "top_p": 0.9, "top_k": 40},
    {"temperature": 0.5, "min_p": 0.05, "frequency_penalty": 0.5, "repetition_penalty": 1.2},
]
_SCHEMA_PROPERTIES: Json = {
    "city": {"type": "string", "maxLength": 12},
    "days": {"type": "integer", "minimum": 1, "maximum": 999},
    "unit": {"enum": ["celsius", "fahrenheit"]},
    "alerts": {"type": "array", "items": {"type": "boolean"}, "maxItems": 3},
}
_INVALID_SCHEMA = {"type": "int"}
_OVERSIZED_PROMPT = "word " * 9000
# Each entry makes a request to any API invalid.
INVALID_FIELDS: list[Json] = [
    {"temperature": "warm"},
    {"model": "no-such-model"},
    {"logit_bias": {"9999999": 1}},
    {"stop": 5},
    {"messages": [], "input": [], "prompt": []},
    {"guided_json": _INVALID_SCHEMA, "output_format": _INVALID_SCHEMA, "text": {"format": _INVALID_SCHEMA}},
    {
        "prompt": _OVERSIZED_PROMPT,
        "input": _OVERSIZED_PROMPT,
        "messages": [{"role": "user", "content": _OVERSIZED_PROMPT}],
    },
]
_NEW_SCHEMA_PROBABILITY = 0.1
_DUPLICATE_PROBABILITY = 0.05
_DISCONNECT_PROBABILITY = 0.1
_SLOW_CLIENT_PROBABILITY = 0.03


@dataclass(frozen=True)
class Request:
    case_type: str
    path: str
    body_template: str  # requests with equal templates must get equal responses, whatever the fields below are
    first_turn: "Request | None" = None  # sent first; its response's id replaces `PREVIOUS_ID_PLACEHOLDER`
    api_key: str = ""
    cache_salt: str = ""
    schema_nonce: str = ""  # a new value misses the grammar cache
    cache_control: str = "no-store"
    is_slow_client: bool = False  # both sends and reads slowly
    disconnect_after_s: float | None = None

    def encode_body(self, previous_response_id: str = "") -> bytes:
        body = self.body_template.replace(CACHE_SALT_PLACEHOLDER, self.cache_salt)
        body = body.replace(PREVIOUS_ID_PLACEHOLDER, previous_response_id)
        return body.replace(SCHEMA_NONCE_PLACEHOLDER, self.schema_nonce).encode()


def build_cases(num_cases: int, model: str, rng: random.Random) -> list[Request]:
    """Cycle through the 13 case types and the 8 (api, stream) pairs. These are coprime, so 104 cases cover all."""
    api_modes = [(api, stream) for api in API_PATHS for stream in (True, False)]
    cases = []
    for index in range(num_cases):
        api, stream = api_modes[index % len(api_modes)]
        cases.append(build_case(_CASE_TYPES[index % len(_CASE_TYPES)], api, stream, model, rng))
    return cases


def iter_requests(cases: list[Request], api_keys: list[str], rng: random.Random) -> Iterator[Request]:
    """Yield an infinite sequence of random cases with random client behavior."""
    for index in count():
        request = replace(
            rng.choice(cases),
            api_key=rng.choice(api_keys),
            cache_salt=rng.choice(["", str(index)]),  # a new salt misses the response cache and the prefix cache
            schema_nonce=str(index) if rng.random() < _NEW_SCHEMA_PROBABILITY else "",
            cache_control=rng.choice(["", "", "no-cache", "no-store", "no-store"]),
        )
        num_copies = 2 if rng.random() < _DUPLICATE_PROBABILITY else 1  # the server may coalesce duplicates
        for _ in range(num_copies):
            disconnect_after_s = rng.uniform(0, 0.4) if rng.random() < _DISCONNECT_PROBABILITY else None
            is_slow_client = rng.random() < _SLOW_CLIENT_PROBABILITY
            yield replace(request, is_slow_client=is_slow_client, disconnect_after_s=disconnect_after_s)


def build_case(case_type: str, api: str, stream: bool, model: str, rng: random.Random) -> Request:
    input_tokens = rng.randint(12, 60)
    output_tokens = rng.randint(1, 64 if case_type in ("schema", "tools") else 24)
    if case_type == "long":
        long_input = (rng.randint(500, 1800), output_tokens)
        long_output = (input_tokens, rng.randint(60, 160))
        input_tokens, output_tokens = rng.choice([long_input, long_output])
    extra_fields = {
        "stream": stream,
        "seed": rng.randrange(2**32),
        "cache_salt": CACHE_SALT_PLACEHOLDER,
        **rng.choice(_SAMPLING_FIELDS),
    }
    workload = Workload(
        seed=rng.randrange(2**32),
        api=api,
        input_tokens=input_tokens,
        output_tokens=output_tokens,
        extra_fields=extra_fields,
    )
    body = next(workload.iter_request_bodies(model)) | _build_feature_fields(case_type, api, rng)
    body["ignore_eos"] = False
    if api in ("chat", "completions"):
        body["n"] = rng.choice([1, 1, 1, 2, 3])
    body_template = _corrupt_body(body, rng) if case_type == "invalid" else json.dumps(body)
    return Request(case_type, f"/v1/{API_PATHS[api]}", body_template)


def _corrupt_body(body: Json, rng: random.Random) -> str:
    """Serialize `body` with an invalid field, truncated, or too deeply nested."""
    text = json.dumps(body)
    candidates = [json.dumps(body | fields) for fields in INVALID_FIELDS]
    candidates.append(text[: len(text) // 2])
    candidates.append("[" * 500 + text + "]" * 500)
    return rng.choice(candidates)


def _build_feature_fields(case_type: str, api: str, rng: random.Random) -> Json:
    """Return the body fields that exercise `case_type`, or a similar feature if `api` does not have it."""
    schema = build_object_schema(dict(rng.sample(list(_SCHEMA_PROPERTIES.items()), 2)))
    response_format = {"type": "json_schema", "schema": schema | {"$comment": SCHEMA_NONCE_PLACEHOLDER}}
    tool = {"type": "function", "name": "weather", "parameters": schema}
    match case_type, api:
        case "schema", "chat" | "completions":
            return {"response_format": response_format, "schema_in_prompt": False}
        case "schema" | "regex", "responses":
            return {"text": {"format": response_format}, "schema_in_prompt": False}
        case "schema" | "regex", "messages":
            return {"output_config": {"format": response_format}, "schema_in_prompt": False}
        case "regex", _:
            return rng.choice([{"guided_regex": r"[a-z]{3,9}( \d{1,3}){2}"}, {"guided_choice": ["yes", "no", "maybe"]}])
        case "tools", "chat":
            return {"tools": [{"type": "function", "function": tool}], "tool_choice": "required"}
        case "tools", "responses":
            return {"tools": [tool], "tool_choice": rng.choice(["required", "auto"])}
        case "tools", "messages":
            return {"tools": [{"name": "weather", "input_schema": schema}], "tool_choice": {"type": "any"}}
        case "logprobs", "chat":
            return {"logprobs": True, "top_logprobs": 3}
        case "logprobs", "responses":
            return {"top_logprobs": 3}
        case "logprobs" | "tools", "completions":
            return {"logprobs": 3, "echo": case_type == "logprobs"}
        case "stop", _:
            return {"stop": ["s c", "ing", " p"]}
    return {}
