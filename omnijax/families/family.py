"""Defines the record by which a family's folder describes itself to the rest of the project."""

from collections.abc import Callable, Container, Mapping
from typing import Any, Literal, NamedTuple

import jax
from jax.typing import ArrayLike

from omnijax.convert.checkpoint import Checkpoint
from omnijax.convert.config_file import ConfigFile
from omnijax.convert.table import NameTable, Shape
from omnijax.engine.pipeline import Pipeline
from omnijax.engine.stages import speech_pipeline
from omnijax.listening.listener import Listener
from omnijax.models.interfaces import CodecModel
from omnijax.speech.prompt import PromptBuilder
from omnijax.text.tokenizer import AnyTokenizer

Fixed = ArrayLike | Callable[[jax.Array], jax.Array]
"""A parameter's value, to be broadcast to its shape; or a function that changes its random value."""

MakePrompts = Callable[[Any, AnyTokenizer], PromptBuilder]
"""Makes a prompt builder from a talker, which may have no weights, and its tokenizer."""


MakePipeline = Callable[[Any, CodecModel | None, bool], Pipeline]
"""Makes the stages from a talker and its codec, and is told whether the audio is to be int16."""


class RandomModel(NamedTuple):
    """Holds the configs of a published talker and its codec, from which `--random-weights` builds them."""

    talker: Mapping[str, Any]
    codec: Mapping[str, Any]  # of a bundled codec, the shapes of its tensors
    codec_projections: frozenset[str]  # tensors that the codec stores although its config does not imply them
    never_stop: Mapping[str, Fixed]  # Random weights cannot tell when to stop. With these parameters they never do.
    variant: str | None = None


class RandomChat(NamedTuple):
    """Holds the config of a published model that chats, from which `--random-weights` builds it."""

    config: Mapping[str, Any]
    never_stop: Mapping[str, Fixed]
    control_ids: Mapping[str, int] = {}  # by spelling, of a model that looks them up in its tokenizer


class SidePart(NamedTuple):
    """Holds a part of a model that chats whose weights lie in a file of their own, which `convert` keeps as it is."""

    checkpoint: Checkpoint
    table: NameTable


class BundledCodec(NamedTuple):
    """Describes a codec that is one `torch.save` file among its talker's, and has no config of its own."""

    file: Callable[[ConfigFile], str]  # its name, from the talker's config.json
    table: Callable[[ConfigFile, Mapping[str, Shape]], NameTable]  # from that and the shapes of the stored tensors


class Family(NamedTuple):
    """Describes one kind of checkpoint: how to recognise it, load it and prompt it."""

    role: Literal["talker", "codec", "transcriber", "chat"]
    table: Callable[[ConfigFile, Container[str]], NameTable]  # from config.json and the names of the stored tensors
    files: tuple[str, ...] = ()  # read if present, besides config.json and the weights
    default_codec: str | None = None
    variants: tuple[str, ...] = ()  # members that share a config, and differ in their prompts
    guess_variant: Callable[[Checkpoint], str | None] = lambda checkpoint: None
    model_types: tuple[str, ...] = ()  # what config.json may call it
    prompts: Mapping[str, MakePrompts] = {}  # by variant, or by model type where there are no variants
    aliases: Mapping[str, str] = {}  # from a short name to a hub id
    random_models: Mapping[str, RandomModel] = {}  # by alias
    random_chats: Mapping[str, RandomChat] = {}  # by alias
    pipeline: MakePipeline = speech_pipeline
    sample_rate: int | None = None  # of a talker's codec, where config.json does not state it
    published: Mapping[str, Callable[[ConfigFile], bool]] = {}  # by a codec's hub id: whether a config has its sizes
    bundled_codec: BundledCodec | None = None
    # By the model's attribute. It is given the files of random weights too, which have no tensors.
    side_parts: Callable[[Checkpoint], Mapping[str, SidePart]] = lambda files: {}
    listener: Callable[[Any, Checkpoint], Listener] | None = None  # from a transcriber with no weights, and its files
    random_transcribers: Mapping[str, Mapping[str, Any]] = {}  # by alias: the contents of each JSON file
