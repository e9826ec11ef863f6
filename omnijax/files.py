"""Writes a file or a folder so that a failure, a kill or a power cut leaves what was there before."""

import contextlib
import errno
import glob
import os
import shutil
import sys
import tempfile
import uuid
from collections.abc import Iterator
from pathlib import Path
from typing import IO

PARTIAL_SUFFIX = ".partial"

_NO_ROOM = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)


@contextlib.contextmanager
def replacing(path: str | os.PathLike[str], *, only_if_absent: bool = False) -> Iterator[IO[bytes]]:
    """Yields a seekable file that takes `path`'s place when the block ends without an error.

    A symbolic link is written through. With `only_if_absent`, a file that is already there is kept.
    """
    if Path(path).exists() and not Path(path).is_file():  # A pipe or a device cannot be replaced.
        with naming(path), tempfile.TemporaryFile() as file, open(path, "wb") as device:
            yield file
            file.seek(0)
            shutil.copyfileobj(file, device)
        return
    target = Path(os.path.realpath(path))
    with naming(path), scratch(target.parent, target.name, PARTIAL_SUFFIX) as partial:
        with open(partial, "wb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        if only_if_absent:
            _link_if_absent(partial, target)
        else:
            os.replace(partial, target)
        sync(target.parent)


@contextlib.contextmanager
def scratch(folder: Path, name: str, suffix: str, *, is_folder: bool = False) -> Iterator[Path]:
    """Yields an empty, hidden file or folder, and removes it afterwards unless it has been moved.

    It is locked meanwhile. So those of the same name that are not locked were left by a kill, and are removed first.
    """
    stem = f".{name[:50]}."
    for path in folder.glob(f"{glob.escape(stem)}????????{suffix}"):
        with contextlib.suppress(OSError), locked(path):
            _remove(path)
    with contextlib.ExitStack() as stack:
        while True:
            path = folder / f"{stem}{uuid.uuid4().hex[:8]}{suffix}"
            path.mkdir(parents=True) if is_folder else path.touch(exist_ok=False)
            stack.callback(_remove, path)
            try:
                stack.enter_context(locked(path))
            except (BlockingIOError, FileNotFoundError):  # Another writer took it for abandoned.
                continue
            except OSError:  # This file system has no locks, so nothing on it is ever taken for abandoned.
                pass
            if path.exists():
                break
        yield path


def sync(*paths: Path) -> None:
    """Waits until files and folders are on the disk, as far as their file system can promise that."""
    for path in paths:
        with contextlib.suppress(PermissionError), _opened(path) as descriptor:
            try:
                os.fsync(descriptor)
            except OSError as error:
                if error.errno not in (errno.EINVAL, errno.ENOTSUP, errno.EBADF):
                    raise


def system_cause(error: BaseException | None) -> str | None:
    """Returns the system's words for a full disk or a refused file, if one lies behind a library's error."""
    while error is not None:
        for number in (*_NO_ROOM, errno.EACCES, errno.EROFS, errno.EIO, errno.EMFILE):
            if os.strerror(number) in str(error):
                return os.strerror(number)
        error = error.__cause__ or error.__context__
    return None


@contextlib.contextmanager
def naming(path: str | os.PathLike[str]) -> Iterator[None]:
    """Puts `path` into an error that is about its partial file, or about a full disk and no file at all."""
    try:
        yield
    except OSError as error:
        if str(error.filename).endswith(PARTIAL_SUFFIX) or (error.errno in _NO_ROOM and not error.filename):
            raise OSError(error.errno, error.strerror, os.fspath(path)) from None
        raise


@contextlib.contextmanager
def _opened(path: Path) -> Iterator[int]:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        yield descriptor
    finally:
        os.close(descriptor)


@contextlib.contextmanager
def locked(path: Path) -> Iterator[None]:
    """Holds a file's lock. Raises `BlockingIOError` if it is taken, and another `OSError` where there are none."""
    if sys.platform == "win32":
        raise OSError(errno.ENOTSUP, "Windows cannot move a file that is held open")
    import fcntl

    with _opened(path) as descriptor:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        yield


def _remove(path: Path) -> None:
    with contextlib.suppress(OSError):
        shutil.rmtree(path) if path.is_dir() else path.unlink()


def _link_if_absent(source: Path, target: Path) -> None:
    try:
        os.link(source, target)
    except OSError:  # It exists, or this file system has no links.
        if not target.exists():
            os.replace(source, target)
