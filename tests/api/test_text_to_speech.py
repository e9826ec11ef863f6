"""The engine through the Python API, on real (tiny) models."""

import concurrent.futures
import queue
import threading
import types

import jax
import numpy as np
import pytest
from flax import nnx

import omnijax
from examples import word_error_reward
from omnijax.backend.program import Program
from omnijax.speech.narration import Narration
from omnijax.voices import VoiceStore
from tests.checkpoints import write_tiny
from tests.helpers import (
    AUDIO_ATOL,
    assert_within,
    before_each_step,
    compilations,
    eventually,
    few_buckets,
    heard,
    is_idle,
    noise,
    run_python,
    scheduler_of,
    watch_requests,
    wav_bytes,
)

REFERENCE = wav_bytes(noise(0, 1, 30000), 16000)


@pytest.fixture(scope="module")
def tts(tiny):
    model = omnijax.load(tiny, dtype="float32", max_streams=4)  # as in tests/serving, whose programs it then shares
    model.warm_up()
    return model


@pytest.mark.parametrize("overlaps", [False, True])
def test_batched_equals_alone_with_staggered_starts_and_reused_slots(tts, monkeypatch, overlaps):
    monkeypatch.setattr(type(tts.engine.loops[0].device), "overlaps", overlaps)
    extras = [{}, {"ref_audio": REFERENCE}, {"ref_audio": REFERENCE, "ref_text": "Before."}, {"repetition_penalty": 2}]
    calls = [
        {"text": "Some words. " * (1 + 3 * i), "seed": i, "max_frames": 70 - 7 * i, "top_k": 5 * i, **extras[i % 4]}
        for i in range(8)
    ]
    alone = [tts.speak(**call, split="none") for call in calls]
    inboxes = [queue.SimpleQueue() for _ in calls]
    for call, inbox in zip(calls, inboxes, strict=True):
        tts.engine.submit(tts.prepare(**call), inbox.put)
        if call["seed"] < 2:
            eventually(inbox.qsize)
    for want, inbox in zip(alone, inboxes, strict=True):
        audio, result = heard(inbox)
        assert np.array_equal(result.frames, want.frames)
        assert_within(audio, want.audio, AUDIO_ATOL)
    eventually(lambda: is_idle(tts.engine))


def test_a_stream_equals_decoding_its_frames_whole(tts):
    speech, chunks = tts.speak("Hello.", seed=3, max_frames=90), list(tts.stream(["Hel", "lo."], seed=3, max_frames=90))
    assert (speech.audio.dtype, speech.audio.shape, speech.finish_reason) == (np.float32, (2, 90 * 3840), "length")
    assert chunks[0].shape == (2, 3840)
    assert_within(np.hstack(chunks), tts.codec.decode(speech.frames), AUDIO_ATOL)
    assert_within(np.hstack(chunks), speech.audio, AUDIO_ATOL)


def test_speak_many_and_threads_equal_speak(tts):
    texts = [f"Text {i}." for i in range(5)]
    with concurrent.futures.ThreadPoolExecutor(5) as pool:
        threaded = list(pool.map(lambda text: tts.speak(text, seed=1, max_frames=9), texts))
    for one, many in zip(threaded, tts.speak_many(texts, seed=1, max_frames=9), strict=True):
        assert np.array_equal(one.frames, many.frames)
    assert tts.speak_many([]) == []


def test_references_that_come_together_get_the_codes_that_they_get_alone(tts, monkeypatch):
    clips = [noise(frames, 2, frames * tts.codec.hop) for frames in (1, 15, 16, 17, 50)]
    alone, encode, encoded = [tts.references.encode(clip) for clip in clips], tts.references.encode, []
    assert all(np.array_equal(tts.codec.encode(clips[i], codes.shape[1]), codes) for i, codes in enumerate(alone))
    monkeypatch.setattr(tts.references, "encode", lambda audio: encoded.append(audio) or encode(audio))
    with concurrent.futures.ThreadPoolExecutor(10) as pool:
        assert all(map(np.array_equal, pool.map(encode, clips), alone))
        list(pool.map(tts.references.codes, [(clip, tts.codec.sample_rate) for clip in 2 * clips]))
    assert len(encoded) == len(clips)


