"""Reads a JSONL manifest, a table or a folder of clips as records in the authors' format."""

import contextlib
import itertools
import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from omnijax.errors import InputError
from omnijax.text.tables import LINES_ABOVE_A_HEADER, column_name, read_lines, table_rows
from omnijax.training.clip_paths import CLIP_SUFFIXES
from omnijax.training.columns import SYNONYMS, find_columns

_TRANSCRIPT_SUFFIXES = (".txt", ".normalized.txt", ".lab")
_MANIFEST_NAMES = ("metadata.jsonl", "metadata.csv")
_JSON_START = re.compile(r'\s*(?:\[?\s*\{\s*"|\[\s*$)')
_ONE_OBJECT = "each line must be one JSON object"

_Record = dict[str, Any] | InputError


class Entry(NamedTuple):
    """Holds one record of a manifest, or the error from reading it."""

    where: str  # the file and line, for messages
    folder: Path  # where its relative paths start
    record: dict[str, Any] | InputError

    def fields(self) -> dict[str, Any]:
        """Returns the record, or raises the error from reading it."""
        if isinstance(self.record, InputError):
            raise self.record
        return self.record


def read_manifest(path: Path, encoding: str | None = None) -> Iterator[Entry]:
    """Yields the entries of a JSONL file, a table or a folder of clips, in order."""
    if path.is_dir():
        listed = next((path / name for name in _MANIFEST_NAMES if (path / name).is_file()), None)
        yield from read_manifest(listed, encoding) if listed else _folder_entries(path, encoding)
        return
    lines = read_lines(path, encoding)
    lines = _without_json_title(lines)
    first = next((line.strip() for line in lines if line.strip()), "")
    is_json = first.startswith(("{", "[{")) or first == "[" or path.suffix.lower() in (".jsonl", ".ndjson", ".json")
    for place, record in _json_records(lines) if is_json else _table_records(lines, path):
        yield Entry(f"{path}, {place}", path.parent, with_standard_keys(record) if isinstance(record, dict) else record)


def _without_json_title(lines: list[str]) -> list[str]:
    """Returns the lines with blank ones in place of a title that stands above records in JSON."""
    for index, line in enumerate(lines[: LINES_ABOVE_A_HEADER + 1]):
        if _JSON_START.match(line):
            return [""] * index + lines[index:]
        if re.search(r'[{}|\t]|":', line):  # It is a row of a table, or a damaged record.
            break
    return lines


def _folder_entries(folder: Path, encoding: str | None) -> Iterator[Entry]:
    """Yields an entry for each clip under `folder`, with the text of the transcript beside it."""
    files = [path for path in sorted(folder.rglob("*")) if path.is_file()]
    by_name = {(path.parent, path.name.lower()): path for path in files}
    for clip in files:
        name = clip.relative_to(folder)
        if clip.suffix.lower() not in CLIP_SUFFIXES or any(part.startswith(".") for part in name.parts):
            continue
        names = itertools.product((clip.stem.lower(), clip.name.lower()), _TRANSCRIPT_SUFFIXES)
        transcript = next(filter(None, (by_name.get((clip.parent, "".join(parts))) for parts in names)), None)
        try:
            if not transcript:
                raise InputError(f"it has no transcript, {clip.stem}.txt")
            text = " ".join(filter(None, map(str.strip, read_lines(transcript, encoding))))
            yield Entry(str(clip), folder, {"audio": name.as_posix(), "text": text})
        except InputError as error:
            yield Entry(str(clip), folder, error)


def _json_records(lines: list[str]) -> Iterator[tuple[str, _Record]]:
    """Yields the place and record of each line, or of each item if the whole file is one JSON list."""
    if next(filter(None, map(str.strip, lines)), "").startswith("["):
        with contextlib.suppress(ValueError, RecursionError):  # Its faults are then named line by line.
            for number, item in enumerate(json.loads("\n".join(lines), strict=False), 1):
                yield f"item {number}", item if isinstance(item, dict) else InputError("it must be a JSON object")
            return
    for number, line in enumerate(lines, 1):
        if not line.strip() or line.lstrip().startswith(("#", "//", "```")):
            continue
        try:
            record = json.loads(line.strip().removesuffix(","), strict=False)
            yield f"line {number}", record if isinstance(record, dict) else InputError(_ONE_OBJECT)
        except (ValueError, RecursionError) as error:
            reason = f"{error.msg} at column {error.colno}" if isinstance(error, json.JSONDecodeError) else error
            yield f"line {number}", InputError(f"{_ONE_OBJECT} ({reason})")


def _table_records(lines: list[str], path: Path) -> Iterator[tuple[str, _Record]]:
    delimiter, (header_line, header), names = find_columns(lines, path)
    header = list(map(column_name, header))
    for number, cells in table_rows(lines, delimiter):
        if number <= header_line or list(map(column_name, cells)) == header:
            continue
        if len(cells) > len(names):
            advice = f"put a text that holds {delimiter!r} in quotes"
            advice += "" if header else ", or name the columns in a first line"
            yield f"line {number}", InputError(f"it has {len(cells)} fields, not {len(names)}; {advice}")
        else:
            yield f"line {number}", {name: cell for name, cell in zip(names, cells, strict=False) if name and cell}


def with_standard_keys(record: dict[str, Any]) -> dict[str, Any]:
    """Returns the record with other tools' names for "audio" and "text", in any case, replaced by those two."""
    spelt = {column_name(name): name for name in record} | {name: name for name in record}
    found = {next((spelt[name] for name in names if name in spelt), key): key for key, names in SYNONYMS.items()}
    return {found.get(name, name): value for name, value in record.items()}
