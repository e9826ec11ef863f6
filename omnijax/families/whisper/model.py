"""Defines Whisper: an audio encoder, and a decoder of text that attends to it."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
from flax import nnx

from omnijax.models.audio_encoder import AudioEncoder, AudioEncoderConfig
from omnijax.models.layers import Init, Linear, project
from omnijax.models.transformer import PagedTransformer, TransformerConfig
from omnijax.pallas_kernels import Segments, cross_attention, cross_memory, dense_attention, pack


@dataclasses.dataclass(frozen=True)
class WhisperConfig:
    """Holds Whisper's sizes."""

    encoder: AudioEncoderConfig
    decoder: TransformerConfig
    vocab_size: int
    max_rows: int
    tied_head: bool = True

    @property
    def table_rows(self) -> int:
        """Returns the vocabulary's size, padded: cuBLAS takes a far slower path for an odd number of outputs."""
        return self.vocab_size + -self.vocab_size % 128


class Whisper(nnx.Module):
    """Encodes a window of sound to a memory, and scores the text tokens that may follow in it."""

    def __init__(self, config: WhisperConfig, init: Init) -> None:
        self.config, width = config, config.decoder.width
        self.encoder = AudioEncoder(config.encoder, init)
        self.keys_values = nnx.List([Linear(width, 2 * width, init, bias=True) for _ in range(config.decoder.layers)])
        self.text_table = init.matrix(config.table_rows, width)
        self.positions = init.in_float32().matrix(config.max_rows, width)
        self.decoder = PagedTransformer(config.decoder, init)
        self.head = None if config.tied_head else init.matrix(config.table_rows, width)

    def empty_memory(self, slots: int) -> jax.Array:
        """Returns room for a window in each slot."""
        decoder = self.config.decoder
        return cross_memory(decoder.layers, slots, self.config.encoder.rows, decoder.width, self.decoder.dtype)

    def listen(self, samples: jax.Array) -> jax.Array:
        """Returns the keys and values [layers, windows, rows, 2 * width] of samples [windows, window samples]."""
        return self.remember(self.encoder(samples))

    def remember(self, encoded: jax.Array) -> jax.Array:
        """Returns the keys and values that each layer of the decoder makes of the encoder's output."""
        return jnp.stack([linear(encoded) for linear in self.keys_values])

    def read(
        self, tokens: jax.Array, pages: jax.Array, memory: jax.Array, segments: Segments, page_table: jax.Array
    ) -> tuple[jax.Array, jax.Array]:
        """Runs packed tokens through the decoder, and returns their hidden vectors with the pages."""
        packing = pack(segments, len(tokens))
        attend = functools.partial(cross_attention, packing=packing, rows=self.config.encoder.rows)

        def consult(query: jax.Array, pages: jax.Array, layer: jax.Array) -> tuple[jax.Array, jax.Array]:
            return attend(query, memory, layer), pages

        return self.decoder(self._embed(tokens, packing.rows.position), pages, segments, page_table, consult)

    def read_whole(self, tokens: jax.Array, memory: jax.Array) -> tuple[jax.Array, jax.Array]:
        """Runs tokens [windows, rows] through the decoder, over what `listen` made of those windows.

        Returns their hidden vectors, and their queries of the memory, [layers, windows, rows, heads, head_dim].
        """
        config = self.config.decoder
        shape = (*tokens.shape, config.heads, config.head_dim)

        def consult(query: jax.Array, queries: jax.Array, layer: jax.Array) -> tuple[jax.Array, jax.Array]:
            key, value = jnp.unstack(memory[layer].reshape(len(tokens), -1, 2, *shape[2:]), axis=2)
            return dense_attention(query.reshape(shape), key, value), queries.at[layer].set(query.reshape(shape))

        embedded, queries = self._embed(tokens, jnp.arange(shape[1])), jnp.zeros((config.layers, *shape), memory.dtype)
        return self.decoder.whole(embedded, causal=True, consult=consult, notes=queries)

    def logits(self, hidden: jax.Array) -> jax.Array:
        """Returns the float32 score of every token, for hidden vectors [..., width]."""
        table = self.text_table if self.head is None else self.head
        return project(hidden, table[...], jnp.float32)[..., : self.config.vocab_size]

    def _embed(self, tokens: jax.Array, positions: jax.Array) -> jax.Array:
        return self.text_table[...][tokens] + self.positions[...].at[positions].get(mode="clip")
