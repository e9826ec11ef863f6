"""Encodes one response or file, a piece at a time. One resampler, stretcher and encoder last through all of it."""

import contextlib
import io
import os
import struct
import threading
from collections.abc import Callable, Iterator
from typing import IO, Any

import numpy as np

from omnijax.audio.av_frames import Frames, layout_name
from omnijax.audio.formats import (
    G711_FORMATS,
    MEDIA_TYPES,
    MP3_RATES,
    OUTPUT_RATES,
    Layout,
    checked_speed,
    file_format_of,
    output_layout,
)
from omnijax.audio.reading import to_float
from omnijax.audio.resampling import Converter
from omnijax.audio.stretching import Stretcher
from omnijax.files import replacing

__all__ = [
    "MEDIA_TYPES",
    "MP3_RATES",
    "OUTPUT_RATES",
    "Layout",
    "Writer",
    "file_format_of",
    "output_layout",
    "writing_file",
]

_UNKNOWN_SIZE = 0xFFFFFFFF
_STREAMED_MP3_LEVEL = "7"  # About half the time of the default, 5. docs/performance.md has its error on speech.


class Writer:
    """Converts audio from the layout `source` to `target`, changes its speed, and encodes it in a file format.

    With `streamed` it returns bytes as they come. Without, it returns the whole file at the end, with true lengths.
    With `into`, a seekable file, the whole file goes there instead, and nothing is held in memory.
    """

    def __init__(
        self,
        file_format: str,
        source: Layout,
        target: Layout,
        *,
        streamed: bool,
        speed: float | None = None,
        into: IO[bytes] | None = None,
    ) -> None:
        self._source, self._target, speed = source, target, checked_speed(speed)
        self._converter: Converter | None = None
        self._stretcher = Stretcher(target, speed) if speed != 1 else None
        file: Any = into or (_StreamBuffer() if streamed else io.BytesIO())
        self._file = file
        self._lock = threading.Lock()
        self._gives_whole_file = not (streamed or into)
        self._format = (_PcmEncoder if file_format in ("pcm", "wav") else _CompressedEncoder)(file_format, target, file)

    def write(self, samples: np.ndarray, *, last: bool = False) -> bytes:
        """Encodes [samples, channels], as int16 or floats, and returns any finished bytes. `last` ends the file."""
        with self._lock:
            return self._write(samples, last)

    def finish(self) -> bytes:
        """Ends the file, and returns the bytes that have not been returned yet."""
        return self.write(np.zeros((0, self._source.channels), np.int16), last=True)

    def close(self) -> None:
        """Stops using the file `into`, finished or not. Waits for a write in another thread to end first."""
        with self._lock:
            self._format.close()

    def _write(self, samples: np.ndarray, last: bool) -> bytes:
        if self._source != self._target:
            samples = self._converted(samples, last)
        samples = to_int16(samples)
        self._format.write(self._stretcher.push(samples, last) if self._stretcher else samples, last)
        if isinstance(self._file, _StreamBuffer):
            return self._file.take()
        return self._file.getvalue() if last and self._gives_whole_file else b""

    def _converted(self, samples: np.ndarray, last: bool) -> np.ndarray:
        """Returns samples in the target's layout. A stream that begins as int16 stays so, which spares conversions."""
        if self._converter is None:
            dtype = np.int16 if samples.dtype == np.int16 else np.float32
            self._converter = Converter(self._source, self._target, dtype)
        samples = to_int16(samples) if self._converter.dtype is np.int16 else to_float(samples)
        return self._converter.push(samples, last=last)


@contextlib.contextmanager
def writing_file(path: str | os.PathLike[str], source: Layout, speed: float | None = None) -> Iterator[Writer]:
    """Yields a writer to `path`, in the format that its extension asks for.

    The file appears, or is replaced, only once it is complete.
    """
    file_format = file_format_of(path)
    target = output_layout(file_format, source, None, None)
    with replacing(path) as file:
        writer = Writer(file_format, source, target, streamed=False, speed=speed, into=file)
        with contextlib.closing(writer):
            yield writer
            writer.finish()


def to_int16(samples: np.ndarray) -> np.ndarray:
    """Returns int16 or float samples as int16. Floats past full scale are clipped."""
    if samples.dtype == np.int16:
        return samples
    return np.clip(np.rint(samples * 32768), -32768, 32767).astype("<i2")


class _StreamBuffer:
    """Collects a stream's bytes as a file that cannot seek, so a header is written once, with its lengths left open."""

    def __init__(self) -> None:
        self._held: list[bytes] = []

    def seekable(self) -> bool:
        return False

    def write(self, data: bytes) -> int:
        self._held.append(bytes(data))
        return len(data)

    def take(self) -> bytes:
        """Returns the bytes written since the last call, and forgets them."""
        data, self._held = b"".join(self._held), []
        return data


