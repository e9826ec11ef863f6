"""The engine's end of a worker's link."""

import concurrent.futures
import functools
import threading
from collections.abc import Callable
from typing import Any

import numpy as np

from omnijax.engine.request import Event, Generation, Request
from omnijax.engine.scheduler import Stream
from omnijax.serving.metrics import Summary
from omnijax.serving.service import Service
from omnijax.serving.workers.link import Link, portable


class Hub:
    """What one worker may call. All workers share `service`, and with it the metrics, outcomes and references.

    `publish` shows them the engine's load.
    """

    def __init__(self, service: Service, link: Link, publish: Callable[[], None]) -> None:
        self._service, self._link, self._publish, self._engine = service, link, publish, service.tts.engine
        self._streams: dict[int, Stream] = {}
        self._lock = threading.Lock()  # A stream can end before `submit` has returned it.

    def submit(self, number: int, request: Request, streamed: bool, follows: bool, speed: float) -> None:
        """A refusal is the stream's only event."""
        sink = functools.partial(self._pass_on, number)
        try:
            with self._lock:
                stream = self._engine.submit(request, sink, streamed=streamed, follows=follows, speed=speed)
                self._streams[number] = stream
        except Exception as error:
            self._link.tell("fail", number, portable(error))
        self._publish()

    def feed(self, number: int, ids: list[int], max_frames: float, is_open: bool) -> None:
        """Adds to a stream's text."""
        if (stream := self._streams.get(number)) and stream.feed:
            stream.feed.ids += ids
            stream.feed.max_frames, stream.feed.is_open = max_frames, is_open
            self._engine.wake()

    def cancel(self, number: int) -> None:
        """Stops a stream, unless it has ended."""
        if stream := self._streams.pop(number, None):
            stream.cancel()

    def cancel_all(self) -> None:
        """The worker has gone."""
        for number in list(self._streams):
            self.cancel(number)

    def encode(self, audio: np.ndarray, num_codebooks: int | None) -> concurrent.futures.Future:
        """`Codec.encode`."""
        return self._service.clips.submit(self._service.tts.references.encode, audio, num_codebooks)

    def cached_codes(self, key: bytes) -> np.ndarray | None:
        """`CodeCache.get`."""
        return self._service.tts.references.cache.get(key)

    def cache_codes(self, key: bytes, codes: np.ndarray) -> None:
        """`CodeCache.put`."""
        self._service.tts.references.cache.put(key, codes)

    def count(self, counter: str, label: str) -> None:
        """`Service.count`."""
        self._service.count(counter, label)

    def record(self, summary: Summary) -> None:
        """`Service.record`."""
        self._service.record(summary)

    def remember(self, request_id: str, outcome: dict[str, Any]) -> None:
        """`Service.remember`."""
        self._service.remember(request_id, outcome)

    def outcome(self, request_id: str) -> dict[str, Any] | None:
        """What any worker has had remembered."""
        return self._service.outcomes.get(request_id)

    def metrics(self) -> bytes:
        """Of all the workers together."""
        return self._service.metrics.text()

    def report(self, sockets: int) -> None:
        """How many WebSockets the worker has. The first call also shows that it is listening."""
        self._service.sockets_elsewhere[self] = sockets

    def _pass_on(self, number: int, event: Event) -> None:
        if isinstance(event, np.ndarray):
            return self._link.tell("hear", number, event)
        with self._lock:
            stream = self._streams.pop(number, None)
        self._publish()
        if not isinstance(event, Generation):
            self._link.tell("fail", number, portable(event))
        elif stream:
            self._link.tell("finish", number, event, stream.waited_s, stream.repeats, np.array(stream.drawn))
