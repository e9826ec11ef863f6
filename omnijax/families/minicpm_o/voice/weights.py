"""Finds the weights of the speech tokenizer and of CAM++ in their ONNX files, through the nodes that use them."""

import dataclasses
import functools
import itertools
from collections.abc import Callable, Mapping, Sequence

import numpy as np

from omnijax.convert.convolutions import taps_side_by_side
from omnijax.convert.onnx_file import Node
from omnijax.convert.table import NameTable, Part, Rules, Shape, stacked, tensor, under
from omnijax.errors import CheckpointError
from omnijax.families.minicpm_o.voice import speaker, speech_tokenizer
from omnijax.families.minicpm_o.voice.encoder import VoiceEncoder, VoiceEncoderConfig
from omnijax.families.minicpm_o.voice.features import TOKENIZER_BINS
from omnijax.families.minicpm_o.voice.speaker import SpeakerConfig
from omnijax.families.minicpm_o.voice.speech_tokenizer import TokenizerConfig

PUBLISHED_VOICE_ENCODER = VoiceEncoderConfig(
    TokenizerConfig(width=1280, layers=6, ffn_width=5120, memory_taps=31, digits=8),
    SpeakerConfig(
        head_width=32, width=128, layers=(12, 24, 16), growth=32, bottleneck=128, gate_width=64, output_width=192
    ),
)

_DIGITS_BIAS, _BATCH_NORM_EPS = "quantizer.project_in.bias", 1e-5
_WITH_WEIGHTS = "Conv", "BatchNormalization", "LayerNormalization"


@dataclasses.dataclass(frozen=True)
class Graph:
    """Gives the constants of an ONNX file's nodes. In a table their names follow `prefix`."""

    nodes: Mapping[str, Node]
    shapes: Mapping[str, Shape]
    where: str
    prefix: str

    def names(self, node: str, least: int = 1) -> list[str]:
        """Returns the names of a node's constants. Raises unless it has `least` of them."""
        if node not in self.nodes or len(self.nodes[node].constants) < least:
            raise CheckpointError(f"{self.where}: the node {node} is missing, or lacks weights")
        return [self.prefix + name for name in self.nodes[node].constants]

    def size(self, node: str, axis: int) -> int:
        """Returns the length of one axis of a node's first constant."""
        return (self.shapes[self.names(node)[0].removeprefix(self.prefix)] or (1,))[axis]

    def count(self, pattern: str, first: int) -> int:
        """Returns how many nodes are named by `pattern` with numbers from `first` on, and at least 1."""
        return next(count for count in itertools.count(1) if pattern.format(first + count) not in self.nodes)

    def conv(self, path: str, node: str, shape: Shape, arrange: Callable = taps_side_by_side) -> dict[str, Part]:
        """Returns the rules of a convolution. Without a folded batch norm it may have no bias, and then gets zeros."""
        weight, *bias = self.names(node)
        offset = tensor(bias[0], shape[0]) if bias else Part({}, functools.partial(np.zeros, shape[0]))
        return {f"{path}.weight": Part({weight: shape}, arrange), f"{path}.bias": offset}

    def other_constants(self) -> dict[str, Shape]:
        """Returns the constants that are no convolution's or norm's. A graph has many that are not weights."""
        weights = {name for node in self.nodes.values() if node.operation in _WITH_WEIGHTS for name in node.constants}
        return {self.prefix + name: shape for name, shape in self.shapes.items() if name not in weights}


def voice_encoder_table(tokenizer: Graph, campplus: Graph) -> NameTable[VoiceEncoder]:
    """Returns the name table, with every size from the two graphs."""
    config = VoiceEncoderConfig(_tokenizer_config(tokenizer), _speaker_config(campplus))
    rules = under("tokenizer", _tokenizer_rules(config.tokenizer, tokenizer))
    rules |= under("speaker", _speaker_rules(config.speaker, campplus))
    unused = tokenizer.other_constants() | campplus.other_constants()
    return NameTable(functools.partial(VoiceEncoder, config), rules, unused)


