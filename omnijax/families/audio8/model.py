"""Implements the Audio8 talker: a backbone that draws a frame's first code or the end, and a depth transformer."""

import dataclasses
from typing import NamedTuple

import jax
import jax.numpy as jnp

from omnijax.models.depth import Choose, draw_codes
from omnijax.models.forcing import AS_SERVED, Forced, LookUp, Operations, look_up
from omnijax.models.interfaces import Drawn, TalkerModel
from omnijax.models.layers import Init, entry, project
from omnijax.models.recipe import Recipe
from omnijax.models.sampling import Sampling, draw_filtered, penalise
from omnijax.models.transformer import DepthTransformer, PagedTransformer, TransformerConfig

_HEAD_ALIGNMENT = 64  # rows. cuBLAS is slow on a matrix with an odd number of them.


class Redraw(NamedTuple):
    """Says how a first code is drawn again when one of the last `window` frames began with it too."""

    window: int
    temperature: float
    top_p: float


@dataclasses.dataclass(frozen=True, kw_only=True)
class Audio8Config:
    """Holds every size of an Audio8 talker."""

    backbone: TransformerConfig
    depth: TransformerConfig
    vocab_size: int
    num_codebooks: int
    codebook_size: int
    max_rows: int
    first_code_id: int  # A frame's row has this plus its first code as its text id.
    end_id: int
    redraw: Redraw

    @property
    def head_ids(self) -> list[int]:
        """Lists the text ids that the backbone scores: each first code, then the end, repeated as padding."""
        codes = range(self.first_code_id, self.first_code_id + self.codebook_size)
        return [*codes, *[self.end_id] * (_HEAD_ALIGNMENT - self.codebook_size % _HEAD_ALIGNMENT)]


class History(NamedTuple):
    """Holds what each stream has drawn so far."""

    recent: jax.Array  # [slots, window]: a ring of the last frames' first codes, with -1 where there is none yet
    seen: jax.Array  # [slots, Q, K]: for the repetition penalty


class Noise(NamedTuple):
    """Holds the Gumbel noise of one frame's draws."""

    first: jax.Array  # [streams, 2, K + 1]: for the first code, and for drawing it again
    later: jax.Array  # [streams, Q - 1, K]


