"""Chat with a running server. Ctrl-C stops a response, and Ctrl-D exits. The API key is read from OPENAI_API_KEY."""

import argparse
import json
import re
import sys
from collections.abc import Iterator
from contextlib import suppress
from http import HTTPStatus
from http.client import HTTPException
from importlib import import_module
from urllib.error import HTTPError

from serve_app.client import Json, ServerClient, SSEDecoder

# Removed from the output, because a model can be prompted to emit terminal escape sequences.
_CONTROL_CHARACTERS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")
_ANSI_DIM = "\x1b[2m"
_ANSI_RESET = "\x1b[0m"


class StreamError(Exception):
    """A response stream contained an error event, or ended without a finish reason."""


def main(argv: list[str]) -> None:
    options = _build_parser().parse_args(argv)
    client = ServerClient(options.url)
    try:
        model = options.model or client.get_default_model()
    except (OSError, HTTPException, ValueError, LookupError) as error:
        sys.exit(f"headrace: {_format_error(client, error)}")
    is_interactive = sys.stdin.isatty() and options.quick is None
    if is_interactive:
        import_module("readline")  # enables line editing and history in `input`
        print(f"Chatting with {model}. Ctrl-C stops a response, and Ctrl-D exits.")
    input_prompt = "> " if is_interactive else ""
    user_inputs = _read_lines(input_prompt) if options.quick is None else [options.quick]

    body = {"model": model, "stream": True, "max_tokens": options.max_tokens, "temperature": options.temperature}
    history = [{"role": "system", "content": options.system_prompt}] if options.system_prompt else []
    for user_input in user_inputs:
        if not user_input.strip():
            continue
        request_messages = [*history, {"role": "user", "content": user_input}]
        try:
            content = _stream_response(client, body | {"messages": request_messages})
        except (OSError, HTTPException, ValueError, StreamError) as error:
            print(f"headrace: {_format_error(client, error)}", file=sys.stderr)
            if not is_interactive:
                sys.exit(1)
        else:
            history = [*request_messages, {"role": "assistant", "content": content}]


def _build_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="headrace chat", description=__doc__)
    parser.add_argument("--url", default="http://127.0.0.1:8000", help="the server's URL (default: %(default)s)")
    parser.add_argument("--model", "--model-name", help="the model name (default: the first that the server lists)")
    parser.add_argument("--system-prompt", metavar="TEXT")
    parser.add_argument("--max-tokens", type=int, metavar="N", help="the maximum number of tokens per response")
    parser.add_argument("--temperature", type=float, metavar="T")
    parser.add_argument("-q", "--quick", metavar="MESSAGE", help="send MESSAGE, print the response and exit")
    return parser


def _read_lines(input_prompt: str) -> Iterator[str]:
    with suppress(EOFError):
        while True:
            yield input(input_prompt)


def _stream_response(client: ServerClient, body: Json) -> str:
    """Stream the content to stdout and the reasoning to stderr. Return the content, which Ctrl-C truncates."""
    content = ""
    finish_reason = None
    decoder = SSEDecoder()
    with client.open("/v1/chat/completions", body, client.timeout_s) as response, suppress(KeyboardInterrupt):
        events = (event for line in response for event in decoder.feed(line))
        for event in events:
            if event.get("error"):
                raise StreamError(event["error"]["message"])
            for choice in event.get("choices", ()):
                finish_reason = choice.get("finish_reason")
                content += choice["delta"].get("content") or ""
                _print_delta(choice["delta"])
        if not finish_reason:
            raise StreamError("the response stream ended without a finish_reason")
    print(flush=True)
    if finish_reason == "length":
        print("[the response was truncated at max_tokens or the context length]", file=sys.stderr)
    return content


def _print_delta(delta: Json) -> None:
    reasoning = _CONTROL_CHARACTERS.sub("", delta.get("reasoning_content") or delta.get("reasoning") or "")
    if reasoning:
        if sys.stderr.isatty():
            reasoning = _ANSI_DIM + reasoning + _ANSI_RESET
        print(reasoning, end="", file=sys.stderr, flush=True)
    print(_CONTROL_CHARACTERS.sub("", delta.get("content") or ""), end="", flush=True)


def _format_error(client: ServerClient, error: Exception) -> str:
    if isinstance(error, HTTPError):
        if error.code == HTTPStatus.UNAUTHORIZED:
            return f"{client.base_url} requires a valid API key in OPENAI_API_KEY"
        with suppress(ValueError, LookupError, TypeError):
            return json.load(error)["error"]["message"]
    if isinstance(error, StreamError):
        return str(error)
    return f"the request to {client.base_url} failed: {error}; is `headrace serve` running?"
