"""Implements Audio8's codec: causal convolutions with snake activations, windowed transformers, and a quantiser.

Every signal is [frames, steps a frame, channels].
"""

import dataclasses
import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx

from omnijax.models.convolution import SnakeConfig, SnakeConv, earlier_steps, read_history, write_history
from omnijax.models.interfaces import CodecFormat, CodecModel
from omnijax.models.layers import Init, Linear, Norm, project
from omnijax.models.transformer import TransformerConfig, WindowedTransformer
from omnijax.pallas_kernels import Segments
from omnijax.pallas_kernels.activations import ACTIVATIONS

# The checkpoint does not state these, and its tensors' shapes do not depend on the dilations or the windows.
ENCODER_STRIDES, LATENT_STRIDES, DECODER_STRIDES = (2, 4, 8, 8), (2, 2), (8, 8, 4, 2)
HOP = math.prod(ENCODER_STRIDES + LATENT_STRIDES)
TAPS, DILATIONS = 7, (1, 3, 9)
ENCODER_WINDOW, LATENT_WINDOW = 512, 128


@dataclasses.dataclass(frozen=True, kw_only=True)
class Audio8CodecConfig:
    """Holds every size of an Audio8 codec."""

    format: CodecFormat
    encoder_width: int  # of its first convolution; each block doubles it
    decoder_width: int  # of its first convolution; each block halves it
    encoder_transformer: TransformerConfig
    before_codes: TransformerConfig
    after_codes: TransformerConfig
    mixer_width: int
    later_codebook_size: int  # of all codebooks but the first
    code_width: int


class Unit(nnx.Module):
    """Adds to its input a dilated convolution and then a pointwise one, each after a snake."""

    def __init__(self, width: int, dilation: int, init: Init) -> None:
        self.wide = SnakeConv(SnakeConfig(width, width, TAPS, dilation=dilation, snake_after=True), init)
        self.narrow = SnakeConv(SnakeConfig(width, width, 1, snake_before=False), init)
        self.held_shape = self.wide.held_shape

    def __call__(self, x: jax.Array, held: jax.Array, segments: Segments) -> tuple[jax.Array, jax.Array]:
        hidden, held = self.wide(x, held, segments)
        return self.narrow(hidden, None, segments, residual=x)[0], held


class Mixer(nnx.Module):
    """Applies a ConvNeXt block: a convolution of each channel alone, and then a feed-forward network."""

    def __init__(self, width: int, hidden_width: int, init: Init) -> None:
        self.taps = init.in_float32().matrix(TAPS, width)
        self.taps_bias = init.vector(width, 0.0)
        self.norm = Norm(width, "layer", 1e-6, init)
        self.up = Linear(width, hidden_width, init, bias=True)
        self.down = Linear(hidden_width, width, init, bias=True)
        self.scale = init.vector(width, 1e-6)
        self.dtype, self.width = jnp.dtype(init.dtype), width
        self.held_shape = TAPS - 1, width

    def __call__(self, x: jax.Array, held: jax.Array, segments: Segments) -> tuple[jax.Array, jax.Array]:
        earlier, held = earlier_steps(x, held, segments)
        extended, steps = jnp.concatenate([earlier, x], axis=1), x.shape[1]
        mixed = sum((extended[:, tap : tap + steps] * self.taps[tap] for tap in range(TAPS)), self.taps_bias[...])
        hidden = self.up(self.norm(mixed.reshape(-1, self.width), self.dtype), jnp.float32)
        change = self.down(ACTIVATIONS["gelu"](hidden), jnp.float32) * self.scale[...]
        return (x + change.reshape(x.shape)).astype(self.dtype), held


class Attention(nnx.Module):
    """Runs a windowed transformer over every step."""

    def __init__(self, config: TransformerConfig, window: int, init: Init) -> None:
        self.transformer = WindowedTransformer(config, window, init)

    def __call__(self, x: jax.Array, rings: jax.Array, segments: Segments) -> tuple[jax.Array, jax.Array]:
        rows, rings = self.transformer(x.reshape(-1, x.shape[-1]), rings, segments.scaled(x.shape[1]))
        return rows.reshape(x.shape), rings


class ChainState(NamedTuple):
    """Holds the streaming state of the encoder or the decoder."""

    history: jax.Array  # [slots, values]: what every convolution keeps, end to end, so that it is read and written once
    rings: list[jax.Array]  # of each transformer


class Chain(nnx.Module):
    """Runs layers one after another."""

    def __init__(self, layers: list[SnakeConv | Unit | Mixer | Attention], init: Init) -> None:
        self.layers, self.dtype = nnx.List(layers), jnp.dtype(init.dtype)

    def empty_state(self, slots: int) -> ChainState:
        """Returns the initial state of `slots` streams."""
        size = sum(math.prod(layer.held_shape) for layer in self.layers if not isinstance(layer, Attention))
        rings = [layer.transformer.empty_cache(slots) for layer in self.layers if isinstance(layer, Attention)]
        return ChainState(jnp.zeros((slots, size), self.dtype), rings)

    def __call__(self, x: jax.Array, state: ChainState, segments: Segments) -> tuple[list[jax.Array], ChainState]:
        """Returns every layer's output, and the new state."""
        unread, outputs, kept, rings = read_history(state.history, segments), [], [], list[jax.Array]()
        for index, layer in enumerate(self.layers):
            with jax.named_scope(f"{type(layer).__name__.lower()}{index}"):
                if isinstance(layer, Attention):
                    x, ring = layer(x, state.rings[len(rings)], segments)
                    rings.append(ring)
                else:
                    size = math.prod(layer.held_shape)
                    held, unread = unread[:, :size], unread[:, size:]
                    x, held = layer(x, held.reshape(len(held), *layer.held_shape), segments)
                    # Without the barrier XLA keeps every layer's whole input until the history is written.
                    x, held = jax.lax.optimization_barrier((x, held))
                    kept.append(held.reshape(len(held), size))
            outputs.append(x)
        return outputs, ChainState(write_history(state.history, segments, jnp.concatenate(kept, axis=1)), rings)


