"""Run a file of requests in OpenAI's batch format. After an interruption, the same command resumes the job."""

import argparse
import os
import sqlite3
import sys
from contextlib import nullcontext
from pathlib import Path
from typing import BinaryIO

from actors.process import set_gc_threshold
from serve_app.cli.arguments import build_parser, parse_config

_STANDARD_STREAM = "-"


def main(argv: list[str]) -> None:
    parser = build_parser("headrace run-batch", __doc__)
    parser.usage = "%(prog)s -i FILE -o FILE --model MODEL [options]"
    file_parser = argparse.ArgumentParser(parser.prog, parser.usage, add_help=False, allow_abbrev=False)
    for target in (parser, file_parser):  # `parser` only shows them in its help
        target.add_argument(
            "-i", "--input-file", "--input_file", type=_parse_path, metavar="FILE", help="The requests; - is stdin"
        )
        target.add_argument(
            "-o", "--output-file", "--output_file", type=_parse_path, metavar="FILE", help="The results"
        )
    files, other_arguments = file_parser.parse_known_args(argv)
    config = parse_config(parser, other_arguments)
    if not files.input_file or not files.output_file:
        file_parser.error("-i and -o are required")
    set_gc_threshold()
    from serve_app.offline.batch_format import BatchFileError
    from serve_app.offline.batch_job import get_journal_path, run_batch_job

    input_path = files.input_file
    output_path = files.output_file.resolve()
    try:
        with (
            nullcontext(sys.stdin.buffer)
            if str(input_path) == _STANDARD_STREAM
            else input_path.open("rb") as input_file
        ):
            if not _is_valid_output(files.output_file, input_file):
                raise BatchFileError(f"-o must be a regular file other than the input, but is {files.output_file}")
            output_path.parent.mkdir(parents=True, exist_ok=True)
            summary = run_batch_job(config.settings, input_file, output_path)
    except (BatchFileError, OSError) as error:
        sys.exit(f"headrace: {error}")
    except sqlite3.Error as error:
        is_corrupt = error.sqlite_errorcode & 0xFF in (sqlite3.SQLITE_CORRUPT, sqlite3.SQLITE_NOTADB)
        remedy = (
            "Delete it to start again" if is_corrupt else "Check its disk's space, and run the same command to resume"
        )
        sys.exit(f"headrace: cannot use {get_journal_path(output_path)}: {error}. {remedy}.")
    except KeyboardInterrupt:
        print("Interrupted. Run the same command to resume.", file=sys.stderr)
        raise
    if first_error := summary.first_error:
        print(f"The first error is in line {first_error['line']}: {first_error['message']}")
    print(
        f"Wrote {summary.num_lines} line(s) to {files.output_file}, with {summary.num_errors} error(s). "
        f"The requests ran for {summary.elapsed_s:.2f} s."
    )


def _parse_path(value: str) -> Path:
    if "://" in value:  # as a path, `-o s3://bucket/file` would create the local directory `s3:`
        raise argparse.ArgumentTypeError("must be a local file, not a URL")
    return Path(value).expanduser()


def _is_valid_output(path: Path, input_file: BinaryIO) -> bool:
    """A job resumes from a file beside its output, which therefore cannot be a pipe or a device."""
    if not path.exists():
        return str(path) != _STANDARD_STREAM
    return path.is_file() and not os.path.samestat(path.stat(), os.fstat(input_file.fileno()))
