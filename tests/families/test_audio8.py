"""Audio8's talker and codec against results of the authors' PyTorch code."""

import copy

import jax
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from omnijax.families.audio8 import prompts
from omnijax.families.audio8.model import History, Noise
from omnijax.models.sampling import Sampling, keep_likeliest, temper
from omnijax.pallas_kernels import Segments, rope_angles
from tests.families.audio8 import ABOUT, ARRAYS, CASES, assert_close
from tests.families.support import hidden_of, run
from tests.helpers import one_segment


def request_of(tts, name):
    case = CASES[name]
    options = {"ref_text": case["reference_text"], "max_frames": case["max_new_tokens"], "greedy": True}
    return tts.requests.make(case["text"], [ARRAYS.get(case["reference"])], options)


def check(name, request, audio, result):
    assert np.array_equal(request.rows, ARRAYS[f"{name}.prompt"])
    assert request.audio_rows == len(ARRAYS.get(f"{name}.reference", ()))
    assert np.array_equal(result.frames, ARRAYS[f"{name}.frames"])
    assert result.finish_reason == {"eos": "stop", "length": "length"}[CASES[name]["stop"]]
    assert_close(audio[0], ARRAYS[f"{name}.waveform"])


def rows_of(tts, name):
    return np.vstack([ARRAYS[f"{name}.prompt"], tts.requests.prompts.frame_rows(ARRAYS[f"{name}.frames"])])


def drawing_hidden(tts, name):
    """The backbone's output at the rows from which each frame, and then the end, is drawn."""
    return hidden_of(tts.model, rows_of(tts, name))[len(ARRAYS[f"{name}.prompt"]) - 1 :]


def sampling_of(frame_index, temperature, top_k, top_p, penalty=1.0):
    settings = (np.full(len(frame_index), x) for x in (temperature, top_k, top_p, penalty, 1.0, 0, 0))
    return Sampling(*settings, frame_index)


@pytest.mark.parametrize("name", CASES)
def test_prompt_frames_and_audio(audio8, name):
    check(name, *run(audio8.engine, [request_of(audio8, name)])[0])


def test_batched_with_staggered_starts_and_shared_voices(audio8):
    names, before = [*CASES, "clone", "plain"], audio8.engine.load().shared_rows
    for name, outcome in zip(names, run(audio8.engine, [request_of(audio8, name) for name in names]), strict=True):
        check(name, *outcome)
    assert audio8.engine.load().shared_rows - before > len(ARRAYS["clone.reference"])


@pytest.mark.parametrize("name", ["plain", "clone"])
def test_activations(audio8, name):
    rows, first = rows_of(audio8, name), copy.copy(audio8.model.backbone)
    assert_close(audio8.model.embed(rows), ARRAYS[f"{name}.embeddings"])
    assert_close(hidden_of(audio8.model, rows), ARRAYS[f"{name}.hidden"])
    first.layers, first.norm = first.layers[:1], None
    assert_close(hidden_of(audio8.model, rows, first), ARRAYS[f"{name}.layer0"])


@jax.jit
def forced_logits(model, hidden, frames):
    return model.first_logits(hidden), model.run_depth(hidden, frames[:, 0], lambda k, _: frames[:, k + 1])[1]


@pytest.mark.parametrize("name", [*CASES, "sampled"])
def test_logits(audio8, name):
    frames, slow = ARRAYS[f"{name}.frames"], ARRAYS[f"{name}.slow_logits"]
    padded = (np.resize(x, (32, x.shape[1])) for x in (drawing_hidden(audio8, name), frames))
    first, later = forced_logits(audio8.model, *padded)
    assert_close(first[: len(slow)], slow)
    assert_close(later[: len(frames)], ARRAYS[f"{name}.fast_logits"])


def test_the_filter_comes_before_the_temperature():
    for index, settings in enumerate(ABOUT["samplers"]):
        temperature, top_k, top_p = (np.array([settings[x]]) for x in ("temperature", "top_k", "top_p"))
        kept = temper(keep_likeliest(ARRAYS[f"sampler{index}.logits"][None], top_k, top_p), temperature)
        np.testing.assert_allclose(jax.nn.softmax(kept)[0], ARRAYS[f"sampler{index}.probs"], atol=1e-6)


draw_with = jax.jit(lambda model, *arguments: model.draw_with(*arguments))


def test_a_sampled_run_with_the_authors_noise(audio8):
    about, frames, hidden = ABOUT["sampled"], ARRAYS["sampled.frames"], drawing_hidden(audio8, "sampled")
    first, later = (-np.log(-np.log(ARRAYS[f"sampled.{x}_uniform"])) for x in ("slow", "fast"))
    assert np.array_equal(audio8.requests.make(about["text"], [], {}).rows, ARRAYS["sampled.prompt"])
    # What the slot's last stream left would have the first code drawn again.
    history, changed = History(np.full((1, 10), frames[0, 0]), np.ones((1, 10, 64), bool)), []
    for j in range(len(frames) + 1):
        arguments = Noise(first[j, None], later[j % len(later), None]), hidden[j, None]
        sampling = sampling_of(np.array([j]), about["temperature"], about["top_k"], about["top_p"])
        once, _ = draw_with(audio8.model, *arguments, audio8.model.empty_history(1), sampling)
        drawn, history = draw_with(audio8.model, *arguments, history, sampling)
        assert drawn.stop[0] == (j == len(frames)) and (drawn.stop[0] or np.array_equal(drawn.frame[0], frames[j]))
        changed += [j] * bool(once.frame[0, 0] != drawn.frame[0, 0])
    assert changed == about["steps_changed_by_redraw"]
    assert sorted(history.recent[0].tolist()) == sorted([*frames[-9:, 0], drawn.frame[0, 0]])


