"""One set of tests for every kind of `EngineClient`."""

import contextlib
import queue

import numpy as np
import pytest

from omnijax.engine.client import Load
from omnijax.engine.pool import EnginePool
from omnijax.engine.request import Chunk, Failed, Finished, RequestCancelledError
from omnijax.errors import OverloadedError
from tests.engine.toy import expected, outputs, toy_engine, toy_request
from tests.helpers import eventually, is_idle
from tests.serving.support import remote


@pytest.fixture(scope="module")
def engines():
    return [toy_engine(slots=2), toy_engine(slots=2)]


@pytest.fixture(params=["local", "remote", "pool"])
def client(request, engines):
    with contextlib.ExitStack() as stack:
        linked = [stack.enter_context(remote(engine)) for engine in engines]
        yield {"local": engines[0], "remote": linked[0], "pool": EnginePool(linked)}[request.param]
        eventually(lambda: all(map(is_idle, engines)))


def submit(client, request):
    """A refusal is put in the inbox, whichever way it comes."""
    inbox = queue.SimpleQueue()
    try:
        return client.submit(request, inbox.put), inbox
    except OverloadedError as error:
        inbox.put(Failed(error))
        return None, inbox


def test_chunks_come_in_order_and_then_one_last_event(client):
    submitted = [submit(client, toy_request(start)) for start in range(9)]
    for start, (handle, inbox) in enumerate(submitted):
        got, end = outputs(inbox)
        assert got == expected(start) and isinstance(end, Finished)
        assert end.results["thinker"].frames[:, 0].tolist() == got["thinker"]
        handle.cancel()
    assert outputs(submit(client, toy_request())[1])[0] == expected()
    assert all(inbox.empty() for _, inbox in submitted)


def test_appended_items_are_copied_and_used_as_if_they_had_been_there(client):
    handle, inbox = submit(client, toy_request(items=[4], is_open=True))
    eventually(lambda: client.load().idle == 1)
    handle.append("thinker", items := np.array([[5], [6]]))
    items[:] = 0
    handle.append("thinker", np.array([[7]]), last=True, max_frames=8)
    assert outputs(inbox)[0] == expected(thoughts=8, items=[4, 5, 6, 7])


@pytest.mark.parametrize(("stage", "items"), [("talker", [[1]]), ("nobody", [[1]]), ("thinker", [[1, 2]])])
def test_items_that_do_not_fit_fail_their_request(client, stage, items):
    handle, inbox = submit(client, toy_request(is_open=True))
    handle.append(stage, np.array(items))
    assert isinstance(outputs(inbox)[1], Failed)


def test_cancelling_ends_a_request_whether_it_runs_or_waits(client):
    submitted = [submit(client, toy_request(is_open=True)) for _ in range(6)]
    for handle, _ in submitted:
        handle.cancel()
    assert {type(outputs(inbox)[1].error) for _, inbox in submitted} == {RequestCancelledError}


def test_a_full_queue_refuses_newcomers_but_not_what_follows(client, engines, monkeypatch):
    monkeypatch.setattr("omnijax.engine.scheduler.HOLD_S", 600)
    holders = [submit(client, toy_request(holds_slot=True)) for _ in range(client.load().slots)]
    monkeypatch.setattr(engines[0].loops[0], "max_queue", 0)
    monkeypatch.setattr(engines[1].loops[0], "max_queue", 0)
    eventually(lambda: not client.load().running)
    waiting = [submit(client, toy_request(follows=True)) for _ in range(2 * len(holders))]
    assert isinstance(outputs(submit(client, toy_request())[1])[1].error, OverloadedError)
    for handle, _ in holders:
        handle.cancel()
    assert all(outputs(inbox)[0] == expected() for _, inbox in waiting)


def test_a_sink_that_raises_ends_its_own_request_and_no_other(client):
    seen = queue.SimpleQueue()

    def sink(event):
        seen.put(event)
        if isinstance(event, Chunk):
            raise ZeroDivisionError

    handle, inbox = submit(client, toy_request(is_open=True))
    client.submit(toy_request(), sink)
    assert [type(seen.get(timeout=60)) for _ in range(2)] == [Chunk, Failed]
    handle.append("thinker", np.zeros((0, 1), int), last=True)
    assert outputs(inbox)[0] == expected() and seen.empty()


def test_a_pool_takes_turns_and_avoids_a_busy_engine_or_a_lost_device(engines, monkeypatch):
    pool = EnginePool(engines)
    assert pool.load().slots == 4 and {id(pool.choose()) for _ in range(2)} == set(map(id, engines))
    monkeypatch.setattr(engines[1].loops[0], "device_lost", True)
    assert not pool.load().healthy and [pool.choose(), pool.choose()] == 2 * [engines[0]]
    monkeypatch.undo()

    busy = engines[0].load()._replace(requests=3)
    monkeypatch.setattr(engines[0], "load", lambda: busy)
    assert [pool.choose(), pool.choose()] == 2 * [engines[1]]


def test_a_topic_stays_on_one_engine_unless_that_is_much_busier():
    class Idle:
        info, requests = toy_engine().info, 0

        def load(self):
            return Load(self.requests, 0, 0, 8, 8, -1, 1, 1, 0)

    pool = EnginePool([Idle(), Idle()])
    usual = pool.choose(b"talk")
    usual.requests = 1
    assert [pool.choose(b"talk"), pool.choose(b"talk")] == [usual, usual]
    usual.requests = 2
    assert pool.choose(b"talk") is not usual
