"""Makes programs that multiply by one matrix of every layer in turn, so that the weights come from memory."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from omnijax.backend.program import Step
from omnijax.models.transformer import Layer
from omnijax.pallas_kernels import Implementation, LinearWeights, linear
from omnijax.pallas_kernels.packing import TILE_ROWS
from omnijax.pallas_kernels.product import STEP_INPUTS, Tuning, block_rows, default_tuning, shared_bytes

_MOST_SHARED_BYTES = 220 << 10


class Chain(NamedTuple):
    """Holds one matrix of each layer, with its norm and activation. Each result is the next product's residual."""

    name: str
    weights: Any  # the `LinearWeights` of a stack, which a loop runs through, or a list with those of each layer
    length: int
    activation: str | None
    gated: bool
    least_rows: int = 1

    @property
    def first(self) -> LinearWeights:
        """Returns weights that have the shapes of every product's."""
        return self.weights[0] if isinstance(self.weights, list) else self.weights

    def rows_for(self, rows: int) -> int:
        """Returns how many rows the model multiplies when it is given that many."""
        return max(block_rows(rows), self.least_rows, rows)

    def state(self, rows: int) -> tuple[np.ndarray, np.ndarray]:
        """Returns the rows, and room for the result."""
        outputs, inputs = self.first.matrix.shape[-2:]
        x = np.random.default_rng(0).standard_normal((rows, inputs), np.float32)
        x = x.astype(jnp.bfloat16) if self.first.norm_weight is None else x
        return x, np.zeros((rows, outputs // (1 + self.gated)), np.float32)

    def step(self, implementation: Implementation, tuning: Tuning | None) -> Step:
        """Returns a step that leaves the last result in its state. Its one input must be zero."""
        options: Any = {"activation": self.activation, "gated": self.gated, "tuning": tuning}

        def step(weights: Any, state: tuple[jax.Array, jax.Array], zero: jax.Array) -> tuple[Any, jax.Array]:
            def add(weights: LinearWeights, layer: jax.Array | None, y: jax.Array) -> jax.Array:
                return linear(x, weights, layer=layer, residual=y, implementation=implementation, **options)

            x, y = state[0], state[1] * zero
            if isinstance(weights, list):
                for each in weights:
                    y = add(each, None, y)
            else:
                y = jax.lax.fori_loop(0, self.length, lambda layer, y: add(weights, layer, y), y)
            return (x, y), y[0, :1]

        return step

    def default_tuning(self, rows: int) -> Tuning:
        """Returns the tuning that a model gets."""
        return default_tuning(rows, self.first, gated=self.gated)

    def tunings(self, rows: int) -> list[Tuning]:
        """Returns the default tuning, and those that differ from it in one setting and fit into shared memory."""
        usual, steps = self.default_tuning(rows), self.first.matrix.shape[-1] // STEP_INPUTS
        splits = [count for count in range(1, steps // 2 + 1) if steps % count == 0]
        fewer, more = [n for n in splits if n < usual.splits], [n for n in splits if n > usual.splits]
        changed = [usual._replace(splits=count) for count in fewer[:1] + fewer[-1:] + more[:1]]
        changed += [usual._replace(stages=2 * usual.stages), usual._replace(prefetch=0)]
        changed.append(usual._replace(fuse_norm=self.first.norm_weight is not None and not usual.fuse_norm))
        fitting = (x for x in changed if shared_bytes(rows, self.first, x, gated=self.gated) <= _MOST_SHARED_BYTES)
        return list(dict.fromkeys([usual, *fitting]))


def chains_of(kind: str, talker: Any, codec: Any) -> Iterator[Chain]:
    """Yields the chains of a Local talker, and of the layers of its unstacked codec that have the last stage's width.

    `kind` is the type of their weights. The depth model is always bfloat16, so int8 leaves it out.
    """
    stages = [stage.transformer for stage in codec.decoder.stages.values()]
    width = min(stage.config.width for stage in stages)
    layers = [layer for stage in stages if stage.config.width == width for layer in stage.layers]
    for name in ("qkv", "out", "up", "down"):
        stack = talker.backbone.layers
        yield Chain(f"{kind} backbone.{name}", _weights(stack, name), stack.config.layers, *_activation(stack, name))
        unstacked = [_weights(layer, name) for layer in layers]
        yield Chain(f"{kind} codec.{name}", unstacked, len(layers), *_activation(layers[0], name), TILE_ROWS)
        if kind == "bfloat16":
            stack = talker.depth.layers  # It has one layer, which runs once for each codebook.
            yield Chain(f"{kind} depth.{name}", _weights(stack, name), talker.num_codebooks, *_activation(stack, name))


def _weights(layer: Layer, name: str) -> LinearWeights:
    return getattr(layer, name).weights(norm={"qkv": layer.attention_norm, "up": layer.ffn_norm}.get(name))


def _activation(layer: Layer, name: str) -> tuple[str | None, bool]:
    return (layer.config.activation, layer.config.gated) if name == "up" else (None, False)