def test_weights_that_are_assigned_take_effect_with_no_compiling(tts):
    def frames():
        return tts.speak("Hi.", REFERENCE, seed=1, max_frames=8).frames.tobytes()

    before, old = frames(), jax.tree.map(lambda x: x, nnx.state(tts.model))
    with compilations() as compiled:
        try:
            nnx.update(tts.model, jax.tree.map(lambda x: -np.asarray(x), old))
            assert frames() != before
        finally:
            nnx.update(tts.model, old)
        assert frames() == before
    assert compiled == []


def negated(model):
    return jax.tree.map(lambda x: -np.asarray(x), nnx.state(model))


def test_new_weights_wait_for_running_requests_and_drop_the_shared_voice(tts, monkeypatch):
    def frames(reference=REFERENCE):
        return tts.speak("Hi.", reference, seed=1, max_frames=8).frames.tobytes()

    before, old, inbox, go_on = frames(), nnx.state(tts.model), queue.SimpleQueue(), threading.Event()
    before_each_step(monkeypatch, tts, "talker", lambda spans: go_on.wait(60))
    tts.engine.submit(tts.prepare("Hi.", REFERENCE, seed=1, max_frames=8), inbox.put)
    eventually(lambda: tts.engine.load().running)
    with compilations() as compiled, concurrent.futures.ThreadPoolExecutor(2) as pool:
        try:
            setting = pool.submit(tts.set_weights, negated(tts.model))
            eventually(lambda: not scheduler_of(tts).admits)
            later = pool.submit(frames)
            eventually(lambda: tts.engine.load().requests == 2)
            shared = tts.engine.load().shared_rows
            go_on.set()
            setting.result()
            assert heard(inbox)[1].frames.tobytes() == before != later.result()
            assert tts.engine.load().shared_rows == shared
            assert frames() == later.result() and tts.engine.load().shared_rows > shared
        finally:
            go_on.set()
            tts.set_weights(old)
        assert frames() == before
    assert compiled == []


def test_a_voice_that_changed_weights_make_is_not_stored_as_the_checkpoints(tts, monkeypatch, tmp_path):
    monkeypatch.setattr(tts.speakers, "store", VoiceStore(tmp_path))
    monkeypatch.setattr(tts.speakers, "saves_made_voices", True)
    monkeypatch.setattr(tts.speakers, "_generate_sample", lambda name: REFERENCE)
    tts.set_weights(tts.model)
    assert tts.speakers.reference("verse") is not None
    assert not list(tmp_path.rglob("*.voice"))


def test_graphs_are_captured_again_over_new_weights(tts, monkeypatch):
    captured, device = [], tts.engine.loops[0].device

    def capture(program, graphs, state, inputs):
        captured.extend(program._weights)
        return state

    monkeypatch.setattr(Program, "capture", capture)
    monkeypatch.setattr(Program, "replay", lambda *arguments, **options: jax.device_put(0))
    monkeypatch.setattr(device, "graphs", old := dict.fromkeys(device.stages))
    tts.set_weights(tts.model)
    assert device.graphs.keys() == old.keys() and all(device.graphs.values())
    assert set(map(id, jax.tree.leaves(tts.model))) <= set(map(id, captured))


def test_the_worked_example_makes_the_takes_that_were_understood_likelier(tts, monkeypatch):
    monkeypatch.setattr(word_error_reward, "MOST_FRAMES", 4)
    text, options, old = "Good day.", word_error_reward.RAW, nnx.state(tts.model)
    ears = types.SimpleNamespace(transcribe=lambda clips, language: ["good day", "could they"])
    steps = word_error_reward.train(tts, ears, [[text]] * 3, takes=2, learning_rate=1e-4)
    try:
        for step in range(3):
            takes = [word_error_reward.speak(tts, [text], seed=2 * step + take)[0].frames for take in (1, 2)]
            before = [tts.score(text, frames, **options).sum() for frames in takes]
            assert next(steps) == 0.5
            understood, garbled = np.subtract([tts.score(text, frames, **options).sum() for frames in takes], before)
            assert understood > garbled
    finally:
        tts.set_weights(old)


