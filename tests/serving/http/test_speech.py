"""The speech route, over real HTTP on loopback."""

import base64
import concurrent.futures
import json
import logging

import httpx
import numpy as np
import pytest

from omnijax.audio.reading import decode_clip
from omnijax.audio.resampling import resample
from omnijax.serving.settings import COMPATS
from tests.helpers import assert_within, before_each_step, compilations, eventually, noise, scheduler_of, wav_bytes
from tests.serving.support import (
    CLIP,
    CLIP_URL,
    NATIVE,
    STEP,
    body,
    data_url,
    error_of,
    events,
    metric,
    post,
    samples,
    serving,
    speak,
    upload,
)


def test_health_and_models(client):
    assert client.get("/health").json() == {"status": "healthy"}
    assert [model["id"] for model in client.get("/v1/models").json()["data"]] == ["talker"]
    assert client.get("/v1/audio/models").json()["models"][0]["id"] == "talker"
    assert client.get("/v1/nothing").json()["error"]["type"] == "invalid_request_error"
    assert "/v1/audio/speech" in client.get("/openapi.json").json()["paths"]


def test_the_description_has_the_key_the_defaults_and_a_batchs_input(tts):
    with serving(tts, api_key="sesame", compat=COMPATS["vllm-omni"]) as client:
        api = client.get("/openapi.json").json()
    schemas, paths = api["components"]["schemas"], api["paths"]
    assert [path for path in ("/health", "/v1/models") if "security" in paths[path]["get"]] == ["/v1/models"]
    defaults = {name: field.get("default") for name, field in schemas["SpeechRequest"]["properties"].items()}
    assert (defaults["response_format"], defaults["temperature"]) == ("wav", tts.requests.defaults["temperature"])
    assert schemas[schemas["BatchRequest"]["properties"]["items"]["items"]["$ref"].split("/")[-1]]["required"] == [
        "input"
    ]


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
    wav, mp3 = speak(client, response_format="wav"), speak(client, model="tts-1", voice="default", speed=1.0)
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

    reply = speak(client, stream=True, **NATIVE)
    *deltas, done = events(reply)
    assert reply.text.startswith("event: speech.audio.delta\ndata: {")
    assert reply.headers["Content-Type"] == "text/event-stream"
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
        ({"input": "word " * 999, "split": "none"}, "input"),
        ({"input": "a" * 100_001}, "input"),
        ({"voice": "typo"}, "voice"),
        ({"voice": {"id": "\ud800"}}, "voice"),
        ({"response_format": "midi"}, "response_format"),
        ({"speed": 5}, "speed"),
        ({"voice": "ash", "speaker": "nova"}, "speaker"),
        ({"duration_seconds": 1, "token_count": 50}, "duration_seconds"),
        ({"temperature": 1, "extra_params": {"temperature": 2}}, "extra_params"),
        ({"extra_params": {"top_k": "many"}}, "top_k"),
        ({"references": [{"text": "No clip."}]}, "references"),
        ({"ref_audio_2": CLIP_URL}, "ref_audio_2"),
        ({"ref_audio": CLIP_URL, "ref_mode": "continuation"}, "ref_mode"),
        ({"word_timestamps": True}, "word_timestamps"),
        ({"num_codebooks": 1}, "num_codebooks"),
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
    assert error_of(reply) == (400, param)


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
    monkeypatch.setattr("omnijax.serving.schema.pybase64", None)
    assert samples(speak(client, ref_audio=CLIP_URL, **NATIVE)).tolist() == samples(first).tolist()


def test_bad_bodies_and_models(client, monkeypatch):
    for content in (b"", b"{", b"[]", b"\xff", b"[" * 100_000):
        reply = client.post("/v1/audio/speech", content=content, headers={"Content-Type": "application/json"})
        assert (reply.status_code, reply.json()["error"]["type"]) == (400, "invalid_request_error")
    assert speak(client, model="other").json()["error"]["code"] == "model_not_found"
    monkeypatch.setattr("omnijax.serving.limits.BODY_BYTES", 1000)
    assert speak(client, ref_audio=CLIP_URL).status_code == 413


def test_unknown_fields_are_named_as_text(client):
    reply = speak(client, **{"task_type": "Base", "a\r\nEvil: 你": 1})
    assert reply.headers["X-Ignored-Fields"] == "task_type, a%0D%0AEvil: %E4%BD%A0"
    assert "Evil" not in reply.headers


def test_audio_arrives_while_it_is_made_and_hanging_up_frees_the_slot(client, gate, streams):
    gate.release(2)
    with client.stream("POST", "/v1/audio/speech", json=body(max_new_tokens=300, **NATIVE)) as reply:
        assert next(reply.iter_raw())
        (stream,) = streams
    eventually(lambda: stream.cancelled)


def test_hanging_up_before_the_first_audio_cancels(client, gate, streams):
    with pytest.raises(httpx.ReadTimeout):
        client.post("/v1/audio/speech", json=body(response_format="wav"), timeout=0.5)
    eventually(lambda: [stream.cancelled for stream in streams] == [True])


