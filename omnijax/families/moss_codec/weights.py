"""Reads a MOSS codec's config and names its tensors. The variant follows from the module lists and tensor names."""

import functools
from collections.abc import Container, Mapping
from typing import Any

import numpy as np

from omnijax.convert.config_file import ConfigFile
from omnijax.convert.convolutions import weight_normed
from omnijax.convert.table import NameTable, Part, Rules, qkv_with_paired_rope, stacked, tensor
from omnijax.families.moss_codec.model import MossCodec, MossCodecConfig, StageConfig
from omnijax.models.interfaces import CodecFormat
from omnijax.models.transformer import TransformerConfig


def moss_codec_config(settings: ConfigFile, stored: Container[str]) -> MossCodecConfig:
    """Reads a MOSS codec's sizes from config.json. `stored` tells which square projections the checkpoint has."""
    quantizer = settings.section("quantizer_kwargs")
    for section in (settings, quantizer):
        section.choice("quantizer_type", "rlfq", "random_prefix_rlfq")
    sizes = CodecFormat(
        sample_rate=settings.integer("sampling_rate", "sample_rate"),
        channels=settings.integer("number_channels", "channels_numbers", default=1),
        hop=settings.integer("downsample_rate"),
        num_codebooks=quantizer.integer("num_quantizers"),
        codebook_size=quantizer.integer("codebook_size"),
    )
    if sizes.channels > 1:
        settings.choice("enable_channel_interleave", True)
    encoder_width = quantizer.integer("input_dim")
    decoder_width = quantizer.integer("output_dim", default=encoder_width)
    samples = sizes.hop * sizes.channels

    def chain(name: str, modules: list[ConfigFile], shape: tuple[int, int], end: tuple[int, int]) -> tuple:
        """Follows (tokens a frame, features) through the modules, from `shape` to `end`."""
        steps: list[StageConfig | int] = []
        for index, module in enumerate(modules):
            tokens, features = shape
            if module.choice("module_type", "Transformer", "PatchedPretransform") == "Transformer":
                duration = settings.get("causal_transformer_context_duration", default=10)
                seconds = module.number("context_duration", default=duration)
                window = round(tokens * sizes.sample_rate / sizes.hop * seconds)
                steps.append(stage := _stage_config(module, f"{name}.{index}", features, window, stored))
                shape = tokens, stage.outputs
            else:
                steps.append(size := module.integer("patch_size"))
                shape = (tokens // size, features * size) if name == "encoder" else (tokens * size, features // size)
                if shape[0] * shape[1] != tokens * features:
                    raise module.error(f"patch_size {size} does not divide {tokens} tokens of {features} features")
        if shape != end:
            raise settings.error(f"the {name} turns a frame into {list(shape)} values, but {list(end)} are needed")
        return tuple(steps)

    return MossCodecConfig(
        format=sizes,
        encoder=chain("encoder", settings.sections("encoder_kwargs"), (samples, 1), (1, encoder_width)),
        decoder=chain("decoder", _decoder_modules(settings), (1, decoder_width), (samples, 1)),
        encoder_width=encoder_width,
        decoder_width=decoder_width,
        residual_width=quantizer.integer("rvq_dim", default=encoder_width),
        code_width=quantizer.integer("codebook_dim"),
    )


def moss_codec_table(settings: ConfigFile, stored: Container[str]) -> NameTable[MossCodec]:
    """Returns a MOSS codec's name table, which accepts every spelling that the authors' loaders do."""
    config = moss_codec_config(settings, stored)
    rules = _quantizer_rules(config, stored)
    for name, steps in (("encoder", config.encoder), ("decoder", config.decoder)):
        for index, step in enumerate(steps):
            if isinstance(step, StageConfig):
                rules |= _stage_rules(step, f"{name}.{index}", f"{name}.stages.{index}", stored)
    return NameTable(functools.partial(MossCodec, config), rules)


def has_sizes_of(published: Mapping[str, Any], settings: ConfigFile) -> bool:
    """Tells whether a codec has the format of a published one, and a decoder of the same widths and depths."""

    def outline(settings: ConfigFile) -> tuple:
        config = moss_codec_config(settings, ())
        stages = [step.transformer for step in config.decoder if isinstance(step, StageConfig)]
        return config.format, [(stage.width, stage.layers) for stage in stages]

    return "quantizer_kwargs" in settings.values and outline(settings) == outline(ConfigFile(published, ""))


def _decoder_modules(settings: ConfigFile) -> list[ConfigFile]:
    """Returns the decoder's modules in running order, even if the config lists them reversed."""
    if settings.get("decoder_kwargs") or not settings.get("reversed_decoder_kwargs"):
        return settings.sections("decoder_kwargs")
    swap = {"input_dimension": "output_dimension", "output_dimension": "input_dimension"}
    return [
        ConfigFile({swap.get(key, key): value for key, value in module.values.items()}, module.where)
        for module in reversed(settings.sections("reversed_decoder_kwargs"))
    ]


def _stage_config(module: ConfigFile, source: str, inputs: int, window: int, stored: Container[str]) -> StageConfig:
    module.choice("input_dimension", inputs)
    module.choice("causal", True)
    module.choice("norm", "layer_norm")
    module.choice("positional_embedding", "rope")
    module.choice("gating", "none")
    width, heads, outputs = (module.integer(key) for key in ("d_model", "num_heads", "output_dimension"))
    if width % (2 * heads):
        raise module.error(f"a width of {width} does not split into {heads} heads of even size")
    if window < 1:
        raise module.error("the context duration is shorter than one token")
    return StageConfig(
        transformer=TransformerConfig(
            width=width,
            layers=module.integer("num_layers"),
            heads=heads,
            kv_heads=heads,
            head_dim=width // heads,
            ffn_width=module.integer("dim_feedforward"),
            activation="gelu",
            norm="layer",
            norm_eps=1e-5,
            rope_base=module.number("max_period", default=10000),
        ),
        has_layer_scales=module.get("layer_scale") is not None
        or f"{source}.transformer.layers.0.layer_scale_1.scale" in stored,
        window=window,
        inputs=inputs,
        outputs=outputs,
        has_input_projection=inputs != width or f"{source}.input_proj.weight" in stored,
        has_output_projection=outputs != width or f"{source}.output_proj.weight" in stored,
    )


def _spelling(stored: Container[str], prefix: str, *endings: str) -> str:
    """Returns the first of a tensor's names that the checkpoint uses, or the first of all if it uses none."""
    names = [f"{prefix}.{ending}" for ending in endings]
    return next((name for name in names if name in stored), names[0])


def _stage_rules(stage: StageConfig, source: str, target: str, stored: Container[str]) -> Rules:
    config = stage.transformer

    def layer(index: int) -> dict[str, Part]:
        name = functools.partial(_spelling, stored, f"{source}.transformer.layers.{index}")
        qkv = name("self_attn.in_proj.weight", "self_attn.in_projs.0.weight", "self_attn.in_proj_weight")
        parts = {
            "qkv.weight": qkv_with_paired_rope(qkv, config.heads, 3 * config.width, config.width),
            "out.weight": tensor(
                name("self_attn.out_proj.weight", "self_attn.out_projs.0.weight"), config.width, config.width
            ),
            "up.weight": tensor(name("ffn.0.weight", "linear1.weight"), config.ffn_width, config.width),
            "down.weight": tensor(name("ffn.2.weight", "linear2.weight"), config.width, config.ffn_width),
        }
        for number, block, last in ((1, "attention", "out.weight"), (2, "ffn", "down.weight")):
            parts[f"{block}_norm.weight"] = tensor(name(f"norm{number}.weight"), config.width)
            parts[f"{block}_norm.bias"] = tensor(name(f"norm{number}.bias"), config.width)
            if stage.has_layer_scales:
                scale = {name(f"layer_scale_{number}.scale"): (config.width,)}
                parts[last] = Part({**parts[last].tensors, **scale}, _fold_layer_scale)
        return parts

    rules = stacked(f"{target}.transformer.layers", map(layer, range(config.layers)))
    if stage.has_input_projection:
        rules[f"{target}.input.weight"] = tensor(f"{source}.input_proj.weight", config.width, stage.inputs)
    if stage.has_output_projection:
        rules[f"{target}.output.weight"] = tensor(f"{source}.output_proj.weight", stage.outputs, config.width)
    return rules


def _fold_layer_scale(weight: np.ndarray, scale: np.ndarray) -> np.ndarray:
    """Multiplies a layer scale into a weight, so that the product can add straight to the residual stream."""
    return np.multiply(weight, scale[:, None], dtype=np.float32)


def _quantizer_rules(config: MossCodecConfig, stored: Container[str]) -> Rules:
    def projection(target: str, source: str, inputs: int, outputs: int) -> dict[str, Part]:
        if inputs == outputs:
            return {}
        gain = _spelling(stored, source, "parametrizations.weight.original0", "weight_g")
        direction = _spelling(stored, source, "parametrizations.weight.original1", "weight_v")
        normed = {gain: (outputs, 1, 1), direction: (outputs, inputs, 1)}
        return {
            f"{target}.weight": Part(normed, lambda *parts: weight_normed(*parts)[..., 0]),
            f"{target}.bias": tensor(f"{source}.bias", outputs),
        }

    def level(index: int) -> dict[str, Part]:
        source = f"quantizer.quantizers.{index}"
        return {
            **projection("narrow", f"{source}.in_proj", config.residual_width, config.code_width),
            "codebooks": tensor(f"{source}.codebook.weight", config.format.codebook_size, config.code_width),
            **projection("widen", f"{source}.out_proj", config.code_width, config.residual_width),
        }

    return {
        **projection("quantizer.input", "quantizer.input_proj", config.encoder_width, config.residual_width),
        **stacked("quantizer", map(level, range(config.format.num_codebooks))),
        **projection("quantizer.output", "quantizer.output_proj", config.residual_width, config.decoder_width),
    }
