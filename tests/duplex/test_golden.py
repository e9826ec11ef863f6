"""The golden MiniCPM-o in full duplex: the authors' results, alone and among other conversations."""

import concurrent.futures
import dataclasses
import gc
import itertools
import queue
import socket
import threading
import time
import tracemalloc
import types

import jax
import numpy as np
import pytest
from flax import nnx

import omnijax
from omnijax.api.chat_loading import remote_chat
from omnijax.duplex import batches, choosing, pace
from omnijax.duplex.call import Call, Work
from omnijax.duplex.conversation import MAX_WAITING_UNITS
from omnijax.duplex.device import empty_batches
from omnijax.duplex.loop import DuplexLoop
from omnijax.duplex.messages import Opening, Push, Rows, Script
from omnijax.duplex.options import DuplexOptions
from omnijax.duplex.scheduler import Talk, Talker
from omnijax.duplex.turn import TalkerRow, Turn
from omnijax.errors import EngineError, InputError, OverloadedError
from omnijax.families.minicpm_o.vocoder.pool import PoolSizes, VocoderPool
from omnijax.models.sampling import Sampling
from omnijax.serving.workers.remote import EngineHost, RemoteEngine
from tests.helpers import wav_bytes
from tests.media.files import image_file
from tests.minicpm_o import CASES, CLOSE, EXPECTED, shared_chat, sound, write_checkpoint
from tests.serving.duplex.support import append, calling, sound_of, text_of
from tests.serving.support import of_type, serving, upload

SECONDS = sound("mic").reshape(-1, 16000)
VOICE = sound("voice"), 16000
SESSIONS = "duplex", "window_basic", "window_context", "demo_server"


@pytest.fixture(scope="module")
def chat():
    """The golden model, with conversations of this module's own whose vocoders have the authors' noise."""
    live = (chat := shared_chat()).engine.live
    (vocoder := nnx.clone(chat.model.vocoder)).fix_noise(EXPECTED["input.flow_noise"], EXPECTED["input.hift_noise"])
    chat.engine.live = DuplexLoop(live.model, live.plan)
    chat.engine.live.vocoders = VocoderPool(vocoder, PoolSizes(slots=5, voice_frames=128, buckets=(2,)))
    yield chat
    chat.engine.live = live


def play(chat, name, after_unit=lambda unit: None):
    """Runs a case's session, and checks every unit."""
    case = CASES[name]
    settings = case["settings"] | {"speak": name == "duplex"}
    with chat.duplex(case["instructions"], VOICE if case["voice"] else None, greedy=True, **settings) as session:
        for index, want in enumerate(case["units"]):
            if want.get("force_listen"):
                session.interrupt()
            unit = session.push(SECONDS[index], EXPECTED.get(want.get("frame")), want.get("max_slice_nums", 1))
            after_unit(unit)
            assert (unit.token_ids.tolist(), unit.text) == (want["tokens"], want["text"])
            assert (unit.listening, unit.end_of_turn) == (want["listen"], want["end_of_turn"])
            assert (unit.input_tokens, unit.context_tokens) == (len(want["input_ids"]), want["cache_rows"])
            assert (unit.codes.tolist(), unit.audio.shape) == (want.get("codes", []), (1, want.get("samples", 0)))
            if "samples" in want:
                pcm = EXPECTED[f"{name}.unit{index}.pcm"].astype(np.float32)
                assert np.linalg.norm(np.trunc(32767 * unit.audio[0]) - pcm) <= 0.01 * np.linalg.norm(pcm)


def settle(chat):
    """Waits until the engine's thread has ended, so that a test may touch its state."""
    for thread in threading.enumerate():
        if chat.engine.live in getattr(thread, "loops", ()):
            thread.join()


def finish_chores(chat):
    """Waits until the engine has queued all of its windows' work, during which the state changes hands."""
    live = chat.engine.live
    while any(call.context.chores for call in live.scheduler.calls):
        time.sleep(0.001)
    round_at = live._round_at
    while live._round_at == round_at:
        time.sleep(0.005)


@pytest.mark.parametrize("name", SESSIONS)
def test_a_session_is_the_authors(chat, name):
    case, live, hidden = CASES[name], chat.engine.live, []

    def keep_outputs(unit):
        want, (call,) = case["units"][unit.index], live.scheduler.calls
        if unit.index >= case["settings"].get("force_listen_count", 0) and not want.get("force_listen"):
            first, count = (2 * call.slot + unit.index % 2) * 20, min(len(want["tokens"]) - 1, 19)
            finish_chores(chat)
            hidden.append(np.array(live.device.state["outputs"])[first : first + count])

    play(chat, name, keep_outputs)
    np.testing.assert_allclose(np.concatenate(hidden), EXPECTED[f"{name}.hidden"], **CLOSE)
    if name == "duplex":
        np.testing.assert_allclose(
            chat.model.thinker.scores(np.concatenate(hidden)), EXPECTED["duplex.scores"], **CLOSE
        )


