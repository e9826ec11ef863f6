import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from omnijax.duplex.messages import Script
from omnijax.duplex.scheduler import Talk, Think
from omnijax.errors import ContextError, OverloadedError
from tests.duplex.pretend import (
    CHUNK_END,
    FACTS,
    HEARD_IDS,
    LISTEN,
    PREFIX,
    SPEAK,
    SUFFIX,
    TURN_END,
    UNIT,
    UNIT_END,
    World,
)

SAYS, ENDS = (SPEAK, 11, 12, 13, 14, CHUNK_END), (SPEAK, 15, TURN_END, CHUNK_END)


def expected_views(options, units):
    """What the thinker should see as each unit's first token is drawn, by the plainest reading of the rules."""
    kept, words, views = [], [], []

    def cache():
        middle = [*FACTS.earlier, *words] if words else []
        return [*PREFIX, *middle, *SUFFIX, *(row for rows, _ in kept for row in rows)]

    for says, pictures in units:
        heard = [UNIT, *[-1] * (66 * pictures), *HEARD_IDS]
        views.append(cache() + heard)
        kept.append(([*heard, *says, UNIT_END], [token for token in says if token < 900]))
        if options["sliding_window_mode"] == "basic" and len(cache()) > options["basic_window_high_tokens"]:
            while kept and len(cache()) > options["basic_window_low_tokens"]:
                kept.pop(0)
        while options["sliding_window_mode"] == "context" and len(kept) > options["context_max_units"]:
            words = (words + kept.pop(0)[1])[::-1][: options["context_previous_max_tokens"]][::-1]
    return views


WORDS = st.lists(st.integers(10, 99), max_size=6)
SAYINGS = st.one_of(st.just((LISTEN,)), WORDS.map(lambda x: (SPEAK, *x, TURN_END, CHUNK_END)))
UNITS = st.lists(st.tuples(SAYINGS, st.sampled_from([0, 0, 0, 0, 1, 3])), min_size=4, max_size=9)
WINDOWS = st.fixed_dictionaries(
    {
        "sliding_window_mode": st.sampled_from(["basic", "context", "context", "off"]),
        "basic_window_high_tokens": st.integers(60, 200),
        "basic_window_low_tokens": st.integers(1, 59),
        "context_max_units": st.integers(1, 4),
        "context_previous_max_tokens": st.integers(0, 9),
    }
)


@given(st.lists(st.tuples(WINDOWS, UNITS, st.sampled_from([0, 0.01, 1])), min_size=1, max_size=3), st.booleans())
def test_every_unit_sees_its_own_window_whatever_the_company_and_the_steps_sizes(conversations, cramped):
    world = World(**({"rows": (17,), "segments": 2, "moved_rows": 5, "talkers": 2, "lent_pages": 5} if cramped else {}))
    calls = [world.open(**options) for options, _, _ in conversations]
    for call, (_, units, gap) in zip(calls, conversations, strict=True):
        for index, (says, pictures) in enumerate(units):
            world.push(call, index * gap, says, pictures)
    world.run()
    for call, (options, units, _) in zip(calls, conversations, strict=True):
        assert world.seen[call] == expected_views(options, units)
        assert [each.tokens for each in world.answers[call]] == [[*says, UNIT_END] for says, _ in units]
        world.scheduler.close(call, Exception())
    assert world.scheduler.pages.unclaimed == world.plan.pages - world.plan.lent_pages
    assert sorted(world.scheduler.talker_pages.free) == list(range(world.plan.talker_pages))
    assert not world.vocoders.turns


def load(world, count, seconds, pictures=0, **options):
    """Opens conversations with staggered clocks, each of which speaks for four units in every eight."""
    calls = [world.open(context_rows=4000, **options) for _ in range(count)]
    world.run()
    start, rng = world.now + 1, np.random.default_rng(0)
    for number, call in enumerate(calls):
        offset = rng.random()
        for index in range(seconds):
            phase = (index + number) % 8
            world.push(call, start + index + offset, pictures=pictures, script=Script(4 * (phase < 4), phase == 3))
    return calls, start


def worst(world, calls):
    return max(max(world.delays[call]) for call in calls)


def test_a_lone_unit_takes_no_step_that_it_does_not_need_and_the_host_runs_ahead():
    world = World()
    call = world.open()
    for index, says in enumerate([(LISTEN,), SAYS, SAYS]):
        world.push(call, 1 + index, says)
    world.run()
    assert [type(step).__name__[:2] for step in world.steps[1:]] == ["He", "Th", *2 * ["He", *6 * ["Th"], "Ta"]]
    last = [step.spans[0] for step in world.steps[-7:-1]]
    assert [span.draw for span in last] == list(range(6))
    assert world.answers[call][2].audio.tolist() == list(range(50, 75))


