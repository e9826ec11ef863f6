"""`omnijax eval`, with the real Whisper."""

import base64
import http.server
import json
import threading

import numpy as np
import pytest
from safetensors.numpy import load_file
from typer.testing import CliRunner

import omnijax
from benchmarks.harness import SENTENCES
from omnijax.cli import app
from omnijax.evaluation.scoring import words
from omnijax.evaluation.sentences import Sentence
from omnijax.evaluation.speaking import model_speaker, speak_all
from tests.checkpoints import DATA
from tests.helpers import noise, wav_bytes


@pytest.fixture
def server():
    """Answers each text with `server.replies[text]`, a WAV file or a status, and keeps `server.requests`."""

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_POST(self):
            fields = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            self.server.requests.append(fields | {"path": self.path, "key": self.headers["Authorization"]})
            reply = self.server.replies[fields["input"]]
            self.send_response(200 if isinstance(reply, bytes) else reply)
            self.end_headers()
            self.wfile.write(reply if isinstance(reply, bytes) else b"Not with the key sesame")

        def log_message(self, *arguments):
            pass

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as running:
        running.requests, running.url = [], f"http://127.0.0.1:{running.server_port}"
        threading.Thread(target=running.serve_forever, daemon=True).start()
        yield running
        running.shutdown()


def evaluate(*arguments):
    return CliRunner().invoke(app, ["eval", *map(str, arguments)])


def test_a_tail_past_thirty_seconds_is_heard(ears, real_mimi, server, tmp_path):
    codec, spoken = omnijax.load_codec(real_mimi), load_file(DATA / "demo/expected.safetensors")
    speech, tail = (codec.decode(spoken[f"{index}.frames"]) for index in (0, 1))
    pause = np.zeros((1, 31 * codec.sample_rate - speech.shape[1]))
    server.replies = {SENTENCES[0]: wav_bytes(np.hstack([speech, pause, tail]), codec.sample_rate)}
    (tmp_path / "list.txt").write_text(SENTENCES[0])
    result = evaluate(tmp_path / "list.txt", "--url", server.url, "--json", tmp_path / "o", "--max-word-error", 0.08)
    assert str(result.exception) == "the word error is above 8.0%"
    [score] = json.loads((tmp_path / "o").read_text())["sentences"]
    assert words(score["heard"])[:3] == words(SENTENCES[0])[:3]
    assert words(score["heard"])[-3:] == words(SENTENCES[1])[-3:]
    assert score["insertions"] >= len(words(SENTENCES[1]))


def test_what_a_server_is_sent_and_what_it_refuses(server, tmp_path, monkeypatch):
    class Deaf:
        def __init__(self, name):
            pass

        def transcribe(self, clips, language):
            return ["yes" if audio.size else "" for audio, _ in clips]

    monkeypatch.setattr("omnijax.evaluation.whisper.Whisper", Deaf)
    (tmp_path / "a.wav").write_bytes(clip := wav_bytes(noise(0, 1, 800), 8000))
    (tmp_path / "meta.lst").write_text("a|Before.|a.wav|Yes.\nb|No.\n")
    server.replies = {"Yes.": clip, "No.": 400}
    arguments = (tmp_path / "meta.lst", "--url", server.url, "--api-key", "sesame", "--seed", 5, "--language", "de")
    result = evaluate(*arguments)
    assert "1 of the sentences could not be spoken" in str(result.exception)
    assert all(part in result.stdout for part in ("answered 400: Not with the key <key>", "Word error: 50.00%"))
    first, second = sorted(server.requests, key=lambda fields: fields["seed"])
    assert base64.b64decode(first.pop("ref_audio").split(",")[1]) == clip
    common = {"path": "/v1/audio/speech", "key": "Bearer sesame", "response_format": "wav", "language": "German"}
    assert first == common | {"input": "Yes.", "ref_text": "Before.", "seed": 5}
    assert second == common | {"input": "No.", "seed": 6}
    server.replies["No."] = 401
    assert "answered 401" in str(evaluate(*arguments).exception)


def test_a_model_speaks_each_sentence_with_its_own_seed(tiny):
    speak = model_speaker(str(tiny), None, "float32")
    first, second, empty = speak_all(speak, [Sentence("", "Hi.")] * 2 + [Sentence("", "")], seed=3, max_frames=1)
    assert (first.audio.shape, first.cut_off) == ((2, 3840), True)
    assert not np.allclose(first.audio, second.audio)
    np.testing.assert_allclose(speak("Hi.", None, seed=4, max_frames=1).audio, second.audio, atol=1e-5)
    assert "no text" in empty.failure
