"""Normalising, respellings, pauses, G.711 and the guard against dropped text, from Python and on each route."""

import base64
import itertools

import numpy as np
import pytest

from tests.helpers import scheduler_of
from tests.serving.sockets.test_sockets import create
from tests.serving.support import (
    FRAME_BYTES,
    audio_of,
    body,
    error_of,
    events,
    metric,
    of_type,
    post,
    serving,
    speak,
    talking,
)

WRITTEN, SPOKEN = "**SQL** is $12.50.", "sequel is twelve dollars and fifty cents."
ASKED = {"normalize": True, "pronunciations": {"SQL": "sequel"}}
LONG = "The ferry left the harbour a little after dawn, and the passengers stood along the rail."


def prompts_of(streams):
    return [stream.request.rows.tolist() for stream in streams]


def test_every_route_reads_the_text_alike(client, tts, streams, stop_at):
    stop_at(12)
    assert [cue.text for cue in tts.speak(WRITTEN, **ASKED).segments] == [WRITTEN]
    done = events(speak(client, input=WRITTEN, stream_format="sse", subtitles="srt", **ASKED))[-1]
    assert WRITTEN in done["subtitles"]
    post(client, "/v1/audio/speech/batch", {"items": [body(input=WRITTEN)], **ASKED})
    with talking(client, config=ASKED) as talk:
        messages = talk.say("``", "`\nx = 1. Y\n`", "``\n**SQL** is $12", ".", "50.")
    assert [message["sentence_text"] for message in of_type(messages, "audio.start")] == [WRITTEN]
    with talking(client, "/v1/realtime") as talk:
        talk.send("session.update", session=ASKED)
        create(talk, WRITTEN)
        talk.until("response.done")
    assert prompts_of(streams) == [tts.prepare(SPOKEN).rows.tolist()] * 5
    assert np.array_equal(tts.prepare(WRITTEN, **ASKED).rows, tts.prepare(SPOKEN).rows)


def test_a_server_has_defaults(tts, streams):
    with serving(tts, **ASKED) as client:
        speak(client, input=WRITTEN)
        speak(client, input="SQL 2 go", normalize=False, pronunciations={"go": "went"})
        assert error_of(speak(client, pronunciations={" ": "a"})) == (400, "pronunciations")
        assert error_of(speak(client, pronunciations={str(n): "a" for n in range(1001)})) == (400, "pronunciations")
    assert prompts_of(streams) == [tts.prepare(text).rows.tolist() for text in (SPOKEN, "sequel 2 went")]


def test_a_pause_is_silence_between_the_cues(client, tts, stop_at, monkeypatch):
    stop_at(2)
    monkeypatch.setattr(tts.requests.prompts, "knows_pauses", False)
    speech = tts.speak('[pause 0.5s] One. <break time="1500ms"/> Two.', seed=1)
    assert speech.segments == [("One.", 0.5, 0.66), ("Two.", 2.16, 2.32)]
    assert not speech.audio[:, round(0.66 * 48000) : round(2.16 * 48000)].any() and speech.audio.shape[1] == 111360
    with talking(client, config={"response_format": "pcm"}) as talk:
        assert len(audio_of(talk.say("One. [pau", "se 2s] Two. ", "[pause 2s]"))) == (4 + 50) * FRAME_BYTES
    assert error_of(speak(client, input="One. [pause 31s] Two.")) == (400, "input")


def test_a_wordless_text_does_not_reach_the_model(client, tts, streams):
    speech = tts.speak("* * *")
    assert (speech.audio.any(), speech.frames.shape, speech.segments) == (False, (0, 3), [])
    assert speak(client, input="...", response_format="pcm").content == bytes(12000)
    assert speak(client, input="😀").status_code == 200 and not streams


@pytest.mark.parametrize(("name", "kind"), [("mulaw", "audio/pcmu"), ("alaw", "audio/pcma")])
def test_g711_is_streamed_at_8_khz(client, stop_at, name, kind):
    stop_at(5)
    reply = speak(client, response_format=name)
    headers = [
        reply.headers.get(f) for f in ("Content-Type", "X-Sample-Rate", "X-Channels", "X-Bit-Depth", "Content-Length")
    ]
    assert (headers, len(reply.content)) == ([kind, "8000", "1", "8", None], 3200)
    with talking(client, config={"response_format": name, "stream_audio": True, "max_new_tokens": 10}) as talk:
        assert audio_of(talk.say("Hello.")) == reply.content
    with talking(client, "/v1/realtime") as talk:
        talk.send("session.update", session={"audio": {"output": {"format": {"type": kind}}}})
        create(talk, "Hello.")
        deltas = of_type(talk.until("response.done"), "response.output_audio.delta")
    assert sum(len(base64.b64decode(message["delta"])) for message in deltas) == 3200


@pytest.fixture
def lengths(tts, monkeypatch):
    """Makes the model stop after so many frames in each of its tries."""
    take = scheduler_of(tts).on_frame

    def set_lengths(*frames):
        tries = {}

        def on_frame(span, frame, stop):
            number = tries.setdefault(span.progress.input.seed, len(tries))
            return take(span, frame, span.frame_index >= frames[number])

        monkeypatch.setattr(scheduler_of(tts), "on_frame", on_frame)

    return set_lengths


def test_a_piece_that_is_far_too_short_is_drawn_again(tts, streams, lengths, caplog):
    lengths(3, 40)
    speech = tts.speak(LONG, seed=1, split="none")
    assert (len(speech.frames), speech.audio.shape[1], speech.finish_reason) == (40, 40 * 3840, "stop")
    assert "drawn again" in caplog.text
    assert all(a.request.seed != b.request.seed for a, b in itertools.pairwise(streams))


def test_one_that_stays_short_or_was_sent_is_reported(client, streams, lengths):
    before = metric(client, "guard_stops_total", guard="short")
    lengths(3, 5, 4)
    reply = speak(client, input=LONG, split="none", response_format="pcm", stream=False, max_new_tokens=None)
    assert len(reply.content) == 5 * FRAME_BYTES and "words are probably missing" in reply.headers["X-Warning"]
    lengths(3)
    done = events(speak(client, input=LONG, split="none", stream_format="sse", max_new_tokens=None))[-1]
    assert "words are probably missing" in done["warning"] and len(streams) == 4
    assert metric(client, "guard_stops_total", guard="short") == before + 2
