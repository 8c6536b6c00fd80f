"""The `LLM` class, on real engines."""

import asyncio
import json
import signal
import subprocess
import sys
import threading
from unittest.mock import patch

import numpy as np
import psutil
import pytest
import torch
from PIL import Image
from transformers import AutoModelForCausalLM, AutoModelForSequenceClassification, AutoTokenizer

from headrace import LLM, APIError, LoRARequest, ModelLoadError, PoolingParams, SamplingParams, StructuredOutputsParams
from tests.lora.adapters import ADAPTER_OPTIONS, save_adapter

SETTINGS = {"device": "cpu", "dtype": "float32", "kv_cache_memory_bytes": 2**24, "max_num_seqs": 4, "cpus_per_rank": 1}
GREEDY = SamplingParams(temperature=0, max_tokens=8, ignore_eos=True)
MESSAGES = [{"role": "user", "content": "hi"}]


@pytest.fixture(scope="module")
def llm(tiny_directory):
    with LLM(tiny_directory, enable_lora=True, **SETTINGS) as llm:
        yield llm


@pytest.fixture(scope="module")
def reference(tiny_directory):
    return AutoModelForCausalLM.from_pretrained(tiny_directory).requires_grad_(False)


def generate_expected_ids(model, prompt):
    token_ids = model.generate(torch.tensor([prompt]), do_sample=False, max_new_tokens=8, eos_token_id=None)
    return token_ids[0, len(prompt) :].tolist()


def get_process_state():
    handlers = {number: signal.getsignal(number) for number in signal.valid_signals()}
    return set(threading.enumerate()), handlers, torch.get_num_threads()


def list_rank_processes():
    return {child for child in psutil.Process().children() if any("rank_main" in part for part in child.cmdline())}


def test_generate_returns_transformers_tokens_in_input_order(llm, reference, capsys):
    prompts = np.random.default_rng(0).integers(100, 4000, (12, 5)).tolist()  # more than the concurrency limit
    outputs = llm.generate([{"prompt_token_ids": prompt} for prompt in prompts], GREEDY)
    assert [output.prompt_token_ids for output in outputs] == prompts
    for output, prompt in zip(outputs, prompts, strict=True):
        assert output.outputs[0].token_ids == generate_expected_ids(reference, prompt)
    assert "12/12" in capsys.readouterr().err


def test_generate_accepts_each_prompt_form(llm):
    token_ids = llm.get_tokenizer().encode("Once upon")
    forms = ["Once upon", {"prompt": "Once upon"}, token_ids, np.array(token_ids), np.array(["Once upon"])]
    outputs = [llm.generate(form, GREEDY) for form in forms]
    assert len({(output.prompt, output.outputs[0].text) for (output,) in outputs}) == 1
    assert llm.generate([]) == llm.chat([]) == []


def test_generate_reports_logprobs_by_token_id(llm, reference):
    (output,) = llm.generate("Once upon a", SamplingParams(seed=1, max_tokens=3, logprobs=2, prompt_logprobs=0))
    (choice,) = output.outputs
    token_ids = output.prompt_token_ids + choice.token_ids
    logprobs = reference(torch.tensor([token_ids])).logits[0].log_softmax(-1)
    expected = logprobs[range(len(token_ids) - 1), token_ids[1:]].tolist()
    entries = output.prompt_logprobs[1:] + choice.logprobs
    actual = [entry[token_id].logprob for entry, token_id in zip(entries, token_ids[1:], strict=True)]
    assert actual == pytest.approx(expected, abs=1e-3)
    assert output.prompt_logprobs[0] is None
    assert choice.cumulative_logprob == pytest.approx(sum(expected[-3:]), abs=1e-3)
    assert choice.logprobs[-1][logprobs[-2].argmax().item()].rank == 1


def test_generate_reports_stop_reason(llm):
    (full,) = llm.generate("Once", GREEDY)[0].outputs
    stop_string = full.text[5:8]
    stop_token_id = full.token_ids[2]
    params = [
        SamplingParams(temperature=0, stop=stop_string),
        SamplingParams(temperature=0, stop_token_ids=[stop_token_id]),
    ]
    by_string, by_token = (output.outputs[0] for output in llm.generate(["Once"] * 2, params))
    assert (by_string.text, by_string.stop_reason) == (full.text.partition(stop_string)[0], stop_string)
    assert by_token.token_ids == full.token_ids[: full.token_ids.index(stop_token_id) + 1]
    assert (by_token.finish_reason, by_token.stop_reason) == ("stop", stop_token_id)