def test_a_repetition_penalty_moves_every_codebook_off_what_it_has_drawn(audio8):
    model, hidden = audio8.model, drawing_hidden(audio8, "plain")[:1]
    noise = Noise(np.zeros((1, 2, 65), np.float32), np.zeros((1, 9, 64), np.float32))
    _, history = draw_with(model, noise, hidden, model.empty_history(1), sampling_of(np.array([0]), 0.0, 0, 1.0))
    same, other = (
        draw_with(model, noise, hidden, history, sampling_of(np.array([1]), 0.0, 0, 1.0, penalty))[0].frame[0]
        for penalty in (1.0, 1000.0)
    )
    assert np.array_equal(same, ARRAYS["plain.frames"][0]) and (other != same).all()


@pytest.mark.parametrize(("name", "head_dim", "base"), [("slow", 8, 1e6), ("codec", 64, 1e4)])
def test_the_rounded_rope_table(name, head_dim, base):
    angles = jax.jit(lambda at: rope_angles(at, head_dim, base, rounded=True))(np.arange(160))
    assert np.array_equal(np.stack(angles, axis=-1), ARRAYS[f"rope.{name}"])


def test_text_rules(audio8):
    builder = audio8.requests.prompts
    for rule in ABOUT["text_rules"]:
        ids, trusted = (
            builder.build(rule["input"], [], {"allow_special_tokens": allowed}).rows[:, 0].tolist()
            for allowed in (False, True)
        )
        frame = builder.build("", [], {}).rows[:, 0].tolist()
        assert [x for x in ids if x >= 400] == [x for x in frame if x >= 400]  # A control token is spelt out.
        if not rule.get("refused"):
            assert prompts.cleaned(rule["input"]) == rule["text"]
            assert prompts.cleaned_transcript(rule["input"]) == rule["reference_text"]
            tail = len(builder._after_text)
            assert trusted == frame[:-tail] + rule["ids"] + frame[-tail:]


@jax.jit
def outputs_of(chain, x):
    """The output of each of a chain's layers for one stream, [steps, channels]."""
    return [y.reshape(-1, y.shape[-1]) for y in chain(x, chain.empty_state(1), one_segment(len(x)))[0]]


@pytest.mark.parametrize("name", ["encode", "encode_long"])
def test_the_encoder(audio8, name):
    audio = np.tile(ARRAYS["encode.audio"], ABOUT["codec"][name].get("repeats", 1))
    padded = np.pad(audio, (0, 135 * 2048 - len(audio))).reshape(-1, 2048, 1)
    outputs, frames = outputs_of(audio8.codec.model.encoder, padded), ABOUT["codec"][name]["num_frames"]
    assert_close(outputs[-6][: 4 * frames], ARRAYS[f"{name}.encoder"])
    assert_close(outputs[-1][:frames], ARRAYS[f"{name}.latent"])
    assert np.array_equal(audio8.references.codes((audio, 44100)), ARRAYS[f"{name}.codes"])


def test_a_clip_gives_the_authors_reference(audio8):
    assert np.array_equal(audio8.references.codes((ARRAYS["clone.reference_audio"], 44100)), ARRAYS["clone.reference"])


def test_the_decoder(audio8):
    model, long = audio8.codec.model, ARRAYS["decode_long.codes"]
    assert_close(summed := model.quantizer.decode(ARRAYS["decode.codes"]), ARRAYS["decode.summed"])
    outputs = outputs_of(model.decoder, np.resize(summed, (len(long), 1, 24)))
    assert_close(outputs[0][:5], ARRAYS["decode.post"])
    assert_close(outputs[4][:20], ARRAYS["decode.upsampled"])
    assert_close(np.tanh(outputs[-1][: 5 * 2048, 0]), ARRAYS["decode.waveform"])
    outputs = outputs_of(model.decoder, model.quantizer.decode(long)[:, None])
    assert_close(outputs[0], ARRAYS["decode_long.post"])
    assert_close(np.tanh(outputs[-1][-6 * 2048 :, 0]), ARRAYS["decode_long.waveform_tail"])


decode = jax.jit(lambda model, *arguments: model.decode(*arguments))


@given(st.lists(st.tuples(*[st.integers(0, 4)] * 3), min_size=8, max_size=8), st.permutations(range(3)))
def test_streams_decode_alike_however_they_are_cut_and_packed(audio8, cuts, slots):
    names, model = ("clone", "plain", "plain_spaces"), audio8.codec.model
    frames = [ARRAYS[f"{name}.frames"] for name in names]
    state, done = jax.tree.map(lambda x: x + 1, model.empty_decoder_state(3)), np.zeros(3, int)
    for cut in cuts:
        lengths = np.minimum(cut, [len(x) for x in frames] - done)
        packed = np.vstack([*(x[at : at + n] for x, at, n in zip(frames, done, lengths, strict=True)), frames[0]])
        audio, state = decode(model, packed[:12], state, Segments(np.array(slots), done, lengths))
        wanted = [
            ARRAYS[f"{x}.waveform"][2048 * at :][: 2048 * n] for x, at, n in zip(names, done, lengths, strict=True)
        ]
        assert_close(np.ravel(audio)[: 2048 * lengths.sum()], np.concatenate(wanted))
        done = done + lengths
