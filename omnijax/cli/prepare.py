"""Defines `omnijax prepare`, which encodes clips for training."""

import logging
from pathlib import Path
from typing import Annotated

import typer

from omnijax.cli.flags import Codec, Model, Variant
from omnijax.cli.support import progress_shown
from omnijax.errors import InputError

logger = logging.getLogger(__name__)


def prepare(
    manifest: Annotated[Path, typer.Argument(help="A JSONL file, a CSV file, or a folder of clips with transcripts.")],
    output: Annotated[Path, typer.Argument(help="The JSONL file to write. OUTPUT.cache lets a run resume.")],
    model: Model = None,
    codec: Codec = None,
    dtype: Annotated[str, typer.Option(help="float32, or bfloat16: faster on a GPU, and some codes flip.")] = "float32",
    encoding: Annotated[str | None, typer.Option(help="The manifest's encoding, such as gbk or utf-16-le.")] = None,
    encode_again: Annotated[
        bool, typer.Option("--encode-again", help="Ignores a record's codes wherever it also names the clip.")
    ] = False,
    variant: Variant = None,
) -> None:
    """Encode clips into the codes that a model trains on."""
    from omnijax.training import preparation

    if model is None:
        logger.warning("Preparing for the built-in demo voice. For MOSS-TTS, choose the model `local` (-m local).")
    with progress_shown("Encoding") as show:
        done = preparation.prepare(
            manifest,
            output,
            model or "demo",
            codec=codec,
            variant=variant,
            dtype=dtype,
            encoding=encoding,
            encode_again=encode_again,
            progress=show,
        )
    logger.info("Wrote %s: %d records, %d frames; %d clips newly encoded", output, *done[:3])
    if done.bad_records:
        raise InputError(f"{output} lacks the {done.bad_records} named above; fix them and run again, or do without")
