"""Audio8 as users meet it: voices, long text, the server and its benchmark."""

import base64

import numpy as np
import pytest

import omnijax
from omnijax.bench.load import LoadGenerator
from omnijax.bench.profiles import PROFILES
from omnijax.bench.target import Target
from omnijax.bench.workload import Run
from omnijax.engine.request import GeneratorResult
from omnijax.voices.store import VoiceStore
from tests.families.audio8 import ARRAYS, CASES, assert_close, load_audio8
from tests.helpers import assert_within, watch_requests, wav_bytes
from tests.serving.sockets.test_sockets import create
from tests.serving.support import STEP, audio_of, data_url, error_of, of_type, samples, serving, speak, talking, upload

CLIP, SAID = wav_bytes(ARRAYS["clone.reference_audio"][None], 44100), CASES["clone"]["reference_text"]
NATIVE = {"response_format": "pcm", "sample_rate": 44100, "channels": 1}


@pytest.fixture
def tts(audio8, tmp_path):
    audio8.speakers.store = VoiceStore(tmp_path)
    return audio8


@pytest.fixture
def client(tts):
    with serving(tts) as client:
        yield client


def test_a_clip_and_its_transcript_give_the_authors_speech(tts):
    clip = ARRAYS["clone.reference_audio"], 44100
    for mode in (None, "clone"):
        speech = tts.speak(CASES["clone"]["text"], clip, ref_text=SAID, ref_mode=mode, greedy=True)
        assert_close(speech.audio[0], ARRAYS["clone.waveform"])


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ({"ref_audio": CLIP}, "transcript"),
        ({"ref_audio": CLIP, "ref_text": " \n"}, "transcript"),
        ({"ref_text": SAID}, "one reference clip"),
        ({"ref_audio": [CLIP, CLIP], "ref_text": SAID}, "takes 1 reference"),
        ({"ref_audio": CLIP, "ref_text": SAID, "ref_mode": "continuation"}, "cannot continue"),
        ({"duration_frames": 9}, "cannot honour"),
    ],
)
def test_what_it_cannot_do_is_said(tts, arguments, words):
    with pytest.raises(omnijax.InputError, match=words):
        tts.speak("Hello.", **arguments)


def test_a_missing_transcript_is_taken_from_the_transcriber(tts, tiny_ears, monkeypatch):
    monkeypatch.setattr(tiny_ears, "transcript_of", lambda *arguments: SAID)
    monkeypatch.setattr(tts, "transcriber", tiny_ears)
    speech = tts.speak(CASES["clone"]["text"], (ARRAYS["clone.reference_audio"], 44100), greedy=True)
    assert np.array_equal(speech.frames, ARRAYS["clone.frames"])


def test_a_long_text_comes_in_short_pieces_that_clone_the_first(tts, monkeypatch):
    seen, text = watch_requests(monkeypatch, tts), "A small boat crossed the quiet lake at dawn. " * 8
    speech = tts.speak(text, seed=1)
    pieces, first = [x.text for x in speech.segments], speech.frames[: round(speech.segments[0].end_s / tts.frame_s)]
    assert " ".join(pieces) == text.strip() and len(pieces) == 3 and max(map(len, pieces)) <= 150
    wanted = [tts.requests.make(piece, [first], {"ref_text": pieces[0]}) for piece in pieces[1:]]
    prompts = dict.fromkeys(x.request.rows.tobytes() for x in seen)  # A piece may be tried more than once.
    assert list(prompts) == [x.rows.tobytes() for x in (tts.requests.make(pieces[0], [], {}), *wanted)]
    assert seen[0].request.max_frames == int((4 + 0.2 * len(pieces[0])) * 44100 / 2048)


