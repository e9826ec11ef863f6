"""Sends speech requests, times their audio and discards it. A library's client would cost more than the server."""

import asyncio
import base64
import dataclasses
import json
import re
import time
from typing import Any

import httptools

from omnijax.bench.chat_events import ChatEvents
from omnijax.bench.clips import FRAME_S, Buffers
from omnijax.bench.events import Events, decoded_size
from omnijax.bench.playtime import PLAYTIMES, Playtime
from omnijax.bench.profiles import Profile
from omnijax.bench.target import Target
from omnijax.bench.workload import BenchRequest

PLAYER_DELAY_S = 0.1

_MAX_JSON_BYTES, _MAX_ERROR_CHARS = 4096, 300
# One buffer serves every connection, since each read is parsed before the next begins.
_BUFFER = memoryview(bytearray(1 << 20))


@dataclasses.dataclass(slots=True)
class Reply:
    """Records one request as its client saw it, with a player that starts `PLAYER_DELAY_S` after the first audio."""

    sample_rate: int
    channels: int
    started: float
    playtime: Playtime | None = None  # None for PCM
    padding_s: float = 0.0  # what the encoder added to the speech
    first_audio_s: float = 0.0
    total_s: float = 0.0
    num_bytes: int = 0
    shortfall_s: float = 0.0  # how much later the player would have had to start, never to run dry
    status: int | None = None
    media_type: str = ""
    resent: bool = False
    error: str | None = None
    frame_s: float = FRAME_S
    events: Events | None = None  # where the audio is to come as events: with word times, or in a chat

    @property
    def audio_s(self) -> float:
        """Returns the seconds of audio received so far."""
        if self.playtime:
            return self.playtime.seconds - self.padding_s
        return self.num_bytes / (2 * self.sample_rate * self.channels)

    def record_audio(self, num_bytes: int, now: float) -> None:
        """Counts audio that arrived at `now`, and notes how far it was behind the player."""
        elapsed_s = now - self.started
        if not self.audio_s:
            self.first_audio_s = elapsed_s
        self.shortfall_s = max(self.shortfall_s, elapsed_s - self.first_audio_s - PLAYER_DELAY_S - self.audio_s)
        self.num_bytes += num_bytes


class Client:
    """Makes one request at a time, on a connection that it keeps alive."""

    def __init__(self, target: Target, profile: Profile, timeout_s: float) -> None:
        self._target, self._profile, self._timeout_s = target, profile, timeout_s
        self._connection: _Connection | None = None

    async def connect(self) -> "_Connection":
        """Returns the open connection, or opens a new one."""
        if not (self._connection and self._connection.is_open):
            loop, target = asyncio.get_running_loop(), self._target
            async with asyncio.timeout(self._timeout_s):
                _, self._connection = await loop.create_connection(
                    lambda: _Connection(self._timeout_s), target.host, target.port, ssl=target.tls
                )
        return self._connection

    async def speak(self, job: BenchRequest) -> Reply:
        """Sends one speech request and returns its reply. A failure is not raised, but left in the reply's `error`."""
        request = (self._target.head(sum(map(len, job.body)), is_batch=job.is_batch), *job.body)
        reply = Reply(
            self._profile.sample_rate, self._profile.channels, time.perf_counter(), frame_s=self._profile.frame_s
        )
        if not job.is_batch and (playtime := PLAYTIMES.get(self._profile.file_format)):
            reply.playtime = playtime()
        if job.is_chat:
            reply.events = ChatEvents()
        elif not job.is_batch and self._profile.fields.get("word_timestamps") is True:
            reply.events = Events()
        try:
            was_idle = bool(self._connection and self._connection.is_open)
            connection = await self.connect()
            await connection.exchange(request, reply, job.hang_up_s)
            if was_idle and connection.dropped_unanswered:
                # HTTP lets a server close an idle connection while a request is on its way.
                reply.error, reply.resent = None, True
                await (await self.connect()).exchange(request, reply, job.hang_up_s)
        except OSError as error:
            reply.error = f"cannot connect: {str(error) or 'timed out'}"
        if reply.error:
            reply.error = " ".join(self._target.without_key(reply.error).split())[:_MAX_ERROR_CHARS]
        return reply

    def close(self) -> None:
        """Drops the connection, which cancels any request on it."""
        if self._connection:
            self._connection.close()


