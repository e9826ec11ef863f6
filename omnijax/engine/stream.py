"""Tracks one request's progress through the stages of a chain. Plain data, used only on the engine's thread.

The host runs a step ahead, so the counts here include work whose result is not known yet. Every step reads every
running stream while the event loop waits for the GIL, so what is fixed is worked out once.
"""

import abc
import array
import itertools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from omnijax.engine.pipeline import Edge
from omnijax.engine.plan import GeneratorPlan, Plan, TransformPlan, pages_for
from omnijax.engine.request import FinishReason, GeneratorInput, GeneratorResult, Request, TransformInput

_NEVER = 2**30


class Stream:
    """Holds what the stages of one request share, and its progress in each of them."""

    def __init__(self, request: Request, plan: Plan, edges: Sequence[Edge] = (), submitted_at: float = 0) -> None:
        self.request, self.streamed, self.follows = request, request.streamed, request.follows
        self.submitted_at, self.waited_s = submitted_at, 0.0
        self.slot = -1
        self.closed = False
        self.spans_in_flight = 0
        self.dry_at = 0.0  # when a player that started on the first chunk runs out
        self.parked_at = math.inf
        self.prefixes_awaited = 0
        self.stages: dict[str, Progress] = {}
        self.generators: list[GeneratorProgress] = []
        for name, sizes in itertools.islice(plan.items(), len(request.inputs)):
            if isinstance(given := request.inputs.get(name), GeneratorInput) and isinstance(sizes, GeneratorPlan):
                self.generators.append(GeneratorProgress(self, name, given, sizes))
                self.stages[name] = self.generators[-1]
            elif isinstance(given, TransformInput) and isinstance(sizes, TransformPlan):
                self.stages[name] = TransformProgress(self, name, given, sizes)
        if not self.stages or self.stages.keys() != request.inputs.keys():
            raise ValueError(f"a request needs an input of the right kind for {', '.join(plan)}, or for the first few")
        for edge in edges:
            if edge.target in self.stages:
                self.stages[edge.source].connect(self.stages[edge.target], edge)
        self.head = next(iter(self.stages.values()))
        self.is_live = self.head.is_open  # whether its input arrives while it runs

    @property
    def parked(self) -> bool:
        """Tells whether its next step needs input that has not been appended."""
        return self.is_live and self.head.awaits_input

    def await_prefix(self) -> None:
        """Holds every stage at its start until `end_prefix`, so that what follows is cut alike on a hit and a miss."""
        self.prefixes_awaited += 1
        for progress in self.stages.values():
            progress.stop_at = 0

    def end_prefix(self) -> None:
        """Notes that one stage has its prefix, and lets the stream go on once all have."""
        self.prefixes_awaited -= 1
        if not self.prefixes_awaited:
            for progress in self.stages.values():
                progress.stop_at = _NEVER

    def unlink(self) -> None:
        """Breaks a closed stream's reference cycles once no step refers to it, so that its input is freed at once."""
        if not self.spans_in_flight:
            for progress in self.stages.values():
                del progress.stream, progress.source


class Progress(abc.ABC):
    """Tracks what one stage has been given for a stream, after the request itself: by `append`, or over an edge."""

    input: GeneratorInput | TransformInput

    def __init__(self, stream: Stream, stage: str, given: GeneratorInput | TransformInput) -> None:
        self.stream, self.stage, self.is_wanted = stream, stage, stage in stream.request.outputs
        self.source: GeneratorProgress | None = None
        self.items: list[np.ndarray] = []  # those that the host knows. Any after them lie in the edge.
        self.num_items = 0  # that the stage may take
        self.num_consumed: float = 0  # whose place in the edge may be written again
        self.is_open = given.is_open  # whether more may come
        self.prefix = b""  # the content of the shared rows or items, if the stage keeps prefixes
        self.stop_at = _NEVER  # the row or item at which it waits for a prefix, or for its memory

    @property
    @abc.abstractmethod
    def awaits_input(self) -> bool:
        """Tells whether it has used all its items, and more may come."""

    @property
    @abc.abstractmethod
    def is_done(self) -> bool:
        """Tells whether all its output has been handed out."""

    @property
    @abc.abstractmethod
    def has_read_prefix(self) -> bool:
        """Tells whether its shared rows or items have all gone to the device."""

    @abc.abstractmethod
    def connect(self, target: "Progress", edge: Edge) -> None:
        """Joins it to the next stage of its stream."""

    @abc.abstractmethod
    def skip_prefix(self) -> None:
        """Goes on after the shared rows or items, whose state its slot has been given."""

    @abc.abstractmethod
    def rewind(self) -> None:
        """Starts again from an empty slot. What has been handed out is made once more, and dropped."""

    def append(self, items: np.ndarray, *, last: bool) -> None:
        """Adds items from the host."""
        if self.source or not self.is_open or items.shape[1:] != self.input.items.shape[1:]:
            raise ValueError(f"{self.stage} has no open input that takes items {list(items.shape[1:])}")
        self.items += list(items)
        self.num_items, self.is_open = len(self.items), not last