def test_a_piece_that_dropped_words_is_the_reference_only_until_a_whole_one(tts):
    narrator, references = tts.narrator(), []
    for count, reason, looped in ((9, "length", True), (3, "length", False), (5, "stop", False), (7, "stop", False)):
        frames = np.ones((count, 10), np.int32)
        narrator.record_turn("Hello.", GeneratorResult(frames, reason, frames, looped), narrator.request("Hello."))
        references.append(narrator.request("Hello.").audio_rows)
    assert references == [0, 3, 5, 5]


def test_speaker_tags_outlast_the_spelling_of_numbers(tts):
    (piece,) = tts.narrator(normalize=True).pieces("<|speaker:1|>I have 2. <speaker:2>And I 3.")
    assert piece == "<|speaker:1|>I have two. <speaker:2>And I three."


def test_one_of_openais_names_keeps_its_speaker_with_a_transcript(tts, monkeypatch):
    first = tts.speak("Hello.", voice="alloy", seed=1, max_frames=4)
    codes, transcript = tts.speakers.reference("alloy")
    seen = watch_requests(monkeypatch, tts)
    assert np.array_equal(tts.speak("Hello.", voice="alloy", seed=1, max_frames=4).audio, first.audio)
    assert np.array_equal(seen[0].request.rows, tts.requests.make("Hello.", [codes], {"ref_text": transcript}).rows)
    assert 0 < len(transcript) <= 150


def test_over_http_and_both_sockets(tts, client):
    wanted = tts.speak("Hello.", CLIP, ref_text=SAID, seed=1, max_frames=10).audio
    reply = speak(client, ref_audio=data_url(CLIP), ref_text=SAID, **NATIVE)
    assert_within(samples(reply), wanted, 2 * STEP)
    assert float(reply.headers["X-Frame-Seconds"]) == pytest.approx(2048 / 44100)
    assert upload(client, "told", CLIP, ref_text=SAID).is_success and upload(client, "untold", CLIP).is_success
    assert_within(samples(speak(client, voice="told", **NATIVE)), wanted, 2 * STEP)
    assert_within(samples(speak(client, voice="untold", ref_text=SAID, **NATIVE)), wanted, 2 * STEP)
    assert (
        error_of(speak(client, voice="untold"))
        == error_of(speak(client, ref_audio=data_url(CLIP)))
        == (400, "ref_text")
    )
    with talking(client, config={"stream_audio": True, "voice": "told", "max_new_tokens": 10, **NATIVE}) as talk:
        assert_within(np.frombuffer(audio_of(talk.say("Hello.")), "<i2")[None] * STEP, wanted, 2 * STEP)
    with talking(client, "/v1/realtime") as talk:
        create(talk, "Hello.", voice="told")
        messages = talk.until("response.done")
    assert messages[-1]["response"]["status"] == "completed"
    assert b"".join(base64.b64decode(x["delta"]) for x in of_type(messages, "response.output_audio.delta"))


def test_the_benchmark_learns_its_frame_and_sends_transcripts(client):
    load = LoadGenerator(Target(str(client.base_url)), PROFILES["omnijax"].with_format("pcm"), 1)
    load.workload.profile.fields["seed"] = 1
    load.use_native_layout()
    load.fit_to_model()
    assert (load.workload.references, load.workload.transcribes, load.workload.frames(54)) == (1, True, 93)
    run = load.measure(Run("standard", 1, 1))
    assert not run["failures"]["count"]
    assert run["ms_per_frame"] == pytest.approx(run["real_time_factor"]["mean"] * 2048 / 44.1, rel=0.02)


def test_int8_rounds_both_models_and_stays_close(audio8_folder):
    rounded = load_audio8(audio8_folder, quantize="int8")
    matrices = rounded.model.backbone.layers.up, rounded.codec.model.decoder.layers[0].transformer.layers.up
    assert all(x.weight.get_value().values.dtype == np.int8 for x in matrices)
    speech = rounded.speak(CASES["capped"]["text"], greedy=True, max_frames=1)
    assert speech.frames[0, 0] == ARRAYS["capped.frames"][0, 0] and speech.audio.shape == (1, 2048)
