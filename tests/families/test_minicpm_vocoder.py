"""MiniCPM-o's vocoder: the authors' results, whole and streamed, alone and among other turns."""

import dataclasses
import queue

import hypothesis
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import strategies as st

from omnijax.engine.local import LocalEngine
from omnijax.engine.pipeline import Pipeline
from omnijax.engine.plan import WindowPlan
from omnijax.engine.request import Chunk, Finished, Request
from omnijax.errors import InputError
from omnijax.families.minicpm_o.vocoder.code_encoder import EncoderState, remembered
from omnijax.families.minicpm_o.vocoder.flow import find_places
from omnijax.families.minicpm_o.vocoder.model import Sound, Utterance, Vocoder
from omnijax.families.minicpm_o.vocoder.pool import Call, PoolSizes, Turn, VocoderPool
from omnijax.families.minicpm_o.vocoder.stage import Opening, VocoderStage, WholeClips, vocoder_input
from omnijax.families.minicpm_o.voice.preparing import Voice
from tests.minicpm_o import CASES, CLOSE, EXPECTED, load_model, write_checkpoint

VOICE = Voice(*(EXPECTED[f"voice.{name}"] for name in ("codes", "mel", "speaker")))


@pytest.fixture(scope="module")
def vocoder(tmp_path_factory):
    vocoder = load_model(write_checkpoint(tmp_path_factory.mktemp("minicpm")))[1].vocoder
    vocoder.fix_noise(EXPECTED["input.flow_noise"], EXPECTED["input.hift_noise"])
    return vocoder


@pytest.fixture(scope="module")
def shared_pool(vocoder):
    return VocoderPool(vocoder, PoolSizes(slots=5, voice_frames=128, buckets=(2,)))


@pytest.fixture
def pool(shared_pool):
    shared_pool.reset()
    return shared_pool


def assert_sounds_alike(got, want):
    """The phase magnifies rounding, so the fixtures' makers suggest 1% of the norm."""
    assert got.shape == want.shape
    assert np.linalg.norm(got - want) <= 0.01 * np.linalg.norm(want)


def golden_calls():
    codes, position, sizes = EXPECTED["vocoder_stream.codes"].tolist(), 0, CASES["vocoder_stream"]["call_codes"]
    for number, size in enumerate(sizes, 1):
        yield (call := Call(codes[position : position + size], number == len(sizes), position))
        position += call.voiced


def test_a_stream_is_the_authors_alone_and_among_others_in_used_slots(pool):
    rng, runs = np.random.default_rng(0), []
    for voices in ([], [VOICE.cut(30), VOICE]):
        others = [pool.begin(voice, 1) for voice in voices]
        turn, sounds = pool.begin(VOICE, 0), []
        for call in golden_calls():
            for other in others:
                other.feed(rng.integers(0, 6561, rng.integers(5, 40)))
            turn.waiting.append(call)
            sounds.append(pool.launch([*others[:1], turn, *others[1:]]))
        own = len(others[:1])
        runs.append(samples := np.concatenate([each.result()[own] for each in sounds]))
        np.testing.assert_allclose(np.vstack([x.mels()[own] for x in sounds]), EXPECTED["vocoder_stream.mel"], **CLOSE)
        assert_sounds_alike(samples, EXPECTED["vocoder_stream.pcm"][3840:] / 32767)
    np.testing.assert_allclose(*runs, atol=1e-6)


def test_units_of_a_conversation_sound_as_the_authors_do(pool):
    turn, heard = None, 0
    for number, unit in enumerate(CASES["duplex"]["units"]):
        if unit["listen"]:
            continue
        turn = turn or pool.begin(VOICE, 0, pad=True)
        turn.feed(unit["codes"], last=unit["end_of_turn"])
        assert [[len(call.codes), call.last] for call in turn.waiting] == unit["vocoder_calls"]
        sounds = pool.launch([turn])
        np.testing.assert_allclose(sounds.mels()[0], EXPECTED[f"duplex.unit{number}.mel"], **CLOSE)
        assert_sounds_alike(sounds.result()[0], EXPECTED[f"duplex.unit{number}.pcm"] / 32767)
        turn, heard = None if unit["end_of_turn"] else turn, heard + 1
    assert heard == 5