def test_generate_lowers_max_tokens_to_context(llm):
    (output,) = llm.generate([500] * 8190, SamplingParams(n=2, max_tokens=100, ignore_eos=True))
    assert [(len(choice.token_ids), choice.finish_reason) for choice in output.outputs] == [(2, "length")] * 2


def test_generate_mixes_adapter_and_base_model(llm, reference, tmp_path):
    peft_model = save_adapter(reference, tmp_path, **ADAPTER_OPTIONS["all linear"])
    prompt = list(range(300, 310))
    outputs = llm.generate([prompt] * 2, GREEDY, lora_request=[LoRARequest("a", 1, tmp_path), None])
    expected = [generate_expected_ids(model, prompt) for model in (peft_model, reference)]
    assert expected[0] != expected[1]
    assert [output.outputs[0].token_ids for output in outputs] == expected


def test_chat_follows_schema_and_tools(llm):
    schema = {"type": "object", "properties": {"ok": {"type": "boolean"}}, "required": ["ok"]}
    schema["additionalProperties"] = False
    params = SamplingParams(max_tokens=200, seed=0, structured_outputs=StructuredOutputsParams(json=schema))
    assert [json.loads(output.outputs[0].text).keys() for output in llm.chat([MESSAGES] * 2, params)] == [{"ok"}] * 2
    tool = {"type": "function", "function": {"name": "report", "parameters": schema, "strict": True}}
    (output,) = llm.chat(MESSAGES, SamplingParams(max_tokens=200, seed=0), tools=[tool], tool_choice=tool)
    (call,) = output.outputs[0].tool_calls
    assert (call["function"]["name"], json.loads(call["function"]["arguments"]).keys()) == ("report", {"ok"})
    (choice,) = output.outputs
    assert choice.text == llm.get_tokenizer().decode(choice.token_ids, skip_special_tokens=True)
    assert ("report" in choice.text, choice.content) == (True, "")


def test_chat_text_includes_reasoning_and_ends_at_stop_string(llm):
    template = "{{ messages[0].content }}{% if add_generation_prompt %}<think>\n{% endif %}{# </think> #}"
    params = SamplingParams(temperature=0, max_tokens=20, thinking_token_budget=3)
    (output,) = llm.chat(MESSAGES, params, chat_template=template, chat_template_content_format="string")
    (full,) = output.outputs
    assert output.prompt == "hi<think>\n"
    reasoning, _, content = full.text.partition("</think>")
    assert (reasoning.strip(), content.strip()) == (full.reasoning.strip(), full.content.strip())
    params.stop = full.content[8:12]
    (stopped,) = llm.chat(MESSAGES, params, chat_template=template)[0].outputs
    assert stopped.text == f"{reasoning}</think>{content.partition(params.stop)[0]}"
    assert llm.chat(MESSAGES, GREEDY)[0].prompt.startswith("<|im_start|>")


def test_generate_accepts_vllm_truncation_and_detokenization_options(llm):
    params = SamplingParams(
        max_tokens=1, truncate_prompt_tokens=2, detokenize=False, spaces_between_special_tokens=False
    )
    assert llm.generate([5, 6, 7], params, priority=np.array([1]))[0].prompt_token_ids == [6, 7]
    assert llm.generate([5, 6, 7], GREEDY, tokenization_kwargs={"truncate_prompt_tokens": 1})[0].prompt_token_ids == [7]
    params = SamplingParams(max_tokens=20, ignore_eos=True, truncate_prompt_tokens=-1)
    assert len(llm.generate([500] * 9000, params)[0].outputs[0].token_ids) == 20