def test_past_the_queue_requests_get_429(client, tts, gate):
    with concurrent.futures.ThreadPoolExecutor(8) as pool:
        admitted = [pool.submit(speak, client) for _ in range(8)]
        eventually(lambda: tts.engine.load().requests == 8)
        refused, health = speak(client), client.get("/health")
        gate.release(10**5)
    assert (refused.status_code, refused.headers["Retry-After"], health.status_code) == (429, "1", 200)
    assert [future.result().status_code for future in admitted] == [200] * 8


def test_a_failure_never_passes_for_success(client, tts, monkeypatch):
    with monkeypatch.context() as patch:
        before_each_step(patch, tts, "talker", lambda spans: spans[0].frame_index > 5 and 1 / 0)
        with pytest.raises(httpx.RemoteProtocolError):
            speak(client, **NATIVE)
        assert speak(client, response_format="wav").json()["error"]["type"] == "server_error"
        lines = []
        with (
            pytest.raises(httpx.RemoteProtocolError),
            client.stream("POST", "/v1/audio/speech", json=body(stream=True, **NATIVE)) as reply,
        ):
            lines.extend(line for line in reply.iter_lines() if line.startswith("event:"))
        assert set(lines[:-1]) == {"event: speech.audio.delta"} and lines[-1] == "event: speech.audio.error"
    assert speak(client).status_code == client.get("/health").status_code == 200


@pytest.mark.parametrize(
    ("alias", "plain"),
    [
        ({"speaker": "Nova"}, {"voice": {"id": "nova"}}),
        ({"references": [{"audio_path": CLIP_URL, "text": "So."}]}, {"ref_audio": CLIP_URL, "ref_text": "So."}),
        ({"references": [{"data": CLIP_URL.partition(",")[2], "media_type": "audio/wav"}]}, {"ref_audio": CLIP_URL}),
        ({"ref_audio": CLIP_URL, "ref_text": "So.", "ref_mode": "clone"}, {"ref_audio": CLIP_URL}),
        ({"extra_params": {"temperature": 0.1, "top_k": 2}}, {"temperature": 0.1, "top_k": 2}),
        ({"duration_seconds": 0.56}, {"duration_frames": 7}),
        ({"token_count": 7, "duration_tokens": 7}, {"duration_frames": 7}),
        ({"input": "${token:7}Hello."}, {"duration_frames": 7}),
    ],
)
def test_the_peers_spellings(client, alias, plain):
    first, second, neither = (speak(client, **fields, **NATIVE) for fields in (alias, plain, {}))
    assert first.content == second.content != neither.content
    assert "X-Ignored-Fields" not in first.headers


@pytest.mark.parametrize("setting", [{"temperature": 0.2}, {"top_k": 1}, {"top_p": 0.1}, {"repetition_penalty": 50}])
def test_each_sampling_setting_applies(client, setting):
    assert speak(client, **setting, **NATIVE).content != speak(client, **NATIVE).content


@pytest.mark.parametrize("speed", [0.25, 1.25, 4])
def test_speed_changes_the_length_alike_whole_and_streamed(client, speed):
    whole, streamed = (speak(client, speed=speed, response_format="pcm", stream=x) for x in (False, None))
    assert len(whole.content) == len(streamed.content) == 2 * round(19200 / speed)


@pytest.mark.parametrize(
    ("name", "default", "pcm", "stream"),
    [
        ("openai", "audio/mpeg", (24000, 1), "text/event-stream"),
        ("vllm-omni", "audio/wav", (48000, 2), "text/event-stream"),
        ("sglang-omni", "audio/wav", (48000, 1), "audio/pcm"),
    ],
)
def test_compat_changes_only_defaults(tts, name, default, pcm, stream):
    with serving(tts, compat=COMPATS[name]) as client:
        assert speak(client).headers["Content-Type"] == default
        assert len(speak(client, response_format="pcm").content) == 1.6 * pcm[0] * pcm[1]
        assert speak(client, response_format="pcm", stream=True).headers["Content-Type"] == stream
        assert events(speak(client, stream=True, stream_format="sse"))[-1]["type"] == "speech.audio.done"
        assert len(speak(client, **NATIVE).content) == 153_600
        alloy = {"id": "alloy", "name": "alloy"} if name == "openai" else "alloy"
        assert alloy in client.get("/v1/audio/voices").json()["voices"]
        assert ("vllm_omni:audio_ttfp_s_bucket" in client.get("/metrics").text) == (name == "vllm-omni")