@pytest.mark.parametrize(("count", "pictures", "mode"), [(56, 0, "basic"), (40, 1, "basic"), (64, 0, "context")])
def test_conversations_on_their_own_clocks_share_steps_and_are_on_time(count, pictures, mode):
    world = World(checks=False)
    calls, _ = load(world, count, 12, pictures, sliding_window_mode=mode)
    del world.steps[:]
    world.run()
    assert worst(world, calls) < 0.3
    talks = [len(step.talkers) for step in world.steps if isinstance(step, Talk)]
    assert sum(talks) == sum(not each.listening for call in calls for each in world.answers[call]) > 1.25 * len(talks)


def needed_buffer(world, calls):
    """Returns how much later than its turn's first any sound came."""
    needed = 0
    for call in calls:
        first = None
        for answer, delay in zip(world.answers[call], world.delays[call], strict=True):
            first = None if answer.listening else first or delay
            needed = max(needed, delay - (first or delay))
    return needed


def test_a_busy_device_holds_a_turns_first_sound_so_that_the_later_ones_are_in_time(monkeypatch):
    def run():
        world = World(checks=False, rows=(64,))
        calls, _ = load(world, 40, 10, pictures=1)
        world.run()
        return needed_buffer(world, calls), worst(world, calls)

    held = run()
    monkeypatch.setattr("omnijax.duplex.delays._BUSY_CALLS", 100)
    at_once = run()
    assert held[0] < 0.06 < at_once[0]
    assert held[1] <= at_once[1]


@pytest.mark.parametrize("closes", [False, True])
def test_a_sound_that_is_held_is_dropped_with_its_turn(closes):
    world = World(checks=False)
    call, *_ = [world.open() for _ in range(16)]
    world.push(call, 1, SAYS)
    scheduler = world.scheduler
    world.at(1.15, lambda: scheduler.close(call, Exception()) if closes else scheduler.interrupt(call, world.now))
    world.run()
    assert [each.audio.size for each in world.answers[call]] == [0] * (not closes)
    assert not world.vocoders.turns


def test_a_flood_a_stall_a_long_prompt_and_a_vanishing_client_leave_the_others_on_time():
    world = World(checks=False, vocoders=20)
    flooder, staller, vanisher = world.open(), world.open(), world.open()
    calls, start = load(world, 30, 12)
    for _ in range(60):
        world.push(flooder, start, (SPEAK, *range(10, 28), CHUNK_END), pictures=11)
    for call in (staller, vanisher):
        world.push(call, start, SAYS)
    world.at(start + 0.02, lambda: world.scheduler.close(vanisher, Exception()))
    world.at(start + 2, lambda: world.open(basic_window_high_tokens=30000, context_rows=30000))
    world.run()
    assert worst(world, calls) < 0.35
    assert (len(world.answers[flooder]), world.answers[vanisher], world.scheduler.deferred_turns) == (60, [], 0)


def test_the_unit_that_is_due_first_goes_first_when_not_all_fit():
    world = World(talkers=1)
    calls = [world.open() for _ in range(3)]
    for call, time in zip(calls, (1.0002, 1.0001, 1), strict=True):
        world.push(call, time, SAYS)
    world.run()
    assert [step.talkers[0].call for step in world.steps if isinstance(step, Talk)] == calls[::-1]
    assert max(len(step.spans) for step in world.steps if isinstance(step, Think)) == 3


def test_a_turn_waits_for_a_vocoder_by_listening_and_takes_that_of_a_stalled_one():
    world = World(vocoders=2)
    first, second = world.open(), world.open()
    world.push(first, 0, SAYS)
    world.push(second, 1, SAYS)
    world.push(second, 5, SAYS)
    world.push(first, 6, SAYS)
    world.run()
    assert [each.listening for each in world.answers[second]] == [True, False]
    assert world.answers[first][1].tokens == [TURN_END, LISTEN, UNIT_END]
    assert world.scheduler.deferred_turns == 2


