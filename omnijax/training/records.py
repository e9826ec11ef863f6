"""Parses records, and writes the prepared format: the authors' JSONL with a version on each line."""

import contextlib
import json
import logging
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from omnijax.engine.codec import checked_codes
from omnijax.errors import InputError
from omnijax.models.interfaces import TalkerModel
from omnijax.options import Options, checked_options, is_text
from omnijax.speech.prompt import PromptBuilder
from omnijax.text.languages import language_name
from omnijax.text.tables import column_name
from omnijax.training.manifest import Entry, with_standard_keys

logger = logging.getLogger(__name__)

VERSION_KEY, FORMAT_VERSION = "omnijax_version", 1
TURNS_KEY = "conversations"

_FIELDS = {
    **{"instructions": "instruction", "duration_frames": "tokens"},
    **{name: name for name in ("language", "quality", "sound_event", "ambient_sound")},
}
"""Gives the record's key for each option of a prompt."""

_SPEECH_CODES, _SPEECH_CLIPS = ("audio_codes", "target_codes"), ("audio",)
_REFERENCE_CODES = ("reference_audio_codes", "ref_audio_codes", "reference_codes")
_REFERENCE_CLIPS = ("reference", "reference_audio", "ref_audio", "ref_wav")
_CODE_FILES = ("target_codes", "reference_codes")  # These name a .npy file of [Q, frames].
_ONCE_CARRIED = ("reference_codes", "ref_wav")  # A prepared line may have these from a release that ignored them.
_UNCUT_CODEBOOKS = 32  # The authors prepare a conversation with all of their codec's.
_MOST_CODES = 1 << 22

Sound = str | np.ndarray
"""Is a clip's path, or its codes [frames, Q]."""


class Said(NamedTuple):
    """Holds one utterance of a record."""

    role: str  # "user" or "assistant"
    text: str | None  # A sound effect may have none.
    speech: Sound


class Record(NamedTuple):
    """Holds one utterance or a conversation's turns, with the prompt's options and each speaker's reference."""

    turns: list[Said]
    options: Options
    references: list[Sound | None]

    @property
    def sounds(self) -> list[Sound]:
        """Returns the speech of every turn, and then the references."""
        return [*(turn.speech for turn in self.turns), *(sound for sound in self.references if sound is not None)]

    def with_sounds(self, change: Callable[[Sound], Sound]) -> "Record":
        """Returns a copy with each sound changed."""
        turns = [turn._replace(speech=change(turn.speech)) for turn in self.turns]
        return Record(turns, self.options, [None if sound is None else change(sound) for sound in self.references])


