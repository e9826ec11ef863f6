"""Joins connections to calls, also where a connection resumes a call that another worker holds.

A call stays in the process that opened it. A connection only passes events to it and fetches those that it wrote,
in calls with plain arguments, so for another worker's call they go the same way through the main process.
"""

import asyncio
import concurrent.futures
import secrets
from collections.abc import Awaitable, Callable
from typing import Any, NamedTuple, Protocol

from omnijax.serving import limits
from omnijax.serving.base_service import BaseService
from omnijax.serving.errors import Failure
from omnijax.serving.sockets.duplex.journal import Journal, event_text
from omnijax.serving.sockets.session import NORMAL, POLICY_VIOLATION

FAILED = 1011


class Ending(NamedTuple):
    """Says why a call has ended, with which code its connection is closed, and in which event."""

    reason: str
    code: int
    event: str = "session.closed"


class Ticket(NamedTuple):
    """Names one connection's hold on a call."""

    call_id: str
    generation: int


class Batch(NamedTuple):
    """Holds events to send, and what the connection must know after them."""

    events: list[str]
    is_responding: bool = False
    idle_limit_s: float = limits.CALL_IDLE_S
    ending: Ending | None = None


class Held(Protocol):
    """Is what the switchboard needs of a call."""

    id: str
    journal: Journal
    ending: Ending | None
    wake: Callable[[], None]

    @property
    def settings(self) -> Any: ...
    @property
    def is_responding(self) -> bool: ...
    def described(self) -> dict[str, Any]: ...
    async def act(self, message: dict[str, Any]) -> None: ...
    def report(self, failure: Failure, event_id: str | None) -> None: ...
    def end(self, ending: Ending) -> None: ...


class _Jack:
    """Holds a call, with what proves a right to it and the connection that has it now."""

    def __init__(self, call: Held, key_digest: bytes | None) -> None:
        self.call, self.key_digest, self.generation = call, key_digest, 0
        self.tokens: list[str] = []  # the newest, and the one before it until the client shows that it has the newest
        self.greeting: list[str] = []
        self.expiry: asyncio.TimerHandle | None = None  # while no connection has it
        self.is_relayed, self.changed = False, asyncio.Event()
        call.journal.on_write = self._on_write

    def _on_write(self) -> None:
        self.changed.set()
        if self.call.journal.has_overflowed:
            asyncio.get_running_loop().call_soon(self.call.end, Ending("journal_overflow", POLICY_VIOLATION))


_EXPIRED = Failure(400, "there is no such session; it may have ended or expired", None, "session_resume_expired")


