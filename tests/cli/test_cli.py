"""The commands, as processes."""

import concurrent.futures
import contextlib
import signal
import socket
import subprocess
import sys

import httpx
import numpy as np
import pytest

import omnijax
from benchmarks.full_size import MIMI
from benchmarks.harness import running_server
from omnijax.audio.reading import decode_clip
from omnijax.families.random_weights import write_random_checkpoint
from tests.helpers import ROOT, assert_within, eventually, noise, run_cli, run_python, wav_bytes


def test_help_needs_no_jax():
    result = run_python("-X", "importtime", "-m", "omnijax", "--help")
    assert all(command in result.stdout for command in ("say", "serve", "convert"))
    assert "jax" not in {line.split("|")[-1].strip() for line in result.stderr.splitlines()}


def test_say_passes_its_flags_on(tiny, tmp_path):
    (tmp_path / "clip.mp3").write_bytes(clip := wav_bytes(noise(0, 1, 9000), 8000))
    flags = "--ref-text So. --language fr --duration 2 --seed 4 --max-frames 9 --top-k 7 --dtype float32"
    paths = ("-m", tiny, "-o", tmp_path / "o.wav", "--ref-audio", tmp_path / "clip.mp3")
    result = run_cli("say", *paths, *flags.split(), input="\ufeffÇa va?\r\n")
    assert result.returncode == 0, result.stderr
    assert "cut off after 9 frames" in result.stderr
    options = {"ref_text": "So.", "language": "French", "duration_frames": 25, "seed": 4, "max_frames": 9, "top_k": 7}
    want = omnijax.load(tiny, dtype="float32", max_streams=1).speak("Ça va?", clip, **options)
    assert_within(decode_clip((tmp_path / "o.wav").read_bytes())[0], want.audio, 2**-15)


def test_say_reads_a_book_in_a_stored_voice(tiny, tmp_path):
    (tmp_path / "me.mp3").write_bytes(wav_bytes(noise(0, 1, 9000), 8000))
    (tmp_path / "book.txt").write_bytes("“Café,” she\r\nsaid. Two.\r\n\r\nThree.".encode("cp1252"))
    folder = ("--voices-dir", tmp_path / "voices")
    assert run_cli("voices", "add", "Me", tmp_path / "me.mp3", "--description", "Mine", *folder).returncode == 0
    assert run_cli("voices", "list", *folder).stdout.split()[::2] == ["Me", "Mine"]
    paths = ("--file", tmp_path / "book.txt", "--subtitles", tmp_path / "o.srt", "-o", tmp_path / "o.flac")
    result = run_cli("say", "-m", tiny, "--dtype", "float32", "--voice", "me", "--speed", 2, *paths, *folder)
    assert "Spoken 57%" in result.stderr and "as it ran on" in result.stderr, result.stderr
    cues = [cue.splitlines() for cue in (tmp_path / "o.srt").read_text("utf-8").strip().split("\n\n")]
    assert [cue[2] for cue in cues] == ["“Café,” she said.", "Two.", "Three."]
    audio, rate = decode_clip((tmp_path / "o.flac").read_bytes())
    assert float(cues[-1][1][-6:].replace(",", ".")) == pytest.approx(audio.shape[1] / rate)
    assert [run_cli("voices", "delete", "ME", *folder).returncode for _ in range(2)] == [0, 1]


