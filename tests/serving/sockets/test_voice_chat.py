"""/v1/realtime as a conversation, through the openai package's client, with speech from the built-in voice."""

import base64
import contextlib
import itertools
import threading

import numpy as np
import openai
import pydantic
import pytest
from hypothesis import given
from hypothesis import strategies as st
from openai.types.realtime import RealtimeServerEvent

from omnijax.audio.formats import Layout
from omnijax.audio.raw import RawReader
from omnijax.audio.reading import decode_clip
from omnijax.audio.writing import Writer
from omnijax.serving import limits
from omnijax.serving.sockets.voice_chat.conversation import Content, Conversation, Item
from omnijax.serving.sockets.voice_chat.microphone import Microphone, Started
from omnijax.serving.sockets.voice_chat.schema import Format, Input
from tests.checkpoints import DATA
from tests.helpers import before_each_step, eventually, is_idle
from tests.media.files import image_file
from tests.qwen_omni import CASES, EXPECTED, messages_of
from tests.serving.support import serving

QUESTION = np.pad(decode_clip((DATA / "question.flac").read_bytes())[0][0], (16000, 16000))  # speech from 1.1 to 3.3 s
EVENTS = pydantic.TypeAdapter(RealtimeServerEvent)
SPOKEN_TURN = """input_audio_buffer.speech_started input_audio_buffer.speech_stopped input_audio_buffer.committed
conversation.item.added conversation.item.done response.created response.output_item.added conversation.item.added
response.content_part.added response.output_audio.done response.output_audio_transcript.done response.content_part.done
response.output_item.done conversation.item.done response.done""".split()  # noqa: SIM905


def encoded(samples, file_format="pcm", rate=24000):
    return Writer(file_format, Layout(16000, 1), Layout(rate, 1), streamed=False).write(samples[:, None], last=True)


def text_of(data):
    return base64.b64encode(data).decode()


def joined(events, kind):
    return [each.delta for each in events if each.type == f"response.{kind}.delta"]


def sound_of(events):
    return b"".join(map(base64.b64decode, joined(events, "output_audio")))


class Call:
    def __init__(self, link):
        self.link, self.session = link, link.recv().session

    def send(self, kind, **fields):
        self.link.send({"type": kind, **fields})

    def until(self, kind):
        """Returns the next events. Each must be valid by the package's types, which its client does not check."""
        events = []
        while not events or events[-1].type != kind:
            events.append(EVENTS.validate_json(self.link._connection.recv(60)))
            assert events[-1].type != "error" or kind == "error", events[-1]
        return events

    def update(self, **session):
        self.send("session.update", session={"type": "realtime", **session})
        return self.until("session.updated")[-1].session

    def speak(self, data=None, piece=4801):
        data = data or encoded(QUESTION)
        for start in range(0, len(data), piece):
            self.link.input_audio_buffer.append(audio=text_of(data[start : start + piece]))

    def write(self, *parts, role="user", **fields):
        content = [{"type": "input_text", "text": part} if isinstance(part, str) else part for part in parts]
        self.send("conversation.item.create", item={"type": "message", "role": role, "content": content}, **fields)
        return self.until("conversation.item.done")[-1].item.id

    def respond(self, **response):
        self.send("response.create", response=response)
        return self.until("response.done")

    def refusal(self, kind, **fields):
        self.send(kind, event_id="mine", **fields)
        error = self.until("error")[-1].error
        assert error.event_id == "mine"
        return error


@pytest.fixture(scope="module")
def client(chat):
    with serving(chat) as client:
        yield client


@pytest.fixture
def call(client, chat):
    address = f"ws://127.0.0.1:{client.base_url.port}/v1"
    sdk = openai.OpenAI(websocket_base_url=address, base_url=f"{client.base_url}/v1", api_key="none")
    with sdk.realtime.connect(model="gpt-realtime", websocket_connection_options={"proxy": None}) as link:
        yield Call(link)
    eventually(lambda: is_idle(chat.engine))


@pytest.fixture
def prompts(client, monkeypatch):
    """The messages of every reply that has been asked for."""
    seen, start = [], client.service.start_chat

    def note(messages, *arguments, **options):
        seen.append(messages)
        return start(messages, *arguments, **options)

    monkeypatch.setattr(client.service, "start_chat", note)
    return seen