class Audio8Talker(TalkerModel):
    """Draws a frame's first code from the backbone's output, and then the others one after another."""

    recipe = Recipe(loss_weights="1,1", averaging="none")

    def __init__(self, config: Audio8Config, init: Init) -> None:
        self.config = config
        self.num_codebooks, self.codebook_size = config.num_codebooks, config.codebook_size
        self.max_rows = config.max_rows
        width = config.backbone.width
        self.text_table = init.matrix(config.vocab_size, width)
        self.audio_table = init.matrix(config.num_codebooks * config.codebook_size, width)
        self.backbone = PagedTransformer(config.backbone, init)
        self.first_head = init.matrix(len(config.head_ids), width)
        self.depth_table = init.matrix(config.codebook_size, width)
        self.depth = DepthTransformer(config.depth, init)
        self.depth_head = init.matrix(config.codebook_size, width)

    def prepare_for_cpu(self) -> None:
        # XLA would copy each matrix out of its stack, and a CPU's time goes into reading them.
        self.backbone.unstack()
        self.depth.unstack()

    def embed(self, rows: jax.Array, look_up: LookUp = look_up) -> jax.Array:
        ids, first = rows[:, 0], self.config.first_code_id
        audio = look_up(self.audio_table[...].reshape(self.num_codebooks, self.codebook_size, -1), rows[:, 1:])
        is_frame = (ids >= first) & (ids < first + self.codebook_size)
        return self.text_table[...][ids] + jnp.where(is_frame[:, None], audio.sum(axis=1, dtype=jnp.float32), 0)

    def empty_history(self, slots: int) -> History:
        return History(
            recent=jnp.full((slots, self.config.redraw.window), -1, jnp.int32),
            seen=jnp.zeros((slots, self.num_codebooks, self.codebook_size), bool),
        )

    def draw_frame(self, hidden: jax.Array, history: History, sampling: Sampling) -> tuple[Drawn, History]:
        streams, size = len(hidden), self.codebook_size
        first, later = jnp.split(sampling.noise(2 + (self.num_codebooks + 1) * size), [2 * (size + 1)], axis=1)
        noise = Noise(first.reshape(streams, 2, -1), later.reshape(streams, -1, size))
        return self.draw_with(noise, hidden, history, sampling)

    def draw_with(self, noise: Noise, hidden: jax.Array, history: History, sampling: Sampling) -> tuple[Drawn, History]:
        """Does what `draw_frame` does, with the given noise in place of the seed's."""
        size, window, goes_on = self.codebook_size, self.config.redraw.window, sampling.frame_index > 0
        recent, seen = jnp.where(goes_on[:, None], history.recent, -1), history.seen & goes_on[:, None, None]
        logits = self.adjusted(self.first_logits(hidden), 0)
        logits = penalise(logits, jnp.pad(seen[:, 0], ((0, 0), (0, 1))), sampling.repetition_penalty)
        first = self._draw_first(logits, recent, sampling, noise.first)
        later_noise, later_seen = noise.later.swapaxes(0, 1), seen[:, 1:].swapaxes(0, 1)

        def choose(k: jax.Array, logits: jax.Array) -> jax.Array:
            logits = penalise(self.adjusted(logits, k + 1), entry(later_seen, k), sampling.repetition_penalty)
            return draw_filtered(logits, sampling.temperature, sampling.top_k, sampling.top_p, entry(later_noise, k))

        frame, _ = self.run_depth(hidden, jnp.minimum(first, size - 1), choose)
        row = jnp.column_stack([frame[:, 0] + self.config.first_code_id, frame])
        recent = jnp.where(jnp.arange(window) == sampling.frame_index[:, None] % window, frame[:, :1], recent)
        return Drawn(row, frame, first == size), History(recent, seen | jax.nn.one_hot(frame, size, dtype=bool))

    def first_logits(self, hidden: jax.Array) -> jax.Array:
        """Scores the K first codes and then the end, [streams, K + 1]."""
        return project(hidden, self.first_head[...], jnp.float32)[:, : self.codebook_size + 1]

    def force(self, hidden: jax.Array, rows: jax.Array, operations: Operations = AS_SERVED) -> Forced:
        """Scores rows. The authors' loss judges the first code twice: as a text id, and by the depth model too."""
        earlier = operations.look_up(self.depth_table[...][None], rows[:, 1:-1].reshape(-1, 1))
        inputs = jnp.concatenate([hidden[:, None], earlier.reshape(len(rows), -1, hidden.shape[1])], axis=1)
        by_depth = operations.score(operations.run_depth(self.depth, inputs), self.depth_head[...])
        later = jnp.pad(by_depth[:, 1:], ((0, 0), (0, 0), (0, 1)), constant_values=-jnp.inf)
        logits = jnp.concatenate([self.first_logits(hidden)[:, None], later], axis=1)
        return Forced(logits, operations.score(hidden, self.text_table[...]), rows[:, 0], learnt_logits=by_depth)

    @jax.named_scope("depth")
    def run_depth(self, hidden: jax.Array, first: jax.Array, choose: Choose) -> tuple[jax.Array, jax.Array]:
        """Completes frames from their `first` codes. `choose(k, logits)` gives the codes of codebook k + 1.

        Returns the frames [streams, Q], and the logits of all but the first code, [streams, Q - 1, K].
        """
        table, head = self.depth_table[...], self.depth_head[...]
        _, cache = self.depth(hidden, self.depth.empty_cache(self.num_codebooks, len(hidden)), jnp.int32(0))
        x, count = table[first].astype(jnp.float32), self.num_codebooks - 1
        later = draw_codes(self.depth, x, cache, table, head, choose, first_position=1, shared_by=count)
        return jnp.column_stack([first, later.codes]), later.logits

    def _draw_first(self, logits: jax.Array, recent: jax.Array, sampling: Sampling, noise: jax.Array) -> jax.Array:
        """Draws a first code or the end. A code among the `recent` gives way to a second draw, unless greedy."""
        redraw, temperature = self.config.redraw, sampling.temperature
        # Both draws are made side by side, so that neither waits for the other.
        usual, again = draw_filtered(
            jnp.tile(logits, (2, 1)),
            jnp.concatenate([temperature, jnp.where(temperature > 0, redraw.temperature, 0)]),
            jnp.tile(sampling.top_k, 2),
            jnp.concatenate([sampling.top_p, jnp.full_like(sampling.top_p, redraw.top_p)]),
            noise.swapaxes(0, 1).reshape(2 * len(logits), -1),
        ).reshape(2, -1)
        return jnp.where((recent == usual[:, None]).any(axis=1), again, usual)
