"""Defines `omnijax transcribe`, which prints or saves what is said in a file."""

import logging
import os
import sys
import time
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal

import typer

from omnijax.cli.flags import Dtype
from omnijax.errors import InputError
from omnijax.files import replacing

if TYPE_CHECKING:
    from omnijax.listening.transcript import Transcript

logger = logging.getLogger(__name__)

_SECONDS_BETWEEN_LINES = 10


def transcribe(
    file: Annotated[Path, typer.Argument(help="Audio or video of up to 12 hours; - reads standard input.")],
    output: Annotated[
        Path | None, typer.Option("--output", "-o", help="A .txt, .srt, .vtt or .json file. By default it is printed.")
    ] = None,
    model: Annotated[
        str, typer.Option("--model", "-m", help="A hub id, a folder, or an alias such as whisper-large-v3-turbo.")
    ] = "whisper-base",
    language: Annotated[str | None, typer.Option(help="A name or an ISO code. By default it is detected.")] = None,
    file_format: Annotated[
        Literal["txt", "text", "srt", "vtt", "json"] | None,
        typer.Option("--format", case_sensitive=False, help="By default that of the output's name, or else txt."),
    ] = None,
    word_timestamps: Annotated[
        bool, typer.Option("--word-timestamps", help="Adds each word's times to JSON, and cuts long subtitles.")
    ] = False,
    prompt: Annotated[str | None, typer.Option(help="Text in the style of the speech, such as its names.")] = None,
    dtype: Dtype = None,
) -> None:
    """Turn speech into text or subtitles."""
    from omnijax.audio.long_clips import mono_blocks
    from omnijax.listening.transcript import transcript_format_of

    output = None if output is None or str(output) == "-" else output.expanduser()
    form = "txt" if file_format == "text" else file_format or (transcript_format_of(output) if output else "txt")
    if output and (output.is_dir() or not os.access(output.parent, os.W_OK)):
        raise InputError(f"cannot write {output}: it must be a file in a folder that exists and is writable")
    if output and output.exists() and file.expanduser().exists() and output.samefile(file.expanduser()):
        raise InputError(f"{output} is the clip itself; choose another output")
    if (is_piped := str(file) == "-") and sys.stdin.isatty():
        raise InputError("standard input is a terminal; pipe a file in, or name one")
    if not is_piped and not file.is_fifo():
        next(mono_blocks(file, 16000), None)  # A wrong file is refused before the model is downloaded.
    from omnijax.api.transcriber_loading import load_transcriber

    ears, shown_at = load_transcriber(model, dtype), time.monotonic()

    def show(piece: "Transcript") -> None:
        nonlocal shown_at
        if time.monotonic() - shown_at > _SECONDS_BETWEEN_LINES and piece.duration > 30:
            shown_at = time.monotonic()
            logger.info("Heard %d:%02d", *divmod(round(piece.duration), 60))

    clip = sys.stdin.buffer if is_piped else file
    heard = ears.transcribe(clip, language, word_timestamps, prompt=prompt, progress=show)
    if not heard.segments:
        logger.warning("No speech was heard")
    if output:
        with replacing(output) as written:
            written.write(heard.formatted(form).encode())
        logger.info("Wrote %s", output)
    else:
        # A console that lacks a script shows escapes.
        charset = (sys.stdout.isatty() and sys.stdout.encoding) or "utf-8"
        sys.stdout.buffer.write(heard.formatted(form).encode(charset, "backslashreplace"))
