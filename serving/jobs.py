"""Runs speech on the event loop, encodes it, and accounts for it."""

import asyncio
import functools
import logging
import time
from collections.abc import AsyncGenerator, Callable, Iterable, Sequence
from typing import Any, Self

import numpy as np
from starlette.exceptions import HTTPException

from omnijax.errors import OverloadedError
from omnijax.listening.transcript import Word
from omnijax.serving import limits
from omnijax.serving.encoding.admission import Place
from omnijax.serving.encoding.encoder import Recipe
from omnijax.serving.encoding.reply import ReplyEncoder
from omnijax.serving.keys import current_key
from omnijax.serving.metrics import Playback, Summary
from omnijax.serving.pools import on_this_loop
from omnijax.serving.service import Service, ValidatedRequest
from omnijax.speech.narration import Narration, SpeechEvent, SpeechStats
from omnijax.speech.script import Spoken
from omnijax.text.subtitles import subtitles

logger = logging.getLogger(__name__)

_BLOCK_BYTES = 3 << 18  # a multiple of 3, so that blocks in base64 can be joined


class Feed:
    """Speaks one text after another in one voice, and queues the events for a route to await."""

    def __init__(
        self, service: Service, validated: ValidatedRequest, *, streamed: bool, one_text: bool = False
    ) -> None:
        self.validated, self.streamed = validated, streamed
        self.error: Exception | None = None
        self.place: Place | None = None
        self._release: Callable[[], None] | None = None  # of its key's stream
        self._service, self._admission, self.key = service, service.admission, current_key.get()
        self._recipe = Recipe(validated.file_format, service.tts.layout, validated.layout, validated.speed, streamed)
        self._events: asyncio.Queue[SpeechEvent | None] = asyncio.Queue()
        engine, sink, call_soon = service.tts.engine, self._events.put_nowait, on_this_loop()
        self.wake = functools.partial(call_soon, sink, None)  # makes `next` return, from any thread
        self.narration = Narration(
            engine,
            validated.narrator,
            sink,
            streamed=streamed,
            speed=validated.speed,
            one_text=one_text,
            call_soon=call_soon,
        )

    async def enter(self) -> float:
        """Takes one of its key's streams and waits for a place on an encoder. Returns the seconds that it waited."""
        self._release = await self._service.take_stream(self.key)
        try:
            self.place = await self._admission.enter(self._recipe)
        except BaseException:
            self.leave()
            raise
        return self.place.waited_s

    def leave(self) -> None:
        """Gives up the place on an encoder and the key's stream, if it has them."""
        if self.place:
            self._admission.leave(self.place)
        if self._release:
            self._release()
        self.place = self._release = None

    def fail(self, error: Exception) -> None:
        """Gives up the texts that are still to come."""
        self.narration.cancel()
        self.error = self.error or error

    async def next(self) -> np.ndarray | Spoken | None:
        """Returns the next chunk, the end of a piece, or None if it was woken. After an error, every call raises it."""
        if self.error is None:
            if not isinstance(event := await self._events.get(), Exception):
                return event
            self.error = event
        raise self.error