class RecordParser:
    """Parses records, and checks them against what one talker takes."""

    def __init__(self, talker: TalkerModel, prompts: PromptBuilder) -> None:
        self._prompts, self._codebooks, self._codebook_size = prompts, talker.num_codebooks, talker.codebook_size
        self._notices: set[str] = set()

    def parse(self, entry: Entry) -> Record:
        """Returns an entry's record. Raises `InputError` if the talker cannot be trained on it."""
        fields, prompts = entry.fields(), self._prompts
        if (version := fields.get(VERSION_KEY, FORMAT_VERSION)) != FORMAT_VERSION:
            is_newer = isinstance(version, int) and version > FORMAT_VERSION
            problem = "is newer than this omnijax reads; upgrade" if is_newer else "is none that omnijax ever wrote"
            raise InputError(f"its format, version {version!r:.20}, {problem}")
        turns = self._turns(entry) if is_conversation(fields) else [self._said("assistant", fields, entry)]
        ignored = _ONCE_CARRIED if VERSION_KEY in fields else ()
        key = _first_key(fields, *(key for key in _REFERENCE_CODES + _REFERENCE_CLIPS if key not in ignored))
        references = [self._sound(x, key, fields, entry) if x else None for x in _as_list(fields[key])] if key else []
        if (count := sum(sound is not None for sound in references)) > prompts.speakers:
            raise InputError(f"this model takes {prompts.speakers or 'no'} reference clips, and {key} has {count}")
        options = self._options(fields)
        if count and prompts.needs_transcript:
            options["ref_text"] = _text(fields, _first_key(fields, "ref_text") or "reference_text")
        return Record(turns, options, references)

    def _turns(self, entry: Entry) -> list[Said]:
        """Returns the turns of a conversation."""
        turns, written = [], entry.fields()[TURNS_KEY]
        if not isinstance(written, list) or not all(isinstance(turn, dict) for turn in written):
            raise InputError(f"{TURNS_KEY} must be a list of objects, each with a role, a text and a wav")
        for number, turn in enumerate(written, 1):
            try:
                if (role := column_name(str(turn.get("role")))) not in ("user", "assistant"):
                    raise InputError(f"its role must be user or assistant, not {turn.get('role')!r:.40}")
                turns.append(self._said(role, with_standard_keys(turn), entry))
            except InputError as error:
                raise InputError(f"turn {number}: {error}") from None
        if not any(turn.role == "assistant" for turn in turns):
            raise InputError("its conversation has no turn of the assistant's")
        if len(turns) > 1 and not self._prompts.converses:
            raise InputError(f"it has {len(turns)} turns, and this model is trained on single utterances")
        return turns

    def _said(self, role: str, fields: Mapping[str, Any], entry: Entry) -> Said:
        text = _text(fields, "text") if self._prompts.needs_text or str(fields.get("text") or "").strip() else None
        if not (key := _first_key(fields, *_SPEECH_CODES, *_SPEECH_CLIPS)):
            raise _missing("audio", fields)
        return Said(role, text, self._sound(fields[key], key, fields, entry))

    def _sound(self, value: Any, key: str, fields: Mapping[str, Any], entry: Entry) -> Sound:
        """Returns the path or the checked codes that `value`, which is under `key` in `fields`, holds."""
        if key in _CODE_FILES or not key.endswith("codes"):
            if not isinstance(value, str):
                raise InputError(f"{key} must be a path, not {value!r:.60}")
            if key not in _CODE_FILES:
                return value.strip()
            value = _read_codes(entry.folder / Path(value.strip().replace("\\", "/")).expanduser())
        count = self._codebooks
        is_uncut = is_conversation(entry.fields()) and _width(value) == _UNCUT_CODEBOOKS > count
        least = 1 if "num_codebooks" in self._prompts.takes else count
        try:
            widths = range(_UNCUT_CODEBOOKS, _UNCUT_CODEBOOKS + 1) if is_uncut else range(least, count + 1)
            codes = checked_codes(value, widths, self._codebook_size, key)[:, :count]
        except InputError as error:
            if key in without_codes(fields):
                raise
            advice = "They may be another codec's; `omnijax prepare --encode-again` makes them anew from the clips"
            raise InputError(f"{error}. {advice}", key) from None
        if codes.shape[1] < count:
            self._notice(f"Some codes have {codes.shape[1]} of the {count} codebooks. Are they of this model's codec?")
        return codes

    def _options(self, fields: Mapping[str, Any]) -> Options:
        """Returns a record's prompt fields as checked options. Those that serving would refuse are left out."""
        options: dict[str, Any] = {}
        for name, key in _FIELDS.items():
            if name in self._prompts.needs:
                _text(fields, key)
            if fields.get(key) in (None, ""):
                continue
            if name in self._prompts.takes:
                options[name] = fields[key]
            else:
                self._notice(f"This model's prompts have no {key}, so the records' is left out")
        if (frames := options.get("duration_frames")) is not None:
            options["duration_frames"] = _frame_count(frames)
        if isinstance(options.get("language"), str):
            # The server turns "en" into "English". A language that it does not know is being taught, and is kept.
            with contextlib.suppress(InputError):
                options["language"] = language_name(options["language"])
        return checked_options(options)

    def _notice(self, notice: str) -> None:
        """Logs a warning, unless it has been logged before."""
        if notice not in self._notices:
            self._notices.add(notice)
            logger.warning(notice)


