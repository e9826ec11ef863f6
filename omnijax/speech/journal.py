"""Keeps the finished requests of a long text in a file, so that a later run need not speak them again.

The file is a series of blocks, each a length (uint64), a CRC-32 (uint32), a line of JSON, and any arrays in the
safetensors layout. The first block holds the version and the seed, and each of the others one request's outcome.
Blocks are only appended, so a kill or a full disk can spoil only the last, which is then dropped.
"""

import contextlib
import glob
import hashlib
import json
import os
import struct
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import safetensors.numpy

from omnijax.engine.request import GeneratorResult
from omnijax.errors import InputError
from omnijax.files import locked, naming

VERSION = 1
SUFFIX = ".unfinished"

_PREFIX = struct.Struct("<QI")
_DIGEST_CHARS = 16
_LONGEST_NAME_BYTES = 200


class Outcome(NamedTuple):
    """Holds what one request came to."""

    request: str  # its digest
    result: GeneratorResult
    audio: np.ndarray  # int16 [samples, channels]


class Journal:
    """Gives back the outcomes that a file holds, in order, and appends new ones.

    `seed` is that of the run which began the file, and `pieces` is how many pieces of its text have been kept.
    """

    def __init__(self, path: Path, seed: int) -> None:
        self.path, self.seed, self.pieces = path, seed, 0
        self._read_to = self._end = 0
        if header := self._block_at(0):
            if header[0]["version"] > VERSION:
                raise InputError(f"{path} was left by a newer omnijax; upgrade to go on from it, or delete it")
            self.seed, self._read_to, self._end = header[0]["seed"], header[2], header[2]
            while block := self._block_at(self._end):
                self.pieces, self._end = block[0]["pieces"], block[2]
        os.truncate(path, self._end)

    def take(self, request: str) -> Outcome | None:
        """Returns the next outcome if it is that of `request`. If it is another's, all that is left is dropped."""
        if self._read_to >= self._end:
            return None
        if not (block := self._block_at(self._read_to)) or block[0]["request"] != request:
            os.truncate(self.path, self._read_to)
            self._end = self._read_to
            return None
        fields, arrays, self._read_to = block[0], safetensors.numpy.load(block[1]), block[2]
        result = GeneratorResult(arrays["frames"], fields["finish_reason"], arrays["drawn"], fields["looped"])
        return Outcome(request, result, arrays["audio"])

    def add(self, outcome: Outcome, pieces: int) -> None:
        """Appends an outcome, and notes that `pieces` pieces of the text have been spoken."""
        request, result, audio = outcome
        fields = {"request": request, "finish_reason": result.finish_reason, "looped": bool(result.looped)}
        arrays = {"frames": result.frames, "drawn": result.drawn, "audio": audio}
        packed = safetensors.numpy.save({name: np.ascontiguousarray(array) for name, array in arrays.items()})
        with naming(self.path), self.path.open("ab") as file:
            if not file.tell():
                file.write(_block({"version": VERSION, "seed": self.seed}))
            file.write(_block({**fields, "pieces": pieces}, packed))
        self.pieces = pieces

    def _block_at(self, offset: int) -> tuple[dict[str, Any], bytes, int] | None:
        """Returns a block's fields, its packed arrays and its end, or None if no whole and sound block is there."""
        with self.path.open("rb") as file:
            file.seek(offset)
            length, checksum = _PREFIX.unpack(file.read(_PREFIX.size).ljust(_PREFIX.size, b"\0"))
            end = offset + _PREFIX.size + length
            if not length or end > os.fstat(file.fileno()).st_size or zlib.crc32(data := file.read(length)) != checksum:
                return None
        line, _, packed = data.partition(b"\n")
        return json.loads(line), packed, end


def journal_path(output: Path, work: object) -> Path:
    """Returns where the journal for `output` lies. `work` is plain data and arrays: all that decides the speech."""
    described = json.dumps(work, sort_keys=True, default=_plain).encode()
    return output.with_name(f"{_stem(output)}.{hashlib.sha256(described).hexdigest()[:_DIGEST_CHARS]}{SUFFIX}")


def journals_beside(output: Path) -> list[Path]:
    """Returns the journals of every run for `output`, whatever its text, model and options."""
    return sorted(output.parent.glob(f"{glob.escape(_stem(output))}.{'[0-9a-f]' * _DIGEST_CHARS}{SUFFIX}"))


@contextlib.contextmanager
def opened_journal(path: Path, seed: int) -> Iterator[Journal]:
    """Yields the journal at `path`, which no other run may use meanwhile. One that is left empty is removed."""
    path.touch()
    with contextlib.ExitStack() as stack:
        try:
            stack.enter_context(locked(path))
        except BlockingIOError:
            raise InputError(f"another run is already speaking this text, and keeps its work in {path}") from None
        except OSError:  # This file system has no locks.
            pass
        journal = Journal(path, seed)
        try:
            yield journal
        finally:
            if not journal.pieces:
                path.unlink(missing_ok=True)


def remove_idle_journal(path: Path) -> None:
    """Removes a journal, unless a run is using it."""
    with contextlib.suppress(OSError), locked(path):
        path.unlink()


def _block(fields: dict[str, Any], packed: bytes = b"") -> bytes:
    data = json.dumps(fields).encode() + b"\n" + packed
    return _PREFIX.pack(len(data), zlib.crc32(data)) + data


def _stem(output: Path) -> str:
    name = os.fsencode(output.name)
    return output.name if len(name) <= _LONGEST_NAME_BYTES else f"{output.name[:40]}-{zlib.crc32(name):08x}"


def _plain(value: Any) -> Any:
    return dict(value) if hasattr(value, "keys") else np.asarray(value).tolist()
