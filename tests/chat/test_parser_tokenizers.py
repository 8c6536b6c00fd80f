"""The path from token ids through the detokenizer to the parser, for every format on each type of tokenizer."""

import pytest

from serve_app.chat.conversation import Conversation, Tool
from serve_app.chat.renderer import ChatRenderer
from serve_app.processing.detokenizer import Detokenizer
from serve_app.processing.tokenizer import Tokenizer
from tests.chat.families import (
    ADDED_TOKENS,
    FAMILIES,
    HELLO_MESSAGES,
    REASONING_PARSERS,
    format_output,
    make_settings,
    parse_chunks,
)
from tests.tokenizer_files import write_tokenizer

SAVE_TOOL = Tool("save", parameters={"properties": {"body": {"type": "string"}, "count": {"type": "integer"}}})
# Indentation and HTML tags are added tokens in Gemma 3, and the non-ASCII characters need byte fallback.
CODE = 'def f(x):\n    if x:\n\t\treturn "<b>Köln 🫠 龜</b>"\n\n\n'
CALLS = [("save", {"body": CODE, "count": 12}), ("save", {"body": ""})]


@pytest.fixture(scope="module", params=["smollm2", "qwen3", "gemma3", "mistral"])
def tokenizer(request, tmp_path_factory):
    """A tokenizer with the added tokens of all families, so that each is built and loaded once."""
    special_tokens = {token for names, _ in ADDED_TOKENS.values() for token in names.split()}
    ordinary_tokens = {token for _, names in ADDED_TOKENS.values() for token in names.split()}
    directory = tmp_path_factory.mktemp("tokenizer")
    return Tokenizer(write_tokenizer(request.param, directory, sorted(special_tokens), sorted(ordinary_tokens)))


@pytest.mark.parametrize("family", FAMILIES)
def test_parser_reads_detokenized_output(tokenizer, family):
    if family == "deepseek" and tokenizer.decode(tokenizer.encode("a▁b", add_special_tokens=False)) != "a▁b":
        pytest.skip("DeepSeek's tags contain U+2581, which SentencePiece decodes as a space")
    renderer = ChatRenderer(tokenizer.hf, make_settings(family))
    rendered = renderer.render_conversation(Conversation(HELLO_MESSAGES, tools=[SAVE_TOOL]))
    reasoning = "" if REASONING_PARSERS[family] == "none" else "First,\n\n    think."
    content = "Saving <b>é</b>."
    token_ids = tokenizer.encode(format_output(family, reasoning, content, CALLS), add_special_tokens=False)
    hidden_token_ids = tokenizer.special_token_ids - renderer.visible_token_ids
    detokenizer = Detokenizer(tokenizer, hidden_token_ids, rendered.prompt_token_ids, strip_prefix_space=True)
    chunks = [detokenizer.decode_token(token_id) for token_id in token_ids]

    parsed = parse_chunks(rendered, chunks)
    assert (parsed.reasoning, parsed.content, parsed.decoded_calls) == (reasoning, content, CALLS)
    for num_tokens in range(len(chunks)):
        # If the model ends the output here, the arguments are completed. If the token limit does, they are a prefix.
        stopped = parse_chunks(rendered, chunks[:num_tokens])
        assert all(isinstance(arguments, dict) for _, arguments in stopped.decoded_calls)
        truncated = parse_chunks(rendered, chunks[:num_tokens], is_truncated=True)
        for call, complete_call in zip(truncated.calls, parsed.calls, strict=False):
            assert complete_call.arguments.startswith(call.arguments)