class GeneratorProgress(Progress):
    """Tracks a stream's rows, pages and frames in one generator."""

    input: GeneratorInput

    def __init__(self, stream: Stream, stage: str, given: GeneratorInput, plan: GeneratorPlan) -> None:
        super().__init__(stream, stage, given)
        self.input, self.plan, self.settings = given, plan, given.packed_settings()
        if len(given.items):
            self.items, self.num_items = list(given.items), len(given.items)
        self.prompt_rows, self.max_frames = len(given.rows), given.max_frames
        self.max_rows = self.prompt_rows + given.max_frames + given.spare_steps - 1
        if not 0 < self.prompt_rows <= self.max_rows <= plan.context_rows:
            raise ValueError(f"the prompt and max_frames must fit into {plan.context_rows} rows")
        if not 0 <= given.shared < self.prompt_rows:
            raise ValueError("the last row of a prompt cannot be shared")
        if plan.kept:
            self.prefix = given.rows[: given.shared].astype(np.int32).tobytes()
        expected_rows = self.prompt_rows + (given.expected_frames or given.max_frames) + given.spare_steps
        self.expected_pages = pages_for(min(expected_rows, self.max_rows))
        self.pages = array.array("i")
        self.rows_queued = self.steps_replayed = 0
        self.drawn: list[np.ndarray] = []  # by every step
        self.frames: list[np.ndarray] = []  # those of them that count
        self.finish_reason: FinishReason | None = None
        self.target: Progress | None = None
        self.num_passed = 0  # frames that the host has seen and let through to the next stage
        self._capacity, self._via_host, self._runs_ahead = 0, False, False  # of the edge to the target
        self._repeats, self._distinct_frames = 0, set[bytes]()

    def connect(self, target: Progress, edge: Edge) -> None:
        """Makes this generator's frames the target's items."""
        if target.items or target.is_open:
            raise ValueError(f"{target.stage} takes its items from {self.stage}, and none from the host")
        self.target, target.source, target.is_open = target, self, True
        self._capacity, self._via_host = edge.capacity, edge.via_host
        # A transform may take a frame before the host has seen it, since its output is dropped if that was a stop.
        self._runs_ahead = isinstance(target, TransformProgress) and not edge.via_host

    @property
    def steps_queued(self) -> int:
        """Returns how many frames have been, or are about to be, drawn. It is not above 0 while the prompt goes on."""
        return self.rows_queued - self.prompt_rows + 1

    @property
    def awaits_input(self) -> bool:
        return self.is_open and self.steps_queued > self.num_items and not self.finish_reason

    @property
    def is_done(self) -> bool:
        return self.finish_reason is not None

    @property
    def has_read_prefix(self) -> bool:
        return self.rows_queued >= self.input.shared

    def skip_prefix(self) -> None:
        self.rows_queued = self.input.shared

    def can_step(self) -> bool:
        """Tells whether it has a row to read, and its edge has room for the frame."""
        if self.target:
            # A queued step of the target may not have read its frames yet, since it can run beside this stage.
            written = self.num_passed if self._via_host else self.rows_queued - self.prompt_rows + 1
            if written - self.target.num_consumed >= self._capacity:
                return False
        has_row = self.max_rows > self.rows_queued < self.stop_at
        return has_row and not self.finish_reason and not (self.is_open and self.awaits_input)

    def queue(self, end: int) -> None:
        """Notes that the rows up to `end` have gone to the device."""
        self.rows_queued = end
        if self._runs_ahead and self.target and (steps := end - self.prompt_rows + 1) > self.target.num_items:
            self.target.num_items = steps

    def take(self, frame: np.ndarray) -> bool:
        """Records what a step drew, passes it on, and finishes at a cap or a loop.

        Returns whether it counts as a frame of the result.
        """
        given, limit = self.input, self.plan.frame_limit
        self.num_consumed = steps_before = len(self.drawn)
        self.drawn.append(frame)
        is_cut_off, counts = self.prompt_rows + steps_before >= self.max_rows, False
        if limit is None or frame.max() < limit:
            self.num_passed += 1
            if not self._runs_ahead and self.target:
                self.target.num_items = self.num_passed
                if self._via_host:
                    self.target.items.append(frame)
            if counts := self.num_passed > given.unplayed:
                self.frames.append(frame)
                if given.max_repeats:
                    self._repeats = self._repeats + 1 if (key := frame.tobytes()) in self._distinct_frames else 0
                    self._distinct_frames.add(key)
        if is_cut_off or len(self.frames) >= self.max_frames or 0 < given.max_repeats <= self._repeats:
            self.finish("length")
        return counts

    def finish(self, reason: FinishReason) -> None:
        """Ends the generator, and closes the next stage's input at the frames that the host has seen."""
        self.finish_reason, self.num_consumed = reason, math.inf
        if self.target:
            self.target.num_items, self.target.is_open = self.num_passed, False

    def rewind(self) -> None:
        # A frame head's history comes only from drawing, so the steps are taken again one by one.
        self.rows_queued, self.steps_replayed = 0, len(self.drawn)
        if self.target and not self._via_host:
            self.target.items = list(self.drawn)

    def result(self) -> GeneratorResult:
        """Returns what a generator that has finished drew."""
        assert self.finish_reason
        frames = drawn = self._stacked(self.drawn)
        if len(self.frames) < len(drawn):
            frames = self._stacked(self.frames)
        return GeneratorResult(frames, self.finish_reason, drawn, 0 < self.input.max_repeats <= self._repeats)

    def _stacked(self, frames: list[np.ndarray]) -> np.ndarray:
        return np.array(frames, np.int32).reshape(-1, self.plan.frame_width)


