"""Turns text of any length into a series of prompts in one voice, each with guards against runaway speech."""

import collections
import contextlib
import math
import secrets
from collections.abc import Sequence

import numpy as np

from omnijax.engine.request import GeneratorResult
from omnijax.errors import InputError
from omnijax.listening.listener import Aligner
from omnijax.options import Options, checked_options
from omnijax.speech.live_reading import LiveReading
from omnijax.speech.live_text import LONGEST_PIECE, LivePiece
from omnijax.speech.prompt import SpeakerCodes, Turn, clips_of
from omnijax.speech.prompting import PieceRequest, RequestMaker
from omnijax.speech.reading import Reader
from omnijax.text import pauses, splitting
from omnijax.text.pieces import SPEAKER, Piece

# Speech runs at about 15 letters a second. A model that takes three times as long has lost its way.
_CAP_S_PER_LETTER, _CAP_PER_WANTED_SECOND = 0.2, 1.5
_CAP_OVER_EXPECTED = 3
# One that is over three times as fast has dropped text. A few words may be that quick.
_MOST_LETTERS_PER_S, _LEAST_GUARDED_LETTERS = 40, 30
_LOOP_S = 4.0
_REFERENCE_S = 15.0
_SEED_STRIDE = 0x9E3779B97F4A7C15


