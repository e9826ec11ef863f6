"""Defines `omnijax voices`, which edits the folder of named voices. A running server sees each change at once."""

import logging
import mimetypes
import sys
import time
from pathlib import Path
from typing import Annotated

import typer

from omnijax.cli.flags import Transcriber, VoicesDir
from omnijax.errors import InputError

logger = logging.getLogger(__name__)
voices = typer.Typer(help="Add, list and delete named voices.", no_args_is_help=True)


@voices.command()
def add(
    name: str,
    clip: Annotated[Path, typer.Argument(help="10 to 20 s of one speaker works best.")],
    ref_text: Annotated[str | None, typer.Option(help="The clip's transcript, to continue from it.")] = None,
    description: str | None = None,
    consent: Annotated[str | None, typer.Option(help="A note of the speaker's consent.")] = None,
    voices_dir: VoicesDir = None,
    transcribe: Annotated[
        bool, typer.Option("--transcribe", help="Stores and prints the transcript that Whisper hears.")
    ] = False,
    transcriber: Transcriber = None,
) -> None:
    """Store a clip under a name, or replace the voice of that name."""
    from omnijax.voices.store import MAX_CLIP_BYTES, Voice, VoiceStore

    store, mime_type = VoiceStore(voices_dir), mimetypes.guess_type(clip.name)[0]
    voice = Voice(name=name, ref_text=ref_text, description=description, consent=consent, mime_type=mime_type)
    if ref_text and (transcribe or transcriber):
        raise InputError("--transcribe takes the place of --ref-text; give one or the other")
    with clip.open("rb") as file:
        data = file.read(MAX_CLIP_BYTES + 1)

    def hear() -> str:
        from omnijax.api.transcriber_loading import DEFAULT_TRANSCRIBER, load_transcriber

        return load_transcriber(transcriber or DEFAULT_TRANSCRIBER, max_streams=1).transcript_of(data, "ref_audio")

    voice = store.add(voice, data, transcribe=hear if transcribe or transcriber else None)
    if transcribe or transcriber:
        charset = sys.stdout.encoding or "utf-8"  # A console that lacks a script shows escapes.
        print(str(voice.ref_text).encode(charset, "backslashreplace").decode(charset))
        logger.info("If that is not exactly what is said, add the voice again with --ref-text")
    logger.info("Stored %s in %s", voice.name, store.folder)


@voices.command("list")
def list_voices(voices_dir: VoicesDir = None) -> None:
    """Show each stored voice on a line: name, date and description, with tabs between."""
    from omnijax.voices.store import VoiceStore

    store = VoiceStore(voices_dir)
    if not (stored := list(store)):
        logger.info("There are no voices in %s; add one with: omnijax voices add NAME CLIP", store.folder)
    for voice in stored:
        note = f"made by {voice.made_by}" if voice.made_by else voice.description or ""
        printable = "".join(character if character.isprintable() else " " for character in note)
        print(voice.name, time.strftime("%Y-%m-%d", time.localtime(voice.created_at)), printable, sep="\t")


@voices.command()
def delete(name: str, voices_dir: VoicesDir = None) -> None:
    """Delete a voice and its clip."""
    from omnijax.voices.store import VoiceStore

    if not (store := VoiceStore(voices_dir)).delete(name):
        raise InputError(f"there is no voice called {name!r} in {store.folder}")
    logger.info("Deleted %s", name)
