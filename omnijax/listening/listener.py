"""Defines what the rest of the project knows of a family that transcribes."""

from collections.abc import Sequence
from typing import Any, NamedTuple, Protocol

import numpy as np

from omnijax.engine.client import EngineClient
from omnijax.engine.pipeline import Pipeline
from omnijax.engine.plan import Plan
from omnijax.listening.steps import Steps
from omnijax.listening.transcript import Transcript
from omnijax.listening.words import Span


class Asked(NamedTuple):
    """Says how a piece of a clip is to be heard."""

    language: str | None = None  # a code; None to detect it
    word_timestamps: bool = False
    prompt: str = ""  # text that is taken to have come before
    temperature: float = 0  # of the first try
    is_first: bool = True  # A clip's first piece may be refused for load, and goes before other clips' later ones.


class Listener(Protocol):
    """Holds a transcriber's rules, and no weights. Samples are mono floats at `sample_rate`."""

    sample_rate: int
    window_samples: int

    def pipeline(self, model: Any) -> Pipeline:
        """Returns the stages of the model, once that has its weights."""

    def plan(self, free_bytes: int, *, max_streams: int, gpu: bool) -> Plan:
        """Fits the weights and up to `max_streams` slots into `free_bytes`, or raises."""

    def language_code(self, language: str | None) -> str | None:
        """Returns the code of a language's name or code, None for none or "auto", and raises if it is not known."""

    def language_name(self, code: str) -> str:
        """Returns a language's English name in lower case."""

    def hear(self, samples: np.ndarray, asked: Asked) -> Steps[Transcript]:
        """Transcribes up to a window of samples."""

    def greedy_tokens(
        self, samples: np.ndarray, language: str | None = None, *, timed: bool = False, most: int | None = None
    ) -> Steps[list[int]]:
        """Decodes a window once, with no guard, and returns up to `most` tokens: its text, and if `timed` its times."""

    def text_of(self, tokens: Sequence[int]) -> str:
        """Returns the text among some tokens."""

    def align(
        self, samples: np.ndarray, text: str, spans: Sequence[Span], language: str | None
    ) -> Steps[list[tuple[float, float]]]:
        """Returns when each span of a text starts and ends, in samples of any length that speak it."""


class Aligner(NamedTuple):
    """Holds what finds word times: a transcriber's rules, its engine, and the language that was asked for."""

    listener: Listener
    engine: EngineClient
    language: str | None
