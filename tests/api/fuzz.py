"""Fuzzes a server with bodies generated from OpenAI's specification, concurrently with a canary request.

For a long run: python -m tests.api.fuzz URL OPENAPI_JSON COUNT [SEED]
"""

import copy
import json
import random
import sys
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import httpx

from tests.api.fake_server import USER_MESSAGES, parse_sse_events
from tests.api.tool_samples import CHAT_TOOLS, CITY_SCHEMA, MESSAGES_TOOLS, RESPONSES_TOOLS, THINKING
from tests.grammar.generators import PATTERNS, generate_schema

TEXT = [{"type": "text", "text": "a"}]
CALL = {"id": "c", "function": {"name": "now", "arguments": "{}"}}
BODIES = {
    "/v1/chat/completions": {
        "messages": [*USER_MESSAGES, {"role": "assistant", "tool_calls": [CALL]}, {"role": "tool", "content": TEXT}],
        "tools": CHAT_TOOLS,
        "tool_choice": {"type": "allowed_tools", "allowed_tools": {"mode": "auto", "tools": CHAT_TOOLS}},
        "response_format": {"type": "json_schema", "json_schema": {"schema": CITY_SCHEMA}},
        "chat_template_kwargs": {"enable_thinking": True},
        "thinking_token_budget": 5,
    },
    "/v1/completions": {"prompt": [[5], "a"], "echo": True, "logprobs": 1, "structured_outputs": {"choice": ["a"]}},
    "/v1/responses": {
        "input": [
            *USER_MESSAGES,
            {"type": "function_call", **CALL["function"]},
            {"type": "function_call_output", "output": "a"},
        ],
        "tools": RESPONSES_TOOLS,
        "tool_choice": {"type": "function", "name": "now"},
        "text": {"format": {"type": "json_schema", "schema": CITY_SCHEMA}},
    },
    "/v1/messages": {
        "messages": [
            *USER_MESSAGES,
            {"role": "assistant", "content": [{"type": "tool_use", "id": "c", "name": "now", "input": {}}]},
            {"role": "user", "content": [{"type": "tool_result", "tool_use_id": "c", "content": TEXT}]},
        ],
        "max_tokens": 50,
        "tools": MESSAGES_TOOLS,
        "tool_choice": {"type": "tool", "name": "now"},
        "thinking": THINKING,
    },
    "/tokenize": {"prompt": "a", "return_token_strs": True},
    "/detokenize": {"tokens": [5, 6]},
}
REQUEST_SCHEMA_NAMES = {
    "/v1/chat/completions": "CreateChatCompletionRequest",
    "/v1/completions": "CreateCompletionRequest",
    "/v1/responses": "CreateResponse",
}
STRINGS = [
    "",
    " ",
    "a",
    "now",
    "{}",
    "\0",
    "\r\n",
    "🫠龜",
    "\U0010ffff\ufeff",
    "<|im_end|>",
    "</think>",
    "{{ 1 }}",
    "a b" * 30,
]
INTEGERS = [0, 1, 2, 3, -1, 49151, 49152, 2**31, 2**63, -(2**63)]
MUTATION_VALUES = [
    None,
    True,
    2**64,
    1e308,
    "\ud83d",
    "nan",
    [],
    [[]],
    [None],
    {},
    {"type": {}},
    TEXT,
    *STRINGS,
    *INTEGERS,
]
# Valid values at the boundaries of their ranges. The specification lacks most of these fields.
BOUNDARY_VALUES = {
    "temperature": [0, 1e-45, 1.001e-4, 2],
    "top_p": [0, 1.001e-6, 1 - 1e-16],
    "top_k": [-1, 1, 2, 49151, 2**70],
    "min_p": [5e-324, 1e-38, 1],
    "repetition_penalty": [0.01, 100],
    "presence_penalty": [-2, 2],
    "seed": [0, -1, 2**63, 2**64 - 1, 10**30],
    "logit_bias": [{"2": 100}, {"0": 100, "49151": 100}, dict.fromkeys(range(4096), -100), {"191": 100, "7": 1e-45}],
    "stop_token_ids": [[0, 49151], list(range(4096))],
    "stop": ["\0", [*" aeiou", "🫠"]],
    "min_tokens": [1, 3],
    "thinking_token_budget": [0, 1, 2**62],
    "guided_regex": [*PATTERNS, "", "a{0}"],
    "guided_choice": [[""], STRINGS],
    "guided_grammar": ['start: ""', "start: <[2]>", 'root ::= "a" root', 'start: /[b-z]+/ | "1" /a+/ "ab"'],
    **{name: [True, False] for name in ("stream", "ignore_eos", "skip_special_tokens", "include_stop_str_in_output")},
}
CANARY = {"messages": USER_MESSAGES, "temperature": 0, "max_tokens": 12, "stream": True}


