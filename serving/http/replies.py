"""Sends HTTP replies whose work is done while they are sent, and is dropped when the client hangs up."""

import asyncio
import json
import urllib.parse
from collections.abc import Awaitable, Callable, Iterable
from typing import Any

import fastapi
from starlette.types import Receive, Scope, Send

STREAM_HEADERS = {"Cache-Control": "no-store", "X-Accel-Buffering": "no"}
"""Keep a stream from being stored, and nginx from holding it back."""

_MAX_HEADER_CHARS = 1000


class Outlet:
    """Sends one reply's headers and body.

    Headers go out with the first bytes, so until then a failure still gets an error status.
    """

    def __init__(self, send: Send) -> None:
        self._send = send
        self.headers: dict[str, object] = {}
        self.started = False

    async def write(self, data: bytes, *, last: bool = False) -> None:
        """Sends part of the body, after the headers if it is the first. `last` ends the reply.

        If the work ends without a last write, the connection is cut, so the reply cannot pass for whole.
        """
        if not self.started:
            self.started = True
            headers = [(name.lower().encode(), str(x).encode()) for name, x in self.headers.items() if x != ""]
            await self._send({"type": "http.response.start", "status": 200, "headers": headers})
        await self._send({"type": "http.response.body", "body": data, "more_body": not last})


class LiveResponse(fastapi.Response):
    """Replies by running `work`, which writes the headers and body to an `Outlet`."""

    def __init__(self, work: Callable[[Outlet], Awaitable[None]]) -> None:
        super().__init__()
        self._work = work

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        """Runs the work, and cancels it if the client hangs up."""
        hung_up = asyncio.timeout(None)

        async def watch() -> None:
            while (await receive())["type"] != "http.disconnect":
                pass
            hung_up.reschedule(0)

        try:
            async with hung_up:
                watcher = asyncio.create_task(watch())
                try:
                    await self._work(Outlet(send))
                finally:
                    watcher.cancel()
        except TimeoutError:
            if not hung_up.expired():
                raise


def event(kind: str, **fields: Any) -> bytes:
    """Returns a server-sent event, whose data is a JSON object of this type."""
    return f"event: {kind}\ndata: {json.dumps({'type': kind, **fields})}\n\n".encode()


def header_text(parts: Iterable[str], separator: str = ", ") -> str:
    """Joins a user's texts into a header's value, percent-encoded so that it cannot end a header or start another."""
    text = separator.join(parts)[:_MAX_HEADER_CHARS]
    return urllib.parse.quote(text, safe=" ,;:'", errors="replace")[:_MAX_HEADER_CHARS].strip()