def test_seeds(tts):
    def frames(**options):
        return tts.speak("Hi.", max_frames=8, **options).frames.tobytes()

    assert len({frames(seed=seed) for seed in (0, 1, 2**32, -1, -(2**63))} | {frames(), frames()}) == 7
    unseeded = tts.speak("Hi.", max_frames=8)
    assert frames(seed=unseeded.seed) == unseeded.frames.tobytes()
    assert frames(seed=1, top_k=1) == frames(seed=2, temperature=0) == frames(top_p=1e-6) == frames(greedy=True)


def test_nothing_compiles_after_warm_up(tts):
    with compilations() as compiled:
        for seconds in (0.1, 1.3, 9):
            clip = noise(1, 2, int(seconds * 44100)), 44100
            tts.speak_many(["a", "b c " * 40, "d"] * 2, clip, ref_text="So.", max_frames=21, temperature=seconds)
            assert list(tts.stream("Short.", clip, max_frames=5, top_k=3))
    assert compiled == []
    with compilations() as compiled:
        tts.codec.decode([[0]])
    assert compiled


def test_the_state_is_updated_in_place(tts):
    device = tts.engine.loops[0].device
    for program in (*device.programs.values(), *(each.copy.program for each in device.updates.values() if each.copy)):
        for compiled in program._compiled.values():
            memory = compiled.memory_analysis()
            assert memory.alias_size_in_bytes > 0
    before = device.states["talker"].own[0]
    tts.speak("Hi.", max_frames=1)
    assert before.is_deleted()


def test_closing_a_stream_frees_its_slot(tts):
    chunks = tts.stream("Hello.")
    next(chunks)
    (stream,) = scheduler_of(tts).running
    chunks.close()
    eventually(lambda: is_idle(tts.engine))
    assert stream.head.finish_reason is None


def test_speech_ends_when_the_context_is_full(tts):
    text = "word " * 100
    speech = tts.speak(text, seed=1, split="none")
    assert (len(speech.frames), speech.finish_reason) == (512 - len(tts.prepare(text).rows), "length")
    with pytest.raises(omnijax.InputError, match=r"holds 512 .* shorter pieces"):
        tts.speak(text * 3, split="none")


@pytest.mark.parametrize("step", ["talker", "codec"])
def test_a_failed_step_ends_its_requests_and_the_engine_recovers(tts, monkeypatch, step):
    want = tts.speak("Hi.", seed=0, max_frames=4)
    with monkeypatch.context() as patch:
        before_each_step(patch, tts, step, lambda spans: 1 / 0)
        with pytest.raises(omnijax.EngineError, match="ZeroDivisionError"):
            tts.speak("Hi.")
    assert np.array_equal(tts.speak("Hi.", seed=0, max_frames=4).audio, want.audio)


def test_references_are_encoded_by_the_engine_as_the_codec_alone_would(tts, monkeypatch):
    steps, device = [], tts.engine.loops[1].device
    monkeypatch.setattr(device, "run", lambda name, spans, run=device.run: steps.append(name) or run(name, spans))
    clips = [noise(seed, 2, length) for seed, length in enumerate((3839, 3840, 40 * 3840 + 7, 16 * 3840))]
    with concurrent.futures.ThreadPoolExecutor(4) as pool:
        for clip, codes in zip(clips, pool.map(tts.references.encode, clips), strict=True):
            assert np.array_equal(codes, tts.codec.encode(clip, 3))
    assert set(steps) == {"encoder"}


def test_later_pieces_are_not_tokenised_on_the_engines_thread(tts, monkeypatch):
    threads, make = [], tts.requests.make
    monkeypatch.setattr(tts.requests, "make", lambda *call: threads.append(threading.current_thread()) or make(*call))
    assert len(tts.speak("One. Two. Three.", split="sentence", seed=0).segments) == 3
    assert "omnijax-engine" not in {thread.name for thread in threads}


def test_a_piece_that_cannot_be_prompted_costs_the_one_before_it_nothing(tts):
    inbox = queue.SimpleQueue()
    narration = Narration(tts.engine, tts.narrator(seed=1, split="none", max_frames=40), inbox.put, streamed=False)
    with narration._lock:  # so that the first cannot end before the second has been added
        narration.say(["Fine."])
        narration.say(["word " * 300])
    while isinstance(event := inbox.get(timeout=60), np.ndarray):
        pass
    assert (event.text, len(event.frames)) == ("Fine.", 40)
    assert isinstance(inbox.get(timeout=60), omnijax.InputError)


