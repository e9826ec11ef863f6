"""Decodes sound that comes with no container, a piece at a time: 16-bit PCM, or the telephone's G.711."""

import functools
from typing import Any

import numpy as np

from omnijax.audio.formats import G711_FORMATS, Layout
from omnijax.audio.resampling import Converter


class RawReader:
    """Turns mono "pcm", "mulaw" or "alaw" at `source_rate` into int16 at `target_rate`. A piece may split a sample."""

    def __init__(self, file_format: str, source_rate: int, target_rate: int) -> None:
        self._table = _g711_table(file_format) if file_format in G711_FORMATS else None
        self._layouts, self._odd_byte = (Layout(source_rate, 1), Layout(target_rate, 1)), b""
        self._converter: Converter | None = None

    def seconds_of(self, data: bytes) -> float:
        """Returns how long a piece plays."""
        return len(data) / (2 if self._table is None else 1) / self._layouts[0].sample_rate

    def read(self, data: bytes, *, flush: bool = False) -> np.ndarray:
        """Returns the samples that are now settled. With `flush` that is all of them, and a new stream begins."""
        if self._table is None:
            data = self._odd_byte + data
            samples, self._odd_byte = np.frombuffer(data, "<i2", len(data) // 2), data[len(data) // 2 * 2 :]
        else:
            samples = self._table[np.frombuffer(data, np.uint8)]
        if self._layouts[0] == self._layouts[1]:
            return samples
        converter = self._converter or Converter(*self._layouts, np.int16)
        self._converter = None if flush else converter
        return converter.push(samples[:, None], last=flush)[:, 0]


@functools.cache
def _g711_table(law: str) -> np.ndarray:
    """Returns the sample that each byte stands for, as FFmpeg decodes it."""
    import av

    decoder: Any = av.CodecContext.create(f"pcm_{law}", "r")
    decoder.sample_rate, decoder.layout = 8000, "mono"
    return decoder.decode(av.Packet(bytes(range(256))))[0].to_ndarray()[0]
