import dataclasses
import json
import threading

import httpx
import numpy as np
import openai
import pytest
from websockets.exceptions import InvalidStatus

from benchmarks.harness import SENTENCES, running_server
from omnijax.errors import InputError
from omnijax.evaluation.scoring import words
from omnijax.listening.transcript import Segment, Transcript
from omnijax.serving import limits
from omnijax.serving.models import fetch_and_check
from omnijax.serving.settings import Launch
from tests.helpers import eventually, noise, wav_bytes
from tests.listening.support import RATE, spoken
from tests.serving.support import CLIP, error_of, events, metric, serving, speak, talking

ROUTE = "/v1/audio/transcriptions"


@pytest.fixture(scope="module")
def listening(ears):
    with serving(ears) as client:
        yield client


def send(client, clip=CLIP, headers=None, **fields):
    return client.post(ROUTE, data=fields, files={"file": ("a.wav", clip)}, headers=headers)


def test_openais_client(real_mimi, listening):
    sdk = openai.OpenAI(base_url=f"{listening.base_url}/v1", api_key="x", max_retries=0)

    def create(**fields):
        clip = "a.wav", wav_bytes(spoken(0)[None], RATE)
        return sdk.audio.transcriptions.create(model="whisper-1", file=clip, **fields)

    before, plain = metric(listening, "transcribed_audio_seconds_total"), create()
    assert words(plain.text) == words(SENTENCES[0]) and plain.usage.seconds == 3
    verbose = create(response_format="verbose_json", timestamp_granularities=["word", "segment"], language="en")
    assert (verbose.language, verbose.duration) == ("english", len(spoken(0)) / RATE)
    assert [word.word for word in verbose.words] == plain.text.split() == verbose.segments[0].text.split()
    type(verbose).model_validate(verbose.to_dict())
    delta, done = create(stream=True)
    assert (delta.delta, done.text, done.type) == (plain.text, plain.text, "transcript.text.done")
    assert metric(listening, "transcribed_audio_seconds_total") == pytest.approx(before + 3 * verbose.duration)
    assert [model.id for model in sdk.models.list()] == ["whisper-base"] == [sdk.models.retrieve("whisper-1").id]


def test_each_format(listening, ears, monkeypatch):
    def transcribe(clip, progress, **options):
        progress(heard := Transcript([Segment(" Grüß <b>dich", 0.5, 61)], "de", 62))
        return heard

    monkeypatch.setattr(ears, "transcribe", transcribe)
    assert send(listening, response_format="text").text == "Grüß <b>dich\n"
    assert send(listening, response_format="srt").text == "1\n00:00:00,500 --> 00:01:01,000\nGrüß ‹b>dich\n\n"
    assert send(listening, response_format="vtt").text.startswith("WEBVTT\n\n1\n00:00:00.500 --> 00:01:01.000\n")
    assert {"segments", "words"} & send(listening, response_format="verbose_json").json().keys() == {"segments"}


@pytest.mark.parametrize(
    ("fields", "expected"),
    [
        ({"clip": b"not audio"}, (400, "file")),
        ({"clip": b"", "stream": "true"}, (400, "file")),
        ({"model": "tts-1"}, (404, "model")),
        ({"language": "xx"}, (400, "language")),
        ({"temperature": "nan"}, (400, "temperature")),
        ({"response_format": "diarized_json"}, (400, "response_format")),
        ({"timestamp_granularities[]": "word"}, (400, "timestamp_granularities")),
        ({"stream": "true", "response_format": "srt"}, (400, "stream")),
        ({f"field{index}": "" for index in range(99)}, (400, None)),
    ],
)
def test_a_bad_request_names_its_field(listening, fields, expected):
    assert error_of(send(listening, **fields)) == expected


def test_a_form_may_be_larger_than_other_bodies(listening, monkeypatch):
    monkeypatch.setattr(limits, "BODY_BYTES", 1000)
    assert send(listening).json()["text"] == ""
    assert listening.post(ROUTE, content=CLIP).status_code == 413
    monkeypatch.setattr(limits, "UPLOAD_BYTES", 1000)
    assert send(listening).status_code == 413


