"""Fits a user's NNX state to a loaded model, whose layers may be unstacked and whose matrices may be quantised."""

import re
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from omnijax.convert.table import parameters_of, summary
from omnijax.errors import InputError
from omnijax.models.fp8 import Fp8Linear, quantize_rows
from omnijax.models.int8 import Int8Matrix

_UNSTACKED = re.compile(r"(.*\blayers)\.(\d+)\.(.*)")


def fitted(model: nnx.Module, state: Any) -> dict[str, Any]:
    """Returns a copy on the device of each of the state's weights, by the model's paths and in the model's form.

    It compiles nothing, so a weight that has to be cast, stacked, unstacked or rounded goes by way of the host.
    """
    wanted = {path: parameter.get_value() for path, parameter in parameters_of(model).items()}
    given = _laid_out_as(wanted, _by_path(state))
    for path, node in nnx.iter_graph(model):
        if isinstance(node, Fp8Linear):
            _round_to_fp8(given, ".".join(map(str, path)))
    _check(given, wanted)
    return {path: jax.tree.map(_copy_on_device, _cast(given[path], like)) for path, like in wanted.items()}


def replace_parameters(model: nnx.Module, values: dict[str, Any]) -> None:
    """Gives the model new variables. A state that was taken from it shares the old ones, and so stays as it was."""
    for path, node in list(nnx.iter_graph(model)):
        for name, old in list(vars(node).items()) if isinstance(node, nnx.Module) else ():
            if isinstance(old, nnx.Param):
                setattr(node, name, nnx.Param(values[".".join(map(str, (*path, name)))]))


def _by_path(state: Any) -> dict[str, Any]:
    """Returns the weights of a state, a module or a mapping by their dotted paths."""
    if isinstance(state, nnx.Module):
        state = nnx.state(state, nnx.Param)
    if not isinstance(state, nnx.State | dict):
        raise InputError(f"the weights must be an nnx state, a model or a dict, not {type(state).__name__}", "state")
    leaves = jax.tree.leaves_with_path(state, is_leaf=lambda x: isinstance(x, nnx.Variable | Int8Matrix))
    return {
        jax.tree_util.keystr(path, simple=True, separator="."): x.get_value() if isinstance(x, nnx.Variable) else x
        for path, x in leaves
    }


def _laid_out_as(wanted: dict[str, Any], given: dict[str, Any]) -> dict[str, Any]:
    """Stacks or unstacks the given layers wherever the model has the other layout. What does not fit is left alone."""
    given = dict(given)
    for stack, paths in _layers_by_stack(wanted).items():
        if _has_shape(whole := given.get(stack), (len(paths), *wanted[paths[0]].shape)):
            whole = jax.tree.map(np.asarray, given.pop(stack))
            given |= {path: jax.tree.map(lambda x, i=index: x[i], whole) for index, path in enumerate(paths)}
    for stack, paths in _layers_by_stack(given).items():
        if stack in wanted and all(_has_shape(given[path], wanted[stack].shape[1:]) for path in paths):
            given[stack] = jax.tree.map(lambda *layers: np.stack(layers), *map(given.pop, paths))
    return given


def _layers_by_stack(weights: dict[str, Any]) -> dict[str, list[str]]:
    """Lists the paths of unstacked layers in order, under the path that their stack would have."""
    stacks: dict[str, list[str]] = {}
    for match in sorted(filter(None, map(_UNSTACKED.fullmatch, weights)), key=lambda match: int(match[2])):
        stacks.setdefault(f"{match[1]}.{match[3]}", []).append(match[0])
    return stacks


def _round_to_fp8(given: dict[str, Any], prefix: str) -> None:
    if f"{prefix}.scale" not in given and _holds_floats(matrix := given.get(f"{prefix}.weight")):
        weight, scale = quantize_rows(np.asarray(matrix))  # type: ignore[arg-type]
        given[f"{prefix}.weight"], given[f"{prefix}.scale"] = weight, scale[..., 0]


def _check(given: dict[str, Any], wanted: dict[str, Any]) -> None:
    """Raises unless the given weights are the wanted ones, each of them floats of the right shape."""
    both = [(path, given[path], like) for path, like in wanted.items() if path in given]
    problems = {
        "missing": [path for path in wanted if path not in given],
        "unexpected": [path for path in given if path not in wanted],
        "misshapen": [
            f"{path} is {list(np.shape(value))}, not {list(like.shape)}"
            for path, value, like in both
            if np.shape(value) != like.shape
        ],
        "unusable": [
            f"{path} is {'deleted' if _is_deleted(value) else 'no array of floats'}"
            for path, value, like in both
            if _is_deleted(value) or not (_holds_floats(value) or type(value) is type(like) is Int8Matrix)
        ],
    }
    if report := [summary(kind, paths) for kind, paths in problems.items() if paths]:
        raise InputError(f"these weights do not fit the model: {'; '.join(report)}", "state")


def _cast(value: Any, like: Any) -> Any:
    if isinstance(like, Int8Matrix):
        rounded = value if isinstance(value, Int8Matrix) else Int8Matrix.of(np.asarray(value))
        return Int8Matrix(rounded.values, rounded.scale, like.dtype)
    return value if value.dtype == like.dtype else np.asarray(value).astype(like.dtype)


def _copy_on_device(array: Any) -> jax.Array:
    """Returns a copy, so that the caller may go on to change or donate the array."""
    if isinstance(array, np.ndarray) or array.committed:  # One that is tied to a device would compile `jit`s anew.
        array = np.array(array, order="C")
    return jax.device_put(array, may_alias=False).block_until_ready()


def _has_shape(value: Any, shape: tuple[int, ...]) -> bool:
    return np.shape(value) == shape and not _is_deleted(value)


def _holds_floats(value: Any) -> bool:
    return isinstance(value, np.ndarray | jax.Array) and jnp.issubdtype(value.dtype, jnp.floating)


def _is_deleted(value: Any) -> bool:
    return isinstance(value, jax.Array) and value.is_deleted()
