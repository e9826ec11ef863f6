"""Computes the log-mel features of a stream, a second at a time, with the floor that the authors' buffer gives them.

The authors compute the features of their whole buffer again for each unit. That buffer starts at a multiple of ten
units and holds under thirty, so the loudest value since each of the last three such starts is all that must be kept.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp

from omnijax.models.mel import RANGE, LogMel

UNIT_SAMPLES = 16000

_KEPT_SAMPLES = 1200  # of the unit before. The first unit has zeros there.
_WAITING_SAMPLES = 80  # at a unit's end, which only the next unit uses
_FRAMES_BEFORE = 4  # that the kept samples give before a unit's own. The first two lack samples, and are not used.
_SLIDE_UNITS, _STARTS, _LONGEST_UNITS = 10, 3, 29
_FIXED_FLOOR, _FIXED_FLOOR_UNITS = -10.0, 4


class MelState(NamedTuple):
    """Holds each slot's last samples, and its loudest values."""

    samples: jax.Array
    peaks: jax.Array  # [slots, 3]: since each start of the buffer, by its number modulo 3

    @classmethod
    def empty(cls, slots: int) -> "MelState":
        """Returns the state of that many streams."""
        return cls(jnp.zeros((slots, _KEPT_SAMPLES)), jnp.zeros((slots, _STARTS)))


def unit_features(
    mel: LogMel, state: MelState, samples: jax.Array, slot: jax.Array, unit: jax.Array
) -> tuple[MelState, jax.Array]:
    """Returns the features [streams, frames, bins] of each stream's unit, with two more frames on each side.

    Unit 0 ignores what its slot held, and a negative unit is padding.
    """
    heard = jnp.concatenate([jnp.where(unit[:, None] > 0, state.samples[slot], 0), samples], axis=1)
    logs = mel.log_power(heard[:, :-_WAITING_SAMPLES])
    loudest = logs.max(axis=2)

    # A buffer that starts with this unit is mirrored there, which changes its first two frames.
    start = _FRAMES_BEFORE * mel.hop
    mirrored = mel.log_power(heard[:, start : 2 * start])[:, :2].max(axis=(1, 2))
    fresh = jnp.maximum(mirrored, loudest[:, _FRAMES_BEFORE + 2 : -1].max(axis=1))
    starts_here = unit[:, None] % (_SLIDE_UNITS * _STARTS) == _SLIDE_UNITS * jnp.arange(_STARTS)
    peaks = jnp.where(starts_here, fresh[:, None], jnp.maximum(state.peaks[slot], loudest[:, 2:-1].max(1)[:, None]))

    # The last frame is mirrored at the buffer's end, so it counts for this unit alone.
    oldest = jnp.maximum((unit - _LONGEST_UNITS) // _SLIDE_UNITS + 1, 0) % _STARTS
    peak = jnp.maximum(peaks[jnp.arange(len(unit)), oldest], loudest[:, -1])
    floor = jnp.where(unit < _FIXED_FLOOR_UNITS, _FIXED_FLOOR, peak - RANGE)
    target, new = jnp.where(unit < 0, len(state.peaks), slot), MelState(heard[:, -_KEPT_SAMPLES:], peaks)
    state = jax.tree.map(lambda old, own: old.at[target].set(own, mode="drop"), state, new)
    return state, mel.scaled(logs[:, 2:-1], floor[:, None, None])
