"""Defines `omnijax eval`, which measures word error."""

import json
import os
import sys
from pathlib import Path
from typing import Annotated

import typer

from omnijax.cli.flags import Codec, Dtype, Model
from omnijax.cli.support import progress_shown
from omnijax.errors import InputError, OmnijaxError


def eval(
    sentences: Annotated[Path, typer.Argument(help="A sentence on each line, or a Seed-TTS meta file.")],
    model: Model = None,
    url: Annotated[str | None, typer.Option(help="A running server. -m is then the name that it is asked for.")] = None,
    api_key: Annotated[str | None, typer.Option(help="Sent to --url as a bearer token.")] = None,
    voice: Annotated[str | None, typer.Option(help="For sentences that have no reference.")] = None,
    language: Annotated[str | None, typer.Option(help="For the prompt and for Whisper: a name or ISO code.")] = None,
    continuation: Annotated[
        bool, typer.Option(help="Sends a reference's transcript, so that the model continues it.")
    ] = True,
    seed: Annotated[int, typer.Option(min=0, max=2**62, help="Of the first sentence; the next has one more.")] = 0,
    limit: Annotated[int | None, typer.Option(min=1, help="Takes only the first sentences.")] = None,
    whisper: Annotated[str, typer.Option(help="An alias, a hub id or a folder.")] = "openai/whisper-base",
    max_word_error: Annotated[float | None, typer.Option(min=0, help="Fails above this, such as 0.08.")] = None,
    json_path: Annotated[Path | None, typer.Option("--json", help="A new file for every sentence's result.")] = None,
    encoding: Annotated[str | None, typer.Option(help="The file's encoding, such as gbk or utf-16-le.")] = None,
    codec: Codec = None,
    dtype: Dtype = None,
) -> None:
    """Measure word error with Whisper."""
    from omnijax.evaluation import scoring, speaking
    from omnijax.evaluation.sentences import read_sentences
    from omnijax.text.languages import language_name

    if url and (codec or dtype):
        raise InputError("--codec and --dtype belong to a model, and cannot go with --url")
    if json_path and (json_path.exists() or not os.access(json_path.parent, os.W_OK)):
        raise InputError(f"cannot write {json_path}: it must be a new file in a folder that exists and is writable")
    items, language = read_sentences(sentences, encoding)[:limit], language_name(language)
    speak = speaking.server_speaker(url, api_key, model) if url else speaking.model_speaker(model, codec, dtype)
    from omnijax.evaluation.whisper import Whisper

    listener, scores = Whisper(whisper), []
    spoken = speaking.speak_all(speak, items, seed=seed, voice=voice, language=language, continuation=continuation)
    with progress_shown("Scoring") as show:
        for score in scoring.score_all(listener, items, spoken, language):
            scores.append(score)
            show(len(scores), len(items))

    word_error = scoring.word_error(scores)
    if json_path:
        results = {"version": 1, "whisper": whisper, "word_error": word_error, "sentences": [vars(s) for s in scores]}
        with json_path.open("x", encoding="utf-8") as file:
            file.write(json.dumps(results, indent=1, ensure_ascii=False) + "\n")
    charset = sys.stdout.encoding or "utf-8"  # A console that lacks a script shows escapes.
    print(scoring.report(scores).encode(charset, "backslashreplace").decode(charset))
    if failed := sum(score.failure is not None for score in scores):
        raise OmnijaxError(f"{failed} of the sentences could not be spoken, and count as wholly wrong")
    if max_word_error is not None and word_error > max_word_error:
        raise OmnijaxError(f"the word error is above {max_word_error:.1%}")
