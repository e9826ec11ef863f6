"""What a call does with the user's sound, and the events in which the model answers."""

import base64
import io
import wave

import numpy as np
import openai
import pytest
from hypothesis import given
from hypothesis import strategies as st

from omnijax.audio.formats import Layout
from omnijax.audio.raw import RawReader
from omnijax.audio.reading import decode_clip
from omnijax.audio.writing import Writer
from omnijax.errors import ContextError, EngineError
from omnijax.serving import limits
from omnijax.serving.sockets.duplex.inputs import InputBuffer
from tests.checkpoints import DATA
from tests.helpers import eventually
from tests.media.files import image_file
from tests.serving.duplex.support import (
    LOUD,
    QUIET,
    SOUND,
    append,
    calling,
    close_code,
    kinds,
    refusal,
    settled,
    sound_of,
    text_of,
)
from tests.serving.support import metric, of_type

OPENING = """response.created conversation.item.added conversation.item.created response.output_item.added
response.content_part.added response.speak""".split()  # noqa: SIM905
PIECE = ["response.output_audio.delta", "response.output_audio_transcript.delta"]
ENDING = """response.output_audio.done response.output_audio_transcript.done response.content_part.done
response.output_item.done conversation.item.done response.done rate_limits.updated""".split()  # noqa: SIM905
QUESTION = np.pad(decode_clip((DATA / "question.flac").read_bytes())[0][0], (16000, 16000))  # speech from 1.1 to 3.3 s
QUESTION = (QUESTION * 32767).astype("<i2")


def frame(width, file_format="JPEG"):
    return text_of(image_file(np.zeros((8, width, 3), np.uint8), file_format))


def forced(line):
    return [push.force_listen for push in line.pushes]


def words_of(item):
    return item["content"][0]["transcript"]


def test_a_turn_has_its_events_in_order_and_is_counted(client, engine):
    engine.plan = [None, "Hello, ", "you.", None]
    before = metric(client, "requests_success_total", finished_reason="stop")
    with calling(client) as talk:
        for piece in np.array_split(np.tile(LOUD, 4), 7):
            append(talk, piece)
        events = talk.until("rate_limits.updated") + talk.until("response.listen")
        assert metric(client, "num_conversations") == 1
        talk.send("session.close")
        assert (talk.next()["reason"], close_code(talk)) == ("client_close", 1000)

    started, listen = ["input_audio_buffer.speech_started"], ["response.listen"]
    assert kinds(events) == started + listen + OPENING + 2 * PIECE + ENDING + listen
    assert [event["server_event_seq"] for event in events] == list(range(2, len(events) + 2))
    assert len({event["event_id"] for event in events}) == len(events)
    assert sound_of(events) == 2 * SOUND.tobytes()
    (done,), deltas = of_type(events, "response.done"), of_type(events, PIECE[0])
    assert (done["response"]["status"], words_of(done["response"]["output"][0])) == ("completed", "Hello, you.")
    assert {(x["response_id"], x["item_id"]) for x in deltas} == {(done["response_id"], f"item_{done['response_id']}")}
    facts = [[each["metadata"][name] for name in ("unit", "audio_duration_ms", "end_of_turn")] for each in deltas]
    assert facts == [[1, 1000, False], [2, 2000, True]]
    (line,) = engine.lines
    assert line.is_closed
    np.testing.assert_array_equal([push.samples for push in line.pushes], 4 * [LOUD / 32768])
    assert metric(client, "requests_success_total", finished_reason="stop") == before + 1
    assert metric(client, "duplex_sound_latency_s_count") >= 2


@given(st.lists(st.tuples(st.integers(0, 25), st.booleans(), st.booleans()), max_size=20))
def test_units_hold_every_sample_in_order_with_the_flags_of_their_appends(appends):
    buffer, flags = InputBuffer(10), []
    for size, is_speech, has_frame in appends:
        buffer.add(np.arange(size) + len(flags), (bytes(len(flags) + 1),) * has_frame, is_speech and size > 0, False)
        flags += [is_speech] * size
    buffer.pad()
    buffer.release(everything=True)
    samples = [x for unit in buffer.ready for x in unit.samples]
    assert samples == [*range(len(flags)), *[0] * (-len(flags) % 10)]
    assert [unit.is_speech for unit in buffer.ready] == [any(flags[x : x + 10]) for x in range(0, len(flags), 10)]
    taken = [len(unit.images[0]) for unit in buffer.ready if unit.images]
    assert taken == sorted(taken)
    buffer.ready.clear()
    buffer.clear()
    assert buffer.room_bytes == limits.CALL_INPUT_BYTES


