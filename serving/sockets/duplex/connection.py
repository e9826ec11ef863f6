"""Serves one socket of a call: opens or resumes it, passes the client's events on, and sends the call's."""

import asyncio
import contextlib
import logging
from typing import Any

import fastapi
from starlette.exceptions import HTTPException

from omnijax.errors import EngineError
from omnijax.serving import limits
from omnijax.serving.duplex_service import DuplexService
from omnijax.serving.errors import Failure, Refusal
from omnijax.serving.rates import RateLimit
from omnijax.serving.sockets.duplex import schema
from omnijax.serving.sockets.duplex.call import Call
from omnijax.serving.sockets.duplex.journal import error_of, event_text
from omnijax.serving.sockets.duplex.switchboard import FAILED, Batch, Ending, Ticket
from omnijax.serving.sockets.events import event_id_of, part_of
from omnijax.serving.sockets.session import KEY_WITHDRAWN, NORMAL, POLICY_VIOLATION, RESTARTING, Session

logger = logging.getLogger(__name__)

_TRY_LATER = 1013
_LIGHT_EVENTS = ("input_audio_buffer.append", "playback.ack", "session.event_ack")
_OTHER_EVENT_COST, _BYTES_OF_AN_EVENT = 16, 16 << 10
_OFF = ("0", "false", "no", "off")
_OPENAIS_SESSION = {"audio": {"input": {"sample_rate_hz": 24000, "turn_detection": {"type": "server_vad"}}}}
_ENDINGS = {
    NORMAL: Ending("idle_timeout", NORMAL, "session.expired"),
    POLICY_VIOLATION: Ending("too_many_errors", POLICY_VIOLATION),
    RESTARTING: Ending("server_stopping", RESTARTING),
}


def is_off(socket: fastapi.WebSocket, name: str) -> bool:
    """Tells whether the socket's URL switches something off."""
    return socket.query_params.get(name, "").lower() in _OFF


