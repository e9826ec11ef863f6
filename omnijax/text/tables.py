"""Reads the lists that people write and spreadsheets save: lines of text, and tables."""

import csv
import io
import itertools
import re
from collections.abc import Iterator
from pathlib import Path

from omnijax.errors import InputError
from omnijax.text.files import decode_text, is_plainly_unicode, read_bytes

DELIMITERS = "|\t;,"
LINES_ABOVE_A_HEADER = 10

Row = tuple[int, list[str]]
"""Holds a row's line number, from 1, and its cells."""

_LINES_IN_A_ROW = 10  # between bars or tabs
_NO_ROW = re.compile(r'#+( +[^\s=|,;].*)?|"?sep=.?"?|```\w*|(?=.*---)[-:|+ ]+', re.IGNORECASE)


def read_lines(
    path: Path, encoding: str | None = None, most_mib: int | None = None, *, unless_unicode: bool = False
) -> list[str]:
    """Returns every line of a file, blank ones too, without its ending. `decode_text` settles the encoding.

    With `unless_unicode`, `encoding` may have been named for another file, and is ignored if this one needs none.
    """
    try:
        with path.open("rb") as file:
            data = read_bytes(file, str(path), most_mib) if most_mib else file.read()
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from None
    encoding = None if unless_unicode and is_plainly_unicode(data) else encoding
    text = decode_text(data, str(path), encoding).removesuffix("\x1a")  # DOS ends a file with that.
    # Files joined end to end have a byte order mark at each join.
    return [line.removesuffix("\n").lstrip("\ufeff") for line in io.StringIO(text, newline=None)]


def table_rows(lines: list[str], delimiter: str) -> Iterator[Row]:
    """Yields each row that holds anything, with its cells stripped, less its empty last cells.

    A comment that begins with "# ", Excel's "sep=;" and Markdown's rules and fences are no rows.
    """
    index = 0
    while index < len(lines):
        if _NO_ROW.fullmatch(lines[index].strip()[:200]):
            index += 1
            continue
        span = range(index, len(lines) if delimiter in ",;" else min(index + _LINES_IN_A_ROW, len(lines)))
        source = (lines[i].strip(" ") + "\n" for i in span)
        reader = csv.reader(source, delimiter=delimiter, skipinitialspace=True, strict=True)
        try:
            cells, used = next(reader), reader.line_num
            # LJ Speech has quotes that never close, or that close in a later record.
            if delimiter not in ",;" and any("\n" in cell and delimiter in cell for cell in cells):
                raise csv.Error
        except csv.Error:  # The quotes are part of the text, or have spaces after them.
            cells, used = [_unquoted(cell.strip()) for cell in lines[index].split(delimiter)], 1
        if kept := list(itertools.dropwhile(lambda cell: not cell, map(str.strip, reversed(cells)))):
            yield index + 1, kept[::-1]
        index += used


def column_name(cell: str) -> str:
    """Returns a header's cell as a key: "File Name" becomes "file_name"."""
    return "_".join(cell.lower().replace("-", " ").strip("#*: ").split())


def _unquoted(cell: str) -> str:
    return cell[1:-1] if cell[:1] == cell[-1:] == '"' and cell.count('"') == 2 else cell