@pytest.mark.parametrize(
    ("name", "file_format", "rate"),
    [("pcm16", "pcm", 48000), ("pcm_f32le", None, 16000), ("g711_ulaw", "mulaw", 8000), ("audio/pcma", "alaw", 8000)],
)
def test_a_second_in_any_input_format_is_a_unit_of_the_same_tone(client, engine, name, file_format, rate):
    tone = (0.3 * np.sin(2 * np.pi * 400 * np.arange(rate) / rate)).astype("<f4")
    layout = Layout(rate, 1)
    data = Writer(file_format, layout, layout, streamed=False).write(tone[:, None], last=True) if file_format else tone
    with calling(client, audio={"input": {"format": {"type": name, "rate": rate if rate > 8000 else None}}}) as talk:
        append(talk, data)
        talk.until("response.listen")
        talk.send("input_audio_buffer.commit")
        talk.until("conversation.item.done")
        append(talk, LOUD, format="pcm16", sample_rate_hz=16000)
        talk.until("response.listen")
    first, second = engine.lines[0].pushes
    wanted = 0.3 * np.sin(2 * np.pi * 400 * np.arange(16000) / 16000)
    np.testing.assert_allclose(first.samples[400:], wanted[400:], atol=0.012)  # G.711's step, at this loudness
    assert LOUD[:15840].tobytes() in (second.samples * 32768).astype("<i2").tobytes()  # after the tone's last 10 ms


@pytest.mark.parametrize(("name", "rate"), [("pcm16", 16000), ("wav", 24000), ("g711_ulaw", 8000)])
def test_sound_comes_whole_in_each_output_format(client, engine, name, rate):
    engine.plan = ["a", "b."]
    with calling(client, output_audio_format=name, audio={"output": {"sample_rate_hz": max(rate, 16000)}}) as talk:
        append(talk, np.tile(LOUD, 2))
        deltas = of_type(talk.until("response.done"), PIECE[0])
    assert {(each["format"], each["sample_rate_hz"]) for each in deltas} == {(name, rate)}
    pieces = [base64.b64decode(each["delta"]) for each in deltas]
    if name == "wav":
        pieces = [wave.Wave_read(io.BytesIO(piece)).readframes(10**6) for piece in pieces]
    samples = RawReader("mulaw" if rate == 8000 else "pcm", rate, rate).read(b"".join(pieces))
    wanted = 8000 * np.sin(2 * np.pi * 500 * np.arange(2 * rate) / rate)
    np.testing.assert_allclose(samples[100:-100], wanted[100:-100], atol=260)  # G.711's step, at this loudness


def test_text_alone_needs_no_voice(client, engine):
    engine.plan = ["Hi."]
    with calling(client, modalities=["text"]) as talk:
        append(talk)
        events = talk.until("response.done")
    assert of_type(events, "response.output_text.done")[0]["text"] == "Hi."
    assert not any("audio" in kind for kind in kinds(events)[1:])
    assert engine.lines[0].clip is None


def test_each_unit_takes_the_oldest_frames_and_a_damaged_one_costs_only_itself(client, engine):
    damaged = text_of(image_file(np.random.default_rng(0).integers(0, 255, (64, 64, 3), np.uint8), "PNG")[:200])
    with calling(client) as talk:
        append(talk, LOUD[:100], video_frames=[frame(10)])
        append(talk, LOUD[100:], video_frames=[frame(20, "PNG"), f"data:image/jpeg;base64,{frame(30)}"])
        append(talk, np.tile(LOUD, 2))
        events = [event for _ in range(3) for event in talk.until("response.listen")]
        append(talk, video_frames=[damaged])
        events += talk.until("response.listen")
    assert [each["error"]["code"] for each in of_type(events, "error")] == ["invalid_video_frames"]
    seen = [push.frames and push.frames.ids.tolist() for push in engine.lines[0].pushes]
    assert seen == [[10, 1], [20, 30, 2], None, None]


def test_silence_makes_the_model_listen_unless_it_has_something_to_answer_or_see(client, engine):
    engine.plan = [None, "Yes."]
    with calling(client) as talk:
        for samples, more in [(QUIET, {}), (LOUD, {}), (QUIET, {}), (QUIET, {}), (LOUD, {"is_speech": False})]:
            append(talk, samples, **more)
        append(talk, QUIET, video_frames=[frame(8)])
        append(talk, force_listen=True)
        eventually(lambda: len(engine.lines[0].pushes) == 7)
    assert forced(engine.lines[0]) == [True, False, False, True, True, False, True]