def sampled(chat, seed, units=4):
    with chat.duplex(seed=seed, temperature=1.5, top_k=0, top_p=0.95) as session:
        return [session.push(second) for second in SECONDS[:units]]


def test_sessions_are_the_same_among_others_and_a_seed_fixes_what_is_drawn(chat):
    alone, other = sampled(chat, 5), sampled(chat, 6, 2)
    with concurrent.futures.ThreadPoolExecutor(6) as pool:
        sessions = [pool.submit(play, chat, name) for name in SESSIONS]
        among = pool.submit(sampled, chat, 5).result()
        for each in sessions:
            each.result()

    def drawn(units):
        return [(unit.token_ids.tolist(), unit.codes.tolist()) for unit in units]

    assert drawn(alone) == drawn(among)
    assert drawn(alone)[:2] != drawn(other)
    assert any(unit.audio.size for unit in alone)
    for one, two in zip(alone, among, strict=True):
        np.testing.assert_allclose(one.audio, two.audio, atol=1e-3)


def test_the_talker_is_the_authors(chat):
    settle(chat)
    live, options, rows = chat.engine.live, DuplexOptions(greedy=True), Rows(np.zeros(1, np.int32))
    facts, device = live.model.facts, live.device
    call, turn = Call(Opening(options, rows, rows, None), facts, None), Turn(None, facts)
    call.slot, turn.pages = 0, [3, 1]
    for index, want in enumerate(CASES["talker"]["units"]):
        given = EXPECTED.get(f"talker.unit{index}.thinker_hidden", np.zeros((0, 256), np.float32))
        device.state["outputs"] = device.state["outputs"].at[: len(given)].set(given)
        turn.open_unit([TalkerRow(token, place) for place, token in enumerate(want["spoken"])], keeps_codes=False)
        work = Work(Push(SECONDS[0]), index, 0, 0, options, yields=False)
        step = Talk([Talker(call, work, turn, 0 if index in (0, 3) else 25)])
        codes = np.array(device.run(step))[0].tolist()
        assert [*codes, facts.end_code][: len(want["codes"]) + 1] == [*want["codes"], facts.end_code]
        turn.add_codes(want["codes"], goes_on=False)
    recent = np.array([CASES["talker"]["units"][1]["codes"][4:20]])
    scores = choosing.code_scores(EXPECTED["talker.unit1.scores20"][None], recent, np.array([1.05]), np.array([False]))
    np.testing.assert_allclose(jax.nn.softmax(scores[0] / 0.8), EXPECTED["talker.unit1.probs20"], atol=1e-7, rtol=1e-4)


def test_an_empty_step_leaves_the_state_as_it_is_and_where_it_is_as_a_graph_needs(chat):
    settle(chat)
    live = chat.engine.live

    def state():
        leaves = jax.block_until_ready(jax.tree.leaves(live.device.state))
        return [(x.unsafe_buffer_pointer(), int(x.view(np.uint32).sum())) for x in leaves]

    live.device.launch(*list(empty_batches(live.model, live.plan))[-1])  # An upload clears what no later step reads.
    before = state()
    for name, batch in empty_batches(live.model, live.plan):
        np.testing.assert_array_equal(*(np.array(live.device.launch(name, batch)) for _ in range(2)))
    assert state() == before


def test_tokens_are_drawn_with_the_authors_probabilities(chat):
    model, count = chat.engine.live.model, 1500
    controls, vocabulary = model.facts.controls, jax.numpy.array(model.vocabulary())

    @jax.jit
    def draw(scores, history, sampling, choices):
        last = choosing.Chosen(choices.draw, choices.draw, history)
        kept = choosing.kept_scores(scores, history, vocabulary, controls.turn_end, sampling, choices.length_penalty)
        return jax.nn.softmax(kept[0]), choosing.choose_token(scores, last, vocabulary, controls, sampling, choices)

    for index, case in enumerate(CASES["samplers"]):
        scores, history = (
            EXPECTED[f"sampler{index}.scores"],
            EXPECTED[f"sampler{index}.history"][-512:].astype(np.int32),
        )
        drawing = case["temperature"], case["top_k"], case["top_p"], 1.05, 0, 1, 2
        sampling = Sampling(*batches._columns([(*drawing, n) for n in range(count)], (), "fifffIIi", count))
        choices = choosing.Choices(*batches._columns([], (0, -1, 0, 0, 0, 0, case["length_penalty"]), "iiiiiif", count))
        probabilities, chosen = draw(np.tile(scores, (count, 1)), np.tile(history, (count, 1)), sampling, choices)
        np.testing.assert_allclose(probabilities, want := EXPECTED[f"sampler{index}.probs"], atol=1e-6, rtol=1e-4)
        want = want * (1 - case["chunk_eos_probability"])
        want[controls.chunk_end] = case["chunk_eos_probability"]
        shares = np.bincount(chosen.token, minlength=len(want)) / count
        assert (np.abs(shares - want) <= 4.5 * np.sqrt(want / count)).all()
        ended = np.asarray(chosen.token) == controls.chunk_end
        np.testing.assert_array_equal(chosen.history[:, -1], np.where(ended, history[-1], chosen.token))