class TransformProgress(Progress):
    """Tracks a stream's items in one transform. Its positions count the request's own items first."""

    input: TransformInput

    def __init__(self, stream: Stream, stage: str, given: TransformInput, plan: TransformPlan) -> None:
        super().__init__(stream, stage, given)
        self.input, self.plan, self.num_given, self.skipped = given, plan, len(given.items), given.skipped
        self.position = 0  # items queued for the device
        self._reader: Progress | None = None  # the generator that waits for its state
        self.delivered = given.skipped  # the position of the next output to hand out
        self.num_consumed = self.delivered - self.num_given
        if not 0 <= given.shared <= min(given.skipped, self.num_given):
            raise ValueError("only items whose output is skipped can be shared")
        if plan.kept and given.shared:
            self.prefix = given.items.dtype.str.encode() + given.items[: given.shared].tobytes()

    def connect(self, target: Progress, edge: Edge) -> None:
        """Holds a generator back until the host has seen this stage's last output, and so its state is complete."""
        if self.is_done or self.is_open or self.source or self.prefix or target.prefix:
            raise ValueError(
                f"{target.stage} reads the state of {self.stage}, which needs all its items and shares none"
            )
        self._reader, target.stop_at = target, 0

    @property
    def num_waiting(self) -> int:
        """Returns how many items the stage could take now. A primer of its own waits for something to play."""
        if self.stop_at != _NEVER:
            return self.stop_at - self.position
        total = self.num_given + self.num_items
        return total - self.position if total > self.skipped else 0

    @property
    def awaits_input(self) -> bool:
        return self.is_open and self.num_waiting <= 0

    @property
    def is_done(self) -> bool:
        return not self.is_open and self.delivered >= self.num_given + self.num_items

    @property
    def has_read_prefix(self) -> bool:
        return self.position >= self.input.shared

    def skip_prefix(self) -> None:
        self.position = self.input.shared

    def rewind(self) -> None:
        self.position = 0

    def take(self, position: int, output: np.ndarray) -> np.ndarray:
        """Returns the part of a step's output that is new, and whose input turned out to be real."""
        known = self.num_given + (self.source.num_passed if self.source else self.num_items)
        output = output[max(self.delivered - position, 0) : max(known - position, 0)]
        self.delivered += len(output)
        self.num_consumed += len(output)
        if self._reader and self.is_done:
            self._reader.stop_at = _NEVER
        return output


class Span(NamedTuple):
    """Describes one stream's share of a step: `length` rows or items from `position`."""

    progress: Any  # a `GeneratorProgress` or a `TransformProgress`, as the stage is
    position: int
    length: int

    @property
    def frame_index(self) -> int:
        """Returns the frame that a generator's span draws; it is negative while the prompt goes on."""
        return self.position + self.length - self.progress.prompt_rows