def test_generate_submits_requests_grouped_by_adapter(llm, reference, tmp_path):
    save_adapter(reference, tmp_path, **ADAPTER_OPTIONS["all linear"])
    with patch.object(llm._client, "submit_request", wraps=llm._client.submit_request) as submit_request:
        llm.generate([[5], [6], [7], [8]], GREEDY, lora_request=[LoRARequest("a", 1, tmp_path), None] * 2)
    assert [call.args[0].sequences[0].prompt_token_ids for call in submit_request.call_args_list] == [
        [6],
        [8],
        [5],
        [7],
    ]


def test_generate_rejects_invalid_grammar_before_any_request_runs(llm):
    params = [GREEDY, SamplingParams(structured_outputs=StructuredOutputsParams(regex="("))]
    with patch.object(llm._client, "submit_request") as submit_request, pytest.raises(ValueError, match="Prompt 1"):
        llm.generate(["a", "b"], params)
    submit_request.assert_not_called()


@pytest.mark.parametrize("arguments", [{"sampling_params": {"temperature": 0}}, {"lora_request": "a"}])
def test_generate_rejects_argument_of_wrong_type_by_name(llm, arguments):
    with pytest.raises(TypeError, match=f"`{next(iter(arguments))}` takes"):
        llm.generate("a", **arguments)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda llm: llm.generate(["a", ""]), "Prompt 1: The prompt is empty"),
        (lambda llm: llm.generate(["a", None]), "Prompt 1: .*`prompt`"),
        (lambda llm: llm.generate("a", SamplingParams(top_p=2)), "`top_p`"),
        (lambda llm: llm.generate("a", SamplingParams(max_tokens=0)), "`max_tokens`"),
        (lambda llm: llm.generate("a", SamplingParams(min_tokens=17)), "`min_tokens`"),
        (lambda llm: llm.generate(["a"], [GREEDY] * 2), "2 entries for 1 prompts"),
        (lambda llm: llm.generate({"prompt": "a", "prompt_embeds": 1}), "prompt_embeds"),
        (lambda llm: llm.generate("a", lora_request=LoRARequest("a", 1, "/")), "Cannot load the adapter"),
        (lambda llm: llm.chat(MESSAGES, tool=[{}]), "`tool` is not supported"),
        (lambda llm: llm.chat(MESSAGES, model="adapter"), "use `lora_request`"),
        (lambda llm: llm.generate("a", tokenization_kwargs={"max_length": 1}), "`max_length` is not supported"),
        (lambda llm: llm.chat([{"role": "robot", "content": "a"}]), "role"),
        (lambda llm: llm.embed("a"), "text generation model"),
    ],
)
def test_llm_rejects_invalid_input_and_stays_usable(llm, call, message):
    with pytest.raises(ValueError, match=message):
        call(llm)
    assert len(llm.generate("a", GREEDY)[0].outputs[0].token_ids) == 8


def test_generate_leaves_process_state_unchanged_inside_event_loop(llm):
    async def generate_in_loop():
        state = get_process_state()
        llm.generate("a", GREEDY)
        assert get_process_state() == state

    asyncio.run(generate_in_loop())


def test_keyboard_interrupt_aborts_call(llm, request):
    # A shell's background job inherits an ignored SIGINT.
    previous_handler = signal.signal(signal.SIGINT, signal.default_int_handler)
    request.addfinalizer(lambda: signal.signal(signal.SIGINT, previous_handler))
    timer = threading.Timer(0.3, signal.pthread_kill, (threading.get_ident(), signal.SIGINT))
    timer.start()
    with pytest.raises(KeyboardInterrupt):
        llm.generate(["a"] * 100, SamplingParams(max_tokens=8000, ignore_eos=True))
    timer.join()
    assert len(llm.generate("a", GREEDY)[0].outputs[0].token_ids) == 8


def test_constructor_rejects_unknown_setting_by_name():
    with pytest.raises(ValueError, match="max_model_length"):
        LLM("absent", max_model_length=1)


@pytest.mark.slow
def test_constructor_reports_load_error_and_leaves_no_process(tiny_directory):
    ranks = list_rank_processes()
    with pytest.raises(ModelLoadError, match="max_model_len"):
        LLM(tiny_directory, **SETTINGS, max_model_len=10**7)
    assert list_rank_processes() == ranks


