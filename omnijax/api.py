"""The objects that `omnijax.load` and `omnijax.load_talker` return."""

import contextlib
import dataclasses
import logging
import os
import queue
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Unpack

import numpy as np
from numpy.typing import ArrayLike

from omnijax.audio.reading import to_float
from omnijax.audio.writing import Layout, Writer, file_format_of, output_layout
from omnijax.engine.codec import Codec, checked_codes
from omnijax.engine.engine import Engine
from omnijax.engine.request import Event, FinishReason, Generation, Request
from omnijax.errors import InputError
from omnijax.models.interfaces import TalkerModel
from omnijax.options import Options, checked_options
from omnijax.prompting import RequestMaker
from omnijax.references import Clip, References

logger = logging.getLogger(__name__)

RefAudio = Clip | list[Clip | None] | None
"""A reference clip, or a list with one entry (or None) for each speaker."""


@dataclasses.dataclass(frozen=True, eq=False)
class Speech:
    """A finished utterance. `finish_reason` is "length" if it was cut off."""

    audio: np.ndarray  # float32 [channels, samples]
    sample_rate: int
    frames: np.ndarray  # int32 [frames, Q]
    finish_reason: FinishReason
    seed: int

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes 16-bit .wav or .pcm, or .mp3, as the name asks."""
        file_format, native = file_format_of(path), Layout(self.sample_rate, len(self.audio))
        writer = Writer(file_format, native, output_layout(file_format, native, None, None), streamed=False)
        Path(path).write_bytes(writer.write(self.audio.T, last=True))


class Talker:
    """Text to frames, with no codec."""

    def __init__(self, model: TalkerModel, requests: RequestMaker, engine: Engine) -> None:
        self.model, self.requests, self.engine = model, requests, engine

    def generate(
        self, text: str, ref_codes: ArrayLike | Sequence[ArrayLike | None] | None = None, **options: Unpack[Options]
    ) -> Generation:
        """One prompt, with the text as given. `ref_codes` is [frames, Q], or a list with one (or None) a speaker."""
        widths = range(self.model.num_codebooks, self.model.num_codebooks + 1)
        references = [checked_codes(c, widths, self.model.codebook_size, "ref_codes") for c in _speakers(ref_codes)]
        with _running(self.engine, self.requests.make(text, references, options), streamed=False) as events:
            return next(event for event in events if isinstance(event, Generation))


class TextToSpeech:
    """Text to audio. Calls from several threads are batched together."""

    def __init__(self, name: str, model: TalkerModel, codec: Codec, requests: RequestMaker, engine: Engine) -> None:
        self.name, self.model, self.codec, self.requests, self.engine = name, model, codec, requests, engine
        self.sample_rate, self.channels = codec.sample_rate, codec.channels
        self.references = References(codec, model.num_codebooks, level=requests.prompts.levels_references)

    def speak(
        self, text: str, ref_audio: RefAudio = None, voice: str | None = None, **options: Unpack[Options]
    ) -> Speech:
        """Speaks `text`, in the voice of `ref_audio` if there is one."""
        return self.speak_many([text], ref_audio, voice, **options)[0]

    def speak_many(
        self, texts: Iterable[str], ref_audio: RefAudio = None, voice: str | None = None, **options: Unpack[Options]
    ) -> list[Speech]:
        """What `speak` gives for each text, in order, made as one batch."""
        if isinstance(texts, str):
            raise InputError("speak_many takes a list of texts; use speak for one", "text")
        requests = self._prepare_all(list(texts), ref_audio, voice, options)
        with contextlib.ExitStack() as stack:
            running = [stack.enter_context(_running(self.engine, request, streamed=False)) for request in requests]
            return [self._collect(events, request.seed) for events, request in zip(running, requests, strict=True)]

    def stream(
        self,
        text: str | Iterable[str],
        ref_audio: RefAudio = None,
        voice: str | None = None,
        **options: Unpack[Options],
    ) -> Iterator[np.ndarray]:
        """Yields float32 [channels, samples] as it is made. Closing the iterator frees its slot.

        Pieces of text are joined first, since the whole text goes into the prompt.
        """
        request = self.prepare("".join(text) if isinstance(text, Iterable) else text, ref_audio, voice, **options)

        def chunks() -> Iterator[np.ndarray]:
            with _running(self.engine, request, streamed=True) as events:
                yield from (_planar(event) for event in events if isinstance(event, np.ndarray))

        return chunks()

    def prepare(
        self, text: str, ref_audio: RefAudio = None, voice: str | None = None, **options: Unpack[Options]
    ) -> Request:
        """Checks the arguments, encodes the references, and returns what `engine.submit` takes."""
        return self._prepare_all([text], ref_audio, voice, options)[0]

    def warm_up(self) -> None:
        """Compiles every program now, so that no later call does."""
        self.engine.device.warm_up(self.codec.encoder_call())
        if self.engine.device.overlaps:
            self.codec.capture_encoder()
        self.codec.encode(np.zeros((self.channels, self.codec.hop), np.float32))

    def _prepare_all(self, texts: list[str], ref_audio: RefAudio, voice: str | None, options: Options) -> list[Request]:
        if any(isinstance(text, str) and not text.strip() for text in texts):
            raise InputError("there is no text to speak", "text")
        clips = [clip for clip in (ref_audio if isinstance(ref_audio, list) else [ref_audio]) if clip is not None]
        if voice not in (None, "default") and not clips:
            raise InputError(f"there is no voice called {voice!r:.60}; give a clip of it as ref_audio", "voice")
        checked_options(options)  # before the wait for the encoder
        references = [self.references.codes(clip) for clip in clips]
        return [self.requests.make(text, references, options) for text in texts]

    def _collect(self, events: Iterator[np.ndarray | Generation], seed: int) -> Speech:
        chunks = []
        while isinstance(last := next(events), np.ndarray):
            chunks.append(last)
        audio = _planar(np.concatenate(chunks)) if chunks else np.zeros((self.channels, 0), np.float32)
        return Speech(audio, self.sample_rate, last.frames, last.finish_reason, seed)


@contextlib.contextmanager
def _running(engine: Engine, request: Request, *, streamed: bool) -> Iterator[Iterator[np.ndarray | Generation]]:
    """Submits a request and gives its events. Leaving early, by an error or Ctrl-C too, cancels it."""
    for notice in request.notices:
        logger.warning(notice)
    inbox: queue.SimpleQueue[Event] = queue.SimpleQueue()

    def events() -> Iterator[np.ndarray | Generation]:
        while isinstance(event := inbox.get(), np.ndarray):
            yield event
        if isinstance(event, Exception):
            raise event
        yield event

    stream = engine.submit(request, inbox.put, streamed=streamed)
    try:
        yield events()
    finally:
        stream.cancel()


def _planar(samples: np.ndarray) -> np.ndarray:
    return np.ascontiguousarray(to_float(samples).T)


def _speakers(ref_codes: ArrayLike | Sequence[ArrayLike | None] | None) -> list:
    """Tells a list of references from one reference written as nested lists."""
    if isinstance(ref_codes, list | tuple) and all(x is None or not len(x) or np.ndim(x[0]) for x in ref_codes):
        return [codes for codes in ref_codes if codes is not None]
    return [] if ref_codes is None else [ref_codes]
