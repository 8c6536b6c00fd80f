"""A mock OpenAI-compatible server. The `behavior` field of a request selects a failure. Usage: mock_server.py PORT"""

import json
import sys
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

PROMPT_TOKENS = 7
TOKENS_PER_PASS = 4
WRITE_SIZE = 23  # splits lines across writes


def build_events(body):
    behavior = body.get("behavior")
    if behavior == "replay":
        return body["events"]
    deltas = [{"role": "assistant", "content": ""}, {"content": "two wörds"}, {"content": " and more"}]
    events = [{"choices": [{"index": 0, "delta": delta}]} for delta in deltas]
    if behavior == "error_event":
        events.append({"error": {"message": "the engine died"}})
    if behavior != "no_finish_reason":
        events.append({"choices": [{"index": 0, "delta": {}, "finish_reason": "length"}]})
    if behavior != "no_usage":
        usage = {"prompt_tokens": PROMPT_TOKENS, "completion_tokens": body["max_tokens"]}
        events.append({"choices": [], "usage": usage})
    return events


class Handler(BaseHTTPRequestHandler):
    num_generated_tokens = 0

    def log_message(self, *_):
        pass

    def send_text(self, status, text):
        self.send_response(status)
        self.end_headers()
        self.wfile.write(text.encode())

    def send_events(self, events):
        self.send_text(200, ": a comment\n\n")
        data = "".join(f"data: {json.dumps(event, ensure_ascii=False)}\r\n\r\n" for event in events).encode()
        for offset in range(0, len(data), WRITE_SIZE):
            self.wfile.write(data[offset : offset + WRITE_SIZE])
        self.wfile.write(b"data: [DONE]\n\n")

    def do_GET(self):
        if self.path == "/metrics":
            metrics = f'vllm:generation_tokens_total{{m="a b"}} {Handler.num_generated_tokens}\n'
            metrics += f"headrace:sequence_passes_total {Handler.num_generated_tokens / TOKENS_PER_PASS:e}\n"
            self.send_text(200, metrics)
        else:
            self.send_text(200, json.dumps({"data": [{"id": "mock"}]}))

    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        if body.get("behavior") == "reject":
            self.send_text(429, '{"error": {"message": "too busy"}}')
        elif body.get("behavior") == "hang":
            time.sleep(1)
        elif body["stream"]:
            Handler.num_generated_tokens += body["max_tokens"]
            self.send_events(build_events(body))
        else:
            usage = {"prompt_tokens": PROMPT_TOKENS, "completion_tokens": 5}
            self.send_text(200, json.dumps({"choices": [{"finish_reason": "length"}], "usage": usage}))


if __name__ == "__main__":
    ThreadingHTTPServer.request_queue_size = 64
    ThreadingHTTPServer(("127.0.0.1", int(sys.argv[1])), Handler).serve_forever()