@contextlib.contextmanager
def held_after_first_sound(chat, monkeypatch):
    """Lets the vocoder take one step, and no other until the block has ended."""
    steps, released = itertools.count(), threading.Event()
    before_each_step(monkeypatch, chat, "vocoder", lambda spans: next(steps) and released.wait())
    try:
        yield
    finally:
        released.set()


def test_a_spoken_turn_is_heard_and_answered(call, prompts, chat):
    assert call.session.audio.input.turn_detection.silence_duration_ms == 500
    call.speak()
    events = call.until("response.done")
    assert [each.type for each in events if not each.type.endswith(".delta")] == SPOKEN_TURN
    assert len({each.event_id for each in events}) == len(events)
    started, stopped, committed, *_, done = events
    assert started.item_id == stopped.item_id == committed.item_id
    assert 750 < started.audio_start_ms < 850 and 3750 < stopped.audio_end_ms < 3900

    ((system, question),) = prompts
    heard, rate = question["content"][0]["audio"]
    assert system["content"] == chat.prompts.speech_system and rate == 16000
    whole = RawReader("pcm", 24000, 16000).read(encoded(QUESTION), flush=True)
    np.testing.assert_array_equal(heard, whole[16 * started.audio_start_ms : 16 * stopped.audio_end_ms])
    transcript, usage = done.response.output[0].content[0].transcript, done.response.usage
    assert transcript == "".join(joined(events, "output_audio_transcript")) == chat.reply(prompts[0], speak=False).text
    assert done.response.status == "completed" and usage.input_token_details.audio_tokens == (len(heard) + 319) // 640
    assert len(sound_of(events)) == 960 * usage.output_token_details.audio_tokens > 0

    call.speak()
    assert call.until("input_audio_buffer.speech_started")[-1].audio_start_ms > 5100
    call.until("response.done")
    assert [each["role"] for each in prompts[1]] == ["system", "user", "assistant", "user"]
    assert prompts[1][2]["content"] == [{"type": "text", "text": transcript}]


def test_the_golden_image_case_in_text(call):
    (message,) = messages_of("image")
    url = "data:image/png;base64," + text_of(image_file(EXPECTED["image.image0"], "PNG"))
    call.update(output_modalities=["text"], instructions="You are a helpful assistant.")
    call.write(*(part.get("text") or {"type": "input_image", "image_url": url} for part in message["content"]))
    events = call.respond(metadata={"mine": "1"})
    assert "".join(joined(events, "output_text")) == CASES["image"]["text"] and not sound_of(events)
    assert events[-1].response.metadata == {"mine": "1"}
    cut = call.respond(max_output_tokens=2)[-1].response
    assert (cut.status, cut.status_details.reason, cut.usage.output_tokens) == ("incomplete", "max_output_tokens", 2)


def test_speaking_interrupts_and_truncating_keeps_what_was_heard(call, chat, prompts, monkeypatch):
    call.write("Hello.")
    with held_after_first_sound(chat, monkeypatch):
        call.send("response.create")
        first = call.until("response.output_audio.delta")[-1]
        assert call.refusal("response.create").code == "conversation_already_has_active_response"
        call.speak(encoded(QUESTION[:32000]))
        events = call.until("response.done")
    kinds, done = [each.type for each in events], events[-1].response
    assert kinds[-7:] == [SPOKEN_TURN[0], *SPOKEN_TURN[-6:]]
    assert (done.status, done.status_details.reason) == ("cancelled", "turn_detected")
    eventually(lambda: is_idle(chat.engine))

    where = {"item_id": first.item_id, "content_index": 0}
    assert "lasts 280 ms" in call.refusal("conversation.item.truncate", **where, audio_end_ms=281).message
    call.send("conversation.item.truncate", **where, audio_end_ms=0)
    assert [each.type for each in call.until("conversation.item.truncated")] == ["conversation.item.truncated"]
    call.speak(encoded(QUESTION[32000:]))
    assert call.until("response.done")[-1].response.status == "completed"
    assert [each["role"] for each in prompts[1]] == ["system", "user", "user"]


