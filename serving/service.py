"""What the routes that speak share: the model, the encoders, and the threads for slow work."""

import dataclasses
import functools

from omnijax.api import TextToSpeech
from omnijax.audio.formats import Layout
from omnijax.errors import InputError
from omnijax.options import Options
from omnijax.serving.base_service import BaseService
from omnijax.serving.encoding.admission import Admission
from omnijax.serving.encoding.runners import start_runners
from omnijax.serving.keys import current_key
from omnijax.serving.monitor import Monitor
from omnijax.serving.pools import ClipPool, ThreadPool
from omnijax.serving.schema import OPENAI_MODELS, SpeechFields
from omnijax.serving.settings import ServerSettings
from omnijax.serving.unused_fields import drop_unused
from omnijax.speech.narrator import Narrator
from omnijax.text.pieces import Piece
from omnijax.text.pronunciations import Pronunciations
from omnijax.voices.references import Clip, WrappedClip
from omnijax.voices.store import VoiceStore

_QUICK_TEXT_CHARS, _QUICK_REFERENCE_CHARS = 2000, 2 << 20  # each about a millisecond of work


@dataclasses.dataclass(frozen=True)
class ValidatedRequest:
    """Holds a request whose fields have been checked and whose references have been encoded."""

    narrator: Narrator
    file_format: str
    layout: Layout
    speed: float


class Service(BaseService):
    """Serves `tts`, which requests may also call by `other_names`. Without `admission`, threads encode its replies."""

    def __init__(
        self,
        tts: TextToSpeech,
        other_names: tuple[str, ...],
        settings: ServerSettings,
        monitor: Monitor | None = None,
        admission: Admission | None = None,
    ) -> None:
        super().__init__(tts, (*other_names, *OPENAI_MODELS), settings, monitor, tts.transcriber)
        self.tts = tts
        self.clips, self.texts = ClipPool(), ThreadPool(2, "omnijax-texts")
        self.admission = admission or Admission(start_runners(0))
        self._pronunciations = Pronunciations(settings.pronunciations or {})

    @property
    def store(self) -> VoiceStore:
        """Returns the stored voices."""
        return self.tts.speakers.store

    def check_voice(self, clip: bytes, ref_text: str | None) -> None:
        """Raises if the model cannot speak in a clip's voice."""
        self.tts.check_voice(clip, ref_text)

    async def validate(self, fields: SpeechFields, default_format: str) -> ValidatedRequest:
        """Checks a request's fields, and encodes its references.

        Every busy thread takes turns at the GIL with the engine, so quick work is done here, in order of arrival.
        """
        self.check_model(fields.model)
        drop_unused(fields, self.tts, self.compat)
        tts, file_format = self.tts, fields.response_format or default_format
        layout, options = fields.layout(file_format, tts.layout, self.compat), fields.options(tts.frame_s)
        self._add_text_defaults(options)
        if fields.ref_audio_2 and not tts.requests.prompts.is_dialogue:
            raise InputError("this model speaks in one voice; ref_audio_2 is for a dialogue model", "ref_audio_2")
        if fields.ref_audio_2 and not fields.ref_audio:
            raise InputError("ref_audio_2 is the second speaker, and needs ref_audio for the first", "ref_audio_2")
        try:
            tts.requests.check_options(options)
        except InputError as error:
            raise InputError(str(error), fields.spelling(error.param)) from None
        clips = [await self.clip(place) for place in (fields.ref_audio, fields.ref_audio_2) if place]
        make = functools.partial(tts.narrator, list(clips), fields.voice_name, **options)
        quick = len(clips) == 1 and self._is_known(clips[0]) if clips else tts.speakers.knows(fields.voice_name)
        has_transcript = (options.get("ref_text") or "").strip()
        if quick and not (tts.transcriber and tts.requests.prompts.needs_transcript and not has_transcript):
            return ValidatedRequest(make(), file_format, layout, fields.speed or 1)
        release = await self.take_stream(current_key.get())  # Preparing a voice is work under the key's limit too.
        try:
            return ValidatedRequest(await self.clips.run(make), file_format, layout, fields.speed or 1)
        finally:
            release()

    async def pieces(self, narrator: Narrator, text: str) -> list[Piece]:
        """Returns the text of each prompt. A long text is cut up, and its first prompt tried, off the event loop."""
        if len(text) + narrator.option_chars <= _QUICK_TEXT_CHARS and not narrator.reader.spells(text):
            return narrator.pieces(text)
        return await self.texts.run(narrator.checked_pieces, text)

    def _add_text_defaults(self, options: Options) -> None:
        """Fills in the server's `normalize` and `word_timestamps`, and puts a request's respellings over its own."""
        if options.get("word_timestamps") is None:
            options["word_timestamps"] = self.settings.word_timestamps
        if options["word_timestamps"]:
            self.require_transcriber("word_timestamps")
        if options.get("normalize") is None:
            options["normalize"] = self.settings.normalize
        own = options.get("pronunciations")
        table = Pronunciations(own).over(self._pronunciations) if own else self._pronunciations
        options["pronunciations"] = table or None

    def _is_known(self, clip: Clip) -> bool:
        if not isinstance(clip, WrappedClip):
            return False
        return len(clip.text) <= _QUICK_REFERENCE_CHARS and self.tts.references.knows(clip)
