"""Compares the portable kernels with plain JAX before they are used on a card that they have never been run on."""

import concurrent.futures
import functools

import jax
import jax.numpy as jnp
import numpy as np

from omnijax.pallas_kernels.dispatch import Implementation, use_implementation
from omnijax.pallas_kernels.norm import HeadNorms, normalise
from omnijax.pallas_kernels.packing import Segments, pack
from omnijax.pallas_kernels.paged import paged_attention
from omnijax.pallas_kernels.product import LinearWeights, Tuning, linear
from omnijax.pallas_kernels.ring import ring_attention
from omnijax.pallas_kernels.rope import rope_angles

_TOLERANCE = 0.05  # bfloat16 keeps 8 bits, and results reach about 3. A wrong kernel is out by about 1.


@functools.cache
def portable_fault() -> str | None:
    """Runs the portable kernels once, and returns what is wrong with them on this card, or None."""
    # The first caller may be in the middle of a trace, and tracing is local to a thread.
    with concurrent.futures.ThreadPoolExecutor(2) as pool:
        runs = [pool.submit(_run, "portable"), pool.submit(_run, "reference")]
    # Which instructions a compiler, driver and card accept can only be found out by trying.
    if error := runs[0].exception():
        return f"the portable kernels failed on this card ({type(error).__name__}: {str(error)[:200]})"
    for name, got in runs[0].result().items():
        if not np.allclose(got, runs[1].result()[name], rtol=0, atol=_TOLERANCE):
            return f"the portable {name} kernel disagrees with plain JAX on this card"
    return None


def _run(implementation: Implementation) -> dict[str, np.ndarray]:
    """Runs the checked operations on a batch with a prompt over two tiles, a wrapped ring, a single row and padding."""

    @jax.jit
    def run(x: jax.Array, rings: jax.Array, pages: jax.Array, segments: Segments) -> dict[str, jax.Array]:
        layer, table, narrow, kv = jnp.int32(0), jnp.arange(9).reshape(3, 3), x[:, :2, :64], x[:, :4]
        packed, grouped = pack(segments, len(x)), pack(segments, len(x), group=2)
        ring = functools.partial(ring_attention, window=100, implementation=implementation)
        angles = rope_angles(grouped.rows.position, 128, 1e4)
        paged = functools.partial(paged_attention, angles=angles, implementation=implementation)
        attended, rings = ring(
            narrow, x[:, :2, 64:], narrow, rings, layer, packed, angles=rope_angles(packed.rows.position, 64, 1e4)
        )
        gain = jnp.ones(128)
        return {
            "ring attention": attended,
            "ring write": rings,
            "paged attention": paged(x, kv, kv, pages, layer, grouped, table, norms=HeadNorms(gain, gain, 1e-6))[0],
            "norm": normalise(x[:, 0], gain, None, eps=1e-6, implementation=implementation),
        }

    rng = np.random.default_rng(0)
    arrays = [rng.standard_normal(s).astype(jnp.bfloat16) for s in ((96, 8, 128), (1, 3, 128, 256), (1, 9, 64, 1024))]
    # Any operation left to choose for itself would ask for this very check.
    with use_implementation(implementation):
        results = run(*arrays, Segments(*np.array([[2, 0, 1], [0, 150, 70], [75, 9, 1]], np.int32)))
        results |= _run_linear(implementation)
    return {name: np.asarray(result, np.float32) for name, result in results.items()}


def _run_linear(implementation: Implementation) -> dict[str, jax.Array]:
    """Runs a normed and gated product over a stack in bfloat16, and one in int8 that is split and has a residual."""
    rng, run = np.random.default_rng(0), functools.partial(linear, implementation=implementation)
    x = jnp.asarray(rng.standard_normal((16, 256), np.float32))
    matrix = jnp.asarray(rng.integers(-127, 128, (2, 256, 256), np.int8))
    stack = LinearWeights(matrix=(matrix / 2048).astype(jnp.bfloat16), norm_weight=jnp.ones((2, 256)))
    rounded = LinearWeights(matrix=matrix[0], matrix_scale=jnp.full(256, 1 / 2048, jnp.float32))
    return {
        "linear": run(x, stack, layer=jnp.int32(1), activation="silu", gated=True),
        "int8 linear": run(x, rounded, residual=x, tuning=Tuning(2, 1, False)),
    }
