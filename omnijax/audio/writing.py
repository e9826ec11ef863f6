"""Encodes one response or file, a piece at a time. One resampler and one encoder last through all of it."""

import dataclasses
import io
import os
import struct
from pathlib import Path
from typing import Protocol

import numpy as np

from omnijax.audio.reading import remix, to_float
from omnijax.audio.resampling import Resampler
from omnijax.errors import InputError

MEDIA_TYPES = {"mp3": "audio/mpeg", "wav": "audio/wav", "pcm": "audio/pcm"}
MP3_RATES = (8000, 11025, 12000, 16000, 22050, 24000, 32000, 44100, 48000)
OUTPUT_RATES = range(4000, 192_001)


@dataclasses.dataclass(frozen=True)
class Layout:
    """The rate and channel count of some audio."""

    sample_rate: int
    channels: int


def output_layout(file_format: str, default: Layout, sample_rate: int | None, channels: int | None) -> Layout:
    """The layout that was asked for, checked; where nothing was asked, the nearest to `default` that fits."""
    if channels not in (None, 1, 2):
        raise InputError(f"channels must be 1 or 2, not {channels}", "channels")
    if sample_rate is None:
        fitting = (rate for rate in MP3_RATES if rate >= default.sample_rate)
        sample_rate = next(fitting, MP3_RATES[-1]) if file_format == "mp3" else default.sample_rate
    elif file_format == "mp3" and sample_rate not in MP3_RATES:
        raise InputError(f"mp3 cannot be {sample_rate} Hz; it has {', '.join(map(str, MP3_RATES))}", "sample_rate")
    elif sample_rate not in OUTPUT_RATES:
        raise InputError(f"sample_rate must be from 4000 to 192000, not {sample_rate}", "sample_rate")
    return Layout(sample_rate, channels or min(default.channels, 2))


def file_format_of(path: str | os.PathLike[str]) -> str:
    """The format that a file's extension asks for."""
    if (extension := Path(path).suffix.lower()[1:]) not in MEDIA_TYPES:
        raise InputError(f"cannot tell a format from the name {os.fspath(path)!r}; end it in .wav, .mp3 or .pcm")
    return extension


class Writer:
    """With `streamed` it gives bytes as they come. Without, it gives the whole file at the end, with true lengths."""

    def __init__(self, file_format: str, source: Layout, target: Layout, *, streamed: bool) -> None:
        self._source, self._target = source, target
        self.is_trivial = source == target and file_format != "mp3"
        self._resampler = None
        if source.sample_rate != target.sample_rate:
            self._resampler = Resampler(source.sample_rate, target.sample_rate, target.channels)
        self._format: _Format = (
            _Mp3(target, streamed) if file_format == "mp3" else _Pcm(target, streamed, wav=file_format == "wav")
        )

    def write(self, samples: np.ndarray, *, last: bool = False) -> bytes:
        """Takes [samples, channels], as int16 or floats."""
        if self._source != self._target:
            audio = remix(to_float(samples).T, self._target.channels)
            samples = (self._resampler.push(audio, last=last) if self._resampler else audio).T
        if samples.dtype != np.int16:
            samples = np.clip(np.rint(samples * 32768), -32768, 32767).astype("<i2")
        return self._format.write(samples, last)

    def finish(self) -> bytes:
        """Whatever is still held."""
        return self.write(np.zeros((0, self._source.channels), np.int16), last=True)


class _Format(Protocol):
    def write(self, pcm: np.ndarray, last: bool) -> bytes: ...


class _Pcm:
    def __init__(self, layout: Layout, streamed: bool, *, wav: bool) -> None:
        self._layout, self._streamed, self._needs_header = layout, streamed, wav
        self._held: list[bytes] = []

    def write(self, pcm: np.ndarray, last: bool) -> bytes:
        self._held.append(pcm.tobytes())
        if not (self._streamed or last):
            return b""
        data, self._held = b"".join(self._held), []
        if self._needs_header:
            self._needs_header = False
            return self._wav_header(0xFFFFFFFF if self._streamed else len(data)) + data
        return data

    def _wav_header(self, size: int) -> bytes:
        rate, channels = self._layout.sample_rate, self._layout.channels
        riff = struct.pack("<4sI4s", b"RIFF", min(size + 36, 0xFFFFFFFF), b"WAVE")
        fmt = struct.pack("<4sIHHIIHH", b"fmt ", 16, 1, channels, rate, rate * channels * 2, channels * 2, 16)
        return riff + fmt + struct.pack("<4sI", b"data", size)


class _Mp3:
    def __init__(self, layout: Layout, streamed: bool) -> None:
        import av

        self._buffer, self._streamed, self._samples = io.BytesIO(), streamed, 0
        self._layout = "mono" if layout.channels == 1 else "stereo"
        # The Xing header holds the true length, and is filled in at the end: too late for a stream.
        options = {"id3v2_version": "0", "write_xing": str(int(not streamed)), "flush_packets": "1"}
        self._container = av.open(self._buffer, "w", format="mp3", options=options)
        bit_rate = min(96_000 * layout.channels, 4 * layout.sample_rate)
        self._stream = self._container.add_stream("mp3", layout.sample_rate, layout=self._layout, bit_rate=bit_rate)
        self._rate, self._sent = layout.sample_rate, 0

    def write(self, pcm: np.ndarray, last: bool) -> bytes:
        import av

        if len(pcm):
            frame = av.AudioFrame.from_ndarray(np.array(pcm, order="C").reshape(1, -1), "s16", self._layout)
            frame.sample_rate, frame.pts = self._rate, self._samples
            self._samples += len(pcm)
            self._container.mux(self._stream.encode(frame))
        if last:
            self._container.mux(self._stream.encode(None))
            self._container.close()
        if not (self._streamed or last):
            return b""
        data = bytes(self._buffer.getbuffer()[self._sent :])
        self._sent += len(data)
        return data