def test_a_whole_utterance_is_the_authors(vocoder):
    clips, codes = WholeClips(vocoder), EXPECTED["flow_whole.codes"]
    np.testing.assert_allclose(clips.mel(codes, Opening(VOICE)), EXPECTED["flow_whole.mel"], **CLOSE)
    assert_sounds_alike(clips(codes, vocoder_input(VOICE, 0)), EXPECTED["hift.wave"])
    assert (
        np.abs(
            clips.mel(codes, vocoder_input(VOICE, 0, np.zeros((130, 80))).opening) - EXPECTED["flow_whole.mel"]
        ).max()
        > 0.1
    )
    assert clips(codes[:0], vocoder_input(VOICE, 0)).shape == (0,)
    with pytest.raises(InputError, match=r"noise must be \[frames, 80\]"):
        vocoder_input(VOICE, 0, np.zeros((4, 3)))


def test_the_parts_of_a_whole_utterance_are_the_authors(vocoder):
    @jax.jit
    def parts(vocoder, utterance, mel, source, noise):
        flow, zero, lengths = vocoder.flow, np.zeros(1, int), np.array([26])
        given = vocoder.condition(utterance, utterance.length)[1]
        places = find_places(zero, zero, zero, zero, zero + 144, 144, slot_rows=192, slots=1)
        state = flow.empty_cache(1, 192), np.zeros((2, 2, 2, 2, 16), np.float32)
        velocity = flow.velocities(given, places)(0, vocoder.table(utterance)[:, :144], *state)[0]
        pitch = vocoder.hift.pitch(mel, lengths)
        sounds = vocoder.hift.source(pitch, lengths, noise), vocoder.hift(mel, lengths, source)
        return given[..., :80], velocity[:, :, -8:], pitch, *sounds

    inputs = EXPECTED["flow_whole.mel"], EXPECTED["hift.source"], np.resize(EXPECTED["input.hift_noise"], 12480 * 9)
    got = parts(vocoder, Utterance.of(VOICE, EXPECTED["flow_whole.codes"], 72), *(x[None] for x in inputs))
    for value, name in zip(
        got, ("flow_whole.mu", "flow_whole.velocity0", "hift.f0", "hift.source", "hift.wave"), strict=True
    ):
        tolerance = {"atol": 2e-3} if name in ("hift.f0", "hift.source") else CLOSE
        np.testing.assert_allclose(value[0], EXPECTED[name], **tolerance, err_msg=name)


class Repeater(Vocoder):
    """Stands in for the networks. A code sounds as itself plus its voice's first code, and four are withheld."""

    def __init__(self, config):
        self.config = config

    def empty_state(self, slots, voice_frames):
        return jnp.zeros(slots), jnp.zeros((slots, 4))

    def prime(self, state, voice, slot):
        return state[0].at[jnp.where(voice.length > 0, slot, 99)].set(voice.codes[:, 0], mode="drop"), state[1]

    def step(self, state, calls):
        (voices, kept), voiced = state, calls.length - 3 * (1 - calls.last)
        new = jnp.where(jnp.arange(28) < voiced[:, None], calls.codes + voices[calls.voice_slot, None], -1)
        sounds = jnp.hstack([kept[calls.slot], new])
        kept = kept.at[calls.slot].set(jnp.take_along_axis(sounds, voiced[:, None] + jnp.arange(4), axis=1))
        return (voices, kept), Sound(jnp.repeat(sounds, 960, axis=1), None)


def test_the_engine_plays_each_code_once_in_the_voice_that_its_stream_opened_with(vocoder):
    stage = VocoderStage(Repeater(vocoder.config), pcm16=False, voice_frames=128)
    plan = WindowPlan(slots=1, buckets=(1,), max_chunk=25, overlap=stage.overlap, item_s=stage.item_s)
    engine, rng = LocalEngine(Pipeline({"vocoder": stage}), {"vocoder": plan}), np.random.default_rng(0)
    other = Voice(np.full(400, 7), np.zeros((800, 80)), VOICE.speaker)
    for voice, count in ((VOICE, 75), (VOICE, 1), (other, 51), (VOICE, 24)):
        codes, events = rng.integers(0, 6561, count, np.int32), queue.SimpleQueue()
        given = dataclasses.replace(vocoder_input(voice, 0), is_open=True)
        handle = engine.submit(Request(inputs={"vocoder": given}, outputs=("vocoder",)), events.put)
        handle.append("vocoder", codes[:, None], last=True)
        chunks = []
        while isinstance(event := events.get(timeout=300), Chunk):
            chunks.append(event.items.ravel())
        assert isinstance(event, Finished), event
        np.testing.assert_array_equal(np.concatenate(chunks), np.repeat(codes + voice.codes[0], 960))


