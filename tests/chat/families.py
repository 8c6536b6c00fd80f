"""Test helpers for each model family: a small tokenizer with its added tokens, and outputs in its syntax."""

import functools
import json
from dataclasses import dataclass, field

from tokenizers import AddedToken, Tokenizer, decoders, models, pre_tokenizers, processors
from transformers import PreTrainedTokenizerFast

from actors.settings import ModelSettings
from serve_app.chat.conversation import Conversation, Message, Tool
from serve_app.chat.renderer import ChatRenderer

CHATML_TEMPLATE = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
_QWEN_TOKENS = ("<|im_end|> <|im_start|>", "<tool_call> </tool_call> <tool_response> </tool_response> <think> </think>")
_GLM_TOKENS = (
    "<|user|> [gMASK] <|assistant|> <|observation|>",
    "<think> </think> <tool_call> </tool_call> <arg_key> </arg_key> <arg_value> </arg_value>",
)
_MISTRAL_TOKENS = (
    "</s> <s> [INST] [/INST] [AVAILABLE_TOOLS] [/AVAILABLE_TOOLS] [TOOL_RESULTS] [/TOOL_RESULTS] [TOOL_CALLS]"
)
# For each family: its special tokens, starting with EOS and BOS, and its other added tokens. The "generic" family has
# no tool call tokens or template support.
ADDED_TOKENS = {
    "hermes": _QWEN_TOKENS,
    "qwen3_xml": _QWEN_TOKENS,
    "glm45": _GLM_TOKENS,
    "glm47": _GLM_TOKENS,
    "minimax_m2": ("[e~[ ]~!b[ ]~b]", "<think> </think> <minimax:tool_call> </minimax:tool_call>"),
    "generic": ("<|im_end|> <|im_start|>", ""),
    "llama3_json": ("<|eot_id|> <|begin_of_text|> <|start_header_id|> <|end_header_id|> <|eom_id|> <|python_tag|>", ""),
    "mistral_nemo": (_MISTRAL_TOKENS, ""),
    "mistral": (_MISTRAL_TOKENS + " [ARGS] [SYSTEM_PROMPT] [/SYSTEM_PROMPT] [THINK] [/THINK]", ""),
    "deepseek": (
        "<｜end▁of▁sentence｜> <｜begin▁of▁sentence｜>",
        "<｜User｜> <｜Assistant｜> <think> </think>",  # the distilled models have no tokens for the tool call tags
    ),
    "gemma4": (
        '<turn|> <bos> <|turn> <|think|> <|channel> <channel|> <|tool> <tool|> <|tool_call> <tool_call|> <|"|> '
        "<|tool_response> <tool_response|>",
        "",
    ),
    "harmony": ("<|return|> <|startoftext|> <|start|> <|end|> <|channel|> <|message|> <|constrain|> <|call|>", ""),
}
# The tool call and reasoning formats expected for each template in the shared data.
FORMATS_BY_TEMPLATE = {
    "qwen2.5-7b-instruct": ("hermes", None),
    "qwen3-8b": ("hermes", "think"),
    "qwen3-coder-480b": ("qwen3_xml", None),
    "qwen3.5-27b": ("qwen3_xml", "think"),
    "qwen3.6-35b-a3b-nvfp4": ("qwen3_xml", "think"),
    "llama-3.1-8b-instruct": ("llama3_json", None),
    "mistral-nemo-instruct-2407": ("mistral_nemo", None),
    "ministral-3-14b-reasoning": ("mistral", "mistral"),
    "deepseek-r1-distill-qwen-32b": ("deepseek", "think"),
    "gemma-4-26b-a4b": ("gemma4", "gemma4"),
    "gpt-oss-20b": ("harmony", "harmony"),
}
REASONING_PARSERS = {family: reasoning or "none" for family, reasoning in FORMATS_BY_TEMPLATE.values()}
REASONING_PARSERS |= {"generic": "think", "glm45": "glm45", "glm47": "think", "minimax_m2": "minimax_m2"}
FAMILIES = list(ADDED_TOKENS)

WEATHER_TOOL = Tool(
    "weather",
    "The forecast.",
    {
        "type": "object",
        "properties": {"city": {"type": "string"}, "days": {"type": "integer", "minimum": 1, "maximum": 9}},
        "required": ["city"],
        "additionalProperties": False,
    },
)
CLOCK_TOOL = Tool("clock")
HELLO_MESSAGES = [Message("user", "Hello")]


