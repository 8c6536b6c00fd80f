"""Adapters in the engine core: slots, loading in the background, the prefix cache and resumption."""

import random
import shutil
import threading
from collections import Counter
from concurrent.futures import Future

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from actors.engine import lora_manager
from actors.engine.core import EngineCore
from actors.engine.lora_manager import LoRAManager
from actors.peft_files import WEIGHTS_FILE_NAME
from actors.protocol.lora import AdapterFiles, AdapterReference
from actors.settings import ModelSettings
from actors.worker.model_runner import TorchModelRunner
from serve_app.processing.adapters import AdapterResolver
from tests.engine.fake import EngineHarness, FakeRunner, generate_greedy_reference, make_token_ids, parametrize_overlap
from tests.lora.adapters import ADAPTER_OPTIONS, join_token_ids, make_request, run_requests, save_adapter
from tests.worker.runner_utils import make_random_sequences, make_settings

(PROMPT,) = make_random_sequences(40)


def make_core(model_directory, **overrides):
    defaults = {"enable_lora": True, "max_lora_rank": 24, "kv_cache_memory_bytes": 2**22}
    settings = make_settings(model_directory, **defaults | overrides)
    return EngineCore(TorchModelRunner(settings, 0, 1), settings)


def read_adapters(directories):
    resolver = AdapterResolver(ModelSettings(model="base", max_lora_rank=24))
    return [resolver.read_adapter(directory.name, str(directory)) for directory in directories]


def generate_with_peft(model, prompt, max_tokens):
    input_ids = torch.tensor([prompt])
    attention_mask = torch.ones_like(input_ids)  # transformers would otherwise mask the pad token, which ends a turn
    token_ids = model.generate(
        input_ids, attention_mask=attention_mask, do_sample=False, max_new_tokens=max_tokens, eos_token_id=None
    )
    return token_ids[0, len(prompt) :].tolist()


@pytest.mark.parametrize("max_loras", [1, 3])
def test_same_prompt_matches_peft_for_each_adapter_and_caches_separately(tiny_llama, max_loras):
    core = make_core(tiny_llama.directory, max_loras=max_loras)
    requests = [make_request(PROMPT, adapter, 8) for adapter in (None, *read_adapters(tiny_llama.adapter_directories))]
    expected = [generate_with_peft(model, PROMPT, 8) for model in (tiny_llama.model, *tiny_llama.peft_models)]
    assert len(set(map(tuple, expected))) == 4
    for num_cached_tokens in (0, 32):
        results = run_requests(core, requests)
        assert list(map(join_token_ids, results)) == expected
        assert [outputs[0].num_cached_tokens for outputs in results] == [num_cached_tokens] * 4


def test_seeded_stream_resumes_exactly_in_another_slot(tiny_llama):
    adapter, other_adapter, _ = read_adapters(tiny_llama.adapter_directories)
    sampling = {"max_tokens": 12, "temperature": 1.0, "seed": 7}
    (outputs,) = run_requests(make_core(tiny_llama.directory), [make_request(PROMPT, adapter, **sampling)])
    expected = join_token_ids(outputs)
    requests = [
        make_request(PROMPT, other_adapter),
        make_request(PROMPT, adapter, resumed_token_ids=expected[:5], **sampling),
    ]
    assert join_token_ids(run_requests(make_core(tiny_llama.directory), requests)[1]) == expected[5:]


def test_other_tenant_preempts_slot_and_preempted_stream_continues_exactly(tiny_llama):
    core = make_core(tiny_llama.directory, max_loras=2, max_num_seqs=3, speculation=False)
    adapters = read_adapters(tiny_llama.adapter_directories)
    adapter_indices = [0, 1, 0, 1, 2]  # one of the first four requests waits in the scheduler's queue
    results = [[] for _ in adapter_indices]

    def step_until(condition):
        while not condition():
            core.step()
            for request_id, output in core.pop_outputs()[0].outputs:
                results[request_id].append(output)

    for request_id in range(4):
        core.add_request(request_id, make_request(PROMPT, adapters[adapter_indices[request_id]], 40))
    step_until(lambda: sum(map(bool, results)) == 3)
    core.add_request(4, make_request(PROMPT, adapters[2], 40, tenant="other"))
    step_until(lambda: not core.has_unfinished_requests())
    assert core.pop_iteration_stats().num_preemptions > 0
    expected = [generate_with_peft(model, PROMPT, 40) for model in tiny_llama.peft_models]
    assert list(map(join_token_ids, results)) == [expected[index] for index in adapter_indices]


