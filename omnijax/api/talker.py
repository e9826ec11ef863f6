"""The object that `omnijax.load_talker` returns."""

import logging
import math
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple, Unpack

import numpy as np
from numpy.typing import ArrayLike

from omnijax.api.conversation import is_in_parts
from omnijax.engine.client import EngineClient, run_to_end
from omnijax.engine.codec import checked_codes
from omnijax.engine.request import FinishReason, Request
from omnijax.engine.stages import TALKER
from omnijax.errors import InputError
from omnijax.models.interfaces import TalkerModel
from omnijax.options import Options
from omnijax.speech.live_text import LiveText
from omnijax.speech.prompting import RequestMaker, check_unicode

logger = logging.getLogger(__name__)


class Generation(NamedTuple):
    """Holds the frames that a talker drew, and why it ended."""

    frames: np.ndarray  # int32 [frames, Q]
    finish_reason: FinishReason


class Talker:
    """Turns text into frames, with no codec."""

    def __init__(self, model: TalkerModel, requests: RequestMaker, engine: EngineClient) -> None:
        self.model, self.requests, self.engine = model, requests, engine

    def generate(
        self,
        text: str | Iterable[str] | None = None,
        ref_codes: ArrayLike | Sequence[ArrayLike | None] | None = None,
        **options: Unpack[Options],
    ) -> Generation:
        """Runs one prompt, with the text as given. `ref_codes` is [frames, Q], or a list with one (or None) a speaker.

        A text in parts is tokenised as `TextToSpeech.stream` would. Only a sound effect may have none.
        """
        if options.get("word_timestamps"):
            raise InputError("word times need sound, and a talker has no codec; use omnijax.load", "word_timestamps")
        widths, size = range(self.model.num_codebooks, self.model.num_codebooks + 1), self.model.codebook_size
        references = [x if x is None else checked_codes(x, widths, size, "ref_codes") for x in _by_speaker(ref_codes)]
        request = self.requests.make(self._whole(text, options), references, options)
        for notice in request.notices:
            logger.warning(notice)
        self.engine.use_changed_weights()
        _, finished = run_to_end(self.engine, Request(inputs={TALKER: request.talker}, streamed=False))
        return Generation(finished.results[TALKER].frames, finished.results[TALKER].finish_reason)

    def _whole(self, text: str | Iterable[str] | None, options: Options) -> Any:
        """Reads a text in parts to its end, and returns it as `RequestMaker.make` takes it."""
        if not is_in_parts(text):
            return self.requests.as_asked(text, options)
        if not self.requests.live_prompts or options.get("normalize") or options.get("pronunciations"):
            return self.requests.as_asked("".join(text), options)
        live = LiveText(self.requests.live_prompts, options, math.inf)
        for part in text:
            check_unicode(part)
            live.write(part)
        live.end()
        return live.piece


def _by_speaker(ref_codes: ArrayLike | Sequence[ArrayLike | None] | None) -> list:
    """Returns a list of references, telling one that is written as nested lists from a list of several."""
    if isinstance(ref_codes, list | tuple) and all(x is None or not len(x) or np.ndim(x[0]) for x in ref_codes):
        return list(ref_codes)
    return [] if ref_codes is None else [ref_codes]
