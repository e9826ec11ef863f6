"""Defines `omnijax say`, which speaks a text into an audio file, a pipe or the loudspeakers."""

import contextlib
import logging
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from omnijax.cli.flags import Codec, Dtype, Model, Normalize, Pronunciations, Quantize, Transcriber, Variant, VoicesDir
from omnijax.cli.say_progress import speaking_progress
from omnijax.cli.support import check_paths, unwind_on_signals, wait_until_idle
from omnijax.errors import InputError
from omnijax.options import Options, checked_options

if TYPE_CHECKING:
    from omnijax.api.recording import Recording
    from omnijax.api.text_to_speech import RefAudio
    from omnijax.cli.say_outputs import Write

logger = logging.getLogger(__name__)

_STANDARD_STREAM = Path("-")
_MAX_TEXT_MIB = 16

_SAMPLING = typer.Option(help="For drawing the codes. By default the model's.")


def say(
    text: Annotated[str | None, typer.Argument(help="What to say. Read from standard input if left out.")] = None,
    model: Model = None,
    output: Annotated[
        Path,
        typer.Option(
            "--output",
            "-o",
            help="A .wav, .mp3, .flac, .opus, .aac, .pcm, .mulaw or .alaw file, or - for standard output.",
        ),
    ] = Path("speech.wav"),
    file: Annotated[Path | None, typer.Option(help="A plain text file, such as a book, in place of TEXT.")] = None,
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
    max_frames: Annotated[int | None, typer.Option(min=1, help="Cuts the speech off; a MOSS frame is 80 ms.")] = None,
    temperature: Annotated[float | None, _SAMPLING] = None,
    top_k: Annotated[int | None, _SAMPLING] = None,
    top_p: Annotated[float | None, _SAMPLING] = None,
    repetition_penalty: Annotated[float | None, _SAMPLING] = None,
    num_codebooks: Annotated[int | None, typer.Option(help="For nano: fewer give a rougher sound.")] = None,
    voices_dir: VoicesDir = None,
    codec: Codec = None,
    variant: Variant = None,
    dtype: Dtype = None,
    quantize: Quantize = None,
    normalize: Normalize = None,
    pronunciations: Pronunciations = None,
    play: Annotated[bool, typer.Option("--play", help="Plays the speech. A file is written only with -o.")] = False,
    file_format: Annotated[str | None, typer.Option("--format", help="What -o - writes: wav by default.")] = None,
    word_timestamps: Annotated[
        bool, typer.Option("--word-timestamps", help="Saves each word's times as NAME.words.json beside the output.")
    ] = False,
    words: Annotated[Path | None, typer.Option(help="A JSON file for the words' times, in place of that one.")] = None,
    transcriber: Transcriber = None,
    *,
    context: typer.Context,
) -> None:
    """Speak a text into an audio file, a pipe or the loudspeakers. Run it again to go on with a stopped file."""
    from omnijax.audio.formats import checked_speed
    from omnijax.audio.playing import player_command
    from omnijax.cli.say_outputs import standard_output, to_file, to_player, to_stream
    from omnijax.listening.transcript import save_words
    from omnijax.text.languages import language_name
    from omnijax.text.pronunciation_files import read_pronunciations
    from omnijax.text.subtitles import save_subtitles, subtitle_format_of
    from omnijax.voices.store import VoiceStore

    # What can be checked without the model is checked before the wait for it.
    options = Options(ref_text=ref_text, language=language_name(language), instructions=instructions, seed=seed)
    options.update(Options(temperature=temperature, top_k=top_k, top_p=top_p, repetition_penalty=repetition_penalty))
    options.update(Options(max_frames=max_frames, split="sentence" if subtitles else None))
    options.update(Options(ambient_sound=ambient_sound, num_codebooks=num_codebooks, normalize=normalize))
    options["pronunciations"] = read_pronunciations(pronunciations, encoding) if pronunciations else None
    checked_options(options)
    checked_speed(speed)
    file_format = _checked_format(output, file_format)
    if subtitles:
        subtitle_format_of(subtitles)
    is_piped = output == _STANDARD_STREAM
    only_plays = play and getattr(context.get_parameter_source("output"), "name", None) == "DEFAULT"
    path = None if is_piped or only_plays else output
    inputs = {"reference": ref_audio, "second reference": ref_audio_2, "pronunciation file": pronunciations}
    if word_timestamps and not (words or subtitles or path):
        raise InputError("with no audio file, word times need a file of their own; name it with --words")
    words = words or (path.with_suffix(".words.json") if word_timestamps and path else None)
    options.update(Options(word_timestamps=word_timestamps or bool(words) or None, transcriber=transcriber))
    check_paths([path, subtitles, words], {**inputs, "text": None if file == _STANDARD_STREAM else file})
    if voice and not ref_audio:
        VoiceStore(voices_dir).check_name(voice)
    player = player_command() if play else None
    text = "" if ambient_sound and not (text or file) else _text(text, file, encoding, bool(pronunciations))

    with contextlib.ExitStack() as stack:
        send = stack.enter_context(standard_output()) if is_piped else None
        from omnijax.api.loading import load

        tts = load(model, codec, dtype, max_streams=1, quantize=quantize, voices_dir=voices_dir, variant=variant)
        if duration and duration > 0:
            options["duration_frames"] = max(1, int(duration * tts.sample_rate / round(tts.frame_s * tts.sample_rate)))
        clips: RefAudio = [ref_audio, ref_audio_2] if ref_audio_2 else ref_audio
        logger.info("Speaking. The first run compiles, and later ones are quicker")
        if send and file_format == "pcm":
            logger.info("The samples are 16-bit, at %d Hz, in %d channels", tts.sample_rate, tts.channels)
        unwind_on_signals()
        stack.callback(wait_until_idle, tts.engine)
        recording = stack.enter_context(tts.recording(text, clips, voice, options, kept_beside=path))
        with contextlib.ExitStack() as outputs:  # The file is finished first, while the player is still playing.
            hear = outputs.enter_context(to_player(player, tts.layout, speed)) if player else None
            write = outputs.enter_context(to_file(path, tts.layout, speed)) if path else None
            write = outputs.enter_context(to_stream(send, file_format, tts.layout, speed)) if send else write
            # A file is made in the same way whether or not it is played, so that either run can continue the other.
            _speak(recording, text, write, hear, streamed=not path)
        if subtitles:
            save_subtitles(recording.stats.cues, subtitles, speed)
        if words:
            save_words((word.shifted(0, speed) for word in recording.stats.words), words)
            logger.info("Wrote %s", words)
    done = "Played" if only_plays else f"Wrote {path or 'standard output'}"
    logger.info("%s: %.1f s, seed %d", done, recording.stats.seconds / speed, recording.stats.seed)


