"""What the workers share through the main process: metrics, outcomes of replies, references' codes, and calls."""

import asyncio
import concurrent.futures
from collections.abc import Sequence
from typing import Any

import numpy as np

from omnijax.serving.metrics import Summary
from omnijax.serving.monitor import LocalMonitor, Monitor, Outcome
from omnijax.serving.sockets.duplex.switchboard import Switchboard
from omnijax.serving.workers.link import Link
from omnijax.voices.references import CodeCache

_OUTCOME_TRIES, _OUTCOME_DELAY_S = 4, 0.05


class Hub:
    """Answers one worker's calls in the main process, from the monitor and the cache that all workers share."""

    def __init__(self, monitor: LocalMonitor, codes: CodeCache, workers: Sequence[Link] = ()) -> None:
        self._monitor, self._workers, self.record_unit = monitor, workers, monitor.record_unit
        self.count, self.record, self.remember = monitor.count, monitor.record, monitor.remember
        self.metrics_text, self.outcome = monitor.metrics.text, monitor.outcomes.get
        self.change_streams, self.record_transcription = monitor.change_streams, monitor.record_transcription
        self.get_codes, self.put_codes = codes.get, codes.put

    def set_sockets(self, count: int) -> None:
        """Notes how many WebSockets this worker has open."""
        self._monitor.set_sockets(count, self)

    def relay(self, worker: str, *arguments: Any) -> concurrent.futures.Future | None:
        """Passes a question about a call to the worker with that number, if there is one."""
        links = {str(number): link for number, link in enumerate(self._workers)}
        return links[worker].ask("answer_call", *arguments) if worker in links else None


def share_calls(calls: Switchboard, number: int, link: Link) -> None:
    """Lets the worker with that number reach the other workers' calls through the hub."""
    calls.number, calls.relay = number, lambda *arguments: asyncio.wrap_future(link.ask("relay", *arguments))


class WorkerMonitor(Monitor):
    """Passes everything on to the hub at the other end of a link."""

    def __init__(self, link: Link) -> None:
        self._link = link

    def count(self, counter: str, label: str) -> None:
        self._link.tell("count", counter, label)

    def record(self, summary: Summary) -> None:
        self._link.tell("record", summary)

    def record_transcription(self, audio_s: float, elapsed_s: float, key_name: str | None) -> None:
        self._link.tell("record_transcription", audio_s, elapsed_s, key_name)

    def record_unit(self, spoke: bool, elapsed_s: float) -> None:
        self._link.tell("record_unit", spoke, elapsed_s)

    def remember(self, request_id: str, outcome: dict[str, Any]) -> None:
        self._link.tell("remember", request_id, outcome)

    def set_sockets(self, count: int) -> None:
        self._link.tell("set_sockets", count)

    async def take_stream(self, key_name: str, limit: int | None) -> bool:
        if not limit:
            self._link.tell("change_streams", key_name, 1)
            return True
        taken = self._link.ask("change_streams", key_name, 1, limit)
        try:
            return await asyncio.shield(asyncio.wrap_future(taken))
        except asyncio.CancelledError:
            taken.add_done_callback(lambda _: self.release_stream(key_name) if taken.result() else None)
            raise

    def release_stream(self, key_name: str) -> None:
        self._link.tell("change_streams", key_name, -1)

    async def metrics_text(self) -> bytes:
        return await asyncio.wrap_future(self._link.ask("metrics_text"))

    async def outcome(self, request_id: str) -> Outcome | None:
        for _ in range(_OUTCOME_TRIES):  # The hub may not yet have heard from the worker that spoke.
            if known := await asyncio.wrap_future(self._link.ask("outcome", request_id)):
                return known
            await asyncio.sleep(_OUTCOME_DELAY_S)
        return None


class WorkerCodeCache(CodeCache):
    """Keeps a worker's own codes in front of the hub's, so a clip is encoded once, whichever worker it comes to."""

    def __init__(self, link: Link) -> None:
        super().__init__()
        self._link = link

    def get(self, key: bytes) -> np.ndarray | None:
        if key not in self and (codes := self._link.ask("get_codes", key).result()) is not None:
            super().put(key, codes)
        return super().get(key)

    def put(self, key: bytes, codes: np.ndarray) -> None:
        super().put(key, codes)
        self._link.tell("put_codes", key, codes)
