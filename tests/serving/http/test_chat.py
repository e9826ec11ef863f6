"""POST /v1/chat/completions, as the openai package and vllm-omni's clients use it."""

import base64
import contextlib
import io
import json
import socket
import threading

import numpy as np
import openai
import pytest
from PIL import Image

import omnijax
from omnijax.api.chat import Chat
from omnijax.audio.reading import decode_clip
from omnijax.bench.command import BenchSettings, benchmark
from omnijax.bench.workload import Run
from omnijax.engine.pool import EnginePool
from omnijax.serving.allow_list import AllowList
from omnijax.serving.settings import COMPATS
from tests.helpers import before_each_step, eventually, is_idle, wav_bytes
from tests.qwen_omni import CASES, EXPECTED, messages_of
from tests.serving.support import STEP, metric, post, remote, serving

ROUTE = "/v1/chat/completions"
TEXT = messages_of("text")
SPOKEN = {"modalities": ["text", "audio"], "seed": 3}
ANN, BOB = "a" * 32, "b" * 32
KEYS = f'[ann]\nkey = "{ANN}"\n[bob]\nkey = "{BOB}"\n'


@pytest.fixture(scope="module")
def client(chat):
    """A server whose engine is at the other end of a link, as a worker's is."""
    with (
        remote(chat.engine) as engine,
        serving(Chat(chat.name, chat.model, chat.prompts, EnginePool([engine]))) as client,
    ):
        yield client


@pytest.fixture(scope="module")
def sdk(client):
    return openai.OpenAI(base_url=f"{client.base_url}/v1", api_key="none", max_retries=0).chat.completions


@pytest.fixture(scope="module")
def speech(chat):
    """What the text case sounds like with that seed."""
    list(stream := chat.stream(TEXT, seed=3))
    return stream.reply.audio[0]


def pcm(data):
    return np.frombuffer(base64.b64decode(data), "<i2") / 32768


def chunks_of(reply):
    *events, done = (line.removeprefix("data: ") for line in reply.text.split("\n\n")[:-1])
    assert done == "[DONE]"
    return [json.loads(event) for event in events]


def png_url(pixels):
    Image.fromarray(pixels).save(file := io.BytesIO(), "png")
    return "data:image/png;base64," + base64.b64encode(file.getvalue()).decode()


def user(*parts):
    return [{"role": "user", "content": list(parts)}]


def test_a_reply_is_text_by_default(sdk):
    voice = {"voice": "Ethan", "format": "wav"}
    raw = sdk.with_raw_response.create(model="gpt-4o", messages=TEXT, n=1, tools=[], user="me", audio=voice)
    assert raw.headers["X-Ignored-Fields"] == "user, audio"
    (choice,) = (reply := raw.parse()).choices
    assert (choice.message.content, choice.message.audio, choice.finish_reason) == (CASES["text"]["text"], None, "stop")
    assert (reply.usage.prompt_tokens, reply.usage.completion_tokens, reply.usage.total_tokens) == (88, 13, 101)


@pytest.mark.parametrize("file_format", ["wav", "pcm16", "flac", "mp3", "opus", "aac"])
def test_a_whole_reply_has_one_complete_file(sdk, speech, file_format):
    reply = sdk.create(model="gpt-audio", messages=TEXT, audio={"voice": "CHELSIE", "format": file_format}, **SPOKEN)
    message = reply.choices[0].message
    assert message.content == message.audio.transcript == CASES["text"]["text"]
    assert reply.usage.completion_tokens_details.audio_tokens * 480 == len(speech)
    data = message.audio.data
    samples, rate = (pcm(data)[None], 24000) if file_format == "pcm16" else decode_clip(base64.b64decode(data))
    assert samples.shape[1] / rate == pytest.approx(len(speech) / 24000, abs=0.1)
    if file_format in ("wav", "pcm16", "flac"):
        np.testing.assert_allclose(samples[0], speech, atol=STEP)


@pytest.mark.parametrize("file_format", ["pcm16", "flac"])
def test_the_stream_helper_puts_the_same_reply_together(sdk, speech, file_format):
    audio, usage = {"voice": {"id": "chelsie"}, "format": file_format}, {"include_usage": True}
    with sdk.stream(model="gpt-audio", messages=TEXT, audio=audio, stream_options=usage, **SPOKEN) as stream:
        reply = stream.get_final_completion()
    message = reply.choices[0].message
    assert (message.role, message.content, message.audio.transcript) == ("assistant", *[CASES["text"]["text"]] * 2)
    assert (len(message.audio.id), reply.choices[0].finish_reason, reply.usage.completion_tokens) == (38, "stop", 13)
    assert 0 < message.audio.expires_at - reply.created <= 3600
    data = message.audio.data
    samples = pcm(data) if file_format == "pcm16" else decode_clip(base64.b64decode(data))[0][0]
    np.testing.assert_allclose(samples, speech, atol=STEP)


