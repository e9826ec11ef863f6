import dataclasses
import json

import jax
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from benchmarks.chat_compiling import abstract_pipeline, abstract_state
from omnijax import CheckpointError, InputError
from omnijax.backend.program import Program
from omnijax.convert.config_file import ConfigFile
from omnijax.convert.published import open_folder
from omnijax.engine.batches import batch_of
from omnijax.engine.steps import step_of
from omnijax.families.qwen_omni.clips import ClipDecoder
from omnijax.families.qwen_omni.speakers import read_speakers
from omnijax.families.qwen_omni.token2wav import Token2Wav, Window, Windows, frame_noise
from omnijax.families.qwen_omni.token2wav_weights import token2wav_config, token2wav_table
from omnijax.pallas_kernels.dispatch import JAX_HAS_KERNELS, use_implementation
from tests.qwen_omni import CASES, CLOSE, CONFIG, EXPECTED


@pytest.fixture(scope="module")
def checkpoint(omni_folder):
    return open_folder(omni_folder)


@pytest.fixture(scope="module")
def model(checkpoint):
    return token2wav_table(checkpoint.config).load(checkpoint, "float32")


@pytest.fixture(scope="module")
def decoder(model):
    return ClipDecoder(model)


@pytest.fixture(scope="module")
def clip(checkpoint):
    """Gives a case's codes, voice and noise."""
    speakers = read_speakers(checkpoint)
    return lambda case: (EXPECTED[f"{case}.codes"], speakers[CASES[case]["speaker"]].vector, EXPECTED[f"{case}.noise"])


def test_the_speakers_vectors(checkpoint, model, clip):
    got = np.stack([clip("text")[1], model.dit.no_voice[...]])
    np.testing.assert_allclose(got[:, :10], EXPECTED["text.speaker_vectors"], **CLOSE)
    tokens = {name: speaker.bos_token for name, speaker in read_speakers(checkpoint).items()}
    assert set(tokens) == {"Ethan", "Chelsie"} and len(set(tokens.values())) == 2


def test_speakers_that_do_not_fit_the_model_are_refused(checkpoint, tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(CONFIG).replace('"enc_emb_dim": 14', '"enc_emb_dim": 15'))
    other = dataclasses.replace(checkpoint, files={**checkpoint.files, "config.json": tmp_path / "config.json"})
    with pytest.raises(CheckpointError, match="cond must be a tensor with rows of 15"):
        read_speakers(other)


def test_one_call_of_the_flow(checkpoint, clip):
    dit = token2wav_table(checkpoint.config, times=(0.25,)).load(checkpoint, "float32").dit
    codes, voice, noise = (x[None] for x in clip("text"))
    got = jax.jit(lambda dit: dit.velocities(codes, np.array([codes.size]), voice)(0, noise))(dit)
    np.testing.assert_allclose(got[:, 0], EXPECTED["text.velocity"], **CLOSE)


@pytest.mark.parametrize("case", [case for case in CASES if f"{case}.mel" in EXPECTED])
def test_whole_clips(decoder, clip, case):
    np.testing.assert_allclose(mel := decoder.mel(*clip(case)), EXPECTED[f"{case}.mel"], **CLOSE)
    np.testing.assert_allclose(decoder.samples(mel), EXPECTED[f"{case}.waveform"], **CLOSE)


def test_a_whole_clip_by_euler_steps(decoder, clip):
    np.testing.assert_allclose(decoder.mel(*clip("text"), "euler"), EXPECTED["text.mel_euler"], **CLOSE)


def test_the_cuts_of_a_long_clip_leave_no_trace(decoder, model):
    mel, reach = np.tile(EXPECTED["text.mel"], (4, 1)), model.config.vocoder.reach
    whole = decoder.samples(mel).reshape(len(mel), -1)
    assert len(mel) > 512
    for start in range(0, len(mel) - 256, 97):  # each of these is voiced in one piece
        part = decoder.samples(mel[start : start + 256]).reshape(256, -1)
        np.testing.assert_allclose(whole[start + reach : start + 256 - reach], part[reach:-reach], atol=1e-5)


