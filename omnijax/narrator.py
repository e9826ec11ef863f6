"""Turns text of any length into a series of prompts in one voice, each with guards against runaway speech."""

import collections
import dataclasses
import math
import secrets
from collections.abc import Sequence

import numpy as np

from omnijax.engine.request import Generation, Request
from omnijax.errors import InputError
from omnijax.options import Options, checked_options
from omnijax.prompting import RequestMaker
from omnijax.text import splitting
from omnijax.text.prompt import Turn

# Speech runs at about 15 letters a second. A model that takes three times as long has lost its way.
_LEAST_CAP_S, _CAP_S_PER_LETTER, _CAP_PER_WANTED_SECOND = 4.0, 0.2, 1.5
_LOOP_S = 4.0
_REFERENCE_S = 15.0
_SEED_STRIDE = 0x9E3779B97F4A7C15


class Narrator:
    """Makes the request for each piece from those before it. Holds no device state."""

    def __init__(
        self, requests: RequestMaker, references: Sequence[np.ndarray], options: Options, frame_s: float
    ) -> None:
        self._requests, self._references, self._frame_s = requests, list(references), frame_s
        self._options = checked_options(options)
        seed = self._options.get("seed")
        self.seed = secrets.randbits(63) if seed is None else int(seed) % 2**64
        self._before: collections.deque[Turn] = collections.deque(maxlen=requests.prompts.turns_remembered)
        self._first: Turn | None = None
        self._count = 0

    @property
    def max_frames(self) -> float:
        """The most that one text may take."""
        return self._options.get("max_frames") or math.inf

    @property
    def option_chars(self) -> int:
        """How much text the options add to each prompt."""
        return sum(len(value) for value in self._options.values() if isinstance(value, str))

    def pieces(self, text: str) -> list[str]:
        """The text of each prompt."""
        self._requests.check_text(text)
        if (split := self._options.get("split", "auto")) == "none":
            return [text]
        return self._requests.prompts.pieces(text, self._requests.piece_length, by_sentence=split == "sentence")

    def checked_pieces(self, text: str) -> list[str]:
        """The same, raising now what the first request would raise."""
        self.request((pieces := self.pieces(text))[0])
        return pieces

    def notices(self, text: str) -> tuple[str, ...]:
        """What the user should know about how the text will come out."""
        return self._requests.notices(text, one_prompt=self._options.get("split") == "none")

    def request(self, piece: str, share: float = 1, frames_left: float = math.inf) -> Request:
        """`share` is the piece's part of its text, for dividing a wanted duration."""
        options = Options(**self._options)
        options["seed"] = (self.seed + self._count * _SEED_STRIDE) % 2**64
        if wanted := options.get("duration_frames"):
            options["duration_frames"] = wanted = max(round(wanted * share), 1)
        pauses = splitting.pauses_s(piece)
        cap_s = _LEAST_CAP_S + _CAP_S_PER_LETTER * splitting.spoken_length(piece) + sum(pauses)
        cap = max(cap_s / self._frame_s, _LEAST_CAP_S / self._frame_s + _CAP_PER_WANTED_SECOND * (wanted or 0))
        # For a text of one piece, the user's own cap replaces ours.
        options["max_frames"] = int(frames_left if share == 1 and frames_left < math.inf else min(cap, frames_left))
        request = self._fitted(piece, options)
        return dataclasses.replace(request, max_repeats=round((_LOOP_S + sum(pauses)) / self._frame_s))

    def heard(self, piece: str, result: Generation) -> None:
        """Takes what was drawn for the last request."""
        self._count += 1
        turn = Turn(piece, result.frames)
        if len(turn.frames) and self._first is None:
            self._first = turn
        # Speech that was cut off no longer matches its text.
        if len(turn.frames) and result.finish_reason == "stop":
            self._before.append(turn)
        else:
            self.forget()

    def forget(self) -> None:
        """Keeps the voice, and has the next piece start afresh."""
        self._before.clear()

    def _fitted(self, piece: str, options: Options) -> Request:
        """With as much of what came before as leaves room for the piece."""
        before = list(self._before)
        while before:
            try:
                request = self._requests.make(piece, self._voice(before), options, before)
                if request.max_frames == options["max_frames"]:
                    return request
            except InputError:
                pass
            del before[0]
        return self._requests.make(piece, self._voice([]), options)

    def _voice(self, before: list[Turn]) -> list[np.ndarray]:
        """With no reference a model picks a new speaker, unless the prompt holds the first piece in some form."""
        first = self._first
        if self._references or not self._requests.prompts.clones_first_piece or first is None:
            return self._references
        most = min(round(_REFERENCE_S / self._frame_s), self._requests.context_rows // 4)
        return [] if any(turn is first for turn in before) else [first.frames[:most]]
