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
from omnijax.audio.reading import CLIP_RATES, frame_samples, ogg_links, opened_clip, to_float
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
_LEAST_GAP_S = 0.2  # Less may be a recorder's jitter or an encoder's delay.
_JUMP_S = 10  # More is taken for a clock that was set anew, unless the format and the stated length rule that out.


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
        _check_rate(rate)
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
    rate = 0
    with _seekable(clip) as file:
        for (rate, _), run in itertools.groupby(_file_frames(file), lambda block: (block[1], len(block[0]))):
            gathered, size = [], 0
            for audio, _ in run:
                gathered.append(audio)
                if (size := size + audio.size) >= _BLOCK_SAMPLES:
                    yield np.hstack(gathered), rate
                    gathered, size = [], 0
            if gathered:
                yield np.hstack(gathered), rate
    if not rate:
        raise InputError("the file holds no audio")


def _file_frames(file: IO[bytes]) -> Iterator[_Block]:
    if len(links := ogg_links(file)) < 2:
        yield from _timed_frames(file)
        return
    for start, end in links:
        file.seek(start)
        with tempfile.TemporaryFile() as link:
            for offset in range(start, end, _HEAD_BYTES):
                link.write(file.read(min(_HEAD_BYTES, end - offset)))
            yield from _timed_frames(link)


def _timed_frames(file: IO[bytes]) -> Iterator[_Block]:
    """Yields a file's frames, with silence wherever its sound begins late or has a gap, so times are a player's."""
    file.seek(0)
    with opened_clip(file) as opened:
        _check_length(opened.seconds)
        clock_s, end_s, rates = opened.start_s, opened.start_s + opened.seconds, set()
        for frame in opened.frames:
            _check_rate(rate := frame.sample_rate)
            rates.add(rate)  # Once the rate has changed, the times that FFmpeg gives to bare AAC are wrong.
            if len(rates) == 1 and frame.time is not None and (gap_s := frame.time - clock_s) > _LEAST_GAP_S:
                clock_s = frame.time
                if gap_s <= _JUMP_S or (clock_s <= end_s and not opened.may_jump):
                    for left in range(round(gap_s * rate), 0, -_BLOCK_SAMPLES):
                        yield np.zeros((1, min(left, _BLOCK_SAMPLES)), np.float32), rate
            clock_s += frame.samples / rate
            yield frame_samples(frame), rate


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


def _check_rate(rate: int) -> None:
    if rate not in CLIP_RATES:
        raise InputError(f"the clip's sample rate is {rate} Hz; it must be from 1000 to 384000")


def _check_length(seconds: float) -> None:
    if seconds > 3600 * MAX_HOURS:
        raise InputError(f"the clip is too long: over {MAX_HOURS} hours; cut it into parts")
