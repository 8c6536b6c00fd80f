"""Benchmark results as a Markdown table on stdout and as JSON. Progress and failures go to stderr."""

import argparse
import json
import os
import sys
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from serve_app.bench.load import RequestResult

Row = dict[str, Any]  # column name to value


def create_parser(description: str | None) -> argparse.ArgumentParser:
    """Return an argument parser with the `--json` flag that `write_report` reads."""
    parser = argparse.ArgumentParser(description=description, formatter_class=argparse.ArgumentDefaultsHelpFormatter)
    parser.add_argument("--json", type=Path, metavar="FILE", help="also write the options and all metrics to this file")
    return parser


def parse_positive_int(text: str) -> int:
    value = int(text)
    if value < 1:
        raise argparse.ArgumentTypeError(f"must be at least 1, got {value}")
    return value


def log_progress(message: str) -> None:
    print(message, file=sys.stderr, flush=True)


def compute_percentiles(name: str, durations_s: Sequence[float] | np.ndarray) -> Row:
    """Return the columns `{name} p50 ms`, `p90` and `p99`, which are None if `durations_s` is empty."""
    row: Row = {}
    for percentile in (50, 90, 99):
        value_ms = 1000 * float(np.percentile(durations_s, percentile)) if len(durations_s) else None
        row[f"{name} p{percentile} ms"] = value_ms
    return row


def summarize_results(results: list[RequestResult]) -> Row:
    """Return throughput and latency columns. A failed request counts toward the duration but adds no tokens.

    `first` is the time to first token (TTFT), `token` the time per output token (TPOT), `gap` the inter-chunk
    latency and `reply` the end-to-end latency.
    """
    for error, count in Counter(result.error for result in results if result.error).most_common(3):
        log_progress(f"{count} failed: {error}")
    successful_results = [result for result in results if not result.error]
    streamed_results = [result for result in successful_results if result.chunk_times]
    num_successful = len(successful_results)
    duration_s = max(result.end_time for result in results) - min(result.start_time for result in results)
    num_input_tokens = sum(result.input_tokens for result in successful_results)
    num_output_tokens = sum(result.output_tokens for result in successful_results)
    ttfts_s = [result.chunk_times[0] - result.start_time for result in streamed_results]
    tpots_s = [
        (result.end_time - result.chunk_times[0]) / (result.output_tokens - 1)
        for result in streamed_results
        if result.output_tokens > 1
    ]
    itls_s = np.concatenate([[], *(np.diff(result.chunk_times) for result in streamed_results)])
    latencies_s = [result.end_time - result.start_time for result in successful_results]
    return {
        "seconds": duration_s,
        "requests": len(results),
        "failed": len(results) - num_successful,
        "in": num_input_tokens / max(num_successful, 1),
        "out": num_output_tokens / max(num_successful, 1),
        "tokens/s": num_output_tokens / duration_s,
        "requests/s": num_successful / duration_s,
        **compute_percentiles("first", ttfts_s),
        **compute_percentiles("token", tpots_s),
        **compute_percentiles("gap", itls_s),
        "longest gap ms": 1000 * float(itls_s.max()) if len(itls_s) else None,
        **compute_percentiles("reply", latencies_s),
    }


def write_report(options: argparse.Namespace, rows: list[Row], columns: Sequence[str] | None = None) -> None:
    """Print `rows`, write them to `options.json` if it is set, and exit with an error if any request failed.

    `columns` defaults to the keys of the row that has the most. Empty columns are omitted.
    """
    candidate_columns = columns or max(rows, key=len)
    _print_table(rows, [name for name in candidate_columns if any(row.get(name) is not None for row in rows)])
    if options.json:
        document = {"options": vars(options), "cores": os.cpu_count(), "rows": rows}
        options.json.write_text(json.dumps(document, indent=1, default=str) + "\n")
    num_failed = sum(row.get("failed", 0) for row in rows)
    if num_failed:
        sys.exit(f"{num_failed} requests failed")


def _print_table(rows: list[Row], columns: list[str]) -> None:
    body = [[_format_cell(row.get(name)) for name in columns] for row in rows]
    widths = [max(map(len, column_cells)) for column_cells in zip(columns, *body, strict=True)]
    separator = ["-" * (width - 1) + ":" for width in widths]
    for cells in (columns, separator, *body):
        print("|", " | ".join(cell.rjust(width) for cell, width in zip(cells, widths, strict=True)), "|")


def _format_cell(value: Any) -> str:
    if value is None:
        return ""
    if not isinstance(value, float):
        return str(value)
    if abs(value) >= 100:
        return f"{value:,.0f}"
    if abs(value) >= 10:
        return f"{value:.1f}"
    return f"{value:.2f}"