def test_failed_loads_fail_only_their_requests(tiny_llama, tmp_path):
    directory = shutil.copytree(tiny_llama.adapter_directories[0], tmp_path / "changed")
    changed, too_large, valid = read_adapters([directory, *tiny_llama.adapter_directories[:0:-1]])
    shutil.copy(tiny_llama.adapter_directories[1] / WEIGHTS_FILE_NAME, directory)
    core = make_core(tiny_llama.directory, max_loras=1, max_lora_rank=16)
    results = run_requests(core, [make_request(PROMPT, adapter) for adapter in (changed, too_large, valid)])
    assert (results[0].status, results[1].code) == (503, "invalid_adapter")
    assert join_token_ids(results[2]) == generate_with_peft(tiny_llama.peft_models[1], PROMPT, 4)
    (error,) = run_requests(make_core(tiny_llama.directory, enable_lora=False), [make_request(PROMPT, valid)])
    assert "enable_lora" in error.message


def test_running_stream_finishes_while_adapter_is_loading(tiny_llama, monkeypatch):
    can_read = threading.Event()
    read_files = lora_manager.read_adapter_files
    monkeypatch.setattr(lora_manager, "read_adapter_files", lambda path: can_read.wait(30) and read_files(path))
    core = make_core(tiny_llama.directory)
    core.add_request(0, make_request(PROMPT, read_adapters(tiny_llama.adapter_directories)[0]))
    core.add_request(1, make_request(PROMPT, None))
    for _ in range(6):
        core.step()
    assert core.pop_outputs()[1] == [1]
    can_read.set()
    while core.has_unfinished_requests():
        core.step()
    outputs = [output for _, output in core.pop_outputs()[0].outputs]
    assert join_token_ids(outputs) == generate_with_peft(tiny_llama.peft_models[0], PROMPT, 4)


class SlotSimulation:
    """Drives a `LoRAManager` whose reads and loads complete at once, and checks what each slot holds."""

    def __init__(self, max_loras):
        self.slot_contents = {}
        self.running_slots = {}  # by request id
        self.load_counts = Counter()
        self.suspended_ids = []
        settings = ModelSettings(model="m", enable_lora=True, max_loras=max_loras)
        self.manager = LoRAManager(self, settings, pytest.fail, self.suspend_request)
        self.manager._executor = self

    def submit(self, function, settings, adapter):
        return make_completed_future(AdapterFiles(b"", adapter.digest))

    def load_adapter(self, slot, files):
        assert slot not in self.running_slots.values()
        self.slot_contents[slot] = files.weights
        self.load_counts[files.weights.decode()] += 1
        return make_completed_future(None)

    def suspend_request(self, request_id):
        del self.running_slots[request_id]
        self.suspended_ids.append(request_id)

    def update_slots(self, count=3):
        """A load takes three updates."""
        for _ in range(count):
            self.manager.update_slots()

    def add_request(self, request_id, name, tenant=""):
        def start_request(slot):
            assert self.slot_contents[slot] == name.encode()
            self.running_slots[request_id] = slot

        self.manager.add_request(request_id, tenant, AdapterReference(name, name, None, name.encode()), start_request)

    def finish_request(self, request_id):
        self.running_slots.pop(request_id, None)
        self.manager.remove_request(request_id)


def make_completed_future(result):
    future = Future()
    future.set_result(result)
    return future


def test_manager_evicts_least_recently_used_adapter():
    simulation = SlotSimulation(max_loras=2)
    for request_id, name in enumerate("abacab"):
        simulation.add_request(request_id, name)
        while request_id not in simulation.running_slots:
            simulation.manager.update_slots()
        simulation.finish_request(request_id)
    assert simulation.load_counts == {"a": 1, "b": 2, "c": 1}


def test_manager_divides_slots_equally_among_tenants():
    simulation = SlotSimulation(max_loras=4)
    for tenant in ("first", "second"):
        for index in range(50):
            simulation.add_request((tenant, index), f"{tenant} {index}", tenant)
        simulation.update_slots(20)
    assert Counter(tenant for tenant, _ in simulation.running_slots) == {"first": 2, "second": 2}
    assert len(simulation.suspended_ids) == 2
    simulation.finish_request(next(iter(simulation.running_slots)))
    simulation.update_slots()
    assert len(simulation.running_slots.keys() & simulation.suspended_ids) == 1


