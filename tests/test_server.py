"""The routes, over real HTTP on loopback."""

import base64
import concurrent.futures
import contextlib
import json
import socket
import threading

import httpx
import numpy as np
import pytest
import uvicorn

import omnijax
from omnijax.audio.reading import decode_clip
from omnijax.audio.resampling import resample
from omnijax.serving.app import create_app
from tests.checkpoints import write_tiny
from tests.helpers import assert_within, compilations, eventually, is_idle, noise, wav_bytes

CLIP = wav_bytes(noise(0, 1, 24000), 24000)
CLIP_URL = "data:audio/wav;base64," + base64.b64encode(CLIP).decode()
NATIVE = {"response_format": "pcm", "sample_rate": 48000, "channels": 2}
STEP = 2**-15  # of a 16-bit sample


@contextlib.contextmanager
def serving(tts):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        server = uvicorn.Server(uvicorn.Config(create_app(tts), log_level="critical"))
        thread = threading.Thread(target=server.run, args=([listener],))
        thread.start()
        try:
            with httpx.Client(base_url=f"http://127.0.0.1:{listener.getsockname()[1]}", timeout=120) as client:
                yield client
        finally:
            server.should_exit = True
            thread.join()


@pytest.fixture(scope="module")
def tts(tiny):
    model = omnijax.load(tiny, dtype="float32", max_streams=3, for_server=True)
    model.engine.max_queue = 4
    model.warm_up()
    return model


@pytest.fixture(scope="module")
def client(tts):
    with serving(tts) as client:
        yield client


@pytest.fixture
def gate(tts, monkeypatch):
    """Each talker step takes one release of this semaphore, so a test decides how far speech gets."""
    semaphore, run = threading.Semaphore(0), tts.engine.device.run_talker
    monkeypatch.setattr(tts.engine.device, "run_talker", lambda spans: semaphore.acquire() and run(spans))
    yield semaphore
    semaphore.release(10**5)
    eventually(lambda: is_idle(tts.engine))


def body(**fields):
    return {"input": "Hello.", "seed": 1, "max_new_tokens": 10} | fields


def speak(client, **fields):
    return client.post(
        "/v1/audio/speech", content=json.dumps(body(**fields)), headers={"Content-Type": "application/json"}
    )


def samples(reply):
    assert reply.status_code == 200, reply.text
    return np.frombuffer(reply.content, "<i2").reshape(-1, int(reply.headers["X-Channels"])).T * STEP


def test_health_and_models(client):
    assert client.get("/health").json() == {"status": "healthy"}
    assert [model["id"] for model in client.get("/v1/models").json()["data"]] == ["talker"]
    assert client.get("/v1/nothing").json()["error"]["type"] == "invalid_request_error"
    assert "/v1/audio/speech" in client.get("/openapi.json").json()["paths"]


def test_pcm_is_what_the_python_api_says_in_any_layout(client, tts):
    want = tts.codec.decode(tts.speak("Hello.", seed=1, max_frames=10).frames)
    assert 0.02 < want.std() < np.abs(want).max() < 1
    assert_within(samples(speak(client, **NATIVE)), want, STEP)
    for fields, rate in (({}, 24000), ({"sample_rate": 8000}, 8000), ({"sample_rate": 44100}, 44100)):
        reply = speak(client, response_format="pcm", **fields)
        assert [reply.headers[f"X-{name}"] for name in ("Sample-Rate", "Channels", "Bit-Depth")] == [
            str(rate),
            "1",
            "16",
        ]
        assert len(reply.content) == 2 * rate * 8 // 10
        assert_within(samples(reply), resample(want.mean(axis=0, keepdims=True), 48000, rate), 2 * STEP)


def test_containers_keep_the_models_layout(client):
    want = samples(speak(client, **NATIVE))
    wav, mp3 = speak(client, response_format="wav"), speak(client, model="tts-1", voice="alloy", speed=1.0)
    assert (wav.headers["Content-Type"], wav.headers["X-Finish-Reason"]) == ("audio/wav", "length")
    assert int.from_bytes(wav.content[40:44], "little") == int(wav.headers["Content-Length"]) - 44
    assert_within(decode_clip(wav.content)[0], want, STEP)
    audio, rate = decode_clip(mp3.content)
    assert (mp3.headers["Content-Type"], mp3.headers["Transfer-Encoding"], rate) == ("audio/mpeg", "chunked", 48000)
    delayed = audio[:, 1105 : 1105 + want.shape[1]]
    assert np.corrcoef(delayed.ravel(), want.ravel())[0, 1] > 0.7  # MP3 drops the top third of white noise