@pytest.mark.parametrize("after_s", [0.001, 0.02, 0.05, 0.07, 0.5])
def test_an_interruption_at_any_moment_frees_the_turn_and_keeps_what_was_said(after_s):
    world = World()
    call = world.open()
    for time in (1, 2, 3):
        world.push(call, time, SAYS)
    world.at(1 + after_s, lambda: world.scheduler.interrupt(call, world.now))
    world.at(1.9, lambda: world.talked.update(held=len(world.vocoders.turns)))
    world.run()
    first, second, third = world.answers[call]
    assert (bool(first.audio.size), world.talked["held"]) == (after_s == 0.5, 0)
    assert (second.tokens, third.audio.size) == ([TURN_END, LISTEN, UNIT_END], 25)
    assert world.seen[call][2] == [
        *world.seen[call][0],
        *SAYS,
        UNIT_END,
        UNIT,
        *HEARD_IDS,
        *second.tokens,
        UNIT,
        *HEARD_IDS,
    ]
    assert world.talked[call][-1] == [*SAYS[1:-1], FACTS.talker_start]


@pytest.mark.parametrize("plan", [{"turn_pages": 3}, {"talker_pages": 5}])
def test_a_talker_without_room_starts_again_from_the_unit_before(plan):
    world = World(**plan)
    calls = [world.open(), world.open()]
    for call in calls:
        for index in range(20):
            world.push(call, index, (SPEAK, 10 + index, CHUNK_END))
    world.run()
    for call in calls:
        whole, restarts = [], 0
        for index, (rows, answer) in enumerate(zip(world.talked[call], world.answers[call], strict=True)):
            whole += [10 + index, FACTS.talker_start]
            assert rows == whole[-len(rows) :]
            assert len(rows) % 27 == 2
            assert min(len(whole), 29) <= len(rows) <= 3 * 64
            restarts += index > 1 and len(rows) == 29
            whole += answer.codes.tolist()
        assert restarts >= 2


def test_a_last_unit_may_go_on_to_finish_its_sentence():
    world = World()
    world.push(call := world.open(last_unit_codes=103), 0, ENDS)
    world.run()
    assert world.answers[call][0].codes.tolist() == list(range(103))
    assert [step.talkers[0].first_end for step in world.steps if isinstance(step, Talk)] == [0, 5, 5, 5, 5]
    assert world.talked[call][-1] == [15, TURN_END, FACTS.talker_start, *range(100)]


@pytest.mark.parametrize(
    ("plan", "voices", "admitted"),
    [({"slots": 3}, 1, 3), ({"pages": 12 + 65 * 4 + 64}, 1, 4), ({"vocoders": 4}, 1, 6), ({"vocoders": 4}, 9, 4)],
)
def test_a_conversation_is_admitted_only_with_all_the_memory_that_it_needs(plan, voices, admitted):
    world = World(**plan)
    calls = [world.open(bytes([number % voices])) for number in range(admitted)]
    with pytest.raises(OverloadedError, match=f"beside its {admitted}"):
        world.open(bytes([admitted % voices]))
    world.scheduler.close(calls[0], Exception())
    world.open(bytes([0]))


def test_no_conversation_is_admitted_past_the_pace_or_while_units_are_slow():
    world = World(checks=False, rows=(16,))
    world.scheduler.start_pacing(40)
    _, start = load(world, 39, 4, pictures=2, basic_window_high_tokens=100, basic_window_low_tokens=50)
    capacities = []
    world.at(start + 4, lambda: capacities.append(world.scheduler.capacity(world.now)))
    world.run()
    world.now += 6
    assert (capacities, world.scheduler.delays.late_units > 0) == ([39], True)
    world.open()
    with pytest.raises(OverloadedError):
        world.open()


def test_a_window_that_cannot_be_kept_is_refused_and_no_window_ends_at_the_limit():
    world = World(context_pages=3)
    with pytest.raises(ContextError, match="lower basic_window_high_tokens"):
        world.open()
    with pytest.raises(ContextError, match="system prompt has 5 tokens"):
        world.open(basic_window_high_tokens=5, basic_window_low_tokens=2)
    call, other = (
        world.open(sliding_window_mode="off"),
        world.open(basic_window_high_tokens=90, basic_window_low_tokens=50),
    )
    for index in range(20):
        world.push(other, index)
    for index in range(13):
        world.push(call, index)
    world.run()
    assert (len(world.answers[call]), len(world.answers[other])) == (12, 20)
    assert "192 tokens" in str(world.errors[call])


def test_frames_lengthen_a_context_window_only_while_memory_is_spare():
    world = World(pages=12 + 40, checks=False)
    call = world.open(sliding_window_mode="context")
    for index in range(40):
        world.push(call, index, pictures=2)
    world.run()
    assert 35 * 64 < world.answers[call][-1].cache_rows <= 40 * 64


def test_context_windows_that_are_short_of_memory_stay_on_time_with_frames():
    world = World(pages=12 + 30 * 23, lent_pages=2, checks=False)
    calls, _ = load(world, 30, 24, pictures=1, sliding_window_mode="context")
    world.run()
    assert worst(world, calls) < 0.3
