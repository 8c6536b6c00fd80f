"""The response object and the stream events of the Responses API."""

import time
from typing import Any

from actors.errors import RequestError
from serve_app.api.errors import format_openai_error
from serve_app.api.openai.logprobs import build_logprob_entries
from serve_app.api.openai.response_tools import ToolSet, unwrap_custom_input
from serve_app.api.serializer import JsonObject, generate_id
from serve_app.api.sse import encode_sse_event
from serve_app.processing.output_processor import ChoiceDelta
from serve_app.processing.response_stream import ResponseStream

# Maps an output parser's event type to the name under which this API streams its text.
_TEXT_TYPES = {"content": "output_text", "reasoning": "reasoning_text", "arguments": "function_call_arguments"}


class ResponsesSerializer:
    """Accumulates the response object from deltas, so a non-streaming body equals that of a stream's last event."""

    def __init__(self, response: ResponseStream, tools: ToolSet, request_fields: JsonObject) -> None:
        """`request_fields` are the request's options that the response object repeats."""
        self._tools = tools
        self._response = response
        self._sequence_number = 0
        self._unsent_logprobs: list[JsonObject] = []  # only an `output_text` delta has a field for them
        self._output_items: list[JsonObject] = []
        # The state of the open output item.
        self._item_event_type = ""  # the type of the events that extend it; empty if no item is open
        self._is_custom_call = False
        self._item_texts: list[str] = []
        self._item_logprobs: list[JsonObject] = []
        self._item_reference: JsonObject = {}  # the fields that identify it in events
        self.body: JsonObject = {
            "id": f"resp_{response.request_id}",
            "object": "response",
            "created_at": response.created,
            "model": response.request.model.name,
            "status": "in_progress",
            "output": self._output_items,
            "error": None,
            "incomplete_details": None,
            "temperature": response.request.sampling_params.temperature,
            "top_p": response.request.sampling_params.top_p,
            **request_fields,
        }

    def serialize_start(self) -> bytes:
        data = self._serialize_event("response.created", response=self.body)
        return data + self._serialize_event("response.in_progress", response=self.body)

    def serialize_delta(self, delta: ChoiceDelta) -> bytes:
        data = b""
        if delta.logprobs:
            tokenizer = self._response.request.model.text_config.tokenizer
            self._unsent_logprobs += build_logprob_entries(tokenizer, delta.logprobs)
        for event_type, text in delta.events:
            if event_type != self._item_event_type:
                data += self._close_item("completed")
                data += self._open_item(event_type, function_name=text)
            if event_type == "call":
                continue
            self._item_texts.append(text)
            if self._is_custom_call:  # its input is known only when its arguments can be decoded
                continue
            name = f"response.{_TEXT_TYPES[event_type]}.delta"
            if event_type == "content":
                data += self._serialize_event(name, **self._item_reference, delta=text, logprobs=self._unsent_logprobs)
                self._item_logprobs += self._unsent_logprobs
                self._unsent_logprobs = []
            else:
                data += self._serialize_event(name, **self._item_reference, delta=text)
        return data

    def serialize_end(self) -> bytes:
        response = self._response
        status = "incomplete" if response.choices[0].finish_reason == "length" else "completed"
        # Clients expect an output item even if the output is empty.
        data = b"" if self._output_items else self._open_item("content")
        data += self._close_item(status)
        self.body["status"] = status
        if status == "completed":
            self.body["completed_at"] = int(time.time())
        else:
            self.body["incomplete_details"] = {"reason": "max_output_tokens"}
        self.body["usage"] = {
            "input_tokens": response.num_prompt_tokens,
            "input_tokens_details": {"cached_tokens": response.num_cached_tokens, "cache_write_tokens": 0},
            "output_tokens": response.num_output_tokens,
            "output_tokens_details": {"reasoning_tokens": response.num_reasoning_tokens},
            "total_tokens": response.num_prompt_tokens + response.num_output_tokens,
        }
        return data + self._serialize_event(f"response.{status}", response=self.body)

    def serialize_error(self, error: RequestError) -> bytes:
        self.body |= {"status": "failed", "error": {"code": "server_error", "message": error.message}}
        # The specification has the error's fields at the top level, but the SDK raises only if they are nested.
        nested_error = format_openai_error(error)
        data = self._close_item("incomplete")
        data += self._serialize_event(
            "error", message=error.message, code=error.code, param=error.param, **nested_error
        )
        return data + self._serialize_event("response.failed", response=self.body)

    def build_full_response(self, choices: list[ChoiceDelta]) -> JsonObject:
        self.serialize_delta(choices[0])
        self.serialize_end()
        return self.body

    def _serialize_event(self, name: str, /, **fields: Any) -> bytes:
        data = encode_sse_event({"type": name, "sequence_number": self._sequence_number, **fields})
        self._sequence_number += 1
        return data

    def _open_item(self, event_type: str, function_name: str = "") -> bytes:
        """Start the output item for an event. `function_name` is used only if `event_type` is "call"."""
        item: JsonObject
        if event_type == "call":
            item = self._build_call_item(function_name)
        elif event_type == "content":
            item = {"id": generate_id("msg_"), "type": "message", "role": "assistant", "content": []}
        else:
            item = {"id": generate_id("rs_"), "type": "reasoning", "summary": [], "content": []}
        item["status"] = "in_progress"
        output_index = len(self._output_items)
        self._output_items.append(item)
        self._item_event_type = "arguments" if event_type == "call" else event_type
        self._is_custom_call = item["type"] == "custom_tool_call"
        self._item_texts = []
        self._item_logprobs = []
        self._item_reference = {"item_id": item["id"], "output_index": output_index}
        data = self._serialize_event("response.output_item.added", output_index=output_index, item=item)
        if event_type != "call":
            self._item_reference["content_index"] = 0
            part = self._build_content_part("")
            data += self._serialize_event("response.content_part.added", **self._item_reference, part=part)
        return data

    def _build_call_item(self, function_name: str) -> JsonObject:
        identity = self._tools.get_identity(function_name)
        if identity.is_custom:
            item = {"id": generate_id("ctc_"), "type": "custom_tool_call", "input": ""}
        else:
            item = {"id": generate_id("fc_"), "type": "function_call", "arguments": ""}
        item |= {"call_id": generate_id("call_"), "name": identity.name}
        if identity.namespace:
            item["namespace"] = identity.namespace
        return item

    def _close_item(self, status: str) -> bytes:
        if not self._item_event_type:
            return b""
        output_index = len(self._output_items) - 1
        item = self._output_items[output_index]
        text = "".join(self._item_texts)
        done_event = f"response.{_TEXT_TYPES[self._item_event_type]}.done"
        if self._is_custom_call:
            item["input"] = unwrap_custom_input(text)
            prefix = "response.custom_tool_call_input"
            data = self._serialize_event(f"{prefix}.delta", **self._item_reference, delta=item["input"])
            data += self._serialize_event(f"{prefix}.done", **self._item_reference, input=item["input"])
        elif self._item_event_type == "arguments":
            item["arguments"] = text
            data = self._serialize_event(done_event, **self._item_reference, name=item["name"], arguments=text)
        else:
            part = self._build_content_part(text)
            item["content"] = [part]
            logprob_fields = {"logprobs": self._item_logprobs} if self._item_event_type == "content" else {}
            data = self._serialize_event(done_event, **self._item_reference, text=text, **logprob_fields)
            data += self._serialize_event("response.content_part.done", **self._item_reference, part=part)
        item["status"] = status
        self._item_event_type = ""
        return data + self._serialize_event("response.output_item.done", output_index=output_index, item=item)

    def _build_content_part(self, text: str) -> JsonObject:
        part: JsonObject = {"type": _TEXT_TYPES[self._item_event_type], "text": text}
        if self._item_event_type == "content":
            part |= {"annotations": [], "logprobs": self._item_logprobs}
        return part
