"""Tests the product for few rows within each kind of transformer, and the setting that switches it on."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from omnijax.convert.quantizing import int8_table
from omnijax.families.random_models import RandomTable
from omnijax.models.transformer import DepthTransformer, PagedTransformer, TransformerConfig, WindowedTransformer
from omnijax.pallas_kernels import self_check, use_implementation
from omnijax.pallas_kernels.dispatch import JAX_HAS_KERNELS, linear_rows
from tests.helpers import noise, one_segment

pytestmark = pytest.mark.skipif(not JAX_HAS_KERNELS, reason="this jax is too old for the kernels")

# Heads of 32 keep the paged and ring attention in plain JAX, which is quicker to interpret.
SIZES = {"width": 128, "layers": 2, "heads": 4, "kv_heads": 4, "head_dim": 32, "ffn_width": 128}
QWEN = TransformerConfig(**SIZES, activation="silu", gated=True, qk_norm=True, norm="rms", norm_eps=1e-6, rope_base=1e4)
GPT = TransformerConfig(**SIZES, activation="gelu", bias=True, norm="layer", norm_eps=1e-5, rope_base=1e4)
ROWS = 5
X = 10 * noise(0, ROWS, 128)


def backbone():
    table = int8_table(RandomTable(lambda init: PagedTransformer(QWEN, init), {}), r"layers\.(qkv|out|up|down)\.weight")
    model = table.load(None, "bfloat16")
    return model, (model.empty_cache(1), one_segment(ROWS), jnp.zeros((1, 1), jnp.int32))


def codec():
    config = dataclasses.replace(GPT, layers=1, layer_scale=True)
    model = RandomTable(lambda init: WindowedTransformer(config, 8, init), {}).load(None, "bfloat16")
    model.unstack()
    return model, (model.empty_cache(1), one_segment(ROWS))


def depth():
    config = dataclasses.replace(GPT, layers=1)
    model = RandomTable(lambda init: DepthTransformer(config, init), {}).load(None, "bfloat16")
    return model, (model.empty_cache(2, ROWS), jnp.int32(0))


@pytest.fixture(scope="module", params=[backbone, codec, depth])
def case(request):
    return request.param()


def traced(case, implementation):
    with use_implementation(implementation):
        return jax.jit(lambda model, rest: model(X, *rest)[0]).trace(*case)


# The two forms are wired in alike, and each is interpreted on its own in test_linear.py.
@pytest.mark.parametrize(
    "backend",
    ["interpreter", *(pytest.param(name, marks=pytest.mark.gpu) for name in ("gpu", "portable gpu"))],
    indirect=True,
)
@pytest.mark.parametrize("case", [backbone, codec, pytest.param(depth, marks=pytest.mark.gpu)], indirect=True)
def test_fused_layers_add_what_plain_ones_do(case, implementation, monkeypatch):
    monkeypatch.setenv("OMNIJAX_LINEAR_ROWS", "64")
    got, want = (traced(case, form).lower().compile()(*case) - X for form in (implementation, "reference"))
    # Each side rounds to bfloat16 about six times a layer, by up to 2^-9, and not in the same places.
    assert 0 < np.linalg.norm(got - want) < 2**-9 * (2 * 6 * 2) ** 0.5 * np.linalg.norm(want)


@pytest.mark.parametrize(("setting", "products"), [("0", 0), ("4", 0), ("64", 4)])
def test_the_kernel_is_used_only_up_to_the_rows_that_are_asked_for(case, setting, products, monkeypatch):
    monkeypatch.setenv("OMNIJAX_LINEAR_ROWS", setting)
    assert str(traced(case, "mosaic").jaxpr).count("name=_linear") == products


# The backbone is int8, and the codec pads its rows to a whole tile.
@pytest.mark.parametrize(
    ("make", "form", "products"),
    [
        (backbone, "mosaic", 4),
        (backbone, "portable", 4),
        (depth, "mosaic", 4),
        (depth, "portable", 0),
        (codec, "mosaic", 0),
    ],
)
def test_by_default_the_kernel_is_used_where_it_was_faster(make, form, products, monkeypatch):
    monkeypatch.delenv("OMNIJAX_LINEAR_ROWS", raising=False)
    assert str(traced(make(), form).jaxpr).count("name=_linear") == products


@pytest.mark.parametrize("setting", ["-1", "yes", "1.5"])
def test_a_bad_setting_is_named(setting, monkeypatch):
    monkeypatch.setenv("OMNIJAX_LINEAR_ROWS", setting)
    with pytest.raises(ValueError, match=f"OMNIJAX_LINEAR_ROWS must be a whole number, 0 or more, not '{setting}'"):
        linear_rows()


@pytest.mark.parametrize(
    "backend", ["portable interpreter", pytest.param("portable gpu", marks=pytest.mark.gpu)], indirect=True
)
def test_the_check_at_start_up_accepts_a_correct_kernel(implementation):
    got, want = (self_check._run_linear(form) for form in (implementation, "reference"))
    for name, result in want.items():
        np.testing.assert_allclose(got[name], result, rtol=0, atol=self_check._TOLERANCE)
