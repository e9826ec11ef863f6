"""Reads the constants of an ONNX file as data. Its graph is never run, and only says which node uses which."""

import functools
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from omnijax.convert.checkpoint import TensorInfo
from omnijax.errors import CheckpointError


class Node(NamedTuple):
    """Describes an operation that takes constants."""

    operation: str
    constants: tuple[str, ...]  # their names, in the order of its inputs


class OnnxFile:
    """Lists a file's tensors of floats, and by name the nodes that use them. It holds no values until one is read."""

    def __init__(self, path: Path) -> None:
        import onnx  # Only one family needs it.

        self.path = path
        graph, constants = self._parse()
        self.tensors = {
            name: TensorInfo(onnx.helper.tensor_dtype_to_np_dtype(each.data_type), tuple(each.dims))
            for name, each in constants.items()
        }
        self.nodes: dict[str, Node] = {}
        known = {name: name for name in constants}
        for node in graph.node:
            used = tuple(known[name] for name in node.input if name in known)
            if used and node.op_type == "Identity":  # Exporters store equal weights once.
                known |= dict.fromkeys(node.output, used[0])
            elif used:
                self.nodes[node.name] = Node(node.op_type, used)

    def read(self, name: str) -> np.ndarray:
        """Returns a tensor in its stored dtype."""
        import onnx

        try:
            return onnx.numpy_helper.to_array(self._constants[name])
        except (KeyError, ValueError):
            raise CheckpointError(f"tensor {name} is damaged in {self.path}; download it again") from None

    @functools.cached_property
    def _constants(self) -> dict[str, Any]:
        return self._parse()[1]

    def _parse(self) -> tuple[Any, dict[str, Any]]:
        import onnx
        from google.protobuf.message import DecodeError

        try:
            data = self.path.read_bytes()
            if data.startswith(b"version "):
                raise CheckpointError(f"{self.path} is a Git LFS pointer, not the weights; run `git lfs pull`")
            graph = onnx.load_model_from_string(data).graph
        except OSError as error:
            raise CheckpointError(f"cannot read {self.path}: {error.strerror}") from None
        except DecodeError:
            graph = None
        if graph is None or not graph.node:
            raise CheckpointError(f"{self.path} is truncated or is not an ONNX file; download it again")
        constants = {each.name: each for each in graph.initializer}
        for node in graph.node:
            if node.op_type == "Constant":
                constants |= {name: each.t for name in node.output for each in node.attribute if each.name == "value"}
        kinds = onnx.TensorProto
        if elsewhere := [name for name, each in constants.items() if each.data_location == kinds.EXTERNAL]:
            raise CheckpointError(f"{self.path} keeps tensor {elsewhere[0]} in another file, which is not supported")
        floats = kinds.FLOAT, kinds.FLOAT16, kinds.BFLOAT16, kinds.DOUBLE
        return graph, {name: each for name, each in constants.items() if each.data_type in floats}
