"""Decides which step the device takes next, for which conversations. It is plain Python over plain data.

The unit that is due first picks the program, and every other that needs the same program goes along. A unit that is
being thought about has a head start. So units gather into waves that are heard, thought about and spoken together.
"""

import collections
import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from omnijax.duplex.call import Call, Phase, Work
from omnijax.duplex.context import DRAWN, Move, Read, most_unit_rows
from omnijax.duplex.delays import Delays
from omnijax.duplex.memory import TalkerPages, ThinkerPages
from omnijax.duplex.messages import Answer, Opened
from omnijax.duplex.model import Facts, Sounds, Vocoders
from omnijax.duplex.options import MAX_UNIT_TOKENS
from omnijax.duplex.plan import DuplexPlan, vocoders_for
from omnijax.duplex.turn import Turn
from omnijax.engine.request import Failed
from omnijax.errors import ContextError, OverloadedError
from omnijax.pallas_kernels import PAGE_ROWS

_HEAD_START_S = 0.15
_CHORES_S = 0.3  # A window's chores fall due this long after the unit that caused them.
_CHEAP_ROWS = 256  # What can wait fills a step up to this size, below which reading the weights takes most of its time.
_STALLED_S = 3  # A conversation that has sent nothing for so long gives up its turn to one that needs it.
_MASKED_AFTER_A_UNIT = 5  # A last unit that goes on may not end within so many codes of a whole unit.
_NO_SOUND = np.zeros(0, np.float32)
_DRAWN = np.array([DRAWN])


class Hear(NamedTuple):
    """Has the audio encoder take some units."""

    units: list[tuple[Call, Work]]


class Span(NamedTuple):
    """Holds one conversation's part of a step of the thinker. If it has `work`, it draws that unit's next token."""

    call: Call
    pages: np.ndarray
    read: Read
    work: Work | None = None
    draw: int = -1  # counted from the unit's first
    forced: int = 0


class Think(NamedTuple):
    """Has the thinker read rows, and draw tokens."""

    spans: list[Span]


class Talker(NamedTuple):
    """Holds one conversation's part of a step of the talker."""

    call: Call
    work: Work
    turn: Turn
    first_end: int  # how many codes must be drawn before it may stop


class Talk(NamedTuple):
    """Has the talker read units' words, and draw a whole unit of codes for each."""

    talkers: list[Talker]


class Shift(NamedTuple):
    """Has some rows of one conversation's cache moved."""

    pages: np.ndarray
    move: Move


class Sounding(NamedTuple):
    """Holds the units whose sound the vocoders are making."""

    units: list[tuple[Call, Work]]
    sounds: Sounds


Step = Hear | Think | Talk | Shift