@pytest.mark.parametrize("how", ["response.cancel", "output_audio_buffer.clear", "barge_in", "input.cancel", "append"])
def test_an_interruption_drops_the_sound_under_way_and_keeps_the_conversation(client, engine, how):
    engine.plan = ["one two ", "three four ", "never heard ", "Again."]
    with calling(client) as talk:
        append(talk, np.tile(LOUD, 2))
        talk.until(PIECE[1])
        response_id = talk.until(PIECE[1])[-1]["response_id"]
        (line,) = engine.lines
        line.held = held = []
        append(talk, np.tile(LOUD, 2)[:20000])
        eventually(lambda: held)
        talk.send("playback.ack", played_ms=1600, response_id=response_id)
        assert talk.next()["event"]["playback"] == {"generated_ms": 2000, "sent_ms": 2000} | dict.fromkeys(
            ("played_ms", "committed_ms"), 1600
        )
        append(talk, LOUD[:1], force_barge_in=True) if how == "append" else talk.send(how)
        events, line.held = settled(talk), None
        line.sink(held[0])
        append(talk, np.tile(LOUD, 2))
        later = talk.until("response.done")
        talk.send("playback.ack", played_ms=9000, item_id=f"item_{response_id}")
        talk.send("conversation.item.retrieve", item_id=f"item_{response_id}")
        assert words_of(talk.until("conversation.item.retrieved")[-1]["item"]) == "one two three four "

    cleared = ["output_audio_buffer.cleared"] * (how == "output_audio_buffer.clear")
    assert kinds(events) == ["overlap.decision"] * (how == "append") + ENDING + cleared
    response = of_type(events, "response.done")[0]["response"]
    assert (response["status"], words_of(response["output"][0])) == ("cancelled", "one two three")
    assert [each["delta"] for each in of_type(later, PIECE[1])] == ["Again."]
    assert (of_type(later, "response.listen")[0]["epoch"], line.interruptions, len(engine.lines)) == (1, 1, 1)
    kept_remainder = not np.array_equal(line.pushes[3].samples, LOUD / 32768)
    assert kept_remainder == (how not in ("barge_in", "input.cancel"))


def test_speech_that_the_server_detects_interrupts_and_holds_the_turn(client, engine):
    engine.plan = ["I was saying "] * 9
    with calling(client, turn_detection={"type": "server_vad"}) as talk:
        append(talk, QUESTION[:16000], is_speech=True)
        talk.until(PIECE[1])
        events = []
        for piece in np.array_split(QUESTION[16000:], 20):
            append(talk, piece)
            events += settled(talk)
    assert kinds(events)[:9] == ["input_audio_buffer.speech_started", "overlap.decision", *ENDING]
    assert of_type(events, "response.done")[0]["response"]["status_details"]["reason"] == "turn_detected"
    (stopped,), (committed,) = (of_type(events, f"input_audio_buffer.{x}") for x in ("speech_stopped", "committed"))
    assert 700 < events[0]["audio_start_ms"] < 1000 < 3500 < stopped["audio_end_ms"] < 4000
    assert events[0]["item_id"] == stopped["item_id"] == committed["item_id"]
    assert forced(engine.lines[0])[:4] == [False, True, True, False]


def test_speech_shorter_than_the_least_duration_is_no_speech(client):
    with calling(client, turn_detection={"type": "server_vad", "min_speech_duration_ms": 4000}) as talk:
        append(talk, QUESTION)
        assert set(kinds(settled(talk))) <= {"response.listen"}


def test_without_auto_response_sound_waits_for_a_commit_and_a_request(client, engine, quick_silence):
    engine.plan = [None, "So ", "there."]
    with calling(client, extra={"auto_response": False}) as talk:
        assert refusal(talk, "response.create") == "response_create_without_input"
        assert refusal(talk, "input_audio_buffer.commit") == "input_audio_buffer_empty"
        for samples in (LOUD[:9000], QUIET, LOUD):
            append(talk, samples)
        talk.send("input_audio_buffer.commit")
        append(talk)
        talk.send("input_audio_buffer.clear")
        assert "input_audio_buffer.committed" in kinds(talk.until("input_audio_buffer.cleared"))
        assert not engine.lines[0].pushes
        talk.send("response.create")
        assert kinds(talk.until("rate_limits.updated")) == OPENING + 2 * PIECE + ENDING
        heard = np.concatenate([push.samples for push in engine.lines[0].pushes]) * 32768
        np.testing.assert_array_equal(heard, np.pad(np.r_[LOUD[:9000], LOUD], (0, 39000)))
        assert forced(engine.lines[0]) == [True, False, False, False]

        append(talk)
        talk.send("input_audio_buffer.commit", response_create=True)
        unanswered = talk.until("response.done")
    assert of_type(unanswered, "response.listen")[0]["response_id"] == unanswered[-1]["response_id"]
    assert len(engine.lines[0].pushes) == 4 + 1 + limits.UNITS_BEFORE_ANSWER


