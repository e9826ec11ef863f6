"""The objects that `omnijax.load` and `omnijax.load_talker` return."""

import contextlib
import dataclasses
import logging
import math
import os
import queue
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, Unpack

import numpy as np
from numpy.typing import ArrayLike

from omnijax.audio.reading import to_float
from omnijax.audio.writing import Layout, Writer, writing_file
from omnijax.engine.codec import Codec, checked_codes
from omnijax.engine.engine import Engine
from omnijax.engine.request import FinishReason, Generation, Request
from omnijax.errors import InputError
from omnijax.models.interfaces import TalkerModel
from omnijax.narration import LOOKAHEAD_S, Event, Narration, Spoken, Tally
from omnijax.narrator import Narrator
from omnijax.options import Options, checked_options
from omnijax.prompting import RequestMaker
from omnijax.references import Clip, References
from omnijax.speakers import Speakers
from omnijax.text.subtitles import Segment, save_subtitles
from omnijax.voices import VoiceStore

logger = logging.getLogger(__name__)

RefAudio = Clip | list[Clip | None] | None
"""A reference clip, or a list with one entry (or None) for each speaker."""

_AUDITION_FRAMES = 125


@dataclasses.dataclass(frozen=True, eq=False)
class Speech:
    """A finished utterance. `finish_reason` is "length" if it was cut off."""

    audio: np.ndarray  # float32 [channels, samples]
    sample_rate: int
    frames: np.ndarray  # int32 [frames, Q]
    finish_reason: FinishReason
    seed: int
    segments: Sequence[Segment] = ()  # the text and times of each prompt

    def save(self, path: str | os.PathLike[str], speed: float | None = None) -> None:
        """Writes .wav, .mp3, .flac, .opus, .aac or .pcm, as the name asks. `speed` keeps the pitch."""
        with writing_file(path, Layout(self.sample_rate, len(self.audio)), speed) as writer:
            writer.write(self.audio.T)

    def save_subtitles(self, path: str | os.PathLike[str], speed: float = 1) -> None:
        """Writes .srt or .vtt. With `split="sentence"`, each sentence has a cue."""
        save_subtitles(self.segments, path, speed)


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
        request, inbox = self.requests.make(text, references, options), queue.SimpleQueue[Any]()
        for notice in request.notices:
            logger.warning(notice)
        stream = self.engine.submit(request, inbox.put, streamed=False)
        try:
            if isinstance(result := inbox.get(), Exception):
                raise result
            return result
        finally:
            stream.cancel()


