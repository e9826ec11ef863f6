"""Holds one scripted call in real time, and times what comes back."""

import asyncio
import base64
import dataclasses
import functools
import io
import json
import os
import time
from collections.abc import Sequence
from typing import Any

import numpy as np
from PIL import Image
from websockets.asyncio.client import ClientConnection, connect
from websockets.exceptions import WebSocketException

from omnijax.bench.client import PLAYER_DELAY_S
from omnijax.bench.target import Target
from omnijax.errors import OmnijaxError

UNIT_S = 1.0

_RATE, _APPENDS_A_UNIT, _FRAME_SIZE = 16000, 5, (640, 480)


@dataclasses.dataclass
class Player:
    """Plays one turn. It starts `PLAYER_DELAY_S` after the first sound, and later by what that lacks of a unit."""

    gaps_s: list[float] = dataclasses.field(default_factory=list)
    needed_delay_s: float = 0  # the least delay with which it would have had no gap
    audio_s: float = 0
    began: float | None = None

    def take(self, now: float, audio_s: float) -> None:
        """Takes a piece that arrived `now`, with which the turn has `audio_s` of sound."""
        if self.began is None:
            self.began = now + max(UNIT_S - audio_s, 0)
        late_s = now - self.began - self.audio_s
        if (gap_s := late_s - max(self.needed_delay_s, PLAYER_DELAY_S)) > 0:
            self.gaps_s.append(gap_s)
        self.needed_delay_s, self.audio_s = max(self.needed_delay_s, late_s), audio_s


class Caller:
    """Sends a unit of noise each second, in appends of 200 ms. `words` says for each unit how many it is to speak."""

    def __init__(self, target: Target, words: Sequence[int], has_camera: bool, timeout_s: float) -> None:
        self._target, self._words, self._has_camera, self._timeout_s = target, words, has_camera, timeout_s
        self.sound_s: list[float] = []  # from each speaking unit's last sample to its sound
        self.listen_s: list[float] = []  # likewise, to the word that the model listens
        self.players: list[Player] = []
        self.sample_rate: int | None = None
        self.error: str | None = None
        self._link: ClientConnection | None = None
        self._began, self._num_answered = 0.0, 0

    async def open(self, session: dict[str, Any]) -> None:
        """Opens the session, or notes why it could not."""
        try:
            async with asyncio.timeout(self._timeout_s):
                options: Any = {"additional_headers": self._target.authorization, "ssl": self._target.tls}
                url = self._target.url.replace("http", "ws", 1)
                self._link = await connect(
                    url, proxy=None, compression=None, max_size=None, open_timeout=None, ping_interval=None, **options
                )
                await self._link.send(json.dumps({"type": "session.update", "session": session}))
                self.sample_rate = (await self._next(self._link))["session"]["audio"]["output"]["format"]["rate"]
        except (OSError, WebSocketException, OmnijaxError, LookupError, ValueError) as error:
            self._fail(error)

    async def talk(self, began: float) -> None:
        """Holds the call from the time `began`, by `time.perf_counter`, until its last unit has been answered."""
        if self.error or not self._link:
            return
        self._began = began
        try:
            async with asyncio.TaskGroup() as both:
                both.create_task(self._send(self._link))
                both.create_task(self._receive(self._link))
        except* (OSError, WebSocketException, OmnijaxError) as errors:
            self._fail(errors.exceptions[0])
        await self.close()

    async def close(self) -> None:
        """Ends the session, and waits until the server has freed its place."""
        link, self._link = self._link, None
        if link:
            try:
                async with asyncio.timeout(self._timeout_s):
                    await link.send('{"type": "session.close"}')
                    async for _ in link:
                        pass
            except (OSError, WebSocketException):
                link.transport.abort()

    async def _send(self, link: ClientConnection) -> None:
        for count in range(1, _APPENDS_A_UNIT * len(self._words) + 1):
            append = _append(count % _APPENDS_A_UNIT)
            if self._has_camera and count % _APPENDS_A_UNIT == 0:
                append = b'%b, "video_frames": ["%b"]}' % (append[:-1], _new_frame())
            await asyncio.sleep(self._began + count * UNIT_S / _APPENDS_A_UNIT - time.perf_counter())
            await link.send(append, text=True)

    async def _receive(self, link: ClientConnection) -> None:
        while self._num_answered < len(self._words):
            async with asyncio.timeout(self._timeout_s):
                event = await self._next(link)
            now = time.perf_counter()
            if event["type"] == "response.created":
                self.players.append(Player())
            elif event["type"] == "response.listen":
                self.listen_s.append(self._answered(event["response"]["metadata"]["unit"], now, speaks=False))
            elif event["type"] == "response.output_audio.delta":
                self.sound_s.append(self._answered(event["metadata"]["unit"], now, speaks=True))
                player = self.players[-1]
                ack = {"type": "playback.ack", "response_id": event["response_id"], "played_ms": 1000 * player.audio_s}
                player.take(now, event["metadata"]["audio_duration_ms"] / 1000)
                await link.send(json.dumps(ack))
                await link.send(
                    json.dumps({"type": "session.event_ack", "server_event_seq": event["server_event_seq"]})
                )

    async def _next(self, link: ClientConnection) -> dict[str, Any]:
        event: dict[str, Any] = json.loads(await link.recv(decode=False))
        if event["type"] == "error":
            raise OmnijaxError(event["error"]["message"])
        return event

    def _answered(self, unit: int | None, now: float, *, speaks: bool) -> float:
        """Checks an answer against the script, and returns how long after its unit's last sample was due it came."""
        if unit is None:
            raise OmnijaxError("the client's sound came so late that the server put silence in its place")
        if unit != self._num_answered:
            raise OmnijaxError("a unit that was to speak had no sound")
        if speaks != bool(self._words[unit]):
            self.error = "a unit did not follow the script; the server may have had no talker free"
        self._num_answered += 1
        return now - self._began - (unit + 1) * UNIT_S

    def _fail(self, error: BaseException) -> None:
        timed_out = f"nothing came for {self._timeout_s:g} s"
        self.error = self._target.without_key(timed_out if isinstance(error, TimeoutError) else str(error))[:300]


@functools.cache
def _append(number: int) -> bytes:
    samples = 3000 * np.random.default_rng(number).standard_normal(_RATE // _APPENDS_A_UNIT)
    return b'{"type": "input_audio_buffer.append", "audio": "%b"}' % base64.b64encode(samples.astype("<i2").tobytes())


def _new_frame() -> bytes:
    """Returns a JPEG in base64. A comment at its start makes it a file that no cache has seen."""
    return base64.b64encode(b"\xff\xd8\xff\xfe\x00\x0e" + os.urandom(12)) + _picture()


@functools.cache
def _picture() -> bytes:
    """Returns all but the first marker of a JPEG of blurred noise, which is about as large as a camera's."""
    noise, file = np.random.default_rng(0).integers(0, 256, (60, 80, 3), np.uint8), io.BytesIO()
    Image.fromarray(noise).resize(_FRAME_SIZE, Image.Resampling.BICUBIC).save(file, "JPEG", quality=70)
    return base64.b64encode(file.getvalue()[2:])
