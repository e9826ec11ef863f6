"""Reads the file that `--pronunciations` names: a table of two columns, or JSON."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from omnijax.errors import InputError
from omnijax.options import is_text
from omnijax.text.files import tidied
from omnijax.text.tables import DELIMITERS, LINES_ABOVE_A_HEADER, Row, column_name, read_lines, table_rows

MAX_FILE_MIB = 4

_WORD_NAMES = {"word", "words", "phrase", "term", "text", "name", "grapheme", "written", "spelling", "original", "from"}
_RESPELLING_NAMES = {
    *("respelling", "pronunciation", "pronunciations", "pronounce", "replacement", "alias", "spoken", "reading"),
    *("say", "to", "say_as", "read_as", "pronounce_as", "spoken_as", "sounds_like"),
}

_Entry = tuple[str, Any, Any]  # where it stands, the word, and its respelling


def read_pronunciations(path: Path, encoding: str | None = None) -> dict[str, str]:
    """Returns the respelling of each word or phrase in a file. Raises `InputError` at the first entry that is bad."""
    lines = read_lines(path, encoding, MAX_FILE_MIB, unless_unicode=True)
    lines = ["" if line.startswith("```") else line for line in lines]  # A chat model puts a fence around JSON.
    first = next((line.strip() for line in lines if line.strip()), "")
    is_json = path.suffix.lower() == ".json" or first.startswith(("{", "[{", '[["')) or first == "["
    found: dict[str, str] = {}
    for where, *cells in _json_entries(lines, path) if is_json else _table_entries(lines, path):
        if not all(is_text(cell) and tidied(cell).strip() for cell in cells):
            raise InputError(f"{where}: it needs a word and its respelling, both as text, and has {cells!r:.100}")
        word, respelling = (" ".join(tidied(cell).split()) for cell in cells)
        if found.setdefault(word, respelling) != respelling:
            raise InputError(f"{where}: {word!r:.60} is already respelt as {found[word]!r:.60}; keep one of the two")
    if not found:
        raise InputError(f"{path} holds no pronunciations; each line needs a word and its respelling: SQL,sequel")
    return found


class _Object(list[tuple[str, Any]]):
    """Holds a JSON object as its pairs, so that a word that comes twice is seen."""


def _json_entries(lines: list[str], path: Path) -> Iterator[_Entry]:
    """Yields the entries of an object, or of a list of pairs or of objects whose keys are a table's column names."""
    try:
        value = json.loads("\n".join(lines), object_pairs_hook=_Object, strict=False)
    except json.JSONDecodeError as error:
        raise InputError(f"{path}, line {error.lineno}: not valid JSON ({error.msg} at column {error.colno})") from None
    except (ValueError, RecursionError):
        value = None
    if isinstance(value, _Object) and len(value) == 1 and isinstance(value[0][1], list):
        value = value[0][1]  # It is wrapped, as in a request: {"pronunciations": ...}.
    if not isinstance(value, list):
        raise InputError(f'{path} must hold one JSON object, such as {{"SQL": "sequel"}}')
    for number, item in enumerate(value, 1):
        where = f"{path}, entry {number}"
        if isinstance(item, _Object) and (columns := _named_columns([name for name, _ in item])):
            yield where, item[columns[0]][1], item[columns[1]][1]
        elif isinstance(item, tuple | list) and not isinstance(item, _Object) and len(item) == 2:
            yield where, item[0], item[1]
        else:
            raise InputError(f'{where}: it must be like ["SQL", "sequel"] or {{"word": "SQL", "respelling": "sequel"}}')


def _table_entries(lines: list[str], path: Path) -> Iterator[_Entry]:
    """Yields the entries of a table. Under a header it may have other columns, and above the header a title."""
    tables = {delimiter: list(table_rows(lines, delimiter)) for delimiter in (*DELIMITERS, "=")}
    for delimiter, rows in tables.items():
        for index, (_, header) in enumerate(rows[: LINES_ABOVE_A_HEADER + 1]):
            if columns := _named_columns(header):
                below = [row for row in rows[index:] if row[1] != header]
                return _entries(below, columns, len(header), delimiter, path)
    delimiter = max(tables, key=lambda mark: sum(len(list(filter(None, cells))) > 1 for _, cells in tables[mark]))
    margin = min((cells.index(next(filter(None, cells))) for _, cells in tables[delimiter]), default=0)
    return _entries(tables[delimiter], (margin, margin + 1), margin + 2, delimiter, path)


def _entries(rows: list[Row], columns: tuple[int, int], width: int, delimiter: str, path: Path) -> Iterator[_Entry]:
    for number, cells in rows:
        if len(cells) > width:
            raise InputError(
                f"{path}, line {number}: it has {len(cells)} fields, not {width}; put a text that holds {delimiter!r} "
                "in quotes, or name the columns in a first line, such as word,respelling,notes"
            )
        word, respelling = (cells[column] if column < len(cells) else "" for column in columns)
        yield f"{path}, line {number}", word, respelling.removeprefix(">") if delimiter == "=" else respelling


def _named_columns(header: list[str]) -> tuple[int, int] | None:
    """Returns the columns of the word and the respelling, or None unless the cells name both."""
    names = list(map(column_name, header))
    word, respelling = (
        [i for i, name in enumerate(names) if name in known] for known in (_WORD_NAMES, _RESPELLING_NAMES)
    )
    return (word[0], respelling[0]) if word and respelling else None
