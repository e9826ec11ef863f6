"""Realtime against results of the authors' PyTorch code: whole texts, texts in parts, and conversations."""

import concurrent.futures
import copy
import itertools
import json
import math
import queue
import threading

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import omnijax
from omnijax.engine.pace import Pace
from omnijax.speech.live_text import LiveText
from omnijax.speech.narration import Narration
from omnijax.speech.narrator import Narrator
from omnijax.speech.script import Spoken
from omnijax.text import splitting
from omnijax.text.tokenizer import open_tokenizer
from tests.checkpoints import DATA
from tests.families.checkpoints import expected
from tests.families.support import assert_close, check_samplers, forced_depth, hidden_of, run
from tests.helpers import (
    AUDIO_ATOL,
    Watched,
    assert_within,
    eventually,
    few_buckets,
    is_idle,
    scheduler_of,
    watch_requests,
)
from tests.serving.support import (
    CLIP,
    CLIP_URL,
    NATIVE,
    OTHER_CLIP,
    STEP,
    audio_of,
    data_url,
    error_of,
    of_type,
    samples,
    serving,
    speak,
    talking,
    upload,
)

ARRAYS, ABOUT = expected("realtime")
CASES = ABOUT["cases"]
OFFLINE, STREAMED = ([name for name in CASES if CASES[name]["kind"] == kind] for kind in ("offline", "stream"))
PARTS = CASES["stream"]["turns"][0]["deltas"]


@pytest.fixture(scope="module")
def tts(family):
    with few_buckets():
        yield omnijax.load(family / "realtime", dtype="float32", max_streams=3)


def settings(name):
    case = CASES[name]
    return {
        "greedy": True,
        "repetition_penalty": case["repetition_penalty"],
        "repetition_window": case["repetition_window"],
    }


def request_of(tts, name):
    case = CASES[name]
    return tts.requests.make(
        case["text"], [ARRAYS.get(case["reference"])], settings(name) | {"max_frames": case["max_steps"] + 1}
    )


def check(tts, name, request, audio, result):
    assert np.array_equal(result.frames, ARRAYS[f"{name}.frames"])
    assert result.finish_reason == ("length" if CASES[name]["stop"] == "cap" else "stop")
    assert_within(audio, tts.codec.decode(result.frames), AUDIO_ATOL)


@pytest.mark.parametrize("name", OFFLINE)
def test_prompt_frames_and_audio(tts, name):
    request = request_of(tts, name)
    assert np.array_equal(request.rows, ARRAYS[f"{name}.prompt"])
    check(tts, name, *run(tts.engine, [request])[0])


def test_batched_with_staggered_starts(tts):
    for name, outcome in zip(OFFLINE, run(tts.engine, [request_of(tts, name) for name in OFFLINE]), strict=True):
        check(tts, name, *outcome)


def test_activations(tts):
    rows, frames = ARRAYS["clone.rows"], ARRAYS["clone.raw_frames"]
    assert_close(tts.model.embed(rows), ARRAYS["clone.embeddings"])
    assert_close(hidden := hidden_of(tts.model, rows), ARRAYS["clone.hidden"])
    logits = forced_depth(tts.model, hidden[-len(frames) :], frames).logits
    assert_close(logits[:2], ARRAYS["clone.logits_first2"])
    assert_close(logits[..., np.r_[:32, 1024:1027]], ARRAYS["clone.logits_cols"])


@given(st.lists(st.sampled_from(["a", "word ", "So. ", "好", "x" * 70, ",", "\n", "   "]), max_size=40))
def test_only_the_end_of_uncut_text_is_read_again_and_that_changes_nothing(tts, deltas):
    prompts = tts.requests.prompts
    live, want, rest = LiveText(prompts, {}, math.inf), [], ""
    for delta in deltas:
        live.write(delta)
        parts, rest = prompts.cut(rest + delta)
        want += parts
    live.end()
    assert live.piece.parts == [*want, rest]


@pytest.mark.parametrize("unit", ["x", "So then, "])
def test_the_work_of_writing_grows_with_the_text_and_not_with_its_square(tts, monkeypatch, unit):
    looked_at = []
    for owner, name in ((tts.requests.prompts, "cut"), (splitting, "spoken_length")):
        read = getattr(owner, name)
        monkeypatch.setattr(owner, name, lambda text, read=read: looked_at.append(len(text)) or read(text))
    live = LiveText(tts.requests.prompts, {}, math.inf)
    for _ in range(4000):
        live.write(unit)
    assert sum(looked_at) < 100 * 4000