def test_manager_never_drains_only_slot_of_other_tenant():
    simulation = SlotSimulation(max_loras=2)
    simulation.add_request("steady", "steady", "light")
    for index in range(20):
        simulation.add_request(index, str(index // 2), "heavy")
    for index in range(20):
        simulation.update_slots()
        simulation.add_request("probe", "steady", "light")
        simulation.update_slots(1)
        assert simulation.running_slots.keys() >= {"probe", index}
        simulation.finish_request("probe")
        simulation.finish_request(index)
    assert not simulation.suspended_ids


def test_manager_alternates_tenants_in_single_slot():
    simulation = SlotSimulation(max_loras=1)
    for name in ("a1", "a2", "a3", "b1", "b2"):
        simulation.add_request(name, name, tenant=name[0])
    for name in ("a1", "b1", "a2", "b2", "a3"):
        simulation.update_slots()
        assert list(simulation.running_slots) == [name]
        simulation.finish_request(name)


@pytest.mark.parametrize("num_tenants", [1, 3])
@pytest.mark.parametrize("seed", range(10))
def test_manager_starts_every_request_in_bounded_time_under_steady_traffic(seed, num_tenants):
    rng = random.Random(seed)
    simulation = SlotSimulation(max_loras=rng.randint(1, 3))
    remaining_steps = {}  # by request id, which is also the step of its arrival
    for step in range(500):
        simulation.add_request(step, rng.choices("abcde", weights=[30, 30, 30, 1, 1])[0], rng.randrange(num_tenants))
        remaining_steps[step] = rng.randint(5, 15)
        simulation.manager.update_slots()
        for request_id in list(remaining_steps):
            if request_id in simulation.running_slots:
                remaining_steps[request_id] -= 1
            if remaining_steps[request_id] == 0 or rng.random() < 0.002:
                simulation.finish_request(request_id)
                del remaining_steps[request_id]
        # A turn for each adapter of each tenant, and its own run.
        assert step - min(remaining_steps, default=step) <= (5 * num_tenants + 1) * (15 + 4)


@parametrize_overlap
@pytest.mark.parametrize("seed", range(3))
def test_slot_preemptions_change_no_output_and_run_no_wrong_adapter(seed, supports_overlap):
    rng = random.Random(seed)
    simulation = SlotSimulation(max_loras=3)
    runner = FakeRunner(num_blocks=40, supports_overlap=supports_overlap)
    runner.load_adapter = simulation.load_adapter
    engine = EngineHarness(runner, enable_lora=True, max_loras=3, max_num_seqs=4)
    engine.core._lora_manager._executor = simulation
    table = engine.core.scheduler.table
    prompts = {}
    digests = {}
    for index in range(40):
        name = str(rng.randrange(8))
        prompt = make_token_ids(rng.randint(1, 30), index)
        adapter = AdapterReference(name, name, None, name.encode())
        tenant = rng.choice("aaaabc") if index > 5 else "a"
        request_id = engine.add_request(prompt, tenant, n=2, adapter=adapter, max_tokens=20)
        prompts[request_id] = prompt
        digests[request_id] = adapter.digest
        for _ in range(rng.randint(0, 20)):
            engine.step()
            for row in table.get_running_rows():
                assert simulation.slot_contents[table.lora_slots[row]] == digests[table.sequences[row].request_id]
    engine.run_until_finished()
    for (request_id, _), output in engine.outputs.items():
        assert output.token_ids == generate_greedy_reference(prompts[request_id], 20)


@pytest.mark.slow
def test_real_model_batch_of_three_adapters_and_base_matches_peft_text(smollm_directory, tmp_path):
    model = AutoModelForCausalLM.from_pretrained(smollm_directory, dtype=torch.float32)
    tokenizer = AutoTokenizer.from_pretrained(smollm_directory)
    directories = [tmp_path / str(index) for index in range(len(ADAPTER_OPTIONS))]
    messages = [{"role": "user", "content": "Why is the sky blue?"}]
    prompt = tokenizer.apply_chat_template(messages, add_generation_prompt=True)["input_ids"]
    expected = [generate_with_peft(model, prompt, 32)]
    for seed, options in enumerate(ADAPTER_OPTIONS.values()):
        expected.append(
            generate_with_peft(save_adapter(model, directories[seed], seed, std=0.15, **options), prompt, 32)
        )
    assert len(set(map(tuple, expected))) == 4
    core = make_core(smollm_directory, dtype="float32", kv_cache_memory_bytes=2**26, speculation=False)
    adapters = [None, *read_adapters(directories)]
    run_requests(core, [make_request([1], adapter, 1) for adapter in adapters])  # so that all four start together
    core.pop_iteration_stats()
    results = run_requests(core, [make_request(prompt, adapter, 32) for adapter in adapters])
    assert set(core.pop_iteration_stats().batch_sequence_counts) == {4}
    assert tokenizer.batch_decode(list(map(join_token_ids, results))) == tokenizer.batch_decode(expected)