@functools.cache
def get_tokenizer(family):
    special_tokens, ordinary_tokens = (names.split() for names in ADDED_TOKENS[family])
    # These merges cross lexeme boundaries, where grammar errors are most likely.
    merges = [tuple(pair) for pair in ("ĊĊ", '{"', '":', '"}', "}}", ">Ċ", "</", ".Ċ", "Ġ<")]
    tokens = sorted(pre_tokenizers.ByteLevel.alphabet()) + ["".join(pair) for pair in merges]
    backend = Tokenizer(models.BPE({token: token_id for token_id, token in enumerate(tokens)}, merges))
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    backend.decoder = decoders.ByteLevel()
    backend.add_special_tokens(special_tokens)
    backend.add_tokens([AddedToken(token, special=False) for token in ordinary_tokens])
    eos_token, bos_token = special_tokens[:2]
    backend.post_processor = processors.TemplateProcessing(
        single=f"{bos_token} $A", special_tokens=[(bos_token, backend.token_to_id(bos_token))]
    )
    return PreTrainedTokenizerFast(tokenizer_object=backend, eos_token=eos_token, bos_token=bos_token)


def make_settings(family, template=CHATML_TEMPLATE):
    """Select the family's formats explicitly, so that its published template is not needed."""
    return ModelSettings(
        model="m",
        chat_template=template,
        tool_call_parser="auto" if family == "generic" else family,
        reasoning_parser=REASONING_PARSERS[family],
    )


@functools.cache
def get_renderer(family, template=CHATML_TEMPLATE):
    return ChatRenderer(get_tokenizer(family), make_settings(family, template))


@functools.cache
def load_renderer(family, template_path):
    return ChatRenderer(get_tokenizer(family), ModelSettings(model="m", chat_template=str(template_path)))


class CheckpointFixture:
    """The published chat template of checkpoint `name`, with its family's test tokenizer."""

    def __init__(self, shared_data_directory, name):
        template_path = shared_data_directory / "models" / name / "chat_template.jinja"
        self.name = name
        self.family, self.reasoning_parser = FORMATS_BY_TEMPLATE[name]
        self.renderer = load_renderer(self.family, template_path)
        self.tokenizer = get_tokenizer(self.family)
        self.source = template_path.read_text()

    def render_prompt(self, messages=HELLO_MESSAGES, **fields):
        return self.renderer.render_conversation(Conversation(messages, **fields))

    def render_text(self, messages=HELLO_MESSAGES, **fields):
        return self.tokenizer.decode(self.render_prompt(messages, **fields).prompt_token_ids)

    def render_reference(self, messages, **options):
        """Render with transformers alone."""
        return self.tokenizer.apply_chat_template(messages, chat_template=self.source, return_dict=False, **options)


def render_prompt(family, messages=HELLO_MESSAGES, **fields):
    return get_renderer(family).render_conversation(Conversation(messages, **fields))


def _format_xml_arguments(arguments, element="<parameter={}>\n{}\n</parameter>\n"):
    values = {key: value if isinstance(value, str) else json.dumps(value) for key, value in arguments.items()}
    return "".join(element.format(key, value) for key, value in values.items())


def _format_gemma_value(value):
    if isinstance(value, dict):
        return "{" + ",".join(f"{key}:{_format_gemma_value(value[key])}" for key in sorted(value)) + "}"
    if isinstance(value, list):
        return "[" + ",".join(map(_format_gemma_value, value)) + "]"
    return f'<|"|>{value}<|"|>' if isinstance(value, str) else json.dumps(value)