def _tokenizer_config(graph: Graph) -> TokenizerConfig:
    width = graph.size("/blocks.0/attn/query/MatMul", 0)
    if width % speech_tokenizer.HEAD_DIM:
        raise CheckpointError(f"{graph.where}: a width of {width} makes no heads of {speech_tokenizer.HEAD_DIM}")
    if not graph.shapes.get(_DIGITS_BIAS):
        raise CheckpointError(f"{graph.where}: missing tensor: {_DIGITS_BIAS}")
    return TokenizerConfig(
        width=width,
        layers=graph.count("/blocks.{}/attn/query/MatMul", 0),
        ffn_width=graph.size("/blocks.0/mlp/mlp.0/MatMul", -1),
        memory_taps=graph.size("/blocks.0/attn/fsmn_block/Conv", -1) | 1,
        digits=graph.shapes[_DIGITS_BIAS][0],
    )


def _tokenizer_rules(c: TokenizerConfig, graph: Graph) -> Rules:
    width = c.width

    def linear(path: str, node: str, inputs: int, outputs: int) -> dict[str, Part]:
        weight = Part({graph.names(f"{node}/MatMul")[0]: (inputs, outputs)}, np.transpose)
        return {f"{path}.weight": weight, f"{path}.bias": tensor(graph.names(f"{node}/Add")[0], outputs)}

    def norm(path: str, node: str) -> dict[str, Part]:
        weight, bias, *_ = graph.names(f"{node}/LayerNormalization", 2)
        return {f"{path}.weight": tensor(weight, width), f"{path}.bias": tensor(bias, width)}

    def block(name: str) -> dict[str, Part]:
        weights = [(graph.names(f"{name}/attn/{x}/MatMul")[0], (width, width)) for x in ("query", "key", "value")]
        biases = [(graph.names(f"{name}/attn/{x}/Add")[0], (width,)) for x in ("query", "value")]
        memory = {graph.names(f"{name}/attn/fsmn_block/Conv")[0]: (width, 1, c.memory_taps)}
        return {
            **norm("attention_norm", f"{name}/attn_ln"),
            "qkv.weight": _part(weights, lambda *parts: np.hstack(parts).T),
            "qkv.bias": _part(biases, lambda query, value: np.concatenate([query, np.zeros_like(query), value])),
            "memory": Part(memory, lambda weight: weight[:, 0].T),
            **linear("out", f"{name}/attn/out", width, width),
            **norm("ffn_norm", f"{name}/mlp_ln"),
            **linear("up", f"{name}/mlp/mlp.0", width, c.ffn_width),
            **linear("down", f"{name}/mlp/mlp.2", c.ffn_width, width),
        }

    # The names of these three nodes are not known, and those of their weights are only numbers.
    convs = [name for name, node in graph.nodes.items() if node.operation == "Conv"]
    products = (node.constants[0] for node in graph.nodes.values() if node.operation == "MatMul")
    last = next((name for name in products if graph.shapes[name] == (width, c.digits)), "of the last product")
    return {
        **graph.conv("first", convs[0], (width, TOKENIZER_BINS, speech_tokenizer.TAPS)),
        **graph.conv("second", convs[:2][-1], (width, width, speech_tokenizer.TAPS)),
        **stacked("blocks", (block(f"/blocks.{index}") for index in range(c.layers))),
        "out.weight": Part({graph.prefix + last: (width, c.digits)}, np.transpose),
        "out.bias": tensor(graph.prefix + _DIGITS_BIAS, c.digits),
    }


def _speaker_config(graph: Graph) -> SpeakerConfig:
    layer, blocks = "/xvector/block1/tdnnd1", range(1, len(speaker.DILATIONS) + 1)
    return SpeakerConfig(
        head_width=graph.size("/head/conv1/Conv", 0),
        width=graph.size("/xvector/tdnn/linear/Conv", 0),
        layers=tuple(graph.count(f"/xvector/block{block}/tdnnd{{}}/linear1/Conv", 1) for block in blocks),
        growth=graph.size(f"{layer}/cam_layer/linear_local/Conv", 0),
        bottleneck=graph.size(f"{layer}/linear1/Conv", 0),
        gate_width=graph.size(f"{layer}/cam_layer/linear1/Conv", 0),
        output_width=graph.size("/xvector/dense/linear/Conv", 0),
    )


