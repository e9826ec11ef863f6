"""Calls whose connections drop, flood or stall, on servers with keys, with several workers, or that stop."""

import contextlib
import gc
import json
import socket
import types

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from websockets.exceptions import InvalidStatus
from websockets.sync.client import connect

from omnijax.serving import limits
from omnijax.serving.monitor import LocalMonitor
from omnijax.serving.rates import RateLimit
from omnijax.serving.sockets.duplex.journal import Journal
from omnijax.serving.sockets.duplex.response import SpokenItem
from omnijax.serving.workers.hub import Hub, share_calls
from omnijax.serving.workers.link import Link
from omnijax.voices.references import CodeCache
from tests.helpers import eventually
from tests.serving.duplex.support import (
    LOUD,
    SOUND,
    append,
    calling,
    close_code,
    kinds,
    refusal,
    resuming,
    settled,
    sound_of,
)
from tests.serving.support import Talk, metric, of_type, serving, socket_pair


@contextlib.contextmanager
def workers(chat, count):
    """Servers of one model that reach each other's calls through a hub, as workers do."""
    with contextlib.ExitStack() as stack:
        links, clients = [], []
        pairs = [stack.enter_context(socket_pair()) for _ in range(count)]
        for number, ends in enumerate(pairs):
            clients.append(stack.enter_context(serving(chat)))
            (near, far), calls = map(Link, ends), clients[-1].service.calls
            near.start(types.SimpleNamespace(answer_call=calls.answer), lambda: None)
            far.start(Hub(LocalMonitor(chat.engine.load, "", ""), CodeCache(), links), lambda: None)
            share_calls(calls, number, near)
            links.append(far)
        yield clients


def drop(talk):
    talk.link.socket.shutdown(socket.SHUT_RDWR)


@pytest.mark.parametrize("way", [(0, 0, 0), (0, 1, 2), (1, 0, 1)])
def test_a_call_goes_on_where_it_dropped_whichever_worker_is_reached(own_chat, way):
    own_chat.engine.plan = ["one ", "two ", "three."]
    with workers(own_chat, max(way) + 1) as clients:
        with calling(clients[way[0]], input_audio_format="pcm_f32le") as first:
            append(first, np.tile(LOUD / 32768, 3).astype("<f4")[:40000])
            seen = first.until("response.output_audio.delta")
            missed = first.until("response.output_audio.delta")
            drop(first)
        with resuming(clients[way[1]], first.created, seen[-1]["server_event_seq"]) as second:
            assert (second.created["type"], second.created["attachment_generation"]) == ("session.resumed", 2)
            assert [second.next() for _ in missed] == missed
            assert refusal(second, "dance") == "unknown_event"
            append(second, (LOUD[8000:] / 32768).astype("<f4"))
            rest = second.until("rate_limits.updated")
            assert sound_of(seen + missed + rest) == 3 * SOUND.tobytes()
            with resuming(clients[way[2]], first.created, rest[-1]["server_event_seq"]) as stale:
                assert stale.created["error"]["code"] == "invalid_resume_token"
            for session_id in ("sess_0_a", "sess_1_a", "sess_9_a", "a"):
                with resuming(clients[way[2]], first.created, 0, session_id=session_id) as unknown:
                    assert unknown.created["error"]["code"] == "session_resume_expired"
            with resuming(clients[way[2]], second.created, rest[-1]["server_event_seq"]) as third:
                assert (second.next()["type"], close_code(second)) == ("session.replaced", 1000)
                third.send("session.close")
                assert third.next()["type"] == "session.closed"
        eventually(lambda: not any(len(x.service.calls) or x.service.open_requests for x in clients))
    (line,) = own_chat.engine.lines
    assert line.is_closed
    np.testing.assert_array_equal([push.samples for push in line.pushes], 3 * [LOUD / 32768])


def test_a_resume_that_cannot_be_honoured_leaves_the_call_as_it_was(client):
    with calling(client) as talk:
        talk.send("session.event_ack", server_event_seq=1)
        settled(talk)
        with resuming(client, talk.created, 0) as other:
            assert other.created["type"] == "session.resync_required"
        for code, last_seen, more in [
            ("session_resume_conflict", 99, {}),
            ("invalid_session_resume", -1, {}),
            ("invalid_resume_token", 1, {"resume_token": "é"}),
        ]:
            with resuming(client, talk.created, last_seen, **more) as other:
                assert other.created["error"]["code"] == code
        assert settled(talk) == []
    for _ in range(2):  # The first answer, with its new token, is lost.
        with resuming(client, talk.created, 1) as again:
            assert again.created["type"] == "session.resumed"


def test_cancelled_sound_is_not_sent_again(client, engine):
    engine.plan = ["one "]
    with calling(client) as talk:
        append(talk)
        talk.until("response.output_audio.delta")
        talk.send("response.cancel")
        talk.until("response.done")
    with resuming(client, talk.created, 0) as again:
        assert sound_of(again.until("response.done")) == b""


@given(st.lists(st.tuples(st.sampled_from(["write", "take", "forget", "rewind"]), st.integers(0, 5)), max_size=60))
def test_a_journal_gives_every_event_in_order_or_says_that_it_cannot(steps):
    journal, seen, acknowledged = Journal(), 0, 0
    for step, size in [*steps, ("take", 0)]:
        if step == "write":
            journal.write("a")
        elif step == "take":
            numbers = [json.loads(text)["server_event_seq"] for text in journal.take()]
            assert numbers == list(range(seen + 1, journal.latest + 1))
            seen = journal.latest
        elif step == "forget":
            journal.forget(max(seen - size, 0))
            acknowledged = max(acknowledged, seen - size)
        elif journal.rewind(wanted := max(seen - size, 0)):
            assert wanted >= acknowledged
            seen = acknowledged = wanted
        else:
            assert wanted < acknowledged
    assert journal.unsent_bytes == 0