class TextToSpeech:
    """Text to audio. Calls from several threads are batched together."""

    def __init__(self, name: str, model: TalkerModel, codec: Codec, requests: RequestMaker, engine: Engine) -> None:
        self.name, self.model, self.codec, self.requests, self.engine = name, model, codec, requests, engine
        self.sample_rate, self.channels = codec.sample_rate, codec.channels
        self.layout, self.frame_s = Layout(codec.sample_rate, codec.channels), codec.hop / codec.sample_rate
        self.references = References(codec, model.num_codebooks, level=requests.prompts.levels_references)
        self.speakers = Speakers(VoiceStore(), self.references, name, self._audition)

    def speak(
        self, text: str, ref_audio: RefAudio = None, voice: str | None = None, **options: Unpack[Options]
    ) -> Speech:
        """Speaks a text of any length, in the voice of `ref_audio` or else the stored `voice`."""
        return self.speak_many([text], ref_audio, voice, **options)[0]

    def speak_many(
        self, texts: Iterable[str], ref_audio: RefAudio = None, voice: str | None = None, **options: Unpack[Options]
    ) -> list[Speech]:
        """What `speak` gives for each text, in order, made as one batch."""
        if isinstance(texts, str):
            raise InputError("speak_many takes a list of texts; use speak for one", "text")
        references, options = self._voiced(ref_audio, voice, options)
        narrators = [(Narrator(self.requests, references, options, self.frame_s), text) for text in texts]
        with contextlib.ExitStack() as stack:
            running = [stack.enter_context(self._narrating(*pair, lookahead_s=math.inf)) for pair in narrators]
            return [self._collect(events, pair[0].seed) for events, pair in zip(running, narrators, strict=True)]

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
        whole = "".join(text) if isinstance(text, Iterable) else text
        narrator = self.narrator(ref_audio, voice, **options)
        narrator.checked_pieces(whole)  # Bad input raises here, and not at the first chunk.

        def chunks() -> Iterator[np.ndarray]:
            with self._narrating(narrator, whole, streamed=True) as events:
                yield from (_planar(event) for event in events if isinstance(event, np.ndarray))

        return chunks()

    def speak_to_file(
        self,
        text: str,
        path: str | os.PathLike[str],
        ref_audio: RefAudio = None,
        voice: str | None = None,
        *,
        speed: float | None = None,
        progress: Callable[[Spoken], None] | None = None,
        **options: Unpack[Options],
    ) -> Tally:
        """Like `speak` and `save`, without holding the audio in memory. `progress` is told of each piece spoken."""
        narrator = self.narrator(ref_audio, voice, **options)
        tally = Tally(self.sample_rate, narrator.seed)
        with writing_file(path, self.layout, speed) as writer, self._narrating(narrator, text) as events:
            for event in events:
                tally.add(event)
                if isinstance(event, np.ndarray):
                    writer.write(event)
                elif progress:
                    progress(event)
        return tally

    def narrator(self, ref_audio: RefAudio = None, voice: str | None = None, **options: Unpack[Options]) -> Narrator:
        """Checks the arguments, encodes the references, and returns what a `Narration` takes."""
        return Narrator(self.requests, *self._voiced(ref_audio, voice, options), self.frame_s)

    def prepare(
        self, text: str, ref_audio: RefAudio = None, voice: str | None = None, **options: Unpack[Options]
    ) -> Request:
        """What `engine.submit` takes: one prompt, with no splitting and no guard."""
        self.requests.check_text(text)
        return self.requests.make(text, *self._voiced(ref_audio, voice, options))

    def warm_up(self) -> None:
        """Compiles every program now, so that no later call does."""
        self.engine.device.warm_up(self.codec.encoder_call())
        if self.engine.device.overlaps:
            self.codec.capture_encoder()
        self.codec.encode(np.zeros((self.channels, self.codec.hop), np.float32))

    def _voiced(self, ref_audio: RefAudio, voice: str | None, options: Options) -> tuple[list[np.ndarray], Options]:
        options = checked_options(options)  # before the wait for the encoder
        if clips := [clip for clip in (ref_audio if isinstance(ref_audio, list) else [ref_audio]) if clip is not None]:
            return [self.references.codes(clip) for clip in clips], options
        if (stored := self.speakers.reference(voice)) is None:
            return [], options
        codes, transcript = stored
        return [codes], {"ref_text": transcript, **options}

    def _audition(self, text: str, seed: int) -> bytes | None:
        audio = self.speak(text, seed=seed, split="none", max_frames=_AUDITION_FRAMES).audio
        writer = Writer("wav", self.layout, self.layout, streamed=False)
        return writer.write(audio.T, last=True) if audio.size else None

    @contextlib.contextmanager
    def _narrating(
        self, narrator: Narrator, text: str, *, streamed: bool = False, lookahead_s: float = LOOKAHEAD_S
    ) -> Iterator[Iterator[np.ndarray | Spoken]]:
        """Starts a text and gives its events. Leaving early, by an error or Ctrl-C too, cancels it."""
        inbox: queue.SimpleQueue[Event] = queue.SimpleQueue()
        narration, pieces = Narration(self.engine, narrator, inbox.put, streamed=streamed), narrator.pieces(text)
        narration.lookahead_s = lookahead_s
        for notice in narrator.notices(text):
            logger.warning(notice)

        def events() -> Iterator[np.ndarray | Spoken]:
            while not isinstance(event := inbox.get(), Exception):
                yield event
                if isinstance(event, np.ndarray):
                    narration.taken(event)
                elif event.last:
                    return
            raise event

        try:
            narration.say(pieces)
            yield events()
        finally:
            narration.cancel()

    def _collect(self, events: Iterator[np.ndarray | Spoken], seed: int) -> Speech:
        tally, chunks, frames = Tally(self.sample_rate, seed), [np.zeros((self.channels, 0), np.float32)], []
        for event in events:
            tally.add(event)
            if isinstance(event, np.ndarray):
                chunks.append(_planar(event))
            else:
                frames.append(event.frames)
        return Speech(np.hstack(chunks), self.sample_rate, np.vstack(frames), tally.finish_reason, seed, tally.segments)


def _planar(samples: np.ndarray) -> np.ndarray:
    return np.ascontiguousarray(to_float(samples).T)


def _speakers(ref_codes: ArrayLike | Sequence[ArrayLike | None] | None) -> list:
    """Tells a list of references from one reference written as nested lists."""
    if isinstance(ref_codes, list | tuple) and all(x is None or not len(x) or np.ndim(x[0]) for x in ref_codes):
        return [codes for codes in ref_codes if codes is not None]
    return [] if ref_codes is None else [ref_codes]
