"""Compiles the training and validation steps. Each device has a share of the batch, the weights and their moments."""

import os
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from omnijax.backend.program import GPU_COMPILER_OPTIONS
from omnijax.convert.table import NameTable
from omnijax.models.interfaces import TalkerModel
from omnijax.training.forward import Mode
from omnijax.training.loss import Batch, Totals, totals
from omnijax.training.settings import TrainingSettings
from omnijax.training.weights import Weights, assemble, weight_shapes

TrainingState = dict[str, Weights]
"""Holds what trains, as "weights", and Adam's moments, as "mu" and "nu". It is stored, so it has no optax types."""


class StepMetrics(NamedTuple):
    """Holds the figures of one training step, measured before its update."""

    loss: jax.Array
    channel_losses: jax.Array
    grad_norm: jax.Array
    learning_rate: jax.Array


class Steps:
    """Holds the compiled training and validation steps. `settings.steps` and `settings.dtype` must be set.

    `train(state, frozen, batch, step)` returns the next state and `StepMetrics`, and uses up the state that it is
    given. `validate(weights, frozen, batch)` returns `Totals`.
    """

    def __init__(
        self, table: NameTable[TalkerModel], settings: TrainingSettings, devices: Sequence[jax.Device]
    ) -> None:
        talker, self._table, self._mesh = table.abstract("float32"), table, Mesh(np.array(devices), "devices")
        self._settings, self._averaging = settings.following(talker.recipe), talker.recipe.averaging
        self._channel_weights = self._settings.channel_weights(talker.num_codebooks)
        self.by_row, whole = (NamedSharding(self._mesh, PartitionSpec(*axes)) for axes in (["devices"], []))
        weights, self.frozen_shapes = jax.tree.map(self._sharded, weight_shapes(table, settings))
        self.state_shapes: TrainingState = dict.fromkeys(("weights", "mu", "nu"), weights)

        shardings = jax.tree.map(lambda shape: shape.sharding, self.state_shapes)
        options = _gpu_options() if devices[0].platform == "gpu" else None
        self.train = jax.jit(self._train, donate_argnums=0, out_shardings=(shardings, whole), compiler_options=options)
        self.validate = jax.jit(self._totals, out_shardings=whole, compiler_options=options)

    def first_state(self, value: Callable[[str, tuple[int, ...]], np.ndarray]) -> TrainingState:
        """Returns the state before the first step, with each weight from `value(path, shape)`."""
        shapes = self.state_shapes["weights"]
        weights = {path: placed(value(path, like.shape), like.sharding) for path, like in shapes.items()}
        zeros = jax.jit(optax.tree.zeros_like, out_shardings={path: like.sharding for path, like in shapes.items()})
        return {"weights": weights, "mu": zeros(weights), "nu": zeros(weights)}

    def loss(self, summed: Totals) -> jax.Array:
        """Returns the loss that is trained on."""
        return summed.loss(self._channel_weights, self._averaging)

    def place(self, batch: Batch) -> Batch:
        """Shards a batch over the devices. Every process holds all of it, and gives its own devices their share."""
        return Batch(*(placed(field, self.by_row) for field in batch))

    def _train(
        self, state: TrainingState, frozen: Weights, batch: Batch, step: jax.Array
    ) -> tuple[TrainingState, StepMetrics]:
        settings = self._settings

        def loss_of(weights: Weights) -> tuple[jax.Array, Totals]:
            summed = self._totals(weights, frozen, batch, jax.random.fold_in(jax.random.key(settings.seed), step))
            return self.loss(summed), summed

        (loss, summed), grads = jax.value_and_grad(loss_of, has_aux=True)(state["weights"])
        rate = learning_rate(settings, step)
        # The authors decay every weight. At the rates that a new model needs, that would shrink its norms' gains.
        decayed = {path: not (settings.from_scratch and path.endswith(("norm.weight", "bias"))) for path in grads}
        optimizer = optax.chain(
            optax.clip_by_global_norm(settings.max_grad_norm) if settings.max_grad_norm else optax.identity(),
            optax.adamw(rate, 0.9, 0.95, settings.adam_epsilon or 0, weight_decay=settings.weight_decay, mask=decayed),
        )
        moments = optax.tree.set(optimizer.init(state["weights"]), count=step, mu=state["mu"], nu=state["nu"])
        updates, moments = optimizer.update(grads, moments, state["weights"])
        state = {name: optax.tree.get(moments, name) for name in ("mu", "nu")} | {
            "weights": optax.apply_updates(state["weights"], updates)
        }
        return state, StepMetrics(loss, summed.channel_losses, optax.tree.norm(grads), rate)

    def _totals(self, weights: Weights, frozen: Weights, batch: Batch, key: jax.Array | None = None) -> Totals:
        model, adapters = assemble(self._table, frozen | weights, self._settings)
        # On CPUs, XLA lets the collectives inside a loop race with those outside it, and Gloo then aborts.
        unroll = jax.process_count() > 1 and jax.default_backend() == "cpu"
        mode = Mode(self._settings.remat, self._settings.dropout, key, self.by_row, unroll)
        return totals(model, batch, adapters, mode)

    def _sharded(self, like: jax.ShapeDtypeStruct) -> jax.ShapeDtypeStruct:
        """Shards a large array along its longest axis that divides evenly, but never along a stack's layer axis."""
        even = [axis for axis in range(like.ndim)[like.ndim > 2 :] if like.shape[axis] % self._mesh.size == 0]
        split = max(even, key=like.shape.__getitem__, default=None) if like.size >= 1 << 12 else None
        spec = PartitionSpec(*("devices" if axis == split else None for axis in range(like.ndim)))
        return jax.ShapeDtypeStruct(like.shape, like.dtype, sharding=NamedSharding(self._mesh, spec))


def _gpu_options() -> dict[str, Any]:
    """Returns compiler options that sum the tables' gradients in a fixed order, so that resuming changes no bits."""
    repeatable = "xla_gpu_exclude_nondeterministic_ops"
    # Only from this version on is it known that XLA then sorts the rows, and does not loop over them one by one.
    wanted = jax.__version_info__ >= (0, 11, 2) and repeatable not in os.environ.get("XLA_FLAGS", "")
    return GPU_COMPILER_OPTIONS | ({repeatable: True} if wanted else {})


def learning_rate(settings: TrainingSettings, step: Any) -> jax.Array:
    """Returns the rate of the update after `step` others: a linear rise, a constant, a linear fall towards zero."""
    steps = settings.steps or 1
    rising = (step + 1) / max(settings.warmup_steps, 1)
    falling = (steps - step) / max(settings.decay_fraction * steps, 1)
    return (settings.learning_rate or 0) * jnp.minimum(jnp.minimum(rising, falling), 1)


def placed(value: np.ndarray, sharding: jax.sharding.Sharding) -> jax.Array:
    """Spreads an array that every process holds over the devices of all of them."""
    # On a CPU the result would otherwise share the memory of `value`, and a step writes over its state.
    return jax.make_array_from_callback(value.shape, sharding, lambda index: np.array(value[index]))
