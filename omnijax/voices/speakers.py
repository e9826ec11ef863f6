"""Turns a voice's name into a reference. OpenAI's names get a speaker of their own the first time they are used."""

import logging
import threading
from collections.abc import Callable
from typing import NamedTuple, TypeVar

import numpy as np

from omnijax.errors import InputError
from omnijax.voices.references import ReferenceEncoder, WrappedClip
from omnijax.voices.store import OPENAI_VOICES, DamagedVoiceError, Voice, VoiceStore, VoiceStoreError, voice_key

logger = logging.getLogger(__name__)

_Stored = TypeVar("_Stored")


class Sample(NamedTuple):
    """Holds a new speaker's WAV file with its words, for a model that cannot clone a clip without them."""

    clip: bytes
    ref_text: str


class Speakers:
    """Finds the codes and transcript of a named voice.

    `generate_sample(name)` gives a WAV file in a speaker of the model's choice, or None if it stayed silent.
    """

    def __init__(
        self,
        store: VoiceStore,
        references: ReferenceEncoder,
        model_name: str,
        model_digest: str,
        generate_sample: Callable[[str], bytes | Sample | None],
    ) -> None:
        self.store, self._references, self._generate_sample = store, references, generate_sample
        self._model_name, self._model = model_name, model_digest or model_name
        self.saves_made_voices = True  # They are filed under the checkpoint's digest, so a changed model saves none.
        self._making = {name: threading.Lock() for name in OPENAI_VOICES}
        self._unsaved: dict[str, tuple[Voice, bytes]] = {}

    def knows(self, name: str | None) -> bool:
        """Tells whether `reference` would answer at once."""
        return _is_no_voice(name) or self._cached(name or "") is not None

    def reference(self, name: str | None) -> tuple[np.ndarray, str | None] | None:
        """Returns a voice's codes and transcript. It is None for "default", or if a new speaker stayed silent."""
        if name is None or _is_no_voice(name):
            return None
        if known := self._cached(name):
            return known
        if (key := voice_key(name)) in self._making:
            with self._making[key]:
                stored = self._stored_or_made(key)
        elif (stored := self.store.read(name)) is None:
            self.store.check_name(name)
        if stored is None:
            return None
        voice, data = stored
        clip = WrappedClip(voice.sha256, lambda: data, may_be_silent=voice.made_by is not None)
        return self._references.codes(clip), voice.ref_text

    def clip(self, name: str) -> bytes:
        """Returns the file of a stored voice. It is empty if the voice has just been deleted."""
        stored = self._find(name, self.store.read, lambda pair: pair[0])
        return stored[1] if stored else b""

    def _cached(self, name: str) -> tuple[np.ndarray, str | None] | None:
        voice = self._find(name, self.store.get, lambda voice: voice)
        if voice and self._references.knows(clip := WrappedClip(voice.sha256, bytes)):
            return self._references.codes(clip), voice.ref_text
        return None

    def _find(
        self, name: str, read: Callable[[str, str], _Stored | None], voice_of: Callable[[_Stored], Voice]
    ) -> _Stored | None:
        """Returns what `read` gives for the uploaded voice of that name, or else for the one that this model made."""
        if voice_key(name) not in OPENAI_VOICES:
            return read(name, "")
        for model in ("", self._model):
            try:
                # The first release filed a made voice as it did an upload, and knew its model only by name.
                if (found := read(name, model)) and (model or voice_of(found).made_by in (None, self._model_name)):
                    return found
            except DamagedVoiceError as error:
                if not (model or error.was_made):
                    raise
        return None

    def _stored_or_made(self, name: str) -> tuple[Voice, bytes] | None:
        if stored := self._find(name, self.store.read, lambda pair: pair[0]) or self._unsaved.get(name):
            return stored
        if (sample := self._generate_sample(name)) is None:
            return None
        clip, ref_text = sample if isinstance(sample, Sample) else (sample, None)
        voice = Voice(
            name=name, mime_type="audio/wav", ref_text=ref_text, made_by=self._model_name, sha256=f"unsaved {name}"
        )
        if not self.saves_made_voices:
            return self._unsaved.setdefault(name, (voice, clip))
        try:
            for is_damaged in (False, True):  # Another process may have come first, and then its voice is kept.
                self.store.write(voice, clip, only_if_absent=not is_damaged, model=self._model)
                if stored := self._find(name, self.store.read, lambda pair: pair[0]):
                    break
        except VoiceStoreError as error:
            logger.warning("The voice %s will last only until the program ends: %s", name, error)
            return self._unsaved.setdefault(name, (voice, clip))
        return stored


def _is_no_voice(name: str | None) -> bool:
    if not isinstance(name, str | None):
        raise InputError(f"voice must be a name, not {name!r:.60}; a clip goes in ref_audio", "voice")
    return voice_key(name or "") in ("", "default")
