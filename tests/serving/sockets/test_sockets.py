"""The text-streaming WebSocket and the Realtime subset."""

import base64
import concurrent.futures

import httpx
import pytest
from websockets.exceptions import ConnectionClosed

from omnijax.audio.reading import decode_clip
from omnijax.serving.settings import COMPATS
from tests.helpers import eventually
from tests.serving.support import FRAME_BYTES, audio_of, of_type, serving, speak, talking


def spoken(messages):
    return [start["sentence_text"] for start in of_type(messages, "audio.start")]


def close_code(talk):
    with pytest.raises(ConnectionClosed) as closed:
        talk.next()
    return closed.value.rcvd.code


def test_each_sentence_is_a_file_and_the_socket_stays_open(client):
    with talking(client, config={}) as talk:
        start, file, done, *_, ended = messages = talk.say(*"Dr. Lee paid 3.5 pounds. 你好。再见")
        assert spoken(messages) == ["Dr. Lee paid 3.5 pounds.", "你好。", "再见"]
        assert (start["format"], start["sample_rate"], start["channels"]) == ("wav", 48000, 2)
        assert decode_clip(file)[0].shape == (2, 19200)
        assert (done["type"], done["total_bytes"], done["error"], done["duration_s"]) == (
            "audio.done",
            len(file),
            False,
            0.4,
        )
        assert (ended["utterance_index"], ended["total_sentences"]) == (0, 3)
        assert [(m["utterance_index"], m["total_sentences"]) for m in talk.say()] == [(1, 0)]
        talk.send("input.text", text="Last")
        talk.send("input.done")
        talk.send("session.close")
        assert spoken(talk.until("session.done")) == ["Last"]
        assert close_code(talk) == 1000


@pytest.mark.parametrize(
    ("granularity", "units"), [("none", ["One, two. Three"]), ("clause", ["One,", "two.", "Three"])]
)
def test_granularity(client, granularity, units):
    with talking(client, config={"split_granularity": granularity}) as talk:
        assert spoken(talk.say("One, t", "wo. Three")) == units


def test_a_sentence_is_spoken_before_the_text_ends_and_equals_the_http_reply(client):
    with talking(client, config={"stream_audio": True, "max_new_tokens": 10}) as talk:
        talk.send("input.text", text="Hello. And")
        messages = talk.until("audio.done")
        assert (messages[0]["sample_rate"], messages[0]["channels"], len(messages) > 3) == (24000, 1, True)
        assert audio_of(messages) == speak(client, response_format="pcm").content


def test_sglangs_dialect(tts):
    with serving(tts, compat=COMPATS["sglang-omni"]) as client, talking(client) as talk:
        talk.send("session.config", session={"max_new_tokens": 2})
        configured = talk.next()
        assert [configured[k] for k in ("type", "response_format", "split_granularity")] == [
            "session.configured",
            "pcm",
            "sentence",
        ]
        for index in range(2):
            talk.send("input.text", text="One. Two")
            talk.send("input.commit")
            *messages, committed = talk.until("input.committed")
            assert [committed[k] for k in ("segment_index", "segment_sentences", "total_sentences")] == [
                index,
                2,
                2 * index + 2,
            ]
            assert len(audio_of(messages)) == 4 * 2 * FRAME_BYTES


def test_only_a_bad_first_message_ends_the_session(client, monkeypatch):
    for first in (
        '{"type": "input.text", "text": "A"}',
        "{",
        '{"type": "session.config", "voice": "typo"}',
        '{"type": "session.config", "ref_text": "A"}',
    ):
        with talking(client) as talk:
            talk.link.send(first)
            assert (talk.next()["type"], close_code(talk)) == ("error", 1008)
    monkeypatch.setattr("omnijax.serving.limits.TEXT_CHARS", 50)
    later = [
        "[]",
        b"\xff",
        "[" * 9999,
        '{"type": "x"}',
        '{"type": "input.text", "text": 5}',
        '{"type": "input.text", "text": "\\ud800"}',
    ]
    with talking(client, config={}) as talk:
        for message in (
            *later,
            '{"type": "session.config", "speed": 9}',
            '{"type": "input.text", "text": "%s"}' % ("a" * 51),
        ):
            talk.link.send(message)
            assert talk.next()["error_type"] == "invalid_request_error"
        talk.send("session.config", response_format="flac", max_new_tokens=1)
        assert audio_of(talk.say("Still here.")).startswith(b"fLaC")


def test_a_cancel_names_what_was_being_heard_and_keeps_a_close(client, gate):
    with talking(client, config={}) as talk:
        for index, more in enumerate(([], ["session.close"])):
            talk.send("input.text", text="One. Two.")
            for kind in ("input.done", *more, "input.cancel"):
                talk.send(kind)
            cancelled = talk.until("input.cancelled")[-1]
            assert (cancelled["utterance_index"], cancelled["total_sentences"]) == (index, 2)
        assert close_code(talk) == 1000