def test_no_codes_give_no_sound_and_too_little_noise_is_refused(decoder, clip):
    codes, voice, noise = clip("text")
    assert decoder.decode(codes[:0], voice, noise).shape == (0,)
    with pytest.raises(InputError, match=r"noise must be \[134 or more, 80\], not \[133, 80\]"):
        decoder.decode(codes, voice, noise[1:])


def test_streamed_windows_match_among_other_streams(model, decoder, clip):
    """The golden stream starts a step after a longer one, and beside one so short that it is a single window."""
    sizes, step, rng = model.windows, jax.jit(Token2Wav.window), np.random.default_rng(0)
    codes, voice, noise = clip("text")
    long, short = (np.tile(codes[::-1], 2), -voice, np.tile(-noise, (2, 1))), (codes[5:12], voice / 2, noise[9:])
    streams, delays = [long, clip("text"), short], np.array([0, 1, 2])
    voices, kept, sounds = np.stack([each[1] for each in streams]), rng.normal(size=(3, 40, 80)), [[], [], []]

    def among_junk(x, first, count):
        inside = (places := first + np.arange(count)).clip(0, len(x) - 1)
        junk = rng.integers(-99, 99, x[inside].shape).astype(x.dtype)
        return np.where((places == inside).reshape(-1, *[1] * (x.ndim - 1)), x[inside], junk)

    for now in range(4):
        index = np.maximum(now - delays, 0)
        running = [0 <= now - delay < sizes.count(len(each[0])) for each, delay in zip(streams, delays, strict=True)]
        first = index * sizes.chunk_codes - sizes.past_codes
        codes = np.stack([among_junk(each[0], at, sizes.codes) for each, at in zip(streams, first, strict=True)])
        noise = np.stack([among_junk(each[2], 2 * at, sizes.frames) for each, at in zip(streams, first, strict=True)])
        total = np.minimum([len(each[0]) for each in streams], first + sizes.codes + 1) * running
        sound = jax.device_get(step(model, Window(codes, index, total, voices, noise, np.float32(kept))))
        kept = sound.kept
        for stream in np.flatnonzero(running):
            frames = 2 * total[stream] - 48 * index[stream] if sizes.is_last(index, total)[stream] else 48
            sounds[stream].append((sound.mel[stream, :frames], sound.samples[stream, : sound.count[stream]]))

    mel, samples = map(np.concatenate, zip(*sounds[1], strict=True))
    np.testing.assert_allclose(mel, EXPECTED["text.stream_mel"], **CLOSE)
    np.testing.assert_allclose(samples, EXPECTED["text.stream_waveform"], **CLOSE)
    ((_, samples),) = sounds[2]
    np.testing.assert_allclose(samples, decoder.decode(*short, "euler"), **CLOSE)


@given(st.integers(0, 5000))
def test_the_windows_of_a_stream_give_all_its_samples(total):
    sizes = Windows(token2wav_config(ConfigFile(CONFIG, "config")))
    counts = [sizes.sample_count(index, total) for index in range(sizes.count(total))]
    assert sum(counts) == 480 * total and all(0 < count <= sizes.samples for count in counts)


def test_a_frame_has_the_same_noise_in_every_window():
    key = jax.random.key(3)
    np.testing.assert_array_equal(frame_noise(key, -8, 20, 4)[10:], frame_noise(key, 2, 20, 4)[:10])
    assert len(np.unique(frame_noise(key, 2, 20, 4))) == 80


@pytest.mark.skipif(not JAX_HAS_KERNELS, reason="this jax is too old for the kernels")
@pytest.mark.parametrize("stage", ["vocoder", "hearing", "vision"])
def test_the_published_sizes_lower_for_cuda_with_the_kernel_and_no_branch(stage):
    pipeline, plan = abstract_pipeline("qwen-omni-7b")
    model, state = pipeline.stages[stage], abstract_state(pipeline, plan, stage)
    with use_implementation("mosaic"):
        text = Program(stage, step_of(model), model).lower(state, batch_of(model, plan[stage], []), "cuda").as_text()
    assert "span_attention" in text and "stablehlo.case" not in text