def test_a_turn_that_may_not_interrupt_is_answered_afterwards(call, chat, monkeypatch):
    call.update(audio={"input": {"turn_detection": {"type": "semantic_vad", "interrupt_response": False}}})
    call.write("Hello.")
    with held_after_first_sound(chat, monkeypatch):
        call.send("response.create")
        call.until("response.output_audio.delta")
        call.speak()
        call.until("conversation.item.done")
    assert [call.until("response.done")[-1].response.status for _ in range(2)] == ["completed"] * 2


def test_cancelling_and_hanging_up_free_every_stage(call, chat, monkeypatch):
    call.write("Hello.")
    assert call.refusal("response.cancel").code == "response_cancel_not_active"
    call.send("response.create")
    call.send("response.cancel")
    assert call.until("response.done")[-1].response.status_details.reason == "client_cancelled"
    with held_after_first_sound(chat, monkeypatch):
        call.send("response.create")
        call.until("response.output_audio.delta")
        call.link.close()


@pytest.mark.parametrize(("kind", "file_format"), [("audio/pcmu", "mulaw"), ("audio/pcma", "alaw")])
def test_a_telephone_call(call, kind, file_format):
    call.update(audio={"input": {"format": {"type": kind}}, "output": {"format": {"type": kind}, "voice": "ethan"}})
    call.speak(encoded(QUESTION, file_format, 8000), piece=160)
    events = call.until("response.done")
    assert 750 < events[0].audio_start_ms < 850
    assert len(sound_of(events)) == 160 * events[-1].response.usage.output_token_details.audio_tokens > 0
    assert RawReader(file_format, 8000, 8000).read(sound_of(events)).std() > 100
    change = {"audio": {"output": {"voice": "Chelsie"}}}
    assert call.refusal("session.update", session=change).code == "cannot_update_voice"


def test_manual_turns_and_their_transcripts(call, prompts):
    session = call.update(audio={"input": {"turn_detection": None, "transcription": {"model": "whisper-1"}}})
    assert session.audio.input.turn_detection is None and session.audio.output.voice == "Chelsie"
    call.speak()
    call.send("input_audio_buffer.clear")
    assert len(call.until("input_audio_buffer.cleared")) == 1
    assert call.refusal("input_audio_buffer.commit").code == "input_audio_buffer_commit_empty"
    call.speak(piece=10**6)
    call.send("input_audio_buffer.commit")
    *events, heard = call.until("conversation.item.input_audio_transcription.completed")
    assert [each.type for each in events] == SPOKEN_TURN[2:5] and heard.item_id == events[0].item_id
    assert heard.usage.seconds == len(QUESTION) / 16000 and heard.transcript and len(prompts) == 1


def test_items_are_placed_deleted_and_left_out(call, prompts):
    first, last = call.write("one"), call.write("three")
    call.write("two", role="assistant", previous_item_id=first)
    call.write("zero", role="system", previous_item_id="root")
    call.send("conversation.item.delete", item_id=first)
    aside = [{"type": "item_reference", "id": last}]
    events = call.respond(conversation="none", input=aside, output_modalities=["text"], instructions="Aside.")
    assert [each.type for each in events if each.type.startswith("conversation")] == ["conversation.item.deleted"]
    call.respond(output_modalities=["text"])
    assert [each["content"] for each in prompts[0]] == ["Aside.", [{"type": "text", "text": "three"}]]
    assert [each["content"][0]["text"] for each in prompts[1]] == ["zero", "two", "three"]


def test_the_oldest_turns_make_room(call, chat, prompts, monkeypatch):
    monkeypatch.setattr(chat.prompts, "_context_rows", 300)
    call.update(output_modalities=["text"], instructions="Be brief.")
    for number in range(12):
        call.write(f"{number} " + "word " * 10)
    done = call.respond()[-1].response
    assert done.status == "completed" and 100 < done.usage.input_tokens <= 225
    assert prompts[-1][0]["content"] == "Be brief." and prompts[-1][-1]["content"][0]["text"].startswith("11 ")
    huge = call.write("word " * 300)
    assert call.respond()[-1].response.status == "failed"
    call.send("conversation.item.delete", item_id=huge)
    assert call.respond()[-1].response.usage.input_tokens > 100