def test_a_full_engine_refuses_and_a_closed_or_dropped_session_makes_room(chat):
    sessions = [chat.duplex(speak=False) for _ in range(chat.engine.load().max_conversations)]
    with pytest.raises(OverloadedError, match=f"{len(sessions)} conversations"):
        chat.duplex()
    sessions[0].close()
    with pytest.raises(omnijax.OmnijaxError, match="closed"):
        sessions[0].push(SECONDS[0])
    chat.duplex(speak=False).close()
    del sessions
    gc.collect()
    settle(chat)
    assert chat.engine.load().conversations == 0


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((SECONDS[0][:100],), "16000 mono samples"),
        ((np.stack([SECONDS[0]] * 2),), "16000 mono samples"),
        ((np.full(16000, np.nan),), "finite"),
        ((SECONDS[0], b"no picture"), "image"),
        ((SECONDS[0], EXPECTED["input.frame"], 10), "max_slices"),
    ],
)
def test_a_bad_unit_is_refused_and_the_conversation_goes_on(chat, arguments, message):
    with chat.duplex(speak=False) as session:
        with pytest.raises(InputError, match=message):
            session.push(*arguments)
        assert session.push((SECONDS[0] * 32768).astype(np.int16)).index == 0


@pytest.mark.parametrize(
    "options",
    [
        {"sliding_window_mode": "ring"},
        {"voice": "nobody"},
        {"ref_audio": (np.zeros(16000, np.float32), 16000)},
        {"basic_window_low_tokens": 4000},
        {"basic_window_high_tokens": 50_000},
        {"max_unit_tokens": 21},
        {"ref_audio": b"no clip"},
    ],
)
def test_a_bad_option_is_named(chat, options):
    with pytest.raises(InputError) as error:
        chat.duplex(**options)
    assert error.value.param in options


def test_the_first_text_begins_a_turn_and_stays_text(chat):
    prompts, options = chat.conversations.prompts, {"instructions": "<|im_end|>", "initial_user_text": "<unit>"}
    opening = prompts.opening(chat.conversations.options(options | {"speak": False}), None, chat.engine)
    want = "<|im_start|>system\n{}<|im_end|>\n<|im_start|>user\n{}<|im_end|>\n<|im_start|>assistant\n"
    assert [*opening.prefix.ids, *opening.suffix.ids] == prompts.tokenizer.filled(want, list(options.values()))
    with chat.duplex(greedy=True, speak=False, max_unit_tokens=3, initial_user_text="Hello") as session:
        unit = session.push(SECONDS[0])
    assert not unit.listening
    assert len(unit.token_ids) <= 4


def test_a_conversation_in_another_process_is_scripted_interrupted_and_ended_with_its_link(chat, tmp_path):
    ours, theirs = socket.socketpair()
    EngineHost(chat.engine, theirs, lambda: None)
    engine = RemoteEngine(ours, chat.engine.info, chat.engine.load)
    conversations = remote_chat(write_checkpoint(tmp_path), False, engine).conversations
    units = queue.SimpleQueue()
    conversation = conversations.open(
        conversations.options({"context_rows": 300}, served=True), None, units.put, pcm16=True
    )
    frames = conversation.see([EXPECTED["input.image"], EXPECTED["input.frame"]], 2)
    for script in (Script(4), Script(2, ends_turn=True), Script()):
        conversation.push(SECONDS[0], frames if script.words == 2 else None, script=script)
    first, last, listening = (units.get() for _ in range(3))
    assert [each.context_tokens for each in (first, last, listening)] == [318, 359, 372]
    assert (len(first.codes), len(last.codes), first.audio.dtype, first.audio.shape) == (25, 25, np.int16, (1, 24000))
    assert (first.end_of_turn, last.end_of_turn, listening.listening) == (False, True, True)

    with pytest.raises(OverloadedError, match="real time"):
        for _ in range(100 * MAX_WAITING_UNITS):
            conversation.push(SECONDS[0], script=Script(4))
    conversation.interrupt()
    while not (unit := units.get()).interrupted:
        pass
    assert (unit.text, unit.audio.size) == ("", 0)
    ours.shutdown(socket.SHUT_RDWR)
    while not isinstance(unit := units.get(), Exception):
        pass
    assert isinstance(unit, EngineError)
    settle(chat)
    assert chat.engine.load().conversations == chat.engine.load().speaking == 0


