"""Runs a batch file through the HTTP app, on a local engine."""

import asyncio
import os
import shutil
import time
from contextlib import closing
from http import HTTPStatus
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import msgspec
from starlette.applications import Starlette

from actors.settings import Settings, StoredResponseSettings
from serve_app.api.in_process import fetch_response
from serve_app.offline.batch_format import BatchFileError, format_response_line, read_lines
from serve_app.offline.batch_journal import BatchJournal, PendingRequest
from serve_app.offline.concurrency import ProgressBar, run_concurrently
from serve_app.offline.local_engine_client import LocalEngineClient

JOURNAL_SUFFIX = ".progress"
# The settings that change a successful response, other than those in the model's fingerprint.
_OUTPUT_SETTINGS = {
    "tokenizer",
    "chat_template",
    "default_chat_template_kwargs",
    "generation_config",
    "override_generation_config",
    "tool_call_parser",
    "reasoning_parser",
    "lora_config",
}


class BatchSummary(NamedTuple):
    num_lines: int
    num_errors: int
    first_error: dict[str, Any] | None
    elapsed_s: float  # of this attempt's requests, without start-up


class _Usage(msgspec.Struct):
    completion_tokens: int = 0
    output_tokens: int = 0


class _ResponseBody(msgspec.Struct):
    usage: _Usage | None = None


def get_journal_path(output_path: Path) -> Path:
    return output_path.with_name(output_path.name + JOURNAL_SUFFIX)


def run_batch_job(settings: Settings, input_file: BinaryIO, output_path: Path) -> BatchSummary:
    """Start or resume the job. `output_path` is written once every line has a result."""
    journal = BatchJournal(get_journal_path(output_path))
    is_disposable = False
    try:
        journal.load_input(read_lines(input_file))
        journal.requeue_errors(HTTPStatus.BAD_REQUEST)  # a changed setting or a restarted engine may have fixed them
        elapsed_s = 0.0
        if journal.count_pending():
            with closing(LocalEngineClient(settings)) as client:
                app = client.wait_until_loaded(lambda: _build_app(client))
                _check_same_model(journal, client)
                start_time = time.monotonic()
                asyncio.run(_run_requests(app, client, journal))
                elapsed_s = time.monotonic() - start_time
        _write_output(journal, output_path)
        is_disposable = True
        return BatchSummary(journal.count_results(), journal.count_errors(), journal.get_first_error(), elapsed_s)
    finally:
        # A job without a result to keep must not constrain the input or the model of the next attempt.
        is_disposable = is_disposable or not journal.has_successful_result()
        journal.close()
        if is_disposable:
            journal.path.unlink()


def _check_same_model(journal: BatchJournal, client: LocalEngineClient) -> None:
    """Raise `BatchFileError` if the remaining lines would get other responses than in the interrupted job."""
    from serve_app.processing.adapters import AdapterResolver

    settings = client.model_settings
    journal.check_property("model", client.model_info.fingerprint)
    for name, value in settings.model_dump(include=_OUTPUT_SETTINGS).items():
        journal.check_property(f"setting {name}", msgspec.json.encode(value, order="sorted").decode())
    adapters = AdapterResolver(settings)
    for name in adapters.module_sources:
        journal.check_property(f"adapter {name!r}", adapters.read_adapter(name).digest.hex())


async def _run_requests(app: Starlette, client: LocalEngineClient, journal: BatchJournal) -> None:
    async def run_request(request: PendingRequest) -> None:
        response = await fetch_response(app, request.url, request.body)
        if response.status == HTTPStatus.SERVICE_UNAVAILABLE:  # not caused by this line, so it stays pending
            cause = msgspec.json.decode(response.body)["error"]["message"]
            raise BatchFileError(f"{cause} Run the same command to resume.")
        request_id = response.headers[b"x-request-id"].decode()
        line = format_response_line(request.line_number, request.custom_id, response.status, request_id, response.body)
        journal.record_result(request, line, response.status)
        usage = msgspec.json.decode(response.body, type=_ResponseBody).usage or _Usage()
        progress.record_requests(1, usage.completion_tokens or usage.output_tokens)

    num_finished = journal.count_results()
    async with app.router.lifespan_context(app), client.receive_outputs():
        with ProgressBar(num_finished + journal.count_pending(), num_finished) as progress:
            await run_concurrently(run_request, journal.iter_pending_requests(), client.max_concurrency)
            # A step that runs out of memory fails all of its requests. Alone, only those that caused it fail again.
            journal.requeue_errors(HTTPStatus.INTERNAL_SERVER_ERROR)
            progress.update(-journal.count_pending())
            await run_concurrently(run_request, journal.iter_pending_requests(), max_concurrency=1)


def _build_app(client: LocalEngineClient) -> Starlette:
    # Imported lazily, so that the ranks load while transformers is imported.
    from serve_app.api.routes import build_api
    from serve_app.processing.adapters import check_lora_settings

    check_lora_settings(client.model_settings)
    # Stored responses would fill memory, and no line can know the id of another's.
    settings = client.settings.model_copy(update={"stored_responses": StoredResponseSettings(enabled=False)})
    return build_api(settings, {client.model_settings.name: client})


def _write_output(journal: BatchJournal, output_path: Path) -> None:
    """Replace `output_path` atomically, so that it never holds part of the results."""
    temporary_path = journal.path.with_name(f"{journal.path.name}.tmp")
    try:
        with temporary_path.open("wb") as file:
            if output_path.exists():
                shutil.copymode(output_path, temporary_path)
            file.writelines(journal.iter_results())
            file.flush()
            os.fsync(file.fileno())
        temporary_path.replace(output_path)
    except OSError as error:
        raise BatchFileError(f"cannot write {output_path}: {error.strerror}. Run the same command to resume.") from None
    finally:
        temporary_path.unlink(missing_ok=True)
