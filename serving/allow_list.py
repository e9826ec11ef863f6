"""Opens the files and URLs that the operator has allowed `ref_audio` to name, and nothing else."""

import contextlib
import http.client
import os
import socket
import stat
import threading
import time
import urllib.parse
import urllib.request
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

from omnijax.errors import InputError
from omnijax.serving import limits

_PORTS = {"http": 80, "https": 443}


class _Address(NamedTuple):
    scheme: str
    host: str
    port: int
    path: str
    query: str


class AllowList:
    """Reads reference clips from the folders in `paths` and the addresses in `urls`, and refuses any other.

    `urls` holds hosts, with a port if it is not the usual one, and URLs under which everything is allowed.
    """

    def __init__(self, paths: Iterable[str | os.PathLike[str]] = (), urls: Iterable[str] = ()) -> None:
        self._folders = [Path(os.path.realpath(os.path.expanduser(path))) for path in paths]
        for folder in self._folders:
            if not folder.is_dir():
                raise InputError(f"--allow-path {folder} is not a folder")
        self._prefixes = []
        for entry in urls:
            for url in [entry] if "://" in entry else [f"{scheme}://{entry}" for scheme in _PORTS]:
                if (prefix := _split_url(url)) is None or "*" in entry:
                    raise InputError(f"--allow-url {entry!r} is neither a host nor an http or https URL")
                self._prefixes.append(prefix)

    def read(self, location: str) -> bytes:
        """Returns the bytes at a URL, a file: URI or an absolute path. Raises `InputError` unless it is allowed."""
        if len(location) > limits.LOCATION_CHARS:
            wanted = (
                f"a data URL (data:audio/wav;base64,...), or a path or URL of up to {limits.LOCATION_CHARS} characters"
            )
            raise _ref_audio_error(f"ref_audio must be {wanted}")
        if location[:8].lower().startswith(("http://", "https://")):
            return self._fetch(location)
        if location[:5].lower() == "file:":
            location = urllib.request.url2pathname(location[5:].removeprefix("//localhost").removeprefix("//"))
        return self._read_file(location)

    def _read_file(self, name: str) -> bytes:
        # The refusal is the same whether or not the file exists.
        refusal = _ref_audio_error(
            "ref_audio must be a data URL (data:audio/wav;base64,<the file in base64>), "
            "or the absolute path of a file in a folder that the server allows with --allow-path"
        )
        try:
            if not (self._folders and os.path.isabs(name) and self._allows_path(path := os.path.realpath(name))):
                raise refusal
            # Without O_NONBLOCK, opening a pipe would wait for a writer.
            with open(path, "rb", opener=lambda p, flags: os.open(p, flags | os.O_NOFOLLOW | os.O_NONBLOCK)) as file:
                # A folder on the way may have become a link since the check.
                if os.path.exists(link := f"/proc/self/fd/{file.fileno()}") and not self._allows_path(
                    os.readlink(link)
                ):
                    raise refusal
                if not stat.S_ISREG((status := os.fstat(file.fileno())).st_mode):
                    raise OSError(0, "it is not a plain file")
                _check_size(status.st_size)
                return file.read(limits.FETCH_BYTES)
        except InputError:
            raise
        except ValueError:
            raise refusal from None
        except OSError as error:
            raise _ref_audio_error(f"cannot read {name!r:.200}: {error.strerror}") from None

    def _allows_path(self, real_path: str) -> bool:
        return any(Path(real_path).is_relative_to(folder) for folder in self._folders)

    def _allows_url(self, address: _Address) -> bool:
        return any(
            address[:3] == prefix[:3] and f"{address.path}/".startswith(prefix.path.rstrip("/") + "/")
            for prefix in self._prefixes
        )

    def _fetch(self, url: str) -> bytes:
        deadline, asked = time.monotonic() + limits.FETCH_S, url
        for redirects in range(limits.REDIRECTS + 1):
            if (address := _split_url(url)) is None or not self._allows_url(address):
                subject = "redirects to an address that is" if redirects else "is"
                raise _ref_audio_error(
                    f"{asked!r:.200} {subject} not allowed by --allow-url; send the file as a data URL"
                )
            try:
                if isinstance(reply := _http_get(address, deadline), bytes):
                    return reply
                url = urllib.parse.urljoin(url, reply)
            except (OSError, http.client.HTTPException, ValueError) as error:
                raise _ref_audio_error(f"cannot fetch {asked!r:.200}: {error!s:.200}") from None
        raise _ref_audio_error(f"{asked!r:.200} redirects more than {limits.REDIRECTS} times")


def _split_url(url: str) -> _Address | None:
    """Splits an http or https URL. Returns None for any other, or one whose meaning two programs might disagree on."""
    try:
        parts = urllib.parse.urlsplit(url)
        port = parts.port or _PORTS[parts.scheme]
        path, query = (urllib.parse.quote(text, "%/:=&?+,;@!$'()*") for text in (parts.path, parts.query))
    except (ValueError, KeyError):
        return None
    plain = urllib.parse.unquote(urllib.parse.unquote(path)).replace("\\", "/").replace(";", "/")
    if not parts.hostname or "@" in parts.netloc or ".." in plain.split("/"):
        return None
    return _Address(parts.scheme, parts.hostname, port, path or "/", query)


def _http_get(address: _Address, deadline: float) -> bytes | str:
    """Fetches an address, and returns the body as bytes, or the target of a redirect as a string."""
    kind = http.client.HTTPSConnection if address.scheme == "https" else http.client.HTTPConnection
    with contextlib.closing(kind(address.host, address.port, timeout=max(deadline - time.monotonic(), 0.01))) as link:
        link.connect()
        with _cut_off_at(deadline, link.sock):
            target = address.path + "?" * bool(address.query) + address.query
            link.request("GET", target, headers={"User-Agent": "omnijax"})
            with link.getresponse() as reply:
                return _body_or_redirect(reply)


def _body_or_redirect(reply: http.client.HTTPResponse) -> bytes | str:
    if reply.status in (301, 302, 303, 307, 308):
        return reply.getheader("Location", "")
    if reply.status != 200:
        raise OSError(f"it answered {reply.status}")
    _check_size(reply.length or 0)
    body = bytearray()
    while piece := reply.read1(1 << 20):
        body += piece
        _check_size(len(body))
    if reply.length:
        raise OSError("its reply was cut short")
    return bytes(body)


@contextlib.contextmanager
def _cut_off_at(deadline: float, connection: socket.socket) -> Iterator[None]:
    """Ends a connection at the deadline, and then raises. A socket's own timeout starts again with every byte."""
    with socket.fromfd(connection.fileno(), connection.family, connection.type) as plain:

        def cut() -> None:
            with contextlib.suppress(OSError):
                plain.shutdown(socket.SHUT_RDWR)

        (timer := threading.Timer(deadline - time.monotonic(), cut)).start()
        try:
            yield
        finally:
            timer.cancel()
            timer.join()
            if time.monotonic() >= deadline:
                raise TimeoutError(f"it timed out after {limits.FETCH_S} s")


def _check_size(size: int) -> None:
    if size > limits.FETCH_BYTES:
        raise _ref_audio_error(f"the clip is over {limits.FETCH_BYTES >> 20} MiB; 10 to 20 s works best")


def _ref_audio_error(message: str) -> InputError:
    return InputError(message, "ref_audio")
