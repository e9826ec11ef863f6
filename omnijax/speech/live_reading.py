"""Reads a text while it is still arriving, and holds back only what more text could change."""

import math

from omnijax.errors import InputError
from omnijax.speech.live_text import LivePiece, LiveText
from omnijax.speech.prompt import LivePromptBuilder
from omnijax.speech.reading import WORDLESS_S, Reader
from omnijax.text import pauses, splitting
from omnijax.text.markdown import CodeBlocks
from omnijax.text.pieces import Piece

_LONGEST_HELD = 600  # letters' worth of a sentence that has not ended
_CONTEXT_CHARS = 200


class LiveReading:
    """Turns arriving text into live pieces, and the pauses between them.

    Plain text passes at once. Text that is respelt passes a clause at a time, and normalised text a sentence at a time.
    """

    def __init__(self, reader: Reader, prompts: LivePromptBuilder, piece_length: float) -> None:
        self._reader, self._prompts, self._piece_length = reader, prompts, piece_length
        self._code = CodeBlocks() if reader.normalizes else None
        self._live: LiveText | None = None  # It begins at the first word, and again after each pause.
        self._held = self._before = ""
        self._marks: list[str] = []  # that no word has followed yet
        self._begun: list[LivePiece | Piece] = []
        self._pause_s = self._total_pause_s = 0.0
        self._length = 0  # of the open piece, if its text is rewritten
        self._is_blank, self._is_wordless = True, True

    def write(self, text: str) -> list[LivePiece | Piece]:
        """Adds text, and returns the pieces that it began. Every piece before the last is then closed."""
        self._is_blank = self._is_blank and not text.strip()
        text = self._held + (self._code.add(text) if self._code else text)
        if self._reader.rewrites:
            parts, self._held = splitting.finished_parts(text, _LONGEST_HELD, clauses=not self._reader.normalizes)
            if len(self._held) > 2 * _LONGEST_HELD:  # Only white space can make it so long.
                parts, self._held = [*parts, self._held], ""
        else:
            parts, self._held = [text[: (cut := pauses.unfinished_tag(text))]], text[cut:]
        return self._read(parts)

    def end(self) -> list[LivePiece | Piece]:
        """Closes the text, and returns its last pieces. If no piece was open, one is added to end it."""
        if self._is_blank:
            raise InputError("there is no text to speak", "text")
        begun = self._read([self._held + (self._code.flush() if self._code else "")])
        if self._live:
            self._live.end()
            return begun
        return [*begun, Piece.silence(WORDLESS_S if self._is_wordless and not self._total_pause_s else 0)]

    def _read(self, parts: list[str]) -> list[LivePiece | Piece]:
        self._begun = []
        for part in parts:
            if self._reader.rewrites:
                self._read_rewritten(part)
                continue
            start = 0
            for tag in pauses.TAG.finditer(part):
                self._say(part[start : tag.start()])
                self._pause(pauses.seconds_of(tag[0]))
                start = tag.end()
            self._say(part[start:])
        return self._begun

    def _read_rewritten(self, part: str) -> None:
        pieces = self._reader.pieces(part, self._cut, self._before, wordless_s=0)
        for piece in pieces:
            space = part[len(part.rstrip()) :] if piece is pieces[-1] else " "
            if piece:
                self._length += (length := splitting.spoken_length(piece))
                if self._live and self._length > self._piece_length:  # A written word never lies in two pieces.
                    self._close()
                    self._length = length
                self._say(piece + space)
                assert self._live
                self._live.piece.sources.append(Piece.of(piece, piece.written.strip() + space, piece.find_words))
            elif piece.pause_s:
                self._pause(piece.pause_s)
        self._before = (self._before + part)[-_CONTEXT_CHARS:]

    def _cut(self, run: str) -> list[str]:
        return splitting.pieces(run.strip(), int(min(self._piece_length, 3 * len(run))))

    def _say(self, text: str) -> None:
        if not self._live:
            self._marks.append(text)
            if not splitting.has_words(text):
                return
            text = "".join(self._marks)
            text, self._marks = text.lstrip() if self._total_pause_s else text, []
            length = math.inf if self._reader.rewrites else self._piece_length
            self._live = LiveText(self._prompts, self._reader.options, length)
            self._pause_s, self._is_wordless = 0, False
            self._begun.append(self._live.piece)
        self._begun += self._live.write(text)

    def _pause(self, seconds: float) -> None:
        self._pause_s, self._total_pause_s = (
            pauses.checked_pause(self._pause_s + seconds),
            self._total_pause_s + seconds,
        )
        pauses.check_total(self._total_pause_s)
        self._close()
        self._begun.append(Piece.silence(seconds))

    def _close(self) -> None:
        if self._live:
            self._live.end()
        self._live, self._marks, self._length = None, [], 0
