"""Parses records, and writes the prepared format: the authors' JSONL with a version on each line."""

import contextlib
import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from omnijax.engine.codec import checked_codes
from omnijax.errors import InputError
from omnijax.options import Options, checked_options, is_text
from omnijax.text.languages import language_name

VERSION_KEY, FORMAT_VERSION = "omnijax_version", 1

_OPTION_NAMES = {"instruction": "instructions", "tokens": "duration_frames"}
_FIELDS = ("language", "instruction", "tokens", "quality", "sound_event", "ambient_sound")
_REFERENCE_KEYS = ("reference_audio_codes", "ref_audio_codes", "reference", "reference_audio", "ref_audio")

Sound = str | np.ndarray
"""Is a clip's path, or its codes [frames, Q]."""


class Record(NamedTuple):
    """Holds one utterance: its text, options, speech and references."""

    text: str
    options: Options
    speech: Sound
    references: list[Sound]


def parse_record(fields: Mapping[str, Any], num_codebooks: int, codebook_size: int) -> Record:
    """Parses a record of a manifest, and checks its codes against a talker's sizes."""
    if (version := fields.get(VERSION_KEY, FORMAT_VERSION)) != FORMAT_VERSION:
        is_newer = isinstance(version, int) and version > FORMAT_VERSION
        problem = "is newer than this omnijax reads; upgrade" if is_newer else "is none that omnijax ever wrote"
        raise InputError(f"its format, version {version!r:.20}, {problem}")
    text = fields.get("text")
    if text is None or (isinstance(text, str) and not text.strip()):
        raise _missing("text", fields)
    if not isinstance(text, str) or not is_text(text):
        raise InputError(f"text must be a string of valid Unicode, not {text!r:.60}")

    def sound(value: Any, key: str) -> Sound:
        if not key.endswith("codes"):
            if not isinstance(value, str):
                raise InputError(f"{key} must be a path, not {value!r:.60}")
            return value.strip()
        try:
            return checked_codes(value, range(num_codebooks, num_codebooks + 1), codebook_size, key)
        except InputError as error:
            if key in without_codes(fields):
                raise
            advice = "They may be another codec's; `omnijax prepare --encode-again` makes them anew from the clips"
            raise InputError(f"{error}. {advice}", key) from None

    if not (speech_key := next((key for key in ("audio_codes", "audio") if fields.get(key)), None)):
        raise _missing("audio", fields)
    key = next((key for key in _REFERENCE_KEYS if fields.get(key)), "")
    references = [sound(value, key) for value in _as_list(fields[key]) if value] if key else []
    return Record(text, _options(fields), sound(fields[speech_key], speech_key), references)


def prepared_line(fields: Mapping[str, Any], speech: np.ndarray, references: list[np.ndarray]) -> bytes:
    """Returns the JSONL line of a record, with its codes and every field that it had."""
    record = {VERSION_KEY: FORMAT_VERSION, **fields, "audio_codes": speech.tolist()}
    if references:
        record["reference_audio_codes"] = [codes.tolist() for codes in references]
    # A lone surrogate in a key that is only carried along goes back out as the JSON escape that it came from.
    return json.dumps(record, ensure_ascii=False, separators=(",", ":")).encode(errors="backslashreplace") + b"\n"


def without_codes(fields: Mapping[str, Any]) -> dict[str, Any]:
    """Returns a record less the codes whose clips it also names."""
    clips = {"audio_codes": ("audio",), **dict.fromkeys(_REFERENCE_KEYS[:2], _REFERENCE_KEYS[2:])}
    return {key: value for key, value in fields.items() if not any(map(fields.get, clips.get(key, ())))}


def is_prepared(path: Path) -> bool:
    """Tells whether a file begins as those do that `prepared_line` fills."""
    with path.open("rb") as file:
        return file.read(len(VERSION_KEY) + 3) == f'{{"{VERSION_KEY}"'.encode()


def _missing(key: str, fields: Mapping[str, Any]) -> InputError:
    return InputError(f"it has no {key}: nothing is under `{key}`, and its keys are {', '.join(fields):.200}")


def _as_list(value: Any) -> list[Any]:
    """Returns references as a list, whether `value` is a list of them, one path or one reference's codes."""
    if not isinstance(value, list):
        return [value]
    first = value[0]
    return [value] if isinstance(first, list) and first and not isinstance(first[0], list) else value


def _options(fields: Mapping[str, Any]) -> Options:
    """Returns a record's prompt fields as checked options."""
    options: dict[str, Any] = {name: fields[name] for name in _FIELDS if fields.get(name) not in (None, "")}
    if "tokens" in options:
        # A table gives it as text, and one with empty cells in that column as 25.0.
        if not (digits := str(options["tokens"]).strip().removesuffix(".0")).isdecimal() or len(digits) > 9:
            raise InputError(f"tokens must be a whole number of frames, not {options['tokens']!r:.60}")
        options["tokens"] = int(digits)
    if isinstance(options.get("language"), str):
        # The server turns "en" into "English". A language that it does not know is being taught, and stays as it is.
        with contextlib.suppress(InputError):
            options["language"] = language_name(options["language"])
    return checked_options({_OPTION_NAMES.get(name, name): value for name, value in options.items()})
