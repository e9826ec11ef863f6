"""Decodes what a client appends, and finds where the user's speech begins and ends."""

import binascii
from typing import Any, NamedTuple

import numpy as np
import pybase64

from omnijax.audio.voice_activity import SAMPLE_RATE
from omnijax.audio.writing import to_int16
from omnijax.duplex.conversation import MAX_IMAGES
from omnijax.errors import InputError
from omnijax.media.images import open_image
from omnijax.media.sources import MAX_FRAME_PIXELS, check_pixels
from omnijax.serving import limits
from omnijax.serving.errors import Refusal
from omnijax.serving.sockets.duplex import schema
from omnijax.serving.sockets.duplex.sound import INPUTS, Decoder, SoundFormat
from omnijax.serving.sockets.voice_chat.microphone import Microphone, Started, Stopped
from omnijax.serving.sockets.voice_chat.schema import Format, Input

_SPEECH_RMS = 0.003
_INLINE_CHARS = 64 << 10
_INLINE_CHARS_WITH_DETECTION = 16 << 10


class Heard(NamedTuple):
    """Holds one append, decoded."""

    samples: np.ndarray
    images: tuple[bytes, ...]
    is_speech: bool
    start_ms: int  # counted over all the sound of the call
    boundaries: list[Started | Stopped]  # that the detector has found


class Hearing:
    """Decodes appends to floats at `rate`. It is plain Python, and one thread at a time may use it."""

    def __init__(self, sent_as: SoundFormat, rate: int) -> None:
        self._sent_as, self._rate, self._decoder = sent_as, rate, Decoder(sent_as, rate)
        self._detector: Microphone | None = None
        self._num_samples = self._detector_began_ms = 0

    @property
    def position_ms(self) -> int:
        """Returns how much sound there has been."""
        return 1000 * self._num_samples // self._rate

    @property
    def lead(self) -> int:
        """Returns by how many samples the decoded sound may run ahead of the client's."""
        return self._decoder.lead

    def configure(self, sent_as: SoundFormat, rule: schema.TurnDetection | None) -> None:
        """Applies new settings from the next append on."""
        self._sent_as, settings = sent_as, Input(format=Format(rate=self._rate), turn_detection=rule)
        if rule and self._detector:
            self._detector.configure(settings)
        else:
            self._detector, self._detector_began_ms = Microphone(settings) if rule else None, self.position_ms

    def is_quick(self, asked: schema.Append) -> bool:
        """Tells whether an append takes so little work that it needs no thread."""
        most = _INLINE_CHARS_WITH_DETECTION if self._detector else _INLINE_CHARS
        is_small = isinstance(asked.audio, str) and len(asked.audio) <= most
        return is_small and not asked.video_frames and self._format_of(asked) == self._decoder.sent_as

    def hear(self, asked: schema.Append, room_bytes: int) -> Heard:
        """Decodes an append, unless it would then take more than `room_bytes`. One that is refused changes nothing."""
        sent_as = self._format_of(asked)
        if asked.video_frames and not asked.audio:
            raise Refusal(400, "video_frames needs audio in the same event", "invalid_input_modality", "audio")
        with schema.coded("bad_audio"):
            data = _decoded(asked.audio, "audio")
        with schema.coded("invalid_video_frames"):
            images = _images(asked.video_frames or [])
        if 4 * self._rate * sent_as.seconds_of(data) + sum(map(len, images)) > room_bytes:
            problem = f"at most {limits.CALL_INPUT_BYTES >> 20} MiB of input may wait, and this append was dropped"
            raise Refusal(429, f"{problem}; send in real time, or commit", "input_backpressure")
        decoder = self._decoder if sent_as == self._decoder.sent_as else Decoder(sent_as, self._rate)
        samples, start_ms, self._decoder = decoder.read(data), self.position_ms, decoder
        self._num_samples += len(samples)
        is_loud = bool(len(samples)) and float(np.square(samples).mean()) >= _SPEECH_RMS**2
        is_speech = is_loud if asked.is_speech is None else asked.is_speech
        return Heard(samples, images, is_speech, start_ms, self._boundaries(samples))

    def forget_turn(self) -> np.ndarray:
        """Has the detector drop the turn that has begun. Returns its int16 samples, or none without a detector."""
        return self._detector.clear() if self._detector else np.zeros(0, np.int16)

    def _format_of(self, asked: schema.Append) -> SoundFormat:
        return self._sent_as.updated(asked.format, asked.sample_rate_hz, INPUTS, self._rate, "format")

    def _boundaries(self, samples: np.ndarray) -> list[Started | Stopped]:
        if not self._detector:
            return []
        assert self._rate == SAMPLE_RATE, "the detector's turns are given to the model as they are"
        began_ms = self._detector_began_ms
        return [
            Started(each.start_ms + began_ms) if isinstance(each, Started) else Stopped(each.end_ms + began_ms, each[1])
            for each in self._detector.append(to_int16(samples).tobytes())
        ]


def _decoded(text: Any, name: str) -> bytes:
    try:
        return pybase64.b64decode(text, validate=True)
    except (binascii.Error, TypeError, ValueError):
        raise InputError(f"{name} must be a text in base64", name) from None


def _images(frames: Any) -> tuple[bytes, ...]:
    """Returns the files of a group of frames, whose headers have been checked."""
    if not (isinstance(frames, list) and len(frames) <= MAX_IMAGES and all(isinstance(x, str) for x in frames)):
        raise InputError(f"video_frames must be a list of at most {MAX_IMAGES} images in base64", "video_frames")
    if any(len(frame) > limits.CALL_FRAME_CHARS for frame in frames):
        raise InputError(f"a frame may have {limits.CALL_FRAME_CHARS:,} characters; send a smaller one", "video_frames")
    images = tuple(_decoded(frame.rpartition(";base64,")[2], "video_frames") for frame in frames)
    for picture in map(open_image, images):
        check_pixels(picture.height, picture.width, MAX_FRAME_PIXELS, "the frame")
    return images
