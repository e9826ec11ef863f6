"""Reads the Nano talker's config and names its tensors."""

import dataclasses
import functools
from collections.abc import Container

from omnijax.convert.config_file import ConfigFile
from omnijax.convert.gpt2 import gpt2_config, gpt2_rules
from omnijax.convert.table import NameTable, Part, Rules, tensor
from omnijax.families.moss_local.model import LocalConfig
from omnijax.families.moss_local.weights import local_tokens, tied_heads
from omnijax.families.moss_nano.model import NanoTalker

# Its authors stop it after 375 frames, and a cache for all the rows that it allows would outweigh the model.
_MAX_ROWS = 2048


def nano_config(settings: ConfigFile) -> LocalConfig:
    """Reads a Nano talker's sizes from config.json."""
    gpt2 = settings.section("gpt2_config")
    backbone = gpt2_config(gpt2, gpt2.integer("n_embd"), gpt2.integer("n_layer"), "gelu_new")
    sizes, vocab_size = settings.get("audio_codebook_sizes"), gpt2.integer("vocab_size")
    listed = sizes[0] if isinstance(sizes, list) and sizes else None
    num_codebooks, codebook_size = settings.integer("n_vq"), settings.integer("audio_vocab_size", default=listed)
    settings.choice("audio_codebook_sizes", [codebook_size] * num_codebooks)
    settings.integer("audio_pad_token_id", default=codebook_size, least=codebook_size)
    return LocalConfig(
        backbone=backbone,
        depth=dataclasses.replace(backbone, layers=settings.integer("local_transformer_layers", default=1)),
        tokens=local_tokens(settings, vocab_size, codebook_size),
        vocab_size=vocab_size,
        num_codebooks=num_codebooks,
        codebook_size=codebook_size,
        max_rows=min(gpt2.integer("n_positions", default=_MAX_ROWS), _MAX_ROWS),
        tied_heads=True,
        tied_stop_head=True,
    )


def nano_table(settings: ConfigFile, stored: Container[str]) -> NameTable[NanoTalker]:
    """Returns Nano's name table. The tied heads may be stored or not, and so may a table that is never read."""
    config, text_table = nano_config(settings), "transformer.wte.weight"
    text_shape, audio_shape = (config.vocab_size, config.backbone.width), (config.codebook_size, config.backbone.width)
    choices = [config.tokens.assistant_slot, config.tokens.audio_end]
    rules: Rules = {
        "text_table": tensor(text_table, *text_shape),
        "stop_head.weight": Part({text_table: text_shape}, lambda table: table[choices]),
        "audio_tables": [tensor(f"audio_embeddings.{k}.weight", *audio_shape) for k in range(config.num_codebooks)],
        **gpt2_rules(config.backbone, "transformer", "backbone"),
        **gpt2_rules(config.depth, "local_transformer", "depth"),
    }
    unused = {f"audio_lm_heads.{k}.weight": audio_shape for k in range(config.num_codebooks)}
    unused["text_lm_head.weight"] = text_shape
    if (stray := "local_transformer.wte.weight") in stored:
        unused[stray] = text_shape
    return NameTable(functools.partial(NanoTalker, config), rules, unused, tied_heads(config, text_table))
