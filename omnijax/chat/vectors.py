"""Has the encoders turn media into vectors, and keeps those of the media that were used last."""

import collections
import threading
from collections.abc import Sequence

import numpy as np

from omnijax.chat.model import Medium, Run
from omnijax.engine.client import EngineClient, run_to_end
from omnijax.engine.request import Request, RequestCancelledError, TransformInput
from omnijax.errors import InputError

KEPT_BYTES = 1 << 30


class MediaVectors:
    """Knows a medium by its content, so a conversation's later turns encode only what is new in them."""

    def __init__(self, kept_bytes: int = KEPT_BYTES) -> None:
        self._kept: collections.OrderedDict[bytes, np.ndarray] = collections.OrderedDict()  # last used last
        self._room, self._lock = kept_bytes, threading.Lock()
        self.num_encoded = 0  # media, since the start

    def of(self, runs: Sequence[Run], engine: EngineClient, abandoned: threading.Event | None) -> np.ndarray | None:
        """Returns the runs' vectors end to end, or None if there are no runs."""
        media = {run.medium.digest: run.medium for run in runs}
        with self._lock:  # All are taken first, or keeping a new one might drop another of this prompt.
            known = {digest: self._kept[digest] for digest in media if digest in self._kept}
        for digest, medium in media.items():
            if digest not in known:
                known[digest] = _encode(medium, engine, abandoned)
                self.num_encoded += 1
            self._keep(digest, known[digest])
        return np.concatenate([known[run.medium.digest][run.rows] for run in runs]) if runs else None

    def _keep(self, digest: bytes, vectors: np.ndarray) -> None:
        with self._lock:
            if digest not in self._kept:
                self._kept[digest], self._room = vectors, self._room - vectors.nbytes
            self._kept.move_to_end(digest)
            while self._room < 0:
                self._room += self._kept.popitem(last=False)[1].nbytes


def _encode(medium: Medium, engine: EngineClient, abandoned: threading.Event | None) -> np.ndarray:
    outputs = []
    for items in medium.requests():
        if abandoned and abandoned.is_set():
            raise RequestCancelledError("the request was cancelled")
        request = Request(inputs={medium.stage: TransformInput(items=items)}, outputs=(medium.stage,))
        outputs.append(np.concatenate(run_to_end(engine, request)[0]))
    vectors = np.array(medium.rows(outputs), np.float32)
    if not np.isfinite(vectors).all():  # They would spoil pages of the cache, and so the streams that get those next.
        raise InputError(f"{medium.name} cannot be encoded: its values are far out of range", medium.name)
    return vectors
