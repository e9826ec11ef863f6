"""Names the tensors of Audio8's codec.pth. config.json lacks its sizes, so they are read from the tensors' shapes."""

import dataclasses
import functools
import itertools
from collections.abc import Iterator, Mapping

import numpy as np

from omnijax.convert.config_file import ConfigFile
from omnijax.convert.table import NameTable, Part, Rules, Shape, stacked, tensor, with_bias
from omnijax.families.audio8 import codec
from omnijax.families.audio8.codec import Attention, Audio8Codec, Audio8CodecConfig, Chain, Mixer, Unit
from omnijax.families.audio8.weights import stack_rules
from omnijax.models.convolution import SnakeConfig, SnakeConv
from omnijax.models.interfaces import CodecFormat
from omnijax.models.layers import Init
from omnijax.models.transformer import TransformerConfig

_HEAD_DIM = 64
_ENCODER_TRANSFORMER = f"encoder.block.{len(codec.ENCODER_STRIDES)}.block.5."
_BEFORE_CODES, _AFTER_CODES = "quantizer.pre_module.", "quantizer.post_module."
# The authors' loader takes these too, as a training run leaves them.
_TRAINING_PREFIX, _BUFFERS = "generator.", ("freqs_cis", "causal_mask")


def codec_table(settings: ConfigFile, stored: Mapping[str, Shape]) -> NameTable[Audio8Codec]:
    """Returns the name table of the codec whose tensors have these shapes."""
    prefix = _TRAINING_PREFIX if any(name.startswith(_TRAINING_PREFIX) for name in stored) else ""
    own = {name.removeprefix(prefix): shape for name, shape in stored.items() if name.startswith(prefix)}
    unused = {name: shape for name, shape in stored.items() if name.endswith(_BUFFERS) or not name.startswith(prefix)}
    table = table_of(*_read_sizes(settings, own))

    def renamed(part: Part) -> Part:
        return dataclasses.replace(part, tensors={prefix + name: shape for name, shape in part.tensors.items()})

    rules = {path: list(map(renamed, x)) if isinstance(x, list) else renamed(x) for path, x in table.rules.items()}
    return NameTable(table.make, rules, unused)


def table_of(config: Audio8CodecConfig, kv_heads: Mapping[str, int]) -> NameTable[Audio8Codec]:
    """Returns a codec's name table. `kv_heads` has the stored key heads of each transformer, by its names' prefix."""
    model = Audio8Codec(config, Init("float32"))
    rules = {
        **_chain_rules(model.encoder, _encoder_names(), "encoder", kv_heads),
        **stacked("quantizer", (_quantizer_rules(config, k) for k in range(config.format.num_codebooks))),
        **_chain_rules(model.decoder, _decoder_names(), "decoder", kv_heads),
    }
    return NameTable(functools.partial(Audio8Codec, config), rules)


def transformer_config(width: int, layers: int, heads: int, ffn_width: int) -> TransformerConfig:
    """Returns one of the codec's transformers. Ring attention wants a key head for each query head."""
    return TransformerConfig(
        width=width,
        layers=layers,
        heads=heads,
        kv_heads=heads,
        head_dim=_HEAD_DIM,
        ffn_width=ffn_width,
        activation="silu",
        norm="rms",
        norm_eps=1e-5,
        rope_base=1e4,
        gated=True,
        rounded_rope=True,
        layer_scale=True,
        final_norm=True,
    )


