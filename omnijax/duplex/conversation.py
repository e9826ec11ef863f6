"""Opens conversations on an engine, wherever it runs, and steers them. Nothing here needs a device."""

import abc
import codecs
import concurrent.futures
import dataclasses
import secrets
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from omnijax.duplex.messages import Answer, Interrupt, Opened, Opening, Push, Retune, Rows, Script
from omnijax.duplex.options import MAX_IMAGES, MAX_SLICES, MAX_UNIT_TOKENS, DuplexOptions
from omnijax.engine.client import EngineClient
from omnijax.engine.request import Failed, RequestCancelledError
from omnijax.errors import InputError, OverloadedError
from omnijax.options import checked_by, integer_rule
from omnijax.text.tokenizer import Tokenizer

MAX_WAITING_UNITS = 32

RETUNABLE = ("temperature", "top_k", "top_p", "max_unit_tokens")
_LOUDEST = 1000  # No microphone gives more, and far larger samples would overflow.


@dataclasses.dataclass(frozen=True, eq=False)
class Unit:
    """Holds what the model made of one unit of input."""

    index: int  # counted from 0
    listening: bool
    text: str
    codes: np.ndarray  # int32, the talker's
    audio: np.ndarray  # [channels, samples], float32 or with `pcm16` int16; a listening unit has no samples
    end_of_turn: bool
    interrupted: bool  # It was pushed before an interruption and answered after it, so its text and sound are dropped.
    token_ids: np.ndarray  # int32: all that followed the input, with the tokens that end the unit
    input_tokens: int
    context_tokens: int  # how many the model remembers now


class DuplexPrompts(abc.ABC):
    """Makes the inputs of a model's conversations. Its calls may block, and may have the engine run encoders."""

    tokenizer: Tokenizer
    input_rate: int
    unit_samples: int  # of the input
    sample_rate: int  # of the output
    defaults: DuplexOptions  # the authors'
    served_defaults: DuplexOptions
    sample_voice: Any  # the clip that came with the model, or None

    @abc.abstractmethod
    def opening(self, options: DuplexOptions, clip: Any, engine: EngineClient) -> Opening:
        """Lays the system prompt out, and prepares the voice. Without a clip, the sample voice speaks unheard."""

    @abc.abstractmethod
    def frames(self, images: Sequence[Any], max_slices: int, engine: EngineClient) -> Rows:
        """Returns the rows of camera frames. Only the first is sliced."""


