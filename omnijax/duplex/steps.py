"""The programs that the device runs for conversations. What passes between them stays on the device."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from omnijax.backend.program import State
from omnijax.duplex.choosing import Choices, Chosen, choose_code, choose_token
from omnijax.duplex.context import DRAWN, HEARD
from omnijax.duplex.messages import VECTOR
from omnijax.duplex.model import Controls, DuplexModel, Hearing, LanguageModel, Talker
from omnijax.duplex.options import MAX_UNIT_TOKENS
from omnijax.duplex.plan import DuplexPlan
from omnijax.duplex.turn import CODE, TEXT
from omnijax.engine.steps import UPLOADED_ROWS
from omnijax.models.sampling import Sampling
from omnijax.models.transformer import PagedTransformer
from omnijax.pallas_kernels import Segments, rope_angles, rotate
from omnijax.pallas_kernels.packing import locate_rows


class HearBatch(NamedTuple):
    """Holds a unit of each of several conversations."""

    samples: jax.Array
    slot: jax.Array
    unit: jax.Array  # negative in padding


class ThinkBatch(NamedTuple):
    """Holds the packed rows of a step of the thinker."""

    ids: jax.Array  # tokens, `VECTOR`, `DRAWN`, or `HEARD` and below
    segments: Segments
    page_table: jax.Array
    sampling: Sampling
    choices: Choices
    controls: jax.Array


class TalkBatch(NamedTuple):
    """Holds the packed rows that the talker reads before it draws."""

    ids: jax.Array
    sources: jax.Array
    segments: Segments
    page_table: jax.Array
    sampling: Sampling
    first_end: jax.Array  # [segments]
    recent: jax.Array  # [segments, penalised codes]
    codes: jax.Array  # zeros [segments, unit codes]


class ShiftBatch(NamedTuple):
    """Lists the rows to move, counted through all pages."""

    sources: jax.Array
    targets: jax.Array  # negative in padding
    distance: jax.Array  # [1]


def empty_state(model: DuplexModel, plan: DuplexPlan) -> dict[str, State]:
    """Returns each part of the state by name, but for the vocabulary."""
    slots, width, facts = plan.slots, model.thinker.backbone.config.width, model.facts
    counts = jnp.zeros(slots, jnp.int32)
    return {
        "hearing": model.hearing.empty_state(slots),
        "heard": jnp.zeros((slots, facts.unit_vectors, width), jnp.float32),
        "uploaded": jnp.zeros((plan.rows[-1] + -plan.rows[-1] % UPLOADED_ROWS, width), jnp.float32),
        "cache": model.thinker.backbone.empty_cache(plan.pages),
        "chosen": Chosen(counts, counts + 1, jnp.full((slots, facts.penalised_tokens), -1, jnp.int32)),
        "outputs": jnp.zeros((2 * slots * MAX_UNIT_TOKENS, width), jnp.float32),
        "talker": model.talker.backbone.empty_cache(plan.talker_pages) if model.talker else (),
    }


def hear_step(hearing: Hearing, state: Any, batch: HearBatch) -> tuple[State, jax.Array]:
    """Leaves each unit's vectors in its slot. Its output means nothing."""
    own, heard = state
    own, vectors = hearing.listen(own, *batch)
    return (own, heard.at[jnp.where(batch.unit < 0, len(heard), batch.slot)].set(vectors, mode="drop")), batch.unit + 1


