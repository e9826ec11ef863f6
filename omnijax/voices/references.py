"""Turns reference clips into codes, and remembers them by the audio's content."""

import collections
import contextlib
import dataclasses
import functools
import hashlib
import numbers
import os
import threading
import weakref
from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np

from omnijax.audio.reading import check_clip, decode_clip, prepare_reference, to_float
from omnijax.engine.client import EngineClient, run_to_end
from omnijax.engine.codec import audio_frames
from omnijax.engine.request import Request, TransformInput
from omnijax.engine.stages import ENCODER
from omnijax.errors import InputError


@dataclasses.dataclass(frozen=True)
class WrappedClip:
    """Holds a file inside a text, such as a data URL. It is unwrapped only if that text has not been seen before."""

    text: str
    unwrap: Callable[[], bytes | None]
    may_be_silent: bool = False

    @functools.cached_property
    def key(self) -> bytes:
        """Returns a digest of the text."""
        return b"text" + hashlib.sha256(self.text.encode(errors="surrogatepass")).digest()


Clip = str | os.PathLike[str] | bytes | tuple[np.ndarray, int] | WrappedClip
"""A file's path, a file's bytes, or (samples [channels, samples] or [samples], sample rate)."""

_MAX_CACHED_FRAMES = 500_000  # 11 hours of references, in about 24 MB
_MAX_CHANNELS = 16
_SHORT_CLIP_S = 30  # Longer clips are background work, which cannot take every slot of the encoder.


class CodeCache:
    """Keeps the codes that were used last. Safe to use from several threads."""

    def __init__(self) -> None:
        self._codes: collections.OrderedDict[bytes, np.ndarray] = collections.OrderedDict()
        self._frames, self._lock = 0, threading.Lock()

    def __contains__(self, key: bytes) -> bool:
        return CodeCache.get(self, key) is not None  # A subclass's `get` may have to wait.

    def get(self, key: bytes) -> np.ndarray | None:
        """Returns the codes under a key, or None if they were never there or have been pushed out."""
        with self._lock:
            if key in self._codes:
                self._codes.move_to_end(key)
            return self._codes.get(key)

    def put(self, key: bytes, codes: np.ndarray) -> None:
        """Stores codes under a key, and makes them read-only."""
        codes.flags.writeable = False
        with self._lock:
            self._frames += len(codes) * (key not in self._codes)
            self._codes[key] = codes
            while self._frames > _MAX_CACHED_FRAMES:
                self._frames -= len(self._codes.popitem(last=False)[1])


