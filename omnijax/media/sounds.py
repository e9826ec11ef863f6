"""Opens a clip that is part of a conversation. Unlike a voice's reference, it may be silent."""

import contextlib
import numbers
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from omnijax.audio.mixing import remix
from omnijax.audio.reading import check_clip, decode_clip, to_float
from omnijax.audio.resampling import resample
from omnijax.errors import InputError
from omnijax.media.sources import Source, digest_of, is_file, read_file

_MAX_CHANNELS = 16


class Sound(NamedTuple):
    """Holds a clip's samples, float32 [channels, samples], at their own rate."""

    samples: np.ndarray
    rate: int
    digest: bytes

    def length(self, rate: int) -> int:
        """Returns how many samples the clip has at another rate."""
        return -(-self.samples.shape[1] * rate // self.rate)

    def mono(self, rate: int) -> np.ndarray:
        """Returns the clip in one channel at another rate."""
        return resample(remix(self.samples, 1), self.rate, rate)[0]


def open_sound(source: Source) -> Sound:
    """Decodes a file, and stops as soon as it is too long; or takes (samples, sample rate)."""
    with _reworded():
        if is_file(source):
            content: bytes | np.ndarray = (data := read_file(source))
            samples, rate = decode_clip(data)
        else:
            if not (isinstance(source, tuple) and len(source) == 2 and isinstance(source[1], numbers.Real)):
                raise InputError("audio must be a path, a file's bytes, or (samples, sample rate)")
            samples, rate = np.atleast_2d(np.asarray(source[0])), int(float(source[1]))
            if samples.ndim != 2 or not 1 <= len(samples) <= _MAX_CHANNELS or samples.dtype.kind not in "fiu":
                raise InputError(f"samples must be numbers [channels, samples], not {list(samples.shape)}")
            content = samples = to_float(samples)
        check_clip(samples, rate, 0, may_be_silent=True)
    return Sound(samples, rate, b"%d " % rate + digest_of(content))


@contextlib.contextmanager
def _reworded() -> Iterator[None]:
    """Words the errors of the clips' reader, which speak of a voice's reference, for any audio."""
    try:
        yield
    except InputError as error:
        message = str(error).removesuffix("; 10 to 20 s works best")
        for words in ("the reference audio", "the reference"):
            message = message.replace(words, "the audio", 1) if message.startswith(words) else message
        raise InputError(message) from None