def test_asking_for_a_stream_or_against_one(client):
    streamed = speak(client, response_format="wav", stream_format="audio")
    assert streamed.content[4:8] == streamed.content[40:44] == b"\xff" * 4
    assert streamed.content[44:] == speak(client, **NATIVE).content
    assert speak(client, stream=False).headers["X-Finish-Reason"] == "length"

    events = speak(client, stream=True, **NATIVE)
    *deltas, done = (json.loads(line[6:]) for line in events.text.splitlines() if line.startswith("data: "))
    assert events.headers["Content-Type"] == "text/event-stream"
    assert b"".join(base64.b64decode(delta["audio"]) for delta in deltas) == streamed.content[44:]
    assert (done["type"], done["finish_reason"], done["usage"]["output_tokens"]) == ("speech.audio.done", "length", 10)


@pytest.mark.parametrize("ref_text", [None, "Before."])
def test_references_and_settings_reach_the_model(client, tts, ref_text):
    settings = {"ref_text": ref_text, "instructions": "Softly.", "temperature": 0.3, "top_k": 9, "seed": -5}
    want = tts.speak("Hello.", CLIP, language="Portuguese", max_frames=10, **settings).audio
    reply = speak(client, ref_audio=CLIP_URL, voice="anyone", language="pt-BR", **settings, **NATIVE)
    assert_within(samples(reply), want, STEP)


def test_the_seed_header_repeats_a_request(client):
    first = speak(client, seed=None, **NATIVE)
    assert speak(client, seed=int(first.headers["X-Seed"]), **NATIVE).content == first.content
    assert speak(client, seed=None, **NATIVE).content != first.content


def test_concurrent_requests_equal_lone_ones_and_nothing_compiles(client):
    def call(i):
        clip = "data:;base64," + base64.urlsafe_b64encode(wav_bytes(noise(i, 2, 3000 * i + 999), 8000)).decode()
        return samples(speak(client, input="Word. " * (5 * i + 1), seed=i, ref_audio=clip.rstrip("="), **NATIVE))

    with compilations() as compiled, concurrent.futures.ThreadPoolExecutor(7) as pool:
        for index, together in enumerate(list(pool.map(call, range(7)))):
            assert_within(together, call(index), STEP)
    assert compiled == []


@pytest.mark.parametrize(
    ("fields", "param"),
    [
        ({"input": None}, "input"),
        ({"input": "  "}, "input"),
        ({"input": "\ud800"}, "input"),
        ({"input": "word " * 999}, "input"),
        ({"voice": "typo"}, "voice"),
        ({"voice": {"id": "\ud800"}}, "voice"),
        ({"response_format": "midi"}, "response_format"),
        ({"speed": 2}, "speed"),
        ({"sample_rate": 12345}, "sample_rate"),
        ({"sample_rate": 0, "response_format": "wav"}, "sample_rate"),
        ({"channels": 3}, "channels"),
        ({"seed": 2**70}, "seed"),
        ({"max_new_tokens": 0}, "max_new_tokens"),
        ({"temperature": float("nan")}, "temperature"),
        ({"language": "Klingon"}, "language"),
        ({"ref_text": "No clip."}, "ref_text"),
        ({"ref_audio": "clip.wav"}, "ref_audio"),
        ({"ref_audio": "data:audio/wav;base64,é"}, "ref_audio"),
        ({"ref_audio": "data:audio/wav;base64,aGVsbG8="}, "ref_audio"),
    ],
)
def test_a_bad_field_is_a_400_that_names_it(client, fields, param):
    reply = speak(client, **fields)
    assert (reply.status_code, reply.json()["error"]["param"]) == (400, param)


