"""Sends the speech of `omnijax say` to a file, to standard output or to the loudspeakers."""

import contextlib
import os
import sys
from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np
import typer

from omnijax.audio.formats import Layout, output_layout
from omnijax.audio.playing import playing
from omnijax.audio.writing import Writer, writing_file
from omnijax.errors import InputError
from omnijax.files import naming

Send = Callable[[bytes], object]
Write = Callable[[np.ndarray], object]

_CLOSED_PIPE_STATUS = 141  # as a shell reports SIGPIPE


@contextlib.contextmanager
def standard_output() -> Iterator[Send]:
    """Yields the only way to write to standard output: what a library prints from now on goes to standard error.

    If the reader leaves, the command ends with no message.
    """
    if sys.stdout is None or sys.stdout.isatty():
        raise InputError("-o - writes audio to standard output; pipe it into a program or a file, or use --play")
    descriptor = os.dup(1)
    os.dup2(2, 1)

    def send(data: bytes) -> None:
        rest = memoryview(data)
        try:
            with naming("standard output"):
                while rest:
                    rest = rest[os.write(descriptor, rest) :]
        except BrokenPipeError:
            raise typer.Exit(_CLOSED_PIPE_STATUS) from None

    try:
        yield send
    finally:
        os.close(descriptor)


@contextlib.contextmanager
def to_file(path: Path, layout: Layout, speed: float) -> Iterator[Write]:
    """Yields a function that adds audio to a file, which appears once it is complete."""
    with writing_file(path, layout, speed) as writer:
        yield writer.write


@contextlib.contextmanager
def to_stream(send: Send, file_format: str, layout: Layout, speed: float) -> Iterator[Write]:
    """Yields a function that encodes audio and sends its bytes on at once."""
    writer = Writer(file_format, layout, output_layout(file_format, layout, None, None), streamed=True, speed=speed)
    with contextlib.closing(writer):
        yield lambda samples: send(writer.write(samples))
        send(writer.finish())


@contextlib.contextmanager
def to_player(command: list[str], layout: Layout, speed: float) -> Iterator[Write]:
    """Yields a function that plays audio."""
    with playing(command) as play, to_stream(play, "wav", layout, speed) as write:
        yield write
