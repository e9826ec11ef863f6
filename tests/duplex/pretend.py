"""A pretend device with a pretend clock. Its caches hold symbols, so that a test can read what each pass saw."""

import collections
import dataclasses
import heapq
import itertools
import math

import numpy as np

from omnijax.duplex.call import ANY_WORD, FREE, Call
from omnijax.duplex.context import DRAWN
from omnijax.duplex.messages import VECTOR, Answer, Opening, Push, Rows, Voice
from omnijax.duplex.model import Controls, Facts
from omnijax.duplex.options import DuplexOptions
from omnijax.duplex.plan import DuplexPlan
from omnijax.duplex.scheduler import Hear, Scheduler, Shift, Talk, Think
from omnijax.engine.request import Failed

CONTROLS = Controls(*range(900, 908))
UNIT, UNIT_END, LISTEN, SPEAK, _, TURN_END, CHUNK_END, _ = CONTROLS
FACTS = Facts(
    controls=CONTROLS,
    wordless=frozenset(CONTROLS),
    earlier=(800, 801),
    unit_samples=1,
    unit_vectors=10,
    picture_rows=66,
    max_rows=40960,
    num_tokens=1000,
    penalised_tokens=512,
    unit_codes=25,
    penalised_codes=16,
    talker_rows=4096,
    talker_start=700,
    end_code=6561,
)
PLAN = DuplexPlan(
    slots=64,
    pages=64 * 65 + 12,
    lent_pages=12,
    context_pages=640,
    vocoders=65,
    talker_pages=800,
    turn_pages=64,
    hearers=(16,),
    rows=(512,),
    segments=64,
    talkers=16,
    talker_rows=384,
    moved_rows=512,
)
PREFIX, SUFFIX = [1, 2, 3], [4, 5]
HEARD_IDS = list(range(-3, -13, -1))


def frames(pictures):
    return Rows(np.full(66 * pictures, VECTOR), np.zeros((66 * pictures, 1), np.float32)) if pictures else None


class _Turn:
    def feed(self, codes, last=False):
        self.samples, self.last = np.array(codes, np.float32), last


class Vocoders:
    """A turn's sound is its codes."""

    def __init__(self, slots):
        self.slots, self.turns = slots, set()

    def prime(self, voice):
        pass

    def begin(self, voice, seed, pad=False):
        if len(self.turns) + 1 < self.slots:
            self.turns.add(turn := _Turn())
            return turn
        return None

    def end(self, turn):
        self.turns.remove(turn)

    def launch(self, turns):
        self.turns -= {turn for turn in turns if turn.last}
        return collections.namedtuple("Sounds", "result")([turn.samples for turn in turns].copy)


