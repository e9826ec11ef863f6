"""Defines what the rest of the project knows about a model that chats. A new family implements these two classes."""

import abc
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple, Protocol

import numpy as np
from flax import nnx

from omnijax.chat.messages import MediaPart, Message
from omnijax.chat.options import ChatOptions
from omnijax.convert.checkpoint import Checkpoint
from omnijax.duplex.conversation import DuplexPrompts
from omnijax.duplex.model import DuplexModel
from omnijax.engine.client import EngineClient
from omnijax.engine.pipeline import Pipeline
from omnijax.engine.request import GeneratorInput, Mark, TransformInput
from omnijax.text.tokenizer import Tokenizer

THINKER, TALKER, VOCODER = "thinker", "talker", "vocoder"

DecodeClip = Callable[[np.ndarray, TransformInput], np.ndarray]
"""Turns all of a reply's codes into float32 samples, given what the vocoder's stage would have been."""


class Medium(Protocol):
    """Describes a clip, an image or a video whose size is known, and which may not have been decoded yet."""

    @property
    def name(self) -> str:
        """Returns the place of its part in the messages."""

    @property
    def tokens(self) -> int:
        """Returns how many rows of a prompt it fills."""

    @property
    def digest(self) -> bytes:
        """Returns what tells it from any medium with other vectors."""

    @property
    def stage(self) -> str:
        """Returns the name of its encoder's stage."""

    def requests(self) -> Iterable[np.ndarray]:
        """Decodes it to the items of each of its encoder's requests."""

    def rows(self, outputs: Sequence[np.ndarray]) -> np.ndarray:
        """Joins the encoder's outputs, one for each of `requests`, into the medium's vectors, [tokens, width]."""


class Run(NamedTuple):
    """Stands for consecutive vectors of one medium in a prompt."""

    medium: Medium
    rows: slice
    kind: str  # "audio", "image" or "video"


class Prompt(NamedTuple):
    """Holds the thinker's rows, and says which vectors they take, in order."""

    rows: np.ndarray
    runs: Sequence[Run]
    marks: tuple[Mark, ...]
    topic: bytes  # a digest of what every turn of this conversation has, and few others have


class ChatPrompts(abc.ABC):
    """Makes the inputs of a model's stages. It needs no device, so it works wherever requests arrive."""

    tokenizer: Tokenizer
    end_token: int  # which closes a reply
    other_end_tokens: tuple[int, ...] = ()
    voices: tuple[str, ...]  # the default first; none if the model cannot speak
    sample_rate: int
    speech_system: str  # the system message that speech needs
    defaults: ChatOptions
    served_pixels: int  # the most that a server lets a picture keep, so that its encoder has been compiled
    duplex: DuplexPrompts | None = None  # if the model also converses in full duplex
    clones_voices: bool = False  # whether a stored voice may be named. The vocoder's input is then `cloning_input`.
    talks_afterwards: bool = False
    """Says that the talker starts once the text is whole, in a request of its own, from `talker_input`.

    The thinker's frames then begin with their tokens, and the one that ends the reply is among them.
    """

    def for_speech(self, messages: list[Message], stored: bytes | None, options: ChatOptions) -> list[Message]:
        """Returns a conversation with what the options add to it for speech. `stored` is the named voice's clip."""
        lacks_system = options.speech_system and not any(each.role == "system" for each in messages)
        return [Message("system", [self.speech_system]), *messages] if lacks_system else messages

    @abc.abstractmethod
    def open_media(self, part: MediaPart, options: ChatOptions) -> Sequence[Medium]:
        """Checks a part's size, and returns what it holds: one medium, or a video and its sound."""

    @abc.abstractmethod
    def prompt(self, messages: Sequence[Message], media: dict[str, Sequence[Medium]], options: ChatOptions) -> Prompt:
        """Lays a conversation out, given what `open_media` returned for each part's `where`."""

    @abc.abstractmethod
    def room(self, prompt_rows: int) -> int:
        """Returns how many tokens, or codes, can follow a prompt of that length. It may be below 1."""

    @abc.abstractmethod
    def inputs(
        self, prompt: Prompt, vectors: np.ndarray | None, options: ChatOptions
    ) -> dict[str, GeneratorInput | TransformInput]:
        """Returns the thinker's input, and for speech the talker's and the vocoder's. Every option has a value."""

    def cloning_input(
        self, prompt: Prompt, stored: bytes | None, options: ChatOptions, engine: EngineClient
    ) -> TransformInput:
        """With `clones_voices`, returns the vocoder's input, after having the engine prepare a voice that is new."""
        raise NotImplementedError

    def talker_input(self, frames: np.ndarray, count: int, options: ChatOptions) -> GeneratorInput | None:
        """With `talks_afterwards`, returns the input for the first `count` tokens, or None if none is to be spoken."""
        raise NotImplementedError


class ChatModel(nnx.Module, abc.ABC):
    """Reads a conversation with its media, and answers in text and perhaps in speech."""

    int8_paths: str
    """Matches the parameters that int8 rounds."""

    def prepare_for_cpu(self) -> None:
        """Rearranges the weights in place, to compile slower and run faster on a CPU. By default it does nothing."""

    def duplex(self, files: Checkpoint, served: bool) -> DuplexModel | None:
        """Returns its modules for conversations in full duplex, if it holds any. A server's may save memory."""
        return None

    @abc.abstractmethod
    def pipeline(self, pcm16: bool) -> Pipeline:
        """Returns the chain from `THINKER` to `VOCODER`, and the encoders. With `pcm16` the audio is int16."""

    @abc.abstractmethod
    def prompts(self, files: Checkpoint, context_rows: int) -> ChatPrompts:
        """Returns its prompts. The model may have no weights, and the files of random weights have no tensors."""

    @abc.abstractmethod
    def clip_decoder(self) -> DecodeClip:
        """Returns the authors' way of decoding a whole reply. It is only asked of a model that can speak."""
