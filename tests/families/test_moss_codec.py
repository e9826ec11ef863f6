"""The MOSS codecs against results of the authors' PyTorch code."""

import contextlib
import copy

import jax
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import omnijax
from tests.checkpoints import CODECS, expected
from tests.helpers import AUDIO_ATOL, HIDDEN_ATOL, assert_within, few_buckets, one_segment


@pytest.fixture(scope="module", params=CODECS)
def case(request, golden):
    """The codecs share their code, so only the smallest is compiled for every size of call."""
    with contextlib.nullcontext() if request.param == "codec-v1" else few_buckets():
        yield omnijax.load_codec(golden / request.param), *expected(request.param)


def test_windows(case):
    codec, _, about = case
    chains = {"encoder": codec.model.encoder, "decoder": codec.model.decoder}
    found = {f"{half}.{i}": stage.transformer.window for half in chains for i, stage in chains[half].stages.items()}
    assert found == about["windows"]


def test_encode(case):
    codec, want, _ = case
    assert np.array_equal(codec.encode(want["encode.audio"]), want["encode.codes"])
    assert np.array_equal(codec.encode(want["encode.audio"], num_codebooks=3), want["encode.codes"][:, :3])
    frames = want["encode.audio"].T[: 12 * codec.hop].reshape(12, -1, 1)
    latent, _ = jax.jit(lambda chain: chain(frames, chain.empty_state(1), one_segment(12)))(codec.model.encoder)
    assert_within(latent[:, 0], want["encode.latent"], HIDDEN_ATOL)


def test_each_decoder_stage(case):
    codec, want, _ = case

    @jax.jit
    def stage_outputs(model, codes):
        latent, outputs = model.quantizer.decode(codes), {}
        x, state, step = latent[:2, None], model.decoder.empty_state(1), copy.copy(model.decoder)
        for index in range(len(model.decoder.steps)):
            # A patch of 1 changes nothing, so this runs module `index` alone.
            step.steps = (1,) * index + model.decoder.steps[index : index + 1]
            x, _ = step(x, state, one_segment(2))
            outputs[f"decode.module{index}"] = x.reshape(-1, x.shape[-1])
        return outputs | {"decode.latent": latent}

    outputs = stage_outputs(codec.model, want["decode.codes"])
    names = [name for name in want if name.startswith(("decode.module", "decode.latent"))]
    assert len(names) == 1 + len(codec.model.decoder.stages)
    for name in names:
        assert_within(outputs[name], want[name], HIDDEN_ATOL)


def test_decode(case):
    codec, want, _ = case
    assert_within(codec.decode(want["decode.codes"]), want["decode.offline"], AUDIO_ATOL)
    assert_within(codec.decode(want["decode.codes"][:4, :3]), want["decode.prefix"], AUDIO_ATOL)
    stream = codec.stream()
    by_frame = np.hstack([stream.push(frame[None]) for frame in want["decode.codes"]])
    assert_within(by_frame, want.get("decode.stream_exact", want["decode.offline"]), AUDIO_ATOL)


@given(cuts=st.lists(st.integers(0, 19), max_size=8))
def test_streaming_equals_offline_for_any_chunking(case, cuts):
    codec, want, _ = case
    stream = codec.stream()
    chunks = [stream.push(codes) for codes in np.split(want["decode.codes"], sorted(cuts))]
    assert_within(np.hstack(chunks), want["decode.offline"], AUDIO_ATOL)