class Scheduler:
    """Holds every conversation of one engine. Steps run in the order in which they are given out.

    A step must be sent to the device before the scheduler is called again, and none may follow a `Talk` until its
    result is in.
    """

    def __init__(self, plan: DuplexPlan, facts: Facts, vocoders: Vocoders | None) -> None:
        self._plan, self._facts, self._vocoders = plan, facts, vocoders
        self.pages, self.talker_pages = ThinkerPages(plan), TalkerPages(plan)
        self._usual_unit = most_unit_rows(facts) + facts.picture_rows  # for which a claim leaves room
        self._free_slots = list(range(plan.slots))[::-1]
        self.calls: list[Call] = []
        self.events: collections.deque[tuple[Call, Any]] = collections.deque()
        self.paced: int | None = None  # how many conversations the device has been timed to carry
        self.units = self.deferred_turns = 0
        self.delays = Delays()
        self._held: dict[Call, tuple[float, Work, np.ndarray]] = {}  # turns' first sounds, and when each may leave

    def start_pacing(self, capacity: int) -> None:
        """From now on admits at most that many conversations, and none while units are slow. The counts start again."""
        self.paced, self.delays = capacity, Delays()
        self.units = self.deferred_turns = 0

    def capacity(self, now: float) -> int:
        """Returns how many conversations may be open. Memory may still be short for one with a long window."""
        if self.paced is None:
            return self._plan.slots
        return min(self._plan.slots, self.paced, max(len(self.calls), 1) if self.delays.is_slow(now) else self.paced)

    def open(self, call: Call, now: float) -> None:
        """Admits a conversation, or raises."""
        context, options, plan = call.context, call.options, self._plan
        most = min(plan.context_pages, plan.pages - plan.lent_pages) * PAGE_ROWS
        mode, unit = options.sliding_window_mode, self._usual_unit
        rows = min(context.usual_rows(), most) if mode == "off" else context.usual_rows()
        if rows > most:
            param = "basic_window_high_tokens" if mode == "basic" else "context_max_units"
            raise ContextError(f"this window needs {rows:,} tokens, and at most {most:,} fit; lower {param}", param)
        if context.prompt_rows >= rows - unit:
            problem = f"the system prompt has {context.prompt_rows:,} tokens, and the window keeps {rows - unit:,}"
            raise ContextError(problem + "; shorten it, or raise basic_window_high_tokens", "instructions")
        has_room = len(self.calls) < self.capacity(now) and self._has_vocoders_for([*self.calls, call])
        if not (has_room and self.pages.claim(call.holding, rows)):
            problem = f"it cannot keep another conversation in real time beside its {len(self.calls)}"
            raise OverloadedError(f"the server is full: {problem}; try again later")
        context.fill(min(options.context_rows, rows - unit))
        call.slot, call.chores_due = self._free_slots.pop(), now + _CHORES_S
        self.calls.append(call)
        if call.voice and call.speaks and self._vocoders:
            self._vocoders.prime(call.voice.value)

    def interrupt(self, call: Call, now: float) -> None:
        """Has a conversation's waiting units and its next one listen, and answers the present one without sound."""
        call.yields_next = True
        for waiting in call.waiting:
            waiting.yields = True
        self._end_turn(call)
        if work := call.work:
            work.is_muted = True
            if work.phase is not Phase.THINKING:
                self._answer(call, work, _NO_SOUND, now)

    def close(self, call: Call, error: Exception) -> None:
        """Ends a conversation, unless it has ended."""
        if call.has_ended:
            return
        call.has_ended, call.work = True, None
        call.waiting.clear()
        self._held.pop(call, None)
        self.events.append((call, Failed(error)))
        if call.slot >= 0:
            self.calls.remove(call)
            self._free_slots.append(call.slot)
            self.pages.release(call.holding)
            self._end_turn(call)

    def next_step(self, now: float) -> Step | None:
        """Returns the step to queue now. It is None if there is none, or if that depends on a result to come."""
        hearing: list[tuple[float, Call]] = []
        thinking: list[tuple[float, Call]] = []
        talking: list[tuple[float, Call]] = []
        tidying: list[tuple[float, Call]] = []
        for call in self.calls[:]:
            if (work := call.work) and work.phase is Phase.THINKING:
                thinking.append((work.due - _HEAD_START_S, call))
                continue
            if work and work.phase is Phase.TALKING:
                talking.append((work.due, call))
            if call.context.chores:
                tidying.append((min(call.chores_due, call.waiting[0].due if call.waiting else math.inf), call))
            elif call.waiting and not work and self._can_begin(call):
                hearing.append((call.waiting[0].due, call))
        needs = [sorted(each, key=lambda pair: pair[0]) for each in (thinking, talking, hearing, tidying)]
        if not any(needs):
            return None
        first = min((each for each in needs if each), key=lambda each: each[0][0])
        thinkers, talkers, hearers, tidiers = ([call for _, call in each] for each in needs)
        if first is needs[1]:
            return self._talk(talkers)
        if first is needs[2]:
            return self._hear(hearers)
        if first is needs[3]:
            tidiers[0].chores_due = max(tidiers[0].chores_due, now)  # A long prompt takes turns with the units.
            if isinstance(tidiers[0].context.chores[0], Move):
                return self._shift(tidiers[0])
        elif not any(call.work and call.is_worth_a_step(call.work) for call in thinkers):
            return None
        return self._think(thinkers, tidiers, now)

    def on_result(self, step: Step, result: np.ndarray, now: float) -> None:
        """Takes in what a step has drawn."""
        if isinstance(step, Think):
            for (call, _, _, work, _, _), token in zip(step.spans, result.tolist(), strict=False):
                if work and work is call.work and work.phase is Phase.THINKING:
                    self._on_token(call, work, token, now)
                elif not (call.has_opened or call.has_ended or call.context.chores):
                    call.has_opened = True
                    self.events.append((call, Opened()))
        elif isinstance(step, Talk):
            for (call, work, turn, _), codes in zip(step.talkers, result.tolist(), strict=False):
                if work is call.work:
                    self._on_codes(call, work, turn, codes, now)

    def launch_sounds(self) -> Sounding | None:
        """Gives the vocoders every unit that has its codes. It must not be called again before `on_sounds`."""
        units, turns = [], []
        for call in self.calls:
            if (work := call.work) and work.phase is Phase.SOUNDING and call.turn and (turn := call.turn.vocoder):
                turn.feed(np.array(work.codes, np.int32), last=work.is_last)
                units.append((call, work))
                turns.append(turn)
                if work.is_last:
                    call.turn.vocoder = None
        return Sounding(units, self._vocoders.launch(turns)) if units and self._vocoders else None

    def on_sounds(self, sounding: Sounding, now: float) -> None:
        """Answers the units whose sound has been made, but holds back the first of a turn if it is too early."""
        for (call, work), samples in zip(sounding.units, sounding.sounds.result(), strict=True):
            if work is not call.work:
                continue
            self._note_ready(work, now)
            leads = call.turn is not None and call.turn.units == 1 and not work.is_last
            if leads and (leaves := work.arrived + self.delays.least_first_delay(len(self.calls), now)) > now:
                self._held[call] = leaves, work, samples
            else:
                self._answer(call, work, samples, now)

    def release_sounds(self, now: float) -> float:
        """Answers the units whose sound has been held for long enough. Returns when the next will be, or infinity."""
        for call, (leaves, work, samples) in list(self._held.items()):
            if leaves <= now:
                self._answer(call, work, samples, now)
        return min((leaves for leaves, _, _ in self._held.values()), default=math.inf)

    def _has_vocoders_for(self, calls: list[Call]) -> bool:
        voices = [call.voice.digest for call in calls if call.voice and call.speaks]
        return vocoders_for(len(voices), len(set(voices))) <= self._plan.vocoders

    def _rows_after(self, call: Call) -> int:
        """Returns how many rows a conversation may have by the end of its next unit."""
        frames = call.waiting[0].push.frames
        return call.context.rows + most_unit_rows(self._facts) + (len(frames.ids) if frames else 0)

    def _can_begin(self, call: Call) -> bool:
        """Tells whether there are pages for a conversation's next unit. If there never will be, it is ended."""
        rows, most = self._rows_after(call), self._plan.context_pages * PAGE_ROWS
        if call.options.sliding_window_mode == "off":
            most = call.holding.claimed_rows
        if rows > most:
            problem = f"the conversation has reached the {most:,} tokens that the model can take"
            self.close(call, ContextError(f"{problem}; with a lower window it would go on", "sliding_window_mode"))
            return False
        return self.pages.can_lend(call.holding, rows)

    def _hear(self, calls: list[Call]) -> Hear:
        units = []
        for call in calls:
            rows = self._rows_after(call)
            if call.options.sliding_window_mode == "context":  # Frames make its units longer, if there is room.
                self.pages.claim(call.holding, min(rows + self._usual_unit, self._plan.context_pages * PAGE_ROWS))
            if self.pages.can_lend(call.holding, rows):
                self.pages.lend(call.holding, rows)
                work = call.work = call.waiting.popleft()
                work.phase, work.input_rows = Phase.THINKING, call.context.open_unit(work.push.frames)
                units.append((call, work))
        return Hear(units)

    def _think(self, thinkers: list[Call], tidiers: list[Call], now: float) -> Think:
        spans: list[Span] = []
        rows, most = 0, self._plan.rows[-1]
        # Single rows go first, since each saves its unit a whole step.
        for call in [*sorted(thinkers, key=lambda call: bool(call.context.chores)), *tidiers]:
            work = call.work if call in thinkers else None
            room = (most if work and work.due <= now else min(most, _CHEAP_ROWS)) - rows
            if room > 0 and len(spans) < self._plan.segments and (span := self._span(call, work, room)):
                spans.append(span)
                rows += len(span.read.ids)
        return Think(spans)

    def _span(self, call: Call, work: Work | None, room: int) -> Span | None:
        chores, pages = call.context.chores, call.holding.pages
        if not chores:
            assert work
            if work.draws >= MAX_UNIT_TOKENS:
                return None
            read = Read(call.context.rows + work.draws - 1, _DRAWN)
        elif isinstance(chore := chores[0], Read):
            read, rest = chore.split(room)
            self._replace_chore(call, rest if len(rest.ids) else None)
        else:
            return None
        if not work or chores:
            return Span(call, pages, read)
        span = Span(call, pages, read, work, work.draws, call.forced(work))
        work.draws += 1
        return span

    def _shift(self, call: Call) -> Shift:
        whole, pages = call.context.chores[0], call.holding.pages
        assert isinstance(whole, Move)
        move, rest = whole.split(min(whole.rows, self._plan.moved_rows))
        self._replace_chore(call, rest if rest.rows else None)
        return Shift(pages, move)

    def _replace_chore(self, call: Call, rest: Read | Move | None) -> None:
        call.context.chores.popleft()
        if rest:
            call.context.chores.appendleft(rest)
        elif not (call.context.chores or (call.work and call.work.phase is Phase.THINKING)):
            self.pages.give_back(call.holding)

    def _talk(self, calls: list[Call]) -> Talk:
        talkers = []
        for call in calls[: self._plan.talkers]:
            work, turn = call.work, call.turn
            assert work
            assert turn
            may_end = (work.is_last or turn.units == 1) and not work.push.script
            first_end = _MASKED_AFTER_A_UNIT * bool(work.codes) if may_end else self._facts.unit_codes
            talkers.append(Talker(call, work, turn, first_end))
        self.talker_pages.make_room([each.turn for each in talkers], self._turns())
        ends = np.cumsum([len(each.turn.unread) for each in talkers])
        return Talk(talkers[: np.count_nonzero(ends <= self._plan.talker_rows)])

    def _turns(self) -> Iterator[Turn]:
        return (call.turn for call in self.calls if call.turn)

    def _on_token(self, call: Call, work: Work, token: int, now: float) -> None:
        controls = self._facts.controls
        begins_turn = not work.tokens and token != controls.listen and call.speaks and not (call.turn or work.is_muted)
        if begins_turn and not self._begin_turn(call, work, now):
            token, work.yields, self.deferred_turns = controls.listen, True, self.deferred_turns + 1
        work.tokens.append(token)
        if token not in controls.terminators:
            return
        call.end_thinking(work, call.holding.claimed_rows - self._usual_unit)
        work.phase, call.chores_due = Phase.TALKING, work.due + _CHORES_S
        if not call.context.chores:
            self.pages.give_back(call.holding)
        if work.listens or not call.turn:
            self._answer(call, work, _NO_SOUND, now)
        else:
            call.turn.open_unit(call.talker_rows(work), keeps_codes=work.options.talker_penalty_spans_turn)

    def _begin_turn(self, call: Call, work: Work, now: float) -> bool:
        """Gives a conversation a talker and a vocoder, and returns whether there were any."""
        vocoder, seed = None, (call.options.seed + work.index) % 2**64
        stalled = [x for x in self.calls if x.turn and not (x.work or x.waiting) and x.last_due < now - _STALLED_S]
        while call.voice and self._vocoders:
            if vocoder := self._vocoders.begin(call.voice.value, seed, pad=call.options.pad_units):
                break
            if not stalled:
                return False
            self._end_turn(stalled.pop())
        call.turn = Turn(vocoder, self._facts)
        return True

    def _end_turn(self, call: Call) -> None:
        if turn := call.turn:
            call.turn = None
            self.talker_pages.restart(turn)
            if turn.vocoder and self._vocoders:
                self._vocoders.end(turn.vocoder)

    def _on_codes(self, call: Call, work: Work, turn: Turn, drawn: list[int], now: float) -> None:
        end_code, unit_codes = self._facts.end_code, self._facts.unit_codes
        most = work.options.last_unit_codes if work.is_last and not work.push.script else unit_codes
        codes = (drawn[: drawn.index(end_code)] if end_code in drawn else drawn)[: most - len(work.codes)]
        work.codes += codes
        turn.add_codes(codes, goes_on=(goes_on := len(codes) == unit_codes and len(work.codes) < most))
        if goes_on:
            return
        work.phase = Phase.SOUNDING
        if not turn.vocoder:
            self._answer(call, work, _NO_SOUND, now)

    def _note_ready(self, work: Work, now: float) -> None:
        if work.phase is not Phase.READY and work.due == work.arrived:
            self.delays.note(now - work.arrived, now)
        work.phase = Phase.READY

    def _answer(self, call: Call, work: Work, samples: np.ndarray, now: float) -> None:
        self._note_ready(work, now)
        self._held.pop(call, None)
        call.work = None
        call.fix_due(now)
        if work.listens or work.is_last:
            self._end_turn(call)
        if call.pcm16:
            samples = (np.clip(samples, -1, 1) * 32767).astype(np.int16)
        codes, rows = np.array(work.codes, np.int32), call.context.rows
        answer = Answer(work.listens, work.is_last, work.tokens, work.spoken, codes, samples, work.input_rows, rows)
        self.events.append((call, answer))
        self.units += 1
