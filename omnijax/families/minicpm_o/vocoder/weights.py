"""Reads the sizes of the code encoder, the flow and HiFT, and names their tensors in flow.pt and hift.pt."""

import functools
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import yaml

from omnijax.convert.config_file import ConfigFile
from omnijax.convert.convolutions import by_phase, taps_side_by_side, weight_normed
from omnijax.convert.table import NameTable, Part, Rules, Shape, joined, stacked, tensor, under, with_bias
from omnijax.errors import CheckpointError
from omnijax.families.minicpm_o.vocoder import hift
from omnijax.families.minicpm_o.vocoder.code_encoder import (
    AHEAD_CODES,
    BEHIND_TAPS,
    CODE_FRAMES,
    UP_TAPS,
    CodeEncoderConfig,
)
from omnijax.families.minicpm_o.vocoder.flow import CONV_TAPS, TIMES, FlowConfig
from omnijax.families.minicpm_o.vocoder.hift import HiftConfig
from omnijax.families.minicpm_o.vocoder.model import NOISE_FRAMES, SILENCE, Vocoder, VocoderConfig
from omnijax.families.minicpm_o.voice.features import MEL_BINS

HIFT = "hift."
"""Goes before the names of hift.pt's tensors, so that one table serves both files."""

PUBLISHED_VOCODER = VocoderConfig(
    encoder=CodeEncoderConfig(
        codes=6561, width=512, heads=8, ffn_width=2048, code_layers=6, frame_layers=4, mel_dim=MEL_BINS
    ),
    flow=FlowConfig(width=512, layers=16, heads=8, head_dim=64, ffn_width=2048, mel_dim=MEL_BINS, guidance=0.7),
    hift=HiftConfig(
        mel_dim=MEL_BINS,
        width=512,
        pitch_width=512,
        harmonics=9,
        upsample_kernels=(16, 11, 7),
        kernels=(3, 7, 11),
        source_kernels=(7, 7, 11),
    ),
    speaker_width=192,
)

_ESTIMATOR, _TIME_FEATURES = "decoder.estimator", 256
_SPELLINGS = {"weight_g": "parametrizations.weight.original0", "weight_v": "parametrizations.weight.original1"}


class _TagsIgnored(yaml.SafeLoader):
    """Reads a mapping whose tag names a Python class as a plain mapping."""


_TagsIgnored.add_multi_constructor("!new:", lambda loader, _, node: loader.construct_mapping(node, deep=True))


def read_flow_settings(path: Path) -> ConfigFile:
    """Returns the contents of flow.yaml as plain data."""
    try:
        values = yaml.load(path.read_bytes(), _TagsIgnored)
    except OSError as error:
        raise CheckpointError(f"cannot read {path}: {error.strerror}") from None
    except yaml.YAMLError as error:
        raise CheckpointError(f"cannot read {path} as YAML: {' '.join(str(error).split())}") from None
    return ConfigFile(values if isinstance(values, dict) else {}, str(path)).section("flow")


def hift_name(stored: str) -> str:
    """Returns the table's name for a tensor of hift.pt, in any of the ways that it may be spelt there."""
    module, _, last = stored.removeprefix("generator.").rpartition(".")
    return f"{HIFT}{module}.{_SPELLINGS.get(last, last)}"


def vocoder_config(settings: ConfigFile, shapes: Mapping[str, Shape], where: str) -> VocoderConfig:
    """Reads the sizes from flow.yaml, and HiFT's from the `shapes` of its tensors, which lie in `where`."""
    encoder, decoder = settings.section("encoder"), settings.section("decoder")
    estimator, mel_dim = decoder.section("estimator"), settings.choice("output_size", MEL_BINS)
    encoder.choice("pre_lookahead_len", AHEAD_CODES)
    encoder.choice("up_stride", CODE_FRAMES)
    width, heads = encoder.integer("output_size"), encoder.integer("attention_heads")
    if width % heads or width % 2:
        raise encoder.error(f"a width of {width} is odd, or does not split into {heads} heads")
    return VocoderConfig(
        encoder=CodeEncoderConfig(
            codes=settings.integer("vocab_size", least=SILENCE + 1),
            width=width,
            heads=heads,
            ffn_width=encoder.integer("linear_units"),
            code_layers=encoder.integer("num_blocks"),
            frame_layers=encoder.integer("num_up_blocks"),
            mel_dim=mel_dim,
        ),
        flow=FlowConfig(
            width=estimator.integer("hidden_size"),
            layers=estimator.integer("depth"),
            heads=estimator.integer("num_heads"),
            head_dim=estimator.integer("head_dim"),
            ffn_width=int(estimator.integer("hidden_size") * estimator.number("mlp_ratio", default=4)),
            mel_dim=mel_dim,
            guidance=decoder.number("inference_cfg_rate", default=0.7),
        ),
        hift=_hift_config(shapes, where),
        speaker_width=settings.integer("spk_embed_dim"),
    )


