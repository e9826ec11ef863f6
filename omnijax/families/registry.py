"""Lists the families, and finds the one that a checkpoint belongs to."""

import dataclasses
import importlib
import re
from typing import Any

import numpy as np

from omnijax.convert.checkpoint import Checkpoint
from omnijax.convert.config_file import ConfigFile
from omnijax.convert.table import NameTable
from omnijax.errors import CheckpointError
from omnijax.families.family import Family
from omnijax.models.interfaces import TalkerModel
from omnijax.models.layers import Init
from omnijax.speech.prompt import PromptBuilder
from omnijax.text.tokenizer import open_tokenizer

_FOLDERS = (
    "moss_local",
    "moss_nano",
    "moss_realtime",
    "moss_delay",
    "audio8",
    "qwen_omni",
    "minicpm_o",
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


def prompts_of(talker: Checkpoint, model: TalkerModel) -> PromptBuilder:
    """Returns the prompt builder of a talker whose variant is set. `model` needs no weights."""
    tokenizer = open_tokenizer(talker.tokenizer_file())
    if (kind := talker.variant or talker.config.get("model_type")) not in PROMPT_BUILDERS:
        raise CheckpointError(f"{talker.name}: its family has no prompts for {kind!r}; add them to its Family record")
    try:
        return PROMPT_BUILDERS[kind](model, tokenizer)
    except ValueError as error:
        raise CheckpointError(f"{talker.name}: {error}") from None


def checked_table(checkpoint: Checkpoint) -> NameTable:
    """Returns the checkpoint's name table, after checking that it accounts for every tensor."""
    family, shapes = family_of(checkpoint.config), {name: info.shape for name, info in checkpoint.tensors.items()}
    if checkpoint.is_bundled and family.bundled_codec:
        table = family.bundled_codec.table(ConfigFile(checkpoint.config.values, checkpoint.name), shapes)
    else:
        table = family.table(checkpoint.config, checkpoint.tensors)
    table.check(shapes, checkpoint.name)
    return table


def with_side_parts(files: Checkpoint, table: NameTable) -> tuple[Checkpoint, NameTable]:
    """Returns a checkpoint and its table with the parts that lie in files of their own, after checking their tensors.

    Each part becomes an attribute of the model, and its tensors' names begin with the attribute's and a slash.
    """
    parts = family_of(files.config).side_parts(files)
    tensors, rules = dict(files.tensors), dict(table.rules)
    for attribute, (checkpoint, own) in parts.items():
        if files.tensors:  # Random weights have none.
            own.check({name: info.shape for name, info in checkpoint.tensors.items()}, checkpoint.name)
        tensors |= {f"{attribute}/{name}": info for name, info in checkpoint.tensors.items()}
        rules |= {f"{attribute}.{path}": _renamed(rule, f"{attribute}/") for path, rule in own.rules.items()}

    def read(name: str) -> np.ndarray:
        attribute, _, rest = name.partition("/")
        return files.read(name) if name in files.tensors else parts[attribute].checkpoint.read(rest)

    def make(init: Init) -> Any:
        model = table.make(init)
        for attribute, part in parts.items():
            setattr(model, attribute, part.table.make(init))
        return model

    return dataclasses.replace(files, tensors=tensors, read=read), dataclasses.replace(table, make=make, rules=rules)


def _renamed(rule: Any, prefix: str) -> Any:
    if isinstance(rule, list):
        return [_renamed(part, prefix) for part in rule]
    return dataclasses.replace(rule, tensors={prefix + name: shape for name, shape in rule.tensors.items()})
