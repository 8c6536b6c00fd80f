"""Each kind of draft model through the engine, in float32: the output is that of plain decoding."""

import json
from dataclasses import replace

import pytest
import torch
import torch.distributed as dist

from actors.grammar.compiler import compile_grammar
from actors.grammar.matcher import GrammarBackend
from actors.grammar.vocabulary import Vocabulary
from actors.protocol.request import GrammarSpec
from actors.worker.broadcast import deserialize_batch, serialize_batch
from actors.worker.kernels.cuda.backend import CudaBackend
from tests.engine.fake import EngineHarness
from tests.engine.test_grammars import EOS, RECORDS
from tests.worker.drafters.checkpoints import EXACT_METHODS, METHODS, save_exact_pair, save_random_pair
from tests.worker.ranks import run_on_ranks
from tests.worker.runner_utils import make_random_sequences, make_runner

CUDA_DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
SETTINGS = {"dtype": "float32", "max_num_seqs": 48, "kv_cache_memory_bytes": 2**24}
SAMPLING_OPTIONS = [
    {},
    {"temperature": 0.8, "seed": 1, "top_p": 0.9, "n": 2},
    {"temperature": 1, "seed": 2, "frequency_penalty": 0.5, "logprobs": 1},
]
SLOW_METHODS = ("assistant", "dspark", "dflash2")
METHOD_PARAMS = [pytest.param(name, marks=pytest.mark.slow) if name in SLOW_METHODS else name for name in METHODS]


def save_pair(directory, method, **target_options):
    """Save a drafter that is usually right if one can be constructed, and otherwise a random one."""
    if method in EXACT_METHODS:
        return save_exact_pair(directory, method, context_weight=0.02, **target_options)
    return save_random_pair(directory, method, **target_options)


def make_drafting_runner(pair, backend_class=None, speculative_fields=None, **settings):
    speculative_config = pair.build_speculative_config(**speculative_fields or {})
    runner = make_runner(
        pair.target_directory, backend_class, speculative_config=speculative_config, **SETTINGS | settings
    )
    runner.capacity = replace(runner.capacity, memory_bound_token_count=256)  # so that batches draft too
    return runner


def generate_batch(runner, requests, matchers=None, **engine_settings):
    """Return the token ids of all sequences of `requests`, which are (prompt, options), and the engine's statistics."""
    harness = EngineHarness(runner, matchers, **engine_settings)
    for prompt, options in requests:
        harness.add_request(prompt, **options)
    harness.wait_for_matchers()
    harness.run_until_finished()
    assert not harness.failures
    return [output.token_ids for _, output in sorted(harness.outputs.items())], harness.stats


def make_requests(max_tokens, prompt_lengths=(30, 9, 21)):
    prompts = make_random_sequences(*prompt_lengths)
    options = [sampling | {"max_tokens": max_tokens} for sampling in SAMPLING_OPTIONS]
    return list(zip(prompts, options, strict=False))


