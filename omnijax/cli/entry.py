"""Gathers the commands into one application, and runs it."""

import importlib.metadata
import logging
import signal
import sys
from typing import Annotated, Any

import typer

from omnijax import logs
from omnijax.backend import process
from omnijax.cli.bench import bench
from omnijax.cli.chat import chat
from omnijax.cli.convert import convert
from omnijax.cli.evaluate import eval
from omnijax.cli.export import export
from omnijax.cli.prepare import prepare
from omnijax.cli.say import say
from omnijax.cli.serve import serve
from omnijax.cli.train import train
from omnijax.cli.transcribe import transcribe
from omnijax.cli.verify import verify
from omnijax.cli.voices import voices
from omnijax.errors import OmnijaxError

app = typer.Typer(
    help="Open speech models in JAX.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,  # Rich's tables cut long flags off in a narrow terminal.
)
_COMMANDS: tuple[Any, ...] = (say, transcribe, chat, serve, convert, bench, verify, prepare, train, export, eval)
for command in _COMMANDS:
    app.command()(command)
app.add_typer(voices, name="voices")


def _show_version(asked: bool) -> None:
    if asked:
        print(importlib.metadata.version("omnijax"))
        raise typer.Exit


@app.callback()
def _global_options(
    version: Annotated[bool, typer.Option("--version", callback=_show_version, help="Show the version.")] = False,
) -> None:
    pass


def main() -> None:
    """Runs the command in `sys.argv`. A failure that is not a bug prints one line, with no traceback."""
    # A KeyboardInterrupt can be swallowed by JAX's callbacks, or abort inside its imports. This ends the process.
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    process.collect_garbage_rarely()
    logs.log_to_stderr(logs.LogSettings(form="bare"))
    try:
        app(prog_name="omnijax")
    except (OmnijaxError, OSError) as error:
        logging.getLogger(logs.STATUS).error("omnijax: %s", error)
        sys.exit(1)