@pytest.mark.parametrize("file_format", ["pcm16", "wav", "mp3"])
def test_an_empty_reply_has_every_field(sdk, file_format):
    fields = {"model": "gpt-audio", "messages": TEXT, "audio": {"voice": "alloy", "format": file_format}, **SPOKEN}
    with sdk.stream(**fields, stop=" v") as stream:
        replies = stream.get_final_completion(), sdk.create(**fields, stop=" v")
    for message in (reply.choices[0].message for reply in replies):
        assert (message.content, message.audio.transcript) == ("", "")
        assert len(base64.b64decode(message.audio.data)) <= {"pcm16": 0, "wav": 44, "mp3": 2000}[file_format]


def test_a_spoken_reply_can_be_named_by_its_id_and_its_turn_is_cached(sdk):
    asked = user({"type": "text", "text": "Say something about rain."})
    first = sdk.create(model="gpt-audio", messages=asked, **SPOKEN)
    message, then = first.choices[0].message, {"role": "user", "content": "More."}
    named, written = (
        sdk.create(model="gpt-audio", messages=[*asked, {"role": "assistant", **earlier}, then], **SPOKEN)
        for earlier in ({"audio": {"id": message.audio.id}}, {"content": message.content})
    )
    assert named.choices[0].message.audio.data == written.choices[0].message.audio.data
    assert named.usage.prompt_tokens_details.cached_tokens > first.usage.prompt_tokens - 5


def test_speech_gets_the_authors_system_message_unless_there_is_one(sdk):
    def prompt_tokens(messages, **fields):
        return sdk.create(model="gpt-audio", messages=messages, max_completion_tokens=1, **fields).usage.prompt_tokens

    assert prompt_tokens(TEXT[1:], **SPOKEN) == prompt_tokens(TEXT, **SPOKEN) == 88
    assert prompt_tokens([{"role": "developer", "content": "You are a helpful assistant."}, TEXT[1]], **SPOKEN) == (
        prompt_tokens(TEXT[1:])
    )


def test_golden_media_come_through_as_files(client):
    clip = base64.b64encode(wav_bytes(EXPECTED["audio.audio0"][None] / 32768, 16000)).decode()
    cases = {
        "audio": (TEXT[0]["content"], {"type": "input_audio", "input_audio": {"data": clip, "format": "mp3"}}),
        "image": (
            "You are a helpful assistant.",
            {"type": "image_url", "image_url": png_url(EXPECTED["image.image0"])},
        ),
    }
    for case, (system, part) in cases.items():
        messages = [{"role": "system", "content": system}, *user(part, messages_of(case)[-1]["content"][-1])]
        fields = {"speaker": CASES[case]["speaker"], "sampling_params_list": [{}, {"temperature": 0}, {}]}
        reply = post(client, ROUTE, {"messages": messages, **SPOKEN, **fields}).json()
        assert reply["choices"][0]["message"]["content"] == CASES[case]["text"]
        assert reply["choices"][0]["audio_metadata"]["frame_count"] == CASES[case]["num_samples"]
        assert reply["usage"]["prompt_tokens_details"][f"{case}_tokens"] == len(EXPECTED[f"{case}.{case}_embeds"])


def test_vllm_omnis_stream_has_a_complete_file_in_each_chunk(chat, speech):
    with serving(chat, compat=COMPATS["vllm-omni"]) as client:
        chunks = chunks_of(post(client, ROUTE, {"messages": TEXT, "stream": True, "seed": 3}))
        assert client.get("/v1/audio/voices").json()["voices"] == ["Chelsie", "Ethan"]
    contents = {"text": [], "audio": []}
    for chunk in chunks:
        contents[chunk["modality"]].append(chunk["choices"][0]["delta"]["content"])
    assert "".join(contents["text"]) == CASES["text"]["text"]
    files = [decode_clip(base64.b64decode(data))[0][0] for data in contents["audio"]]
    assert len(files[0]) == 6720
    np.testing.assert_allclose(np.concatenate(files), speech, atol=STEP)
    assert [chunk["choices"][0]["finish_reason"] for chunk in chunks] == [None] * (len(chunks) - 1) + ["stop"]


@pytest.mark.parametrize(
    ("fields", "param"),
    [
        ({"messages": []}, "messages"),
        ({"messages": "Hello."}, "messages"),
        ({"n": 2}, "n"),
        ({"tools": [{"type": "function"}]}, "tools"),
        ({"response_format": {"type": "json_object"}}, "response_format"),
        ({"temperature": 3}, "temperature"),
        ({"max_completion_tokens": 0}, "max_completion_tokens"),
        ({"modalities": ["video"]}, "modalities.0"),
        ({**SPOKEN, "audio": {"voice": "Nobody"}}, "audio.voice"),
        ({"sampling_params_list": [{}, {"top_p": 2}]}, "sampling_params_list.1.top_p"),
        ({"mm_processor_kwargs": {"fps": 0}}, "mm_processor_kwargs.fps"),
        ({"messages": user("好" * 33000)}, "messages"),
        ({"messages": [{"role": "assistant", "audio": {"id": "audio-0"}}]}, "messages[0].audio.id"),
        *(
            ({"messages": user("Look.", part), "stream": True}, "messages[0].content[1]")
            for part in (
                {"type": "file", "file": {"file_id": "a"}},
                {"type": "image_url", "image_url": {"url": "data:image/png;base64,AAAA"}},
                {"type": "video_url", "video_url": "data:video/mp4;base64,AAAA"},
                {
                    "type": "input_audio",
                    "input_audio": {"data": base64.b64encode(wav_bytes(np.ones((1, 99)), 16000)).decode()},
                },
            )
        ),
    ],
)
def test_a_bad_request_gets_a_400_that_names_its_fault(client, fields, param):
    reply = post(client, ROUTE, {"messages": TEXT} | fields)
    assert (reply.status_code, reply.json()["error"]["param"]) == (400, param)


