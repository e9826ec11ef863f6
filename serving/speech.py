"""Carries one request from the engine to its client."""

import asyncio
import base64
import json
import urllib.parse
import uuid
from collections.abc import Callable
from typing import Any

import fastapi
import numpy as np
from starlette.types import Receive, Scope, Send

from omnijax.audio.writing import MEDIA_TYPES, Layout, Writer
from omnijax.engine.engine import Engine
from omnijax.engine.request import Event, Generation, Request
from omnijax.serving.errors import error_object
from omnijax.serving.schema import SpeechRequest

_MAX_HEADER_CHARS = 1000


class _ClientGoneError(Exception):
    """Nobody is listening any more."""


class SpeechResponse(fastapi.Response):
    """Submits the request when it is sent, and cancels it however the sending ends.

    Headers wait for the first audio, so an early failure still gets an error status. A later one
    aborts the connection, so that a cut stream cannot pass for a whole one.
    """

    def __init__(self, engine: Engine, request: Request, body: SpeechRequest, native: Layout) -> None:
        super().__init__()
        self._engine, self._request, self._delivery = engine, request, body.delivery
        layout = body.layout(native)
        self._writer = Writer(body.file_format, native, layout, streamed=self._delivery != "whole")
        self._events: asyncio.Queue[Event] = asyncio.Queue()
        self._started = False
        self._headers_to_send = {
            "Content-Type": "text/event-stream" if self._delivery == "sse" else MEDIA_TYPES[body.file_format],
            "X-Request-Id": uuid.uuid4().hex,
            "X-Sample-Rate": str(layout.sample_rate),
            "X-Channels": str(layout.channels),
            "X-Bit-Depth": "16",
            "X-Seed": str(request.seed if body.seed is None else body.seed),
            "X-Ignored-Fields": _header_text(", ".join(body.model_extra or ())),
            "X-Warning": _header_text("; ".join(request.notices)),
        }

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        loop = asyncio.get_running_loop()

        def sink(event: Event) -> None:
            if not loop.is_closed():
                loop.call_soon_threadsafe(self._events.put_nowait, event)

        async def watch_client() -> None:
            while (await receive())["type"] != "http.disconnect":
                pass
            stream.cancel()
            self._events.put_nowait(_ClientGoneError())

        stream = self._engine.submit(self._request, sink, streamed=self._delivery != "whole")
        watcher = asyncio.create_task(watch_client())
        try:
            await self._relay(send)
        except _ClientGoneError:
            pass
        finally:
            stream.cancel()
            watcher.cancel()

    async def _relay(self, send: Send) -> None:
        while isinstance(event := await self._events.get(), np.ndarray):
            if data := await self._encoded(self._writer.write, event):
                await self._send(send, data)
        if isinstance(event, Generation):
            await self._finish(send, event)
            return
        if self._started and self._delivery == "sse":
            await self._send(send, _sse("speech.audio.error", error=error_object(500, str(event))))
        raise event

    async def _finish(self, send: Send, result: Generation) -> None:
        data = await self._encoded(self._writer.finish)
        if self._delivery == "sse":
            inputs, outputs = len(self._request.rows), len(result.frames)
            usage = {"input_tokens": inputs, "output_tokens": outputs, "total_tokens": inputs + outputs}
            data += _sse("speech.audio.done", usage=usage, finish_reason=result.finish_reason)
        self._headers_to_send |= {"X-Finish-Reason": result.finish_reason, "Content-Length": str(len(data))}
        await self._send(send, data, last=True)

    async def _encoded(self, write: Callable[..., bytes], *samples: np.ndarray) -> bytes:
        """What `write` gives, framed for this reply. Resampling and MP3 run off the event loop."""
        audio = write(*samples) if self._writer.is_trivial else await asyncio.to_thread(write, *samples)
        if self._delivery == "sse" and audio:
            return _sse("speech.audio.delta", audio=base64.b64encode(audio).decode())
        return audio

    async def _send(self, send: Send, data: bytes, *, last: bool = False) -> None:
        if not self._started:
            self._started = True
            headers = [
                (name.lower().encode(), value.encode()) for name, value in self._headers_to_send.items() if value
            ]
            await send({"type": "http.response.start", "status": 200, "headers": headers})
        await send({"type": "http.response.body", "body": data, "more_body": not last})


def _sse(kind: str, **fields: Any) -> bytes:
    return f"event: {kind}\ndata: {json.dumps({'type': kind, **fields})}\n\n".encode()


def _header_text(text: str) -> str:
    """Percent-encodes a user's text, so that it cannot end a header or start another."""
    return urllib.parse.quote(text, safe=" ,;:'", errors="replace")[:_MAX_HEADER_CHARS].strip()