@pytest.mark.slow
def test_script_imports_neither_ray_nor_torch(tiny_directory):
    script = f"""
import sys
from headrace import LLM
LLM({str(tiny_directory)!r}, **{SETTINGS}).chat({MESSAGES})
print(sorted(sys.modules.keys() & {{"ray", "torch"}}))
"""
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "[]\n"


@pytest.mark.slow
def test_tensor_parallel_llm_matches_transformers_and_reports_rank_failure(tiny_directory, reference):
    state = get_process_state()
    other_ranks = list_rank_processes()
    llm = LLM(tiny_directory, **SETTINGS, tensor_parallel_size=2)
    prompt = list(range(300, 310))
    assert llm.generate(prompt, GREEDY)[0].outputs[0].token_ids == generate_expected_ids(reference, prompt)
    assert get_process_state() == state
    (list_rank_processes() - other_ranks).pop().kill()
    with pytest.raises(APIError, match="has exited"):
        llm.generate(prompt, GREEDY)
    llm.close()
    assert list_rank_processes() == other_ranks
    with pytest.raises(RuntimeError, match="closed"):
        llm.generate(prompt)


@pytest.mark.slow
def test_embed_and_score_match_sentence_transformers(tmp_path):
    from sentence_transformers import SentenceTransformer
    from sentence_transformers.sentence_transformer.modules import Normalize, Pooling

    from tests.pooling.checkpoints import make_texts, save_embedder

    save_embedder(tmp_path, "bert", [Pooling(72), Normalize()])
    texts = make_texts([1, 5, 9] * 50)  # several requests
    expected = SentenceTransformer(str(tmp_path), device="cpu").encode(texts)
    with LLM(tmp_path, device="cpu", dtype="float32") as llm:
        np.testing.assert_allclose([output.outputs.embedding for output in llm.embed(texts)], expected, atol=1e-4)
        scores = [output.outputs.score for output in llm.score(texts[0], texts)]
        np.testing.assert_allclose(scores, expected @ expected[0], atol=1e-4)
        assert len(llm.embed("a", pooling_params=PoolingParams(dimensions=8))[0].outputs.embedding) == 8


@pytest.mark.slow
def test_classify_matches_transformers(tmp_path):
    from tests.pooling.checkpoints import make_texts, save_classifier

    save_classifier(tmp_path, "bert", num_labels=3)
    texts = make_texts([1, 5, 200] * 30)  # several requests, with texts beyond the context
    inputs = AutoTokenizer.from_pretrained(tmp_path)(texts, padding=True, truncation=True, return_tensors="pt")
    logits = AutoModelForSequenceClassification.from_pretrained(tmp_path)(**inputs).logits.detach()
    with LLM(tmp_path, device="cpu", dtype="float32") as llm:
        outputs = llm.classify(texts, truncate_prompt_tokens=-1)
        np.testing.assert_allclose([output.outputs.probs for output in outputs], logits.softmax(-1), atol=1e-4)
        prompt = {"prompt_token_ids": outputs[1].prompt_token_ids}
        (output,) = llm.classify(prompt, pooling_params=PoolingParams(use_activation=False))
        np.testing.assert_allclose(output.outputs.probs, logits[1], atol=1e-4)
        assert output.outputs.num_classes == 3


@pytest.mark.slow
def test_chat_and_generate_accept_pil_images():
    settings = SETTINGS | {"kv_cache_memory_bytes": 2**27, "max_model_len": 512}
    params = SamplingParams(temperature=0)
    image = Image.new("RGB", (64, 64), "red")
    with LLM(
        "HuggingFaceTB/SmolVLM-256M-Instruct", mm_processor_kwargs={"do_image_splitting": False}, **settings
    ) as llm:
        content = [{"type": "image_pil", "image_pil": image}, {"type": "text", "text": "What color is this image?"}]
        (chat_output,) = llm.chat([{"role": "user", "content": content}], params)
        prompt = "<|im_start|>User:<image>What color is this image?<end_of_utterance>\nAssistant:"
        (output,) = llm.generate({"prompt": prompt, "multi_modal_data": {"image": image}}, params)
    assert "red" in chat_output.outputs[0].text.lower()
    assert output.prompt_token_ids == chat_output.prompt_token_ids
    assert output.outputs[0].token_ids == chat_output.outputs[0].token_ids
