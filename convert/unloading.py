"""Reads a name table backwards, from a model's parameters to the tensors of a checkpoint."""

from collections.abc import Callable, Mapping

import numpy as np

from omnijax.convert.table import NameTable, Part
from omnijax.errors import CheckpointError

Read = Callable[[str], np.ndarray]


def tensor_reader(table: NameTable, parameters: Mapping[str, np.ndarray], rest: Read | None = None) -> Read:
    """Returns a function that recovers a tensor, by name, from a model's parameters.

    The table's rules may join, reorder and drop rows, and do nothing else. What no parameter holds is read from `rest`.
    """
    homes: dict[str, tuple[np.ndarray, np.ndarray]] = {}
    for path, rule in table.rules.items():
        if path in parameters:
            pairs = zip(rule, parameters[path], strict=True) if isinstance(rule, list) else [(rule, parameters[path])]
            for part, value in pairs:
                homes |= {name: (value, rows) for name, rows in _rows_of(part).items()}

    def read(name: str) -> np.ndarray:
        if name in homes and (homes[name][1] >= 0).all():
            return homes[name][0][homes[name][1]]
        if rest is None:
            raise CheckpointError(f"{name} cannot be recovered from the model's parameters")
        if name not in homes:
            return rest(name)
        value, rows = homes[name]
        tensor = rest(name).astype(value.dtype)
        tensor[rows >= 0] = value[rows[rows >= 0]]
        return tensor

    return read


def excerpts(table: NameTable) -> dict[str, tuple[str, np.ndarray]]:
    """Finds the parameters that are some rows of another. Returns, by path, the other's path and those rows."""
    parts = {path: rule for path, rule in table.rules.items() if isinstance(rule, Part) and len(rule.tensors) == 1}
    whole = {min(part.tensors): path for path, part in parts.items() if part.combine is np.asarray}
    return {
        path: (whole[name], part.combine(np.arange(shape[0])))
        for path, part in parts.items()
        for name, shape in part.tensors.items()
        if whole.get(name, path) != path
    }


def _rows_of(part: Part) -> dict[str, np.ndarray]:
    """Returns where each tensor's rows lie in the parameter, or -1, found by putting row numbers through the rule."""
    ends = np.cumsum([shape[0] for shape in part.tensors.values()])
    origins, places = part.combine(*np.split(np.arange(ends[-1]), ends[:-1])), np.full(ends[-1], -1)
    places[origins] = np.arange(len(origins))
    return dict(zip(part.tensors, np.split(places, ends[:-1]), strict=True))
