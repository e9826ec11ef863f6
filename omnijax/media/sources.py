"""Gets a medium's bytes from wherever the caller has them, and holds the limits that every medium is kept to."""

import contextlib
import hashlib
import os
from collections.abc import Iterator
from typing import Any

import numpy as np

from omnijax.errors import InputError

MAX_FILE_BYTES = 512 << 20
MAX_IMAGE_PIXELS = 80_000_000
MAX_FRAME_PIXELS = 4096 * 4096
MAX_VIDEO_SECONDS = 300
MAX_VIDEO_FRAMES = 72_000  # in the file: those seconds at 240 frames a second
MAX_VIDEO_PIXELS = 40_000_000_000  # over all those frames: the same seconds of 1080p at 60 frames a second

Source = Any
"""A path, a file's bytes, an open binary file, or whatever NumPy can make an array of."""


@contextlib.contextmanager
def naming(name: str) -> Iterator[None]:
    """Makes an `InputError` in the block say which part of a request it is about."""
    try:
        yield
    except InputError as error:
        raise type(error)(f"{name}: {error}", name) from None


def is_file(source: Source) -> bool:
    """Tells whether the source is a file in some form, and not an array."""
    return isinstance(source, str | os.PathLike | bytes | bytearray) or hasattr(source, "read")


def read_file(source: Source) -> bytes:
    """Returns the content of a source that is a file."""
    if isinstance(source, str | os.PathLike):
        try:
            with open(os.path.expanduser(source), "rb") as file:
                _check_bytes(os.fstat(file.fileno()).st_size)
                return read_file(file)
        except InputError:
            raise
        except (OSError, ValueError) as error:
            reason = error.strerror if isinstance(error, OSError) else error
            raise InputError(f"{os.fspath(source)!r:.200}: {reason}") from None
    data = _rest_of(source) if hasattr(source, "read") else source
    if not isinstance(data, bytes | bytearray):
        raise InputError("the file must be open in binary mode")
    if not data:
        raise InputError("the file is empty")
    _check_bytes(len(data))
    return bytes(data)


def digest_of(content: bytes | np.ndarray) -> bytes:
    """Returns a digest of a file's bytes, or of an array with its shape."""
    if isinstance(content, bytes):
        return hashlib.sha256(content).digest()
    return f"{content.shape}".encode() + hashlib.sha256(np.ascontiguousarray(content).data).digest()


def check_pixels(height: int, width: int, most: int, what: str) -> None:
    """Raises unless a picture has between 1 and `most` pixels."""
    if not 0 < height * width <= most:
        raise InputError(f"{what} has {width} x {height} pixels, and may have from 1 to {most:,}")


def _rest_of(file: Any) -> Any:
    """Reads an open file and puts it back where it was, since a conversation's later turns read it again."""
    try:
        start = file.tell() if file.seekable() else None
        data = file.read(MAX_FILE_BYTES + 1)
        if start is not None:
            file.seek(start)
    except (OSError, ValueError) as error:
        raise InputError(f"the file cannot be read: {error}") from None
    return data


def _check_bytes(size: int) -> None:
    if size > MAX_FILE_BYTES:
        raise InputError(f"the file is larger than the limit of {MAX_FILE_BYTES >> 20} MiB")
