"""Reads Whisper's config and names its tensors."""

import functools
from collections.abc import Container

import numpy as np

from omnijax.convert.audio_encoder import (
    audio_encoder_config,
    audio_encoder_rules,
    projections,
    stack_config,
    stack_rules,
)
from omnijax.convert.config_file import ConfigFile
from omnijax.convert.table import NameTable, Part, Rules, tensor, under
from omnijax.families.whisper.model import Whisper, WhisperConfig

_HEAD = "proj_out.weight"


def whisper_config(settings: ConfigFile, stored: Container[str] = ()) -> WhisperConfig:
    """Reads Whisper's sizes from config.json."""
    settings.choice("scale_embedding", False)
    return WhisperConfig(
        encoder=audio_encoder_config(settings),
        decoder=stack_config(settings, "decoder"),
        vocab_size=settings.integer("vocab_size"),
        max_rows=settings.integer("max_target_positions", least=16),
        tied_head=settings.choice("tie_word_embeddings", True, False) and _HEAD not in stored,
    )


def whisper_table(settings: ConfigFile, stored: Container[str]) -> NameTable[Whisper]:
    """Returns Whisper's name table. As in transformers, a stored head is used even if it is said to be tied."""
    config = whisper_config(settings, stored)
    shape = config.vocab_size, config.decoder.width

    def padded(name: str) -> Part:
        return Part({name: shape}, lambda table: np.pad(table, ((0, config.table_rows - len(table)), (0, 0))))

    rules: Rules = {
        **audio_encoder_rules(config.encoder, "model.encoder", "encoder"),
        "text_table": padded("model.decoder.embed_tokens.weight"),
        "positions": tensor("model.decoder.embed_positions.weight", config.max_rows, shape[1]),
        **stack_rules(config.decoder, "model.decoder", "decoder"),
        **({} if config.tied_head else {"head": padded(_HEAD)}),
    }
    for layer in range(config.decoder.layers):
        parts = projections(f"model.decoder.layers.{layer}.encoder_attn", "kv", shape[1])
        rules |= under(f"keys_values.{layer}", parts)
    return NameTable(functools.partial(Whisper, config), rules)