def _format_call(family, name, arguments):
    json_text = json.dumps(arguments, ensure_ascii=False)
    match family:
        case "hermes" | "generic":
            return f'<tool_call>\n{{"name": "{name}", "arguments": {json_text}}}\n</tool_call>'
        case "qwen3_xml":
            return f"<tool_call>\n<function={name}>\n{_format_xml_arguments(arguments)}</function>\n</tool_call>"
        case "glm45":
            elements = _format_xml_arguments(arguments, "<arg_key>{}</arg_key>\n<arg_value>{}</arg_value>\n")
            return f"<tool_call>{name}\n{elements}</tool_call>"
        case "glm47":
            elements = _format_xml_arguments(arguments, "<arg_key>{}</arg_key><arg_value>{}</arg_value>")
            return f"<tool_call>{name}{elements}</tool_call>"
        case "minimax_m2":
            elements = _format_xml_arguments(arguments, '<parameter name="{}">{}</parameter>\n')
            return f'<invoke name="{name}">\n{elements}</invoke>\n'
        case "llama3_json":
            return f'{{"name": "{name}", "parameters": {json_text}}}'
        case "mistral_nemo":
            return f'{{"name": "{name}", "arguments": {json_text}}}'
        case "mistral":
            return f"[TOOL_CALLS]{name}[ARGS]{json_text}"
        case "deepseek":
            return f"<｜tool▁call▁begin｜>function<｜tool▁sep｜>{name}\n```json\n{json_text}\n```<｜tool▁call▁end｜>"
        case "gemma4":
            return f"<|tool_call>call:{name}{_format_gemma_value(arguments)}<tool_call|>"
        case "harmony":
            return f"<|channel|>commentary to=functions.{name} <|constrain|>json<|message|>{json_text}"
    raise ValueError(f"Unknown family {family!r}")


def format_output(family, reasoning="", content="", calls=()):
    """Return a model output. This is independent of `serve_app.chat.formats`, so that it can test those tables."""
    call_texts = [_format_call(family, name, arguments) for name, arguments in calls]
    if family == "harmony":
        messages = [f"<|channel|>analysis<|message|>{reasoning}"] if reasoning else []
        if content:
            messages.append(f"<|channel|>{'commentary' if calls else 'final'}<|message|>{content}")
        return "<|end|><|start|>assistant".join(messages + call_texts)
    reasoning_templates = {"mistral": "[THINK]{}[/THINK]", "gemma4": "<|channel>thought\n{}\n<channel|>"}
    reasoning_templates["glm45"] = "\n<think>{}</think>\n"
    text = content
    if reasoning:
        text = reasoning_templates.get(family, "<think>\n{}\n</think>\n\n").format(reasoning) + content
    if not calls:
        return text
    match family:
        case "llama3_json":
            return text + ("<|python_tag|>" if content else "") + "; ".join(call_texts)
        case "mistral_nemo":
            return text + "[TOOL_CALLS][" + ", ".join(call_texts) + "]"
        case "deepseek":
            return text + "<｜tool▁calls▁begin｜>" + "\n".join(call_texts) + "<｜tool▁calls▁end｜>"
        case "minimax_m2":
            return text + "<minimax:tool_call>\n" + "".join(call_texts) + "</minimax:tool_call>"
        case "mistral" | "gemma4" | "glm47":
            return text + "".join(call_texts)
    return text + "\n".join(call_texts)


@dataclass
class ParsedCall:
    name: str
    arguments: str = ""


@dataclass
class ParsedOutput:
    reasoning: str = ""
    content: str = ""
    calls: list[ParsedCall] = field(default_factory=list)

    @property
    def decoded_calls(self):
        return [(call.name, json.loads(call.arguments)) for call in self.calls]


def parse_chunks(rendered, chunks, is_truncated=False):
    parser = rendered.create_parser()
    events = [event for chunk in chunks for event in parser.feed(chunk)] + parser.finish(is_truncated)
    parsed = ParsedOutput()
    for event_type, text in events:
        assert text
        match event_type:
            case "reasoning":
                parsed.reasoning += text
            case "content":
                parsed.content += text
            case "call":
                parsed.calls.append(ParsedCall(text))
            case "arguments":
                parsed.calls[-1].arguments += text
    assert parser.num_calls == len(parsed.calls)
    return parsed


def parse_at_every_split(rendered, text, is_truncated=False):
    """Parse `text` as one chunk, and assert that single characters and every split in two give the same result."""
    expected = parse_chunks(rendered, [text], is_truncated)
    assert parse_chunks(rendered, list(text), is_truncated) == expected
    for offset in range(1, len(text)):
        assert parse_chunks(rendered, [text[:offset], text[offset:]], is_truncated) == expected, offset
    return expected


def split_randomly(rng, text):
    num_splits = rng.choice([3, len(text) // 3, len(text), len(text) * 2])
    offsets = sorted(rng.choices(range(len(text) + 1), k=num_splits))
    return [text[start:end] for start, end in zip([0, *offsets], [*offsets, None], strict=True)]