class _PcmEncoder:
    """Writes 16-bit samples, bare or after a WAV header."""

    def __init__(self, file_format: str, layout: Layout, file: IO[bytes]) -> None:
        self._layout, self._file, self._size, self._wav = layout, file, 0, file_format == "wav"
        if self._wav:
            file.write(self._header(_UNKNOWN_SIZE))

    def write(self, pcm: np.ndarray, last: bool) -> None:
        self._size += self._file.write(pcm.tobytes())
        if last and self._wav and self._file.seekable():
            self._file.seek(0)
            self._file.write(self._header(min(self._size, _UNKNOWN_SIZE)))

    def close(self) -> None:
        pass

    def _header(self, size: int) -> bytes:
        rate, channels = self._layout.sample_rate, self._layout.channels
        riff = struct.pack("<4sI4s", b"RIFF", min(size + 36, _UNKNOWN_SIZE), b"WAVE")
        fmt = struct.pack("<4sIHHIIHH", b"fmt ", 16, 1, channels, rate, rate * channels * 2, channels * 2, 16)
        return riff + fmt + struct.pack("<4sI", b"data", size)


class _DeferringFile:
    """Keeps a file's first error for its owner to raise. Inside FFmpeg, PyAV would print a traceback for each."""

    def __init__(self, file: IO[bytes]) -> None:
        self._file = file
        self.error: OSError | None = None

    def write(self, data: bytes) -> int:
        self._try(self._file.write, data)
        return len(data)

    def tell(self) -> int:
        return self._file.tell()

    def seek(self, offset: int, whence: int = 0) -> int:
        return self._try(self._file.seek, offset, whence) or 0

    def _try(self, call: Callable[..., int], *arguments: Any) -> int | None:
        try:
            return None if self.error else call(*arguments)
        except OSError as error:
            self.error = error
            return None


class _CompressedEncoder:
    """Writes MP3, Opus, AAC, FLAC or bare G.711 with FFmpeg."""

    def __init__(self, file_format: str, layout: Layout, file: IO[bytes]) -> None:
        import av

        muxer, codec, bits_per_channel, options = {
            # The Xing header holds the true length, and is filled in at the end: too late for a stream.
            "mp3": ("mp3", "mp3", 96_000, {"id3v2_version": "0", "write_xing": str(int(file.seekable()))}),
            # A page of Ogg would otherwise hold back a second of audio.
            "opus": ("ogg", "libopus", 48_000, {} if file.seekable() else {"page_duration": "20000"}),
            "aac": ("adts", "aac", 64_000, {}),
            "flac": ("flac", "flac", 0, {"metadata_header_padding": "0"}),
            "mulaw": ("mulaw", "pcm_mulaw", 0, {}),
            "alaw": ("alaw", "pcm_alaw", 0, {}),
        }[file_format]
        # Without bitexact, Ogg would give the same speech another serial number each time.
        self._file = _DeferringFile(file)
        self._container = av.open(
            self._file if file.seekable() else file,
            "w",
            muxer,
            options={"flush_packets": "1", "fflags": "+bitexact", **options},
        )
        bit_rate = min(bits_per_channel * layout.channels, 4 * layout.sample_rate)
        is_streamed_mp3 = file_format == "mp3" and not file.seekable()
        self._bare_file = file if is_streamed_mp3 or file_format in G711_FORMATS else None  # It needs only its packets.
        effort = {"compression_level": _STREAMED_MP3_LEVEL} if is_streamed_mp3 else {}
        self._stream: Any = self._container.add_stream(
            codec, layout.sample_rate, effort, layout=layout_name(layout), bit_rate=bit_rate
        )
        self._frames = Frames(layout)

    def write(self, pcm: np.ndarray, last: bool) -> None:
        if len(pcm):
            self._put(self._stream.encode(self._frames.next(pcm)))
        if last:
            self._container.start_encoding()
            self._put(self._stream.encode(None))
            self._container.close()
        if self._file.error:
            raise self._file.error

    def _put(self, packets: list[Any]) -> None:
        if self._bare_file:  # The muxer would go through the GIL twice for each packet.
            self._bare_file.write(b"".join(packets))
        else:
            self._container.mux(packets)

    def close(self) -> None:
        """Closes the container, ignoring errors.

        Left to the garbage collector, it would write to a closed file, and PyAV would raise that in a later call.
        """
        with contextlib.suppress(Exception):
            self._container.close()
