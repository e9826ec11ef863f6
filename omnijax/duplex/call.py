"""Holds one conversation inside the engine, and the rules by which its units go. It is plain Python."""

import collections
import dataclasses
import enum
import math
from collections.abc import Callable
from typing import Any

from omnijax.duplex.context import Context
from omnijax.duplex.memory import Holding
from omnijax.duplex.messages import Opening, Push
from omnijax.duplex.model import Facts
from omnijax.duplex.options import MAX_UNIT_TOKENS, DuplexOptions
from omnijax.duplex.turn import TalkerRow, Turn

FREE, ANY_WORD = -1, -2
"""In place of the token that a step is forced to give: none, or whichever word it draws."""

# A conversation that sends units faster than this has them fall due later, by up to the second figure.
_LEAST_GAP_S, _MOST_DELAY_S = 0.8, 1.0


class Phase(enum.Enum):
    """Says what a unit needs next."""

    HEARING = enum.auto()
    THINKING = enum.auto()
    TALKING = enum.auto()
    SOUNDING = enum.auto()
    READY = enum.auto()


@dataclasses.dataclass(eq=False)
class Work:
    """Holds a unit on its way from its input to its sound."""

    push: Push
    index: int
    arrived: float
    due: float  # by which units are served
    options: DuplexOptions
    yields: bool  # It ends the model's turn, and listens.
    phase: Phase = Phase.HEARING
    is_muted: bool = False
    input_rows: int = 0
    draws: int = 0  # of tokens, that have been queued
    tokens: list[int] = dataclasses.field(default_factory=list)
    spoken: list[int] = dataclasses.field(default_factory=list)
    codes: list[int] = dataclasses.field(default_factory=list)
    listens: bool = False
    is_last: bool = False  # of its turn

    @property
    def must_listen(self) -> bool:
        """Tells whether the model has no say."""
        return self.yields or self.index < self.options.force_listen_count


class Call:
    """Holds a conversation. Its units go one at a time, and each starts once the window's chores have been done."""

    def __init__(self, opening: Opening, facts: Facts, sink: Callable[[Any], None]) -> None:
        self.options, self.voice, self.pcm16, self.sink = opening.options, opening.voice, opening.pcm16, sink
        self.context, self.holding, self._facts = Context(opening, facts), Holding(), facts
        self.speaks = opening.options.speak and facts.talker_rows > 0
        self.slot = -1  # while it has none
        self.has_opened = self.has_ended = self.yields_next = False
        self.is_closed = False  # by its owner, which the scheduler may not have heard yet
        self.waiting: collections.deque[Work] = collections.deque()
        self.work: Work | None = None
        self.turn: Turn | None = None
        self.in_turn = bool(opening.options.initial_user_text)  # as the thinker sees it
        self.chores_due = self.last_due = -math.inf
        self._pushed = self._usual_tokens = 0

    def push(self, push: Push, now: float) -> None:
        """Queues a unit."""
        yields = push.force_listen or self.yields_next or (push.script is not None and not push.script.words)
        self.waiting.append(Work(push, self._pushed, now, math.inf, self.options, yields))
        self._pushed, self.yields_next = self._pushed + 1, False
        self.fix_due(now)

    def fix_due(self, now: float) -> None:
        """Settles when the next unit is due, once no other is ahead of it. So a backlog outranks nobody."""
        if self.waiting and not self.work and (work := self.waiting[0]).due == math.inf:
            work.due = self.last_due = max(work.arrived, min(self.last_due + _LEAST_GAP_S, now + _MOST_DELAY_S))

    def forced(self, work: Work) -> int:
        """Returns the token that a unit's next draw must give."""
        controls, script = self._facts.controls, work.push.script
        if work.must_listen:
            return controls.listen
        if script:
            tokens = [controls.speak, *[ANY_WORD] * script.words, *[controls.turn_end] * script.ends_turn]
            return tokens[work.draws] if work.draws < len(tokens) else controls.chunk_end
        return controls.chunk_end if work.draws >= work.options.max_unit_tokens - 1 else FREE

    def is_worth_a_step(self, work: Work) -> bool:
        """Tells whether a unit that is thinking has rows to read, or is likely to need one more token.

        A token that is on its way may end the unit, and a step for nothing would hold up its sound. So the host runs
        ahead only while the unit is shorter than the last that spoke.
        """
        if work.draws == len(work.tokens):
            return True
        return (self.in_turn or bool(work.tokens)) and not work.must_listen and work.draws < self._usual_tokens

    def end_thinking(self, work: Work, room: int) -> None:
        """Closes a unit whose last token is a terminator, and applies the window."""
        controls, num_read = self._facts.controls, len(work.tokens) - 1
        work.listens, work.spoken = work.tokens == [controls.listen], work.tokens[1:-1]
        if work.listens and work.yields and self.in_turn:
            work.tokens.insert(0, controls.turn_end)
        if len(work.tokens) > 1:
            self.in_turn = work.tokens[-2] != controls.turn_end
        if not work.listens:
            work.is_last = num_read > 0 and not self.in_turn
            self._usual_tokens = self._usual_tokens if work.is_last else len(work.tokens)
        work.tokens.append(controls.unit_end)
        self.context.close_unit(work.tokens, num_read, work.spoken, room)

    def first_output(self, work: Work) -> int:
        """Returns where on the device the thinker's outputs of a unit begin. Those of the unit before it are kept."""
        return (2 * self.slot + work.index % 2) * MAX_UNIT_TOKENS

    def talker_rows(self, work: Work) -> list[TalkerRow]:
        """Returns a unit's spoken tokens. Each goes with the output that chose the token after it."""
        return [TalkerRow(token, place) for place, token in enumerate(work.spoken, self.first_output(work) + 2)]
