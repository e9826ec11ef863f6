"""Runs token2wav for the engine, a window at a time, and for a whole reply. Both take the same input."""

import struct
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from omnijax.backend.program import State
from omnijax.engine.pipeline import Chunking, Overlap, WindowStage
from omnijax.engine.plan import TransformPlan
from omnijax.engine.request import TransformInput
from omnijax.engine.stages import as_pcm16
from omnijax.errors import InputError
from omnijax.families.qwen_omni.clips import ClipDecoder
from omnijax.families.qwen_omni.token2wav import Token2Wav, Token2WavConfig, Window, frame_noise

_SEED_WORDS = 2
_STREAM = 0x85EBCA6B  # Changes the seed, so that this noise is not the text's.
_WINDOW_BYTES_PER_CHANNEL = 20 << 10  # of the vocoder's first layer: a window's temporary memory
_NOISE_FRAMES = 512  # A whole reply's noise is drawn in blocks, so that one program serves every length.


def vocoder_input(config: Token2WavConfig, seed: int, voice: np.ndarray, noise: np.ndarray | None) -> TransformInput:
    """Returns the input for a speaker's vector. `noise` [frames, mel bins] takes the seed's place as far as it goes."""
    if noise is not None:
        noise, repeats = np.asarray(noise, np.float32), config.dit.repeats
        if noise.shape[1] != config.mel_dim:
            raise InputError(f"noise must be [frames, {config.mel_dim}], not {list(noise.shape)}", "noise")
        noise = np.pad(noise, ((0, -len(noise) % repeats), (0, 0)), constant_values=np.nan)
        noise = noise.reshape(-1, repeats * config.mel_dim)
    settings = struct.pack("II", seed >> 32 ^ _STREAM, seed & 0xFFFFFFFF) + voice.astype(np.float32).tobytes()
    return TransformInput(items=np.zeros((0, 1), np.int32), settings=settings, noise=noise)


class VocoderStage(WindowStage):
    """Turns codes into audio [codes, samples, 1]. A slot keeps the last mel frames of its stream."""

    item_shape = (1,)

    def __init__(self, model: Token2Wav, *, pcm16: bool) -> None:
        self.model, self.pcm16, config, sizes = model, pcm16, model.config, model.windows
        lag = sizes.samples // config.code_samples - sizes.chunk_codes - sizes.ahead_codes
        self.chunking, self.overlap = Chunking(sizes.chunk_codes), Overlap(sizes.past_codes, sizes.ahead_codes, lag)
        self.num_settings, self.noise_width = _SEED_WORDS + config.voice_width, sizes.repeats * config.mel_dim
        self.item_s = config.code_samples / config.sample_rate
        self.item_bytes = _WINDOW_BYTES_PER_CHANNEL * config.vocoder.channels

    def init_state(self, plan: TransformPlan) -> State:
        return jnp.zeros((plan.slots, self.model.windows.kept_frames, self.model.config.mel_dim))

    def step(self, state: State, items: jax.Array, segments: Any) -> tuple[State, jax.Array]:
        config, sizes = self.model.config, self.model.windows
        first, seeds = (segments.position - sizes.past_codes) * sizes.repeats, segments.settings[:, :_SEED_WORDS]
        drawn = jax.vmap(lambda seed, first: _noise(seed, first, sizes.frames, config.mel_dim))(seeds, first)
        given = segments.noise.reshape(drawn.shape)
        window = Window(
            codes=items[..., 0],
            index=segments.position // sizes.chunk_codes,
            total=segments.total,
            voice=jax.lax.bitcast_convert_type(segments.settings[:, _SEED_WORDS:], jnp.float32),
            noise=jnp.where(jnp.isnan(given), drawn, given),
            earlier=state[segments.slot],
        )
        sound = self.model.window(window)
        audio = sound.samples.reshape(len(items), -1, config.code_samples, 1)
        if self.pcm16:
            audio = as_pcm16(audio)
        return state.at[jnp.where(segments.total > 0, segments.slot, len(state))].set(sound.kept, mode="drop"), audio


class WholeClips:
    """Decodes all of a reply's codes at once with the authors' RK4, from the noise that its windows would have."""

    def __init__(self, model: Token2Wav) -> None:
        self._decoder, self._config = ClipDecoder(model), model.config

    def __call__(self, codes: np.ndarray, given: TransformInput) -> np.ndarray:
        frames, mel_dim = len(codes) * self._config.dit.repeats, self._config.mel_dim
        words = np.frombuffer(given.settings, np.uint32)
        blocks = [_noise(words[:_SEED_WORDS], x, _NOISE_FRAMES, mel_dim) for x in range(0, frames + 1, _NOISE_FRAMES)]
        noise = np.concatenate(blocks)[:frames]
        if given.noise is not None:
            own = given.noise.reshape(-1, mel_dim)[:frames]
            np.copyto(noise[: len(own)], own, where=~np.isnan(own))
        return self._decoder.decode(codes, words[_SEED_WORDS:].view(np.float32), noise)


@jax.jit(static_argnums=(2, 3))
def _noise(seed: jax.Array, first: jax.Array, frames: int, mel_dim: int) -> jax.Array:
    return frame_noise(jax.random.wrap_key_data(seed, impl="threefry2x32"), first, frames, mel_dim)