def test_each_kind_of_server_names_the_other_route(listening, client):
    assert ROUTE in speak(listening).json()["error"]["message"]
    assert ROUTE in listening.get("/v1/audio/voices").json()["error"]["message"]
    with pytest.raises(InvalidStatus, match="400"), talking(listening):
        pass
    assert ROUTE in listening.get("/openapi.json").json()["paths"] and listening.get("/health").status_code == 200
    assert "--transcriber" in send(client).json()["error"]["message"]


def test_a_keys_limit_holds_until_a_clip_whose_client_has_gone_is_dropped(ears, tmp_path, monkeypatch):
    (keys := tmp_path / "keys.toml").write_text('[one]\nkey = "a-long-enough-key-1"\nmax_streams = 1\n')
    key, may_go_on, heard = {"Authorization": "Bearer a-long-enough-key-1"}, threading.Event(), []

    def transcribe(clip, progress, **options):
        while len(heard) < 1000:
            heard.append(progress(Transcript([Segment(" More.", 0, 1)], "en", 1)))
            may_go_on.wait()
            threading.Event().wait(0.01)

    with serving(ears, api_keys_file=keys) as client:
        assert send(client).status_code == 401
        with monkeypatch.context() as patch:
            patch.setattr(ears, "transcribe", transcribe)
            with client.stream("POST", ROUTE, data={"stream": "true"}, files={"file": CLIP}, headers=key):
                assert send(client, headers=key).status_code == 429
        may_go_on.set()
        eventually(lambda: metric(client, "key_streams") == 0)
        assert len(heard) < 1000 and send(client, headers=key).status_code == 200
        assert metric(client, "key_transcribed_seconds_total", key="one") == 1


def test_a_stream_that_fails_ends_with_an_error_and_is_cut_off(listening, ears, monkeypatch):
    def transcribe(clip, progress, **options):
        progress(Transcript([Segment(" So far.", 0, 1)], "en", 1))
        raise InputError("the clip holds NaN", "file")

    monkeypatch.setattr(ears, "transcribe", transcribe)
    text = ""
    with (
        listening.stream("POST", ROUTE, data={"stream": "true"}, files={"file": CLIP}) as reply,
        pytest.raises(httpx.RemoteProtocolError),
    ):
        for part in reply.iter_text():
            text += part
    assert [each["type"] for each in events(httpx.Response(200, text=text))] == ["transcript.text.delta", "error"]


def test_flags_for_speech_are_refused_for_a_transcriber(tiny, tiny_whisper):
    fetch_and_check(launch := Launch(str(tiny_whisper)))
    with pytest.raises(InputError, match="takes no --quantize"):
        fetch_and_check(dataclasses.replace(launch, quantize="int8"))
    with pytest.raises(ValueError, match="is a talker, and a transcriber is needed"):
        fetch_and_check(Launch(str(tiny), transcriber=str(tiny)))


def test_a_worker_speaks_and_transcribes_through_one_engine(tiny, tiny_whisper, tiny_ears):
    clip = wav_bytes(noise(0, 1, RATE) * np.sin(np.arange(RATE) / 2000), RATE)
    flags = "-m", str(tiny), "--transcriber", str(tiny_whisper), "--workers", "1", "--max-streams", "4"
    with running_server(*flags) as server, httpx.Client(base_url=f"http://127.0.0.1:{server.port}", timeout=60) as http:
        heard = send(http, clip, model="tiny-whisper", response_format="verbose_json").json()
        assert heard == heard | {"text": tiny_ears.transcribe(clip).text, "duration": 1}
        assert server.layout() == (48000, 2)
        [word] = json.loads(speak(http, word_timestamps=True).headers["X-Word-Timestamps"])
        assert word["word"] == "Hello." and metric(http, "transcriptions_total") == 1
        assert [model["id"] for model in http.get("/v1/models").json()["data"]] == [tiny.name, "tiny-whisper"]
