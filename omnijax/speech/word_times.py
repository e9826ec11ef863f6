"""Finds when each written word of a text is spoken, a piece at a time, while the speech goes on."""

import asyncio
import collections
import concurrent.futures
import contextlib
import itertools
import re
from collections.abc import Callable

import numpy as np

from omnijax.audio.formats import Layout
from omnijax.audio.reading import to_float
from omnijax.audio.resampling import Converter
from omnijax.errors import InputError
from omnijax.listening.listener import Aligner
from omnijax.listening.steps import Steps, start
from omnijax.listening.transcript import Word
from omnijax.listening.words import word_spans
from omnijax.speech.script import Spoken
from omnijax.text.pieces import Piece
from omnijax.text.scripts import WIDE

_MOST_WAITING = 32  # pieces. Each holds its audio until it has been aligned.
_UNSPACED = re.compile(f"[{WIDE}]{{2}}")


class WordTimer:
    """Is told a text's events, and has each piece aligned once it has ended. That work is done on another thread."""

    def __init__(self, aligner: Aligner, sample_rate: int) -> None:
        self._aligner, self._sample_rate = aligner, sample_rate
        self._chunks: list[np.ndarray] = []
        self._start = 0  # of the piece that is being spoken, in samples
        self._waiting = collections.deque[concurrent.futures.Future[list[Word]]]()
        self.words: list[Word] = []  # those that have been taken, timed for playing at the speed of 1
        self.on_ready: Callable[[], object] = lambda: None  # called on any thread when a piece has been aligned

    @property
    def is_idle(self) -> bool:
        """Tells whether the words of every piece that has ended have been taken."""
        return not self._waiting

    @property
    def is_far_behind(self) -> bool:
        """Tells whether the caller should wait for words before it brings more audio."""
        return len(self._waiting) >= _MOST_WAITING

    def add(self, event: np.ndarray | Spoken) -> None:
        """Takes the text's next event, and returns at once."""
        if isinstance(event, np.ndarray):
            return self._chunks.append(event)
        chunks, self._chunks, start_s = self._chunks, [], self._start / self._sample_rate
        self._start += sum(map(len, chunks))
        if chunks and not event.piece.is_silence:
            self._waiting.append(future := start(self._aligner.engine, self._timed(event.piece, chunks, start_s)))
            future.add_done_callback(lambda _: self.on_ready())

    def take(self, *, wait: bool = False) -> list[Word]:
        """Returns the words that are newly ready, in order. With `wait`, it waits for every piece that has ended."""
        known = len(self.words)
        while self._waiting and (wait or self._waiting[0].done()):
            self.words += self._waiting[0].result()
            self._waiting.popleft()
        return self.words[known:]

    async def next_ready(self) -> None:
        """Returns once `take` has something. A piece must be waiting."""
        await asyncio.wrap_future(self._waiting[0])

    def cancel(self) -> None:
        """Drops the pieces that wait."""
        while self._waiting:
            self._waiting.pop().cancel()

    def _timed(self, piece: Piece, chunks: list[np.ndarray], start_s: float) -> Steps[list[Word]]:
        listener, words, text, spans, language = self._aligner.listener, piece.words, "", [], None
        for word in words:
            text += " " * bool(text and not _UNSPACED.match(text[-1] + word.spoken)) + word.spoken
            spans.append((len(text) - len(word.spoken), len(text)))
        with contextlib.suppress(InputError):  # A language that the transcriber lacks is aligned as well as it can be.
            language = listener.language_code(self._aligner.language)
        audio = np.concatenate([to_float(chunk) for chunk in chunks])
        converter = Converter(Layout(self._sample_rate, audio.shape[1]), Layout(listener.sample_rate, 1), np.float32)
        times = yield from listener.align(converter.push(audio, last=True)[:, 0], text, spans, language)
        shared = (_shared_out(word.written, *each) for word, each in zip(words, times, strict=True))
        return [word.shifted(start_s) for word in itertools.chain.from_iterable(shared)]


def _shared_out(written: str, start_s: float, end_s: float) -> list[Word]:
    """Gives words that are read as one, like "5 kg", equal shares of their time."""
    spans = word_spans(written) or [(0, len(written))]
    starts = [0, *(start for start, _ in spans[1:]), len(written)]
    times = itertools.pairwise(np.linspace(start_s, end_s, len(starts)).tolist())
    parts = (written[start:end].strip() for start, end in itertools.pairwise(starts))
    return [Word(part, *each) for part, each in zip(parts, times, strict=True)]