class ReferenceEncoder:
    """Encodes clips on an engine, behind a cache. A path is read every time, since its file may have changed."""

    def __init__(self, engine: EngineClient, num_codebooks: int, *, level: bool) -> None:
        assert engine.info.audio
        self._engine, self._codec, self._num_codebooks, self._level = engine, engine.info.audio, num_codebooks, level
        self.cache = CodeCache()
        # Many requests may bring the same new clip at once, so each clip that is being encoded has a lock.
        self._locks, self._adding_lock = weakref.WeakValueDictionary[bytes, threading.Lock](), threading.Lock()

    def knows(self, clip: WrappedClip) -> bool:
        """Tells whether `codes` would answer at once."""
        return clip.key in self.cache

    def codes(self, clip: Clip) -> np.ndarray:
        """Returns the clip's codes [frames, Q]."""
        if isinstance(clip, WrappedClip):
            if (codes := self.cache.get(clip.key)) is None:
                self.cache.put(clip.key, codes := self._codes(clip.unwrap() or b"", clip.may_be_silent))
            return codes
        with _content_of(clip) as content:
            return self._codes(content)

    def joined(self, clips: list[Clip]) -> np.ndarray:
        """Returns the codes of several clips, played one after another."""
        codec, parts = self._codec, []
        for clip in clips:
            with _content_of(clip) as content:
                parts.append(
                    prepare_reference(*_identify(content)[1](), codec.sample_rate, codec.channels, level=False)
                )
        return self._codes((np.hstack(parts), codec.sample_rate))

    def encode(self, audio: np.ndarray) -> np.ndarray:
        """Returns the codes [frames, Q] of floats [channels, samples] at the codec's rate, without the cache."""
        clip = TransformInput(items=audio_frames(audio, self._codec))
        is_short = audio.shape[-1] <= _SHORT_CLIP_S * self._codec.sample_rate
        request = Request(inputs={ENCODER: clip}, outputs=(ENCODER,), streamed=is_short)
        chunks, _ = run_to_end(self._engine.choose(), request)
        return np.concatenate(chunks or [np.zeros((0, self._num_codebooks), np.int32)])[:, : self._num_codebooks].copy()

    def _codes(self, clip: Clip, may_be_silent: bool = False) -> np.ndarray:
        key, decode = _identify(clip)
        if (codes := self.cache.get(key)) is not None:
            return codes
        codec, (audio, rate) = self._codec, decode()
        check_clip(audio, rate, codec.hop / codec.sample_rate, may_be_silent=may_be_silent)
        frames, rows = audio.shape[1] * codec.sample_rate // (rate * codec.hop), self._engine.info.context_rows
        if frames >= rows > 0:  # It is refused before the wait for the encoder.
            raise too_long_for_the_model(frames, rows)
        with self._adding_lock:
            lock = self._locks.setdefault(key, threading.Lock())
        with lock:  # It is taken after the decoding, which may wait for memory that this lock's next holder has.
            if (codes := self.cache.get(key)) is None:
                audio = prepare_reference(audio, rate, codec.sample_rate, codec.channels, level=self._level)
                self.cache.put(key, codes := self.encode(audio))
        return codes


def too_long_for_the_model(frames: int, rows: int) -> InputError:
    """Returns the error for references that leave no room in a model's context."""
    return InputError(
        f"the reference is too long for this model: it takes {frames} of the {rows} rows that "
        "the model holds, speech included; 10 to 20 s works best",
        "ref_audio",
    )


@contextlib.contextmanager
def opened_clip(clip: Clip) -> Iterator[tuple[bytes, Callable[[], tuple[np.ndarray, int]]]]:
    """Yields a digest of a clip's content, and a function that decodes it. An error in the block names its path."""
    with _content_of(clip) as content:
        yield _identify(content)


@contextlib.contextmanager
def _content_of(clip: Clip) -> Iterator[Clip]:
    """Reads or unwraps a file. An error in the block then names its path."""
    if not isinstance(clip, str | os.PathLike):
        yield clip.unwrap() or b"" if isinstance(clip, WrappedClip) else clip
        return
    try:
        yield Path(os.path.expanduser(clip)).read_bytes()
    except (OSError, ValueError) as error:
        reason = error.strerror if isinstance(error, OSError) else error
        raise InputError(f"{os.fspath(clip)!r:.200}: {reason}", "ref_audio") from None


def _identify(clip: Clip) -> tuple[bytes, Callable[[], tuple[np.ndarray, int]]]:
    """Returns a digest of the clip's content, and a function that gives its samples and rate."""
    if isinstance(clip, bytes):
        data = clip
        return b"file" + hashlib.sha256(data).digest(), lambda: decode_clip(data)
    if not (isinstance(clip, tuple) and len(clip) == 2 and isinstance(clip[1], numbers.Real)):
        raise InputError("ref_audio must be a path, a file's bytes, or (samples, sample rate)", "ref_audio")
    samples, rate = np.atleast_2d(np.asarray(clip[0])), int(clip[1])
    if samples.ndim != 2 or not 1 <= len(samples) <= _MAX_CHANNELS or samples.dtype.kind not in "fiu":
        raise InputError(f"reference samples must be [channels, samples], not {list(samples.shape)}", "ref_audio")
    samples = np.ascontiguousarray(to_float(samples))
    return f"{rate} {samples.shape}".encode() + hashlib.sha256(samples.data).digest(), lambda: (samples, rate)