class Switchboard:
    """Holds this process's calls. In a worker, `relay` runs the `answer` of the worker with a given number."""

    def __init__(self, service: BaseService) -> None:
        self._service, self._jacks = service, dict[str, _Jack]()
        self._loop: asyncio.AbstractEventLoop | None = None
        self.number = 0
        self.relay: Callable[..., Awaitable[Any]] | None = None

    def __len__(self) -> int:
        return len(self._jacks)

    def new_id(self) -> str:
        """Returns an id for a call, which tells the worker that holds it."""
        return f"sess_{self.number}_{secrets.token_hex(12)}"

    def add(self, call: Held, key_digest: bytes | None) -> Ticket:
        """Takes a call that has just been opened, and gives it to the connection that opened it."""
        self._loop, self._jacks[call.id] = asyncio.get_running_loop(), _Jack(call, key_digest)
        return self._connect(self._jacks[call.id], "session.created", [], is_relayed=False)

    async def ask(self, method: str, ticket: Ticket, *arguments: Any) -> Any:
        """Runs `resume`, `act`, `report`, `pull`, `end` or `hang_up` in the process that holds the ticket's call."""
        holder = ticket.call_id.partition("_")[2].partition("_")[0]
        if self.relay and holder != str(self.number):
            return await self.relay(holder, method, ticket, *arguments) or _without_call(method)
        return await self._answer(method, ticket, *arguments)

    def answer(self, method: str, ticket: Ticket, *arguments: Any) -> concurrent.futures.Future | None:
        """Carries out another worker's `ask`. It may be called from any thread."""
        if not self._loop or self._loop.is_closed():
            return None
        return asyncio.run_coroutine_threadsafe(self._answer(method, ticket, *arguments), self._loop)

    async def _answer(self, method: str, ticket: Ticket, *arguments: Any) -> Any:
        if not (jack := self._jacks.get(ticket.call_id)):
            return _without_call(method)
        if method not in ("resume", "pull") and (ticket.generation != jack.generation or jack.expiry):
            return None
        return await getattr(self, f"_{method}")(jack, ticket, *arguments)

    async def _resume(
        self, jack: _Jack, ticket: Ticket, token: str, key_digest: bytes | None, last_seen: int, worker: int
    ) -> Ticket | Failure | Batch:
        """Gives the call to a new connection, or returns the error or the last event for that one."""
        offered, call = token.encode(errors="replace"), jack.call
        if key_digest != jack.key_digest or not any(secrets.compare_digest(offered, x.encode()) for x in jack.tokens):
            return Failure(400, "the token is wrong, or was given to another key", None, "invalid_resume_token")
        if call.ending:
            return _EXPIRED
        if last_seen > call.journal.latest:
            problem = f"last_received_server_event_seq is {last_seen}, and the latest is {call.journal.latest}"
            return Failure(400, problem, None, "session_resume_conflict")
        if not call.journal.rewind(last_seen):
            resync = event_text("session.resync_required", session_id=call.id, reason="journal_gap")
            return Batch([resync], ending=Ending("journal_gap", NORMAL))
        return self._connect(jack, "session.resumed", [token], is_relayed=worker != self.number)

    async def _act(self, jack: _Jack, ticket: Ticket, message: dict[str, Any]) -> Failure | None:
        del jack.tokens[1:]
        try:
            await jack.call.act(message)
        except Exception as error:
            return self._service.failed(ticket.call_id, error)
        return None

    async def _report(self, jack: _Jack, ticket: Ticket, failure: Failure, event_id: str | None) -> None:
        jack.call.report(failure, event_id)

    async def _end(self, jack: _Jack, ticket: Ticket, ending: Ending) -> None:
        jack.call.end(ending)

    async def _pull(self, jack: _Jack, ticket: Ticket) -> Batch:
        """Waits until there is something to send."""
        call = jack.call
        while ticket.generation == jack.generation and not jack.expiry:
            if call.journal.has_overflowed:
                resync = event_text("session.resync_required", session_id=call.id, reason="journal_overflow")
                return Batch([resync], ending=Ending("journal_overflow", POLICY_VIOLATION))
            if (events := jack.greeting + call.journal.take()) or call.ending:
                jack.greeting = []
                call.wake()
                return Batch(events, call.is_responding, call.settings.idle_timeout_s, call.ending)
            jack.changed.clear()
            await jack.changed.wait()
        replaced = event_text("session.replaced", session_id=call.id, attachment_generation=ticket.generation)
        return Batch([replaced], ending=Ending("session_replaced", NORMAL))

    async def _hang_up(self, jack: _Jack, ticket: Ticket) -> None:
        """Keeps the call for a while, in case its client comes back. A server that stops takes no connection."""
        self._count_relayed(jack, False)
        wait_s = 0 if jack.call.ending or self._service.draining else limits.RESUME_S
        jack.expiry = asyncio.get_running_loop().call_later(wait_s, self._expire, jack)
        jack.changed.set()

    def _expire(self, jack: _Jack) -> None:
        del self._jacks[jack.call.id]
        jack.call.end(Ending("disconnect_grace_expired", NORMAL, "session.expired"))

    def _connect(self, jack: _Jack, event: str, old_tokens: list[str], *, is_relayed: bool) -> Ticket:
        if jack.expiry:
            jack.expiry.cancel()
        jack.expiry, jack.generation, jack.tokens = None, jack.generation + 1, [secrets.token_urlsafe(32), *old_tokens]
        held = {"resume_token": jack.tokens[0], "attachment_generation": jack.generation}
        jack.greeting = [event_text(event, session_id=jack.call.id, session=jack.call.described(), **held)]
        self._count_relayed(jack, is_relayed)
        jack.changed.set()
        return Ticket(jack.call.id, jack.generation)

    def _count_relayed(self, jack: _Jack, is_relayed: bool) -> None:
        """Counts a call whose socket is another worker's as an open request, so that this one drains it too."""
        self._service.open_requests += is_relayed - jack.is_relayed
        jack.is_relayed = is_relayed


def _without_call(method: str) -> Failure | Batch | None:
    if method == "pull":
        return Batch([], ending=Ending("closed", NORMAL))
    return _EXPIRED if method == "resume" else None
