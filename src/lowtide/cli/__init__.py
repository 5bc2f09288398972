"""The `lowtide` command. A command imports what it needs when it runs, so that `--help` is immediate."""

import gc
import io
import logging
import os
import sys
import warnings
from typing import Annotated

import typer

from lowtide.cli import bench, compile, conformance, export, inspect, run, targets, verify
from lowtide.errors import LowtideError, LowtideWarning

# Importing PyTorch makes a million objects that stay, and by default the collector visits them again and again.
_OBJECTS_BETWEEN_COLLECTIONS = 200_000

app = typer.Typer(
    no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False, rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"]},
)  # fmt: skip
for module in (compile, run, verify, inspect, bench, conformance, export, targets):
    app.command(module.__name__.rpartition(".")[2])(module.command)


def _print_version(wanted: bool) -> None:
    if wanted:
        from importlib.metadata import version

        print(f"lowtide {version('lowtide')}")
        raise typer.Exit


@app.callback()
def _lowtide(
    version: Annotated[bool, typer.Option("--version", callback=_print_version, help="Print it.")] = False,
) -> None:
    """Compile PyTorch models to ExecuTorch .pte files, and run them."""


def _flush_output() -> None:
    """Now, since at exit a failure would be printed as a fault of the program's. A reader may stop when it likes."""
    try:
        if sys.stdout:
            sys.stdout.flush()
    except OSError as error:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        if not isinstance(error, BrokenPipeError):
            raise


def main() -> None:
    # Other warnings are Lowtide's dependencies talking to their developers.
    warnings.simplefilter("ignore")
    warnings.simplefilter("once", LowtideWarning)
    warnings.formatwarning = lambda message, *where, **more: f"warning: {message}\n"
    logging.disable(logging.WARNING)
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # a file's name or a class's need not suit the locale
    gc.set_threshold(_OBJECTS_BETWEEN_COLLECTIONS)
    try:
        try:
            app(prog_name="lowtide")
        finally:
            _flush_output()
    except LowtideError as error:
        sys.exit(f"error: {error}")
    except OSError as error:  # such as a full disk, or a path through a folder that may not be entered
        sys.exit(f"error: {f'{error.filename}: ' if error.filename else ''}{error.strerror or error}")
    except MemoryError:
        sys.exit("error: out of memory: try a smaller batch or model")
    finally:
        gc.freeze()  # or the interpreter would visit them all once more as it exits