def test_files_and_urls_follow_the_allow_lists(chat, client, tmp_path):
    (tmp_path / "open").mkdir()
    for path in (tmp_path / "open" / "a.png", tmp_path / "b.png"):
        Image.new("RGB", (56, 56)).save(path)

    def status(server, part):
        return post(server, ROUTE, {"messages": user(part), "max_tokens": 1}).status_code

    with serving(chat, allowed=AllowList([tmp_path / "open"])) as allowing:
        for name, wanted in (("open/a.png", 200), ("b.png", 400), ("open/../b.png", 400)):
            path = tmp_path / name
            for part in (
                {"type": "image_url", "image_url": {"url": f"file://{path}"}},
                {"type": "image", "image": str(path)},
            ):
                assert (status(allowing, part), status(client, part)) == (wanted, 400)
        refusal = post(
            allowing, ROUTE, {"messages": user({"type": "image_url", "image_url": f"{client.base_url}/health"})}
        )
        assert "--allow-url" in refusal.json()["error"]["message"]


@pytest.mark.parametrize("stream", [False, True])
def test_a_client_that_hangs_up_frees_every_stage(chat, client, monkeypatch, stream):
    before, has_spoken = metric(client, "speech_stream_aborted_total", reason="closed"), threading.Event()
    before_each_step(monkeypatch, chat, "vocoder", lambda spans: has_spoken.set())
    body = json.dumps({"messages": TEXT, "stream": stream, "ignore_eos": True, "max_tokens": 30000, **SPOKEN})
    head = f"POST {ROUTE} HTTP/1.1\r\nHost: a\r\nContent-Type: application/json\r\nContent-Length: {len(body)}\r\n\r\n"
    with contextlib.closing(socket.create_connection((client.base_url.host, client.base_url.port))) as link:
        link.sendall((head + body).encode())
        assert has_spoken.wait(120)
    eventually(lambda: is_idle(chat.engine))
    assert metric(client, "speech_stream_aborted_total", reason="closed") == before + 1


def test_a_failure_in_a_stream_is_raised_by_the_sdk(chat, sdk, monkeypatch):
    before_each_step(monkeypatch, chat, "vocoder", lambda spans: 1 / 0)
    chunks = sdk.create(model="gpt-audio", messages=TEXT, stream=True, **SPOKEN)
    assert next(chunks).choices[0].delta.role == "assistant"
    with pytest.raises(openai.APIError, match="a device step failed"):
        list(chunks)


def test_a_key_is_needed_counted_and_alone_in_knowing_its_replies(chat, tmp_path):
    (keys := tmp_path / "keys").write_text(KEYS)
    with serving(chat, api_keys_file=keys) as client:

        def ask(key, messages):
            return client.post(ROUTE, json={"messages": messages, **SPOKEN}, headers={"Authorization": f"Bearer {key}"})

        assert ask("wrong", TEXT).status_code == 401
        earlier = {"role": "assistant", "audio": {"id": ask(ANN, TEXT).json()["choices"][0]["message"]["audio"]["id"]}}
        assert [ask(key, [*TEXT, earlier, TEXT[1]]).status_code for key in (ANN, BOB)] == [200, 400]
        assert (metric(client, "key_requests_total", key="ann"), metric(client, "key_streams", key="ann")) == (2, 0)
        assert metric(client, "generation_tokens_total") > 13


def test_the_speech_route_names_this_one(client):
    assert ROUTE in post(client, "/v1/audio/speech", {"input": "Hello."}).json()["error"]["message"]


def test_bench_finds_that_the_model_chats(client, tmp_path, caplog):
    caplog.set_level("INFO", "omnijax.bench")
    assert benchmark(BenchSettings([Run("standard", 2, 2)], url=str(client.base_url), json_path=tmp_path / "out.json"))
    (run,) = json.loads((tmp_path / "out.json").read_text())["runs"]
    assert (run["workload"], run["sample_rate"], run["failures"]["count"]) == ("chat", 24000, 0)
    assert 2 < run["audio_s"] < 4
    assert "Running chat:2:2 in pcm" in caplog.messages


def test_a_transcriber_shares_the_engine(omni_folder, tiny_whisper):
    both = omnijax.load_chat(omni_folder, "float32", max_streams=1, transcriber=tiny_whisper)
    with serving(both) as client:
        assert [model.get("chats") for model in client.get("/v1/models").json()["data"]] == [True, None]
    stages = {name for loop in both.engine.loops for name in loop.device.stages}
    assert {"thinker", *both.transcriber.engine.loops[0].device.stages} <= stages
