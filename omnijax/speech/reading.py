"""Turns what a user wrote into what a model is given: respelt, normalised, cleaned, and cut at its pauses."""

import functools
import re
from collections.abc import Callable, Iterable, Iterator

from omnijax.errors import InputError
from omnijax.options import Options
from omnijax.speech.prompt import PromptBuilder
from omnijax.text import markdown, pauses
from omnijax.text.languages import language_name
from omnijax.text.pieces import SPEAKER, Piece, has_speech, letter_spans, widened, words_of
from omnijax.text.pronunciations import Pronunciations
from omnijax.text.rewriting import Edit, Rewritten

WORDLESS_S = 0.25
"""The silence for a text that has nothing to say. Some formats and players cannot do with no samples."""

# A respelling or a tag is kept from the later rules as one private-use character.
_FIRST_STAND_IN, _STAND_IN = 0xF0000, re.compile("[\U000f0000-\U0010ffff]")
_MOST_STAND_INS = 0x20000
_MOST_GROWTH, _FREE_GROWTH_CHARS = 4, 100_000  # of a text, by its respellings


class Reader:
    """Reads texts as one request's options and its model ask. With no options and no tags, most models get the text."""

    def __init__(self, prompts: PromptBuilder, options: Options) -> None:
        self._prompts, normalize = prompts, options.get("normalize")
        self.normalizes, self._cleans = bool(normalize), normalize is not False
        self.spells_numbers = self.normalizes or (self._cleans and prompts.spells_numbers)
        table = options.get("pronunciations")
        self._table = table if table is None or isinstance(table, Pronunciations) else Pronunciations(table)
        self.rewrites = self.spells_numbers or bool(self._table)
        self.options = prompts.cleaned_options(options) if self._cleans else options

    def spells(self, text: str) -> bool:
        """Tells whether a text goes through the rules for numbers, which take a second to load."""
        return self.normalizes or (self.spells_numbers and bool(re.search(r"\d", text)))

    def pieces(
        self, text: str, cut: Callable[[str], list[str]], before: str = "", wordless_s: float = WORDLESS_S
    ) -> list[Piece]:
        """Returns the prompts and the pauses of a text. `cut` cuts the text between two pauses into prompts."""
        if not (self._prompts.needs_text or has_speech(text)):
            return [Piece.as_written(text)]
        pieces: list[Piece] = []
        places: list[tuple[int, Rewritten, tuple[int, int]]] = []  # of each prompt: its index, run and span there
        for run in self._runs(text, before):
            if not isinstance(run, Rewritten):
                pieces.append(Piece.silence(run))
                continue
            parts = cut(run.text)
            spans = (
                letter_spans(run.text, parts) if len(parts) > 1 or len(run.text) < len(text) else [(0, len(run.text))]
            )
            for part, span in zip(parts, spans, strict=True):
                if has_speech(part := self._prompts.cleaned_piece(part) if self._cleans else part):
                    places.append((len(pieces), run, span))
                    pieces.append(Piece(part))
                elif seconds := sum(pauses.pauses_s(part)):
                    pieces.append(Piece.silence(seconds))
        spans = [(0, len(text))] if len(pieces) == 1 else widened(text, [run.source(*span) for _, run, span in places])
        for (index, run, span), (start, end) in zip(places, spans, strict=False):
            written = pauses.without_pauses(text[start:end]).strip()
            pieces[index] = Piece.of(pieces[index], written, functools.partial(words_of, text, (start, end), run, span))
        return pieces or [Piece.silence(wordless_s)]

    def _runs(self, text: str, before: str) -> list[Rewritten | float]:
        """Returns what is to be said, in runs that have words, and the seconds of silence to be made between them."""
        spoken, runs, speaker = self.rewritten(text, before), list[Rewritten | float](), ""
        if self._cleans:
            self._prompts.mark_speakers(spoken)
        for run in self._split_at_pauses(spoken):
            if isinstance(run, Rewritten):
                if self._prompts.is_dialogue:
                    speaker = _carry_speaker(run, speaker)
                if self._cleans:
                    self._prompts.clean(run)
                if not has_speech(run.text):
                    continue
            elif runs and not isinstance(last := runs[-1], Rewritten):
                run = pauses.checked_pause(last + run)
                runs.pop()
            runs.append(run)
        return runs

    def rewritten(self, text: str, before: str = "") -> Rewritten:
        """Returns a text respelt and normalised, with its pauses as models know them. `before` is its context."""
        spoken = Rewritten(text)
        if self.rewrites:
            self._rewrite(spoken, before)
        if pauses.has_pause(spoken.text):
            pauses.check(spoken.text)
            spoken.sub(pauses.TAG, lambda tag: pauses.model_tag(tag[0]))
        return spoken

    def _rewrite(self, spoken: Rewritten, before: str) -> None:
        hidden: dict[str, int] = {}

        def hide(edits: Iterable[Edit]) -> Iterator[Edit]:
            for start, end, new in edits:
                if (index := hidden.setdefault(new, len(hidden))) < _MOST_STAND_INS:
                    yield start, end, chr(_FIRST_STAND_IN + index)

        for pattern in (_STAND_IN, pauses.TAG, *self._prompts.tags):
            spoken.edit(hide((*match.span(), match[0]) for match in pattern.finditer(spoken.text)))
        if self._table:
            spoken.edit(hide(_limited(self._table.edits(spoken.text), len(spoken.text))))
        if self.normalizes:
            markdown.drop_marks(spoken)
        if self.spells(spoken.text):
            from omnijax.text.numerals.spelling import spelling_edits  # Its patterns take a while to compile.

            spoken.edit(spelling_edits(spoken.text, self._language(), numerals_only=not self.normalizes, before=before))
        originals = list(hidden)
        spoken.sub(_STAND_IN, lambda match: originals[ord(match[0]) - _FIRST_STAND_IN])

    def _language(self) -> str | None:
        try:
            return language_name(self.options.get("language"))
        except InputError:  # In Python, any name may be given.
            return self.options["language"]

    def _split_at_pauses(self, spoken: Rewritten) -> Iterator[Rewritten | float]:
        if not pauses.has_pause(text := spoken.text) or (self._prompts.knows_pauses and has_speech(text)):
            yield spoken
            return
        start = 0
        for tag in (*pauses.TAG.finditer(text), None):
            (run := spoken.part(start, tag.start() if tag else len(text))).strip()
            yield run
            if tag:
                yield pauses.seconds_of(tag[0])
                start = tag.end()


def _carry_speaker(run: Rewritten, speaker: str) -> str:
    """Names the last speaker again at the start of a run that names none. Returns who speaks at its end."""
    if speaker and not SPEAKER.match(run.text):
        run.edit([(0, 0, f"{speaker} ")])
    return ["", *SPEAKER.findall(run.text)][-1]


def _limited(respellings: Iterable[Edit], length: int) -> Iterator[Edit]:
    room = _FREE_GROWTH_CHARS + _MOST_GROWTH * length
    for start, end, new in respellings:
        if (room := room - len(new) + end - start) < 0:
            raise InputError("the respellings would make the text over five times as long", "pronunciations")
        yield start, end, new
