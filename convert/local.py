"""The config and name table of the Local talker."""

import functools
from collections.abc import Container

from omnijax.convert.qwen3 import qwen3_config, qwen3_rules
from omnijax.convert.settings import Settings
from omnijax.convert.table import NameTable, Part, Rules, qkv_with_paired_rope, stacked, tensor
from omnijax.models.local import LocalConfig, LocalTalker, LocalTokens
from omnijax.models.transformer import ACTIVATIONS, TransformerConfig


def local_config(settings: Settings) -> LocalConfig:
    """Reads config.json."""
    language = settings.section("qwen3_config", "language_config")
    backbone, vocab_size = qwen3_config(language), language.integer("vocab_size")
    num_codebooks, codebook_size = settings.integer("n_vq"), settings.integer("audio_vocab_size")
    settings.choice("audio_codebook_sizes", [codebook_size] * num_codebooks)

    def token(*keys: str) -> int:
        if (value := settings.integer(*keys, least=0)) >= vocab_size:
            raise settings.error(f"{keys[0]} = {value} is outside the vocabulary of {vocab_size}")
        return value

    return LocalConfig(
        backbone=backbone,
        depth=_depth_config(settings, backbone.width),
        tokens=LocalTokens(
            turn_start=token("im_start_token_id"),
            turn_end=token("im_end_token_id"),
            audio_start=token("audio_start_token_id"),
            audio_end=token("audio_end_token_id"),
            user_slot=token("audio_user_slot_token_id"),
            assistant_slot=token("audio_assistant_gen_slot_token_id", "audio_assistant_slot_token_id"),
            audio_pad=settings.integer("audio_pad_code", "audio_pad_token_id", default=codebook_size),
        ),
        vocab_size=vocab_size,
        num_codebooks=num_codebooks,
        codebook_size=codebook_size,
        max_rows=language.integer("max_position_embeddings", default=32768),
        tied_heads=settings.choice("tie_audio_embeddings", True, False),
    )


def local_table(settings: Settings, stored: Container[str]) -> NameTable[LocalTalker]:
    """The tied heads may be stored or not; like the authors' code, the model never reads the copies."""
    config = local_config(settings)
    width, text_table = config.backbone.width, "transformer.embed_tokens.weight"
    text_shape, audio_shape = (config.vocab_size, width), (config.codebook_size, width)
    heads = [f"audio_lm_heads.{k}.weight" for k in range(config.num_codebooks)]
    rules: Rules = {
        "text_table": tensor(text_table, *text_shape),
        "audio_tables": [tensor(f"audio_embeddings.{k}.weight", *audio_shape) for k in range(config.num_codebooks)],
        **qwen3_rules(config.backbone, "transformer", "backbone"),
        **_depth_rules(config.depth),
    }
    unused = {"text_lm_head.weight": text_shape}
    if config.tied_heads:
        unused |= dict.fromkeys(heads, audio_shape)
    else:
        rules["audio_heads"] = [tensor(name, *audio_shape) for name in heads]

    if settings.choice("local_text_head_mode", "binary", "full_vocab") == "binary":
        rules["stop_head.weight"] = tensor("local_text_lm_head.weight", 2, width)
    else:
        choices = [config.tokens.assistant_slot, config.tokens.audio_end]
        rules["stop_head.weight"] = Part({text_table: text_shape}, lambda table: table[choices])
    return NameTable(functools.partial(LocalTalker, config), rules, unused)


def _depth_config(talker: Settings, width: int) -> TransformerConfig:
    settings = talker.section("gpt2_config")
    settings.choice("n_embd", width)
    settings.choice("position_embedding_type", "rope")
    settings.choice("scale_attn_weights", True)
    settings.choice("scale_attn_by_inverse_layer_idx", False)
    heads = settings.integer("n_head")
    if width % (2 * heads):
        raise settings.error(f"a width of {width} does not split into {heads} heads of even size")
    return TransformerConfig(
        width=width,
        layers=talker.integer("local_transformer_layers", default=settings.integer("n_layer", default=1)),
        heads=heads,
        kv_heads=heads,
        head_dim=width // heads,
        ffn_width=settings.integer("n_inner", default=4 * width),
        activation=settings.choice("activation_function", "silu", *(name for name in ACTIVATIONS if name != "silu")),
        norm="layer",
        norm_eps=settings.number("layer_norm_epsilon"),
        rope_base=settings.number("rope_base"),
        bias=True,
        final_norm=True,
    )


def _depth_rules(c: TransformerConfig) -> Rules:
    """The names are GPT-2's, but the matrices are [out, in] and not its transposed Conv1D."""

    def with_bias(target: str, source: str, *shape: int) -> dict[str, Part]:
        return {
            f"{target}.weight": tensor(f"local_transformer.{source}.weight", *shape),
            f"{target}.bias": tensor(f"local_transformer.{source}.bias", shape[0]),
        }

    def layer(index: int) -> dict[str, Part]:
        qkv = f"local_transformer.h.{index}.attn.c_attn"
        return {
            **with_bias("attention_norm", f"h.{index}.ln_1", c.width),
            "qkv.weight": qkv_with_paired_rope(f"{qkv}.weight", c.heads, 3 * c.width, c.width),
            "qkv.bias": qkv_with_paired_rope(f"{qkv}.bias", c.heads, 3 * c.width),
            **with_bias("out", f"h.{index}.attn.c_proj", c.width, c.width),
            **with_bias("ffn_norm", f"h.{index}.ln_2", c.width),
            **with_bias("up", f"h.{index}.mlp.fc_in", c.ffn_width, c.width),
            **with_bias("down", f"h.{index}.mlp.fc_out", c.width, c.ffn_width),
        }

    return {**stacked("depth.layers", map(layer, range(c.layers))), **with_bias("depth.norm", "ln_f", c.width)}
