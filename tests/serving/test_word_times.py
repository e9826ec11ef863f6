"""Word times and voices' transcripts on every route. The model speaks noise, so the words get equal shares of it."""

import base64
import json
import threading

import pytest
from typer.testing import CliRunner

from omnijax.bench.events import Events, decoded_size
from omnijax.cli import app
from omnijax.errors import InputError
from omnijax.serving.settings import Launch, ServerSettings
from tests.helpers import eventually, is_idle
from tests.listening.support import evenly, hearing
from tests.serving.support import body, error_of, events, of_type, post, serving, speak, talking, upload

TEXT = "Pay $5, Zoë. [pause 1s] 你好。"
TIMES = [("Pay", 0, 160), ("$5,", 160, 320), ("Zoë.", 320, 480), ("你", 1480, 1720), ("好。", 1720, 1960)]
ASKED = {"input": TEXT, "word_timestamps": True, "normalize": True, "max_new_tokens": None}


@pytest.fixture
def timed(tts, tiny_ears, stop_at, monkeypatch):
    stop_at(6)
    monkeypatch.setattr(tts.requests.prompts, "knows_pauses", False)
    monkeypatch.setattr(tts, "transcriber", tiny_ears)
    monkeypatch.setattr(tiny_ears.listener, "align", evenly)
    with serving(tts) as client:
        yield client


def times(timestamps):
    return [(each["word"], each["start_ms"], each["end_ms"]) for each in timestamps]


