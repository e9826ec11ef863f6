"""Tokenises text while it is still arriving. What the talker is given never depends on when the text came."""

import dataclasses

from omnijax.options import Options
from omnijax.speech.prompt import LivePromptBuilder, encode
from omnijax.text import splitting
from omnijax.text.pieces import Piece

LONGEST_PIECE = 1.5
"""In piece lengths: a piece that is this long ends even within a sentence."""

_SENTENCE_ENDS = frozenset(".!?。！？…")


@dataclasses.dataclass(eq=False)
class LivePiece:
    """Holds one prompt's worth of a text that is arriving. It can begin once `first_ids` is known."""

    parts: list[str] = dataclasses.field(default_factory=list)
    first_ids: list[int] | None = None  # They go into the prompt.
    later_ids: list[int] = dataclasses.field(default_factory=list)  # one for each step after it
    is_open: bool = True  # whether more text may join it
    sources: list[Piece] = dataclasses.field(default_factory=list)  # the sentences in it, if they were rewritten

    @property
    def text(self) -> str:
        """Returns its text so far."""
        return "".join(self.parts)

    def finished(self) -> Piece:
        """Returns its whole text, together with what the user wrote."""
        if not (sources := self.sources):
            return Piece.as_written(self.text)
        written = "".join(source.written for source in sources)
        return Piece.of(self.text, written, lambda: [word for source in sources for word in source.words])


class LiveText:
    """Cuts arriving text into one piece after another. Each character is looked at a bounded number of times."""

    def __init__(self, prompts: LivePromptBuilder, options: Options, piece_length: float) -> None:
        self._prompts, self._options, self._piece_length = prompts, options, piece_length
        self._uncut: list[str] = []  # text with no place to cut it, apart from its last characters
        self._tail = ""
        self._begin_piece()

    def write(self, text: str) -> list[LivePiece]:
        """Adds text, and returns the pieces that it began. Every piece before the last is then closed."""
        parts, rest = self._prompts.cut(self._tail + text)
        if parts:
            parts[0], self._uncut = "".join([*self._uncut, parts[0]]), []
        self._uncut.append(rest[: -self._prompts.cut_context])
        self._tail, begun = rest[-self._prompts.cut_context :], []
        for part in parts:
            if self._is_full() and splitting.has_words(part):
                self._close_piece()
                self._begin_piece()
                begun.append(self.piece)
            self._add(part)
            if self.piece.first_ids is None and len(self._early_ids) >= self._prompts.lead:
                self.piece.later_ids += self._early_ids[self._prompts.lead :]
                self.piece.first_ids = self._early_ids[: self._prompts.lead]
        return begun

    def end(self) -> None:
        """Closes the last piece. If it has not begun, all its tokens go into its prompt."""
        self._add("".join([*self._uncut, self._tail]))
        self._close_piece()

    def _begin_piece(self) -> None:
        self.piece, self._early_ids = LivePiece(), list[int]()
        self._length, self._last_character = 0, ""

    def _add(self, part: str) -> None:
        self.piece.parts.append(part)
        self._length += splitting.spoken_length(part)
        self._last_character = part.rstrip()[-1:] or self._last_character
        ids = encode(self._prompts.tokenizer, part, self._options)
        (self._early_ids if self.piece.first_ids is None else self.piece.later_ids).extend(ids)

    def _close_piece(self) -> None:
        if self.piece.first_ids is None:
            self.piece.first_ids = self._early_ids
        self.piece.is_open = False

    def _is_full(self) -> bool:
        lengths = self._length / self._piece_length
        return lengths >= LONGEST_PIECE or (lengths >= 1 and self._last_character in _SENTENCE_ENDS)
