"""Lists the families, and finds the one that a checkpoint belongs to."""

import dataclasses
import importlib
import re

from omnijax.convert.checkpoint import Checkpoint
from omnijax.convert.config_file import ConfigFile
from omnijax.convert.table import NameTable
from omnijax.errors import CheckpointError
from omnijax.families.family import Family

_FOLDERS = (
    "moss_local",
    "moss_nano",
    "moss_realtime",
    "moss_delay",
    "audio8",
    "qwen_omni",
    "moss_codec",
    "mimi",
    "whisper",
)
_RECORDS: list[Family] = [importlib.import_module(f"omnijax.families.{folder}.family").FAMILY for folder in _FOLDERS]

FAMILIES = {model_type: family for family in _RECORDS for model_type in family.model_types}
PROMPT_BUILDERS = {name: builder for family in _RECORDS for name, builder in family.prompts.items()}
HUB_ALIASES = {alias: hub_id for family in _RECORDS for alias, hub_id in family.aliases.items()}
PUBLISHED_CODECS = {hub_id: test for family in _RECORDS for hub_id, test in family.published.items()}
RANDOM_CHATS = {alias: model for family in _RECORDS for alias, model in family.random_chats.items()}
RANDOM_MODELS = {alias: model for family in _RECORDS for alias, model in family.random_models.items()}
RANDOM_TRANSCRIBERS = {alias: files for family in _RECORDS for alias, files in family.random_transcribers.items()}


def family_of(config: ConfigFile) -> Family:
    """Returns the family that config.json's `model_type` names. A path's name plays no part."""
    if config.get("model_type") is None:
        raise config.error("model_type is missing")
    return FAMILIES[config.choice("model_type", *FAMILIES)]


def with_variant(talker: Checkpoint, variant: str | None) -> Checkpoint:
    """Returns the talker with its variant set: the one given, else the one stored, else the one guessed."""
    family = family_of(talker.config)
    if not family.variants:
        if variant is not None:
            raise CheckpointError(f"{talker.name} has no variants, so it takes no --variant")
        return talker
    choices = ", ".join(family.variants)
    if (named := variant or talker.variant or family.guess_variant(talker)) is None:
        raise CheckpointError(
            f"{talker.name} could be any of {choices}, whose prompts differ; say which with --variant"
        )
    if (chosen := re.sub(r"[-.]", "_", str(named).lower())) not in family.variants:
        raise CheckpointError(f"there is no variant {named!r}; choose from {choices}")
    return dataclasses.replace(talker, variant=chosen)


def checked_table(checkpoint: Checkpoint) -> NameTable:
    """Returns the checkpoint's name table, after checking that it accounts for every tensor."""
    family, shapes = family_of(checkpoint.config), {name: info.shape for name, info in checkpoint.tensors.items()}
    if checkpoint.is_bundled and family.bundled_codec:
        table = family.bundled_codec.table(ConfigFile(checkpoint.config.values, checkpoint.name), shapes)
    else:
        table = family.table(checkpoint.config, checkpoint.tensors)
    table.check(shapes, checkpoint.name)
    return table
