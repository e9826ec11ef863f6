"""Tests the example kernel of docs/kernels.md."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from examples.swiglu_kernel import swiglu
from omnijax.families.random_models import random_tables
from omnijax.models.transformer import Layer
from omnijax.pallas_kernels import use_implementation
from omnijax.pallas_kernels.dispatch import JAX_HAS_KERNELS
from tests.helpers import run_backbone
from tests.pallas_kernels.oracle import assert_close, draw


def test_against_float64(implementation):
    hidden = draw(np.random.default_rng(0), (3, 512))
    gate, linear = np.split(hidden.astype(np.float64), 2, axis=1)
    assert_close(np.asarray(swiglu(hidden, implementation=implementation)), gate / (1 + np.exp(-gate)) * linear)


def test_other_widths_take_the_reference():
    with use_implementation("mosaic"):
        assert_close(np.asarray(swiglu(jnp.array([[0.0, 30, 5, 2]]))), [[0, 60]])
    with pytest.raises(ValueError, match="multiples of 128"):
        swiglu(jnp.ones((1, 4)), implementation="mosaic")


@pytest.mark.skipif(not JAX_HAS_KERNELS, reason="this jax is too old for the kernels")
def test_it_lowers_for_a_gpu_inside_the_published_backbone(monkeypatch):
    monkeypatch.setattr(Layer, "_activate", lambda self, hidden: swiglu(hidden, implementation="mosaic"))
    backbone = random_tables("local")[0].abstract("bfloat16").backbone
    run = jax.jit(lambda *arguments: run_backbone.__wrapped__(*arguments))  # A trace of its own, which none shares.
    traced = run.trace(backbone, jnp.zeros((4, backbone.config.width)))
    lines = traced.lower(lowering_platforms=("cuda",)).as_text().splitlines()
    assert any("custom_call @mosaic_gpu" in line and "swiglu" in line for line in lines)
