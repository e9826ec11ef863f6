"""Reads the Local talker's config and names its tensors."""

import functools
from collections.abc import Container

from omnijax.convert.config_file import ConfigFile
from omnijax.convert.gpt2 import gpt2_config, gpt2_rules
from omnijax.convert.qwen3 import qwen3_config, qwen3_rules
from omnijax.convert.table import NameTable, Part, Rules, tensor
from omnijax.families.moss_local.model import LocalConfig, LocalTalker, LocalTokens


def local_config(settings: ConfigFile) -> LocalConfig:
    """Reads a Local talker's sizes from config.json."""
    language = settings.section("qwen3_config", "language_config")
    backbone, vocab_size = qwen3_config(language), language.integer("vocab_size")
    num_codebooks, codebook_size = settings.integer("n_vq"), settings.integer("audio_vocab_size")
    settings.choice("audio_codebook_sizes", [codebook_size] * num_codebooks)
    gpt2 = settings.section("gpt2_config")
    depth_layers = settings.integer("local_transformer_layers", default=gpt2.integer("n_layer", default=1))
    return LocalConfig(
        backbone=backbone,
        depth=gpt2_config(gpt2, backbone.width, depth_layers, "silu"),
        tokens=local_tokens(settings, vocab_size, codebook_size),
        vocab_size=vocab_size,
        num_codebooks=num_codebooks,
        codebook_size=codebook_size,
        max_rows=language.integer("max_position_embeddings", default=32768),
        tied_heads=settings.choice("tie_audio_embeddings", True, False),
        tied_stop_head=settings.choice("local_text_head_mode", "binary", "full_vocab") != "binary",
    )


def local_tokens(settings: ConfigFile, vocab_size: int, codebook_size: int) -> LocalTokens:
    """Reads the ids that frame a prompt from config.json."""
    token = functools.partial(settings.token, vocab_size=vocab_size)
    return LocalTokens(
        turn_start=token("im_start_token_id"),
        turn_end=token("im_end_token_id"),
        audio_start=token("audio_start_token_id"),
        audio_end=token("audio_end_token_id"),
        user_slot=token("audio_user_slot_token_id"),
        assistant_slot=token("audio_assistant_gen_slot_token_id", "audio_assistant_slot_token_id"),
        audio_pad=settings.integer("audio_pad_code", "audio_pad_token_id", default=codebook_size),
    )


def tied_heads(config: LocalConfig, text_table: str) -> dict[str, str]:
    """Returns the name of each tied head, with that of the table that it is a copy of."""
    audio = {f"audio_lm_heads.{k}.weight": f"audio_embeddings.{k}.weight" for k in range(config.num_codebooks)}
    return {"text_lm_head.weight": text_table, **(audio if config.tied_heads else {})}


def local_table(settings: ConfigFile, stored: Container[str]) -> NameTable[LocalTalker]:
    """Returns a Local talker's name table.

    Copies of tied heads may be stored; as in the authors' code, none is read.
    """
    config = local_config(settings)
    width, text_table = config.backbone.width, "transformer.embed_tokens.weight"
    text_shape, audio_shape = (config.vocab_size, width), (config.codebook_size, width)
    heads = [f"audio_lm_heads.{k}.weight" for k in range(config.num_codebooks)]
    rules: Rules = {
        "text_table": tensor(text_table, *text_shape),
        "audio_tables": [tensor(f"audio_embeddings.{k}.weight", *audio_shape) for k in range(config.num_codebooks)],
        **qwen3_rules(config.backbone, "transformer", "backbone"),
        **gpt2_rules(config.depth, "local_transformer", "depth"),
    }
    unused = {"text_lm_head.weight": text_shape}
    if config.tied_heads:
        unused |= dict.fromkeys(heads, audio_shape)
    else:
        rules["audio_heads"] = [tensor(name, *audio_shape) for name in heads]

    if not config.tied_stop_head:
        rules["stop_head.weight"] = tensor("local_text_lm_head.weight", 2, width)
    else:
        choices = [config.tokens.assistant_slot, config.tokens.audio_end]
        rules["stop_head.weight"] = Part({text_table: text_shape}, lambda table: table[choices])
    return NameTable(functools.partial(LocalTalker, config), rules, unused, tied_heads(config, text_table))