def vocoder_table(config: VocoderConfig) -> NameTable[Vocoder]:
    """Returns the name table. What depends only on the time is computed as it loads, and its layers are not kept."""
    rules = under("encoder", _encoder_rules(config.encoder)) | under("flow", _flow_rules(config.flow))
    rules |= under("hift", _hift_rules(config.hift))
    rules |= with_bias("speaker", "spk_embed_affine_layer", config.flow.mel_dim, config.speaker_width)
    # The authors draw this table when they build the model, so any will do.
    rules["noise"] = Part({}, lambda: np.random.default_rng(0).standard_normal((NOISE_FRAMES, config.flow.mel_dim)))
    return NameTable(functools.partial(Vocoder, config), rules)


def _hift_config(shapes: Mapping[str, Shape], where: str) -> HiftConfig:
    def size(name: str, axis: int) -> int:
        if not (shape := shapes.get(HIFT + name)):
            raise CheckpointError(f"{where}: missing tensor: {name}")
        return shape[axis]

    def kernels(name: str, count: int) -> tuple[int, ...]:
        return tuple(size(f"{name.format(index)}.{_SPELLINGS['weight_v']}", -1) for index in range(count))

    stages = len(hift.RATES)
    blocks = sum(name.startswith(f"{HIFT}resblocks.") and name.endswith(".convs1.0.bias") for name in shapes)
    config = HiftConfig(
        mel_dim=MEL_BINS,
        width=size("conv_pre.bias", 0),
        pitch_width=size("f0_predictor.classifier.weight", -1),
        harmonics=size("m_source.l_linear.weight", -1),
        upsample_kernels=kernels("ups.{}", stages),
        kernels=kernels("resblocks.{}.convs1.0", max(-(-blocks // stages), 1)),
        source_kernels=kernels("source_resblocks.{}.convs1.0", stages),
    )
    pairs = zip(config.upsample_kernels, hift.RATES, strict=True)
    if not all(taps % 2 for taps in config.kernels + config.source_kernels) or not all(
        taps in range(rate, hift.RESAMPLING_TAPS * rate + 1, 2) for taps, rate in pairs
    ):
        raise CheckpointError(f"{where}: its kernels are not those of a HiFT with the rates {hift.RATES}")
    return config


def _conv(path: str, name: str, width: int, taps: int) -> dict[str, Part]:
    weight = Part({f"{name}.weight": (width, width, taps)}, taps_side_by_side)
    return {f"{path}.weight": weight, f"{path}.bias": tensor(f"{name}.bias", width)}


def _qkv(name: str, outputs: int, inputs: int) -> dict[str, Part]:
    shapes = {"weight": (outputs, inputs), "bias": (outputs,)}
    return {
        f"qkv.{kind}": joined(*(tensor(f"{name}{letter}.{kind}", *shape) for letter in "qkv"))
        for kind, shape in shapes.items()
    }


def _encoder_rules(c: CodeEncoderConfig) -> Rules:
    width, by_head = c.width, (c.heads, c.width // c.heads)

    def block(name: str) -> dict[str, Part]:
        attention = f"{name}.self_attn"
        return {
            **with_bias("attention_norm", f"{name}.norm_mha", width),
            **_qkv(f"{attention}.linear_", width, width),
            **with_bias("out", f"{attention}.linear_out", width, width),
            "content_bias": Part({f"{attention}.pos_bias_u": by_head}, np.ravel),
            "distance_bias": Part({f"{attention}.pos_bias_v": by_head}, np.ravel),
            "distance": Part(
                {f"{attention}.linear_pos.weight": (width, width)}, lambda x: np.hstack([x[:, 0::2], x[:, 1::2]])
            ),
            **with_bias("ffn_norm", f"{name}.norm_ff", width),
            **with_bias("up", f"{name}.feed_forward.w_1", c.ffn_width, width),
            **with_bias("down", f"{name}.feed_forward.w_2", width, c.ffn_width),
        }

    return {
        "table": tensor("input_embedding.weight", c.codes, width),
        **with_bias("code_entrance.linear", "encoder.embed.out.0", width, width),
        **with_bias("code_entrance.norm", "encoder.embed.out.1", width),
        **_conv("ahead", "encoder.pre_lookahead_layer.conv1", width, AHEAD_CODES + 1),
        **_conv("behind.linear", "encoder.pre_lookahead_layer.conv2", width, BEHIND_TAPS),
        **stacked("code_blocks", (block(f"encoder.encoders.{index}") for index in range(c.code_layers))),
        **_conv("upsample.linear", "encoder.up_layer.conv", width, UP_TAPS),
        **with_bias("frame_entrance.linear", "encoder.up_embed.out.0", width, width),
        **with_bias("frame_entrance.norm", "encoder.up_embed.out.1", width),
        **stacked("frame_blocks", (block(f"encoder.up_encoders.{index}") for index in range(c.frame_layers))),
        **with_bias("norm", "encoder.after_norm", width),
        **with_bias("out", "encoder_proj", c.mel_dim, width),
    }


def _flow_rules(c: FlowConfig) -> Rules:
    width, inner, blocks = c.width, c.heads * c.head_dim, [f"{_ESTIMATOR}.blocks.{i}" for i in range(c.layers)]

    def modulations(name: str, count: int) -> Part:
        layers = {
            f"{_ESTIMATOR}.t_embedder.mlp.0": (width, _TIME_FEATURES),
            f"{_ESTIMATOR}.t_embedder.mlp.2": (width, width),
            f"{name}.adaLN_modulation.1": (count * width, width),
        }
        pairs = ({f"{layer}.weight": shape, f"{layer}.bias": shape[:1]} for layer, shape in layers.items())
        return Part({key: shape for pair in pairs for key, shape in pair.items()}, _modulations)

    def head_vectors(*vectors: np.ndarray) -> np.ndarray:
        biases, norms = np.reshape(vectors[:3], (1, 3, c.heads, -1)), np.reshape(vectors[3:], (2, 2, 1, -1))
        return np.concatenate([biases, np.pad(norms.repeat(c.heads, axis=2), ((0, 0), (0, 1), (0, 0), (0, 0)))])

    def block(name: str) -> dict[str, Part]:
        qkv = _qkv(f"{name}.attn.to_", inner, width)
        norms = {f"{name}.attn.{x}_norm.{kind}": (c.head_dim,) for kind in ("weight", "bias") for x in "qk"}
        return {
            "qkv.weight": qkv["qkv.weight"],
            "head_vectors": Part({**qkv["qkv.bias"].tensors, **norms}, head_vectors),
            **with_bias("out", f"{name}.attn.proj", width, inner),
            **_conv("first.linear", f"{name}.conv.block.1", width, CONV_TAPS),
            **with_bias("conv_norm", f"{name}.conv.block.3", width),
            **_conv("second.linear", f"{name}.conv.block.6", width, CONV_TAPS),
            **with_bias("up", f"{name}.mlp.fc1", c.ffn_width, width),
            **with_bias("down", f"{name}.mlp.fc2", width, c.ffn_width),
        }

    inputs = {f"{_ESTIMATOR}.in_proj.weight": (width, 4 * c.mel_dim)}
    return {
        "state_in.weight": Part(inputs, lambda weight: weight[:, : c.mel_dim]),
        "given_in.weight": Part(inputs, lambda weight: weight[:, c.mel_dim :]),
        "given_in.bias": tensor(f"{_ESTIMATOR}.in_proj.bias", width),
        **stacked("blocks", map(block, blocks)),
        "modulations": [modulations(name, 9) for name in blocks],
        "last_modulations": modulations(f"{_ESTIMATOR}.final_layer", 2),
        **with_bias("state_out", f"{_ESTIMATOR}.final_layer.linear", c.mel_dim, width),
    }


def _modulations(*tensors: np.ndarray) -> np.ndarray:
    """Runs each step's time through three products with SiLU between them. Returns [steps, vectors, width]."""
    half = _TIME_FEATURES // 2
    angles = 1000 * np.outer(TIMES[:-1], 10000 ** (-np.arange(half) / half))
    x = np.hstack([np.cos(angles), np.sin(angles)]).astype(np.float32)
    for index, (weight, bias) in enumerate(zip(tensors[0::2], tensors[1::2], strict=True)):
        x = (x * (1 + np.tanh(x / 2)) / 2 if index else x) @ weight.astype(np.float32).T + bias.astype(np.float32)
    return x.reshape(len(x), -1, len(tensors[0]))


def _hift_rules(c: HiftConfig) -> Rules:
    rules: Rules = {}

    def normed(name: str, shape: Shape, arrange: Callable[[np.ndarray], np.ndarray]) -> Part:
        gain, direction = (f"{HIFT}{name}.{spelling}" for spelling in _SPELLINGS.values())
        return Part({gain: (shape[0], 1, 1), direction: shape}, lambda *parts: arrange(weight_normed(*parts)))

    def conv(path: str, name: str, *shape: int) -> None:
        rules[f"{path}.weight"] = normed(name, shape, taps_side_by_side)
        rules[f"{path}.bias"] = tensor(f"{HIFT}{name}.bias", shape[0])

    def block(path: str, name: str, width: int, taps: int) -> None:
        def unit(index: int) -> dict[str, Part]:
            suffix = f"{index % 2 + 1}.{index // 2}"
            alpha = {f"{HIFT}{name}.activations{suffix}.alpha": (width,)}
            return {
                "snake.frequency": Part(alpha),
                "snake.gain": Part(alpha, lambda x: 1 / (x.astype(np.float32) + 1e-9)),
                "linear.weight": normed(f"{name}.convs{suffix}", (width, width, taps), taps_side_by_side),
                "linear.bias": tensor(f"{HIFT}{name}.convs{suffix}.bias", width),
            }

        rules.update(stacked(path, map(unit, range(len(hift.DILATIONS)))))

    for index in range(hift.PITCH_LAYERS):
        inputs = c.pitch_width if index else c.mel_dim
        conv(f"pitch_convs.{index}", f"f0_predictor.condnet.{2 * index}", c.pitch_width, inputs, hift.PITCH_TAPS)
    rules |= with_bias("pitch_out", f"{HIFT}f0_predictor.classifier", 1, c.pitch_width)
    rules["harmonics"] = Part({f"{HIFT}m_source.l_linear.weight": (1, c.harmonics)}, np.ravel)
    rules["source_bias"] = tensor(f"{HIFT}m_source.l_linear.bias", 1)
    conv("first", "conv_pre", c.width, c.mel_dim, hift.OUTER_TAPS)
    for index, rate in enumerate(hift.RATES):
        stage, width, stride = f"stages.{index}", c.width >> (index + 1), hift.source_stride(index)
        phases: Any = functools.partial(by_phase, rate=rate, taps=hift.RESAMPLING_TAPS)
        rules[f"{stage}.upsample.weight"] = normed(
            f"ups.{index}", (c.width >> index, width, c.upsample_kernels[index]), phases
        )
        rules[f"{stage}.upsample.bias"] = Part(
            {f"{HIFT}ups.{index}.bias": (width,)}, functools.partial(np.tile, reps=rate)
        )
        down = {f"{HIFT}source_downs.{index}.weight": (width, hift.SPECTRUM, 2 * stride if stride > 1 else 1)}
        rules[f"{stage}.source.weight"] = Part(down, functools.partial(_over_groups, stride))
        rules[f"{stage}.source.bias"] = tensor(f"{HIFT}source_downs.{index}.bias", width)
        block(f"{stage}.source_block", f"source_resblocks.{index}", width, c.source_kernels[index])
        for number, taps in enumerate(c.kernels):
            block(f"{stage}.blocks.{number}", f"resblocks.{index * len(c.kernels) + number}", width, taps)
    conv("last", "conv_post", hift.SPECTRUM, c.width >> len(hift.RATES), hift.OUTER_TAPS)
    return rules


def _over_groups(stride: int, weight: np.ndarray) -> np.ndarray:
    """Widens a kernel of two strides, which is padded by half of one, to three whole groups of `stride` steps."""
    spare = (stride - stride // 2, stride // 2) if stride > 1 else (0, 0)
    return taps_side_by_side(np.pad(weight, ((0, 0), (0, 0), spare)))
