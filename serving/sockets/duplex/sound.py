"""Names the formats in which a call's sound is sent, and decodes and encodes them."""

import math
from typing import Any, NamedTuple

import numpy as np

from omnijax.audio.formats import Layout
from omnijax.audio.raw import RawReader
from omnijax.audio.reading import to_float
from omnijax.audio.resampling import Resampler
from omnijax.audio.writing import Writer
from omnijax.serving.errors import Refusal

INPUTS = ("pcm16", "pcm_f32le", "g711_ulaw", "g711_alaw")
OUTPUTS = ("pcm16", "wav", "g711_ulaw", "g711_alaw")

_LEAST_RATE, _MOST_RATE, _TELEPHONE_RATE = 8000, 192_000, 8000
_LEAD_S = 0.01


class _Encoding(NamedTuple):
    media_type: str
    file_format: str
    sample_bytes: int
    other_names: tuple[str, ...] = ()


_ENCODINGS = {
    "pcm16": _Encoding("audio/pcm", "pcm", 2, ("pcm", "pcm_s16le", "s16le")),
    "pcm_f32le": _Encoding("audio/pcm_f32le", "", 4, ("f32le",)),
    "g711_ulaw": _Encoding("audio/pcmu", "mulaw", 1, ("pcmu", "ulaw", "mulaw")),
    "g711_alaw": _Encoding("audio/pcma", "alaw", 1, ("pcma", "alaw")),
    "wav": _Encoding("audio/wav", "pcm", 2),
}
_NAMES = {alias: name for name, encoding in _ENCODINGS.items() for alias in (name, *encoding.other_names)}


class SoundFormat(NamedTuple):
    """Says how mono sound is sent."""

    name: str
    rate: int

    @property
    def is_g711(self) -> bool:
        """Tells whether it is one of the telephone's two."""
        return self.name.startswith("g711")

    def updated(self, named: Any, rate: Any, choices: tuple[str, ...], usual_rate: int, where: str) -> "SoundFormat":
        """Returns the format that a client names, in a text or in OpenAI's object. What it leaves out stays."""
        if isinstance(named, dict):
            named, rate = named.get("type"), named.get("rate") or rate
        name = self.name if named is None else _NAMES.get(str(named).lower().removeprefix("audio/"), "")
        if name not in choices:
            raise _unsupported(f"{where} must be one of {', '.join(choices)}, not {named!r:.60}", where)
        if rate is None:
            is_g711 = name.startswith("g711")
            rate = self.rate if is_g711 == self.is_g711 else _TELEPHONE_RATE if is_g711 else usual_rate
        if not (isinstance(rate, int | float) and _LEAST_RATE <= rate <= _MOST_RATE and rate == int(rate)):
            raise _unsupported(f"the rate must be {_LEAST_RATE} to {_MOST_RATE} whole Hz, not {rate!r:.60}", where)
        return SoundFormat(name, int(rate))

    def as_output(self) -> "SoundFormat":
        """Returns the format as it is sent. Clients name the model's rate even for G.711, which has its own."""
        return self._replace(rate=_TELEPHONE_RATE) if self.is_g711 else self

    def seconds_of(self, data: bytes) -> float:
        """Returns how long bare samples play."""
        return len(data) / _ENCODINGS[self.name].sample_bytes / self.rate

    def described(self) -> dict[str, Any]:
        """Returns OpenAI's object for it."""
        return {"type": _ENCODINGS[self.name].media_type, "rate": self.rate}


class Decoder:
    """Turns a stream in one format into floats at `rate`.

    A resampler holds a few samples back. `lead` zeros in front make up for them, so that the piece which completes
    a second of the client's sound also completes a unit.
    """

    def __init__(self, sent_as: SoundFormat, rate: int) -> None:
        self.sent_as, self._encoding = sent_as, _ENCODINGS[sent_as.name]
        self._reader = RawReader(self._encoding.file_format, rate, rate) if self._encoding.file_format else None
        self._resampler = Resampler(sent_as.rate, rate, 1) if sent_as.rate != rate else None
        self.lead = self._owed = math.ceil(_LEAD_S * rate) if self._resampler else 0

    def read(self, data: bytes) -> np.ndarray:
        """Returns the samples that are now settled."""
        if len(data) % (size := self._encoding.sample_bytes):
            problem = f"a sample of {self.sent_as.name} has {size} bytes, and the audio has {len(data)}"
            raise Refusal(400, problem, "bad_audio", "audio")
        samples = to_float(self._reader.read(data)) if self._reader else np.frombuffer(data, "<f4")
        if not np.isfinite(samples).all():
            raise Refusal(400, "the audio has samples that are not finite numbers", "bad_audio", "audio")
        samples = samples.clip(-1, 1)
        if self._resampler and len(samples):
            samples, self._owed = np.pad(self._resampler.push(samples[None])[0], (self._owed, 0)), 0
        return samples


class Encoder:
    """Encodes one spoken turn, a piece at a time. As `wav`, each piece is a file of its own."""

    def __init__(self, sent_as: SoundFormat, rate: int) -> None:
        self.sent_as, self._layout = sent_as, Layout(sent_as.rate, 1)
        self._writer = Writer(_ENCODINGS[sent_as.name].file_format, Layout(rate, 1), self._layout, streamed=True)

    def write(self, audio: np.ndarray, last: bool) -> bytes:
        """Takes [1, samples], and returns the bytes that are ready."""
        data = self._writer.write(audio.T, last=last)
        if not data or self.sent_as.name != "wav":
            return data
        file = Writer("wav", self._layout, self._layout, streamed=False)
        return file.write(np.frombuffer(data, "<i2")[:, None], last=True)


def _unsupported(message: str, where: str) -> Refusal:
    return Refusal(400, message, "unsupported_audio_format", where)
