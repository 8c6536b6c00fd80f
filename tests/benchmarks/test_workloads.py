import json
from itertools import islice

import jsonschema
import pytest
from tokenizers import Tokenizer

from serve_app.bench.workloads import Workload


def make_bodies(num_bodies, **workload_fields):
    return list(islice(Workload(**workload_fields).iter_request_bodies("m"), num_bodies))


def get_prompts(bodies):
    return [body["messages"][0]["content"] for body in bodies]


@pytest.mark.parametrize("workload_type", ["text", "records", "prose"])
def test_workload_is_deterministic_with_unique_prompts(workload_type):
    bodies = make_bodies(500, workload_type=workload_type, seed=3)
    assert bodies == make_bodies(500, workload_type=workload_type, seed=3)
    bodies += make_bodies(500, workload_type=workload_type, seed=4)
    bodies += make_bodies(500, workload_type=workload_type, seed=3, constrained=False)
    assert len({prompt[:60] for prompt in get_prompts(bodies)}) == 1500


@pytest.mark.parametrize("workload_type", ["records", "prose"])
def test_workload_schemas_are_valid_and_distinct(workload_type):
    bodies = make_bodies(16, workload_type=workload_type)
    schemas = [body["response_format"]["json_schema"]["schema"] for body in bodies]
    for schema in schemas:
        jsonschema.Draft202012Validator.check_schema(schema)
    assert 6 <= len(set(map(json.dumps, schemas))) <= 8


def test_workload_file_prompts_are_untruncated_and_unique(tmp_path):
    prompts_path = tmp_path / "prompts.jsonl"
    prompts_path.write_text('{"turns": ["Why is ice slippery?", "Go on."]}\n\n{"prompt": "Name a bird."}\n')
    prompts = get_prompts(make_bodies(10, prompts_path=prompts_path))
    assert len(set(prompts)) == 10
    assert {prompt.split(". ", 1)[1] for prompt in prompts} == {"Why is ice slippery?", "Name a bird."}


@pytest.mark.parametrize("input_tokens", [90, 4000])
def test_workload_prompt_length_approximates_input_tokens(smollm_directory, input_tokens):
    tokenizer = Tokenizer.from_file(str(smollm_directory / "tokenizer.json"))
    lengths = [len(tokenizer.encode(prompt)) for prompt in get_prompts(make_bodies(20, input_tokens=input_tokens))]
    assert sum(lengths) / len(lengths) == pytest.approx(input_tokens, rel=0.05)
