"""Names the tensors of Whisper's layers and of its audio encoder, which other models have taken over."""

import numpy as np

from omnijax.convert.config_file import ConfigFile
from omnijax.convert.convolutions import taps_side_by_side
from omnijax.convert.table import Part, Rules, joined, stacked, tensor, under, with_bias
from omnijax.models.audio_encoder import TAPS, AudioEncoderConfig
from omnijax.models.mel import LogMel
from omnijax.models.transformer import ACTIVATIONS, TransformerConfig


def stack_config(settings: ConfigFile, side: str) -> TransformerConfig:
    """Returns the transformer that config.json describes for one `side`, "encoder" or "decoder"."""
    width, heads = settings.integer("d_model"), settings.integer(f"{side}_attention_heads")
    if width % heads:
        raise settings.error(f"a width of {width} does not split into {heads} heads")
    return TransformerConfig(
        width=width,
        layers=settings.integer(f"{side}_layers"),
        heads=heads,
        kv_heads=heads,
        head_dim=width // heads,
        ffn_width=settings.integer(f"{side}_ffn_dim"),
        activation=settings.choice("activation_function", "gelu", *(name for name in ACTIVATIONS if name != "gelu")),
        norm="layer",
        norm_eps=1e-5,
        rope_base=0,
        bias=True,
        final_norm=True,
        cross_attention=side == "decoder",
    )


def audio_encoder_config(settings: ConfigFile) -> AudioEncoderConfig:
    """Returns the audio encoder that config.json, or a section of it, describes."""
    mel, rows = LogMel(settings.integer("num_mel_bins")), settings.integer("max_source_positions")
    return AudioEncoderConfig(mel, stack_config(settings, "encoder"), rows)


def audio_encoder_rules(c: AudioEncoderConfig, source: str, target: str) -> Rules:
    """Maps the encoder stored under `source` to the `AudioEncoder` at `target`."""
    width = c.transformer.width
    rules: Rules = {f"{target}.positions": tensor(f"{source}.embed_positions.weight", c.rows, width)}
    for path, name, inputs in (("first", "conv1", c.mel.bins), ("second", "conv2", width)):
        rules[f"{target}.{path}.weight"] = Part({f"{source}.{name}.weight": (width, inputs, TAPS)}, taps_side_by_side)
        rules[f"{target}.{path}.bias"] = tensor(f"{source}.{name}.bias", width)
    return rules | stack_rules(c.transformer, source, f"{target}.transformer")


def stack_rules(c: TransformerConfig, source: str, target: str) -> Rules:
    """Maps the layers and final norm stored under `source` to the transformer at `target`."""

    def layer(name: str) -> dict[str, Part]:
        cross = {
            **with_bias("cross.norm", f"{name}.encoder_attn_layer_norm", c.width),
            **with_bias("cross.query", f"{name}.encoder_attn.q_proj", c.width, c.width),
            **with_bias("cross.out", f"{name}.encoder_attn.out_proj", c.width, c.width),
        }
        return {
            **with_bias("attention_norm", f"{name}.self_attn_layer_norm", c.width),
            **under("qkv", projections(f"{name}.self_attn", "qkv", c.width)),
            **with_bias("out", f"{name}.self_attn.out_proj", c.width, c.width),
            **(cross if c.cross_attention else {}),
            **with_bias("ffn_norm", f"{name}.final_layer_norm", c.width),
            **with_bias("up", f"{name}.fc1", c.ffn_width, c.width),
            **with_bias("down", f"{name}.fc2", c.width, c.ffn_width),
        }

    layers = stacked(f"{target}.layers", (layer(f"{source}.layers.{index}") for index in range(c.layers)))
    return {**layers, **with_bias(f"{target}.norm", f"{source}.layer_norm", c.width)}


def projections(attention: str, letters: str, width: int) -> dict[str, Part]:
    """Returns the weight and bias of one `Linear` for "qkv" or "kv". The keys have no bias, so theirs is zeros."""

    def join_biases(*biases: np.ndarray) -> np.ndarray:
        return np.concatenate([*biases[:-1], np.zeros_like(biases[-1]), biases[-1]])

    return {
        "weight": joined(*(tensor(f"{attention}.{letter}_proj.weight", width, width) for letter in letters)),
        "bias": Part({f"{attention}.{letter}_proj.bias": (width,) for letter in letters if letter != "k"}, join_biases),
    }