def test_a_whole_reply_has_them_in_a_header_unless_they_are_too_long(timed):
    reply = speak(timed, **ASKED, speed=2)
    assert times(json.loads(reply.headers["X-Word-Timestamps"])) == [(x, a // 2, b // 2) for x, a, b in TIMES]
    assert reply.content == speak(timed, **ASKED | {"word_timestamps": None}, speed=2, stream=False).content
    long = speak(timed, **ASKED | {"input": "好" * 99})
    assert "X-Word-Timestamps" not in long.headers and "oversize" in long.headers["X-Word-Timestamps-Omitted"]
    assert len(timed.get(f"/v1/audio/speech/{long.headers['X-Request-Id']}").json()["timestamps"]) == 99


def test_a_batch_has_them_where_they_are_asked_for(timed):
    fields = body(**ASKED, items=[{"input": TEXT}, {"input": "Hi.", "word_timestamps": False}])
    first, second = post(timed, "/v1/audio/speech/batch", fields).json()["results"]
    assert times(first["timestamps"]) == TIMES and "timestamps" not in second


def test_all_the_audio_is_sent_while_no_word_has_its_times(timed, tiny_ears, monkeypatch):
    may_align, seen = threading.Event(), Events()

    def held(*arguments):
        assert may_align.wait(60)
        return (yield from evenly(*arguments))

    monkeypatch.setattr(tiny_ears.listener, "align", held)
    fields, text, size = body(**ASKED, response_format="pcm", stream_format="sse"), b"", 0
    with timed.stream("POST", "/v1/audio/speech", json=fields) as reply:
        for part in reply.iter_bytes(chunk_size=None):
            text, size = text + part, size + sum(map(decoded_size, seen.add(part)))
            if size == 2 * 24 * 1960 and not may_align.is_set():
                assert not seen.num_words and seen.fault
                may_align.set()
    *others, done = events(type(reply)(200, content=text))
    sent = [word for each in of_type(others, "speech.audio.timestamps") for word in each["timestamps"]]
    assert times(sent) == times(done["timestamps"]) == TIMES and (seen.num_words, seen.fault) == (5, None)


@pytest.mark.parametrize("stream_audio", [True, False])
def test_the_socket_sends_chunks_as_vllm_omni_does(timed, stream_audio):
    config = {"stream_audio": stream_audio, "word_timestamps": True, "max_new_tokens": None, "response_format": "pcm"}
    with talking(timed, config=config) as talk:
        messages = talk.say("One two. ", "Three.")
    assert not any(isinstance(message, bytes) for message in messages)
    for done, words in zip(of_type(messages, "audio.done"), (["One", "two."], ["Three."]), strict=True):
        *sound, last = (x for x in of_type(messages, "audio.chunk") if x["sentence_index"] == done["sentence_index"])
        assert [chunk["chunk_id"] for chunk in (*sound, last)] == list(range(len(sound) + 1))
        assert sum(len(base64.b64decode(chunk["audio_b64"])) for chunk in sound) == done["total_bytes"]
        assert [chunk["chunk_start_ms"] for chunk in sound] + [480] == [0] + [chunk["chunk_end_ms"] for chunk in sound]
        assert [chunk["timestamps"] for chunk in sound] == [None] * len(sound) and last["audio_b64"] == ""
        assert [word["word"] for word in last["timestamps"]] == words and last["timestamps"][-1]["end_ms"] == 480


def test_an_aligner_that_fails_ends_its_request_with_an_error(timed, tts, tiny_ears, monkeypatch):
    monkeypatch.setattr(tiny_ears.listener, "align", lambda *arguments: 1 / 0)
    assert speak(timed, **ASKED).status_code == 500
    eventually(lambda: is_idle(tts.engine))


def test_the_benchmark_asks_for_them_and_counts_the_audio_in_events(timed, tmp_path):
    flags = f"--url {timed.base_url} --runs standard:2:2 --references 0 --json"
    for name, more in (("plain", []), ("timed", ["--word-timestamps"])):
        assert CliRunner().invoke(app, ["bench", *flags.split(), str(tmp_path / name), *more]).exit_code == 0
    plain, with_times = (json.loads((tmp_path / name).read_text()) for name in ("plain", "timed"))
    assert with_times["word_timestamps"] and with_times["runs"][0]["audio_s"] == plain["runs"][0]["audio_s"]


def test_a_server_may_make_them_its_default(tts, timed):
    with serving(tts, word_timestamps=True) as client:
        assert "X-Word-Timestamps" in speak(client, response_format="wav").headers
        assert "X-Word-Timestamps" not in speak(client, response_format="wav", word_timestamps=False).headers
    with pytest.raises(InputError, match="add --transcriber"):
        Launch(settings=ServerSettings(word_timestamps=True))


def test_a_voice_is_stored_with_what_is_heard_in_it(timed, tts, tiny_ears, monkeypatch):
    monkeypatch.setattr(tiny_ears, "transcribe", lambda clip: hearing("As heard."))
    assert upload(timed, "anna", transcribe="true").json()["ref_text"] == "As heard."
    assert tts.speakers.store.get("anna").ref_text == "As heard."
    assert upload(timed, "bo", transcribe="true", ref_text="Typed.").json()["ref_text"] == "Typed."
    monkeypatch.setattr(tiny_ears, "transcribe", lambda clip: hearing(""))
    assert error_of(upload(timed, "cy", transcribe="true")) == (400, "audio_sample")
    assert tts.speakers.store.get("cy") is None


def test_a_model_that_needs_a_transcript_is_given_one_that_is_heard_once(timed, tts, tiny_ears, monkeypatch):
    heard = []
    monkeypatch.setattr(tiny_ears, "transcribe", lambda clip: heard.append(clip) or hearing("As heard."))
    monkeypatch.setattr(tts.requests.prompts, "needs_transcript", True)
    upload(timed, "anna")
    typed = speak(timed, voice="anna", ref_text="As heard.").content
    assert heard == [] and [speak(timed, voice="anna").content for _ in range(2)] == [typed] * 2 and len(heard) == 1


def test_a_server_with_no_transcriber_names_the_flag(client):
    for reply in (speak(client, word_timestamps=True), upload(client, "anna", transcribe="true")):
        assert reply.status_code == 400 and "--transcriber" in reply.json()["error"]["message"]
