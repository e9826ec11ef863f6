"""Defines `TextToSpeech`, which `omnijax.load` returns."""

import contextlib
import hashlib
import math
import os
import uuid
import zlib
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any, Unpack

import numpy as np

from omnijax.api.conversation import Conversation, collect, narrating
from omnijax.api.recording import Recording, keeping_work
from omnijax.api.research import ResearchCalls
from omnijax.api.speech import Speech
from omnijax.api.transcriber import DEFAULT_TRANSCRIBER, Transcriber
from omnijax.audio.writing import Layout, Writer, writing_file
from omnijax.engine.client import EngineClient
from omnijax.engine.codec import Codec
from omnijax.errors import InputError
from omnijax.listening.listener import Aligner
from omnijax.models.interfaces import TalkerModel
from omnijax.options import Options, checked_options
from omnijax.speech.narration import SpeechStats
from omnijax.speech.narrator import Narrator
from omnijax.speech.prompting import PieceRequest, RequestMaker
from omnijax.speech.script import Spoken
from omnijax.voices.references import Clip, CodeCache, ReferenceEncoder
from omnijax.voices.speakers import Sample, Speakers
from omnijax.voices.store import OPENAI_VOICES, VoiceStore, voice_key

RefAudio = Clip | list[Clip | None] | None
"""A reference clip, or a list with one entry (or None) for each speaker."""

_SAMPLE_SENTENCES = (
    "Good morning. I will read your words aloud, clearly and at an easy pace.",
    "Whether it is a short note, a long story or the news of the day, I will take my time over it.",
    "Shall we begin with the first page?",
)
_SHORT_SAMPLE = f"{_SAMPLE_SENTENCES[0]} {_SAMPLE_SENTENCES[2]}"
_SAMPLE_TRIES, _LEAST_SAMPLE_S, _MOST_SAMPLE_S = 3, 10, 20
_LEAST_ROOM_S = 5  # for the speech of that first sentence