def think_step(thinker: LanguageModel, state: Any, batch: ThinkBatch) -> tuple[State, jax.Array]:
    """Reads the rows, and returns each segment's token. It keeps the output that chose it, for the talker."""
    (heard, uploaded, cache, chosen, outputs, vocabulary), segments, choices = state, batch.segments, batch.choices
    slot = locate_rows(segments, len(batch.ids)).slot
    ids = jnp.where(batch.ids == DRAWN, chosen.token[slot], batch.ids)
    vectors = jnp.where(
        (ids == VECTOR)[:, None], uploaded[jnp.cumsum(ids == VECTOR) - 1], heard[slot, jnp.maximum(HEARD - ids, 0)]
    )
    with jax.named_scope("backbone"):
        x = jnp.where(ids[:, None] < 0, vectors, thinker.embed(jnp.maximum(ids, 0)))
        hidden, cache = thinker.backbone(x, cache, segments, batch.page_table)
    with jax.named_scope("draw"):
        hidden, last = hidden[segments.end - 1], jax.tree.map(lambda x: x[segments.slot], chosen)
        new = choose_token(thinker.scores(hidden), last, vocabulary, Controls(*batch.controls), batch.sampling, choices)
    drawing = jnp.where(choices.draw < 0, len(heard), segments.slot)
    chosen = jax.tree.map(lambda old, own: old.at[drawing].set(own, mode="drop"), chosen, new)
    place = jnp.where(choices.draw < 0, len(outputs), choices.first_output + choices.draw)
    return (heard, uploaded, cache, chosen, outputs.at[place].set(hidden, mode="drop"), vocabulary), new.token


def talk_step(talker: Talker, state: Any, batch: TalkBatch) -> tuple[State, jax.Array]:
    """Reads the rows, and returns a whole unit of codes for each segment. Those after the end mean nothing."""
    (outputs, cache), segments, source = state, batch.segments, batch.sources[:, None]
    tokens, codes = jnp.where(batch.sources == CODE, 0, batch.ids), jnp.where(batch.sources == CODE, batch.ids, 0)
    spoken = talker.condition(tokens, outputs[jnp.maximum(batch.sources, 0)])
    x = jnp.select([source == CODE, source == TEXT], [talker.embed(codes), talker.text(tokens)], spoken)
    hidden, cache = talker.backbone(x, cache, segments, batch.page_table)

    def add_code(index: jax.Array, carry: tuple[jax.Array, ...]) -> tuple[jax.Array, ...]:
        hidden, cache, recent, codes = carry
        sampling = batch.sampling._replace(frame_index=batch.sampling.frame_index + index)
        code = choose_code(talker.scores(hidden), recent, index >= batch.first_end, sampling)
        rows = Segments(segments.slot, segments.position + segments.length + index, jnp.minimum(segments.length, 1))
        hidden, cache = talker.backbone(talker.embed(code), cache, rows, batch.page_table)
        return hidden, cache, jnp.column_stack([recent[:, 1:], code]), codes.at[:, index].set(code)

    start = hidden[segments.end - 1], cache, batch.recent, batch.codes
    _, cache, _, codes = jax.lax.fori_loop(0, batch.codes.shape[1], add_code, start)
    return (outputs, cache), codes


def shift_step(backbone: PagedTransformer, state: Any, batch: ShiftBatch) -> tuple[State, jax.Array]:
    """Moves rows in every layer. Values stay as they are, and keys turn by the distance. Its output means nothing."""
    (cache,), config = state, backbone.config
    flat = cache.reshape(-1, cache.shape[-1])  # With the layers as an axis, XLA would transpose the whole cache.
    layers = jnp.arange(config.layers)[:, None] * (len(flat) // config.layers)
    keys, values = jnp.split(flat[(layers + batch.sources).ravel()], 2, axis=1)
    angles = rope_angles(batch.distance[0], config.head_dim, config.rope_base)
    keys = rotate(keys.reshape(len(keys), -1, config.head_dim), *angles).reshape(values.shape).astype(flat.dtype)
    # Fused with the read, the write could not be made in place.
    moved, flat = jax.lax.optimization_barrier((jnp.hstack([keys, values]), flat))
    targets = jnp.where(batch.targets < 0, len(flat), layers + batch.targets).ravel()
    return (flat.at[targets].set(moved, mode="drop").reshape(cache.shape),), batch.distance + 1
