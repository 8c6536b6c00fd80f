"""Seeded request bodies with unique prompts: free text, JSON records, prose in JSON, or schemas from a file."""

import itertools
import json
import random
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

from serve_app.client import Json

# Estimates that size the prompts. Reports show the server's token counts.
_GENERATED_CHARS_PER_TOKEN = 5.2
_FILE_CHARS_PER_TOKEN = 4.2
_DEFAULT_INPUT_TOKENS = 90  # about 120 with a chat template
_PROMPT_OVERHEAD_TOKENS = 10  # the unique number and the separators
_MIN_TOKENS_PER_RECORD = 16

_SENTENCE_PARTS = (
    "Last spring,|After the storm,|Early on Monday,|Years ago,|To everyone's surprise,|During the festival,|At dusk,",
    "a retired teacher|the harbour master|two students|our neighbour|a young engineer|the town council|an old farmer",
    "repaired|described|discovered|photographed|argued about|paid for|measured|wrote about|inherited|painted",
    "a wooden bridge|the public library|an unusual map|a fishing boat|the night market|a broken clock|the orchard",
    "near the river|in the mountains|behind the station|on the northern coast|outside the old city|across the valley",
    "before winter came.|with great care.|and told nobody.|despite the cost.|for the first time.|as a favour.",
)
_TEXT_INSTRUCTIONS = (
    "Continue this story at length.",
    "Write a long news report on this.",
    "Explain in detail why this matters.",
)
_SUBJECTS = ("customers", "employees", "students", "authors", "players", "volunteers", "patients", "guests")
_STRING_SCHEMA: Json = {"type": "string"}
_RECORD_FIELDS: Json = {
    **dict.fromkeys(("city", "country", "occupation", "favorite_color", "native_language"), _STRING_SCHEMA),
    **dict.fromkeys(("is_active", "has_license", "verified"), {"type": "boolean"}),  # noqa: RUF024
    "age": {"type": "integer", "minimum": 18, "maximum": 99},
    "birth_year": {"type": "integer", "minimum": 1930, "maximum": 2010},
    "rating": {"type": "integer", "minimum": 1, "maximum": 5},
    "status": {"enum": ["new", "pending", "approved", "rejected"]},
    "membership": {"enum": ["basic", "silver", "gold"]},
}
_PROSE_FIELDS = ("summary", "background", "story", "analysis", "description", "explanation", "review", "conclusion")


def get_max_tokens_field(api: str) -> str:
    return "max_output_tokens" if api == "responses" else "max_tokens"


def build_object_schema(properties: Json) -> Json:
    """Return the schema of an object that has exactly `properties`."""
    return {"type": "object", "properties": properties, "required": list(properties), "additionalProperties": False}


def read_prompts(path: Path) -> list[str]:
    """Return `prompt`, or else the first of `turns`, from each line of a JSON lines file."""
    return [record.get("prompt") or record["turns"][0] for record in _read_json_lines(path)]


def _read_json_lines(path: Path) -> list[Json]:
    return [json.loads(line) for line in path.read_text("utf-8-sig").split("\n") if line.strip()]