def test_say_defaults_to_the_built_in_voice(tiny_mimi, tmp_path):
    result = run_cli("say", "Hello there 你.", "--codec", tiny_mimi, "-o", tmp_path / "o.mp3", "--seed", 0)
    assert all(words in result.stderr for words in ("-m local", "cannot read '你'")), result.stderr
    audio, rate = decode_clip((tmp_path / "o.mp3").read_bytes())
    assert 0.4 < audio.shape[1] / rate < 4


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["say"], "no text"),
        (["say", "Hi", "-o", "a.txt"], ".wav, .mp3"),
        (["say", "Hi", "-o", "no/such/folder.wav"], "cannot write"),
        (["say", "Hi", "--ref-audio", "gone.wav"], "gone.wav does not exist"),
        (["say", "Hi", "--language", "Frnch"], "'Frnch' is not known"),
        (["say", "Hi", "--voice", "typo"], "no voice called 'typo'"),
        (["serve", "--compat", "other"], "--compat must be"),
        (["say", "Hi", "--top-p", "2"], "top_p must be"),
        (["say", "Hi", "-m", "demo", "--dtype", "int4"], "float32 or bfloat16"),
        (["serve", "--port", "0", "-m", "./gone"], "not a folder"),
        (["convert", "demo", "tests"], "already exists"),
    ],
)
def test_a_mistake_is_one_line(arguments, message):
    result = run_cli(*arguments)
    (line,) = result.stderr.splitlines()
    assert (result.returncode, message in line) == (1, True), line


@pytest.mark.parametrize("key", ["", " "])
@pytest.mark.parametrize("flags", [[], ["--replicas", "1"]])
def test_an_empty_key_in_the_environment_stops_the_server_from_starting(key, flags, monkeypatch):
    monkeypatch.setenv("OMNIJAX_API_KEY", key)
    result = run_cli("serve", "-m", "/no/such/model", "--port", 0, *flags)
    assert result.returncode == 1 and "the API key is empty" in result.stderr


def test_a_gpu_that_jax_cannot_use_is_reported(tiny, tmp_path, monkeypatch, caplog):
    monkeypatch.setattr("omnijax.backend.runtime._DEVICES", tmp_path)
    monkeypatch.setattr("omnijax.backend.runtime.on_gpu", lambda: False)
    for name in ("JAX_PLATFORMS", "CUDA_VISIBLE_DEVICES"):
        monkeypatch.delenv(name, raising=False)
    for present in (False, True):
        (tmp_path / ("nvidia0" if present else "nvidiactl")).touch()
        omnijax.load(tiny, dtype="float32", max_streams=1)
        assert ("cuda12 or cuda13" in caplog.text) == present


def test_a_port_in_use_is_reported_before_loading():
    with socket.create_server(("127.0.0.1", 0)) as taken:
        assert "cannot listen" in run_cli("serve", "-m", "./gone", "--port", taken.getsockname()[1]).stderr


@pytest.mark.parametrize("how", [signal.SIGINT, signal.SIGTERM])
def test_an_interrupted_conversion_cleans_up(tmp_path, how):
    write_random_checkpoint(tmp_path / "source", MIMI)
    command = [sys.executable, "-m", "omnijax", "convert", tmp_path / "source", tmp_path / "out"]
    with subprocess.Popen(command, cwd=ROOT, stderr=subprocess.PIPE) as process:
        eventually(lambda: list(tmp_path.glob(".out.*")))
        process.send_signal(how)
        assert b"Traceback" not in process.communicate()[1]
    assert (process.returncode, [path.name for path in tmp_path.iterdir()]) == (128 + how, ["source"])


def test_serve_and_sigterm_in_mid_stream(tiny):
    fields = {"model": str(tiny), "input": "Hi.", "response_format": "pcm", "max_new_tokens": 400, "seed": 1}
    ask = {"json": fields, "headers": {"Authorization": "Bearer k", "X-Request-Id": "mine"}, "timeout": 60}
    with concurrent.futures.ThreadPoolExecutor() as pool, contextlib.ExitStack() as client:
        flags = ["--max-streams", "4", "--dtype", "float32", "--api-key", "k", "--compat", "vllm-omni"]
        with running_server("-m", str(tiny), *flags) as server:  # Leaving it sends SIGTERM, and waits.
            url = f"http://127.0.0.1:{server.port}/v1/audio/speech"
            assert httpx.post(url, json=fields).status_code == 401
            reply = client.enter_context(httpx.stream("POST", url, **ask))
            reading = pool.submit(lambda: eventually(lambda: "Stopping" in "".join(server.log)) or reply.read())
        assert len(reading.result()) == 400 * 15360
    assert np.frombuffer(reply.content, "<i2").any()
    assert any(" INFO " in line and " mine: length" in line for line in server.log)