class Conversation:
    """Steers one conversation from one thread at a time. Only `see` blocks.

    The sink gets a `Unit` for each push, in order, on a thread of the engine's, so it must return at once. If the
    conversation breaks, it gets the exception and then nothing more. It gets nothing after `close`.
    """

    def __init__(
        self, prompts: DuplexPrompts, engine: EngineClient, opening: Opening, sink: Callable[[Unit | Exception], None]
    ) -> None:
        self.options, self._prompts, self._engine, self._sink = opening.options, prompts, engine, sink
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")
        self._pushed = self._answered = self._muted = 0
        self.error: Exception | None = None  # why it has ended
        self._opened: concurrent.futures.Future[None] = concurrent.futures.Future()
        self._line = engine.connect(opening, self._on_event)
        try:
            self._opened.result()
        except BaseException:
            self.close()
            raise

    @property
    def waiting(self) -> int:
        """Returns how many units have been pushed and not yet answered."""
        return self._pushed - self._answered

    def see(self, images: Sequence[Any], max_slices: int = 1) -> Rows:
        """Encodes camera frames for a later `push`. Each is a file's bytes, a path, or uint8 [height, width, 3]."""
        checked_by({"max_slices": integer_rule(1, MAX_SLICES, f"from 1 to {MAX_SLICES}")}, {"max_slices": max_slices})
        if not 0 < len(images) <= MAX_IMAGES:
            raise InputError(f"a unit takes 1 to {MAX_IMAGES} images, not {len(images)}", "image")
        return self._prompts.frames(images, max_slices, self._engine)

    def push(
        self, samples: Any, frames: Rows | None = None, *, force_listen: bool = False, script: Script | None = None
    ) -> int:
        """Sends one unit of mono samples, floats or int16, with the frames that `see` gave. Returns its index."""
        if self.error:
            raise self.error
        if self.waiting >= MAX_WAITING_UNITS:
            raise OverloadedError(f"{MAX_WAITING_UNITS} units of this conversation are waiting; send them in real time")
        if script and not 0 <= script.words <= (most := MAX_UNIT_TOKENS - 2 - bool(script.ends_turn)):
            raise InputError(f"this unit can be scripted to speak 0 to {most} words, not {script.words}", "script")
        push = Push(self._checked(samples), frames, bool(force_listen), script)
        self._pushed += 1
        self._line.send(push)
        return self._pushed - 1

    def interrupt(self) -> None:
        """Ends the model's turn and keeps the conversation. Units under way lose their sound, and the next listens."""
        self._muted = self._pushed
        self._line.send(Interrupt())

    def retune(self, given: Mapping[str, Any]) -> None:
        """Changes `temperature`, `top_k`, `top_p` or `max_unit_tokens` for the units that have not begun."""
        if fixed := next((name for name in given if name not in RETUNABLE), None):
            raise InputError(f"{fixed} cannot be changed during a conversation", fixed)
        self.options = self.options.updated(given)
        self._line.send(Retune(self.options))

    def close(self) -> None:
        """Ends the conversation and frees all that it holds. It may be called again."""
        self.error = self.error or RequestCancelledError("the conversation has been closed")
        self._line.close()

    def _checked(self, samples: Any) -> np.ndarray:
        array, size = np.asarray(samples), self._prompts.unit_samples
        if array.shape not in ((size,), (1, size), (size, 1)) or not (array.dtype.kind == "f" or array.dtype == "i2"):
            wanted = f"{size} mono samples at {self._prompts.input_rate} Hz, as floats or int16"
            given = f"{array.dtype} {list(array.shape)}" if array.ndim else type(samples).__name__
            raise InputError(f"a unit is {wanted}, not {given}", "samples")
        array = array.reshape(size).astype(np.float32) / np.float32(32768 if array.dtype == "i2" else 1)
        if not np.abs(array).max() <= _LOUDEST:
            raise InputError("a unit's samples must be finite, with full scale at 1", "samples")
        return array

    def _on_event(self, event: Opened | Answer | Failed) -> None:
        if not self._opened.done():
            self._opened.set_exception(event.error) if isinstance(event, Failed) else self._opened.set_result(None)
        elif isinstance(event, Answer) and not self.error:
            self._sink(self._unit(event))
        elif isinstance(event, Failed) and not self.error:
            self.error = event.error
            self._sink(event.error)

    def _unit(self, answer: Answer) -> Unit:
        index, self._answered = self._answered, self._answered + 1
        # A character may be split between two units of a turn.
        spelt = b"".join(map(self._prompts.tokenizer.bytes_of, answer.spoken))
        text = self._decoder.decode(spelt, final=answer.end_of_turn or answer.listening)
        kept = 0 if index < self._muted or answer.listening else None
        return Unit(
            index=index,
            listening=answer.listening,
            text=text[:kept],
            codes=answer.codes[:kept],
            audio=answer.audio[None, :kept],
            end_of_turn=answer.end_of_turn,
            interrupted=index < self._muted,
            token_ids=np.array(answer.tokens, np.int32),
            input_tokens=answer.input_rows,
            context_tokens=answer.cache_rows,
        )


class Conversations:
    """Opens a model's conversations. It may be used from several threads."""

    def __init__(self, prompts: DuplexPrompts, engine: EngineClient) -> None:
        self.prompts, self._engine = prompts, engine

    def options(self, given: Mapping[str, Any], *, served: bool = False) -> DuplexOptions:
        """Checks a conversation's options, and gives every one a value: a server's, or else the authors'."""
        defaults = self.prompts.served_defaults if served else self.prompts.defaults
        options = dataclasses.replace(defaults, seed=secrets.randbits(63)).updated(given)
        return dataclasses.replace(options, seed=int(options.seed) % 2**64)

    def open(
        self, options: DuplexOptions, clip: Any, sink: Callable[[Unit | Exception], None], *, pcm16: bool = False
    ) -> Conversation:
        """Opens a conversation in the voice of `clip`, which may be None, and blocks until its prompt has been read.

        It raises `OverloadedError` if no engine can keep another in real time, where possible before any other work.
        """
        (engine := self._engine.choose_for_conversation()).load().check_room_for_conversation()
        opening = self.prompts.opening(options, clip, engine)._replace(pcm16=pcm16)
        tried = []
        while True:  # Others may have filled that engine meanwhile.
            try:
                return Conversation(self.prompts, engine, opening, sink)
            except OverloadedError:
                tried.append(engine)
                if (engine := self._engine.choose_for_conversation()) in tried:
                    raise