def _speak(recording: "Recording", text: str, write: "Write | None", hear: "Write | None", *, streamed: bool) -> None:
    """Writes all of the audio, and plays what no earlier run has spoken."""
    from omnijax.speech.script import Spoken

    pieces = 0
    with speaking_progress(text, recording.kept_pieces) as show, recording.events(streamed=streamed) as events:
        for event in events:
            if isinstance(event, Spoken):
                pieces += 1
                show(event)
                continue
            if write:
                write(event)
            if hear and pieces >= recording.kept_pieces:
                hear(event)


def _checked_format(output: Path, asked: str | None) -> str:
    """Returns the format of the output: that of its name, or for standard output the one asked for."""
    from omnijax.audio.formats import MEDIA_TYPES, file_format_of

    if asked and asked.lower() not in MEDIA_TYPES:
        raise InputError(f"--format must be one of {', '.join(MEDIA_TYPES)}, not {asked!r:.60}")
    file_format = (asked or "wav").lower() if output == _STANDARD_STREAM else file_format_of(output)
    if asked and asked.lower() != file_format:
        raise InputError(f"--format is for -o -; a file's format follows its name, such as speech.{asked.lower()}")
    return file_format


def _text(text: str | None, file: Path | None, encoding: str | None, shares_encoding: bool) -> str:
    """Returns the text to speak, from the argument, the file or standard input.

    With `shares_encoding`, `encoding` may have been named for another file, and is ignored if this one needs none.
    """
    from omnijax.text.files import is_plainly_unicode, read_bytes, read_text

    if file and text is not None:
        raise InputError("--file takes the place of the text; give one or the other")
    named = None if file == _STANDARD_STREAM else file
    if named or (text is None and sys.stdin is not None and not sys.stdin.isatty()):
        where = str(named or "standard input")
        with named.open("rb") if named else contextlib.nullcontext(sys.stdin.buffer) as source:
            data = read_bytes(source, where, _MAX_TEXT_MIB)
        text = read_text(data, where, None if shares_encoding and is_plainly_unicode(data) else encoding)
    if not (text and text.strip()):
        raise InputError(f"{named} is empty" if named else 'there is no text to speak; try: omnijax say "Hello."')
    return text