def test_samplers_and_the_cutting_of_text(tts):
    check_samplers(ARRAYS, ABOUT)
    for case in ABOUT["segmenter"]:
        rest = ""
        for delta, want in zip(case["deltas"], case["segments_after_each_delta"], strict=True):
            parts, rest = tts.requests.prompts.cut(rest + delta)
            assert parts == want
        assert rest == case["left_at_end"]


def converse(tts, name, *, patiently):
    """With `patiently`, each part of the text waits until the stream has drawn all that it can."""
    inbox, context = queue.SimpleQueue(), np.zeros((0, 17), np.int32)
    submitted, engine = [], copy.copy(tts.engine)
    engine.submit = lambda *call: submitted.append(Watched(tts.engine.submit(*call))) or submitted[-1]
    narration = Narration(
        engine,
        Narrator(tts.requests, [ARRAYS[f"{name}.reference"]], settings(name), 0.08),
        inbox.put,
        streamed=True,
    )
    for index, turn in enumerate(CASES[name]["turns"]):
        narration.begin(
            fresh=True, extra={"user_text": turn.get("user_text"), "user_codes": ARRAYS.get(turn.get("user_codes"))}
        )
        for delta, count in zip(turn["deltas"], itertools.accumulate(turn["frames_after_each_delta"]), strict=True):
            narration.write(delta)
            assert len(submitted) == index + (count > 0)
            if patiently and count:
                stream = submitted[-1].stream
                eventually(lambda stream=stream, count=count: stream.stages["codec"].delivered == count)
                assert stream.parked and stream.head.steps_queued == count
        narration.end()
        assert np.array_equal(submitted[-1].request.rows, np.vstack([context, ARRAYS[f"{name}.turn{index}.prompt"]]))
        context, chunks = np.vstack([context, ARRAYS[f"{name}.turn{index}.rows"]]), []
        while not isinstance(event := inbox.get(timeout=120), Spoken):
            chunks.append(event)
        assert (event.finish_reason, event.last, event.text) == ("stop", True, "".join(turn["deltas"]))
        assert np.array_equal(event.frames, ARRAYS[f"{name}.turn{index}.frames"])
        assert_within(np.concatenate(chunks).T, tts.codec.decode(event.frames), AUDIO_ATOL)


@pytest.mark.parametrize("patiently", [False, True])
@pytest.mark.parametrize("name", STREAMED)
def test_text_in_parts_and_several_turns(tts, name, patiently):
    converse(tts, name, patiently=patiently)


def test_conversations_side_by_side(tts, monkeypatch):
    monkeypatch.setattr("omnijax.engine.scheduler.PARKED_GRACE_S", 3600)  # On a busy machine, one would lose its slot.
    with concurrent.futures.ThreadPoolExecutor(6) as pool:
        list(pool.map(lambda name: converse(tts, name, patiently=True), 2 * STREAMED))


def test_speech_starts_before_the_text_ends_and_a_parked_stream_holds_up_nobody(tts, monkeypatch):
    monkeypatch.setattr(scheduler_of(tts), "pace", Pace([1, 3], [9, 9], 0.08))  # room for one stream
    heard = threading.Event()

    def parts():
        yield from PARTS[:7]
        assert heard.wait(120)
        yield from PARTS[7:]

    chunks = tts.stream(parts(), seed=1)
    first = next(chunks)
    assert len(tts.speak("Another text.", seed=1).frames)
    heard.set()
    assert_within(np.hstack([first, *chunks]), np.hstack(list(tts.stream(PARTS, seed=1))), AUDIO_ATOL)


def test_idle_conversations_give_up_their_slots_and_go_on_with_the_same_sound(tts):
    want, resume = np.hstack(list(tts.stream(PARTS, seed=1))), threading.Event()

    def parts():
        yield from PARTS[:7]
        assert resume.wait(120)
        yield from PARTS[7:]

    idle = [tts.stream(parts(), seed=1) for _ in range(4)]  # one more than there are slots
    firsts = [next(chunks) for chunks in idle]
    assert len(tts.speak_many(3 * ["Another text."], seed=1)) == 3
    assert scheduler_of(tts).suspended
    resume.set()
    for first, chunks in zip(firsts, idle, strict=True):
        assert_within(np.hstack([first, *chunks]), want, AUDIO_ATOL)
    eventually(lambda: is_idle(tts.engine))


def test_a_text_that_fails_or_is_left_frees_its_slot(tts):
    def failing():
        yield from PARTS[:7]
        raise ZeroDivisionError

    with pytest.raises(ZeroDivisionError):
        list(tts.stream(failing()))
    with pytest.raises(omnijax.InputError, match="no text"):
        list(tts.stream(["", " "]))
    eventually(lambda: is_idle(tts.engine))