def _speaker_rules(c: SpeakerConfig, graph: Graph) -> Rules:
    def image(path: str, node: str, inputs: int = c.head_width, size: int = speaker.TAPS) -> dict[str, Part]:
        shape = c.head_width, inputs, size, size
        return graph.conv(
            f"{path}.linear", f"/head/{node}/Conv", shape, lambda x: x.transpose(0, 3, 2, 1).reshape(len(x), -1)
        )

    def norm(path: str, node: str, width: int, spare: int = 0) -> dict[str, Part]:
        tensors = [(name, (width,)) for name in graph.names(f"{node}/batchnorm/BatchNormalization", 4)]
        return {
            f"{path}.{kind}": _part(tensors, functools.partial(_folded, index, spare))
            for index, kind in enumerate(("weight", "bias"))
        }

    def layer(name: str, width: int, spare: int) -> dict[str, Part]:
        def widened(weight: np.ndarray) -> np.ndarray:
            return np.pad(weight[..., 0], ((0, 0), (0, spare)))

        return {
            **norm("norm", f"{name}/nonlinear1", width, spare),
            **graph.conv("narrow", f"{name}/linear1/Conv", (c.bottleneck, width, 1), widened),
            **graph.conv("local", f"{name}/cam_layer/linear_local/Conv", (c.growth, c.bottleneck, speaker.TAPS)),
            **graph.conv("gate_in", f"{name}/cam_layer/linear1/Conv", (c.gate_width, c.bottleneck, 1)),
            **graph.conv("gate_out", f"{name}/cam_layer/linear2/Conv", (c.growth, c.gate_width, 1)),
        }

    rules: Rules = {**image("head_in", "conv1", 1), **image("head_out", "conv2")}
    for index, name in enumerate(f"layer{major}/layer{major}.{minor}" for major in (1, 2) for minor in (0, 1)):
        rules |= image(f"head.{index}.first", f"{name}/conv1") | image(f"head.{index}.second", f"{name}/conv2")
        if index % 2 == 0:
            rules |= image(f"head.{index}.shortcut", f"{name}/shortcut/shortcut.0", size=1)
    flattened = c.head_width * speaker.HEAD_BINS
    rules |= graph.conv("first", "/xvector/tdnn/linear/Conv", (c.width, flattened, speaker.FIRST_TAPS))
    for index in range(len(c.layers)):
        (first, last), block, transit = c.widths(index), f"/xvector/block{index + 1}", f"/xvector/transit{index + 1}"
        widths = enumerate(range(first, last, c.growth), 1)
        rules |= stacked(f"blocks.{index}.layers", (layer(f"{block}/tdnnd{n}", x, last - x) for n, x in widths))
        rules |= norm(f"blocks.{index}.norm", f"{transit}/nonlinear", last)
        rules |= graph.conv(f"blocks.{index}.out", f"{transit}/linear/Conv", (last // 2, last, 1))
    rules |= graph.conv("out", "/xvector/dense/linear/Conv", (c.output_width, last // 2 * 2, 1))
    return rules | norm("norm", "/xvector/dense/nonlinear", c.output_width)


def _part(tensors: Sequence[tuple[str, Shape]], combine: Callable[..., np.ndarray]) -> Part:
    """Returns a part of tensors among which one may come twice, since an exporter stores equal ones once."""
    distinct = list(dict(tensors))
    return Part(dict(tensors), lambda *values: combine(*(values[distinct.index(name)] for name, _ in tensors)))


def _folded(
    index: int, spare: int, weight: np.ndarray, bias: np.ndarray, mean: np.ndarray, variance: np.ndarray
) -> np.ndarray:
    """Returns a batch norm's factor (0) or its offset (1), followed by `spare` zeros."""
    factor = weight / np.sqrt(variance.astype(np.float64) + _BATCH_NORM_EPS)
    return np.pad((factor, bias - mean * factor)[index], (0, spare))