def test_usage_and_subtitles(client, tts, stop_at):
    stop_at(5)
    fields = {"input": "One --> <b>. Two.", "subtitles": "vtt", "speed": 2, "max_new_tokens": None}
    cues = events(speak(client, stream=True, **fields))[-1]["subtitles"]
    assert cues == (
        "WEBVTT\n\n1\n00:00:00.000 --> 00:00:00.200\nOne --&gt; &lt;b&gt;.\n\n"
        "2\n00:00:00.200 --> 00:00:00.400\nTwo.\n\n"
    )
    reply = speak(client, response_format="wav", **fields)
    assert client.get(f"/v1/audio/speech/{reply.headers['X-Request-Id']}").json()["subtitles"] == cues
    assert client.get("/v1/audio/speech/unknown").status_code == 404

    headers, rows = (
        speak(client, response_format="wav", ref_audio=CLIP_URL).headers,
        len(tts.prepare("Hello.", CLIP).rows),
    )
    names = ("X-Prompt-Tokens", "X-Completion-Tokens", "X-VLLM-OMNI-INPUT-AUDIO-TOKENS", "X-SGLang-Omni-Total-Tokens")
    assert [int(headers[name]) for name in names] == [rows, 5, 12, rows + 5]


def test_metrics_and_the_log_account_for_each_request(tts, caplog):
    caplog.set_level(logging.INFO, "omnijax")
    with serving(tts) as client:
        named = client.post("/v1/audio/speech", json=body(input="A secret."), headers={"X-Request-Id": "mine-1"})
        refused = client.post("/v1/audio/speech", json=body(voice="a\nb"), headers={"X-Request-Id": "a b"})
        assert metric(client, "requests_success_total", finished_reason="length") == 1
        assert metric(client, "requests_failed_total", reason="invalid") == 1
        assert metric(client, "generation_tokens_total") == 10
        assert (metric(client, "audio_ttfp_s_count"), metric(client, "audio_duration_s_sum")) == (1, 0.8)
    first, second = caplog.messages[:2]
    assert (named.headers["X-Request-Id"], first[:32]) == ("mine-1", "mine-1: length, 0.80 s of audio ")
    assert second.startswith(refused.headers["X-Request-Id"] + ": 400")
    assert "\n" not in second and "secret" not in caplog.text


def test_a_voices_rows_are_shared_until_it_is_replaced(client, tts):
    def say(**fields):
        before, audio = metric(client, "prefix_cache_hits_total"), speak(client, **fields, **NATIVE).content
        return audio, metric(client, "prefix_cache_hits_total") - before

    old, new = (wav_bytes(noise(seed, 1, 60000), 16000) for seed in (71, 72))
    upload(client, "ann", old)
    (miss, none), (hit, rows) = say(voice="ann"), say(voice="ann")
    assert (hit, none, rows) == (miss, 0, tts.prepare("Hello.", old).shared) and rows > len(tts.references.codes(old))
    upload(client, "ann", new)
    replaced, none = say(voice="ann")
    assert none == 0 and miss != replaced == say(ref_audio=data_url(new))[0]


def test_a_batch(client, tts):
    items = [
        {"input": "Hello."},
        {"input": "Hi.", "voice": "typo"},
        {"input": "Hi.", "voice": "ash", "subtitles": "srt"},
    ]
    defaults = {"seed": 1, "max_new_tokens": 10, "ref_audio": CLIP_URL, "ref_text": "So.", **NATIVE}
    reply = post(client, "/v1/audio/speech/batch", {"items": items + 29 * [{"input": "More."}], **defaults}).json()
    assert (reply["total"], reply["succeeded"], reply["failed"]) == (32, 31, 1)
    assert [result["index"] for result in reply["results"]] == list(range(32))
    first, failed, voiced = reply["results"][:3]
    assert (failed["status"], "typo" in failed["error"]) == ("error", True)
    assert (first["finish_reason"], first["usage"]["output_tokens"], first["media_type"]) == ("length", 10, "audio/pcm")
    assert voiced["subtitles"] == "1\n00:00:00,000 --> 00:00:00,800\nHi.\n\n"
    for result, alone in ((first, defaults), (voiced, {"input": "Hi.", "voice": "ash", **NATIVE})):
        audio = np.frombuffer(base64.b64decode(result["audio_data"]), "<i2").reshape(-1, 2).T * STEP
        assert_within(audio, samples(speak(client, **alone)), STEP)
    for bad, param in (([], "items"), (33 * items[:1], "items"), (["A"], "items.0")):
        assert error_of(post(client, "/v1/audio/speech/batch", {"items": bad})) == (400, param)
    results = post(client, "/v1/audio/speech/batch", {"items": [body(speed=9), body()]}).json()["results"]
    assert results[0]["error"].startswith("speed: ") and results[1]["status"] == "success"


@pytest.mark.parametrize(("silences", "frames", "reason"), [(2, 10, "stop"), (3, 5, "length")])
def test_a_sentence_that_gives_nothing_is_tried_again_or_reported(
    client, tts, streams, monkeypatch, silences, frames, reason
):
    take = scheduler_of(tts).on_frame

    def on_frame(span, frame, stop):
        take(span, frame, span.frame_index >= 5 or span.progress in [x.talker for x in streams[1 : 1 + silences]])

    monkeypatch.setattr(scheduler_of(tts), "on_frame", on_frame)
    done = events(speak(client, input="One. Two.", split="sentence", max_new_tokens=None, stream=True))[-1]
    assert (done["usage"]["output_tokens"], done["finish_reason"]) == (frames, reason)
    assert len({stream.request.talker.seed for stream in streams}) == 4