def test_a_streams_slot_is_held_after_every_piece_but_the_last_and_a_files_never_is(tts, monkeypatch):
    requests = watch_requests(monkeypatch, tts)
    list(tts.stream("One. Two. Three.", split="sentence", seed=0))
    assert [(x.request.follows, x.request.holds_slot) for x in requests] == [(False, True), (True, True), (True, False)]
    tts.speak("One. Two.", split="sentence", seed=0)
    assert [(x.request.gives_way, x.request.holds_slot) for x in requests[3:]] == 2 * [(True, False)]


def test_references_are_cached_by_content(tts, tmp_path, monkeypatch):
    encoded, encode = [], tts.references.encode
    monkeypatch.setattr(tts.references, "encode", lambda *args: encoded.append(1) or encode(*args))
    first, second = (wav_bytes(noise(seed, 1, 8000), 8000) for seed in (10, 11))
    for name in "ab":
        (tmp_path / name).write_bytes(first)
    codes = [tts.references.codes(clip) for clip in (tmp_path / "a", str(tmp_path / "b"), first)]
    assert len(encoded) == 1
    (tmp_path / "a").write_bytes(second)
    assert not np.array_equal(tts.references.codes(tmp_path / "a"), codes[0])


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"text": " \n"}, "no text"),
        ({"text": None}, "must be a string"),
        ({"text": "\ud800"}, "valid Unicode"),
        ({"temprature": 1}, "did you mean temperature"),
        ({"temperature": float("nan")}, "temperature must be"),
        ({"top_p": 0}, "top_p must be"),
        ({"max_frames": 0}, "max_frames must be"),
        ({"seed": 2**64}, "64-bit"),
        ({"num_codebooks": 2}, "always draws 3"),
        ({"ref_text": "Hi."}, "exactly one reference"),
        ({"voice": "typo"}, "no voice called 'typo'"),
        ({"ref_audio": "missing.wav"}, "missing.wav.*No such file"),
        ({"ref_audio": b"not audio"}, "is not audio"),
        ({"ref_audio": np.zeros(9000)}, "samples, sample rate"),
        ({"ref_audio": (np.zeros((9000, 2)), 8000)}, r"\[channels, samples\]"),
        ({"ref_audio": (np.zeros(100), 8000)}, "too short"),
        ({"ref_audio": (np.full(9000, np.nan), 8000)}, "NaN"),
    ],
)
def test_bad_input_names_its_cause(tts, arguments, message):
    with pytest.raises(omnijax.InputError, match=message):
        tts.speak(**{"text": "Hi."} | arguments)


@pytest.mark.parametrize("codes", [[[64]], [[-1]], [[0.5]], [0, 1], [[0] * 5], [[0], [0, 1]]])
def test_bad_codes_are_refused(tts, codes):
    with pytest.raises(omnijax.InputError, match="codes must be"):
        tts.codec.decode(codes)


def test_the_stop_head_is_sampled_at_its_own_temperature(tmp_path):
    talker = omnijax.load_talker(write_tiny(tmp_path, stop_lean=-1.0))
    lengths = [len(talker.generate("Hi.", temperature=0, seed=seed).frames) for seed in range(200)]
    # Stopping with chance sigmoid(-1) gives a geometric length: mean e, and a standard error of 0.22 here.
    assert abs(np.mean(lengths) - np.e) < 0.9
    assert min(lengths) == 0
    assert talker.generate("Hi.", greedy=True, max_frames=40).finish_reason == "length"


def test_bfloat16_on_any_device(tiny, tts):
    with few_buckets(rows=(1, 128)):
        speech = omnijax.load(tiny, dtype="bfloat16", max_streams=1).speak("Hello.", REFERENCE, max_frames=16)
    want = tts.codec.decode(speech.frames)
    assert 0 < np.linalg.norm(speech.audio - want) < 0.02 * np.linalg.norm(want)  # PyTorch's bfloat16 is at 0.01


def test_a_program_may_end_in_mid_stream_and_never_imports_pytorch(tiny):
    model = f"omnijax.load({str(tiny)!r}, max_streams=4)"
    script = f"import omnijax, sys; s = {model}.stream('Hi.'); next(s); print('torch' in sys.modules)"
    result = run_python("-c", script)
    assert (result.returncode, result.stdout) == (0, "False\n"), result.stderr
