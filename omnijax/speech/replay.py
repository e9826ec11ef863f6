"""Answers requests from a journal for as long as they are the ones that it holds, and from the engine after that.

A script is run from its start, and so comes to the state that it stopped in: the same voice, seeds and prompts.
"""

import collections
import hashlib

import numpy as np

from omnijax.audio.writing import to_int16
from omnijax.engine.client import EngineClient, Handle, Load
from omnijax.engine.request import Chunk, Event, Finished, GeneratorInput, Request, Sink, TransformInput
from omnijax.engine.stages import CODEC, TALKER
from omnijax.speech.journal import Journal, Outcome


class ReplayingEngine(EngineClient):
    """Stands between one script and its engine. All audio becomes int16, so kept and new speech are encoded alike."""

    def __init__(self, engine: EngineClient, journal: Journal) -> None:
        self.info, self._engine, self._journal = engine.info, engine.choose(), journal
        self._unsaved: collections.deque[Outcome] = collections.deque()

    def load(self) -> Load:
        return self._engine.load()

    def submit(self, request: Request, sink: Sink) -> Handle:
        assert self.info.audio
        digest, channels = request_digest(request), self.info.audio.channels
        if kept := self._journal.take(digest):
            if len(kept.audio):
                sink(Chunk(CODEC, kept.audio))
            sink(Finished({TALKER: kept.result}, 0))
            return _Ended()
        chunks = [np.zeros((0, channels), np.int16)]

        def note(event: Event) -> None:
            if isinstance(event, Chunk):
                event = event._replace(items=to_int16(event.items))
                chunks.append(event.items.reshape(-1, channels))
            elif isinstance(event, Finished):
                self._unsaved.append(Outcome(digest, event.results[TALKER], np.concatenate(chunks)))
                chunks.clear()
            sink(event)

        return self._engine.submit(request, note)

    def save(self, pieces: int) -> None:
        """Adds the requests that have finished to the journal. The engine's own thread must not wait for a disk."""
        while self._unsaved:
            self._journal.add(self._unsaved.popleft(), pieces)


class _Ended:
    """Stands for a request that was answered from the journal."""

    def append(self, stage: str, items: np.ndarray, *, last: bool = False, max_frames: int | None = None) -> None:
        pass

    def cancel(self) -> None:
        pass


def request_digest(request: Request) -> str:
    """Returns a hash of all that decides a request's speech. Journals hold it, so it must stay as it is."""
    talker, codec = request.inputs[TALKER], request.inputs[CODEC]
    assert isinstance(talker, GeneratorInput) and isinstance(codec, TransformInput)
    sampling = (talker.temperature, talker.top_k, talker.top_p, talker.repetition_penalty, talker.stop_temperature)
    limits = (talker.max_frames, talker.max_repeats, talker.repetition_window, talker.num_codebooks, talker.unplayed)
    arrays = (talker.rows, talker.items, codec.items)
    numbers = (int(talker.seed), *map(float, (*sampling, *limits, codec.skipped, *map(len, arrays))))
    return hashlib.sha256(repr(numbers).encode() + b"".join(a.astype("<i4").tobytes() for a in arrays)).hexdigest()
