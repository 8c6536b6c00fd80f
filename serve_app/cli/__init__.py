"""The `headrace` command. Each subcommand is a module with a `main(argv)`, imported only when it is run."""

import argparse
import signal
import sys
from importlib import import_module

from actors.errors import ModelLoadError
from serve_app.version import __version__

SUBCOMMAND_DESCRIPTIONS = {
    "serve": "serve a model or a config file",
    "check": "validate the arguments of `serve`, and report whether the models fit this machine",
    "run-batch": "run a file of requests in OpenAI's batch format, without a server",
    "chat": "chat with a running server",
    "bench": "benchmark a running server",
}
INTERRUPTED_EXIT_CODE = 128 + signal.SIGINT


def main(argv: list[str] | None = None) -> None:
    """Run the subcommand in `argv`, which excludes the program name and defaults to the process's arguments."""
    if argv is None:
        argv = sys.argv[1:]
    subcommand = _parse_subcommand(argv)
    sys.stdout.reconfigure(errors="replace")  # type: ignore[union-attr]
    try:
        import_module(f"{__name__}.{subcommand.replace('-', '_')}").main(argv[1:])
    except ModelLoadError as error:
        sys.exit(f"headrace: {error}")
    except KeyboardInterrupt:
        sys.exit(INTERRUPTED_EXIT_CODE)


def _parse_subcommand(argv: list[str]) -> str:
    parser = argparse.ArgumentParser(prog="headrace", description="An OpenAI-compatible LLM server.")
    parser.add_argument("--version", action="version", version=__version__)
    subparsers = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    for name, description in SUBCOMMAND_DESCRIPTIONS.items():
        subparsers.add_parser(name, help=description)
    return parser.parse_args(argv[:1] or ["--help"]).command