class Narrator:
    """Makes the request for each piece from those before it. Holds no device state."""

    def __init__(self, requests: RequestMaker, references: SpeakerCodes, options: Options, frame_s: float) -> None:
        self._requests, self._references, self._frame_s = requests, list(references), frame_s
        self._prompts, self.reader = requests.prompts, Reader(requests.prompts, checked_options(options))
        self._options = self.reader.options
        requests.check_options(self._options)
        self.takes_live_text = requests.live_prompts is not None
        seed = self._options.get("seed")
        self.seed = secrets.randbits(63) if seed is None else int(seed) % 2**64
        self._before: collections.deque[Turn] = collections.deque(maxlen=self._prompts.turns_remembered)
        self._first: Turn | None = None
        self._first_fit = 0
        self._count = 0
        self.aligner: Aligner | None = None  # set where word times are wanted

    @property
    def max_frames(self) -> float:
        """Returns the most frames that one text may take."""
        return self._options.get("max_frames") or math.inf

    @property
    def option_chars(self) -> int:
        """Returns how much text the options add to each prompt."""
        return sum(len(value) for value in self._options.values() if isinstance(value, str))

    @property
    def varies(self) -> bool:
        """Tells whether another try at a piece can come out differently."""
        return not self._options.get("greedy")

    def pieces(self, text: str) -> list[Piece]:
        """Cuts a text into the text of each prompt, and the silences between them."""
        self._requests.check_text(text)
        return self.reader.pieces(text, self._cut)

    def checked_pieces(self, text: str) -> list[Piece]:
        """Returns `pieces(text)`, and raises now what the first request would raise."""
        pieces = self.pieces(text)
        first = next((piece for piece in pieces if not piece.is_silence), ".")
        self._requests.make(first, self._references, self._options)
        return pieces

    def live_text(self) -> LiveReading:
        """Starts a text that arrives in parts, for a model that can begin before it has ended."""
        prompts = self._requests.live_prompts
        assert prompts
        length = math.inf if self._options.get("split") == "none" else self._requests.piece_length
        return LiveReading(self.reader, prompts, length)

    def notices(self, text: str | Sequence[str]) -> tuple[str, ...]:
        """Returns what the user should know about how a text, or its pieces, will come out."""
        text = text if isinstance(text, str) else " ".join(filter(None, text))
        return self._requests.notices(text, one_prompt=self._options.get("split") == "none")

    def least_frames(self, piece: str, share: float = 1) -> float:
        """Returns the number of frames below which the speech of a piece must have left text out."""
        words = "".join(filter(str.isalnum, SPEAKER.sub("", pauses.without_pauses(piece))))
        letters = splitting.spoken_length(words)
        if letters < _LEAST_GUARDED_LETTERS or not self._prompts.needs_text or "prefix_codes" in self._options:
            return 0
        wanted = (self._options.get("duration_frames") or math.inf) * share
        return min(letters / _MOST_LETTERS_PER_S / self._frame_s, wanted / _CAP_OVER_EXPECTED)

    def no_frames(self) -> np.ndarray:
        """Returns the frames of a silence, of which there are none."""
        return np.zeros((0, self._requests.num_codebooks), np.int32)

    def pause_s(self, piece: str) -> float:
        """Returns the silence between a piece and the next."""
        return self._prompts.pause_s(piece)

    def request(
        self, piece: str | LivePiece, share: float = 1, frames_left: float = math.inf, extra: Options | None = None
    ) -> PieceRequest:
        """Makes the request for the next piece, with its guards.

        `share` is the piece's part of its text, for dividing a wanted duration. `extra` is for this piece alone.
        """
        options: Options = {**self._options, "seed": (self.seed + self._count * _SEED_STRIDE) % 2**64}
        if self._first:  # The user spoke before the first piece only.
            options.update(Options(user_text=None, user_codes=None))
        options.update(extra or Options())
        if wanted := options.get("duration_frames"):
            options["duration_frames"] = wanted = max(round(wanted * share), 1)
        if isinstance(piece, LivePiece):
            unsplit = self._options.get("split") == "none"
            text = "a" * int(self._requests.context_rows if unsplit else LONGEST_PIECE * self._requests.piece_length)
        else:
            text = piece
        cap = max(self._cap(text), self._cap("") + _CAP_PER_WANTED_SECOND * (wanted or 0))
        # For a text of one piece, the user's own cap replaces ours.
        options["max_frames"] = int(frames_left if share == 1 and frames_left < math.inf else min(cap, frames_left))
        max_repeats = round((_LOOP_S + sum(pauses.pauses_s(text))) / self._frame_s)
        request = self._fitted(piece, options)
        # A live piece's length is not known yet, so it is taken to be half of a full one.
        likely = "a" * (self._requests.piece_length // 2) if isinstance(piece, LivePiece) and piece.is_open else None
        expected = max(self._cap(likely or _text_of(piece)) / _CAP_OVER_EXPECTED, wanted or 0)
        final_cap = self.final_cap(piece) if isinstance(piece, LivePiece) else None
        max_frames = min(request.talker.max_frames, final_cap or request.talker.max_frames)
        return request.with_talker(max_frames=max_frames, max_repeats=max_repeats, expected_frames=math.ceil(expected))

    def final_cap(self, piece: LivePiece) -> int | None:
        """Returns the cap of a live piece whose text is complete. No frame drawn before then can have passed it."""
        if piece.is_open or self.max_frames < math.inf:
            return None
        return int(max(self._cap(piece.text), self._cap("") + len(piece.later_ids)))

    def record_turn(
        self, text: str, result: GeneratorResult, request: PieceRequest | None = None, later_ids: Sequence[int] = ()
    ) -> None:
        """Stores a finished piece so that later prompts can continue from it."""
        self._count += 1
        turn = Turn(text, result.frames)
        if request and self._prompts.converses:
            turn = Turn(text, result.frames, request.rows[request.carried_rows :].copy(), later_ids, list(result.drawn))
        if len(turn.frames) and (fit := self._fit_as_reference(result, request)) > self._first_fit:
            self._first, self._first_fit = turn, fit
        # Speech that was cut off no longer matches its text.
        if len(turn.frames) and result.finish_reason == "stop":
            self._before.append(turn)
        elif not self._prompts.converses:
            self._before.clear()
        while sum(len(turn.rows) + len(turn.drawn) for turn in self._before) > self._prompts.rows_remembered:
            self._before.popleft()

    def discard_turn(self) -> None:
        """Forgets a try at a piece, so that the next has another seed."""
        self._count += 1

    def begin_utterance(self) -> None:
        """Starts a new utterance in the same voice. Only a model that converses keeps what was said."""
        if not self._prompts.converses:
            self._before.clear()

    def _cut(self, text: str) -> list[str]:
        if (split := self._options.get("split", "auto")) == "none":
            return [text]
        # A voice that states how much it can say has learnt from single sentences: it skips words in a run of them.
        by_sentence = split == "sentence" or len(text) > (self._requests.max_text_chars or math.inf)
        return self._prompts.pieces(text, self._requests.piece_length, by_sentence=by_sentence)

    def _cap(self, text: str) -> float:
        """Returns the number of frames past which the speech of a text has run away."""
        seconds = _CAP_S_PER_LETTER * splitting.spoken_length(text) + sum(pauses.pauses_s(text))
        return (self._prompts.least_cap_s + seconds) / self._frame_s

    def _fitted(self, piece: str | LivePiece, options: Options) -> PieceRequest:
        """Makes a request with as much of what came before as leaves room for the piece."""
        before = [] if self._requests.max_text_chars else list(self._before)
        # Of a cap that the user has raised, only what a text of this length could need counts.
        needed = min(options["max_frames"] or 0, self._cap("a" * int(LONGEST_PIECE * self._requests.piece_length)))
        while before:
            with contextlib.suppress(InputError):
                if (
                    request := self._requests.make(piece, self._voice(before), options, before)
                ).talker.max_frames >= needed:
                    return request
            del before[0]
        if self._prompts.needs_transcript and self._first and not clips_of(self._references):
            with contextlib.suppress(InputError):  # It is left out if there is no room for it.
                return self._requests.make(piece, [self._first.frames], {**options, "ref_text": self._first.text})
            return self._requests.make(piece, [], options)
        return self._requests.make(piece, self._voice([]), options)

    def _fit_as_reference(self, result: GeneratorResult, request: PieceRequest | None) -> int:
        """Ranks a piece as the reference of later ones, from 0 for one that cannot be that to 2.

        Where its text goes with it, one that dropped words keeps the voice only until a whole one has been spoken.
        """
        if not self._prompts.needs_transcript:
            return 2
        ran_away = result.looped or (request is not None and len(result.frames) >= request.talker.max_frames)
        if ran_away or len(result.frames) > self._requests.context_rows // 2:
            return 0
        return 2 if result.finish_reason == "stop" else 1

    def _voice(self, before: list[Turn]) -> SpeakerCodes:
        """Returns the references. With none a model picks a new speaker, so the first piece may stand in for one."""
        first = self._first
        if clips_of(self._references) or not self._prompts.clones_first_piece or first is None:
            return self._references
        most = min(round(_REFERENCE_S / self._frame_s), self._requests.context_rows // 4)
        return [] if any(turn is first for turn in before) else [first.frames[:most]]


def _text_of(piece: str | LivePiece) -> str:
    return piece if isinstance(piece, str) else piece.text
