"""Defines name tables, which say which stored tensors make each parameter, and loads a model by following one."""

import concurrent.futures
import dataclasses
import functools
import operator
from collections.abc import Callable, Iterable, Mapping
from typing import Any, Generic, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax.typing import DTypeLike

from omnijax.convert.checkpoint import Checkpoint
from omnijax.convert.safetensors_file import DTYPE_NAMES
from omnijax.errors import CheckpointError
from omnijax.models.int8 import Int8Matrix
from omnijax.models.layers import Init

Shape = tuple[int, ...]
Model = TypeVar("Model", bound=nnx.Module)
Place = Callable[[str, Any], Any]
"""Takes a parameter's path and value as soon as that is made, and returns what the parameter is to hold."""

_MAX_NAMES_SHOWN = 5
_ROWS_ROUNDED_AT_ONCE = 256


@dataclasses.dataclass(frozen=True)
class Part:
    """Says how to make a parameter, or one layer of a stacked one: apply `combine` to the named tensors, in order."""

    tensors: Mapping[str, Shape]
    combine: Callable[..., np.ndarray] = np.asarray


Rules = dict[str, Part | list[Part]]
"""Maps a parameter's dotted path to its part, or to one part for each entry of its leading axis."""
Rule = TypeVar("Rule", bound=Part | list[Part])


def tensor(name: str, *shape: int) -> Part:
    """Returns a part that uses one stored tensor unchanged."""
    return Part({name: shape})


def with_bias(path: str, name: str, *shape: int) -> dict[str, Part]:
    """Returns the rules of the linear layer or norm at `path`, whose weight and bias are stored under `name`."""
    return {f"{path}.weight": tensor(f"{name}.weight", *shape), f"{path}.bias": tensor(f"{name}.bias", shape[0])}


def joined(*parts: Part) -> Part:
    """Returns a part that joins plain tensors along their first axis, so one matrix product serves for several."""
    return Part({name: shape for part in parts for name, shape in part.tensors.items()}, lambda *xs: np.concatenate(xs))


def qkv_with_paired_rope(name: str, heads: int, *shape: int) -> Part:
    """Returns a part that reorders a fused q | k | v tensor from RoPE on adjacent pairs to the split-half layout."""

    def reorder(fused: np.ndarray) -> np.ndarray:
        rows = np.arange(len(fused)).reshape(3, heads, -1)
        rows[:2] = np.concatenate([rows[:2, :, 0::2], rows[:2, :, 1::2]], axis=-1)
        return fused[rows.reshape(-1)]

    return Part({name: shape}, reorder)


def under(prefix: str, rules: Mapping[str, Rule]) -> dict[str, Rule]:
    """Returns a module's rules with the paths that they have once that module lies at `prefix`."""
    return {f"{prefix}.{path}": rule for path, rule in rules.items()}


def stacked(prefix: str, layers: Iterable[Mapping[str, Part]]) -> Rules:
    """Returns the rules of a stacked module at `prefix`, given the rules of each of its layers."""
    layers = list(layers)
    return {f"{prefix}.{path}": [layer[path] for layer in layers] for path in layers[0]}