def test_a_long_conversation_forgets_its_oldest_turns(tts, monkeypatch):
    monkeypatch.setattr(tts.requests.prompts, "rows_remembered", 150)
    monkeypatch.setattr(tts.requests, "piece_length", 20)
    requests = watch_requests(monkeypatch, tts)
    speech = tts.conversation(CLIP, seed=1).speak(12 * ["This is one more sentence. "])
    assert [segment.text for segment in speech.segments] == 12 * ["This is one more sentence. "]
    carried = [each.request.carried_rows for each in requests]
    assert carried[0] < max(carried) <= carried[0] + 150


def test_a_frame_with_a_mark_in_it_is_not_played(tts, monkeypatch):
    take = scheduler_of(tts).on_frame
    mark = np.arange(16) == 5
    monkeypatch.setattr(
        scheduler_of(tts),
        "on_frame",
        lambda s, frame, stop: take(s, np.where(mark & (s.frame_index == 2), 1025, frame), stop),
    )
    ((_, audio, result),) = run(tts.engine, [request_of(tts, "short_text")])
    assert np.array_equal(result.frames, np.delete(ARRAYS["short_text.frames"], 2, axis=0))
    assert_within(audio, tts.codec.decode(result.frames), AUDIO_ATOL)


@pytest.mark.parametrize("linked", [False, True])
def test_over_http_and_a_socket(tts, linked):
    talk_in_python = tts.conversation(CLIP, seed=1)
    want = [talk_in_python.speak(PARTS).audio, talk_in_python.speak(PARTS, "Why?", OTHER_CLIP).audio]
    with serving(tts, linked) as client:
        upload(client, "me", ref_text="A transcript, which this model has no use for.")
        assert_within(
            samples(speak(client, voice="me", **NATIVE)), tts.speak("Hello.", CLIP, seed=1, max_frames=10).audio, STEP
        )
        for refused in (
            {"ref_text": "So."},
            {"instructions": "Low."},
            {"language": "en"},
            {"ref_mode": "continuation"},
        ):
            assert error_of(speak(client, ref_audio=CLIP_URL, **refused)) == (400, *refused)
        with talking(client, config={"voice": "me", "stream_audio": True, "max_new_tokens": None, **NATIVE}) as talk:
            for audio in want:
                for part in PARTS[:7]:
                    talk.send("input.text", text=part)
                early = [talk.next(), talk.next()]
                messages = early + talk.say(*PARTS[7:])
                assert isinstance(early[1], bytes) and len(of_type(messages, "audio.done")) == 1
                assert_within(np.frombuffer(audio_of(messages), "<i2").reshape(-1, 2).T * STEP, audio, STEP)
                talk.send("input.user", text="Why?", audio=data_url(OTHER_CLIP))
            talk.send("input.text", text="".join(PARTS))
            talk.until("audio.start")
            talk.send("input.cancel")
            talk.until("input.cancelled")
            talk.send("input.user", text="Why?", audio="junk")
            assert talk.next()["param"] == "audio"
            eventually(lambda: is_idle(tts.engine))


def test_the_tokenizer_can_be_made_from_its_bpe_files(tmp_path):
    whole = DATA / "family/realtime/weights/tokenizer.json"
    definition = json.loads(whole.read_bytes())
    added = {token.pop("id"): token for token in definition["added_tokens"]}
    (tmp_path / "vocab.json").write_text(json.dumps(definition["model"]["vocab"]))
    (tmp_path / "merges.txt").write_text(
        "\r\n".join(["#version: 0.2", *map(" ".join, definition["model"]["merges"])]), "utf-8"
    )
    (tmp_path / "tokenizer_config.json").write_text(json.dumps({"added_tokens_decoder": added}))
    text = "<|im_start|>You're 12 e\u0301  assistant,\n\n你好<|text_pad|>"
    assert open_tokenizer(tmp_path / "vocab.json").template(text) == open_tokenizer(whole).template(text)


def test_text_in_parts_is_normalised_and_paused(tts, monkeypatch):
    streams = watch_requests(monkeypatch, tts)
    parts = ["[pause 0.5s]It is $12", ".", "50 <bre", 'ak time="1s"', "/> **now**. [pause 2s]"]
    speech = tts.conversation(seed=1, normalize=True).speak(iter(parts))
    assert [cue.text.strip() for cue in speech.segments] == ["It is $12.50", "**now**."]
    first, second = speech.segments
    gaps = first.start_s, second.start_s - first.end_s, speech.audio.shape[1] / speech.sample_rate - second.end_s
    assert gaps == pytest.approx((0.5, 1, 2))
    assert np.array_equal(streams[0].request.rows, tts.prepare("It is twelve dollars and fifty cents").rows)
