"""Converts one choice's tokens to events, through the detokenizer, the output parser and the stop string matcher."""

from typing import Literal, NamedTuple

from msgspec import Struct

from actors.protocol.request import SequenceOutput, TokenLogprob
from serve_app.chat.events import Event, merge_events
from serve_app.engine_client import OutputStream
from serve_app.processing.detokenizer import Detokenizer
from serve_app.processing.input_processor import ProcessedRequest

FinishReason = Literal["stop", "length", "tool_calls"]


class TokenWithLogprob(NamedTuple):
    token_id: int
    token_bytes: bytes  # what the token adds to the text; empty for a skipped token
    logprob: TokenLogprob


class ChoiceDelta(Struct, gc=False):
    """The new output of one choice. Consecutive events of the same text are merged."""

    index: int
    events: list[Event]
    logprobs: list[TokenWithLogprob] | None = None
    finish_reason: FinishReason | None = None
    token_ids: list[int] | None = None  # only with `return_token_ids`


class ChoiceOutputProcessor:
    def __init__(self, request: ProcessedRequest, index: int, output_stream: OutputStream) -> None:
        self.index = index
        self.prompt_token_ids = request.prompts[index // request.n]
        self.num_output_tokens = 0
        self.num_reasoning_tokens = 0
        self.num_cached_tokens = 0
        self.prompt_logprobs: list[TokenLogprob] = []
        self.finish_reason: FinishReason | None = None
        self.matched_stop_string: str | None = None
        self._request = request
        self._output_stream = output_stream
        self._detokenizer = Detokenizer(
            request.model.text_config.tokenizer,
            request.skipped_token_ids,
            self.prompt_token_ids,
            request.strip_prefix_space,
        )
        self._parser = request.parser_factory() if request.parser_factory else None
        self._buffered_text = ""  # content that is a prefix of a stop string
        self._pending_logprobs: list[TokenWithLogprob] = []  # returned once no text is buffered

    def process_output(self, output: SequenceOutput) -> ChoiceDelta:
        start_position = self.num_output_tokens
        if not start_position:
            self.num_cached_tokens = output.num_cached_tokens or self.num_cached_tokens
            self.prompt_logprobs = output.prompt_logprobs or self.prompt_logprobs
        events: list[Event] = []
        finish_reason: FinishReason | None = None
        if output.finish_reason:
            finish_reason = self._process_final_output(output, events)
        elif self._process_tokens(output.token_ids, output.logprobs, events):
            finish_reason = "stop"
        if not self._request.include_reasoning:
            events = [(event_type, text) for event_type, text in events if event_type != "reasoning"]
        if len(events) > 1:
            events = merge_events(events)
        delta = ChoiceDelta(self.index, events)
        if self._request.return_token_ids:
            delta.token_ids = output.token_ids[: self.num_output_tokens - start_position]
        if self._pending_logprobs and not self._buffered_text:
            delta.logprobs = self._pending_logprobs
            self._pending_logprobs = []
        if finish_reason:
            if finish_reason == "stop" and not self.matched_stop_string and self._parser and self._parser.num_calls:
                finish_reason = "tool_calls"
            self.finish_reason = finish_reason
            delta.finish_reason = finish_reason
        return delta

    def _process_tokens(self, token_ids: list[int], logprobs: list[TokenLogprob] | None, events: list[Event]) -> bool:
        """Append the events of `token_ids` to `events`. Return True if a stop string matched.

        Tokens are processed one at a time, so that counts and stops do not depend on how the engine batches outputs.
        """
        parser = self._parser
        start_position = self.num_output_tokens
        for token_id in token_ids:
            text = self._detokenizer.decode_token(token_id)
            if logprobs:
                logprob = logprobs[self.num_output_tokens - start_position]
                self._pending_logprobs.append(TokenWithLogprob(token_id, self._detokenizer.last_token_bytes, logprob))
            self.num_output_tokens += 1
            if parser is None:
                new_events: list[Event] = [("content", text)] if text else []
            else:
                was_in_reasoning = parser.in_reasoning
                new_events = parser.feed(text)
                if was_in_reasoning or parser.in_reasoning:
                    self.num_reasoning_tokens += 1
            if self._request.stop_matcher is None:
                events += new_events
            elif self._apply_stop_strings(new_events, events):
                self._output_stream.stop(self.index, self.num_output_tokens)
                return True
        return False

    def _process_final_output(self, output: SequenceOutput, events: list[Event]) -> FinishReason | None:
        request = self._request
        parser = self._parser
        token_ids = output.token_ids
        # A grammar can finish a sequence without a stop token.
        has_stop_token = (
            output.finish_reason == "stop"
            and bool(token_ids)
            and token_ids[-1] in request.sampling_params.stop_token_ids
        )
        includes_stop_token = request.include_stop_str_in_output and not request.grammar_spec and not parser
        skips_last_token = has_stop_token and not includes_stop_token
        visible_token_ids = token_ids[:-1] if skips_last_token else token_ids
        if self._process_tokens(visible_token_ids, output.logprobs, events):
            return "stop"
        if skips_last_token:
            self.num_output_tokens += 1
            if output.logprobs and not parser:  # evaluation harnesses expect one logprob per completion token
                self._pending_logprobs.append(TokenWithLogprob(token_ids[-1], b"", output.logprobs[-1]))
        if parser and self._apply_stop_strings(parser.finish(is_truncated=output.finish_reason == "length"), events):
            return "stop"
        self._flush_buffered_text(events)
        return output.finish_reason

    def _apply_stop_strings(self, new_events: list[Event], events: list[Event]) -> bool:
        """Append `new_events` to `events`, except content that may start a stop string. Return True on a match."""
        matcher = self._request.stop_matcher
        for event in new_events:
            event_type, text = event
            if (
                event_type != "content"
                or matcher is None
                or self.num_output_tokens <= self._request.sampling_params.min_tokens
            ):
                self._flush_buffered_text(events)
                events.append(event)
                continue
            text = self._buffered_text + text
            emitted_text, self._buffered_text, self.matched_stop_string = matcher.split_at_stop(text)
            if self.matched_stop_string and self._request.include_stop_str_in_output:
                emitted_text += self.matched_stop_string
            if emitted_text:
                events.append(("content", emitted_text))
            if self.matched_stop_string:
                if self._parser:
                    self._drop_trailing_logprobs(len(text[len(emitted_text) :].encode()))
                return True
        return False

    def _drop_trailing_logprobs(self, num_removed_bytes: int) -> None:
        """Drop the logprobs of the tokens that lie entirely within the last `num_removed_bytes` of the text."""
        pending = self._pending_logprobs
        while pending and len(pending[-1].token_bytes) <= num_removed_bytes:
            num_removed_bytes -= len(pending.pop().token_bytes)

    def _flush_buffered_text(self, events: list[Event]) -> None:
        if self._buffered_text:
            events.append(("content", self._buffered_text))
            self._buffered_text = ""