@dataclasses.dataclass(frozen=True)
class NameTable(Generic[Model]):
    """Says how to make one model from the tensors of one checkpoint."""

    make: Callable[[Init], Model]
    rules: Rules
    unused: Mapping[str, Shape] = dataclasses.field(default_factory=dict)  # may be stored, and are never read
    copies: Mapping[str, str] = dataclasses.field(default_factory=dict)  # those of them that are tied, and to what

    @property
    def required(self) -> dict[str, Shape]:
        """Returns the shapes of the tensors that the model is made from, by name, in the order of reading."""
        return {n: s for rule in self.rules.values() for part in _parts(rule) for n, s in part.tensors.items()}

    def check(self, stored: Mapping[str, Shape], where: str) -> None:
        """Raises unless `stored` has every required tensor, nothing unknown, and the right shapes."""
        required = self.required
        known = {**self.unused, **required}
        problems = {
            "missing": [name for name in required if name not in stored],
            "unexpected": [name for name in stored if name not in known],
            "misshapen": [
                f"{name} is {list(shape)} but config.json implies {list(known[name])}"
                for name, shape in stored.items()
                if name in known and tuple(shape) != known[name]
            ],
        }
        if report := [summary(kind, names) for kind, names in problems.items() if names]:
            raise CheckpointError(f"{where}: {'; '.join(report)}")

    def abstract(self, dtype: DTypeLike) -> Model:
        """Returns the model with shapes in place of its weights."""
        return self.make(Init(dtype))

    def load(self, checkpoint: Checkpoint, dtype: DTypeLike, place: Place | None = None) -> Model:
        """Returns the model on the default device. Tensors are cast, fused and folded a parameter at a time."""
        model = self.abstract(dtype)
        parameters = parameters_of(model)
        if unmatched := parameters.keys() ^ self.rules.keys():
            raise CheckpointError(f"the name table and the model disagree on {', '.join(sorted(unmatched))}")
        for path, rule in self.rules.items():
            if jnp.issubdtype(parameters[path].get_value().dtype, jnp.floating):
                _require_floats(checkpoint, (name for part in _parts(rule) for name in part.tensors))
        with concurrent.futures.ThreadPoolExecutor() as pool:
            for path, rule in self.rules.items():
                value = jax.tree.map(lambda like: np.empty(like.shape, like.dtype), parameters[path].get_value())
                slices = _entries(value) if isinstance(rule, list) else [value]
                jobs = [
                    pool.submit(_fill, out, part, [checkpoint.read(name) for name in part.tensors])
                    for out, part in zip(slices, _parts(rule), strict=True)
                ]
                for job in jobs:
                    job.result()
                parameters[path].set_value(place(path, value) if place else jax.device_put(value))
        return model


def table_of_parts(make: Callable[..., Model], tables: Mapping[str, NameTable]) -> NameTable[Model]:
    """Returns the table of a model with an attribute for each of `tables`. `make` gets their `make`s and an `Init`."""
    rules = {f"{name}.{path}": rule for name, table in tables.items() for path, rule in table.rules.items()}
    unused = {name: shape for table in tables.values() for name, shape in table.unused.items()}
    return NameTable(functools.partial(make, {name: table.make for name, table in tables.items()}), rules, unused)


def parameters_of(model: nnx.Module) -> dict[str, Any]:
    """Returns a module's parameters by dotted path."""
    return {".".join(map(str, path)): node for path, node in nnx.iter_graph(model) if isinstance(node, nnx.Param)}


def _parts(rule: Part | list[Part]) -> list[Part]:
    return rule if isinstance(rule, list) else [rule]


def _entries(stack: np.ndarray | Int8Matrix) -> list[Any]:
    """Returns a view of each entry of the leading axis."""
    return [jax.tree.map(operator.itemgetter(index), stack) for index in range(stack.shape[0])]


def _require_floats(checkpoint: Checkpoint, names: Iterable[str]) -> None:
    """Raises for a weight that is stored as integers: it is quantised, and a plain cast would give noise."""
    for name in names:
        if not jnp.issubdtype(dtype := checkpoint.tensors[name].dtype, jnp.floating):
            raise CheckpointError(f"{checkpoint.name}: tensor {name} is {DTYPE_NAMES[dtype]}, but must hold floats")


def _fill(out: np.ndarray | Int8Matrix, part: Part, tensors: list[np.ndarray]) -> None:
    value = part.combine(*tensors)
    if value.shape != out.shape:
        raise CheckpointError(f"{', '.join(part.tensors)} gives {list(value.shape)}, not {list(out.shape)}")
    if not isinstance(out, Int8Matrix):
        np.copyto(out, value, casting="unsafe")
        return
    for start in range(0, len(value), _ROWS_ROUNDED_AT_ONCE):
        rows = slice(start, start + _ROWS_ROUNDED_AT_ONCE)
        rounded = Int8Matrix.of(value[rows])
        out.values[rows], out.scale[rows] = rounded.values, rounded.scale


def summary(kind: str, names: list[str]) -> str:
    """Returns a phrase that names the first few tensors with one kind of problem."""
    more = f" and {len(names) - _MAX_NAMES_SHOWN} more" if len(names) > _MAX_NAMES_SHOWN else ""
    return f"{kind} tensor{'s' if len(names) > 1 else ''}: {', '.join(names[:_MAX_NAMES_SHOWN])}{more}"
