"""Decodes a whole reply's codes at once, as the authors' library does, in a few compiled lengths."""

import functools
from typing import get_args

import jax
import numpy as np

from omnijax.backend import runtime
from omnijax.backend.program import Program, State
from omnijax.engine.plan import half_octave_bucket
from omnijax.errors import InputError
from omnijax.families.qwen_omni.bigvgan import BigVgan
from omnijax.families.qwen_omni.dit import STEPS, Dit, Solver, advance
from omnijax.families.qwen_omni.token2wav import Token2Wav

_LEAST_BLOCKS = 8
_GPU_PIECE_FRAMES, _CPU_PIECE_FRAMES = 1024, 256


class ClipDecoder:
    """Turns codes into samples with no engine. It is safe to use from several threads.

    A call of the device takes one step of the solver or voices one piece, so other work gets its turn in between.
    """

    def __init__(self, model: Token2Wav) -> None:
        self._config, keep = model.config, runtime.on_gpu()
        self._solvers = {
            solver: Program(f"flow_{solver}", functools.partial(_step, solver), model.dit, keep=keep)
            for solver in get_args(Solver)
        }
        self._vocoder = Program("vocoder", _voice, model.vocoder, keep=keep)

    def decode(self, codes: np.ndarray, voice: np.ndarray, noise: np.ndarray, solver: Solver = "rk4") -> np.ndarray:
        """Returns the float32 samples of codes [count], given the speaker's vector and noise [frames, mel]."""
        return self.samples(self.mel(codes, voice, noise, solver))

    def mel(self, codes: np.ndarray, voice: np.ndarray, noise: np.ndarray, solver: Solver = "rk4") -> np.ndarray:
        """Returns the mel frames of the codes. Noise for more frames than they have is left unused."""
        config, noise = self._config.dit, np.asarray(noise, np.float32)
        frames = len(codes) * config.repeats
        if noise.ndim != 2 or len(noise) < frames or noise.shape[1] != config.mel_dim:
            raise InputError(f"noise must be [{frames} or more, {config.mel_dim}], not {list(noise.shape)}", "noise")
        if not frames:
            return noise[:0]
        padded = half_octave_bucket(-(-frames // config.block), _LEAST_BLOCKS) * config.block
        x = jax.device_put(np.pad(noise[:frames], ((0, padded - frames), (0, 0)))[None])
        clip = np.pad(np.asarray(codes, np.int32), (0, padded // config.repeats - len(codes)))[None]
        given = clip, np.array([len(codes)], np.int32), np.asarray(voice, np.float32)[None]
        for step in np.arange(STEPS, dtype=np.int32):
            x, _ = self._solvers[solver](x, (step, *given))
        return np.asarray(x)[0, :frames]

    def samples(self, mel: np.ndarray) -> np.ndarray:
        """Voices mel frames in pieces, which overlap by so much that the cuts leave no trace."""
        config = self._config.vocoder
        size = max(_GPU_PIECE_FRAMES if runtime.on_gpu() else _CPU_PIECE_FRAMES, 4 * config.reach)
        pieces, done = [], 0
        while done < len(mel):
            start = max(done - config.reach, 0)
            piece = mel[start : start + size]
            end = len(mel) if start + size >= len(mel) else start + size - config.reach
            padded = np.pad(piece, ((0, size - len(piece)), (0, 0)))[None]
            _, samples = self._vocoder(None, (padded, np.array([len(piece)], np.int32)))
            pieces.append((samples, slice((done - start) * config.hop, (end - start) * config.hop)))
            done = end
        return np.concatenate([np.zeros(0, np.float32), *(np.asarray(samples)[0, kept] for samples, kept in pieces)])


def _step(solver: Solver, dit: Dit, x: jax.Array, inputs: tuple[jax.Array, ...]) -> tuple[jax.Array, None]:
    step, *given = inputs
    return advance(dit.guided(*given), solver, step, x), None


def _voice(vocoder: BigVgan, state: State, inputs: tuple[jax.Array, jax.Array]) -> tuple[State, jax.Array]:
    return state, vocoder(*inputs)
