"""BigVGAN as the kernels need it, with its steps and channels filled up to whole tiles."""

import jax
import numpy as np
import pytest
from flax import nnx

from omnijax.families.qwen_omni import bigvgan
from omnijax.models.layers import Init
from omnijax.pallas_kernels import use_implementation

MEL, LENGTHS = np.random.default_rng(0).normal(-4, 2, (2, 20, 16)).astype(np.float32), np.array([20, 7], np.int32)


def voiced(dtype, channels, dilations):
    config = bigvgan.BigVganConfig(
        mel_dim=16, channels=channels, rates=(5, 2), upsample_kernels=(11, 4), kernels=(7,), dilations=(dilations,)
    )
    model = nnx.jit(lambda: bigvgan.BigVgan(config, Init(dtype, nnx.Rngs(0))))()
    model.last.weight[...] /= 16  # so that the clipping hides nothing
    samples = np.asarray(jax.jit(lambda model: model(MEL, LENGTHS))(model))
    return np.hstack([samples[0], samples[1, :70]])


def test_whole_tiles_change_no_sample(monkeypatch):
    want = voiced("float32", 12, (3,))
    monkeypatch.setattr(bigvgan, "current_implementation", lambda: "mosaic")
    np.testing.assert_allclose(voiced("float32", 12, (3,)), want, atol=1e-5)


@pytest.mark.gpu
def test_the_kernels_are_as_near_to_float32_as_the_reference_is():
    got = voiced("bfloat16", 96, (1, 5))
    with use_implementation("reference"):
        plain, want = (voiced(dtype, 96, (1, 5)) for dtype in ("bfloat16", "float32"))
    assert np.linalg.norm(got - want) < 1.5 * np.linalg.norm(plain - want) < 0.1 * np.linalg.norm(want)