class Job:
    """Encodes one text of a feed. As a context, it logs and counts the text however that ends.

    If the feed has no place on an encoder, the text waits for one, which the texts after it keep.
    """

    def __init__(self, service: Service, feed: Feed, request_id: str, arrived: float | None = None) -> None:
        self._service, self.feed, self.validated, self.id = service, feed, feed.validated, request_id
        self._arrived = arrived or time.monotonic()
        self.stats = SpeechStats.of(self.validated.narrator, service.tts.sample_rate, self.validated.speed)
        self._words_sent = 0
        if self.stats.timer:
            self.stats.timer.on_ready = feed.wake
        self.abort_reason = "closed"
        self.notices: tuple[str, ...] = ()  # about its text
        self.size = self._on_disk = 0  # bytes of audio so far
        self._owns_feed = self._ended = False
        self._playback, self._waited_s = Playback(), 0.0
        self._encoder: ReplyEncoder | None = None

    @classmethod
    async def alone(
        cls,
        service: Service,
        validated: ValidatedRequest,
        pieces: Sequence[str],
        request_id: str,
        arrived: float,
        *,
        streamed: bool,
    ) -> Self:
        """Starts a text on a feed of its own, which ends with it. The engine gets it once an encoder has room."""
        job = cls(service, Feed(service, validated, streamed=streamed, one_text=True), request_id, arrived)
        job._owns_feed, job.notices = True, validated.narrator.notices(pieces)
        job._waited_s = await job.feed.enter()
        try:
            job.feed.narration.say(pieces)
        except BaseException:
            job.feed.leave()
            raise
        return job

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: Any, error: BaseException | None, trace: Any) -> None:
        self._ended |= self.was_refused(error)  # That is logged and counted as the 429 that it becomes.
        self.abort("error" if isinstance(error, Exception) and error is self.feed.error else self.abort_reason)
        if self._owns_feed:
            self.feed.narration.cancel()
        if self._owns_feed or error:
            self.feed.leave()
        if self._encoder:
            self._encoder.close()
        if self.stats.timer:
            self.stats.timer.cancel()
        self._count_disk(0)

    def was_refused(self, error: BaseException | None) -> bool:
        """Tells whether `error` means that the text never got a slot, and may be sent again."""
        return isinstance(error, OverloadedError) and not self.stats.num_samples

    @property
    def elapsed_s(self) -> float:
        """Returns the time since the request arrived."""
        return time.monotonic() - self._arrived

    async def stream(self) -> AsyncGenerator[bytes]:
        """Yields the audio as it is made. The last part, which may be empty, comes when `finished` is already true.

        With word times, a part is also yielded whenever `new_timestamps` has something.
        """
        if not self.feed.place:
            self._waited_s += await self.feed.enter()
        assert self.feed.place
        self._encoder = encoder = ReplyEncoder(self._service.admission, self.feed.place)
        timer = self.stats.timer
        while True:
            if timer and timer.is_far_behind:
                await timer.next_ready()
            if timer and timer.take():
                yield b""
            if (event := await self.feed.next()) is None:
                continue
            self._count(event)
            if isinstance(event, np.ndarray):
                for part in encoder.parts(event):
                    written = await encoder.write(part)
                    self.size += written.size
                    self._count_disk(written.on_disk)
                    if written.data:
                        yield written.data
                self.feed.narration.taken(event)
            elif event.last:
                written = await encoder.write(np.zeros((0, self._service.tts.layout.channels), np.int16), last=True)
                self.size += written.size
                if self._owns_feed or not self.feed.streamed:
                    self.feed.leave()
                data = written.data
                while timer and not timer.is_idle:
                    yield data
                    data = b""
                    await timer.next_ready()
                    timer.take()
                self._succeed()
                yield data
                return

    def new_timestamps(self) -> list[dict[str, Any]]:
        """Returns the words that have been timed since the last call."""
        words = self.stats.timer.words[self._words_sent :] if self.stats.timer else []
        self._words_sent += len(words)
        return _timestamps(word.shifted(0, self.validated.speed) for word in words)

    @property
    def finished(self) -> bool:
        """Tells whether all the audio has been made."""
        return self._ended

    async def record(self) -> None:
        """Makes the whole file, for `blocks` to read."""
        assert not self.feed.streamed
        async for _ in self.stream():
            pass

    async def blocks(self, size: int = _BLOCK_BYTES) -> AsyncGenerator[bytes]:
        """Yields the file that `record` made."""
        assert self._encoder
        for start in range(0, self.size, size):
            yield await self._encoder.read(min(size, self.size - start))

    def outcome(self, subtitle_format: str | None = None) -> dict[str, Any]:
        """Returns what a client is told at the end."""
        stats, audio_rows = self.stats, self.stats.audio_rows
        usage = {
            "input_tokens": stats.prompt_rows,
            "output_tokens": stats.num_frames,
            "total_tokens": stats.prompt_rows + stats.num_frames,
            "input_token_details": {"text_tokens": stats.prompt_rows - audio_rows, "audio_tokens": audio_rows},
        }
        cues = {"subtitles": subtitles(stats.cues, subtitle_format, self.validated.speed)} if subtitle_format else {}
        words = {"timestamps": _timestamps(stats.words)} if stats.timer else {}
        return {"finish_reason": stats.finish_reason, "usage": usage, **cues, **words, **_warning(stats.notices)}

    def warning(self) -> dict[str, str]:
        """Returns a field that says what the model cannot read well or has spoken too briefly, if there is any."""
        return _warning([*self.notices, *self.stats.notices])

    def abort(self, reason: str) -> None:
        """Accounts for a text that will not be finished."""
        if not self._ended:
            self._ended = True
            self._service.monitor.count("aborted", reason)
            logger.info("%s: %s after %.2f s of audio", self.id, reason, self.stats.seconds)

    def _count_disk(self, size: int) -> None:
        """Notes how much of this reply lies in a temporary file, and raises if that takes the server past its limit."""
        self._service.temporary_bytes += size - self._on_disk
        self._on_disk = size
        if size and self._service.temporary_bytes > limits.TEMPORARY_BYTES:
            most = f"{limits.TEMPORARY_BYTES >> 20} MiB"
            status = 413 if size > limits.TEMPORARY_BYTES else 429
            raise HTTPException(status, f"whole replies may take {most} together; stream, or send less at once")

    def _count(self, event: np.ndarray | Spoken) -> None:
        self.stats.add(event)
        if isinstance(event, Spoken):
            self._waited_s += event.waited_s
            if event.guard:
                self._service.monitor.count("guarded", event.guard)
            if event.redrawn:
                self._service.monitor.count("guarded", "redrawn")
        else:
            self._playback.add(self.elapsed_s, len(event) / self.stats.sample_rate / self.validated.speed)

    def _succeed(self) -> None:
        self._ended = True
        stats, elapsed_s = self.stats, self.elapsed_s
        sizes = stats.prompt_rows, stats.num_frames, stats.num_samples, stats.seconds
        playing = self.feed.streamed, self._playback.first_audio_s, self._playback.underrun_s
        key_name = self.feed.key.name if self.feed.key else None
        self._service.monitor.record(
            Summary(stats.finish_reason, *sizes, elapsed_s, self._waited_s, *playing, key_name)
        )
        logger.info("%s: %s, %.2f s of audio in %.3f s", self.id, stats.finish_reason, stats.seconds, elapsed_s)


def _timestamps(words: Iterable[Word]) -> list[dict[str, Any]]:
    """Returns words in vllm-omni's form."""
    return [{"word": word, "start_ms": round(1000 * start), "end_ms": round(1000 * end)} for word, start, end in words]


def _warning(notices: Sequence[str]) -> dict[str, str]:
    return {"warning": "; ".join(notices)} if notices else {}
