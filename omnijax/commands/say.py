"""`omnijax say`."""

import logging
import os
import sys
from pathlib import Path
from typing import Annotated

import typer

from omnijax.commands.flags import Codec, Dtype, Model, Quantize
from omnijax.errors import InputError

logger = logging.getLogger(__name__)


def say(
    text: Annotated[str | None, typer.Argument(help="What to say. Read from standard input if left out.")] = None,
    model: Model = None,
    output: Annotated[Path, typer.Option("--output", "-o", help="A .wav, .mp3 or .pcm file.")] = Path("speech.wav"),
    ref_audio: Annotated[Path | None, typer.Option(help="A clip of the voice to use.")] = None,
    ref_text: Annotated[str | None, typer.Option(help="The clip's transcript, to continue from it.")] = None,
    language: Annotated[str | None, typer.Option(help="A name or an ISO code, such as French or fr.")] = None,
    instructions: Annotated[str | None, typer.Option(help="How to speak.")] = None,
    duration: Annotated[float | None, typer.Option(min=0, max=86400, help="Wanted seconds: a hint.")] = None,
    seed: Annotated[int | None, typer.Option(help="Makes the speech repeatable.")] = None,
    max_frames: Annotated[int | None, typer.Option(min=1, help="Cuts the speech off; a frame is 80 ms.")] = None,
    temperature: float | None = None,
    top_k: int | None = None,
    top_p: float | None = None,
    repetition_penalty: float | None = None,
    codec: Codec = None,
    dtype: Dtype = None,
    quantize: Quantize = None,
) -> None:
    """Speak a text into an audio file."""
    from omnijax.audio.writing import file_format_of
    from omnijax.options import Options, checked_options
    from omnijax.text.languages import language_name

    language = language_name(language)
    text = _standard_input() if text is None else text
    options = Options(ref_text=ref_text, language=language, instructions=instructions, seed=seed, max_frames=max_frames)
    options.update(Options(temperature=temperature, top_k=top_k, top_p=top_p, repetition_penalty=repetition_penalty))
    # What can be checked without the model is checked before the wait for it.
    checked_options(options)
    file_format_of(output)
    if not text.strip():
        raise InputError('there is no text to speak; try: omnijax say "Hello."')
    if output.is_dir() or not os.access(output if output.exists() else output.parent, os.W_OK):
        raise InputError(f"cannot write {output}: it must be a file in a folder that exists and is writable")
    if ref_audio and not ref_audio.exists():
        raise InputError(f"the reference {ref_audio} does not exist")
    if ref_audio and output.exists() and output.samefile(ref_audio):
        raise InputError(f"{output} is the reference, and would be overwritten; choose another --output")

    from omnijax.loading import load

    tts = load(model, codec, dtype, max_streams=1, quantize=quantize)
    if duration and duration > 0:
        options["duration_frames"] = max(1, int(duration * tts.sample_rate / tts.codec.hop))
    logger.info("Speaking. The first run compiles, and later ones are quicker")
    speech = tts.speak(text, ref_audio, **options)
    speech.save(output)
    if speech.finish_reason == "length":
        logger.warning("The speech was cut off after %d frames", len(speech.frames))
    logger.info("Wrote %s: %.1f s, seed %d", output, speech.audio.shape[1] / speech.sample_rate, speech.seed)


def _standard_input() -> str:
    if sys.stdin is None or sys.stdin.isatty():
        return ""
    data = sys.stdin.buffer.read()
    try:
        text = data.decode("utf-16" if data[:2] in (b"\xff\xfe", b"\xfe\xff") else "utf-8-sig")
    except UnicodeDecodeError as error:
        raise InputError(f"standard input is not UTF-8 (byte {error.start}); save the text as UTF-8") from None
    return text.replace("\r\n", "\n").strip()
