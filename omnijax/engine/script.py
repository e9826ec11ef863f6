"""Runs what a user asks for as a series of engine requests.

A script holds the rules, and has no threads, locks or I/O. Its runner has those, and is the same for every script.
"""

import atexit
import collections
import functools
import logging
import queue
import threading
from collections.abc import Callable
from typing import Any, NamedTuple, Protocol

import numpy as np

from omnijax.engine.client import EngineClient, Handle
from omnijax.engine.request import Chunk, Event, Failed, Request

logger = logging.getLogger(__name__)

LOOKAHEAD_S = 30
"""No further request is submitted while this much output waits for its reader."""

_LONGEST_EXIT_S = 10


class Submit(NamedTuple):
    """Asks for a request to be run. The script's last request must have ended."""

    request: Request


class Append(NamedTuple):
    """Adds to the open input of the script's last request, as `Handle.append` does."""

    stage: str
    items: np.ndarray
    last: bool = False
    max_frames: int | None = None


class Emit(NamedTuple):
    """Hands something to the user. `seconds` is how long it plays, if it is sound."""

    output: Any
    seconds: float = 0


class Fail(NamedTuple):
    """Ends the script, and hands the user this error."""

    error: Exception


Action = Submit | Append | Emit | Fail


class Script(Protocol):
    """Decides what to do next, each time its user or its request has something to say."""

    def on_input(self, item: Any) -> list[Action]:
        """Takes the user's next input. What it raises goes to whoever sent that."""

    def on_event(self, event: Event) -> list[Action]:
        """Takes an event of its last request. If it raises, the script has ended with that error."""


CallSoon = Callable[[Callable[[], None]], Any]
"""Has a function called on another thread, in order, and returns at once. An event loop has such a method."""


class ScriptRunner:
    """Carries out one script's actions, and may be called from any thread.

    `sink` gets what the script emits, and an exception last if it fails. The engine's events are handled by way of
    `call_soon`, never on the engine's own thread; by default one background thread serves every runner.
    """

    def __init__(
        self, engine: EngineClient, script: Script, sink: Callable[[Any], None], call_soon: CallSoon | None = None
    ) -> None:
        self._client, self._script, self._sink = engine, script, sink
        self._call_soon = call_soon or background_thread("omnijax-scripts")
        self._lock = threading.RLock()
        self._engine: EngineClient | None = None
        self._handle: Handle | None = None
        self._deferred: collections.deque[Submit | Append] = collections.deque()
        self._holds_slot, self._unread_s = False, 0.0
        self.lookahead_s: float = LOOKAHEAD_S
        self.ended = False  # by an error or by `cancel`

    def send(self, item: Any) -> None:
        """Gives the script an input. What the script raises is raised here; a refusal goes to the sink."""
        with self._lock:
            if not self.ended:
                self._carry_out(self._script.on_input(item))

    def mark_read(self, seconds: float) -> None:
        """Notes that the reader has passed on this much of the output, which may let the next request start."""
        with self._lock:
            self._unread_s -= seconds
            self._carry_out([])

    def cancel(self) -> None:
        """Drops everything. Nothing more reaches the sink or the script after this returns."""
        with self._lock:
            self.ended = True
            self._deferred.clear()
            if self._handle:
                self._handle.cancel()

    def _fail(self, error: Exception) -> None:
        if not self.ended:
            self.cancel()
            self._sink(error)

    def _on_event(self, event: Event) -> None:
        with self._lock:
            if self.ended:
                return
            # A slot that is being held is released only once the next request, which takes it over, has been sent.
            held = None
            if not isinstance(event, Chunk):
                held, self._handle = self._handle if self._holds_slot else None, None
            try:
                self._carry_out(self._script.on_event(event))
            except Exception as error:
                self._fail(error)
            finally:
                if held:
                    held.cancel()

    def _carry_out(self, actions: list[Action]) -> None:
        for action in actions:
            if isinstance(action, Fail):
                self._fail(action.error)
            elif not isinstance(action, Emit):
                self._deferred.append(action)
            elif not self.ended:
                self._unread_s += action.seconds
                self._sink(action.output)
        while self._deferred and not self.ended:
            if isinstance(first := self._deferred[0], Submit):
                if self._unread_s > self.lookahead_s:
                    return
                self._deferred.popleft()
                self._submit(first.request)
            else:
                self._deferred.popleft()
                if self._handle:
                    self._handle.append(first.stage, first.items, last=first.last, max_frames=first.max_frames)

    def _submit(self, request: Request) -> None:
        if self._engine is None or not request.follows:
            self._engine = self._client.choose()
        self._holds_slot = request.holds_slot
        try:
            self._handle = self._engine.submit(request, self._post)
        except Exception as error:
            self._on_event(Failed(error))

    def _post(self, event: Event) -> None:
        self._call_soon(functools.partial(self._on_event, event))


@functools.cache
def background_thread(name: str) -> CallSoon:
    """Returns a way to call functions on this daemon thread. An executor stops when the main thread does."""
    work = queue.SimpleQueue[Callable[[], None]]()

    def serve() -> None:
        while True:
            try:
                work.get()()
            except Exception:
                logger.exception("A script's sink failed")

    def wait_until_idle() -> None:
        # The thread may be freeing the last reference to a model. Inside XLA at shutdown, it would abort the process.
        work.put((is_idle := threading.Event()).set)
        is_idle.wait(_LONGEST_EXIT_S)

    threading.Thread(target=serve, name=name, daemon=True).start()
    atexit.register(wait_until_idle)
    return work.put
