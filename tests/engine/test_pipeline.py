"""The engine runs a pipeline that it has never heard of."""

import dataclasses
import functools
import gc
import queue
import threading
import weakref

import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from omnijax.backend.cuda.graphs import CaptureError
from omnijax.engine.client import run_to_end
from omnijax.engine.local import LocalEngine
from omnijax.engine.pipeline import Edge, Pipeline
from omnijax.engine.plan import GeneratorPlan, TransformPlan
from omnijax.engine.request import Failed, Request, TransformInput
from omnijax.models.interfaces import Drawn
from tests.engine.toy import Mixer, RunningSum, expected, generator_input, outputs, toy_engine, toy_request
from tests.helpers import eventually, is_idle

shared_engine = functools.cache(toy_engine)
cases = st.fixed_dictionaries(
    {
        "start": st.integers(0, 999),
        "thoughts": st.integers(0, 40),
        "frames": st.integers(1, 40),
        "items": st.lists(st.integers(0, 999), max_size=9),
    }
)


def submit(engine, request):
    inbox = queue.SimpleQueue()
    return engine.submit(request, inbox.put), inbox


@given(st.lists(st.tuples(cases, st.integers(1, 60)), min_size=1, max_size=7), st.booleans())
def test_two_generators_in_a_row_give_each_request_its_own_result(requests, via_host):
    """A long prompt holds the second generator back, so that the first fills its edge and has to wait."""
    engine = shared_engine(via_host=via_host)
    inboxes = [submit(engine, toy_request(**case, talker_rows=rows))[1] for case, rows in requests]
    for (case, _), inbox in zip(requests, inboxes, strict=True):
        got, end = outputs(inbox)
        assert got == expected(**case)
        assert [result.finish_reason for result in end.results.values()] == ["stop", "length"]
    eventually(lambda: is_idle(engine))


class Recaller(Mixer):
    """Draws its slot's sum plus its step."""

    def step(self, state, rows, sampling):
        frame = rows.memory[rows.segments.slot] + sampling.frame_index[:, None]
        return state, Drawn(jnp.pad(frame, ((0, 0), (1, 0))), frame, sampling.frame_index < 0)


def test_a_generator_reads_the_state_of_the_transform_before_it_once_that_has_all_its_items():
    generator = GeneratorPlan(slots=2, buckets=(8,), pages=8, context_pages=2)
    plan = {"sum": TransformPlan(slots=2, buckets=(4,), max_chunk=4), "recall": generator}
    engine = LocalEngine(Pipeline({"sum": RunningSum(), "recall": Recaller()}, [Edge("sum", "recall")]), plan)

    def request(count, is_open=False):
        items = TransformInput(items=np.arange(count)[:, None], is_open=is_open)
        return Request(inputs={"sum": items, "recall": generator_input([[0, 0]], 3)}, outputs=("recall",))

    inboxes = {count: submit(engine, request(count))[1] for count in (30, 1, 9, 2, 17)}
    for count, inbox in inboxes.items():
        assert outputs(inbox)[0]["recall"] == [sum(range(count)) + step for step in range(3)]
    for wrong in (request(0), request(3, is_open=True)):
        with pytest.raises(ValueError, match="needs all its items"):
            submit(engine, wrong)


def test_an_engine_that_was_dropped_at_work_is_freed_by_a_thread_that_the_exit_waits_for():
    engine, is_dropped, freed_by = toy_engine(), threading.Event(), queue.SimpleQueue()
    weakref.finalize(engine.loops[0], lambda: freed_by.put(threading.current_thread().name))
    engine.submit(toy_request(), lambda event: is_dropped.wait())
    del engine
    is_dropped.set()
    assert freed_by.get(timeout=60) == "omnijax-engine"


def test_a_request_may_leave_out_the_last_stages():
    request = Request(inputs={"thinker": toy_request().inputs["thinker"]}, outputs=("thinker",))
    assert np.concatenate(run_to_end(shared_engine(), request)[0])[:, 0].tolist() == expected()["thinker"]