def test_errors_say_what_is_malformed(client):
    reply = client.post("/v1/audio/speech", content=b'{"input": "Hi.",}', headers={"Content-Type": "application/json"})
    assert "not valid JSON" in reply.json()["error"]["message"]
    assert "not valid base64" in speak(client, ref_audio="data:audio/wav;base64,!!!").json()["error"]["message"]


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_json_with_a_byte_order_mark(client, encoding):
    content = json.dumps(body(**NATIVE)).encode(encoding)
    reply = client.post("/v1/audio/speech", content=content, headers={"Content-Type": "application/json"})
    assert reply.content == speak(client, **NATIVE).content


def test_a_known_data_url_is_not_decoded_again(client, monkeypatch):
    first = speak(client, ref_audio=CLIP_URL, **NATIVE)
    monkeypatch.setattr("omnijax.serving.schema.base64", None)
    assert samples(speak(client, ref_audio=CLIP_URL, **NATIVE)).tolist() == samples(first).tolist()


def test_bad_bodies_and_models(client, monkeypatch):
    for content in (b"", b"{", b"[]", b"\xff", b"[" * 100_000):
        reply = client.post("/v1/audio/speech", content=content, headers={"Content-Type": "application/json"})
        assert (reply.status_code, reply.json()["error"]["type"]) == (400, "invalid_request_error")
    assert speak(client, model="other").json()["error"]["code"] == "model_not_found"
    monkeypatch.setattr("omnijax.serving.app.MAX_BODY_BYTES", 1000)
    assert speak(client, ref_audio=CLIP_URL).status_code == 413


def test_unknown_fields_are_named_as_text(client):
    reply = speak(client, **{"task_type": "Base", "a\r\nEvil: 你": 1})
    assert reply.headers["X-Ignored-Fields"] == "task_type, a%0D%0AEvil: %E4%BD%A0"
    assert "Evil" not in reply.headers


def test_audio_arrives_while_it_is_made_and_hanging_up_frees_the_slot(client, tts, gate):
    gate.release(2)
    with client.stream("POST", "/v1/audio/speech", json=body(max_new_tokens=300, **NATIVE)) as reply:
        assert next(reply.iter_raw())
        (stream,) = tts.engine.scheduler.running
    eventually(lambda: stream.cancelled)


def test_hanging_up_before_the_first_audio_cancels(client, tts, gate):
    with pytest.raises(httpx.ReadTimeout):
        client.post("/v1/audio/speech", json=body(response_format="wav"), timeout=0.5)
    eventually(lambda: [stream.cancelled for stream in tts.engine.scheduler.running] == [True])


def test_past_the_queue_requests_get_429(client, tts, gate):
    with concurrent.futures.ThreadPoolExecutor(7) as pool:
        admitted = [pool.submit(speak, client) for _ in range(7)]
        eventually(lambda: tts.engine.num_requests == 7)
        refused, health = speak(client), client.get("/health")
        gate.release(10**5)
    assert (refused.status_code, refused.headers["Retry-After"], health.status_code) == (429, "1", 200)
    assert [future.result().status_code for future in admitted] == [200] * 7


def test_a_failure_never_passes_for_success(client, tts, monkeypatch):
    run = tts.engine.device.run_talker
    with monkeypatch.context() as patch:
        patch.setattr(tts.engine.device, "run_talker", lambda spans: 1 / 0 if spans[0].frame_index > 5 else run(spans))
        with pytest.raises(httpx.RemoteProtocolError):
            speak(client, **NATIVE)
        assert speak(client, response_format="wav").json()["error"]["type"] == "server_error"
    assert speak(client).status_code == client.get("/health").status_code == 200


def test_a_model_that_stops_at_once_and_then_a_lost_device(tmp_path, monkeypatch):
    silent = omnijax.load(write_tiny(tmp_path, stop_lean=30), dtype="float32", max_streams=3, for_server=True)
    with serving(silent) as client:
        for file_format, size in (("pcm", 0), ("wav", 44), ("mp3", 0)):
            reply = speak(client, response_format=file_format)
            assert (reply.status_code, len(reply.content), reply.headers["X-Finish-Reason"]) == (200, size, "stop")
        for method in ("run_talker", "reset"):
            monkeypatch.setattr(silent.engine.device, method, lambda *args: 1 / 0)
        assert speak(client).status_code == 500
        assert client.get("/health").status_code == 503
        assert speak(client).status_code == 500
