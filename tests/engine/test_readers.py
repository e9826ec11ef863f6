"""A generator that reads another's pages, a transform over windows, given vectors and the cache of turns."""

import dataclasses
import functools
import hashlib
import queue

import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from hypothesis import given
from hypothesis import strategies as st

from omnijax.backend.cuda.graphs import CaptureError
from omnijax.engine.client import run_to_end
from omnijax.engine.local import LocalEngine
from omnijax.engine.pipeline import Chunking, Edge, GeneratorStage, Overlap, Pipeline, WindowStage
from omnijax.engine.plan import GeneratorPlan, WindowPlan
from omnijax.engine.request import HAS_VECTOR, Chunk, Failed, Mark, Request, TransformInput
from omnijax.engine.scheduler import Scheduler
from omnijax.engine.stream import Stream
from omnijax.models.interfaces import Drawn
from omnijax.pallas_kernels import PAGE_ROWS
from omnijax.pallas_kernels.packing import locate_rows
from tests.engine.toy import MODULUS, generator_input

CHUNK, OVERLAP, AFTER_THE_END = 4, Overlap(past=3, ahead=2, lag=1), 500


def _summed(pages, values, rows):
    """Stores a value for each row, and returns the pages with the sum of each segment's stream so far."""
    where, segments = locate_rows(rows.segments, len(values)), rows.segments
    page = jnp.where(where.valid, rows.page_table[where.segment, where.position // PAGE_ROWS], len(pages))
    pages = pages.at[page, where.position % PAGE_ROWS].set(values, mode="drop")
    own = pages[rows.page_table].reshape(len(segments.slot), -1)
    is_real = jnp.arange(own.shape[1]) < (segments.position + segments.length)[:, None]
    return pages, (jnp.sum(own, axis=1, where=is_real) % MODULUS)[:, None]


class Source(GeneratorStage):
    """Draws the sum of its rows, each an id or a vector of one number. It stops at the step `top_k`."""

    row_width, frame_width, max_rows, vector_width, rewinds = 2, 1, 512, 1, True

    def init_state(self, plan):
        return jnp.zeros((plan.pages, PAGE_ROWS), jnp.int32)

    def step(self, state, rows, sampling):
        values = jnp.where(rows.ids[:, 1] == HAS_VECTOR, rows.vectors[:, 0].astype(jnp.int32), rows.ids[:, 0])
        state, frame = _summed(state, values, rows)
        return state, Drawn(jnp.pad(frame, ((0, 0), (0, 1))), frame, sampling.frame_index == sampling.top_k)


class Reader(Source):
    """Draws the sum of the source's rows as far as it has come, and of a constant for each step beyond them."""

    vector_width = 0

    def step(self, state, rows, sampling):
        where = locate_rows(rows.segments, len(rows.ids))
        read = rows.memory[
            rows.source.page_table[where.segment, where.position // PAGE_ROWS], where.position % PAGE_ROWS
        ]
        state, frame = _summed(
            state, jnp.where(where.position < rows.source.num_rows[where.segment], read, AFTER_THE_END), rows
        )
        return state, Drawn(jnp.zeros((len(frame), 2), jnp.int32), frame, sampling.frame_index < -1)


class Echo(WindowStage):
    """Gives each item plus its stream's setting, from its place in the window."""

    chunking, overlap, item_shape, item_s, num_settings = Chunking(CHUNK), OVERLAP, (1,), 0.02, 1

    def init_state(self, plan):
        return None

    def step(self, state, items, segments):
        first = OVERLAP.past - jnp.minimum(segments.position, OVERLAP.lag)
        places = first[:, None] + jnp.arange(OVERLAP.lag + CHUNK + OVERLAP.ahead)
        taken = items[jnp.arange(len(items))[:, None], places]
        return state, taken + segments.settings[:, :, None].astype(jnp.int32)


class OpenedEcho(Echo):
    """Also adds what its slot was opened with, which is the stream's opening times a weight."""

    def __init__(self):
        self.weight = nnx.Param(jnp.int32(1))

    def init_state(self, plan):
        return jnp.zeros(plan.slots, jnp.int32)

    def empty_openings(self):
        return [self.opening_inputs(0)]

    def opening_inputs(self, opening):
        return np.array([opening], np.int32)

    def open(self, state, inputs, slot):
        return state.at[slot].set(jnp.where(inputs > 0, inputs * self.weight[...], state[slot]))

    def step(self, state, items, segments):
        return state, super().step(state, items, segments)[1] + state[segments.slot, None, None]


def plan_for(slots=3, pages=14, buckets=(64,)):
    sizes = {"slots": slots, "buckets": buckets, "pages": pages, "context_pages": 8, "kept": 2, "rewinds": True}
    return {
        "source": GeneratorPlan(**sizes),
        "reader": GeneratorPlan(**sizes, source_pages=8),
        "echo": WindowPlan(slots=slots, buckets=(1, 2), max_chunk=CHUNK, overlap=OVERLAP, item_s=0.02),
    }


EDGES = [Edge("source", "reader"), Edge("reader", "echo", 12, via_host=True)]


@pytest.fixture(scope="module")
def engine():
    return LocalEngine(Pipeline({"source": Source(), "reader": Reader(), "echo": Echo()}, EDGES), plan_for())


def request_for(values, thoughts, frames, marks=(), is_open=False, stages=3, **fields):
    """Odd values are given as vectors."""
    rows = np.array([[0, HAS_VECTOR] if value % 2 else [value, 0] for value in values])
    vectors = np.array([[value] for value in values if value % 2], np.float32).reshape(-1, 1)
    marks = tuple(Mark(rows, hashlib.sha256(repr(values[:rows]).encode()).digest()) for rows in marks)
    inputs = {
        "source": generator_input(rows, 40, thoughts, vectors=vectors, marks=marks),
        "reader": generator_input(np.zeros((len(rows) + 1, 2), int), frames, marks=marks, is_open=is_open),
        "echo": TransformInput(items=np.zeros((0, 1), np.int32), settings=np.uint32(frames).tobytes()),
    }
    return Request(inputs=dict(list(inputs.items())[:stages]), outputs=("source", "echo"), **fields)


def expected(values, thoughts, frames):
    read = list(values)
    for _ in range(thoughts):
        read.append(sum(read) % MODULUS)
    sums = np.cumsum([*read, *[AFTER_THE_END] * frames])[len(values) :][: frames * bool(thoughts)]
    return read[len(values) :], (sums % MODULUS + frames).tolist()


def results(inbox):
    output = {"source": [], "echo": []}
    while isinstance(event := inbox.get(timeout=120), Chunk):
        output[event.stage] += event.items[:, 0].tolist()
    assert not isinstance(event, Failed), event
    return (output["source"], output["echo"]), event


def started(engine, request):
    inbox = queue.SimpleQueue()
    return inbox, engine.submit(request, inbox.put)


_CASE = st.tuples(st.integers(0, 2), st.integers(1, 200), st.integers(0, 12), st.integers(1, 30), st.booleans())


@given(st.lists(_CASE, min_size=1, max_size=8))
def test_streams_that_share_beginnings_and_too_few_pages_get_what_each_would_alone(engine, cases):
    running = []
    for topic, length, thoughts, frames, streamed in cases:
        values = [(7 * row + topic * (row >= 64)) % 100 for row in range(length)]
        marks = [rows for rows in (10, 64, 100, 128, 190) if rows < length]
        inbox, _ = started(engine, request_for(values, thoughts, frames, marks, streamed=streamed))
        running.append((inbox, expected(values, thoughts, frames)))
    for inbox, wanted in running:
        assert results(inbox)[0] == wanted
    load = engine.load()
    assert (load.running, load.free_pages) == (0, load.pages)


def test_a_prompt_starts_at_the_longest_mark_that_an_earlier_one_had(engine):
    def reused(values, marks):
        output, finished = results(started(engine, request_for(values, 3, 5, marks))[0])
        assert output == expected(values, 3, 5)
        return [each.rows_reused for each in finished.results.values()]

    first = list(range(300, 400))
    assert reused(first, [20, 98]) == [0, 0]
    assert reused(first + 50 * [3], [20, 98, 148]) == [98, 98]
    assert reused(first[:20] + 9 * [4], [20, 28]) == [20, 20]
    assert reused(first + 60 * [3], [20, 98, 148, 158]) == [148, 148]


def test_an_open_reader_takes_only_the_frames_that_it_is_allowed(engine):
    inbox, handle = started(engine, request_for([2, 3], 9, 10, is_open=True))
    while len(inbox.get(timeout=120).items):  # An empty chunk ends the source's.
        pass
    assert inbox.empty()
    handle.append("reader", np.zeros((4, 1)), last=True)
    assert results(inbox)[0][1] == expected([2, 3], 4, 10)[1]


def test_a_cancelled_stream_frees_the_pages_of_both_generators(engine):
    inbox, handle = started(engine, request_for([2, 3], 2, 10, is_open=True))
    while len(inbox.get(timeout=120).items):
        pass
    assert engine.load().pages - engine.load().free_pages == 2  # The source has ended, and its page is held.
    handle.cancel()
    assert isinstance(inbox.get(timeout=120), Failed)
    assert engine.load().free_pages == engine.load().pages


def test_a_request_may_leave_the_reader_out(engine):
    _, finished = run_to_end(engine, request_for([2, 3], 4, 10, stages=1))
    assert finished.results["source"].frames[:, 0].tolist() == expected([2, 3], 4, 10)[0]


def test_too_few_vectors_are_refused(engine):
    request = request_for([1, 3], 4, 10)
    request.inputs["source"].rows[:] = 0
    with pytest.raises(ValueError, match="wrong shape"):
        engine.submit(request, print)


@pytest.mark.parametrize(
    ("plain", "captured"), [(None, {"source", "reader", "echo"}), ("echo", {"source", "reader"}), ("reader", {"echo"})]
)
def test_a_reader_is_captured_with_its_source_and_waits_for_it(plain, captured, monkeypatch):
    """A pretend graph runs its program plainly, on the state that it was captured with."""
    echo = OpenedEcho()
    engine = LocalEngine(Pipeline({"source": Source(), "reader": Reader(), "echo": echo}, EDGES), plan_for())
    device = engine.loops[0].device
    device._to_capture = list(device.stages)

    def capture(name, graphs, state, batch):
        if name == plain:
            raise CaptureError("a loop that the device decides")
        return state

    def replay(name, graphs, batch, after):
        assert after is (device.graphs["source"] if name == "reader" else None)
        state, result = device.programs[name](device._state(name), batch)
        device._keep_state(name, state)
        return result

    def replay_update(name, update, graphs, inputs):
        assert graphs._stream_owner is device.graphs[name]
        part, _ = update.program(getattr(device.states[name], update.part), inputs)
        device.states[name] = device.states[name]._replace(**{update.part: part})

    for name, program in device.programs.items():
        replays = {each.program: functools.partial(replay_update, name, each) for each in device.updates[name] if each}
        for each, run in (replays | {program: functools.partial(replay, name)}).items():
            monkeypatch.setattr(each, "capture", functools.partial(capture, name))
            monkeypatch.setattr(each, "replay", run)
    engine.warm_up()
    request, (thoughts, sound) = request_for([1, 2, 3], 5, 9, [2]), expected([1, 2, 3], 5, 9)
    request.inputs["echo"] = dataclasses.replace(request.inputs["echo"], opening=100)
    for weight in (1, 1, 2):  # A slot that was opened with the old weights is opened again.
        if weight != echo.weight[...]:
            engine.change_weights(functools.partial(echo.weight.set_value, jnp.int32(weight)))
        assert set(device.graphs) == captured
        assert results(started(engine, request)[0])[0] == (thoughts, [each + 100 * weight for each in sound])


def _rounds(scheduler, count, now=0.0):
    """Runs rounds on no device, and returns the rows of each stage's steps."""
    rows = {name: [] for name in ("source", "reader", "echo")}
    for _ in range(count):
        scheduler.start_round(now)
        for name, spans in list(scheduler.plan_steps(now)):
            rows[name].append(sum(span.length for span in spans))
            for span in spans:
                if name == "echo":
                    scheduler.on_output(span, np.zeros((span.length, 1)), now)
                else:
                    scheduler.on_frame(span, np.zeros(1), span.frame_index == span.progress.input.top_k >= 0)
    return rows


@pytest.mark.parametrize(("now", "largest"), [(0.0, 256), (-10.0, 500)])
def test_a_long_prompt_goes_in_short_steps_only_while_a_player_is_near_to_running_dry(now, largest):
    scheduler = Scheduler(plan := plan_for(pages=40, buckets=(16, 256, 512)))
    scheduler.enqueue(Stream(request_for([2], 2, 100), plan, EDGES))
    assert _rounds(scheduler, 12)["echo"]
    scheduler.enqueue(Stream(request_for([2] * 470, 2, 10), plan, EDGES))
    assert _rounds(scheduler, 1, now)["source"] == [min(largest, 470)]


def test_a_source_with_few_streams_lets_rounds_pass_beside_a_busy_reader():
    scheduler = Scheduler(plan := plan_for(slots=64, pages=200))
    for _ in range(60):
        scheduler.enqueue(Stream(request_for([2], 1, 100, streamed=False, stages=2), plan, EDGES))
    _rounds(scheduler, 8)
    scheduler.enqueue(Stream(request_for([2], 30, 100, streamed=False, stages=2), plan, EDGES))
    rows = _rounds(scheduler, 12)
    assert (len(rows["source"]), len(rows["reader"])) == (4, 12)


@pytest.mark.parametrize(("streams", "codes"), [(2, CHUNK + OVERLAP.ahead + 1), (30, 2 * CHUNK + OVERLAP.ahead + 1)])
def test_under_load_the_first_window_waits_until_the_second_could_follow(streams, codes):
    scheduler = Scheduler(plan := plan_for(slots=32, pages=100))
    for _ in range(streams):
        scheduler.enqueue(first := Stream(request_for([2], 1, 100), plan, EDGES))
    while not _rounds(scheduler, 1)["echo"]:
        pass
    assert first.stages["echo"].num_items - 1 == codes  # One more came in the same round.


@pytest.mark.parametrize(("openings", "first_steps"), [([None], [16]), ([7, 7, 8], [4, 16, 4])])
def test_a_step_opens_only_a_few_slots_and_those_that_hold_their_opening_do_not_count(openings, first_steps):
    plan = plan_for(slots=16, pages=100)
    plan["echo"] = dataclasses.replace(plan["echo"], buckets=(1, 4, 16))
    scheduler, request = Scheduler(plan), request_for([2], 1, 100)
    for opening, windows in zip(openings, first_steps, strict=True):
        inputs = request.inputs | {"echo": dataclasses.replace(request.inputs["echo"], opening=opening)}
        for _ in range(16):
            scheduler.enqueue(Stream(dataclasses.replace(request, inputs=inputs), plan, EDGES))
        while not (rows := _rounds(scheduler, 1)["echo"]):
            pass
        assert rows == [windows * (CHUNK - OVERLAP.lag)]
        _rounds(scheduler, 200)
        assert not scheduler.running