@pytest.mark.parametrize("method", METHOD_PARAMS)
def test_drafter_preserves_output_alone_batched_preempted_and_resumed(tmp_path, method):
    runner = make_drafting_runner(save_pair(tmp_path, method))
    requests = make_requests(max_tokens=50)
    expected, _ = generate_batch(runner, requests, speculation=False)
    alone = [token_ids for request in requests for token_ids in generate_batch(runner, [request])[0]]
    batched, stats = generate_batch(runner, requests)
    assert alone == batched == expected
    assert stats.num_draft_tokens > stats.num_accepted_tokens >= (40 if method in EXACT_METHODS else 0)

    prompt, options = requests[-1]
    assert generate_batch(runner, [(prompt, options | {"resumed": expected[-1][:13]})])[0] == [expected[-1][13:]]

    runner.capacity = replace(runner.capacity, num_blocks=160 // runner.capacity.block_size, max_model_len=128)
    preempted, stats = generate_batch(runner, requests)
    assert preempted == expected
    assert stats.num_preemptions > 0


@pytest.mark.parametrize(
    "method", [method if method == "mtp" else pytest.param(method, marks=pytest.mark.slow) for method in METHODS]
)
def test_drafter_preserves_output_with_schema(smollm_directory, tmp_path, method):
    pair = save_pair(tmp_path, method, tokenizer=smollm_directory, vocab_size=49152)
    runner = make_drafting_runner(pair)
    grammar = compile_grammar(GrammarSpec("json", json.dumps(RECORDS)), Vocabulary(pair.target_directory))
    matchers = GrammarBackend(pair.target_directory, runner.capacity.vocab_size)
    requests = [
        (prompt, options | {"grammar": grammar, "stop_token_ids": [EOS]}) for prompt, options in make_requests(60)
    ]
    expected, _ = generate_batch(runner, requests, matchers, speculation=False)
    token_ids, stats = generate_batch(runner, requests, matchers)
    assert token_ids == expected
    assert stats.num_draft_tokens > stats.num_accepted_tokens > 0


@pytest.mark.parametrize("method", EXACT_METHODS)
def test_exact_drafter_is_always_accepted_also_after_prefix_hit(tmp_path, monkeypatch, method):
    monkeypatch.setattr("actors.engine.spec_decode.proposer.propose_ngram_draft", lambda *arguments: (0, []))
    harness = EngineHarness(make_drafting_runner(save_exact_pair(tmp_path, method)))
    [prompt] = make_random_sequences(70)
    for num_cached_tokens, top_k in ((0, 3), (64, 0)):
        output = harness.generate(prompt, max_tokens=60, temperature=0.8, top_k=top_k, seed=num_cached_tokens)
        stats = harness.core.pop_iteration_stats()
        assert output.num_cached_tokens == num_cached_tokens
        assert stats.num_accepted_tokens == stats.num_draft_tokens >= 36


@pytest.mark.slow
@pytest.mark.parametrize("method", METHODS)
def test_drafter_on_cuda_backend_preserves_output(tmp_path, triton_interpreter, monkeypatch, method):
    monkeypatch.setattr("actors.engine.spec_decode.proposer.propose_ngram_draft", lambda *arguments: (0, []))
    pair = save_pair(tmp_path, method)
    requests = make_requests(max_tokens=60)
    speculative_fields = {}
    if CUDA_DEVICE == "cpu":  # Triton's interpreter takes seconds per pass
        monkeypatch.setattr("tests.engine.fake.TIMEOUT_S", 600)
        requests = make_requests(max_tokens=10, prompt_lengths=(4, 0, 2))[::2]
        speculative_fields = {"num_speculative_tokens": 2}
    expected, _ = generate_batch(make_drafting_runner(pair), requests, speculation=False)
    runner = make_drafting_runner(pair, CudaBackend, speculative_fields, device=CUDA_DEVICE)
    token_ids, stats = generate_batch(runner, requests)
    assert token_ids == expected
    assert stats.num_draft_tokens > 0
    assert stats.num_accepted_tokens >= (0.4 * stats.num_draft_tokens if method in EXACT_METHODS else 0)


def generate_on_ranks(runner):
    """Return the outputs without and with speculation, and the number of accepted draft tokens."""

    def broadcast_message(message=None):
        objects = [message]
        dist.broadcast_object_list(objects)
        return objects[0]

    if runner.rank:
        while message := broadcast_message():
            runner.execute_follower_step(deserialize_batch(message))
        return None

    def broadcast_and_forward(batch, forward=runner.forward):
        broadcast_message(serialize_batch(batch))
        forward(batch)

    runner.forward = broadcast_and_forward
    runner.capacity = replace(runner.capacity, memory_bound_token_count=256)
    expected, _ = generate_batch(runner, make_requests(30), speculation=False)
    token_ids, stats = generate_batch(runner, make_requests(30))
    broadcast_message()
    return expected, token_ids, stats.num_accepted_tokens


@pytest.mark.slow
def test_drafter_with_tensor_parallelism_preserves_output(tmp_path):
    cases = {}
    for method in METHODS:
        pair = save_pair(tmp_path / method, method)
        settings = SETTINGS | {"backend_class": None, "speculative_config": pair.build_speculative_config()}
        cases[method] = (generate_on_ranks, pair.target_directory, settings)
    for method, (expected, token_ids, num_accepted_tokens) in run_on_ranks(2, tmp_path, cases).items():
        assert token_ids == expected
        assert num_accepted_tokens >= (20 if method in EXACT_METHODS else 0)