def test_a_socket_that_went_quiet_in_mid_text_does_not_hold_up_a_stop(tts, monkeypatch):
    monkeypatch.setattr("omnijax.serving.limits.IDLE_WHILE_STOPPING_S", 0.1)
    with serving(tts) as client, talking(client, config={}) as talk:
        talk.send("input.text", text="One. And th")
        talk.until("audio.done")
        client.server.should_exit = True
        assert close_code(talk) == 1012


def test_a_silent_socket_is_closed(client, monkeypatch):
    monkeypatch.setattr("omnijax.serving.limits.FIRST_MESSAGE_S", 0.1)
    with talking(client) as talk:
        assert close_code(talk) == 1000


def create(talk, text, voice="default", **fields):
    content = [{"type": "message", "role": "user", "content": [{"type": "input_text", "text": text}]}]
    talk.send(
        "response.create",
        response={"conversation": "none", "audio": {"output": {"voice": voice}}, "input": content, **fields},
    )


def test_realtime_responses_run_side_by_side(client, tts, streams, stop_at):
    stop_at(6)
    with talking(client, "/v1/realtime?model=gpt-realtime") as talk:
        assert talk.next()["type"] == "session.created"
        talk.send(
            "session.update",
            session={"audio": {"output": {"format": {"type": "audio/pcm", "rate": 24000}, "speed": 2}}},
        )
        assert talk.next()["session"]["audio"]["output"]["speed"] == 2
        create(
            talk, "One.", metadata={"context_id": "a"}, instructions="Read this aloud. Delivery instructions: Softly."
        )
        create(talk, "Two.", metadata={"context_id": "b"}, instructions="Read this aloud.")
        create(talk, "Three.", voice="typo", metadata={"context_id": "c"})
        messages = [message for _ in range(3) for message in talk.until("response.done")]
    done = {m["response"]["metadata"]["context_id"]: m["response"] for m in of_type(messages, "response.done")}
    assert [done[name]["status"] for name in "abc"] == ["completed", "completed", "failed"]
    assert done["c"]["status_details"]["error"]["param"] == "voice"
    for name in "ab":
        deltas = [
            m["delta"] for m in of_type(messages, "response.output_audio.delta") if m["response_id"] == done[name]["id"]
        ]
        assert len(b"".join(map(base64.b64decode, deltas))) == 3 * FRAME_BYTES
    prompts = [tts.prepare("One.", instructions="Softly."), tts.prepare("Two.")]
    assert [stream.request.rows.tolist() for stream in streams] == [prompt.rows.tolist() for prompt in prompts]


def test_realtime_cancels_and_refuses(client, gate, streams, stop_at):
    stop_at(10**5)  # This socket takes no seed, and about one in a hundred would make the model stop by itself.
    with talking(client, "/v1/realtime") as talk:
        create(talk, "One.")
        name = talk.until("response.created")[-1]["response"]["id"]
        eventually(lambda: streams)
        talk.send("response.cancel", response_id=name)
        assert (talk.next()["response"]["status"], streams[0].cancelled) == ("cancelled", True)
        talk.send("response.cancel", response_id=name, event_id="mine")
        assert talk.next()["error"]["code"] == "response_cancel_not_active"
        talk.send("session.update", session={"audio": {"output": {"format": {"type": "audio/opus"}}}})
        assert "audio/pcm" in talk.next()["error"]["message"]
        talk.send("input_audio_buffer.append", audio="", event_id="mine")
        assert talk.next()["error"]["event_id"] == "mine"
        gate.release(10**5)
        create(talk, "Hi")
        assert talk.until("response.done")[-1]["response"]["status"] == "incomplete"


def test_stopping_drains_streams_and_sockets(tts, gate):
    with (
        serving(tts) as client,
        talking(client, config={"stream_audio": True}) as busy,
        talking(client, "/v1/realtime") as idle,
        concurrent.futures.ThreadPoolExecutor() as pool,
    ):
        stream = pool.submit(speak, client, response_format="pcm")
        busy.send("input.text", text="One. Two")
        eventually(lambda: tts.engine.load().requests == 2)
        client.server.should_exit = True
        assert (idle.next()["type"], close_code(idle)) == ("session.created", 1012)
        with pytest.raises(httpx.ConnectError):
            httpx.get(client.base_url)
        gate.release(10**5)
        assert len(audio_of(busy.say())) == len(stream.result().content) == 10 * FRAME_BYTES
        assert close_code(busy) == 1012
