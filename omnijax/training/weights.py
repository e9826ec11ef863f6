"""Makes the arrays that training holds, keyed by the served model's dotted paths, and builds the model from them.

With LoRA, the matrix at `backbone.layers.up.weight` is frozen and `backbone.layers.up.lora_a` and `.lora_b` train.
A head that is some rows of a table is no weight of its own, and is made from that table.
"""

import zlib
from collections.abc import Iterable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from omnijax.convert.table import NameTable, parameters_of
from omnijax.convert.unloading import excerpts
from omnijax.models.interfaces import TalkerModel
from omnijax.training.forward import PRODUCTS, Adapter
from omnijax.training.settings import TrainingSettings

Weights = dict[str, Any]

_INITIAL_STD = 0.02


def weight_shapes(table: NameTable[TalkerModel], settings: TrainingSettings) -> tuple[Weights, Weights]:
    """Returns the shapes of the weights that train, always in float32, and of those that are frozen."""
    if not settings.lora_rank:
        return weights_of(table, table.abstract("float32")), {}
    frozen, adapters = weights_of(table, table.abstract(settings.dtype or "float32")), {}
    for prefix in _adapted_paths(frozen):
        layers, outputs, inputs = frozen[f"{prefix}.weight"].shape
        adapters[f"{prefix}.lora_a"] = jax.ShapeDtypeStruct((layers, settings.lora_rank, inputs), jnp.float32)
        adapters[f"{prefix}.lora_b"] = jax.ShapeDtypeStruct((layers, outputs, settings.lora_rank), jnp.float32)
    return adapters, frozen


def weights_of(table: NameTable[TalkerModel], model: TalkerModel) -> Weights:
    """Returns a model's weights by their dotted paths."""
    left_out = excerpts(table)
    return {path: parameter.get_value() for path, parameter in parameters_of(model).items() if path not in left_out}


def initial_value(path: str, shape: tuple[int, ...], seed: int) -> np.ndarray:
    """Returns the starting value of one weight of a new model or adapter."""
    if path.endswith(("norm.weight", "bias", "lora_b")):
        return np.full(shape, path.endswith("weight"), np.float32)
    spread = shape[-1] ** -0.5 if path.endswith("lora_a") else _INITIAL_STD
    if path.endswith(("out.weight", "down.weight")):  # All the layers' branches together start as large as one.
        spread *= (2 * shape[0]) ** -0.5
    return np.random.default_rng([seed, zlib.crc32(path.encode())]).standard_normal(shape, np.float32) * spread


def assemble(
    table: NameTable[TalkerModel], weights: Weights, settings: TrainingSettings
) -> tuple[TalkerModel, dict[str, dict[str, Adapter]]]:
    """Builds the model from `weights`, in the precision that it computes in, and returns it with its adapters."""
    model = table.abstract(settings.dtype or "float32")
    weights = weights | {path: weights[source][rows] for path, (source, rows) in excerpts(table).items()}
    for path, parameter in parameters_of(model).items():
        # Tables stay as they are: their gradients are sums over thousands of rows, which bfloat16 cannot take.
        parameter.set_value(weights[path].astype(parameter.dtype) if ".layers." in path else weights[path])
    adapters: dict[str, dict[str, Adapter]] = {}
    for prefix in _adapted_paths(weights) if settings.lora_rank else ():
        stack, _, product = prefix.split(".")
        adapter = weights[f"{prefix}.lora_a"], weights[f"{prefix}.lora_b"] * settings.lora_scale
        adapters.setdefault(stack, {})[product] = adapter
    return model, adapters


def merged(frozen: Mapping[str, np.ndarray], adapters: Mapping[str, np.ndarray], scale: float) -> Weights:
    """Returns the frozen weights with the adapters added. The sum is made in float32, and each keeps its dtype."""
    weights = dict(frozen)
    for prefix in _adapted_paths(frozen):
        stack = weights[f"{prefix}.weight"] = np.array(frozen[f"{prefix}.weight"])
        for matrix, a, b in zip(stack, adapters[f"{prefix}.lora_a"], adapters[f"{prefix}.lora_b"], strict=True):
            matrix[...] = matrix.astype(np.float32) + (scale * b) @ a
    return weights


def load_on_host(table: NameTable[TalkerModel], checkpoint: Any, dtype: str) -> Weights:
    """Loads a checkpoint's weights as NumPy arrays, so that no accelerator needs room for all of them."""
    with jax.default_device(jax.local_devices(backend="cpu")[0]):
        return jax.tree.map(np.asarray, weights_of(table, table.load(checkpoint, dtype)))


def _adapted_paths(paths: Iterable[str]) -> list[str]:
    """Returns the path of each linear layer that LoRA adapts, given those of a model's weights."""
    endings = tuple(f".layers.{product}.weight" for product in PRODUCTS)
    return [path.removesuffix(".weight") for path in paths if path.endswith(endings)]
