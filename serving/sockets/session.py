"""What the WebSocket routes share: reading messages, the idle limit, and closing when the server drains."""

import abc
import asyncio
import contextlib
import json
import time
from typing import Any

import fastapi
from starlette.websockets import WebSocketDisconnect, WebSocketState

from omnijax.errors import InputError
from omnijax.serving import limits
from omnijax.serving.base_service import BaseService
from omnijax.serving.errors import Failure
from omnijax.serving.http.gate import KEY_PROTOCOL
from omnijax.serving.http.parsing import parse_json
from omnijax.serving.keys import current_key
from omnijax.serving.rates import RateLimit

NORMAL, POLICY_VIOLATION, RESTARTING = 1000, 1008, 1012
KEY_WITHDRAWN = "the API key has been withdrawn"

_CHECK_S = 0.25


class Session(abc.ABC):
    """Serves one socket. Messages are read while speech is being sent, so a cancel acts at once."""

    def __init__(self, service: BaseService, socket: fastapi.WebSocket) -> None:
        self.service, self._socket, self.id = service, socket, socket.scope["request_id"]
        self.idle_limit_s: float = limits.IDLE_S
        self.has_said_goodbye = False  # The client has closed the socket on purpose.
        self._active_at, self._handling = time.monotonic(), False
        self._key, self._bad_messages = current_key.get(), RateLimit(*limits.BAD_MESSAGES)

    @property
    @abc.abstractmethod
    def busy(self) -> bool:
        """Tells whether something has been begun and is not finished."""

    @property
    def awaits_client(self) -> bool:
        """Tells whether what has been begun may be unable to go on without another message."""
        return False

    @abc.abstractmethod
    async def handle(self, kind: str, message: dict[str, Any]) -> None:
        """Acts on a client's message. What it raises goes to `report`."""

    @abc.abstractmethod
    async def report(self, failure: Failure, message: dict[str, Any]) -> None:
        """Tells the client why its message was refused."""

    @abc.abstractmethod
    async def stop(self, reason: str) -> None:
        """Drops all speech."""

    async def greet(self) -> None:  # noqa: B027 (most sessions wait for the client)
        """Sends what comes before any message of the client's."""

    async def run(self) -> None:
        """Accepts the socket, and handles its messages until it closes."""
        protocols = [name for name in self._socket.scope.get("subprotocols", ()) if not name.startswith(KEY_PROTOCOL)]
        self.service.sockets.add(self)
        self.service.monitor.set_sockets(len(self.service.sockets))
        watcher = None
        try:
            await self._socket.accept(protocols[0] if protocols else None)
            watcher = asyncio.create_task(self._watch())
            await self.greet()
            while self._is_open:
                if (event := await self._socket.receive())["type"] == "websocket.disconnect":
                    self.has_said_goodbye = event.get("code") == NORMAL
                    break
                await self._take(event.get("bytes") or (event.get("text") or "").encode())
                await asyncio.sleep(0)  # Messages that have already arrived are handed over with no pause.
        finally:
            if watcher:
                watcher.cancel()
            self.service.sockets.discard(self)
            self.service.monitor.set_sockets(len(self.service.sockets))
            await self.stop("closed")

    def parse(self, data: bytes) -> dict[str, Any]:
        """Returns a client's message, or raises."""
        if not (isinstance(parsed := parse_json(data), dict) and isinstance(parsed.get("type"), str)):
            raise InputError('a message must be a JSON object with a "type"', "type")
        return parsed

    async def refuse(self, failure: Failure, message: dict[str, Any]) -> None:
        """Reports a failure, and closes the socket of a client that keeps sending bad messages."""
        await self.report(failure, message)
        if failure.status < 429 and not self._bad_messages.allows():
            await self.close(POLICY_VIOLATION, "too many messages were refused")

    async def send(self, kind: str, **fields: Any) -> None:
        """Sends an event, unless the client has gone."""
        await self._send({"type": "websocket.send", "text": json.dumps({"type": kind, **fields})})

    async def send_bytes(self, data: bytes) -> None:
        """Sends a binary message, unless the client has gone."""
        await self._send({"type": "websocket.send", "bytes": data})

    async def close(self, code: int = NORMAL, reason: str = "") -> None:
        """Ends the session."""
        await self._send({"type": "websocket.close", "code": code, "reason": reason})

    @property
    def _is_open(self) -> bool:
        return self._socket.application_state == self._socket.client_state == WebSocketState.CONNECTED

    async def _send(self, message: dict[str, Any]) -> None:
        if self._is_open:
            # uvicorn raises the second if it has closed the connection itself.
            with contextlib.suppress(WebSocketDisconnect, RuntimeError):
                await self._socket.send(message)
            self._active_at = time.monotonic()

    async def _take(self, data: bytes) -> None:
        message: dict[str, Any] = {}
        self._handling = True
        try:
            message = self.parse(data)
            await self.handle(message["type"], message)
        except Exception as error:
            await self.refuse(self.service.failed(self.id, error), message)
        self._active_at, self._handling = time.monotonic(), False

    async def _watch(self) -> None:
        while self._is_open:
            await asyncio.sleep(_CHECK_S)
            if self._handling:
                continue
            quiet_s = time.monotonic() - self._active_at
            if self._key and not self.service.keys.find(self._key.digest):
                await self.close(POLICY_VIOLATION, KEY_WITHDRAWN)
            elif self.service.draining and (
                not self.busy or (self.awaits_client and quiet_s > limits.IDLE_WHILE_STOPPING_S)
            ):
                await self.close(RESTARTING, "the server is stopping")
            elif quiet_s > self.idle_limit_s:
                await self.close(NORMAL, f"nothing was sent for {self.idle_limit_s} s")