def test_bad_events_are_refused_and_change_nothing(call):
    def item(**part):
        return {"item": {"type": "message", "role": "user", "content": [part]}}

    mine = call.write("Hello.")
    for kind, fields, words in [
        ("session.update", {"session": {"instructions": "x", "audio": {"output": {"voice": "?"}}}}, "no voice"),
        ("session.update", {"session": {"audio": {"input": {"format": {"type": "mp3"}}}}}, "audio.input.format.type"),
        ("session.update", {"session": {"max_output_tokens": 0}}, "from 1 to 4096"),
        ("session.update", {"session": {"tools": [{"name": "f"}]}}, "tools must be left out"),
        ("session.update", {"session": {"model": "other"}}, "no model"),
        ("session.update", {"session": {"input_audio_format": "g711_ulaw"}}, "use audio.input.format"),
        ("session.update", {}, "needs an object"),
        ("input_audio_buffer.append", {"audio": "é"}, "base64"),
        ("conversation.item.create", item(type="input_image", image_url="data:;base64,AAAA"), "content[0]: the file"),
        ("conversation.item.create", item(type="input_image", image_url="photo.png"), "must be a data URL"),
        ("conversation.item.create", item(type="input_audio", audio="AAAA"), "must last from 100 ms"),
        ("conversation.item.create", item(type="input_text"), "has no text"),
        ("conversation.item.create", item(type="input_text", text="\ud800"), "item.content.0.text"),
        ("conversation.item.truncate", {"item_id": mine, "audio_end_ms": 0}, "the model has spoken"),
        ("conversation.item.delete", {"item_id": "other"}, "no item"),
        ("response.create", {"response": {"output_modalities": ["video"]}}, "output_modalities"),
        ("transcription_session.update", {}, "is not supported"),
    ]:
        error = call.refusal(kind, **fields)
        assert error.type == "invalid_request_error" and words in error.message
    assert call.update().instructions == ""
    assert call.respond(output_modalities=["text"])[-1].response.status == "completed"


@given(st.lists(st.integers(0, 2 * 24000 * 4), max_size=8).map(sorted))
def test_turns_do_not_depend_on_how_the_sound_is_cut(cuts):
    def turns(pieces):
        microphone = Microphone(Input())
        found = (event for piece in pieces for event in microphone.append(piece))
        return [event if isinstance(event, Started) else (event.end_ms, event.samples.tobytes()) for event in found]

    data = encoded(QUESTION)
    assert turns(data[start:end] for start, end in zip([0, *cuts], [*cuts, None], strict=True)) == turns([data])


def test_a_full_buffer_refuses_more_and_keeps_what_it_has():
    microphone = Microphone(Input(format=Format(rate=16000), turn_detection=None))
    microphone.append(bytes(32000 * 300))
    with pytest.raises(ValueError, match="takes 300 s"):
        microphone.append(bytes(2))
    assert len(microphone.commit()) == 16000 * 300


@pytest.mark.parametrize(
    ("text", "status", "end_ms", "kept"),
    [
        ("One two three four.", "completed", 500, "One two"),
        ("One two three four.", "completed", 1000, "One two three four."),
        ("今天天气很好。", "completed", 450, "今天天"),
        ("word " * 40, "incomplete", 1000, "word word word"),
    ],
)
def test_truncation_cuts_at_a_word(text, status, end_ms, kept):
    (item := Item("assistant", [Content("output_audio", text)], status=status, audio_ms=1000)).truncate(end_ms)
    assert item.content[0].text == kept


def test_a_conversation_stays_within_its_limits(monkeypatch):
    monkeypatch.setattr(limits, "CONVERSATION_ITEMS", 5)
    monkeypatch.setattr(limits, "CONVERSATION_BYTES", 35)
    conversation = Conversation()
    for number in range(9):
        conversation.add(Item("user" if number else "system", [Content("input_text", str(number) * 10)]))
    assert [item.content[0].text[:1] for item in conversation.items] == ["0", "", "", "7", "8"]
