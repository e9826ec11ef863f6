"""Decides which streams' windows go into a transform's next step."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from omnijax.engine.plan import WindowPlan
from omnijax.engine.stream import Span, Stream, WindowProgress

if TYPE_CHECKING:
    from omnijax.engine.policies import Round

_BUSY_STREAMS = 24
# A stream that is not playing ranks with a player that has this much sound left.
_NEWCOMER_LEAD_S, _BACKGROUND_LEAD_S = 0.15, 1.0


class WindowPolicy:
    """Keeps one step under way, so that the generators never wait for it and windows gather meanwhile.

    A window costs much arithmetic, so a step is never padded: those that do not fill a bucket go into the next.
    """

    def __init__(self, plan: WindowPlan) -> None:
        self._plan, self._under_way = plan, list[tuple[Stream, WindowProgress]]()

    def next_step(self, running: Sequence[Any], this: "Round") -> list[Span]:
        """Returns a window for each of the streams that need one most, and counts them as queued. There may be none."""
        if any(not stream.closed and each.delivered < each.promised for stream, each in self._under_way):
            return []

        def due_at(progress: WindowProgress) -> float:
            if not progress.stream.streamed:
                return this.now + _BACKGROUND_LEAD_S
            return progress.stream.dry_at if progress.stream.is_playing else this.now + _NEWCOMER_LEAD_S

        # The first sound is short. On a busy device it would end before the next window's items had come.
        head_start = 2 * self._plan.max_chunk + self._plan.overlap.ahead if len(running) >= _BUSY_STREAMS else 0
        begun = (each for each in running if each.position or each.num_items > head_start or not each.is_open)
        ready = sorted((each for each in begun if each.num_waiting > 0), key=due_at)
        chosen = ready[: max((size for size in self._plan.buckets if size <= len(ready)), default=len(ready))]
        self._under_way = [(each.stream, each) for each in chosen]
        return [each.queue_window() for each in chosen]
