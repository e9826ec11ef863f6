"""Finds the API key that a request offers: the one of `--api-key`, or one in a file that may change at any time."""

import contextvars
import hashlib
import logging
import re
import tomllib
from pathlib import Path
from typing import Annotated, NamedTuple

import pydantic

from omnijax.errors import InputError
from omnijax.text.files import decode_text

logger = logging.getLogger(__name__)

_NAME = re.compile(r"[A-Za-z0-9][A-Za-z0-9_.@-]{0,63}")
_MAX_FILE_BYTES = 1 << 20
_WANTED = {
    "key": 'it needs key = "...", in quotes and not empty',
    "max_streams": "max_streams must be a whole number, 1 or more",
    "may_change_voices": "may_change_voices must be true or false, without quotes",
}


class Key(NamedTuple):
    """Says who holds a key, and what it allows. The key of `--api-key` has no name and no limits."""

    digest: bytes
    name: str | None = None
    max_streams: int | None = None
    may_change_voices: bool = True


current_key: contextvars.ContextVar[Key | None] = contextvars.ContextVar("current_key", default=None)
"""Holds the key of the request that is being served."""


class _Entry(pydantic.BaseModel, extra="forbid", strict=True):
    key: Annotated[str, pydantic.StringConstraints(strip_whitespace=True, min_length=1)]
    max_streams: pydantic.PositiveInt | None = None
    may_change_voices: bool = True


class Keys:
    """Holds the keys that are valid now. While the file is missing or wrong, those that were read last stay valid."""

    def __init__(self, single: str | None, file: Path | None) -> None:
        self.required, self._file = bool(single or file), file
        self._single = Key(digest_of(single.strip().encode(errors="surrogateescape"))) if single else None
        self._version, self._named = self._file_version(), _read(file) if file else {}
        if file and not self._named:
            raise InputError(f'{file} holds no keys; each needs a line [NAME] and a line key = "..."')

    def find(self, digest: bytes) -> Key | None:
        """Returns the valid key with that digest. Comparing digests tells a caller nothing of a key by its timing."""
        if self._file and (version := self._file_version()) != self._version:
            self._version = version
            try:
                self._named = _read(self._file)
                level = logging.INFO if self._named else logging.WARNING
                logger.log(level, "%s now lets %d keys in", self._file, len(self._named))
            except InputError as error:
                # In an empty context, the line does not bear the name of the key whose request met the fault.
                contextvars.Context().run(logger.error, "The keys stay as they were: %s", error)
        return self._named.get(digest) or (self._single if self._single and digest == self._single.digest else None)

    def _file_version(self) -> tuple[int, ...] | None:
        try:
            status = self._file.stat() if self._file else None
            return (status.st_ino, status.st_size, status.st_ctime_ns) if status else None
        except OSError:
            return None


def digest_of(key: bytes) -> bytes:
    """Returns the digest by which a key is looked up."""
    return hashlib.sha256(key).digest()


def _read(file: Path) -> dict[bytes, Key]:
    """Returns a file's keys by digest. Its errors quote nothing of the file, since any part of it may be a key."""
    try:
        with file.open("rb") as opened:
            data = opened.read(_MAX_FILE_BYTES + 1)
        if len(data) > _MAX_FILE_BYTES:
            raise InputError(f"{file} is larger than {_MAX_FILE_BYTES >> 20} MiB")
        tables = tomllib.loads(decode_text(data, str(file)))
    except OSError as error:
        raise InputError(f"cannot read {file}: {error.strerror}") from None
    except tomllib.TOMLDecodeError as error:
        raise InputError(f"{file} is not valid TOML ({str(error).rpartition('(')[2]}") from None
    keys: dict[bytes, Key] = {}
    for number, (name, table) in enumerate(tables.items(), 1):
        try:
            entry = _Entry.model_validate(table)
        except pydantic.ValidationError as error:
            field = (error.errors()[-1]["loc"] or [""])[0]
            problem = _WANTED.get(str(field), f"it must be a line [NAME], and then only {', '.join(_WANTED)}")
            raise InputError(f"entry {number} of {file}: {problem}") from None
        if not _NAME.fullmatch(name):
            raise InputError(f"the name of entry {number} of {file} must be 1 to 64 letters, digits, or any of _.@-")
        if (digest := digest_of(entry.key.encode())) in keys:
            raise InputError(f"entry {number} of {file} has the key of an earlier one")
        keys[digest] = Key(digest, name, entry.max_streams, entry.may_change_voices)
    return keys
