"""Sends the speech and the events of /v1/audio/speech/stream, in the order in which they were asked for."""

import asyncio
import base64
import collections
import contextlib
import dataclasses
import itertools
from typing import Any

from omnijax.serving import limits
from omnijax.serving.errors import Failure
from omnijax.serving.jobs import Feed, Job
from omnijax.serving.sockets.session import Session


@dataclasses.dataclass
class Unit:
    """Tracks a sentence, or whatever the granularity makes of the text."""

    job: Job
    text: str
    place: dict[str, Any]  # its id and indices
    chars: int = 0  # that wait to be spoken; -1 once it has ended, by a cap or an error perhaps before its text


class Outbox:
    """Sends its items from a task of its own, so that the session goes on reading messages."""

    def __init__(self, session: Session) -> None:
        self._session = session
        self.items: collections.deque[Unit | dict[str, Any]] = collections.deque()  # The first is being sent.
        self.waiting_chars = 0  # of its units
        self._sender: asyncio.Task[None] | None = None
        self._heard: Feed | None = None  # It keeps its place on an encoder until its utterance has been sent.

    def post(self, item: Unit | dict[str, Any]) -> None:
        """Queues a unit, or a message with its "type"."""
        self.items.append(item)
        if self._sender is None:
            self._sender = asyncio.create_task(self._send_all())

    async def clear(self, reason: str) -> None:
        """Drops all that waits, and its speech. Nothing that was posted is sent after this returns."""
        for unit in self.items:
            if isinstance(unit, Unit):
                unit.job.feed.narration.cancel()
                unit.job.abort(reason)
        if self._sender:
            self._sender.cancel()
            await asyncio.wait([self._sender])
        if self._heard:
            self._heard.leave()
        self.items.clear()
        self._sender, self.waiting_chars = None, 0

    async def _send_all(self) -> None:
        while self.items:
            if isinstance(item := self.items[0], Unit):
                await self._send_unit(item)
                self.waiting_chars -= item.chars
                item.chars = -1
            elif item["type"] == "session.close":
                await self._session.close(**fields_of(item))
            else:
                if item["type"] == "session.done" and self._heard:
                    self._heard.leave()
                await self._session.send(item["type"], **fields_of(item))
            self.items.popleft()
        self._sender = None

    async def _send_unit(self, unit: Unit) -> None:
        job, validated = unit.job, unit.job.validated
        if self._heard and self._heard is not job.feed:
            self._heard.leave()
        self._heard = job.feed
        layout = {"format": validated.file_format, **vars(validated.layout)}
        await self._session.send("audio.start", **unit.place, sentence_text=unit.text, **layout, **job.warning())
        try:
            with job:
                await self._send_audio(job, unit.place)
        except Exception as error:
            job.feed.fail(error)
            partial: dict[str, Any] = {"partial_audio": True, "action": "discard"} if job.size else {}
            partial |= {"text": unit.text} if job.was_refused(error) else {}
            await self._session.send("error", **error_fields(self._session.service.failed(job.id, error)), **partial)
            await self._session.send("audio.done", **unit.place, total_bytes=job.size, error=True)
        else:
            ending = {"duration_s": job.stats.seconds / validated.speed, **job.outcome()}
            await self._session.send("audio.done", **unit.place, total_bytes=job.size, error=False, **ending)

    async def _send_audio(self, job: Job, place: dict[str, Any]) -> None:
        """Sends binary messages. With word times it sends audio.chunk events instead, and the times in the last."""
        numbers, sent_ms = itertools.count(), 0

        async def send_chunk(data: bytes, start_ms: int, timestamps: list[Any] | None = None) -> int:
            end_ms = round(1000 * job.stats.seconds / job.validated.speed)
            if job.validated.file_format == "pcm" and job.feed.streamed:  # Some samples are still in the encoder.
                end_ms = round(500 * job.size / job.validated.layout.sample_rate / job.validated.layout.channels)
            span = {"chunk_id": next(numbers), "chunk_start_ms": start_ms, "chunk_end_ms": end_ms}
            sound = {"sample_rate": job.validated.layout.sample_rate, "audio_b64": base64.b64encode(data).decode()}
            await self._session.send("audio.chunk", **place, **span, **sound, timestamps=timestamps)
            return end_ms

        if not job.feed.streamed:
            await job.record()
        async with contextlib.aclosing(job.stream() if job.feed.streamed else job.blocks(limits.BODY_BYTES)) as audio:
            async for data in audio:
                if data and job.stats.timer:
                    sent_ms = await send_chunk(data, sent_ms)
                elif data:
                    await self._session.send_bytes(data)
        if job.stats.timer:
            await send_chunk(b"", 0, job.new_timestamps())


def fields_of(message: dict[str, Any]) -> dict[str, Any]:
    """Returns a message without its "type"."""
    return {name: value for name, value in message.items() if name != "type"}


def error_fields(failure: Failure) -> dict[str, Any]:
    """Returns the fields of the error event for a failure."""
    fields = failure.body
    return {"error_type": fields.pop("type"), **fields}
