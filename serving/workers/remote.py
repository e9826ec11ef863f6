"""The two ends of a link between a worker and an engine in another process."""

import concurrent.futures
import contextlib
import functools
import itertools
import logging
import multiprocessing
import pickle
import socket
import threading
import time
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from omnijax.engine.client import EngineClient, EngineInfo, Handle, Line, Load
from omnijax.engine.request import Chunk, Event, Failed, Finished, Request, Sink
from omnijax.errors import EngineError
from omnijax.serving.workers.link import Link, portable

logger = logging.getLogger(__name__)

_PUBLISH_EVERY_S, _SILENT_S = 0.02, 3


class SharedLoad:
    """Holds an engine's load in memory that other processes read without asking. It is passed to them as they start."""

    def __init__(self) -> None:
        context = multiprocessing.get_context("spawn")
        self._fields, self._written_at = context.RawArray("q", len(Load._fields)), context.RawValue("d")

    def read(self) -> Load:
        """Returns the load that was written last. An engine whose process has fallen silent counts as lost."""
        load = Load(*self._fields[:])
        return load if time.monotonic() - self._written_at.value < _SILENT_S else load._replace(lost_devices=1)

    def write(self, load: Load) -> None:
        """Shows a new load to every process."""
        self._fields[:], self._written_at.value = load, time.monotonic()


class RemoteEngine(EngineClient):
    """Uses the engine that an `EngineHost` serves at the other end of a socket. Events come on the link's thread."""

    def __init__(self, end: socket.socket, info: EngineInfo, read_load: Callable[[], Load]) -> None:
        self.info, self._read_load, self._link = info, read_load, Link(end)
        self._numbers, self._sinks = itertools.count(), dict[int, Sink]()
        self._on_their_way: set[int] = set()  # requests that the engine's own load does not count yet
        self._link.start(self, on_end=self._fail_all)

    def load(self) -> Load:
        load = self._read_load()
        lost_devices = load.lost_devices or int(self._link.ended)
        return load._replace(requests=load.requests + len(self._on_their_way), lost_devices=lost_devices)

    def submit(self, request: Request, sink: Sink) -> Handle:
        self._sinks[number := next(self._numbers)] = sink
        self._on_their_way.add(number)
        self._link.ask("submit", number, request).add_done_callback(functools.partial(self._on_submitted, number))
        return _RemoteHandle(self._link, number)

    def connect(self, opening: Any, sink: Callable[[Any], None]) -> Line:
        self._sinks[number := next(self._numbers)] = sink
        self._link.ask("connect", number, opening).add_done_callback(functools.partial(self._on_submitted, number))
        return _RemoteLine(self._link, number)

    def on_event(self, number: int, event: Any) -> None:
        """Passes an event from the engine's process to the request's sink. A sink that raises ends its request."""
        if sink := self._sinks.pop(number, None) if isinstance(event, Finished | Failed) else self._sinks.get(number):
            try:
                sink(event)
            except Exception as error:
                logger.exception("A request's sink failed, so the request is ended")
                self._link.tell("cancel", number)
                if self._sinks.pop(number, None):
                    with contextlib.suppress(Exception):
                        sink(Failed(error))

    def on_chunk(self, number: int, stage: str, shape: tuple[int, ...], dtype: str, data: memoryview) -> None:
        """Passes on a chunk that came as plain values, which are pickled several times faster than an array."""
        self.on_event(number, Chunk(stage, np.ndarray(shape, dtype, data)))

    def _on_submitted(self, number: int, reply: concurrent.futures.Future) -> None:
        self._on_their_way.discard(number)
        if isinstance(error := reply.exception(), Exception):
            self.on_event(number, Failed(error))

    def _fail_all(self) -> None:
        for number in list(self._sinks):
            self.on_event(number, Failed(EngineError("the engine's process has ended")))


class _RemoteHandle(Handle):
    def __init__(self, link: Link, number: int) -> None:
        self._link, self._number = link, number

    def append(self, stage: str, items: np.ndarray, *, last: bool = False, max_frames: int | None = None) -> None:
        self._link.tell("append", self._number, stage, np.array(items), last, max_frames)

    def cancel(self) -> None:
        self._link.tell("cancel", self._number)


class _RemoteLine(Line):
    def __init__(self, link: Link, number: int) -> None:
        self._link, self._number = link, number

    def send(self, message: Any) -> None:
        self._link.tell("send", self._number, message)

    def close(self) -> None:
        self._link.tell("cancel", self._number)


class EngineHost:
    """Serves an engine to the `RemoteEngine` at the other end of a socket. `publish` shows that one the load."""

    def __init__(self, engine: EngineClient, end: socket.socket, publish: Callable[[], None]) -> None:
        self._engine, self._publish, self._link = engine, publish, Link(end)
        self._handles: dict[int, Handle] = {}
        self._lines: dict[int, Line] = {}
        self._lock = threading.Lock()  # A request can end before `submit` has returned its handle.
        self._link.start(self, on_end=self._cancel_all)

    def submit(self, number: int, request: Request) -> None:
        """Queues a request under the worker's number for it. A refusal is this call's error."""
        with self._lock:
            sink = functools.partial(self._pass_on, number, request.holds_slot)
            self._handles[number] = self._engine.submit(request, sink)
        self._publish()

    def append(self, number: int, stage: str, items: np.ndarray, last: bool, max_frames: int | None) -> None:
        """Carries out `Handle.append`."""
        if handle := self._handles.get(number):
            handle.append(stage, items, last=last, max_frames=max_frames)

    def connect(self, number: int, opening: Any) -> None:
        """Opens a conversation under the worker's number for it. A refusal is this call's error."""
        with self._lock:
            self._lines[number] = self._engine.connect(opening, functools.partial(self._pass_on_line, number))
        self._publish()

    def send(self, number: int, message: Any) -> None:
        """Carries out `Line.send`."""
        if line := self._lines.get(number):
            line.send(message)

    def cancel(self, number: int) -> None:
        """Carries out `Handle.cancel` or `Line.close`."""
        if handle := self._handles.pop(number, None):
            handle.cancel()
        if line := self._lines.pop(number, None):
            line.close()

    def _cancel_all(self) -> None:
        for number in [*self._handles, *self._lines]:
            self.cancel(number)

    def _pass_on_line(self, number: int, event: Any) -> None:
        if isinstance(event, Failed):
            with self._lock:
                self._lines.pop(number, None)
            self._publish()
            event = Failed(portable(event.error))
        self._link.tell("on_event", number, event)

    def _pass_on(self, number: int, holds_slot: bool, event: Event) -> None:
        if isinstance(event, Chunk):
            stage, items = event
            data = pickle.PickleBuffer(np.ascontiguousarray(items))
            return self._link.tell("on_chunk", number, stage, items.shape, items.dtype.str, data)
        if not (holds_slot and isinstance(event, Finished)):  # Otherwise the worker has still to release it.
            with self._lock:
                self._handles.pop(number, None)
        self._publish()
        self._link.tell("on_event", number, Failed(portable(event.error)) if isinstance(event, Failed) else event)


def host_engine(engine: EngineClient, ends: Sequence[socket.socket], shared: SharedLoad) -> None:
    """Serves an engine to one worker at each socket, and keeps its shared load current, until the process ends."""

    def publish() -> None:
        shared.write(engine.load())

    def keep_publishing() -> None:
        while True:
            time.sleep(_PUBLISH_EVERY_S)
            publish()

    publish()
    threading.Thread(target=keep_publishing, name="omnijax-load", daemon=True).start()
    for end in ends:
        EngineHost(engine, end, publish)