def generate_value(schema, schemas, rng, name="", depth=0):
    """Return a random value that is valid under `schema`, except for its `pattern` keywords."""
    if "$ref" in schema:
        return generate_value(schemas[schema["$ref"].rpartition("/")[2]], schemas, rng, name, depth)
    if name in ("parameters", "schema"):
        return generate_schema(rng, 2)
    if "allOf" in schema:
        merged = {}
        for part in schema["allOf"]:
            merged |= generate_value(part, schemas, rng, name, depth) or {}
        return merged
    if branches := schema.get("anyOf") or schema.get("oneOf"):
        # The first branches are the supported ones: text, functions and messages.
        return generate_value(rng.choice(branches[: rng.choice([1, 2, 4, None])]), schemas, rng, name, depth)
    if "enum" in schema:
        return rng.choice(schema["enum"])
    match schema.get("type", "object"):
        case "object":
            properties = schema.get("properties", {})
            required = schema.get("required", ())
            optional_probability = 0.4 if 0 < depth < 5 else 0.1
            names = [key for key in properties if key in required or rng.random() < optional_probability]
            return {key: generate_value(properties[key], schemas, rng, key, depth + 1) for key in names}
        case "array":
            count = max(schema.get("minItems", 0), rng.randrange(4) if depth < 6 else 0)
            return [generate_value(schema.get("items", {}), schemas, rng, "", depth + 1) for _ in range(count)]
        case "integer" | "number":
            low = schema.get("minimum", -(2**63))
            high = schema.get("maximum", 2**63)
            return rng.choice([n for n in (low, high, *INTEGERS) if low <= n <= high])
    return rng.choice({"string": STRINGS, "boolean": [True, False], "null": [None]}[schema["type"]])


def iter_locations(node):
    """Yield the container and the key or index of every value nested in `node`."""
    if not isinstance(node, dict | list):
        return
    keys = node if isinstance(node, dict) else range(len(node))
    for key in keys:
        yield node, key
        yield from iter_locations(node[key])


def generate_request(schemas, rng):
    path = rng.choice([*BODIES, *REQUEST_SCHEMA_NAMES, *REQUEST_SCHEMA_NAMES])
    body = copy.deepcopy(BODIES[path])
    if path in REQUEST_SCHEMA_NAMES and rng.random() < 0.8:
        body = {"input": "a"} | generate_value(schemas[REQUEST_SCHEMA_NAMES[path]], schemas, rng) | {"model": None}
    for name in rng.sample(sorted(BOUNDARY_VALUES), rng.randrange(5)):
        body[name] = copy.copy(rng.choice(BOUNDARY_VALUES[name]))
    for node, key in rng.sample(list(iter_locations(body)), rng.choice([0, 0, 1])):
        node[key] = copy.deepcopy(rng.choice(MUTATION_VALUES))
    # A real model would take minutes to fill its context.
    max_tokens_field = "max_output_tokens" if path == "/v1/responses" else "max_tokens"
    body |= {"max_completion_tokens": None, max_tokens_field: rng.choice([0, 1, 3, 3, 8, 8, 8, 16])}
    data = json.dumps(body).encode()
    if rng.random() < 0.05:
        offset = rng.randrange(len(data))
        inserted_bytes = rng.choice([b"", b'"', b"\\", b"\xff", b"]", b"[" * 200])
        num_deleted_bytes = rng.randrange(2)
        data = data[:offset] + inserted_bytes + data[offset + num_deleted_bytes :]
    return path, data


def run_fuzzer(url, specification, count, seed=0):
    """Send `count` requests, and return the number of responses with each status."""
    schemas = json.loads(Path(specification).read_bytes())["components"]["schemas"]
    rng = random.Random(seed)
    http = httpx.Client(base_url=url, trust_env=False, timeout=120, headers={"cache-control": "no-store"})

    def send_canary():
        chunks = parse_sse_events(http.post("/v1/chat/completions", json=CANARY))
        choices = [chunk["choices"][0] for chunk in chunks]
        return "".join(choice["delta"].get("content") or "" for choice in choices), choices[-1]["finish_reason"]

    def send_request(request):
        if request is None:
            assert send_canary() == expected
            return "canary"
        path, body = request
        response = http.post(path, content=body)
        assert response.status_code in (200, 400, 404), (request, response.text)
        assert '"server_error"' not in response.text, (request, response.text)
        assert '"api_error"' not in response.text, (request, response.text)
        return response.status_code

    with http, ThreadPoolExecutor(8) as pool:
        expected = send_canary()
        statuses = Counter()
        for start in range(0, count, 200):
            indices = range(start, min(start + 200, count))
            requests = [None if index % 25 == 0 else generate_request(schemas, rng) for index in indices]
            statuses.update(pool.map(send_request, requests))
    return statuses


if __name__ == "__main__":
    print(run_fuzzer(sys.argv[1], sys.argv[2], *map(int, sys.argv[3:])))
