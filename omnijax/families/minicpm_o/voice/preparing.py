"""Defines what the vocoder needs of a voice, and prepares it from a clip, once for each content."""

import collections
import dataclasses
import functools
import hashlib
import threading
import weakref
from collections.abc import Iterator, Sequence

import numpy as np

from omnijax.audio.reading import check_clip
from omnijax.audio.resampling import REFERENCE_FILTER, resample
from omnijax.engine.client import EngineClient, run_to_end
from omnijax.engine.request import Request, TransformInput
from omnijax.errors import InputError
from omnijax.families.minicpm_o.voice.features import (
    LISTENING_RATE,
    MEL_BINS,
    SPEAKER_BINS,
    SPEAKING_RATE,
    TOKENIZER_BINS,
    prompt_mel,
    speaker_features,
    tokenizer_features,
)
from omnijax.voices.references import Clip, opened_clip

VOICE = "voice"

MAX_VOICE_S, MIN_VOICE_S = 17, 0.2
MAX_VOICE_FRAMES = 50 * MAX_VOICE_S
"""The authors' buffers hold no more. Of a longer clip, the vocoder takes the beginning."""

ITEM_SHAPE = 4, TOKENIZER_BINS + 1 + SPEAKER_BINS + 1
"""An item has the frames of features that make one code. Each kind is followed by 1 where it is not padding."""

_KEPT_VOICES = 256  # in at most 70 MB


@dataclasses.dataclass(frozen=True, eq=False)
class Voice:
    """Holds a clip's codes, two mel frames for each, and its speaker's vector."""

    codes: np.ndarray
    mel: np.ndarray
    speaker: np.ndarray

    @functools.cached_property
    def key(self) -> bytes:
        """Returns a digest of the contents."""
        return hashlib.sha256(b"".join(x.tobytes() for x in (self.codes, self.mel, self.speaker))).digest()

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Voice) and self.key == other.key

    def __hash__(self) -> int:
        return hash(self.key)

    def cut(self, frames: int) -> "Voice":
        """Returns the voice with at most that many mel frames."""
        codes = self.codes[: frames // 2]
        return self if len(self.mel) <= frames else Voice(codes, self.mel[: 2 * len(codes)], self.speaker)


class VoiceClip:
    """Stands for a clip [channels, samples] on its way through the stage `VOICE`, as any medium of a chat does."""

    stage, tokens = VOICE, 0

    def __init__(self, samples: np.ndarray, rate: int, name: str = "ref_audio") -> None:
        check_clip(samples := np.atleast_2d(samples), rate, MIN_VOICE_S, may_be_silent=True)
        self.name, self._rate = name, rate
        self._samples = np.ascontiguousarray(samples[:, : MAX_VOICE_S * rate], np.float32)
        self.digest = f"voice {rate} {self._samples.shape}".encode() + hashlib.sha256(self._samples.data).digest()

    def requests(self) -> Iterator[np.ndarray]:
        """Yields the items of its one request. The encoders hear the first channel."""
        samples = resample(self._samples[:1], self._rate, LISTENING_RATE, REFERENCE_FILTER)[0]
        kinds = tokenizer_features(samples), speaker_features(samples)
        frames = len(kinds[0]) + -len(kinds[0]) % ITEM_SHAPE[0]
        marked = (np.pad(np.column_stack([x, np.ones(len(x))]), ((0, frames - len(x)), (0, 0))) for x in kinds)
        yield np.hstack(list(marked), dtype=np.float32).reshape(-1, *ITEM_SHAPE)

    def rows(self, outputs: Sequence[np.ndarray]) -> np.ndarray:
        """Returns a row for each code: the code, the speaker's vector, and its two mel frames."""
        (output,) = outputs
        mixed = resample(self._samples.mean(axis=0, keepdims=True), self._rate, SPEAKING_RATE, REFERENCE_FILTER)
        mel = prompt_mel(mixed[0])
        mel = mel[np.minimum(np.arange(2 * len(output)), len(mel) - 1)]
        return np.hstack([output, mel.reshape(len(output), -1)], dtype=np.float32)

    def voice(self, rows: np.ndarray) -> Voice:
        """Returns the voice that `rows` gave."""
        if not np.isfinite(rows).all():  # It would spoil a slot, and so the turns that get that slot next.
            raise InputError(f"{self.name} cannot be made a voice: its values are far out of range", self.name)
        mel = rows[:, -2 * MEL_BINS :].reshape(-1, MEL_BINS).copy()
        return Voice(rows[:, 0].astype(np.int32), mel, rows[0, 1 : -2 * MEL_BINS].copy())


class VoiceCache:
    """Prepares voices on an engine, and keeps those that were used last. Safe to use from several threads."""

    def __init__(self, engine: EngineClient) -> None:
        self._engine, self._lock = engine, threading.Lock()
        self._kept: collections.OrderedDict[bytes, Voice] = collections.OrderedDict()  # last used last
        self._preparing = weakref.WeakValueDictionary[bytes, threading.Lock]()
        self.num_prepared = 0

    def voice(self, clip: Clip | VoiceClip) -> Voice:
        """Returns a clip's voice, and waits for it if it is new. A path is read every time."""
        if isinstance(clip, VoiceClip):
            return self._prepared(clip)
        with opened_clip(clip) as (key, decode):
            return self._recall(key) or self._keep(key, self._prepared(VoiceClip(*decode())))

    def _prepared(self, clip: VoiceClip) -> Voice:
        with self._lock:  # Many conversations may bring the same new clip at once.
            own_lock = self._preparing.setdefault(clip.digest, threading.Lock())
        with own_lock:
            if voice := self._recall(clip.digest):
                return voice
            (items,) = clip.requests()
            request = Request(inputs={VOICE: TransformInput(items=items)}, outputs=(VOICE,))
            output = np.concatenate(run_to_end(self._engine.choose(), request)[0])
            self.num_prepared += 1
            return self._keep(clip.digest, clip.voice(clip.rows([output])))

    def _recall(self, key: bytes) -> Voice | None:
        with self._lock:
            if key in self._kept:
                self._kept.move_to_end(key)
            return self._kept.get(key)

    def _keep(self, key: bytes, voice: Voice) -> Voice:
        with self._lock:
            self._kept[key] = voice
            if len(self._kept) > _KEPT_VOICES:
                self._kept.popitem(last=False)
        return voice
