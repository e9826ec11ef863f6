"""A codec on its own, one clip at a time, with no engine: `omnijax.load_codec` returns this."""

from collections.abc import Iterator
from typing import Any

import jax
import numpy as np
from numpy.typing import ArrayLike

from omnijax.backend import runtime
from omnijax.backend.program import Program, State
from omnijax.engine.plan import bucket_for
from omnijax.engine.stages import EncoderStage
from omnijax.errors import InputError
from omnijax.models.interfaces import CodecFormat, CodecModel
from omnijax.pallas_kernels import Segments

_DECODE_BUCKETS = (1, 4, 16)


class Codec:
    """Encodes and decodes clips of any length, in pieces and with flat memory. Safe to use from several threads.

    `graphs` is accepted and has no effect: an engine captures its own stages.
    """

    def __init__(self, model: CodecModel, *, graphs: bool = False) -> None:
        self.model = model
        self.sample_rate, self.channels, self.hop = model.format.sample_rate, model.format.channels, model.format.hop
        self.num_codebooks, self.codebook_size = model.format.num_codebooks, model.format.codebook_size
        # It takes the engine's one shape, so a clip's codes are the same there and never depend on its length.
        stage = EncoderStage(model)
        self._encode_buckets = (stage.chunking.most,)
        self.encoder = Program("encode", lambda stage, state, x: stage.step(state, *x), stage, keep=runtime.on_gpu())
        self.decoder = Program("decode", lambda model, state, x: model.decode(x[0], state, x[1])[::-1], model)
        self._empty_encoder_state = jax.jit(lambda: model.empty_encoder_state(1))
        self._empty_decoder_state = jax.jit(lambda: model.empty_decoder_state(1))

    def encode(self, audio: ArrayLike, num_codebooks: int | None = None) -> np.ndarray:
        """Encodes floats [channels, samples] at `sample_rate` to [frames, num_codebooks].

        A partial last frame is dropped or padded, as the codec's authors do.
        """
        frames = audio_frames(audio, self.model.format)
        if num_codebooks is not None and num_codebooks not in range(1, self.num_codebooks + 1):
            raise InputError(f"num_codebooks must be from 1 to {self.num_codebooks}, not {num_codebooks}")
        self.encoder.reload_weights()
        codes, state = [np.zeros((0, self.num_codebooks), np.int32)], self._empty_encoder_state()
        for length, inputs in _pieces(frames, 0, self._encode_buckets):
            state, piece = self.encoder(state, inputs)
            codes.append(np.asarray(piece)[:length])
        return np.concatenate(codes)[:, :num_codebooks]

    def encoder_call(self) -> tuple[Program, State, Any]:
        """Returns a call of the encoder with no frames, which `compile_all` takes to compile it."""
        silence = np.zeros((self._encode_buckets[0], self.hop, self.channels), np.float32)
        return self.encoder, self._empty_encoder_state(), (silence, Segments(*np.zeros((3, 1), np.int32)))

    def capture_encoder(self) -> None:
        """Compiles the encoder now, so that no later call does."""
        self.encode(np.zeros((self.channels, self.hop), np.float32))

    def decode(self, codes: ArrayLike) -> np.ndarray:
        """Decodes codes [frames, n] of the first n codebooks to float32 [channels, samples]."""
        return self.stream().push(codes)

    def stream(self) -> "CodecStream":
        """Starts a clip that is decoded as its codes arrive."""
        self.decoder.reload_weights()
        return CodecStream(self, self._empty_decoder_state())


class CodecStream:
    """Decodes one clip as its codes arrive. The chunks joined equal `Codec.decode`, however the codes were cut."""

    def __init__(self, codec: Codec, state: State) -> None:
        self._codec, self._state, self._position = codec, state, 0

    def push(self, codes: ArrayLike) -> np.ndarray:
        """Decodes the next codes [frames, n] to their audio, float32 [channels, samples]."""
        codec = self._codec
        codes = checked_codes(codes, range(1, codec.num_codebooks + 1), codec.codebook_size, "codes")
        audio = [np.zeros((0, codec.hop, codec.channels), np.float32)]
        for length, inputs in _pieces(codes, self._position, _DECODE_BUCKETS):
            self._state, piece = codec.decoder(self._state, inputs)
            self._position += length
            audio.append(np.asarray(piece)[:length])
        return np.ascontiguousarray(np.concatenate(audio).reshape(-1, codec.channels).T)


def audio_frames(audio: ArrayLike, sizes: CodecFormat) -> np.ndarray:
    """Checks floats [channels, samples], and cuts them into whole frames: float32 [frames, hop, channels]."""
    audio = np.atleast_2d(np.asarray(audio))
    if audio.ndim != 2 or len(audio) != sizes.channels or audio.dtype.kind != "f":
        raise InputError(f"audio must be floats [{sizes.channels}, samples], not {audio.dtype} {list(audio.shape)}")
    if not np.isfinite(audio).all():
        raise InputError("the audio holds NaN or infinite samples")
    if sizes.pads_clips:
        audio = np.pad(audio, ((0, 0), (0, -audio.shape[1] % sizes.hop)))
    whole = audio.T[: audio.shape[1] // sizes.hop * sizes.hop]
    return np.ascontiguousarray(whole.reshape(-1, sizes.hop, sizes.channels), np.float32)


def checked_codes(codes: ArrayLike, widths: range, codebook_size: int, name: str) -> np.ndarray:
    """Returns `codes` as int32 [frames, one of `widths`], or raises: the device would not notice a bad code."""
    wanted = widths[0] if len(widths) == 1 else f"{widths[0]} to {widths[-1]}"
    try:
        array = np.asarray(codes)
    except ValueError:
        raise InputError(f"{name} must be integers [frames, {wanted}], with rows of one length", name) from None
    if array.ndim != 2 or array.shape[1] not in widths or array.dtype.kind not in "iu":
        raise InputError(f"{name} must be integers [frames, {wanted}], not {array.dtype} {list(array.shape)}", name)
    if (outside := array[(array < 0) | (array >= codebook_size)]).size:
        raise InputError(f"{name} must be from 0 to {codebook_size - 1}, and {outside[0]} is not", name)
    return array.astype(np.int32)


def _pieces(frames: np.ndarray, position: int, buckets: tuple[int, ...]) -> Iterator[tuple[int, Any]]:
    """Cuts [frames, ...] into (length, a step's inputs)."""
    for start in range(0, len(frames), buckets[-1]):
        piece = frames[start : start + buckets[-1]]
        padded = np.zeros((bucket_for(len(piece), buckets), *piece.shape[1:]), piece.dtype)
        padded[: len(piece)] = piece
        yield len(piece), (padded, Segments(*np.array([[0], [position + start], [len(piece)]], np.int32)))