def test_turns_share_a_voice_and_the_voice_idle_longest_gives_way(pool):
    a, b, c = (VOICE.cut(frames) for frames in (20, 40, 60))
    before, turns = pool.num_primed, [pool.begin(voice, 0) for voice in (a, a, b)]
    assert pool.num_primed - before == 2 and pool.begin(a, 0) is None and pool.prime(c) is None
    assert len({slot for turn in turns for slot in (turn.slot, turn.voice_slot)}) == 5
    pool.end(turns[2])
    pool.end(turns[2])
    assert pool.begin(c, 0).slot == turns[2].voice_slot and not pool.has_room(a)
    turns[0].feed([], last=True)
    turns[2].feed([1] * 30)
    assert [len(sound) for sound in pool.launch([turns[0], turns[2]]).result()] == [3 * 960, 0]
    assert pool.begin(a, 0) and pool.num_primed - before == 3


@hypothesis.given(st.lists(st.integers(0, 103), min_size=1, max_size=6))
def test_every_code_is_voiced_once_however_units_are_cut(sizes):
    turn, codes = Turn(0, 1, 100, 0), np.arange(sum(sizes))
    for number, unit in enumerate(np.split(codes, np.cumsum(sizes)[:-1]), 1):
        turn.feed(unit, last=number == len(sizes))
    assert [code for call in turn.waiting for code in call.codes[: call.voiced]] == [4218] * 3 + codes.tolist()
    assert all((3 if call.last else 8) <= len(call.codes) <= 28 for call in turn.waiting)


_places = jax.jit(lambda **given: find_places(**given, frames=56, slot_rows=256, slots=3))
_remembered = jax.jit(remembered)


@hypothesis.given(st.integers(1, 100), st.lists(st.integers(3, 28), min_size=1, max_size=25))
@hypothesis.example(100, [28] * 25)
def test_a_call_sees_what_the_authors_lists_hold_for_a_voice_of_any_length(voice_codes, calls):
    """Each frame is a number, which goes through the real places and through the lists as the authors keep them."""
    prompt, cache, position = 2 * voice_codes, np.full(7 * 256, -1), 0
    front, codes, frames = list(range(prompt)), list(range(voice_codes)), list(range(prompt))
    cache[2 * 2 * 256 :][:prompt] = front[::-1]

    def lists(codes, frames, size):
        rows = (np.pad(x, (0, room - len(x))) for x, room in ((codes, size // 2), (frames, size)))
        return EncoderState(None, None, *(x.reshape(1, 1, -1, 1) for x in rows))

    state = lists(codes, frames, 300)
    for count in calls:
        new = list(range(1000 + position, 1000 + position + 2 * count))
        given = {"slot": 1, "voice_slot": 2, "voice_frames": prompt, "position": position, "length": len(new)}
        places = jax.device_get(_places(**{name: np.array([value]) for name, value in given.items()}))
        cache[places.rows[: len(new)]] = new
        parts = zip(*(field[0, : places.keys.num_parts[0]] for field in places.keys[:3]), strict=True)
        assert sorted(x for page, start, end in parts for x in cache[64 * page :][start:end]) == sorted(new + front)

        state = _remembered(state, lists(new[::2], new, 56), *np.array([[len(frames)], [len(new)], [prompt]]))
        front, codes, frames, position = new + front, codes + new[::2], frames + new, position + len(new)
        if len(front) > prompt + 100:
            front, frames, codes = (x[:prompt] + x[-100:] for x in (front, frames, codes + codes))
            codes = codes[: voice_codes + 50]
        assert np.ravel(state.of_codes)[: len(codes)].tolist() == codes
        assert np.ravel(state.of_frames)[: len(frames)].tolist() == frames
