"""`convolve` against float64, in the shapes that causal codecs and centred vocoders give it."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from omnijax.pallas_kernels import ConvWeights, Leaky, Snake, convolve
from omnijax.pallas_kernels.convolution import ConvTuning
from tests.pallas_kernels.test_programs import needs_kernels


def case(steps, inputs, outputs, taps, dilation=1, ahead=0, before=None, after=None, more=(), dtype=jnp.bfloat16):
    """Returns x, the weights, and those of `earlier`, `lengths` and `residual` that `more` names."""
    rng = np.random.default_rng(0)

    def normal(*shape, scale=1.0):
        return jnp.asarray(scale * rng.standard_normal(shape), dtype)

    def activation(kind, size):
        return kind and kind(*(rng.uniform(0.2, 2, size).astype(np.float32) for _ in kind._fields))

    weights = ConvWeights(
        matrix=normal(outputs, taps, inputs, scale=(taps * inputs) ** -0.5),
        bias=None if "no bias" in more else rng.standard_normal(outputs, np.float32),
        before=activation(before, inputs),
        after=activation(after, outputs),
        dilation=dilation,
        ahead=ahead,
    )
    optional = {
        "earlier": normal(2, weights.behind, inputs),
        "lengths": np.array([steps // 2 + 3, 0], np.int32),
        "residual": normal(2, steps, outputs),
    }
    return normal(2, steps, inputs), weights, {name: x for name, x in optional.items() if name in more}


def exact(x, weights, earlier=None, lengths=None, residual=None):
    def activated(y, activation):
        if isinstance(activation, Snake):
            return y + activation.gain * np.sin(activation.frequency * y) ** 2
        return y if activation is None else np.where(y > 0, y, y * activation.slope)

    x, matrix, steps = np.array(x, np.float64), np.asarray(weights.matrix, np.float64), x.shape[1]
    for signal, length in enumerate(() if lengths is None else lengths):
        x[signal, length:] = 0
    x = np.pad(x, ((0, 0), (weights.behind, weights.ahead), (0, 0)))
    x[:, : weights.behind] = 0 if earlier is None else np.asarray(earlier, np.float64)
    x = activated(x, weights.before)
    y = sum(x[:, tap * weights.dilation :][:, :steps] @ matrix[:, tap].T for tap in range(matrix.shape[1]))
    y = activated(y + (0 if weights.bias is None else weights.bias), weights.after)
    return y + (0 if residual is None else np.asarray(residual, np.float64))


def assert_near(got, wanted, bound):
    """Compares step by step, so that a fault at one edge cannot hide in the mean."""
    errors = np.linalg.norm(np.asarray(got, np.float64) - wanted, axis=-1)
    assert errors.max() <= bound * np.linalg.norm(wanted, axis=-1).mean()


# Each is (steps, inputs, outputs, taps, dilation, ahead, before, after, more), and a tuning.
CASES = {
    "causal": ((128, 32, 32, 3, 27, 0, Snake, Snake, ["earlier"]), ConvTuning(64, 32, 16, 2)),
    "pointwise": ((128, 96, 32, 1, 1, 0, None, None, ["residual"]), ConvTuning(128, 16, 96, 3)),
    "centred": ((128, 48, 16, 3, 20, 20, Leaky, None, ["lengths", "no bias"]), ConvTuning(64, 16, 48, 3)),
    "reaching past a run": ((128, 16, 16, 2, 70, 0, Snake, Leaky, ["earlier", "lengths"]), ConvTuning(64, 16, 16, 3)),
}
FULL_SIZE = {
    "Audio8's unit": (256, 384, 384, 7, 9, 0, Snake, Snake, ["earlier"]),
    "Audio8's last unit": (2048, 96, 96, 1, 1, 0, None, None, ["residual"]),
    "Audio8's upsampling": (256, 384, 768, 2, 1, 0, Snake, None, ["earlier"]),
    "HiFT's block": (640, 128, 128, 11, 5, 25, Snake, Snake, ["lengths"]),
    "BigVGAN's block": (960, 48, 48, 7, 1, 3, None, None, ["lengths", "residual"]),
}
# The activated steps, the sums and the result are each rounded to bfloat16, by up to 0.4%.
BFLOAT16_BOUND = 0.015


@pytest.mark.parametrize("name", CASES)
def test_against_float64(implementation, name):
    sizes, tuning = CASES[name]
    x, weights, more = case(*sizes)
    got = convolve(x, weights, **more, tuning=tuning, implementation=implementation)
    assert got.dtype == jnp.bfloat16
    assert_near(got, exact(x, weights, **more), BFLOAT16_BOUND)


@pytest.mark.parametrize("name", FULL_SIZE)
def test_at_full_size(backend, implementation, name):
    if backend.endswith("interpreter"):
        pytest.skip("the interpreter is too slow for this")
    x, weights, more = case(*FULL_SIZE[name])
    assert_near(convolve(x, weights, **more, implementation=implementation), exact(x, weights, **more), BFLOAT16_BOUND)


@pytest.mark.parametrize("outputs", [1, 12])
def test_the_plain_form_in_float32(outputs):
    x, weights, more = case(9, 30, outputs, 7, 2, 5, Snake, Leaky, ["earlier", "lengths", "residual"], jnp.float32)
    assert_near(convolve(x, weights, **more), exact(x, weights, **more), 1e-5)


@given(st.floats(-1000, 1000, width=32), st.floats(0, 8, width=32))
def test_the_snake_is_as_exact_as_its_angle(x, frequency):
    weights = ConvWeights(matrix=np.ones((1, 1, 1), np.float32), before=Snake(*np.float32([[frequency], [1]])))
    got = convolve(np.full((1, 1, 1), x, np.float32), weights).item()
    assert abs(got - x - np.sin(x * frequency) ** 2) < 3e-7 * (2 + abs(x) * (1 + frequency))


def test_what_the_kernel_cannot_take_is_named():
    x, weights, _ = case(64, 16, 16, 3)
    narrow = dataclasses.replace(weights, matrix=weights.matrix[:8])
    for arguments, reason in (
        ((x[:, :40], weights), "not 40"),
        ((x, narrow), "16 and 8"),
        ((x.astype("f4"), weights), "float32"),
    ):
        with pytest.raises(ValueError, match=reason):
            convolve(*arguments, implementation="mosaic")
    with pytest.raises(ValueError, match="does not divide"):
        convolve(x, weights, tuning=ConvTuning(128, 16, 16, 2), implementation="mosaic")


@needs_kernels
@pytest.mark.parametrize("implementation", ["mosaic", "portable"])
@pytest.mark.parametrize("name", ["Audio8's unit", "BigVGAN's block"])
def test_it_lowers_for_cuda(implementation, name):
    x, weights, more = case(*FULL_SIZE[name])
    traced = jax.jit(functools.partial(convolve, implementation=implementation)).trace(x, weights, **more)
    assert "mosaic_gpu" in traced.lower(lowering_platforms=("cuda",)).as_text()