@pytest.mark.parametrize("via_host", [False, True])
def test_a_stream_that_gave_up_its_slot_goes_on_in_every_stage(via_host, monkeypatch):
    monkeypatch.setattr("omnijax.engine.scheduler.PARKED_GRACE_S", 0)
    engine, items = shared_engine(slots=1, via_host=via_host), list(range(5, 25))
    handle, inbox = submit(engine, toy_request(thoughts=30, frames=40, items=items[:3], is_open=True))
    for part, last in ((items[3:15], False), (items[15:], True)):
        assert outputs(submit(engine, toy_request(start=2))[1])[0] == expected(start=2)
        assert engine.loops[0].scheduler.suspended
        handle.append("thinker", np.reshape(part, (-1, 1)), last=last)
        eventually(lambda: not engine.loops[0].scheduler.suspended)
    assert outputs(inbox)[0] == expected(thoughts=30, frames=40, items=items)


def test_a_transform_takes_appended_items_while_another_chain_is_full():
    engine = shared_engine(slots=1, via_host=False)
    blocker, _ = submit(engine, toy_request(is_open=True))
    summed = TransformInput(items=np.ones((11, 1), int), is_open=True)
    handle, inbox = submit(engine, Request(inputs={"beside": summed}, outputs=("beside",)))
    handle.append("beside", np.ones((9, 1), int), last=True)
    assert outputs(inbox)[0]["beside"] == list(range(1, 21))
    blocker.cancel()


def test_an_ended_requests_input_is_freed_without_the_collector():
    """A clip's samples are large, and a server collects seldom."""
    gc.disable()
    try:
        freed = [weakref.ref((request := toy_request()).inputs["sum"].items)]
        run_to_end(shared_engine(), request)
        del request
        eventually(lambda: freed[0]() is None)
    finally:
        gc.enable()


def test_a_cancel_needs_no_lock_since_the_collector_may_make_it_anywhere():
    handle, inbox = submit(shared_engine(), toy_request(is_open=True))
    with shared_engine().loops[0]._lock:
        handle.cancel()
    assert isinstance(outputs(inbox)[1], Failed)


@pytest.mark.parametrize(
    "edges", [[Edge("sum", "b", 4)], [Edge("a", "b", 4)], [Edge("a", "gone", 4)], 2 * [Edge("a", "sum", 4)]]
)
def test_edges_that_the_engine_cannot_run_are_refused(edges):
    with pytest.raises(ValueError, match="edge must"):
        Pipeline({"a": Mixer(), "sum": RunningSum(), "b": Mixer()}, edges).chains()


def test_a_malformed_request_is_refused_before_it_can_fail_a_step():
    inputs = toy_request().inputs
    for wrong in (
        {"talker": inputs["talker"]},
        {"nobody": inputs["sum"]},
        {**inputs, "sum": inputs["talker"]},
        {**inputs, "sum": TransformInput(items=np.zeros((1, 2)))},
        {**inputs, "talker": dataclasses.replace(inputs["talker"], rows=np.zeros((1, 3)))},
        {**inputs, "talker": dataclasses.replace(inputs["talker"], max_frames=5000)},
    ):
        with pytest.raises(ValueError, match=r"input|chain|must fit"):
            submit(shared_engine(), Request(inputs=wrong))


@pytest.mark.parametrize("plain", ["thinker", "talker", "sum"])
def test_a_stage_that_cannot_be_captured_costs_no_other_its_graph(plain, monkeypatch):
    """A pretend graph runs its program plainly, on the state that it was captured with."""
    engine = toy_engine()
    device = engine.loops[0].device
    device._to_capture = list(device.stages)

    def capture(name, graphs, state, batch):
        if name == plain:
            raise CaptureError("a loop that the device decides")
        return state

    def replay(name, graphs, batch, after):
        assert (after is None) == (device._ring_owner(name) is None)
        state, result = device.programs[name](device._state(name), batch)
        device._keep_state(name, state)
        return result

    for name, program in device.programs.items():
        monkeypatch.setattr(program, "capture", functools.partial(capture, name))
        monkeypatch.setattr(program, "replay", functools.partial(replay, name))
    engine.warm_up()
    assert set(device.graphs) == set(device.stages) - {plain}
    assert [edge.via_host for edge in device.edges] == [plain in edge[:2] for edge in device.edges]
    assert outputs(submit(engine, toy_request())[1])[0] == expected()
