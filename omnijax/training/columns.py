"""Works out which columns of a manifest's table hold the clip and the text, and raises where that cannot be told."""

import difflib
import logging
import re
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple

from omnijax.errors import InputError
from omnijax.text.languages import language_name
from omnijax.text.tables import DELIMITERS, LINES_ABOVE_A_HEADER, Row, column_name, table_rows
from omnijax.training.clip_paths import names_clip

logger = logging.getLogger(__name__)

SYNONYMS = {
    "audio": (
        *("audio", "audio_path", "audio_file", "audio_filepath", "file_name", "filename", "file", "path", "wav"),
        *("wav_path", "wav_file", "wav_filename", "audio_filename", "file_path", "filepath", "clip"),
    ),
    "text": ("text", "transcript", "transcription", "sentence", "normalized_text", "text_normalized", "raw_text"),
}
"""Lists other tools' names for the two keys that every record needs. The first one present wins."""

_NEEDED = SYNONYMS | {"text": (*SYNONYMS["text"], "ambient_sound")}  # A sound effect has that in place of a text.
_SAMPLE_LINES = 100
_REFERENCE = re.compile("ref|prompt|speaker")
_UNSPACED = "\u0e00-\u0eff\u3040-\u30ff\u3400-\u9fff"  # Thai, Lao, Japanese and Chinese
_WORD = re.compile(rf"[{_UNSPACED}]|[^\W{_UNSPACED}]+")
_STOP = re.compile(r"[.!?…。！？؟।][\"'”’»」)]*$")
_PHONETIC_SIGN = re.compile("[ɐ-ɘɚ-˨]")  # The IPA's, but for ə, which is also a letter
_SYLLABLE = re.compile(r"[a-zA-Zü]+[0-6]|[A-Z]{1,2}|[b-hj-z]|[zcs]h")  # as in pinyin and ARPAbet


class Columns(NamedTuple):
    """Says how a table is read."""

    delimiter: str
    header: Row  # If there is none: the last line of the title or 0, and no cells.
    names: list[str]  # the key of each column, or "" for one that is left out


def find_columns(lines: list[str], path: Path) -> Columns:
    """Returns the columns of the table at `path`, from its header or else from what they hold."""
    sample = lines[: next((i for i, line in enumerate(lines) if line.strip()), 0) + _SAMPLE_LINES]
    tables = {delimiter: list(table_rows(sample, delimiter)) for delimiter in DELIMITERS}
    for delimiter, rows in tables.items():
        for header in rows[: LINES_ABOVE_A_HEADER + 1]:
            names = list(map(column_name, header[1]))
            if all(set(names) & set(known) for known in _NEEDED.values()):
                return Columns(delimiter, header, names)

    marks = [found[0] for line in sample if (found := re.search(r"[|\t]", line) or re.search(r"[;,]", line))]
    delimiter = max(DELIMITERS, key=marks.count)
    if not (rows := [row for row in tables[delimiter] if len(row[1]) > 1]):
        raise InputError(f"{path} holds no records; each line needs a clip and its text, as in 001.wav|Hello.")
    has_clip = [any(names_clip(cell, path.parent) for cell in cells) for _, cells in rows[: LINES_ABOVE_A_HEADER + 2]]
    first_record = has_clip.index(True) if any(has_clip) else 1
    if first_record and _is_header(rows[first_record - 1][1], above_a_clip=any(has_clip)):
        header, records = rows[first_record - 1], [cells for _, cells in rows[first_record:]]
        return Columns(delimiter, header, _completed_names(header, records, path))
    title = _title_end(tables[delimiter], lines, path) if any(has_clip) else 0
    records = [cells for number, cells in rows if number > title]
    return Columns(delimiter, (title, []), _guessed_names(records, delimiter, path))


def _title_end(rows: list[Row], lines: list[str], path: Path) -> int:
    """Returns the last line of the title of a table with no header, or 0.

    A title names no clip. Unlike a record whose clip is missing, it is one cell or has a blank line under it.
    """
    end = 0
    for number, cells in rows[:LINES_ABOVE_A_HEADER]:
        stands_apart = not "".join(lines[number : number + 1]).strip(DELIMITERS + " ") and not _STOP.search(cells[-1])
        if any(names_clip(cell, path.parent) for cell in cells) or not (sum(map(bool, cells)) == 1 or stands_apart):
            break
        logger.info("%s, line %d names no clip, so it is skipped as a title", path, end := number)
    return end


