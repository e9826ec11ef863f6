"""Parses and checks the URL that requests go to."""

import contextlib
import http.client
import ipaddress
import json
import ssl
import urllib.parse
from typing import Any

from omnijax.errors import InputError

_ROUTE, CHAT_ROUTE, _MODELS_ROUTE = "/v1/audio/speech", "/v1/chat/completions", "/v1/models"


class Target:
    """Holds the address and key of one of a server's routes. `url` may stop at the host, at /v1 or at the route."""

    def __init__(self, url: str, api_key: str | None = None, route: str = _ROUTE) -> None:
        try:
            parts = urllib.parse.urlsplit(url)
            port, self.host = parts.port, parts.hostname or ""
            authority = parts.netloc.encode("idna").decode()
        except ValueError:
            raise _bad_url(url) from None
        if "@" in parts.netloc:
            raise InputError("--url cannot hold a user name or password; give the key as --api-key")
        if parts.scheme not in ("http", "https") or not self.host or " " in self.host or port == 0 or parts.query:
            raise _bad_url(url)
        if api_key and not (api_key.isascii() and api_key.isprintable()):
            raise InputError("--api-key must be one line of ASCII")
        self.tls = ssl.create_default_context() if parts.scheme == "https" else None
        self.port, self._api_key = port or (443 if self.tls else 80), api_key
        prefix = parts.path.rstrip("/").removesuffix(_ROUTE).removesuffix(CHAT_ROUTE).removesuffix("/v1")
        path = urllib.parse.quote(prefix, safe="/%:@") + route
        self.url = f"{parts.scheme}://{authority}{path}"
        key = f"Authorization: Bearer {api_key}\r\n" if api_key else ""
        self._path = path.encode()
        self._headers = f"Host: {authority}\r\n{key}Content-Type: application/json\r\n".encode()

    @property
    def authorization(self) -> dict[str, str]:
        """Returns the header that carries the key, if there is one."""
        return {"Authorization": f"Bearer {self._api_key}"} if self._api_key else {}

    def at(self, route: str) -> "Target":
        """Returns another route of the same server."""
        return Target(self.url, self._api_key, route)

    def chats(self, timeout_s: float) -> bool:
        """Asks an omnijax server whether its model chats. Any other answer, or none, counts as no."""
        options: Any = {"timeout": timeout_s, **({"context": self.tls} if self.tls else {})}
        connect = http.client.HTTPSConnection if self.tls else http.client.HTTPConnection
        try:
            with contextlib.closing(connect(self.host, self.port, **options)) as link:
                link.request("GET", self.at(_MODELS_ROUTE)._path.decode(), headers=self.authorization)
                return json.loads(link.getresponse().read(1 << 16))["data"][0]["chats"] is True
        except (OSError, http.client.HTTPException, ValueError, LookupError, TypeError):
            return False

    @property
    def is_local(self) -> bool:
        """Returns whether the address is this machine's loopback."""
        try:
            return ipaddress.ip_address(self.host).is_loopback
        except ValueError:
            return self.host == "localhost"

    def head(self, body_bytes: int, *, is_batch: bool = False) -> bytes:
        """Returns the request line and headers for a body of `body_bytes` bytes."""
        path = self._path + b"/batch" * is_batch
        return b"POST %b HTTP/1.1\r\n%bContent-Length: %d\r\n\r\n" % (path, self._headers, body_bytes)

    def without_key(self, text: str) -> str:
        """Removes the API key from a server's message, since some servers quote the key that they refuse."""
        return text.replace(self._api_key, "<key>") if self._api_key else text


def _bad_url(url: str) -> InputError:
    return InputError(f"--url must look like http://127.0.0.1:8000, with no query, not {url!r}")