class TextToSpeech(ResearchCalls):
    """Turns text into audio. Calls from several threads are batched together.

    `codec` is None, and `model` has no weights, where the engine is in another process. `origin` is plain data that
    tells these weights, in this precision, from any others.
    """

    def __init__(
        self,
        name: str,
        model: TalkerModel,
        codec: Codec | None,
        requests: RequestMaker,
        engine: EngineClient,
        origin: object = None,
    ) -> None:
        self._origin = origin or uuid.uuid4().hex
        self.name, self.model, self.codec, self.requests, self.engine = name, model, codec, requests, engine
        audio = engine.info.audio
        assert audio
        self.sample_rate, self.channels = audio.sample_rate, audio.channels
        self.layout, self.frame_s = Layout(audio.sample_rate, audio.channels), audio.hop / audio.sample_rate
        self.references = ReferenceEncoder(engine, model.num_codebooks, level=requests.prompts.levels_references)
        self.transcriber: Transcriber | None = None
        self.load_transcriber: Callable[[Any], Transcriber] | None = None  # for one that a call names, or first needs
        self.speakers = Speakers(VoiceStore(), self.references, name, engine.info.model_digest, self._voice_sample)
        if model.adjustment is not None:
            self._depart_from_checkpoint()

    @property
    def follows_voices(self) -> bool:
        """Tells whether a voice or clip decides who speaks. Some models take no clip, and `demo` has one speaker."""
        return self.requests.prompts.speakers > 0 and self.name != "demo"

    def speak(
        self, text: str, ref_audio: RefAudio = None, voice: str | None = None, **options: Unpack[Options]
    ) -> Speech:
        """Speaks a text of any length, in the voice of `ref_audio` or else the stored `voice`."""
        return self.speak_many([text], ref_audio, voice, **options)[0]

    def speak_many(
        self, texts: Iterable[str], ref_audio: RefAudio = None, voice: str | None = None, **options: Unpack[Options]
    ) -> list[Speech]:
        """Returns what `speak` gives for each text, in order, made as one batch."""
        if isinstance(texts, str):
            raise InputError("speak_many takes a list of texts; use speak for one", "text")
        self._use_changed_weights()
        references, options = self._voiced(ref_audio, voice, options)
        calls = [(self._narrator(references, options), text) for text in texts]
        with contextlib.ExitStack() as stack:
            running = [stack.enter_context(narrating(self.engine, *call, lookahead_s=math.inf)) for call in calls]
            return [collect(events, self.layout, call[0]) for events, call in zip(running, calls, strict=True)]

    def stream(
        self,
        text: str | Iterable[str],
        ref_audio: RefAudio = None,
        voice: str | None = None,
        **options: Unpack[Options],
    ) -> Iterator[np.ndarray]:
        """Yields float32 [channels, samples] as it is made. Closing the iterator frees its slot.

        Realtime speaks a text in parts while they come, and reads them on a thread of its own. Other models join them.
        """
        return self.conversation(ref_audio, voice, **options).stream(text)

    def conversation(
        self, ref_audio: RefAudio = None, voice: str | None = None, **options: Unpack[Options]
    ) -> Conversation:
        """Speaks one turn after another in one voice. Realtime also remembers them, and hears the user's."""
        self._use_changed_weights()
        narrator = self.narrator(ref_audio, voice, **options)
        return Conversation(self.engine, self.requests, self.references, narrator, self.layout)

    def speak_to_file(
        self,
        text: str,
        path: str | os.PathLike[str],
        ref_audio: RefAudio = None,
        voice: str | None = None,
        *,
        speed: float | None = None,
        progress: Callable[[Spoken], None] | None = None,
        resume: bool = False,
        **options: Unpack[Options],
    ) -> SpeechStats:
        """Speaks a text into a file, without holding its audio in memory. `progress` is told of each piece spoken.

        With `resume`, the work is kept beside the file until that is complete, and the same call goes on from it.
        """
        with (
            self.recording(text, ref_audio, voice, options, kept_beside=path if resume else None) as recording,
            writing_file(path, self.layout, speed) as writer,
            recording.events() as events,
        ):
            for event in events:
                if isinstance(event, np.ndarray):
                    writer.write(event)
                elif progress:
                    progress(event)
        recording.stats.speed = speed or 1
        return recording.stats

    @contextlib.contextmanager
    def recording(
        self,
        text: str,
        ref_audio: RefAudio,
        voice: str | None,
        options: Options,
        *,
        kept_beside: str | os.PathLike[str] | None = None,
    ) -> Iterator[Recording]:
        """Yields a text's speech for the caller to write out. `kept_beside` is the file whose work can be resumed."""
        self._use_changed_weights()
        self.requests.check_text(text)
        references, options = self._voiced(ref_audio, voice, options)
        narrator = self._narrator(references, options)
        output = Path(os.path.realpath(kept_beside)) if kept_beside else None
        if not output or (output.exists() and not output.is_file()):  # A pipe or a device has no folder of ours.
            yield Recording(self.engine, narrator, text)
            return
        with keeping_work(output, (self._origin, text, references, options), narrator.seed) as journal:
            narrator = self._narrator(references, {**options, "seed": journal.seed})
            yield Recording(self.engine, narrator, text, journal)

    def narrator(self, ref_audio: RefAudio = None, voice: str | None = None, **options: Unpack[Options]) -> Narrator:
        """Checks the arguments, encodes the references, and returns what a `Narration` takes."""
        return self._narrator(*self._voiced(ref_audio, voice, options))

    def prepare(
        self, text: str, ref_audio: RefAudio = None, voice: str | None = None, **options: Unpack[Options]
    ) -> PieceRequest:
        """Returns what `engine.submit` takes: one prompt, with no splitting and no guard."""
        self.requests.check_text(text)
        return self.requests.make(self.requests.as_asked(text, options), *self._voiced(ref_audio, voice, options))

    def check_voice(self, clip: bytes, ref_text: str | None) -> None:
        """Raises if a stored voice with this clip and transcript would leave the model no room to speak."""
        if self.requests.prompts.speakers:
            if self.requests.prompts.needs_transcript:  # A request may still bring it.
                ref_text = (ref_text or "").strip() or _SAMPLE_SENTENCES[0]
            options = Options(ref_text=ref_text) if "ref_text" in self.requests.prompts.takes else Options()
            request = self.requests.make(_SAMPLE_SENTENCES[0], [self.references.codes(clip)], options)
            if (self.requests.context_rows - len(request.rows)) * self.frame_s < _LEAST_ROOM_S:
                raise InputError("this clip leaves the model no room to speak; 10 to 20 s works best", "ref_audio")

    def warm_up(self) -> None:
        """Compiles every program now, so that no later call does."""
        self.engine.warm_up()

    def _narrator(self, references: list, options: Options) -> Narrator:
        narrator = Narrator(self.requests, references, options, self.frame_s)
        if options.get("word_timestamps"):
            if (ears := self._transcriber_for(options, DEFAULT_TRANSCRIBER)) is None:
                raise InputError("word times need a transcriber; pass one to omnijax.load", "word_timestamps")
            narrator.aligner = Aligner(ears.listener, ears.engine, options.get("language"))
        return narrator

    def _transcriber_for(self, options: Options, default: str | None = None) -> Transcriber | None:
        """Returns the transcriber that a call names, or else the model's own, or else `default`."""
        name = options.get("transcriber") or (None if self.transcriber else default)
        return self.load_transcriber(name) if name and self.load_transcriber else self.transcriber

    def _with_transcript(self, options: Options, codes: Any, read: Callable[[], Clip]) -> Options:
        """Adds what a transcriber hears in a reference, if the model needs a transcript and has none."""
        if not self.requests.prompts.needs_transcript or (options.get("ref_text") or "").strip():
            return options
        if (ears := self._transcriber_for(options)) is None:
            return options
        # It is kept beside the codes, so that all workers share it.
        key = f"heard by {ears.name!a} ".encode() + hashlib.sha256(np.asarray(codes).tobytes()).digest()
        if (text := self.references.cache.get(key)) is None:
            text = np.frombuffer(ears.transcript_of(read(), "ref_audio").encode(), np.uint8)
            self.references.cache.put(key, text)
        return {**options, "ref_text": text.tobytes().decode()}

    def _voiced(self, ref_audio: RefAudio, voice: str | None, options: Options) -> tuple[list, Options]:
        """Returns the codes of each speaker, and the checked options with what the voice adds to them."""
        options, prompts = checked_options(options), self.requests.prompts
        self.requests.check_options(options)  # before the wait for the encoder
        speakers = ref_audio if isinstance(ref_audio, list) else [ref_audio]
        if clips := [clip for clip in speakers if clip is not None]:
            self.requests.check_speakers(len(clips))
            references = [None if clip is None else self.references.codes(clip) for clip in speakers]
            if (
                prompts.is_dialogue
                and len(clips) > 1
                and options.get("ref_text")
                and options.get("ref_mode") != "clone"
            ):
                options = {"prefix_codes": self.references.joined(clips), **options}
            return references, self._with_transcript(options, references[0], lambda: clips[0])
        if not prompts.speakers:
            # OpenAI's clients must send one of its names.
            if voice_key(str(voice or "")) not in ("", "default", *OPENAI_VOICES):
                raise InputError("this model takes no reference clip, and so no stored voice", "voice")
            return [], options
        if (stored := self.speakers.reference(voice)) is None:
            return [], options
        codes, transcript = stored
        options = {"ref_text": transcript, **options} if "ref_text" in prompts.takes else options
        return [codes], self._with_transcript(options, codes, lambda: self.speakers.clip(voice or ""))

    def _voice_sample(self, name: str) -> bytes | Sample | None:
        """Returns a WAV file of 10 to 20 s in a speaker of the model's choice, or the longest of a few tries."""
        text, least_s = " ".join(_SAMPLE_SENTENCES), _LEAST_SAMPLE_S
        if len(text) > (self.requests.max_text_chars or len(text)):  # This model speaks only a sentence at a time.
            text, least_s = _SAMPLE_SENTENCES[0], 0
        needs_transcript = self.requests.prompts.needs_transcript
        if needs_transcript:  # It must say every word, so it is given no more than one piece.
            text, least_s = (
                self.requests.prompts.pieces(_SHORT_SAMPLE, self.requests.piece_length, by_sentence=False)[0],
                0,
            )
        most = min(round(_MOST_SAMPLE_S / self.frame_s), self.requests.context_rows // 3)

        def is_usable(speech: Speech) -> bool:
            return len(speech.frames) > 0 and (speech.finish_reason == "stop" or not needs_transcript)

        tries = []
        for attempt in range(_SAMPLE_TRIES):
            tries.append(self.speak(text, seed=zlib.crc32(f"{name} {attempt}".encode()), split="none", max_frames=most))
            if is_usable(tries[-1]) and len(tries[-1].frames) >= min(max(least_s / self.frame_s, 1), most):
                break
        audio = max(tries, key=lambda speech: (is_usable(speech), len(speech.frames))).audio
        if not audio.size:
            return None
        clip = Writer("wav", self.layout, self.layout, streamed=False).write(audio.T, last=True)
        return Sample(clip, text) if needs_transcript else clip

    def _use_changed_weights(self) -> None:
        if self.engine.use_changed_weights():
            self._depart_from_checkpoint()

    def _depart_from_checkpoint(self) -> None:
        self.references.cache = CodeCache()  # The codec may have been assigned weights too.
        self._origin, self.speakers.saves_made_voices = uuid.uuid4().hex, False
