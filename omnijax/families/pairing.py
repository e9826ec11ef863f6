"""Checks that a codec is the one whose codes a talker speaks. Any other would decode them to noise."""

import logging
from pathlib import Path, PurePath

from omnijax.convert.checkpoint import Checkpoint
from omnijax.convert.table import NameTable
from omnijax.errors import CheckpointError
from omnijax.families.registry import PUBLISHED_CODECS, checked_table, family_of
from omnijax.models.interfaces import CodecFormat

logger = logging.getLogger(__name__)

_CODEC_KEYS = ("audio_tokenizer_name_or_path", "audio_tokenizer_pretrained_name_or_path")


def codec_name(talker: Checkpoint) -> str:
    """Returns the path or hub id that a talker's files give for its codec, or else its family's default."""
    processor = talker.optional_settings("processor_config.json")
    places = [processor, talker.config]
    if isinstance(processor.get("audio_tokenizer"), dict):
        places.insert(0, processor.section("audio_tokenizer"))
    named = next(filter(None, (place.get(*_CODEC_KEYS) for place in places)), None)
    return str(named or family_of(talker.config).default_codec)


def checked_pair(talker: Checkpoint, codec: Checkpoint) -> tuple[NameTable, NameTable]:
    """Returns the checked name tables of a talker and a codec. Raises if the codec is not the talker's."""
    talker_table = checked_table(talker)
    return talker_table, checked_codec(talker, talker_table, codec)


def checked_codec(talker: Checkpoint, talker_table: NameTable, codec: Checkpoint) -> NameTable:
    """Returns the checked name table of a codec. Raises if the codec is not the talker's."""
    table = checked_table(codec)
    speaks, decodes = talker_table.abstract("float32"), table.abstract("float32").format
    if speaks.codebook_size != decodes.codebook_size or speaks.num_codebooks > decodes.num_codebooks:
        raise codec.config.error(
            f"this codec has {decodes.num_codebooks} codebooks of {decodes.codebook_size}, but {talker.name} "
            f"needs {speaks.num_codebooks} of {speaks.codebook_size}; its codec is {codec_name(talker)}"
        )
    if mismatch := _mismatch(talker, codec, decodes):
        if not talker.converted_in or talker.converted_in != codec.converted_in:
            raise CheckpointError(f"{mismatch}. If it was trained with this one, correct its config.json")
        logger.warning("%s. They were stored together, so they are used together", mismatch)
    return table


def _mismatch(talker: Checkpoint, codec: Checkpoint, decodes: CodecFormat) -> str | None:
    """Returns why the codec seems to be another model's, or None."""
    family, named = family_of(talker.config), codec_name(talker)
    own = next((name for name in PUBLISHED_CODECS if PurePath(name).name == PurePath(named).name), family.default_codec)
    if (family.bundled_codec or codec.is_bundled) and family_of(codec.config) is not family:
        return f"{codec.name} is another family's codec, and {talker.name} speaks with the codec {own}"
    rate = talker.config.get("sampling_rate", "audio_tokenizer_sample_rate", default=family.sample_rate)
    if rate and rate != decodes.sample_rate:
        return f"{codec.name} works at {decodes.sample_rate} Hz, and {talker.name} at {rate} Hz, with the codec {own}"
    is_named = (
        named == codec.name or (talker.file("config.json").parent / named).resolve() == Path(codec.name).resolve()
    )
    sizes_of = next((name for name, has_sizes in PUBLISHED_CODECS.items() if has_sizes(codec.config)), own)
    if sizes_of != own and not is_named:
        return f"{codec.name} has the sizes of {sizes_of}, and {talker.name} speaks with the codec {own}"
    return None
