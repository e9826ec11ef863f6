"""Encodes many clips with one compiled shape, by laying their frames end to end."""

from collections.abc import Iterable, Iterator
from typing import Generic, NamedTuple, TypeVar

import numpy as np

from omnijax.backend import runtime
from omnijax.backend.program import Program
from omnijax.engine.codec import audio_frames
from omnijax.models.interfaces import CodecModel
from omnijax.pallas_kernels import Segments

Key = TypeVar("Key")

_SLOTS = 8


class _ClipPart(NamedTuple, Generic[Key]):
    """Holds the frames of one clip that go into one batch."""

    key: Key
    slot: int
    position: int
    frames: np.ndarray  # [frames, hop, channels]
    last: bool


def encode_all(codec: CodecModel, clips: Iterable[tuple[Key, np.ndarray]]) -> Iterator[tuple[Key, np.ndarray]]:
    """Encodes clips [channels, samples], each a frame or longer, and yields their keys and codes in order.

    The codes are those of every codebook.
    """
    hop, channels, size = codec.format.hop, codec.format.channels, 256 if runtime.on_gpu() else 64
    program = Program("encode_all", lambda model, state, inputs: model.encode(inputs[0], state, inputs[1])[::-1], codec)
    state, clip_codes = codec.empty_encoder_state(_SLOTS), []
    framed = ((key, audio_frames(clip, codec.format)) for key, clip in clips)
    for pieces in _batches(framed, size):
        audio, segments = np.zeros((size, hop, channels), np.float32), np.zeros((3, _SLOTS), np.int32)
        segments[:, : len(pieces)] = np.transpose([(p.slot, p.position, len(p.frames)) for p in pieces])
        np.concatenate([piece.frames for piece in pieces], out=audio[: segments[2].sum()])
        state, codes = program(state, (audio, Segments(*segments)))
        for piece, part in zip(pieces, np.split(np.asarray(codes), np.cumsum(segments[2])), strict=False):
            clip_codes.append(part)
            if piece.last:
                yield piece.key, np.concatenate(clip_codes)
                clip_codes = []


def _batches(clips: Iterable[tuple[Key, np.ndarray]], size: int) -> Iterator[list[_ClipPart[Key]]]:
    """Groups clips into batches of at most `size` frames and `_SLOTS` clips. A clip that is cut keeps its slot."""
    pieces: list[_ClipPart[Key]] = []
    room = size
    for number, (key, frames) in enumerate(clips):
        position = 0
        while position < len(frames):
            taken = frames[position : position + room]
            pieces.append(_ClipPart(key, number % _SLOTS, position, taken, position + len(taken) == len(frames)))
            position, room = position + len(taken), room - len(taken)
            if not room or len(pieces) == _SLOTS:
                yield pieces
                pieces, room = [], size
    if pieces:
        yield pieces
