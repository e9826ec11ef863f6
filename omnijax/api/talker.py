"""Defines `Talker`, which `omnijax.load_talker` returns."""

import logging
from collections.abc import Iterable
from typing import NamedTuple, Unpack

import numpy as np

from omnijax.api.research import RefCodes, ResearchCalls
from omnijax.engine.client import EngineClient, run_to_end
from omnijax.engine.request import FinishReason, Request
from omnijax.engine.stages import TALKER
from omnijax.errors import InputError
from omnijax.models.interfaces import TalkerModel
from omnijax.options import Options
from omnijax.speech.prompting import RequestMaker

logger = logging.getLogger(__name__)


class Generation(NamedTuple):
    """Holds the frames that a talker drew, and why it ended."""

    frames: np.ndarray  # int32 [frames, Q]
    finish_reason: FinishReason


class Talker(ResearchCalls):
    """Turns text into frames, with no codec."""

    def __init__(self, model: TalkerModel, requests: RequestMaker, engine: EngineClient) -> None:
        self.model, self.requests, self.engine = model, requests, engine

    def generate(
        self,
        text: str | Iterable[str] | None = None,
        ref_codes: RefCodes = None,
        **options: Unpack[Options],
    ) -> Generation:
        """Runs one prompt, with the text as given. `ref_codes` is [frames, Q], or a list with one (or None) a speaker.

        A text in parts is tokenised as `TextToSpeech.stream` would. Only a sound effect may have none.
        """
        if options.get("word_timestamps"):
            raise InputError("word times need sound, and a talker has no codec; use omnijax.load", "word_timestamps")
        request = self.requests.make(self._whole(text, options), self._references(ref_codes), options)
        for notice in request.notices:
            logger.warning(notice)
        self.engine.use_changed_weights()
        _, finished = run_to_end(self.engine, Request(inputs={TALKER: request.talker}, streamed=False))
        return Generation(finished.results[TALKER].frames, finished.results[TALKER].finish_reason)