def test_openais_client_is_answered_turn_by_turn_with_server_vad(client, engine):
    engine.plan = ["Paris."]
    sdk = openai.OpenAI(websocket_base_url=f"ws://127.0.0.1:{client.base_url.port}/v1", api_key="none")
    with sdk.realtime.connect(model="pretend", websocket_connection_options={"proxy": None}) as call:
        assert call.recv().type == "session.created"
        usual = call.recv().session.audio.input
        assert (usual.format.rate, usual.turn_detection.type) == (24000, "server_vad")
        heard = {"format": {"type": "audio/pcm", "rate": 16000}}
        call.session.update(session={"type": "realtime", "instructions": "Be brief.", "audio": {"input": heard}})
        call.input_audio_buffer.append(audio=text_of(QUESTION))
        done = next(event for event in call if event.type in ("response.done", "error"))
        call.session.update(session={"type": "realtime", "instructions": "Be long."})
        assert next(event for event in call if event.type == "error").error.code == "instructions_update_unsupported"
    assert done.response.output[0].content[0].transcript == "Paris."
    eventually(lambda: not engine.open_lines)
    line = engine.lines[-1]
    assert line.options.instructions == "Be brief."
    assert forced(line) == [True] * (len(line.pushes) - 1) + [False]
    assert len(line.pushes) in (3, 4)


def test_a_turn_goes_on_in_silence_when_the_client_stops_and_is_ended_at_last(client, engine, quick_silence):
    engine.plan = ["on "] * 100
    with calling(client) as talk:
        append(talk, LOUD[:5000])
        talk.send("input_audio_buffer.commit")
        events = talk.until("response.listen")
    first, *silent = engine.lines[0].pushes
    np.testing.assert_array_equal(first.samples * 32768, np.pad(LOUD[:5000], (0, 11000)))
    assert [(push.samples.any(), push.force_listen) for push in silent] == [(False, False)] * 63 + [(False, True)]
    assert kinds(events)[-8:-1] == ENDING


def test_an_initial_text_is_answered_with_no_sound_from_the_client(client, engine, quick_silence):
    engine.plan = ["Hello."]
    with calling(client, initial_user_text="Greet me") as talk:
        assert kinds(talk.until("rate_limits.updated")) == OPENING + PIECE + ENDING
    assert engine.lines[0].options.initial_user_text == "Greet me"


@pytest.mark.parametrize(
    ("error", "code"), [(ContextError("the context is full"), "context_full"), (EngineError("lost"), "internal_error")]
)
def test_a_conversation_that_breaks_says_why_and_ends(client, engine, error, code):
    engine.plan = ["So ", error]
    with calling(client) as talk:
        append(talk, np.tile(LOUD, 2))
        events = talk.until("session.closed")
        assert (of_type(events, "error")[0]["error"]["code"], events[-1]["reason"]) == (code, code)
        assert (of_type(events, "response.done")[0]["response"]["status"], close_code(talk)) == ("failed", 1011)
    assert not engine.open_lines


def test_items_can_be_written_cut_and_deleted_and_the_model_hears_none_of_it(client, engine):
    engine.plan = ["one two ", "three four."]
    with calling(client) as talk:
        append(talk, np.tile(LOUD, 2))
        spoken = f"item_{talk.until('rate_limits.updated')[-2]['response_id']}"
        talk.send("conversation.item.create", item={"id": "a", "content": [{"type": "input_text", "text": "<b>"}]})
        assert talk.until("conversation.item.done")[-1]["previous_item_id"] == spoken
        assert refusal(talk, "response.create") == "text_only_turn_unsupported"
        assert refusal(talk, "conversation.item.truncate", item_id=spoken, audio_end_ms=2001) == "bad_event"
        talk.send("conversation.item.truncate", item_id=spoken, audio_end_ms=600)
        talk.send("conversation.item.delete", item_id="a")
        talk.send("conversation.item.retrieve", item_id=spoken)
        truncated, deleted, retrieved = settled(talk)
        assert (truncated["audio_end_ms"], deleted["item_id"], words_of(retrieved["item"])) == (600, "a", "one")
        assert refusal(talk, "conversation.item.retrieve", item_id="a") == "item_not_found"
    assert (len(engine.lines[0].pushes), engine.lines[0].interruptions) == (2, 0)
