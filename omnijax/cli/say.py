"""Defines `omnijax say`, which speaks a text into an audio file."""

import contextlib
import logging
import os
import signal
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from omnijax.cli.flags import Codec, Dtype, Model, Quantize, Variant, VoicesDir
from omnijax.errors import InputError
from omnijax.options import Options, checked_options

if TYPE_CHECKING:
    from omnijax.api.text_to_speech import RefAudio
    from omnijax.speech.script import Spoken

logger = logging.getLogger(__name__)


def say(
    text: Annotated[str | None, typer.Argument(help="What to say. Read from standard input if left out.")] = None,
    model: Model = None,
    output: Annotated[
        Path, typer.Option("--output", "-o", help="A .wav, .mp3, .flac, .opus, .aac, .pcm, .mulaw or .alaw file.")
    ] = Path("speech.wav"),
    file: Annotated[Path | None, typer.Option(help="A text file of any length, in place of TEXT.")] = None,
    encoding: Annotated[str | None, typer.Option(help="The text's encoding, such as gbk or utf-16-le.")] = None,
    subtitles: Annotated[Path | None, typer.Option(help="An .srt or .vtt file for the sentences' times.")] = None,
    voice: Annotated[str | None, typer.Option(help="A stored voice, or one of OpenAI's names such as alloy.")] = None,
    ref_audio: Annotated[Path | None, typer.Option(help="A clip of the voice to use.")] = None,
    ref_audio_2: Annotated[Path | None, typer.Option(help="The second speaker of a dialogue.")] = None,
    ref_text: Annotated[str | None, typer.Option(help="The clip's transcript, to continue from it.")] = None,
    language: Annotated[str | None, typer.Option(help="A name or an ISO code, such as French or fr.")] = None,
    instructions: Annotated[str | None, typer.Option(help="How to speak.")] = None,
    ambient_sound: Annotated[str | None, typer.Option(help="The sound to make, for sound-effect.")] = None,
    duration: Annotated[float | None, typer.Option(min=0, max=86400, help="Wanted seconds: a hint.")] = None,
    speed: Annotated[float, typer.Option(help="From 0.25 to 4. The pitch is kept.")] = 1,
    seed: Annotated[int | None, typer.Option(help="Makes the speech repeatable.")] = None,
    max_frames: Annotated[int | None, typer.Option(min=1, help="Cuts the speech off; a frame is 80 ms.")] = None,
    temperature: float | None = None,
    top_k: int | None = None,
    top_p: float | None = None,
    repetition_penalty: float | None = None,
    num_codebooks: Annotated[int | None, typer.Option(help="For nano: fewer give a rougher sound.")] = None,
    voices_dir: VoicesDir = None,
    codec: Codec = None,
    variant: Variant = None,
    dtype: Dtype = None,
    quantize: Quantize = None,
) -> None:
    """Speak a text into an audio file."""
    from omnijax.audio.formats import checked_speed, file_format_of
    from omnijax.text.languages import language_name
    from omnijax.text.subtitles import save_subtitles, subtitle_format_of
    from omnijax.voices.store import VoiceStore

    # What can be checked without the model is checked before the wait for it.
    options = Options(ref_text=ref_text, language=language_name(language), instructions=instructions, seed=seed)
    options.update(Options(temperature=temperature, top_k=top_k, top_p=top_p, repetition_penalty=repetition_penalty))
    options.update(Options(max_frames=max_frames, split="sentence" if subtitles else None))
    options.update(Options(ambient_sound=ambient_sound, num_codebooks=num_codebooks))
    checked_options(options)
    checked_speed(speed)
    file_format_of(output)
    if subtitles:
        subtitle_format_of(subtitles)
    _check_paths([output, subtitles], {"reference": ref_audio, "second reference": ref_audio_2, "text": file})
    if voice and not ref_audio:
        VoiceStore(voices_dir).check_name(voice)
    text = "" if ambient_sound and not (text or file) else _text(text, file, encoding)

    from omnijax.api.loading import load

    tts = load(model, codec, dtype, max_streams=1, quantize=quantize, voices_dir=voices_dir, variant=variant)
    if duration and duration > 0:
        options["duration_frames"] = max(1, int(duration * tts.sample_rate / round(tts.frame_s * tts.sample_rate)))
    clips: RefAudio = [ref_audio, ref_audio_2] if ref_audio_2 else ref_audio
    logger.info("Speaking. The first run compiles, and later ones are quicker")
    with _progress(text) as progress:
        stats = tts.speak_to_file(text, output, clips, voice, speed=speed, progress=progress, **options)
    if subtitles:
        save_subtitles(stats.segments, subtitles, speed)
    logger.info("Wrote %s: %.1f s, seed %d", output, stats.seconds / speed, stats.seed)


def _check_paths(outputs: list[Path | None], inputs: dict[str, Path | None]) -> None:
    """Refuses a missing input, and an output that cannot be written or would overwrite an input."""
    for role, source in inputs.items():
        if source and not source.exists():
            raise InputError(f"the {role} {source} does not exist")
    for output in filter(None, outputs):
        if output.is_dir() or not os.access(output if output.exists() else output.parent, os.W_OK):
            raise InputError(f"cannot write {output}: it must be a file in a folder that exists and is writable")
        for role, source in inputs.items():
            if source and output.exists() and output.samefile(source):
                raise InputError(f"{output} is the {role}, and would be overwritten; choose another name")


def _text(text: str | None, file: Path | None, encoding: str | None) -> str:
    """Returns the text to speak, from the argument, the file or standard input."""
    from omnijax.text.files import read_text

    if file and text is not None:
        raise InputError("--file takes the place of the text; give one or the other")
    if file:
        text = read_text(file.read_bytes(), str(file), encoding)
    elif text is None and sys.stdin is not None and not sys.stdin.isatty():
        text = read_text(sys.stdin.buffer.read(), "standard input", encoding)
    if not (text and text.strip()):
        raise InputError(f"{file} is empty" if file else 'there is no text to speak; try: omnijax say "Hello."')
    return text


@contextlib.contextmanager
def _progress(text: str) -> Iterator[Callable[["Spoken"], None]]:
    """Yields a callback that shows progress: a bar on a terminal, and otherwise a line for each tenth."""
    from rich import console, progress

    columns = (progress.BarColumn(), progress.TaskProgressColumn(), progress.TimeRemainingColumn())
    bar = progress.Progress("Speaking", *columns, console=console.Console(stderr=True), transient=True)
    total, done = len("".join(text.split())), 0
    task = bar.add_task("", total=total)

    def show(piece: "Spoken") -> None:
        nonlocal done
        done, before = done + len("".join(piece.text.split())), done
        if not len(piece.frames):
            logger.warning("The model said nothing for %.60r", piece.text)
        elif piece.finish_reason == "length":
            cause = {"loop": ", as it was looping", "runaway": ", as it ran on"}.get(piece.guard or "", "")
            logger.warning("The speech was cut off after %d frames%s: %.60r", len(piece.frames), cause, piece.text)
        bar.update(task, completed=done)
        if bar.console.is_terminal and not piece.last:
            bar.start()
        elif not piece.last and 10 * done // total > 10 * before // total:
            logger.info("Spoken %d%%", 100 * done // total)

    def stop(number: int, _: object) -> None:
        signal.signal(number, signal.SIG_DFL)  # in case this is swallowed
        raise typer.Exit(128 + number)

    # The unfinished file has to be removed, so these signals may no longer just end the process.
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, stop)
    try:
        yield show
    finally:
        if bar.live.is_started:
            bar.stop()