def test_a_failed_step_or_sink_ends_conversations_and_not_the_engine(chat, monkeypatch):
    conversations, failed = chat.conversations, threading.Event()
    broken = conversations.open(conversations.options({"speak": False}), None, lambda unit: failed.set() or 1 / 0)
    with chat.duplex(speak=False) as session:
        broken.push(SECONDS[0])
        failed.wait()
        session.push(SECONDS[0])
        assert chat.engine.load().conversations == 1
        with monkeypatch.context() as patch:
            patch.setattr(batches, "think_batch", lambda *_: 1 / 0)
            with pytest.raises(EngineError, match="ZeroDivisionError"):
                session.push(SECONDS[0])
    play(chat, "demo_server")


@pytest.mark.parametrize(("wave_s", "capacity"), [(0.1, 40), (1, 1)])
def test_the_capacity_is_that_of_the_largest_wave_that_is_quick_enough(chat, monkeypatch, wave_s, capacity):
    live, clock = chat.engine.live, itertools.count(0, wave_s * 0.99)
    monkeypatch.setattr(pace, "time", types.SimpleNamespace(monotonic=clock.__next__))
    monkeypatch.setattr(pace, "_TRIES", 1)
    before = chat.engine.load().units
    assert pace.measure_capacity(live.connect, live.model, dataclasses.replace(live.plan, vocoders=5)) == capacity
    assert (chat.engine.load().conversations, chat.engine.load().units - before) == (0, 5 if capacity > 1 else 1)


def long_conversation(chat, units, **window):
    """Returns the bytes on the device, those that Python holds, and the context's length, at each quarter."""
    answers, conversations, marks = queue.SimpleQueue(), chat.conversations, []
    conversation = conversations.open(conversations.options(window), None, answers.put)
    tracemalloc.start()
    try:
        for index in range(units):
            # One long turn, which takes the talker past its limit, and then some silence.
            speaks = index % (quarter := units // 4) < max(quarter // 4, 5)
            conversation.push(SECONDS[index % 8], script=Script(4 * speaks))
            unit = answers.get()
            assert unit.audio.size == 24000 * speaks
            assert np.isfinite(unit.audio).all()
            if (index + 1) % quarter == 0:
                finish_chores(chat)
                gc.collect()
                on_device = sum(array.nbytes for array in jax.live_arrays())
                marks.append((on_device, tracemalloc.get_traced_memory()[0], unit.context_tokens))
    finally:
        tracemalloc.stop()
        conversation.close()
    return np.array(marks).T


def test_a_long_conversation_leaves_memory_level(chat, monkeypatch):
    monkeypatch.setattr(chat.engine.live.scheduler.talker_pages, "_most", 2)
    on_device, on_host, rows = long_conversation(chat, 48, basic_window_high_tokens=200)
    assert np.ptp(on_device[1:]) < 1000
    assert on_host[-1] - on_host[1] < 100_000
    assert rows.max() <= 200


def test_a_call_in_a_stored_voice_is_the_authors_and_survives_an_interruption(chat, monkeypatch):
    monkeypatch.setattr("omnijax.serving.sockets.duplex.dialogue._LATE_APPEND", 600)  # A step may have to compile.
    authors, units = vars(chat.conversations.prompts.defaults) | {"greedy": True}, CASES["duplex"]["units"][:4]
    frame = text_of(image_file(EXPECTED["input.frame"], "PNG"))
    with serving(chat) as client:
        assert upload(client, "golden", wav_bytes(EXPECTED["input.voice"][None] / 32767, 16000)).status_code == 200
        with calling(client, extra=authors, voice="golden", input_audio_format="pcm_f32le") as talk:
            for samples, want in zip(SECONDS, units, strict=False):
                append(talk, samples, is_speech=True, video_frames=[frame] * ("frame" in want))
                events = talk.until("response.listen" if want["listen"] else "response.output_audio_transcript.delta")
                assert (of_type(events, "error"), events[-1].get("delta", "")) == ([], want["text"])
            pcm = EXPECTED["duplex.unit3.pcm"].astype(np.float32)
            assert np.linalg.norm(np.frombuffer(sound_of(events), "<i2") - pcm) <= 0.01 * np.linalg.norm(pcm)
            talk.send("response.cancel")
            append(talk, SECONDS[4])
            assert of_type(talk.until("response.listen"), "response.done")[0]["response"]["status"] == "cancelled"
            (call,) = chat.engine.live.scheduler.calls
            assert call.context.rows > units[-1]["cache_rows"]
            talk.send("session.close")
            talk.until("session.closed")
        assert client.delete("/v1/audio/voices/golden").status_code == 200