class Quantizer(nnx.Module):
    """Quantises residuals by cosine similarity in a narrow space. It is always float32.

    The smaller codebooks are filled up with copies of their last entry, which is what a higher code stands for.
    """

    def __init__(self, config: Audio8CodecConfig, init: Init) -> None:
        each, width = init.stacked(config.format.num_codebooks), config.before_codes.width
        self.sizes = (config.format.codebook_size, *[config.later_codebook_size] * (config.format.num_codebooks - 1))
        self.narrow = Linear(width, config.code_width, each, bias=True)
        self.codebooks = each.matrix(config.format.codebook_size, config.code_width)
        self.widen = Linear(config.code_width, width, each, bias=True)

    def encode(self, latent: jax.Array) -> jax.Array:
        """Encodes latents [frames, width] to codes [frames, Q]."""

        def step(residual: jax.Array, level: tuple[Linear, jax.Array, Linear, jax.Array]) -> tuple[jax.Array, Any]:
            narrow, codebook, widen, size = level
            directions = codebook / jnp.maximum(jnp.linalg.norm(codebook, axis=-1, keepdims=True), 1e-12)
            code = jnp.minimum(jnp.argmax(project(narrow(residual), directions), axis=-1), size - 1)
            return residual - widen(codebook[code]), code

        return jax.lax.scan(step, latent, (self.narrow, self.codebooks[...], self.widen, jnp.array(self.sizes)))[1].T

    def decode(self, codes: jax.Array) -> jax.Array:
        """Decodes codes [frames, n] of the first n codebooks to latents."""
        count = codes.shape[1]
        assert self.widen.bias is not None
        entries = self.codebooks[...][jnp.arange(count), codes]
        summed = jnp.einsum("fkc,kwc->fw", entries, self.widen.weight[:count], precision="highest")
        return summed + self.widen.bias[:count].sum(axis=0)


class Audio8Codec(CodecModel):
    """Encodes and decodes mono audio with Audio8's codec."""

    def __init__(self, config: Audio8CodecConfig, init: Init) -> None:
        self.format, latent = config.format, config.before_codes.width

        def conv(inputs: int, outputs: int, taps: int, **more: Any) -> SnakeConv:
            return SnakeConv(SnakeConfig(inputs, outputs, taps, **more), init)

        def units(width: int) -> list[Unit]:
            return [Unit(width, dilation, init) for dilation in DILATIONS]

        layers: list[Any] = [conv(1, width := config.encoder_width, TAPS, snake_before=False)]
        for stride in ENCODER_STRIDES:
            layers += [*units(width), conv(width, width := 2 * width, 2, stride=stride)]
        layers += [Attention(config.encoder_transformer, ENCODER_WINDOW, init), conv(width, latent, 3)]
        for stride in LATENT_STRIDES:
            layers += [
                conv(latent, latent, 1, stride=stride, snake_before=False),
                Mixer(latent, config.mixer_width, init),
            ]
        self.encoder = Chain([*layers, Attention(config.before_codes, LATENT_WINDOW, init)], init)

        self.quantizer = Quantizer(config, init.in_float32())

        layers = [Attention(config.after_codes, LATENT_WINDOW, init)]
        for stride in LATENT_STRIDES:
            layers += [
                conv(latent, latent, 1, upsample=stride, snake_before=False),
                Mixer(latent, config.mixer_width, init),
            ]
        layers.append(conv(latent, width := config.decoder_width, TAPS, snake_before=False))
        for stride in DECODER_STRIDES:
            layers += [conv(width, width := width // 2, 2, upsample=stride), *units(width)]
        self.decoder = Chain([*layers, conv(width, 1, TAPS, float32_result=True)], init)

        # The plain convolution lays its taps side by side, beside a few copies of the largest signal.
        self.frame_bytes = (TAPS + 5) * HOP * max(width, config.encoder_width) * jnp.dtype(init.dtype).itemsize

    def prepare_for_graphs(self) -> None:
        for layer in self.decoder.layers:
            if isinstance(layer, Attention):
                layer.transformer.unstack()

    def empty_encoder_state(self, slots: int) -> ChainState:
        return self.encoder.empty_state(slots)

    def empty_decoder_state(self, slots: int) -> ChainState:
        return self.decoder.empty_state(slots)

    def encode(self, audio: jax.Array, state: ChainState, segments: Segments) -> tuple[jax.Array, ChainState]:
        (*_, latent), state = self.encoder(audio, state, segments)
        return self.quantizer.encode(latent[:, 0]), state

    def decode(self, codes: jax.Array, state: ChainState, segments: Segments) -> tuple[jax.Array, ChainState]:
        (*_, samples), state = self.decoder(self.quantizer.decode(codes)[:, None], state, segments)
        return jnp.tanh(samples), state
