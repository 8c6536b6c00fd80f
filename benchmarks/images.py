"""Image requests on Headrace, on transformers' `generate` and on peer servers, for a checkpoint of Idefics3.

It measures the throughput of one burst with a different image per stream, the time to first token of two turns about
one image, and the gaps of a text stream beside image requests.
"""

import argparse
import sys
import time
from collections.abc import Iterable, Iterator
from itertools import count, islice

from PIL import Image

from benchmarks import compare
from benchmarks.harness import servers
from benchmarks.harness.image_requests import add_images, draw_image, encode_data_url
from benchmarks.interference import measure_itl
from serve_app.bench import report, runs
from serve_app.bench.load import ArrivalPattern
from serve_app.bench.report import Row, parse_positive_int
from serve_app.client import Json, ServerClient

IMAGE_SIZE = (1024, 512)
QUESTION = "Describe this image in detail."
TEXT_STREAM_TOKENS = 100
COLUMNS = ["server", "streams", "in", "out", "tokens/s", "x transformers", "turn 1 ms", "turn 2 ms", "turn 1 / 2"]
COLUMNS += ["gap alone p50 ms", "gap p50 ms", "gap p90 ms", "gap p99 ms", "failed"]


def build_body(model: str, content: str, max_tokens: int) -> Json:
    return {
        "model": model,
        "messages": [{"role": "user", "content": content}],
        "max_tokens": max_tokens,
        "temperature": 0,
        "ignore_eos": True,
        "stream": True,
        "stream_options": {"include_usage": True},
    }


def iter_image_bodies(model: str, max_tokens: int) -> Iterator[Json]:
    for seed in count():
        body = build_body(model, QUESTION, max_tokens)
        add_images(body, "chat", [encode_data_url(draw_image(seed, IMAGE_SIZE), "png")])
        yield body


def measure_turns(client: ServerClient, body: Json) -> Row:
    """Return the time to first token of a question about a new image, and of a follow-up question."""
    row: Row = {}
    for turn in (1, 2):
        (result,) = runs.run_requests(client, [body | {"max_tokens": 8}], ArrivalPattern(), f"turn {turn}")
        if result.error:
            raise servers.ServerError(f"Turn {turn} failed: {result.error}")
        row[f"turn {turn} ms"] = 1000 * (result.chunk_times[0] - result.start_time)
        answer = {"role": "assistant", "content": "".join(result.chunk_texts)}
        body = body | {"messages": [*body["messages"], answer, {"role": "user", "content": "Which colors are there?"}]}
    return row | {"turn 1 / 2": row["turn 1 ms"] / row["turn 2 ms"]}


def measure_gaps(client: ServerClient, model: str, image_bodies: Iterable[Json]) -> Row:
    text_bodies = (build_body(model, f"Write story number {index}.", TEXT_STREAM_TOKENS) for index in count())
    (alone,) = runs.run_requests(client, [next(text_bodies) | {"max_tokens": 24}], ArrivalPattern(), "text")
    bodies = [body | {"max_tokens": 1} for body in image_bodies]
    row = measure_itl(client, text_bodies, lambda: runs.run_requests(client, bodies, ArrivalPattern(), "images"))
    gaps = {name: value for name, value in row.items() if name.startswith("gap ")}
    return gaps | {"gap alone p50 ms": report.summarize_results([alone])["gap p50 ms"]}


def measure_server(name: str, options: argparse.Namespace) -> Row:
    with compare.start_server(name, options) as server:
        client = ServerClient(server.url)
        model = client.get_default_model()
        bodies = iter_image_bodies(model, options.output_tokens)
        runs.run_requests(client, [next(bodies) | {"max_tokens": 2}], ArrivalPattern(), "warming up")
        server.wait_until_idle()
        burst = list(islice(bodies, options.streams))
        row = report.summarize_results(runs.run_requests(client, burst, ArrivalPattern(options.streams), "burst"))
        row |= measure_turns(client, next(bodies))
        if options.background_images:
            row |= measure_gaps(client, model, islice(bodies, options.background_images))
        report.log_progress(f"{name}: { {column: row[column] for column in COLUMNS if column in row} }")
        return row


def measure_transformers(options: argparse.Namespace) -> Row:
    """Generate for all streams as one batch, in float32: a CPU without bfloat16 instructions is slower in that."""
    import torch
    from transformers import AutoModelForImageTextToText, AutoProcessor

    processor = AutoProcessor.from_pretrained(options.model)
    model = AutoModelForImageTextToText.from_pretrained(options.model, dtype=torch.float32)
    messages = [{"role": "user", "content": [{"type": "image"}, {"type": "text", "text": QUESTION}]}]
    prompt = processor.apply_chat_template(messages, add_generation_prompt=True)

    def generate(images: list[list[Image.Image]], num_tokens: int) -> int:
        size = {"longest_edge": options.longest_edge}
        inputs = processor(text=[prompt] * len(images), images=images, size=size, return_tensors="pt")
        model.generate(**inputs, do_sample=False, min_new_tokens=num_tokens, max_new_tokens=num_tokens)
        return inputs["input_ids"].shape[1]

    generate([[draw_image(0, IMAGE_SIZE)]], 2)
    images = [[draw_image(1 + index, IMAGE_SIZE)] for index in range(options.streams)]
    start_time = time.monotonic()
    num_input_tokens = generate(images, options.output_tokens)
    throughput = options.streams * options.output_tokens / (time.monotonic() - start_time)
    return {"in": float(num_input_tokens), "out": float(options.output_tokens), "tokens/s": throughput}


def main() -> None:
    parser = report.create_parser(__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolVLM-256M-Instruct")
    parser.add_argument("--streams", type=parse_positive_int, default=8)
    parser.add_argument("--output-tokens", type=parse_positive_int, default=128)
    parser.add_argument("--background-images", type=int, default=2, help="sent beside a text stream; 0 skips that")
    parser.add_argument(
        "--longest-edge",
        type=parse_positive_int,
        default=512,
        help="the size that images are scaled to; SmolVLM has 1 tile at 512, 3 at 1024, and 9 at its default of 2048",
    )
    options = compare.parse_comparison_options(parser, ["headrace"])
    processor_options = {"size": {"longest_edge": options.longest_edge}}
    options.set = [("model", options.model), ("mm_processor_kwargs", processor_options), *options.set]
    try:
        rows = [{"server": name, **measure_server(name, options)} for name in options.servers]
    except servers.ServerError as error:
        sys.exit(str(error))
    rows.append({"server": "transformers", **measure_transformers(options)})
    for row in rows:
        row |= {"streams": options.streams, "x transformers": row["tokens/s"] / rows[-1]["tokens/s"]}
    report.write_report(options, rows, COLUMNS)


if __name__ == "__main__":
    main()
