"""Reads the sizes of the flow and the vocoder, and names their tensors."""

import functools
from collections.abc import Container

import numpy as np

from omnijax.convert.config_file import ConfigFile
from omnijax.convert.convolutions import by_phase, taps_side_by_side
from omnijax.convert.table import NameTable, Part, Rules, Shape, tensor, under, with_bias
from omnijax.families.qwen_omni.bigvgan import OUTER_TAPS, BigVganConfig
from omnijax.families.qwen_omni.dit import TIMES, DitConfig
from omnijax.families.qwen_omni.speakers import SpeakerEncoder
from omnijax.families.qwen_omni.token2wav import Token2Wav, Token2WavConfig

_DIT, _VOCODER = "token2wav.code2wav_dit_model", "token2wav.code2wav_bigvgan_model"
_TIME_FEATURES = 256


def token2wav_config(settings: ConfigFile, times: tuple[float, ...] = TIMES) -> Token2WavConfig:
    """Reads the sizes from config.json. The flow can be evaluated at `times`, and the solvers need the default."""
    section = settings.section("token2wav_config")
    return Token2WavConfig(
        _dit_config(section.section("dit_config"), times), _vocoder_config(section.section("bigvgan_config"))
    )


def token2wav_table(
    settings: ConfigFile, stored: Container[str] = (), *, times: tuple[float, ...] = TIMES
) -> NameTable[Token2Wav]:
    """Returns the name table. What depends only on the time is computed as it loads, and its layers are not kept."""
    config = token2wav_config(settings, times)
    encoder = SpeakerEncoder.read(settings.section("token2wav_config").section("dit_config"))
    vocoder, activations = _vocoder_rules(config.vocoder)
    rules = under("dit", _dit_rules(config.dit, encoder)) | under("vocoder", vocoder)
    filters = (f"{name}.{way}sample.filter" for name in activations for way in ("up", "down"))
    unused: dict[str, Shape] = {name: (1, 1, 12) for name in filters if name in stored}
    unused[f"{_DIT}.rotary_embed.inv_freq"] = (config.dit.head_dim // 2,)
    return NameTable(functools.partial(Token2Wav, config), rules, unused)


def _dit_config(dit: ConfigFile, times: tuple[float, ...]) -> DitConfig:
    width, repeats = dit.integer("hidden_size", "dim"), dit.integer("repeats")
    if (block := dit.integer("block_size", default=24)) % repeats:
        raise dit.error(f"block_size = {block} is no multiple of repeats = {repeats}")
    return DitConfig(
        width=width,
        layers=dit.integer("num_hidden_layers", "depth"),
        heads=dit.integer("num_attention_heads", "heads"),
        head_dim=dit.integer("head_dim"),
        ffn_width=int(width * dit.number("ff_mult")),
        mel_dim=dit.integer("mel_dim"),
        codes=dit.integer("num_embeds") + 1,
        code_width=dit.integer("emb_dim"),
        voice_width=dit.integer("enc_dim") + dit.integer("enc_emb_dim"),
        repeats=repeats,
        block=block,
        look_back=dit.integers("look_backward_layers", default=[0, 20], least=0),
        look_ahead=dit.integers("look_ahead_layers", default=[10], least=0),
        times=times,
    )


def _vocoder_config(vocoder: ConfigFile) -> BigVganConfig:
    rates, kernels = vocoder.integers("upsample_rates"), vocoder.integers("resblock_kernel_sizes")
    upsample_kernels = vocoder.integers("upsample_kernel_sizes", count=len(rates))
    if any(kernel < rate or (kernel - rate) % 2 for rate, kernel in zip(rates, upsample_kernels, strict=True)):
        raise vocoder.error("each of upsample_kernel_sizes must exceed its rate by an even number")
    if not all(kernel % 2 for kernel in kernels):
        raise vocoder.error("resblock_kernel_sizes must be odd")
    key = "resblock_dilation_sizes"
    if not isinstance(lists := vocoder.get(key), list) or len(lists) != len(kernels):
        raise vocoder.error(f"{key} must hold a list for each of resblock_kernel_sizes")
    return BigVganConfig(
        mel_dim=vocoder.integer("mel_dim"),
        channels=vocoder.integer("upsample_initial_channel", least=1 << len(rates)),
        rates=rates,
        upsample_kernels=upsample_kernels,
        kernels=kernels,
        dilations=tuple(ConfigFile({key: each}, vocoder.where).integers(key) for each in lists),
    )


def _linear(name: str, outputs: int, inputs: int) -> dict[str, Shape]:
    return {f"{_DIT}.{name}.weight": (outputs, inputs), f"{_DIT}.{name}.bias": (outputs,)}


def _dit_rules(c: DitConfig, encoder: SpeakerEncoder) -> Rules:
    clock = _linear("time_embed.time_mlp.0", c.width, _TIME_FEATURES)
    clock |= _linear("time_embed.time_mlp.2", c.width, c.width)

    def modulations(name: str, *paths: str) -> Rules:
        """Gives each path one of the vectors that a stored product makes of the time. A norm's weight is 1 more."""
        tensors = clock | _linear(name, len(paths) * c.width, c.width)
        return {
            path: Part(tensors, functools.partial(_modulation, c, index, path.endswith("weight")))
            for index, path in enumerate(paths)
        }

    # The stored input is the state, the encoded reference, the code and the speaker's given vector, side by side.
    edges = np.cumsum([c.mel_dim, encoder.width, c.code_width, encoder.given_width]).tolist()
    state, encoded, code, given, _ = np.split(np.arange(edges[-1]), edges)

    def columns(chosen: np.ndarray) -> Part:
        return Part({f"{_DIT}.input_embed.proj.weight": (c.width, edges[-1])}, lambda weight: weight[:, chosen])

    rules: Rules = {
        "code_table": tensor(f"{_DIT}.text_embed.codec_embed.weight", c.codes, c.code_width),
        "no_voice": Part(encoder.tensors, encoder.no_voice),
        "state_in.weight": columns(state),
        "code_in.weight": columns(code),
        "voice_in.weight": columns(np.concatenate([encoded, given])),
        "voice_in.bias": tensor(f"{_DIT}.input_embed.proj.bias", c.width),
        **modulations("norm_out.linear", "norm.weight", "norm.bias"),
        **with_bias("state_out", f"{_DIT}.proj_out", c.mel_dim, c.width),
    }
    inner, by_head = c.heads * c.head_dim, functools.partial(_by_head, c)
    for index in range(c.layers):
        source, target = f"transformer_blocks.{index}", f"blocks.{index}"
        for kind, shape in (("weight", (inner, c.width)), ("bias", (inner,))):
            rules[f"{target}.qkv.{kind}"] = Part({f"{_DIT}.{source}.attn.to_{x}.{kind}": shape for x in "qkv"}, by_head)
        timed = (f"{target}.{half}_{x}" for half in ("attention", "ffn") for x in ("norm.bias", "norm.weight", "scale"))
        rules |= {
            **with_bias(f"{target}.out", f"{_DIT}.{source}.attn.to_out.0", c.width, inner),
            **with_bias(f"{target}.up", f"{_DIT}.{source}.ff.ff.0", c.ffn_width, c.width),
            **with_bias(f"{target}.down", f"{_DIT}.{source}.ff.ff.3", c.width, c.ffn_width),
            **modulations(f"{source}.attn_norm.linear", *timed),
        }
    return rules


def _modulation(config: DitConfig, vector: int, offset: float, *tensors: np.ndarray) -> np.ndarray:
    """Runs the times through three products with SiLU between them. Returns one vector of the last, [times, width]."""
    tensors = *tensors[:-2], *(each[vector * config.width :][: config.width] for each in tensors[-2:])
    half = _TIME_FEATURES // 2
    angles = 1000 * np.outer(config.times, 10000 ** (-np.arange(half) / (half - 1)))
    x = np.hstack([np.sin(angles), np.cos(angles)]).astype(np.float32)
    for index, (weight, bias) in enumerate(zip(tensors[0::2], tensors[1::2], strict=True)):
        x = (x * (1 + np.tanh(x / 2)) / 2 if index else x) @ weight.astype(np.float32).T + bias.astype(np.float32)
    return x + offset


def _by_head(config: DitConfig, *parts: np.ndarray) -> np.ndarray:
    """Lays each head's query, key and value side by side, with the first head's rotated pairs in split halves."""
    heads = np.stack([part.reshape(config.heads, config.head_dim, -1) for part in parts], axis=1)
    heads[0, :2] = np.concatenate([heads[0, :2, 0::2], heads[0, :2, 1::2]], axis=1)
    return heads.reshape(-1, *parts[0].shape[1:])


def _vocoder_rules(c: BigVganConfig) -> tuple[Rules, list[str]]:
    """Returns the vocoder's rules, and the stored names of its activations."""
    rules: Rules = {}
    activations = []

    def conv(path: str, name: str, outputs: int, inputs: int, taps: int, *, bias: bool = True) -> None:
        rules[f"{path}.weight"] = Part({f"{_VOCODER}.{name}.weight": (outputs, inputs, taps)}, taps_side_by_side)
        if bias:
            rules[f"{path}.bias"] = tensor(f"{_VOCODER}.{name}.bias", outputs)

    def activation(path: str, name: str, channels: int) -> None:
        activations.append(name := f"{_VOCODER}.{name}")
        rules[f"{path}.frequency"] = Part({f"{name}.act.alpha": (channels,)}, lambda x: np.exp(x.astype("f4")))
        rules[f"{path}.gain"] = Part({f"{name}.act.beta": (channels,)}, lambda x: 1 / (np.exp(x.astype("f4")) + 1e-9))

    conv("first", "conv_pre", c.channels, c.mel_dim, OUTER_TAPS)
    for stage, (rate, kernel) in enumerate(zip(c.rates, c.upsample_kernels, strict=True)):
        width, up = c.channels >> (stage + 1), f"{_VOCODER}.ups.{stage}.0"
        phases = functools.partial(by_phase, rate=rate, taps=c.upsample_taps(stage))
        rules[f"stages.{stage}.upsample.weight"] = Part({f"{up}.weight": (c.channels >> stage, width, kernel)}, phases)
        rules[f"stages.{stage}.upsample.bias"] = Part({f"{up}.bias": (width,)}, functools.partial(np.tile, reps=rate))
        for block, (taps, dilations) in enumerate(zip(c.kernels, c.dilations, strict=True)):
            source = f"resblocks.{stage * len(c.kernels) + block}"
            for unit, half in np.ndindex(len(dilations), 2):
                target = f"stages.{stage}.blocks.{block}.{unit}"
                activation(f"{target}.activations.{half}", f"{source}.activations.{2 * unit + half}", width)
                conv(f"{target}.convs.{half}", f"{source}.convs{half + 1}.{unit}", width, width, taps)
    activation("activation", "activation_post", c.channels >> len(c.rates))
    conv("last", "conv_post", 1, c.channels >> len(c.rates), OUTER_TAPS, bias=False)
    return rules, activations
