"""Which name table belongs to which `model_type`."""

from collections.abc import Callable, Container
from typing import Literal, NamedTuple

from omnijax.convert.checkpoint import Checkpoint
from omnijax.convert.local import local_table
from omnijax.convert.mimi import mimi_table
from omnijax.convert.moss_codec import moss_codec_table
from omnijax.convert.settings import Settings
from omnijax.convert.table import NameTable


class Family(NamedTuple):
    """A kind of checkpoint."""

    role: Literal["talker", "codec"]
    table: Callable[[Settings, Container[str]], NameTable]
    files: tuple[str, ...] = ()  # read if present, besides config.json and the weights
    default_codec: str | None = None


FAMILIES = {
    "moss_tts_local": Family(
        "talker",
        local_table,
        ("tokenizer.json", "processor_config.json", "generation_config.json"),
        "OpenMOSS-Team/MOSS-Audio-Tokenizer-v2",
    ),
    "moss-audio-tokenizer": Family("codec", moss_codec_table),
    "speech_tokenizer": Family("codec", moss_codec_table),
    "mimi": Family("codec", mimi_table),
}


def family_of(config: Settings) -> Family:
    """Goes by config.json alone, never by a path's name."""
    if config.get("model_type") is None:
        raise config.error("model_type is missing")
    return FAMILIES[config.choice("model_type", *FAMILIES)]


def checked_table(checkpoint: Checkpoint) -> NameTable:
    """The checkpoint's name table, once every tensor in it is accounted for."""
    table = family_of(checkpoint.config).table(checkpoint.config, checkpoint.tensors)
    table.check({name: info.shape for name, info in checkpoint.tensors.items()}, checkpoint.name)
    return table


def checked_pair(talker: Checkpoint, codec: Checkpoint) -> tuple[NameTable, NameTable]:
    """The checked tables of both, once it is known that the codec can decode what the talker draws."""
    talker_table, codec_table = checked_table(talker), checked_table(codec)
    speaks, decodes = talker_table.abstract("float32"), codec_table.abstract("float32").format
    if speaks.codebook_size != decodes.codebook_size or speaks.num_codebooks > decodes.num_codebooks:
        raise codec.config.error(
            f"this codec has {decodes.num_codebooks} codebooks of {decodes.codebook_size}, but {talker.name} "
            f"needs {speaks.num_codebooks} of {speaks.codebook_size}"
        )
    return talker_table, codec_table