class World:
    """Runs a scheduler as the loop does. Steps take about as long as a large model's on a GPU."""

    def __init__(self, *, checks=True, **plan):
        self.plan, self.now, self._checks = dataclasses.replace(PLAN, **plan), 0.0, checks
        self.vocoders = Vocoders(self.plan.vocoders)
        self.scheduler = Scheduler(self.plan, FACTS, self.vocoders)
        self.steps, self.seen, self.talked = [], collections.defaultdict(list), collections.defaultdict(list)
        self.answers, self.delays = collections.defaultdict(list), collections.defaultdict(list)
        self.errors, self._sent, self._says = {}, collections.defaultdict(collections.deque), {}
        self._cache, self._talker_cache, self._token = {}, {}, {}
        self._agenda, self._numbers, self._release_at = [], itertools.count(), None
        self._queued, self._sounding, self._free_at = collections.deque(), None, 0.0

    def open(self, voice=b"one", **options):
        opening = Opening(DuplexOptions(**options), Rows(np.array(PREFIX)), Rows(np.array(SUFFIX)), Voice(voice, None))
        self.scheduler.open(call := Call(opening, FACTS, None), self.now)
        self._says[call] = []
        return call

    def at(self, time, action):
        heapq.heappush(self._agenda, (time, next(self._numbers), action))

    def push(self, call, time, says=(LISTEN,), pictures=0, **more):
        """Sends a unit at that time, for which the pretend model would draw `says`."""

        def send():
            self._says[call].append(says)
            self._sent[call].append(self.now)
            call.push(Push(np.zeros(1), frames(pictures), **more), self.now)

        self.at(time, send)

    def run(self):
        self._queue()
        while self._agenda:
            time, _, action = heapq.heappop(self._agenda)
            self.now = max(self.now, time)
            action()
            if not (self._agenda and self._agenda[0][0] <= self.now):
                self._queue()

    def _queue(self):
        scheduler = self.scheduler
        if self._release_at != (release_at := scheduler.release_sounds(self.now)) < math.inf:
            self._release_at = release_at
            self.at(release_at, lambda: None)
        if not self._sounding and (sounding := scheduler.launch_sounds()):
            self._sounding = sounding
            self.at(self.now + 0.025 + 0.002 * len(sounding.units), self._sound)
        while len(self._queued) < 2 and not (self._queued and isinstance(self._queued[-1][0], Talk)):
            if (step := scheduler.next_step(self.now)) is None:
                break
            self.steps.append(step)
            seconds, result = {Hear: self._hear, Think: self._think, Talk: self._talk, Shift: self._shift}[type(step)](
                step
            )
            self._queued.append((step, np.array(result)))
            self._free_at = max(self._free_at, self.now) + seconds
            self.at(self._free_at, lambda: scheduler.on_result(*self._queued.popleft(), self.now))
        while scheduler.events:
            call, event = scheduler.events.popleft()
            if isinstance(event, Answer):
                self.answers[call].append(event)
                self.delays[call].append(self.now - self._sent[call].popleft())
            elif isinstance(event, Failed):
                self.errors[call] = event.error

    def _sound(self):
        sounding, self._sounding = self._sounding, None
        self.scheduler.on_sounds(sounding, self.now)

    def _hear(self, step):
        return 0.002 + 0.0002 * len(step.units), []

    def _think(self, step):
        tokens, rows = [], sum(len(span.read.ids) for span in step.spans)
        assert 0 < rows <= self.plan.rows[-1]
        assert len({span.call for span in step.spans}) == len(step.spans) <= self.plan.segments
        for call, pages, read, work, draw, forced in step.spans:
            assert np.count_nonzero(read.ids == VECTOR) == (0 if read.vectors is None else len(read.vectors))
            if self._checks:
                for position, symbol in enumerate(read.ids.tolist(), read.position):
                    self._cache[_place(pages, position)] = (
                        call,
                        position,
                        self._token[call] if symbol == DRAWN else symbol,
                    )
                held = [self._cache[_place(pages, position)] for position in range(read.position + len(read.ids))]
                assert [row[:2] for row in held] == [(call, position) for position in range(len(held))]
                if draw == 0:
                    self.seen[call].append([row[2] for row in held])
            if work and (draw == 0 or self._token[call] not in CONTROLS.terminators):
                free = self._says[call][work.index][draw] if forced == FREE else None
                self._token[call] = {FREE: free, ANY_WORD: 10}.get(forced, forced)
            tokens.append(self._token.get(call, 0))
        return max(0.006, 0.00003 * rows) + 0.0002 * len(step.spans), tokens

    def _talk(self, step):
        assert 0 < sum(len(each.turn.unread) for each in step.talkers) <= self.plan.talker_rows
        drawn = []
        for call, work, turn, _ in step.talkers:
            drawn.append([(25 * work.index + len(work.codes) + index) % 6000 for index in range(25)])
            if self._checks:
                for position, symbol in enumerate([row.id for row in turn.unread] + drawn[-1], turn.position):
                    self._talker_cache[_place(turn.pages, position)] = turn, symbol
                held = [self._talker_cache[_place(turn.pages, at)] for at in range(turn.position + len(turn.unread))]
                assert all(owner is turn for owner, _ in held)
                self.talked[call].append([symbol for _, symbol in held])
        return 0.017, drawn

    def _shift(self, step):
        source, target, count = step.move
        assert count <= self.plan.moved_rows
        if self._checks:
            rows = [self._cache[_place(step.pages, source + index)] for index in range(count)]
            for index, (call, position, symbol) in enumerate(rows):
                self._cache[_place(step.pages, target + index)] = call, position + target - source, symbol
        return 0.0005, []


def _place(pages, position):
    return int(pages[position // 64]), position % 64