def _is_header(cells: list[str], *, above_a_clip: bool) -> bool:
    """Tells a header from a record whose clip is missing."""
    if {*map(column_name, cells)} & {*SYNONYMS["audio"], *SYNONYMS["text"]}:
        return True
    return above_a_clip and not any(_STOP.search(cell) or re.search(r"\d\d", cell) for cell in cells)


def _completed_names(header: Row, records: list[list[str]], path: Path) -> list[str]:
    """Returns a header's names. If it has none that is known for the clip, the one column of clips is taken."""
    names = list(map(column_name, header[1]))
    if not set(names) & set(SYNONYMS["audio"]):
        clips = [i for i in _clip_columns(records, len(names), path) if not _REFERENCE.search(names[i])]
        if len(clips) == 1:
            names[clips[0]] = "audio"
    roles = {"audio": "clip", "text": "text"}
    if advice := [f"the {roles[key]}'s column `{key}`" for key in roles if not set(names) & set(_NEEDED[key])]:
        quoted = ", ".join(f"{cell!r:.40}" for cell in header[1][:20])
        raise InputError(f"{path}, line {header[0]}: the header has {quoted}; call {' and '.join(advice)}")
    return names


def _guessed_names(records: list[list[str]], delimiter: str, path: Path) -> list[str]:
    """Returns names for a table with no header. Between bars or tabs it may have more than a clip and a text."""
    widths = [len(cells) for cells in records]
    margin = min(cells.index(next(filter(None, cells))) for cells in records)
    width = margin + 2 if delimiter in ",;" else max(widths, key=widths.count)  # A comma may be part of the text.
    records = [cells for cells in records if len(cells) == width] or records
    clips = _clip_columns(records, width, path) or [margin]
    others = {i: _column(records, i) for i in range(margin, width) if i not in clips}
    if len(others) > 1:
        others = {i: cells for i, cells in others.items() if not _mostly(_is_number_or_language, cells)}
    if (text := _text_column(others)) is None or len(clips) > 1:
        unclear = "clip" if len(clips) > 1 else "text"
        raise InputError(
            f"{path} names no columns, and which of them is the {unclear} cannot be told; add a header as the first "
            f"line that calls the clip's `audio` and the text's `text`, such as audio{delimiter}speaker{delimiter}text"
        )
    if width > margin + 2:
        logger.info("%s names no columns, so the text is taken from column %d: %.60r", path, text + 1, others[text][0])
    return [{clips[0]: "audio", text: "text"}.get(i, "") for i in range(width)]


def _text_column(columns: dict[int, list[str]]) -> int | None:
    """Returns the one column of sentences, or the last of several forms of them as in LJ Speech, or else None."""
    if len(columns) == 1:
        return next(iter(columns))
    worded = [i for i, cells in columns.items() if not _are_labels(cells) and not _mostly(_is_phonemes, cells)]
    if worded and _mostly(_is_sentence, last := columns[worded[-1]]):
        return worded[-1] if all(_mostly(_say_the_same, columns[i], last) for i in worded) else None
    return None


def _clip_columns(records: list[list[str]], width: int, path: Path) -> list[int]:
    return [i for i in range(width) if _mostly(lambda cell: names_clip(cell, path.parent), _column(records, i))]


def _column(records: list[list[str]], index: int) -> list[str]:
    return [cells[index] if index < len(cells) else "" for cells in records]


def _mostly(test: Callable[..., object], *columns: Sequence[str]) -> bool:
    return 2 * sum(bool(test(*cells)) for cells in zip(*columns, strict=True)) >= max(len(columns[0]), 1)


def _is_number_or_language(cell: str) -> bool:
    try:
        return bool(re.fullmatch(r"[\d.,:]*", cell) or (" " not in cell and language_name(cell)))
    except InputError:
        return False


def _are_labels(cells: list[str]) -> bool:
    """Tells whether a column holds names, such as speakers': they have no full stop, and repeat or are one word."""
    is_identifier = re.compile(r"[\w./-]*", re.ASCII).fullmatch
    return not _mostly(_STOP.search, cells) and (2 * len(set(cells)) <= len(cells) or all(map(is_identifier, cells)))


def _is_phonemes(cell: str) -> bool:
    words = _WORD.findall(cell)
    return bool(_PHONETIC_SIGN.search(cell)) or 2 * sum(bool(_SYLLABLE.fullmatch(word)) for word in words) > len(words)


def _is_sentence(cell: str) -> bool:
    return bool(_STOP.search(cell)) or len(_WORD.findall(cell)) > 3


def _say_the_same(one: str, other: str) -> bool:
    words, other_words = (_WORD.findall(cell[:500].lower()) for cell in (one, other))
    return difflib.SequenceMatcher(None, words, other_words).ratio() >= 0.5
