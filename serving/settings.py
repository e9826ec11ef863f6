"""What an operator chooses at start-up."""

import dataclasses
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Literal

from omnijax._moved import old_names
from omnijax.errors import InputError
from omnijax.logs import LogSettings
from omnijax.serving.allow_list import AllowList
from omnijax.serving.keys import Keys
from omnijax.text.pronunciations import Pronunciations

Granularity = Literal["none", "sentence", "clause"]


@dataclasses.dataclass(frozen=True, kw_only=True)
class Compat:
    """Holds the defaults on which OpenAI's API and the other servers disagree. A request's own fields always win."""

    file_format: str = "mp3"
    pcm_rate: int | None = 24000  # None for the model's own
    pcm_channels: int | None = 1
    stream_alone: Literal["sse", "audio"] = "sse"  # what `stream: true` selects
    lists_voice_names: bool = False  # and not objects
    socket_format: str = "wav"
    socket_granularity: Granularity = "sentence"
    acknowledges_config: bool = False
    batch_error_objects: bool = False  # and not strings
    metrics_prefix: str = "omnijax:"
    ignores_unused_fields: bool = False  # those that the model cannot honour, which are otherwise refused
    ignores_unknown_voices: bool = False
    chat_by_modality: bool = False  # A chat is spoken by default, and a chunk's content is text or a complete file.


COMPATS = {
    "openai": Compat(),
    "vllm-omni": Compat(
        file_format="wav",
        pcm_rate=None,
        pcm_channels=None,
        lists_voice_names=True,
        socket_granularity="none",
        metrics_prefix="vllm_omni:",
        chat_by_modality=True,
        ignores_unused_fields=True,
    ),
    "sglang-omni": Compat(
        file_format="wav",
        pcm_rate=None,
        stream_alone="audio",
        lists_voice_names=True,
        socket_format="pcm",
        acknowledges_config=True,
        batch_error_objects=True,
        ignores_unused_fields=True,
        ignores_unknown_voices=True,
    ),
}


def compat_named(name: str) -> Compat:
    """Returns the entry of `COMPATS` that `--compat` names."""
    if name not in COMPATS:
        raise InputError(f"--compat must be one of {', '.join(COMPATS)}, not {name!r}")
    return COMPATS[name]


@dataclasses.dataclass(frozen=True)
class ServerSettings:
    """Holds what the routes need to know of the flags. `origins` are the web sites whose pages may call the server."""

    compat: Compat = COMPATS["openai"]
    api_key: str | None = dataclasses.field(default=None, repr=False)
    allowed: AllowList = dataclasses.field(default_factory=AllowList)
    origins: tuple[str, ...] = ()
    api_keys_file: Path | None = None
    drain_s: float = 60  # how long open requests may go on once the server has been told to stop
    listen_early: bool = False  # The port is open while the server starts and while it drains.
    normalize: bool | None = None  # for a request that does not say
    pronunciations: Mapping[str, str] | None = dataclasses.field(default=None, repr=False)  # under a request's own
    word_timestamps: bool = False  # for a request that does not say
    takes_scripts: bool = False  # A call may decide its units in the model's place. It goes with random weights.

    def __post_init__(self) -> None:
        if self.api_key is not None and not self.api_key.strip():
            raise InputError(
                "the API key is empty; give a key, or leave out --api-key and OMNIJAX_API_KEY to serve without one"
            )
        self.keys()  # A wrong file is refused before the model loads.
        Pronunciations(self.pronunciations or {})

    def keys(self) -> Keys:
        """Reads the keys that requests may send."""
        return Keys(self.api_key, self.api_keys_file)


@dataclasses.dataclass(frozen=True)
class Launch:
    """Holds all that one engine and its routes are made from: the flags of `omnijax serve`, but for its address."""

    model: str | None = None
    codec: str | None = None
    dtype: str | None = None
    variant: str | None = None
    quantize: str | None = None
    random_weights: str | None = None
    max_streams: int | None = None
    max_queue: int = 1024
    max_wait_s: float | None = 120
    voices_dir: str | os.PathLike[str] | None = None
    other_names: tuple[str, ...] = ()
    settings: ServerSettings = dataclasses.field(default_factory=ServerSettings)
    encoders: int | None = None  # processes, for each one that answers HTTP; None to suit the device and the host
    log: LogSettings = dataclasses.field(default_factory=LogSettings)  # of the processes that the server starts
    transcriber: str | None = None  # beside a model that speaks; with `random_weights`, an alias
    max_conversations: int | None = None  # in full duplex, on each engine

    def __post_init__(self) -> None:
        if self.settings.word_timestamps and not self.transcriber:
            raise InputError("--word-timestamps needs a model that listens; add --transcriber whisper-base")
        if self.random_weights and (self.model or self.codec or self.variant):
            raise InputError("--random-weights takes the place of --model and --codec; give one or the other")


__getattr__ = old_names("serving.settings")