def _read_sizes(settings: ConfigFile, stored: Mapping[str, Shape]) -> tuple[Audio8CodecConfig, dict[str, int]]:
    def size(name: str, axis: int = 0) -> int:
        if name not in stored:
            raise settings.error(f"missing tensor: {name}")
        if len(shape := stored[name]) <= axis or not shape[axis]:
            raise settings.error(f"misshapen tensor: {name} is {list(shape)}")
        return shape[axis]

    def count(prefix: str) -> int:
        """Counts the numbered entries under a prefix. One that is missing is then reported by its tensors."""
        return max(len({name.removeprefix(prefix).partition(".")[0] for name in stored if name.startswith(prefix)}), 1)

    def transformer(prefix: str, width: int) -> TransformerConfig:
        layer = f"{prefix}layers.0"
        heads = size(f"{layer}.attention.wo.weight", 1) // _HEAD_DIM
        kv_heads[prefix] = shared = (size(f"{layer}.attention.wqkv.weight") // _HEAD_DIM - heads) // 2
        if min(heads, shared) < 1 or heads % shared:
            raise settings.error(f"the tensors of {layer}.attention do not make heads of {_HEAD_DIM}")
        return transformer_config(width, count(f"{prefix}layers."), heads, size(f"{layer}.feed_forward.w1.weight"))

    settings.choice("codec_frame_size", codec.HOP)
    kv_heads: dict[str, int] = {}
    encoder_width, latent = size("encoder.block.0.conv.bias"), size("encoder.block.6.conv.bias")
    first, later = (f"{_quantizer_name(k)}.codebook.weight" for k in (0, 1))
    if size(later) > size(first):
        raise settings.error(f"misshapen tensor: {later} has more entries than the first codebook")
    rate, num_codebooks = (
        settings.integer("codec_sample_rate", default=44100),
        1 + count("quantizer.quantizer.quantizers."),
    )
    config = Audio8CodecConfig(
        format=CodecFormat(rate, 1, codec.HOP, num_codebooks, size(first), pads_clips=True),
        encoder_width=encoder_width,
        decoder_width=size("decoder.model.0.conv.bias"),
        encoder_transformer=transformer(_ENCODER_TRANSFORMER, encoder_width << len(codec.ENCODER_STRIDES)),
        before_codes=transformer(_BEFORE_CODES, latent),
        after_codes=transformer(_AFTER_CODES, latent),
        mixer_width=size("quantizer.upsample.0.1.pwconv1.bias"),
        later_codebook_size=size(later),
        code_width=size(first, 1),
    )
    return config, kv_heads


def _encoder_names() -> Iterator[str]:
    """Yields the stored name of each of the encoder's layers."""
    blocks = len(codec.ENCODER_STRIDES)
    yield "encoder.block.0"
    yield from (f"encoder.block.{1 + b}.block.{i}" for b in range(blocks) for i in (0, 1, 2, 4))
    yield from (_ENCODER_TRANSFORMER, f"encoder.block.{blocks + 2}", *_resampler_names("downsample"), _BEFORE_CODES)


def _decoder_names() -> Iterator[str]:
    """Yields the stored name of each of the decoder's layers."""
    blocks = len(codec.DECODER_STRIDES)
    yield from (_AFTER_CODES, *_resampler_names("upsample"), "decoder.model.0")
    yield from (f"decoder.model.{1 + b}.block.{i}" for b in range(blocks) for i in (1, 2, 3, 4))
    yield f"decoder.model.{blocks + 2}"


def _resampler_names(which: str) -> Iterator[str]:
    return (f"quantizer.{which}.{j}.{i}" for j, i in itertools.product(range(len(codec.LATENT_STRIDES)), (0, 1)))


def _quantizer_name(k: int) -> str:
    return f"quantizer.quantizer.quantizers.{k - 1}" if k else "quantizer.semantic_quantizer.quantizers.0"


def _chain_rules(chain: Chain, names: Iterator[str], target: str, kv_heads: Mapping[str, int]) -> Rules:
    rules: Rules = {}
    for index, (layer, source) in enumerate(zip(chain.layers, names, strict=True)):
        path = f"{target}.layers.{index}"
        match layer:
            case SnakeConv():
                rules |= _conv_rules(layer.config, source, path)
            case Unit():
                rules |= _conv_rules(layer.wide.config, f"{source}.block.1", f"{path}.wide")
                rules |= _conv_rules(layer.narrow.config, f"{source}.block.3", f"{path}.narrow")
            case Mixer():
                rules |= {f"{path}.{name}": part for name, part in _mixer_rules(layer, source).items()}
            case Attention():
                rules |= stack_rules(layer.transformer.config, source, f"{path}.transformer", kv_heads[source])
    return rules


def _conv_rules(config: SnakeConfig, source: str, target: str) -> Rules:
    """Maps one convolution. Its snakes are the stored layers before and after it."""
    if config.upsample > 1:
        shape, arrange = (config.inputs, config.outputs, config.taps * config.upsample), config.from_transposed
    else:
        shape, arrange = (config.outputs, config.inputs, config.taps * config.stride), config.from_ordinary
    if source.startswith("quantizer."):
        weight = Part({f"{source}.conv.weight": shape}, arrange)
    else:
        gain, direction = (f"{source}.conv.parametrizations.weight.original{i}" for i in (0, 1))
        weight = Part({gain: (shape[0], 1, 1), direction: shape}, lambda g, v: arrange(_weight_normed(g, v)))
    bias = Part({f"{source}.conv.bias": (config.outputs,)}, lambda vector: np.tile(vector, config.upsample))
    rules: Rules = {f"{target}.weight": weight, f"{target}.bias": bias}
    parent, _, number = source.rpartition(".")
    if config.snake_before:
        rules |= _snake_rules(f"{parent}.{int(number) - 1}", f"{target}.before", config.inputs, config.stride)
    if config.snake_after:
        rules |= _snake_rules(f"{parent}.{int(number) + 1}", f"{target}.after", config.outputs, config.upsample)
    return rules


def _snake_rules(source: str, target: str, channels: int, repeats: int) -> Rules:
    def frequency(alpha: np.ndarray) -> np.ndarray:
        return np.tile(alpha.ravel().astype(np.float32), repeats)

    stored = {f"{source}.alpha": (1, channels, 1)}
    gain = Part(stored, lambda alpha: 1 / (frequency(alpha) + 1e-9))
    return {f"{target}.frequency": Part(stored, frequency), f"{target}.gain": gain}


def _mixer_rules(mixer: Mixer, source: str) -> dict[str, Part]:
    hidden, width = mixer.up.weight.shape
    return {
        "taps": Part({f"{source}.dwconv.conv.weight": (width, 1, codec.TAPS)}, lambda weight: weight[:, 0].T),
        "taps_bias": tensor(f"{source}.dwconv.conv.bias", width),
        **with_bias("norm", f"{source}.norm", width),
        **with_bias("up", f"{source}.pwconv1", hidden, width),
        **with_bias("down", f"{source}.pwconv2", width, hidden),
        "scale": tensor(f"{source}.gamma", width),
    }


def _quantizer_rules(config: Audio8CodecConfig, k: int) -> dict[str, Part]:
    source, most = _quantizer_name(k), config.format.codebook_size
    size, wide, narrow = config.later_codebook_size if k else most, config.before_codes.width, config.code_width

    def projection(name: str, target: str, outputs: int, inputs: int) -> dict[str, Part]:
        normed = {f"{source}.{name}.weight_g": (outputs, 1, 1), f"{source}.{name}.weight_v": (outputs, inputs, 1)}
        weight = Part(normed, lambda gain, direction: _weight_normed(gain, direction)[..., 0])
        return {f"{target}.weight": weight, f"{target}.bias": tensor(f"{source}.{name}.bias", outputs)}

    filled = np.minimum(np.arange(most), size - 1)
    return {
        **projection("in_proj", "narrow", narrow, wide),
        "codebooks": Part({f"{source}.codebook.weight": (size, narrow)}, lambda codebook: codebook[filled]),
        **projection("out_proj", "widen", wide, narrow),
    }


def _weight_normed(gain: np.ndarray, direction: np.ndarray) -> np.ndarray:
    """Folds a weight norm. There is one for each index of the first axis, in a transposed convolution too."""
    direction = direction.astype(np.float32)
    return direction * (gain.astype(np.float32) / np.sqrt(np.square(direction).sum(axis=(1, 2), keepdims=True)))