class _Connection(asyncio.BufferedProtocol):
    """Carries one request at a time over HTTP/1.1. The response parser calls the `on_` methods."""

    def __init__(self, timeout_s: float) -> None:
        self.is_open = self.dropped_unanswered = False
        self._timeout_s, self._loop = timeout_s, asyncio.get_running_loop()
        self._parser = httptools.HttpResponseParser(self)
        self._reply: Reply | None = None

    async def exchange(self, request: Buffers, reply: Reply, hang_up_s: float | None = None) -> None:
        """Sends a request, and fills in `reply` until the response ends or fails, or `hang_up_s` have passed."""
        if not self.is_open:
            reply.error = "the connection was closed before a reply"
            return
        self._reply, self._done = reply, self._loop.create_future()
        self._headers: dict[bytes, bytes] = {}
        self._json_body = b""
        self._last_read_at = time.perf_counter()
        if hang_up_s is None:
            self._timer = self._loop.call_later(self._timeout_s, self._check_silence)
        else:
            self._timer = self._loop.call_later(hang_up_s, self._fail, None)
        self._transport.writelines(request)
        try:
            await self._done
        finally:
            self._timer.cancel()

    def close(self) -> None:
        if self.is_open:
            self.is_open = False
            self._transport.abort()

    def connection_made(self, transport: Any) -> None:
        self._transport: asyncio.Transport = transport
        self.is_open = True

    def get_buffer(self, sizehint: int) -> memoryview:
        return _BUFFER

    def buffer_updated(self, nbytes: int) -> None:
        self._last_read_at = time.perf_counter()
        try:
            self._parser.feed_data(_BUFFER[:nbytes])
        except (httptools.HttpParserError, httptools.HttpParserUpgrade) as error:
            self._fail(f"the reply is not valid HTTP: {error}")

    def connection_lost(self, exc: Exception | None) -> None:
        self.is_open = False
        if not (reply := self._reply):
            return
        if reply.status is None:
            self.dropped_unanswered = not self._headers
            self._finish("the connection was closed before a reply")
        elif reply.status == 200 and (exc or self._headers.keys() & {b"content-length", b"transfer-encoding"}):
            self._finish("the reply was cut short")
        else:
            self._finish()

    def on_header(self, name: bytes, value: bytes) -> None:
        if self._reply:
            self._headers[name.lower()] = value.strip()

    def on_headers_complete(self) -> None:
        if (reply := self._reply) and (status := self._parser.get_status_code()) >= 200:
            reply.status = status
            reply.media_type = self._headers.get(b"content-type", b"").decode("latin-1").split(";")[0].lower()
            if reply.events and reply.media_type == "text/event-stream":
                reply.media_type = ""  # That of the audio inside is not stated.
            reply.sample_rate = self._integer_header(b"x-sample-rate") or reply.sample_rate
            reply.channels = self._integer_header(b"x-channels") or reply.channels
            if re.fullmatch(rb"0\.0{0,2}[1-9]\d*", frame_s := self._headers.get(b"x-frame-seconds", b"")):
                reply.frame_s = float(frame_s)

    def on_body(self, body: bytes) -> None:
        if not (reply := self._reply):
            return
        if reply.status != 200 or reply.media_type == "application/json":
            self._json_body += body[: _MAX_JSON_BYTES - len(self._json_body)]
            return
        if not reply.events:
            return self._on_audio(reply, len(body), body)
        for audio in reply.events.add(body):
            self._on_audio(reply, decoded_size(audio), base64.b64decode(audio) if reply.playtime else b"")

    def _on_audio(self, reply: Reply, num_bytes: int, data: bytes) -> None:
        reply.record_audio(num_bytes, self._last_read_at)
        if reply.playtime:
            try:
                reply.playtime.add(data)
            except (ValueError, LookupError):
                self._fail(f"the reply ({reply.media_type or 'of no type'}) is not in the format asked for")

    def on_message_complete(self) -> None:
        if self._reply and self._reply.status is None:
            return
        self._finish()
        if not self._parser.should_keep_alive():
            self.close()

    def _integer_header(self, header: bytes) -> int | None:
        value = self._headers.get(header, b"")
        return int(value) if value.isdigit() else None

    def _check_silence(self) -> None:
        """Fails the request if nothing has come for the whole timeout, and otherwise sets the timer again."""
        if (left_s := self._last_read_at + self._timeout_s - time.perf_counter()) > 0:
            self._timer = self._loop.call_later(left_s, self._check_silence)
        else:
            self._fail(f"timed out: nothing came for {self._timeout_s:g} s")

    def _fail(self, error: str | None) -> None:
        self._finish(error)
        self.close()

    def _finish(self, error: str | None = None) -> None:
        reply, self._reply = self._reply, None
        if not reply:
            return
        reply.total_s = time.perf_counter() - reply.started
        if reply.status in (None, 200):
            reply.error = error or _batch_error(self._json_body)
        else:
            reply.error = f"HTTP {reply.status}: {_error_message(self._json_body)}"
        if not self._done.done():
            self._done.set_result(None)


def _batch_error(opening: bytes) -> str | None:
    """Returns an error if a reply's opening says that items of a batch failed. The rest is too large to parse."""
    if not (failed := re.search(rb'"failed": *([1-9]\d*)', opening)):
        return None
    reason = re.search(rb'"(?:error|message)": *"([^"]*)', opening)
    return f"{int(failed[1])} of the batch's items failed" + (
        f": {reason[1].decode(errors='replace')}" if reason else ""
    )


def _error_message(body: bytes) -> str:
    """Returns the message in OpenAI's error envelope, or else the whole body."""
    try:
        return str(json.loads(body)["error"]["message"])
    except (ValueError, LookupError, TypeError):
        return body.decode(errors="replace")