def test_a_client_that_vanishes_frees_its_place(client, engine, monkeypatch):
    monkeypatch.setattr(limits, "RESUME_S", 0.01)
    with calling(client) as talk:
        drop(talk)
    eventually(lambda: not engine.open_lines)
    with resuming(client, talk.created, 1) as late:
        assert late.created["error"]["code"] == "session_resume_expired"


def test_a_client_that_does_not_read_holds_up_only_its_own_call_and_is_given_up(client, engine, monkeypatch):
    monkeypatch.setattr(limits, "CALL_UNREAD_S", 0.5)
    monkeypatch.setattr(limits, "RESUME_S", 0)
    engine.plan, engine.room = ["on "] * 250, 10**6
    narrow = socket.socket()
    narrow.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4096)
    narrow.connect(("127.0.0.1", client.base_url.port))
    with connect("ws://127.0.0.1/v1/realtime", sock=narrow, max_queue=1, close_timeout=0) as link:
        (stalled := Talk(link)).send("session.update", session={"extra_body": {"auto_response": True}})
        stalled.next()
        append(stalled, np.tile(LOUD, 250))
        with calling(client) as other:
            append(other)
            assert sound_of(other.until("response.output_audio.delta")) == SOUND.tobytes()
        eventually(lambda: engine.lines[0].is_closed)
        assert 0 < len(engine.lines[0].pushes) < 250
        drop(stalled)


def test_a_client_that_floods_a_full_server_gets_only_its_share(client, engine):
    engine.room = 2
    with calling(client) as flooding, calling(client) as other:
        append(flooding, np.tile(LOUD, 200))
        append(flooding, np.tile(LOUD, 100))
        assert flooding.until("error")[-1]["error"]["code"] == "input_backpressure"
        append(other)
        other.until("response.listen")
        assert len(engine.lines[0].pushes) < 100
        flooding.send("session.close")
        flooding.until("session.closed")


def test_events_past_their_rate_must_wait_and_bad_ones_end_the_call(client, engine):
    limit = RateLimit(10, 0.001)
    assert [round(limit.wait_s(cost), -2) for cost in (9, 1, 4)] == [0, 0, 4000]
    with calling(client) as talk:
        with contextlib.suppress(Exception):
            for _ in range(250):
                talk.send("dance")
        assert (talk.until("session.closed")[-1]["reason"], close_code(talk)) == ("too_many_errors", 1008)
    assert not engine.open_lines


def test_a_long_call_keeps_only_its_latest_items_and_events(client, engine, monkeypatch):
    for name, value in {"CONVERSATION_ITEMS": 8, "JOURNAL_BYTES": 1 << 20, "RECORDED_TURN_UNITS": 4}.items():
        monkeypatch.setattr(limits, name, value)
    engine.plan = ["Yes."] * 40 + ["on "] * 9 + ["."]
    with calling(client) as talk:
        for units in [1] * 40 + [10]:
            append(talk, np.tile(LOUD, units))
            events = talk.until("rate_limits.updated")
        assert of_type(events, "response.output_audio_transcript.done")[0]["transcript"] == "on " * 4
        gc.collect()
        assert sum(isinstance(x, SpokenItem) and x.said == "Yes." for x in gc.get_objects()) < 16
        with resuming(client, talk.created, 1) as other:
            assert other.created["type"] == "session.resync_required"


def test_a_call_is_one_of_its_keys_streams_and_only_that_key_resumes_it(own_chat, tmp_path):
    (keys := tmp_path / "keys.toml").write_text('[a]\nkey = "A"\nmax_streams = 1\n[b]\nkey = "B"\n')
    with serving(own_chat, api_keys_file=keys) as client:
        with pytest.raises(InvalidStatus, match="401"), calling(client):
            pass
        with calling(client, "A", voice="nobody") as failed:
            assert failed.created["type"] == "error"
        with calling(client, "A") as first, calling(client, "A") as second:
            assert second.created["error"]["code"] == "resource_exhausted"
        with resuming(client, first.created, 1, "B") as other:
            assert other.created["error"]["code"] == "invalid_resume_token"
        with resuming(client, first.created, 1, "A") as again:
            assert metric(client, "key_streams", key="a") == 1
            keys.write_text('[b]\nkey = "B"\n')
            assert (again.next()["reason"], close_code(again)) == ("key_withdrawn", 1008)
        assert metric(client, "key_streams", key="a") == 0
    assert not own_chat.engine.open_lines


def test_a_server_that_stops_lets_a_turn_end_and_then_closes_the_call(own_chat):
    own_chat.engine.plan = ["one ", "two."]
    with serving(own_chat) as client, calling(client) as speaking, calling(client) as listening:
        append(speaking)
        speaking.until("response.output_audio.delta")
        client.server.should_exit = True
        assert (listening.next()["reason"], close_code(listening)) == ("server_stopping", 1012)
        append(speaking)
        events = speaking.until("session.closed")
        assert of_type(events, "response.done")[0]["response"]["status"] == "completed"
        assert (kinds(events)[-2], close_code(speaking)) == ("rate_limits.updated", 1012)