def prepared_line(fields: Mapping[str, Any], record: Record) -> bytes:
    """Returns the JSONL line of a record whose sounds are all codes, with every field that it had."""
    speech = [{"audio_codes": np.asarray(turn.speech).tolist()} for turn in record.turns]
    references = [None if codes is None else np.asarray(codes).tolist() for codes in record.references]
    line = {VERSION_KEY: FORMAT_VERSION, **fields}
    if is_conversation(fields):
        line[TURNS_KEY] = [turn | codes for turn, codes in zip(fields[TURNS_KEY], speech, strict=True)]
    else:
        line |= speech[0]
    if any(references):
        is_one = is_conversation(fields) and len(references) == 1 and not fields.get("reference_audio_codes")
        line |= {"ref_audio_codes": references[0]} if is_one else {"reference_audio_codes": references}
    # A lone surrogate in a key that is only carried along goes back out as the JSON escape that it came from.
    return json.dumps(line, ensure_ascii=False, separators=(",", ":")).encode(errors="backslashreplace") + b"\n"


def without_codes(fields: Mapping[str, Any]) -> dict[str, Any]:
    """Returns a record or a turn as it was before it was prepared: less the codes whose clips it also names."""
    clips = dict.fromkeys(_SPEECH_CODES, _SPEECH_CLIPS) | dict.fromkeys(_REFERENCE_CODES, _REFERENCE_CLIPS)
    standard = with_standard_keys(dict(fields))
    kept = {key: value for key, value in fields.items() if not _first_key(standard, *clips.get(key, ()))}
    if kept.get(VERSION_KEY) == FORMAT_VERSION:
        del kept[VERSION_KEY]
    return kept


def is_conversation(fields: Mapping[str, Any]) -> bool:
    """Tells whether a record has turns in place of speech of its own."""
    return TURNS_KEY in fields and not _first_key(fields, *_SPEECH_CODES, *_SPEECH_CLIPS)


def is_prepared(path: Path) -> bool:
    """Tells whether a file begins as those do that `prepared_line` fills."""
    with path.open("rb") as file:
        return file.read(len(VERSION_KEY) + 3) == f'{{"{VERSION_KEY}"'.encode()


def _first_key(fields: Mapping[str, Any], *keys: str) -> str:
    """Returns the first of `keys` that has a value, or an empty string."""
    return next((key for key in keys if fields.get(key)), "")


def _text(fields: Mapping[str, Any], key: str) -> str:
    """Returns the text under `key`, and raises if there is none."""
    text = fields.get(key)
    if text is None or (isinstance(text, str) and not text.strip()):
        raise _missing(key, fields)
    if not isinstance(text, str) or not is_text(text):
        raise InputError(f"{key} must be a string of valid Unicode, not {text!r:.60}")
    return text


def _frame_count(value: Any) -> int:
    """Reads a record's `tokens`. A table gives it as text, and one with empty cells in that column as 25.0."""
    with contextlib.suppress(ValueError):
        if (number := float(str(value))).is_integer() and 0 <= number < 1e9:
            return int(number)
    raise InputError(f"tokens must be a whole number of frames, not {value!r:.60}")


def _read_codes(path: Path) -> np.ndarray:
    """Reads a .npy file of codes [Q, frames], and returns them as [frames, Q]."""
    try:
        codes = np.lib.format.open_memmap(path, mode="r")
    except (OSError, ValueError) as error:
        reason = error.strerror if isinstance(error, OSError) else "it is no .npy file of numbers"
        raise InputError(f"cannot read the codes in {str(path)!r:.200}: {reason}") from None
    if not 0 < codes.size <= _MOST_CODES:
        raise InputError(f"{path} must hold from 1 to {_MOST_CODES} codes, not {codes.size}")
    return np.array(codes.T)


def _width(codes: Any) -> int:
    """Returns how many codes the first frame has, or 0 if `codes` is no list of lists."""
    return len(codes[0]) if isinstance(codes, list) and isinstance(codes[0], list) else 0


def _missing(key: str, fields: Mapping[str, Any]) -> InputError:
    return InputError(f"it has no {key}: nothing is under `{key}`, and its keys are {', '.join(fields):.200}")


def _as_list(value: Any) -> list[Any]:
    """Returns references as a list, whether `value` is a list of them, one path or one reference's codes."""
    if not isinstance(value, list):
        return [value]
    first = value[0]
    return [value] if isinstance(first, list) and first and not isinstance(first[0], list) else value