@dataclass
class Workload:
    """A deterministic sequence of requests: equal workloads send equal requests to every server."""

    workload_type: str = "text"  # text, records, prose, or the path of a file with a `schema` on each line
    seed: int = 0
    api: str = "chat"
    input_tokens: int | None = None  # None: `_DEFAULT_INPUT_TOKENS`, or each prompt of `prompts_path` at full length
    output_tokens: int = 128
    prompts_path: Path | None = None  # see `read_prompts`
    constrained: bool = True  # False sends the prompts of a JSON workload without their schemas
    num_schemas: int = 8
    shared_prefix_tokens: int = 0
    num_tools: int = 0
    extra_fields: Json = field(default_factory=dict)  # override the fields of each body

    def iter_request_bodies(self, model: str) -> Iterator[Json]:
        """Yield an infinite sequence of request bodies."""
        rng = random.Random(f"{self.seed} {self.workload_type} {self.constrained}")
        file_prompts = read_prompts(self.prompts_path) if self.prompts_path else []
        rng.shuffle(file_prompts)
        texts = itertools.cycle(file_prompts) if file_prompts else _iter_sentences(rng)
        chars_per_token = _FILE_CHARS_PER_TOKEN if file_prompts else _GENERATED_CHARS_PER_TOKEN
        num_text_tokens = (self.input_tokens or _DEFAULT_INPUT_TOKENS) - _PROMPT_OVERHEAD_TOKENS
        prefix = _take_characters(_iter_sentences(rng), self.shared_prefix_tokens * _GENERATED_CHARS_PER_TOKEN)
        for instruction, schema in self._iter_tasks():
            if file_prompts and self.input_tokens is None and schema is None:
                text = next(texts)
            else:
                context = _take_characters(texts, num_text_tokens * chars_per_token - len(instruction))
                text = f"{context}\n\n{instruction}"
            # The random number prevents prefix cache hits beyond `prefix`.
            prompt = f"{prefix}\n\nNote {rng.randrange(10**6)}. {text}".strip()
            body = self._build_body(prompt, schema if self.constrained else None)
            yield {"model": model, **body, **self.extra_fields}

    def _iter_tasks(self) -> Iterator[tuple[str, Json | None]]:
        """Return an infinite cycle of (instruction, schema)."""
        if self.workload_type == "text":
            return itertools.cycle((instruction, None) for instruction in _TEXT_INSTRUCTIONS)
        rng = random.Random(self.seed)
        if self.workload_type in ("records", "prose"):
            return itertools.cycle(self._build_json_task(rng, index) for index in range(self.num_schemas))
        schemas = [record["schema"] for record in _read_json_lines(Path(self.workload_type))]
        sampled_schemas = rng.sample(schemas, min(self.num_schemas, len(schemas)))
        return itertools.cycle(("Describe this as JSON.", schema) for schema in sampled_schemas)

    def _build_json_task(self, rng: random.Random, index: int) -> tuple[str, Json]:
        if self.workload_type == "records":
            instruction, schema = _build_records_task(rng, self.output_tokens)
        else:
            instruction, schema = _build_prose_task(rng)
        # Two tasks can sample the same fields. The title keeps their schemas distinct.
        return instruction, {"title": f"Form {index}", **schema}

    def _build_body(self, prompt: str, schema: Json | None) -> Json:
        body: Json = {"stream": True, "temperature": 0, get_max_tokens_field(self.api): self.output_tokens}
        if self.api in ("chat", "messages"):
            body["messages"] = [{"role": "user", "content": prompt}]
        elif self.api == "responses":
            body["input"] = prompt
        else:
            body["prompt"] = prompt
        if self.api in ("chat", "completions") and self.extra_fields.get("stream", True):
            body["stream_options"] = {"include_usage": True}
        if schema is None:
            body["ignore_eos"] = True
        else:
            body["response_format"] = {"type": "json_schema", "json_schema": {"name": "reply", "schema": schema}}
            body["schema_in_prompt"] = False
        if self.num_tools:
            body["tools"] = [_build_tool(f"search_{index}") for index in range(self.num_tools)]
        return body


def _build_tool(name: str) -> Json:
    parameters = build_object_schema({"query": _STRING_SCHEMA})
    function = {"name": name, "description": "Looks up a record.", "parameters": parameters}
    return {"type": "function", "function": function}


def _iter_sentences(rng: random.Random) -> Iterator[str]:
    while True:
        yield " ".join(rng.choice(part.split("|")) for part in _SENTENCE_PARTS)


def _take_characters(texts: Iterator[str], num_characters: float) -> str:
    """Join words from `texts` until they reach `num_characters`. The rest of the last text is discarded."""
    words: list[str] = []
    num_remaining = num_characters
    while num_remaining > 0:
        for word in next(texts).split(" "):
            if num_remaining <= 0:
                break
            words.append(word)
            num_remaining -= len(word) + 1
    return " ".join(words)


def _build_records_task(rng: random.Random, output_tokens: int) -> tuple[str, Json]:
    """Require more records than fit in `output_tokens`, so that every server generates that many tokens."""
    subject = rng.choice(_SUBJECTS)
    num_records = output_tokens // _MIN_TOKENS_PER_RECORD + 1
    fields = {"name": _STRING_SCHEMA, **dict(rng.sample(list(_RECORD_FIELDS.items()), rng.randint(3, 5)))}
    array_schema = {"type": "array", "items": build_object_schema(fields), "minItems": num_records}
    instruction = f"List {num_records} {subject} from this town as JSON, each with {', '.join(fields)}."
    return instruction, build_object_schema({subject: array_schema})


def _build_prose_task(rng: random.Random) -> tuple[str, Json]:
    field_names = rng.sample(_PROSE_FIELDS, rng.randint(2, 3))
    instruction = f"Write about this as JSON, with a long paragraph for each of {', '.join(field_names)}."
    return instruction, build_object_schema(dict.fromkeys(field_names, _STRING_SCHEMA))
