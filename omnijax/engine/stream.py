"""One request's progress through the engine. Plain data."""

import array
import dataclasses
from typing import NamedTuple

import numpy as np

from omnijax.engine.request import FinishReason, Request, Sink


@dataclasses.dataclass(eq=False)
class Stream:
    """One request's progress. Only `cancel` may be called from another thread.

    Every step reads every running stream while the event loop waits for the GIL, so what is fixed is worked out once.
    """

    request: Request
    sink: Sink
    streamed: bool  # someone is listening, so the first chunks are short
    follows: bool = False  # it goes on from speech that is playing, so it is first in the queue and never refused
    speed: float = 1  # at which it is played
    playable_codes: int | None = None  # for a talker that is not steady: the size of its codebooks
    submitted_at: float = 0.0
    waited_s: float = 0.0
    cancelled: bool = False
    closed: bool = False
    slot: int = -1
    pages: array.array = dataclasses.field(default_factory=lambda: array.array("i"))
    rows_queued: int = 0
    frames_queued: int = 0  # that the codec may take: if the talker is steady, even before the host has seen them
    frames: list[np.ndarray] = dataclasses.field(default_factory=list)
    drawn: list[np.ndarray] = dataclasses.field(default_factory=list)  # played or not, unless the talker is steady
    distinct_frames: set[bytes] = dataclasses.field(default_factory=set)
    repeats: int = 0  # how many of the last frames had been drawn before
    finish_reason: FinishReason | None = None
    codec_position: int = 0  # frames queued for the codec, the primer included
    frames_delivered: int = 0
    dry_at: float = 0.0  # when a player that started on the first chunk runs out

    def __post_init__(self) -> None:
        request = self.request
        self.primer, self.steady, self.feed = request.primer, self.playable_codes is None, request.feed
        self.prompt_rows, self.max_steps = len(request.rows), request.max_frames + request.spare_steps
        self.max_rows = self.prompt_rows + self.max_steps - 1
        self.settings = request.packed_settings()

    def cancel(self) -> None:
        """Frees the stream's slot within a step. An event already on its way may still arrive."""
        self.cancelled = True

    @property
    def frames_waiting(self) -> int:
        """Frames that the codec could take now."""
        return len(self.primer) + self.frames_queued - self.codec_position

    @property
    def steps_queued(self) -> int:
        """How many times the frame head has been, or is about to be, run. Not above 0 while the prompt goes on."""
        return self.rows_queued - self.prompt_rows + 1

    @property
    def max_frames(self) -> float:
        """The most that it may play."""
        return min(self.request.max_frames, self.feed.max_frames) if self.feed else self.request.max_frames

    @property
    def parked(self) -> bool:
        """Whether its next step needs text that has not come."""
        return self.feed is not None and self.feed.is_open and self.steps_queued > len(self.feed.ids)

    @property
    def loops(self) -> bool:
        """Whether it has drawn nothing new for too long."""
        return 0 < self.request.max_repeats <= self.repeats

    def take(self, frame: np.ndarray) -> None:
        """Takes what a step drew."""
        if self.playable_codes is not None:
            self.drawn.append(frame)
            if frame.max() >= self.playable_codes:
                return
            if len(self.primer) < len(self.request.primer) + self.request.unplayed:
                self.primer = np.vstack([self.primer, frame])
                return
            self.frames_queued += 1
        self.frames.append(frame)
        if self.request.max_repeats:
            self.repeats = self.repeats + 1 if (key := frame.tobytes()) in self.distinct_frames else 0
            self.distinct_frames.add(key)


class Span(NamedTuple):
    """One stream's share of a step: `length` rows or frames from `position`."""

    stream: Stream
    position: int
    length: int

    @property
    def frame_index(self) -> int:
        """The frame that a talker span draws; negative while the prompt goes on."""
        return self.position + self.length - self.stream.prompt_rows
