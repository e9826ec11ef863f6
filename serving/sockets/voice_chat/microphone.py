"""Gathers the sound that a client sends, and cuts it into the user's turns."""

from typing import NamedTuple

import numpy as np

from omnijax.audio.raw import RawReader
from omnijax.audio.reading import MAX_CLIP_SECONDS, to_float
from omnijax.audio.voice_activity import SAMPLE_RATE, TurnDetector
from omnijax.errors import InputError
from omnijax.serving.errors import Refusal
from omnijax.serving.sockets.voice_chat.schema import MAX_PADDING_MS, Format, Input

_PER_MS, _SAMPLE_BYTES = SAMPLE_RATE // 1000, 2
_LEAST_MS = 100
_IDLE_KEPT = 30 * SAMPLE_RATE  # While nobody speaks, this much waits for a client that commits by itself.


class Started(NamedTuple):
    """Says that the user has begun to speak. Times count all the sound since the socket opened."""

    start_ms: int


class Stopped(NamedTuple):
    """Says that a turn has ended, and holds its int16 samples."""

    end_ms: int
    samples: np.ndarray


class Microphone:
    """Holds the input buffer, at `SAMPLE_RATE`. It is plain Python, and one thread at a time may use it."""

    def __init__(self, settings: Input) -> None:
        self._settings, self._reader = settings, _reader(settings.format)
        self._buffer, self._end = bytearray(), 0  # the samples that come just before the position `_end`
        self._turn_start: int | None = None
        self._detector = self._new_detector()

    def configure(self, settings: Input) -> None:
        """Applies new settings from the next sound on. The buffer stays."""
        earlier, self._settings = self._settings, settings
        if settings.format != earlier.format:
            self._flush()
            self._reader = _reader(settings.format)
        if bool(settings.turn_detection) != bool(earlier.turn_detection):
            self._detector, self._turn_start = self._new_detector(), None

    def append(self, data: bytes) -> list[Started | Stopped]:
        """Takes sound in the input format, and returns what the user has turned out to do."""
        rule, held_s = self._settings.turn_detection, (self._end - self._start) / SAMPLE_RATE
        if self._reader.seconds_of(data) + (0 if rule else held_s) > MAX_CLIP_SECONDS:
            raise InputError(f"the input buffer takes {MAX_CLIP_SECONDS} s of sound; commit or clear it", "audio")
        self._keep(samples := self._reader.read(data))
        if not (rule and self._detector):
            return []
        events: list[Started | Stopped] = []
        silence, least = rule.silence_duration_ms * _PER_MS, rule.least_speech_ms * _PER_MS
        for begins, position in self._detector.push(to_float(samples), rule.threshold, silence, least):
            if begins:
                self._turn_start = max(position - rule.prefix_padding_ms * _PER_MS, self._start)
                self._take(self._turn_start)
                events.append(Started(self._turn_start // _PER_MS))
            else:
                events.append(Stopped(position // _PER_MS, self._take(position)))
                self._turn_start = None
        if self._turn_start is None:
            self._take(self._end - _IDLE_KEPT)
        return events

    def commit(self) -> np.ndarray:
        """Empties the buffer, and returns its samples. Raises if they are too few for a turn."""
        self._flush()
        if (held_ms := (self._end - self._start) // _PER_MS) < _LEAST_MS:
            message = f"the input buffer holds {held_ms} ms of sound, and a turn needs {_LEAST_MS} ms"
            raise Refusal(400, message, "input_audio_buffer_commit_empty")
        return self.clear()[-MAX_CLIP_SECONDS * SAMPLE_RATE :]

    def clear(self) -> np.ndarray:
        """Empties the buffer and forgets a turn that has begun. Returns what was there."""
        self._flush()
        self._turn_start = None
        if self._detector:
            self._detector.forget_turn()
        return self._take(self._end)

    @property
    def _start(self) -> int:
        return self._end - len(self._buffer) // _SAMPLE_BYTES

    def _new_detector(self) -> TurnDetector | None:
        longest = MAX_CLIP_SECONDS * SAMPLE_RATE - MAX_PADDING_MS * _PER_MS
        return TurnDetector(self._end, longest) if self._settings.turn_detection else None

    def _keep(self, samples: np.ndarray) -> None:
        self._buffer += samples.tobytes()
        self._end += len(samples)

    def _flush(self) -> None:
        """Takes the few samples that the resampler holds back."""
        self._keep(samples := self._reader.read(b"", flush=True))
        if self._detector:
            self._detector.hold(to_float(samples))

    def _take(self, position: int) -> np.ndarray:
        """Removes the samples before a position, and returns them."""
        size = max(position - self._start, 0) * _SAMPLE_BYTES
        taken = np.frombuffer(self._buffer[:size], np.int16)
        del self._buffer[:size]
        return taken


def whole_clip(data: bytes, sent_as: Format) -> np.ndarray:
    """Returns the samples of a turn that was sent in one piece."""
    reader = _reader(sent_as)
    if not _LEAST_MS / 1000 <= (seconds := reader.seconds_of(data)) <= MAX_CLIP_SECONDS:
        raise InputError(f"the audio lasts {seconds:.2f} s, and must last from {_LEAST_MS} ms to {MAX_CLIP_SECONDS} s")
    return reader.read(data, flush=True)


def _reader(sent_as: Format) -> RawReader:
    return RawReader(sent_as.file_format, sent_as.rate, SAMPLE_RATE)
