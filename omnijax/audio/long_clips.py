"""Reads a clip of hours a few seconds at a time, as mono at one rate."""

import contextlib
import io
import itertools
import numbers
import os
import shutil
import tempfile
from collections.abc import Iterable, Iterator
from typing import IO

import numpy as np

from omnijax.audio.mixing import remix
from omnijax.audio.reading import CLIP_RATES, frame_samples, opened_clip, to_float
from omnijax.audio.resampling import Resampler
from omnijax.audio.wav_header import normalize_header
from omnijax.errors import InputError

MAX_HOURS = 12

LongClip = str | os.PathLike[str] | bytes | IO[bytes] | tuple[np.ndarray, int]
"""A file's path, its bytes or an open binary file, or (samples [channels, samples] or [samples], sample rate)."""

_Block = tuple[np.ndarray, int]
_BLOCK_SAMPLES = 1 << 18  # over all channels
_HEAD_BYTES = 1 << 20
_MAX_CHANNELS, _MAX_RATE_CHANGES = 16, 1000


def mono_blocks(clip: LongClip, rate: int) -> Iterator[np.ndarray]:
    """Yields a clip as float32 [samples] at `rate`, in order. An error's `param` is "file", and it names a path."""
    try:
        yield from _resampled(_array_blocks(clip) if isinstance(clip, tuple) else _file_blocks(clip), rate)
    except (InputError, OSError) as error:
        reason = (isinstance(error, OSError) and error.strerror) or str(error).replace("the reference", "the clip")
        where = f"{os.fspath(clip)!r:.200}: " if isinstance(clip, str | os.PathLike) else ""
        raise InputError(where + reason, "file") from None


def _resampled(blocks: Iterable[_Block], target: int) -> Iterator[np.ndarray]:
    seconds = 0.0
    for changes, (rate, run) in enumerate(itertools.groupby(blocks, key=lambda block: block[1])):
        if rate not in CLIP_RATES:
            raise InputError(f"the clip's sample rate is {rate} Hz; it must be from 1000 to 384000")
        if changes == _MAX_RATE_CHANGES:
            raise InputError("the clip is damaged: its rate keeps changing")
        resampler = Resampler(rate, target, 1) if rate != target else None
        for audio, _ in run:
            _check_length(seconds := seconds + audio.shape[1] / rate)
            if not np.isfinite(audio).all():
                raise InputError("the clip holds NaN or infinite samples")
            yield (resampler.push(remix(audio, 1)) if resampler else remix(audio, 1))[0]
        if resampler:
            yield resampler.push(np.zeros((1, 0), np.float32), last=True)[0]


def _array_blocks(clip: tuple) -> Iterator[_Block]:
    if len(clip) != 2 or not isinstance(clip[1], numbers.Real) or not 0 < float(clip[1]) < np.inf:
        raise InputError("samples must be given as (samples, sample rate)")
    samples, rate = np.atleast_2d(np.asarray(clip[0])), int(float(clip[1]))
    if samples.ndim != 2 or not 1 <= len(samples) <= _MAX_CHANNELS or samples.dtype.kind not in "fiu":
        raise InputError(f"the samples must be numbers [channels, samples], not {samples.dtype} {list(samples.shape)}")
    _check_length(samples.shape[1] / clip[1])
    for start in range(0, samples.shape[1], _BLOCK_SAMPLES):
        yield to_float(samples[:, start : start + _BLOCK_SAMPLES]), rate


def _file_blocks(clip: str | os.PathLike[str] | bytes | IO[bytes]) -> Iterator[_Block]:
    with _seekable(clip) as file, opened_clip(file) as (frames, stated_s):
        _check_length(stated_s)
        rate = 0
        for (rate, _), run in itertools.groupby(frames, lambda frame: (frame.sample_rate, frame.layout.nb_channels)):
            gathered, size = [], 0
            for frame in run:
                gathered.append(frame_samples(frame))
                if (size := size + gathered[-1].size) >= _BLOCK_SAMPLES:
                    yield np.hstack(gathered), rate
                    gathered, size = [], 0
            if gathered:
                yield np.hstack(gathered), rate
        if not rate:
            raise InputError("the file holds no audio")


@contextlib.contextmanager
def _seekable(clip: str | os.PathLike[str] | bytes | IO[bytes]) -> Iterator[IO[bytes]]:
    """Yields the file at its start. A pipe is first copied to the disk, as is a WAV file with an unusual header."""
    with contextlib.ExitStack() as stack:
        file: IO[bytes]
        if isinstance(clip, str | os.PathLike):
            if "\0" in os.fspath(clip):
                raise InputError("a path cannot hold a null character")
            file = stack.enter_context(open(os.path.expanduser(clip), "rb"))
        else:
            file = io.BytesIO(clip) if isinstance(clip, bytes) else clip
        if not hasattr(file, "read") or isinstance(file, io.TextIOBase):
            raise InputError("the clip must be a path, a file's bytes, a binary file, or (samples, sample rate)")
        is_at_start = file.seekable() and not file.tell()
        if not (head := file.read(_HEAD_BYTES)):
            raise InputError("the file is empty")
        if (restated := normalize_header(head)) != head or not is_at_start:
            rest, file = file, stack.enter_context(tempfile.TemporaryFile())
            file.write(restated)
            shutil.copyfileobj(rest, file)
        file.seek(0)
        yield file


def _check_length(seconds: float) -> None:
    if seconds > 3600 * MAX_HOURS:
        raise InputError(f"the clip is too long: over {MAX_HOURS} hours; cut it into parts")