class CallConnection(Session):
    """Reads a client no faster than its limit, and gives one up that does not read. Neither holds up its call."""

    service: DuplexService

    def __init__(self, service: DuplexService, socket: fastapi.WebSocket) -> None:
        super().__init__(service, socket)
        self.idle_limit_s, self._calls = limits.FIRST_MESSAGE_S, service.calls
        self._ticket: Ticket | None = None
        self._sending: asyncio.Task[None] | None = None
        self._is_openais = False
        self._events, self._cost, self._is_responding = RateLimit(*limits.CALL_EVENTS), 0.0, False

    @property
    def busy(self) -> bool:
        """Tells whether the model is in a turn."""
        return self._is_responding

    async def run(self) -> None:
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(None) as self._deadline:
                await super().run()

    async def greet(self) -> None:
        """Opens a session with OpenAI's defaults at once, for a client that names the model in the URL as theirs do."""
        query = self._socket.query_params
        if query.get("model") and not is_off(self._socket, "autostart") and query.get("resume", "0").lower() in _OFF:
            self._handling = True
            try:
                self.service.check_model(query["model"])
                await self._open(_OPENAIS_SESSION, is_provisional=True)
                self._is_openais = True
            except Exception as error:
                await self.report(self.service.failed(self.id, error), {})
            self._handling = False

    async def handle(self, kind: str, message: dict[str, Any]) -> None:
        """Opens or resumes a call with the first event, and passes the others to it."""
        self._cost += 0 if kind in _LIGHT_EVENTS else _OTHER_EVENT_COST - 1
        if not self._ticket:
            if kind == "session.resume":
                return await self._resume(message)
            if kind == "session.update":
                return await self._open(part_of(message, "session"))
            await self._open({}, is_provisional=True)
        assert self._ticket
        if failure := await self._calls.ask("act", self._ticket, message):
            await self.refuse(failure, message)
        return None

    async def report(self, failure: Failure, message: dict[str, Any]) -> None:
        """Sends an error event. Only a session that is open survives it."""
        if self._ticket:
            await self._calls.ask("report", self._ticket, failure, event_id_of(message))
        else:
            code = _TRY_LATER if failure.status == 429 else FAILED if failure.status >= 500 else POLICY_VIOLATION
            error = error_of(failure, event_id_of(message))
            await self._deliver(Batch([event_text("error", error=error)], ending=Ending(error["code"], code)))

    async def close(self, code: int = NORMAL, reason: str = "") -> None:
        """Ends the call for a reason of the server's. Its last events are sent before the socket is closed."""
        if self._ticket:
            ending = Ending("key_withdrawn", code) if reason == KEY_WITHDRAWN else _ENDINGS[code]
            await self._calls.ask("end", self._ticket, ending)
        elif code == NORMAL:
            problem = f"send session.update or session.resume within {limits.FIRST_MESSAGE_S} s"
            await self.report(Failure(408, problem, code="config_timeout"), {})
        else:
            await super().close(code, reason)

    async def stop(self, reason: str) -> None:
        """Lets go of the call, which waits a while to be resumed. OpenAI's clients end theirs by closing the socket."""
        if self._sending and self._ticket:
            self._sending.cancel()
            with contextlib.suppress(EngineError):
                if self._is_openais and self.has_said_goodbye:
                    await self._calls.ask("end", self._ticket, Ending("client_close", NORMAL))
                await self._calls.ask("hang_up", self._ticket)

    def parse(self, data: bytes) -> dict[str, Any]:
        if len(data) > limits.CALL_MESSAGE_BYTES:
            raise Refusal(413, f"an event may have {limits.CALL_MESSAGE_BYTES >> 20} MiB", "event_too_large")
        try:
            return super().parse(data)
        except HTTPException as error:
            code = "event_too_large" if error.status_code == 413 else "invalid_json"
            raise Refusal(error.status_code, error.detail, code) from None

    async def _take(self, data: bytes) -> None:
        self._cost = 1 + len(data) / _BYTES_OF_AN_EVENT
        await super()._take(data)
        if wait_s := self._events.wait_s(self._cost):
            await asyncio.sleep(wait_s)

    async def _open(self, session: dict[str, Any], *, is_provisional: bool = False) -> None:
        await (call := Call(self.service, self._calls.new_id())).open(session, is_provisional=is_provisional)
        self._attach(self._calls.add(call, self._key and self._key.digest))

    async def _resume(self, message: dict[str, Any]) -> None:
        with schema.coded("invalid_session_resume"):
            asked = schema.Resume.model_validate(message)
        proof = asked.resume_token, self._key and self._key.digest, asked.last_received_server_event_seq
        match answer := await self._calls.ask("resume", Ticket(asked.session_id, 0), *proof, self._calls.number):
            case Failure():
                raise Refusal(answer.status, answer.message, answer.code or "")
            case Batch():
                await self._deliver(answer)
            case _:
                self._attach(answer)

    def _attach(self, ticket: Ticket) -> None:
        logger.info("%s: has the session %s", self.id, ticket.call_id)
        self._ticket, self.idle_limit_s = ticket, limits.CALL_IDLE_S
        self._sending = asyncio.create_task(self._keep_sending(ticket))

    async def _keep_sending(self, ticket: Ticket) -> None:
        batch = Batch([])
        try:
            while not batch.ending:
                batch = await self._calls.ask("pull", ticket)
                self.idle_limit_s, self._is_responding = batch.idle_limit_s, batch.is_responding
                async with asyncio.timeout(limits.CALL_UNREAD_S):
                    await self._deliver(batch)
        except (TimeoutError, EngineError):  # The second says that the worker which held the call has stopped.
            self._deadline.reschedule(0)

    async def _deliver(self, batch: Batch) -> None:
        for text in batch.events:
            await self._send({"type": "websocket.send", "text": text})
        if batch.ending:
            await super().close(batch.ending.code, batch.ending.reason)
