"""Finds the clip in whose voice a reply is spoken, and has it prepared."""

from collections.abc import Sequence

import numpy as np

from omnijax.chat.messages import MediaPart, Message
from omnijax.convert.checkpoint import Checkpoint
from omnijax.engine.client import EngineClient
from omnijax.errors import InputError
from omnijax.families.minicpm_o.media import Heard
from omnijax.families.minicpm_o.voice.features import LISTENING_RATE
from omnijax.families.minicpm_o.voice.preparing import MIN_VOICE_S, Voice, VoiceCache, VoiceClip
from omnijax.media.sources import naming, read_file
from omnijax.voices.references import Clip

SAMPLE_FILES = "assets/HT_ref_audio.wav", "assets/system_ref_audio.wav"

_CLONING = "Clone the voice in the provided audio prompt."
_RANDOM_SAMPLE_S = 6  # as long as the published one


class Voices:
    """Holds the sample voice that came with a model, and prepares each voice once on each engine."""

    def __init__(self, files: Checkpoint) -> None:
        path = next((files.files[name] for name in SAMPLE_FILES if name in files.files), None)
        self.sample: Clip | None = read_file(path) if path else None
        if not files.tensors:  # random weights
            noise = np.random.default_rng(0).standard_normal(_RANDOM_SAMPLE_S * LISTENING_RATE, np.float32)
            self.sample = 0.1 * noise, LISTENING_RATE
        self._caches: dict[EngineClient, VoiceCache] = {}

    def prepared(self, clip: Clip | VoiceClip, engine: EngineClient) -> Voice:
        """Returns a clip's voice, and waits for it if it is new."""
        return self._caches.setdefault(engine, VoiceCache(engine)).voice(clip)

    def of_reply(self, stored: bytes | None, first: Heard | None, engine: EngineClient) -> Voice:
        """Returns the stored voice, or else that of a conversation's first clip, or else the sample's."""
        if stored:
            return self.prepared(stored, engine)
        if first and (sound := first.sounds[0]).samples.shape[1] >= MIN_VOICE_S * sound.rate:
            with naming(first.name):
                return self.prepared((sound.samples, sound.rate), engine)
        return self.prepared(self._required_sample(), engine)

    def introduced(self, messages: Sequence[Message], stored: bytes | None, instruction: str) -> list[Message]:
        """Returns the messages with the stored voice, or else the sample, at the start of their system message.

        The talker learns a voice only through the thinker. A system message that has a clip is left as it is.
        """
        own, rest = (messages[0].parts, messages[1:]) if messages[0].role == "system" else ([], messages)
        if any(isinstance(part, MediaPart) and part.kind == "audio" for part in own):
            return list(messages)
        clip = MediaPart("audio", stored or self._required_sample(), "voice")
        return [Message("system", [_CLONING, clip, *(own or [instruction])]), *rest]

    def _required_sample(self) -> Clip:
        if self.sample is None:
            advice = "name a stored voice, or put a clip into the system message"
            raise InputError(f"this model came without its sample voice, {SAMPLE_FILES[0]}; {advice}", "voice")
        return self.sample
