"""The `quantkit` command, one module for each subcommand."""

from __future__ import annotations

import sys
import warnings
from collections.abc import Sequence
from importlib import import_module, metadata
from typing import Annotated, NoReturn

import typer

from quantkit.cli.terminal import note, show
from quantkit.errors import OptionError, QuantkitError

_COMMANDS = ("demo", "quantize", "compare", "explain", "run", "bench", "capability-report")


def main(arguments: Sequence[str] | None = None) -> None:
    """Exits with 0, with 1 for a refusal or a failed check, or with 2 for wrong usage."""
    arguments = sys.argv[1:] if arguments is None else arguments
    for stream in (sys.stdout, sys.stderr):
        if hasattr(stream, "reconfigure"):  # A model's names may not fit the terminal's encoding.
            stream.reconfigure(errors="backslashreplace")
    with warnings.catch_warnings():
        warnings.showwarning = lambda message, *where, **ignored: note(f"warning: {message}")
        try:
            _app(arguments)(arguments, prog_name="quantkit")
        except QuantkitError as error:
            _fail(error, status=2 if isinstance(error, OptionError) else 1)
        except MemoryError as error:
            _fail(f"Out of memory. Try a smaller batch or picture size. {error}")
        except OSError as error:
            _fail(error)


def _app(arguments: Sequence[str]) -> typer.Typer:
    app = typer.Typer(
        callback=_root,
        no_args_is_help=True,
        add_completion=False,
        pretty_exceptions_enable=False,
        rich_markup_mode=None,
        context_settings={"help_option_names": ["-h", "--help"]},
    )
    # To start quickly, a command does not load what only the others need.
    for command in [name for name in _COMMANDS if name in arguments[:1]] or _COMMANDS:
        name = command.replace("-", "_")
        app.command(command)(getattr(import_module(f"quantkit.cli.{name}"), name))
    return app


def _show_version(asked: bool) -> None:
    if asked:
        show(f"quantkit {metadata.version('quantkit')}")
        raise typer.Exit


def _root(
    version: Annotated[
        bool, typer.Option("--version", callback=_show_version, help="Print the version.")
    ] = False,
) -> None:
    """Quantize ONNX models to int8 and run them. Start with `quantkit demo`."""


def _fail(message: object, status: int = 1) -> NoReturn:
    note(f"error: {message}")
    sys.exit(status)
