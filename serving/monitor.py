"""Keeps a server's metrics and the outcomes of its replies, and answers for its health."""

import collections
import threading
from collections.abc import Callable, Hashable
from typing import Any, Protocol

from omnijax.engine.client import Load
from omnijax.serving.metrics import Metrics, Summary

Outcome = dict[str, Any]
"""The finish reason, usage and subtitles of a reply, or the transcript of a chat's."""

_REMEMBERED_OUTCOMES, _REMEMBERED_TRANSCRIPTS = 1024, 16_384


class Monitor(Protocol):
    """Is told what the routes have done, and answers for every process of the server."""

    def count(self, counter: str, label: str) -> None:
        """Adds one to the counter "failed", "aborted" or "guarded"."""

    def record(self, summary: Summary) -> None:
        """Counts a text that was spoken to its end."""

    def record_transcription(self, audio_s: float, elapsed_s: float, key_name: str | None) -> None:
        """Counts a clip that was transcribed to its end."""

    def record_unit(self, spoke: bool, elapsed_s: float) -> None:
        """Counts a unit of a call, which was answered that long after its last sample came."""

    def remember(self, request_id: str, outcome: Outcome) -> None:
        """Keeps how a stream ended, which its headers went out too early to say."""

    def set_sockets(self, count: int) -> None:
        """Notes how many WebSockets this process has open."""

    async def take_stream(self, key_name: str, limit: int | None) -> bool:
        """Counts one more stream of a key, unless it has `limit` already. Returns whether it did."""

    def release_stream(self, key_name: str) -> None:
        """Counts one stream less of a key."""

    async def health(self) -> dict[str, Any]:
        """Returns what a healthy server answers."""
        return {"status": "healthy"}

    async def metrics_text(self) -> bytes:
        """Returns the metrics in Prometheus's text format."""

    async def outcome(self, request_id: str) -> Outcome | None:
        """Returns what was remembered under an id, if it is recent enough."""


class LocalMonitor(Monitor):
    """Keeps everything in this process. `load` is asked each time that the metrics are read."""

    def __init__(self, load: Callable[[], Load], model_name: str, metrics_prefix: str) -> None:
        self.outcomes: collections.OrderedDict[str, Outcome] = collections.OrderedDict()
        self._sockets: dict[Hashable, int] = {}
        self._streams, self._counting = collections.Counter[str](), threading.Lock()
        self.metrics = Metrics(load, model_name, metrics_prefix, lambda: sum(list(self._sockets.values())))

    def count(self, counter: str, label: str) -> None:
        getattr(self.metrics, counter)(label).inc()

    def record(self, summary: Summary) -> None:
        self.metrics.record(summary)

    def record_transcription(self, audio_s: float, elapsed_s: float, key_name: str | None) -> None:
        self.metrics.record_transcription(audio_s, elapsed_s, key_name)

    def record_unit(self, spoke: bool, elapsed_s: float) -> None:
        self.metrics.record_unit(spoke, elapsed_s)

    def remember(self, request_id: str, outcome: Outcome) -> None:
        self.outcomes.pop(request_id, None)
        self.outcomes[request_id] = outcome
        if len(self.outcomes) > (_REMEMBERED_TRANSCRIPTS if "transcript" in outcome else _REMEMBERED_OUTCOMES):
            self.outcomes.popitem(last=False)

    def set_sockets(self, count: int, process: Hashable = None) -> None:
        self._sockets[process] = count

    async def take_stream(self, key_name: str, limit: int | None) -> bool:
        return self.change_streams(key_name, 1, limit)

    def release_stream(self, key_name: str) -> None:
        self.change_streams(key_name, -1)

    def change_streams(self, key_name: str, change: int, limit: int | None = None) -> bool:
        """Adds to a key's count of streams, from any thread, unless that would pass `limit`. Returns whether it did."""
        with self._counting:
            if limit and self._streams[key_name] + change > limit:
                self.metrics.key_refused(key_name).inc()
                return False
            self._streams[key_name] += change
            self.metrics.key_streams(key_name).set(self._streams[key_name])
            return True

    async def metrics_text(self) -> bytes:
        return self.metrics.text()

    async def outcome(self, request_id: str) -> Outcome | None:
        return self.outcomes.get(request_id)
