import jax
import pytest

from omnijax.pallas_kernels.dispatch import JAX_HAS_KERNELS


@pytest.fixture(params=["reference", "interpreter", pytest.param("gpu", marks=pytest.mark.gpu)])
def backend(request, capfd):
    """Runs a test three times: on the plain JAX form, on the interpreted kernel and on the real one."""
    if request.param != "interpreter":
        yield request.param
        return
    if not JAX_HAS_KERNELS:
        pytest.skip("this jax is too old for the kernels")
    if jax.default_backend() != "cpu":
        pytest.skip("the interpreter is for machines without a GPU")
    from jax.experimental.pallas import mosaic_gpu as plgpu

    with plgpu.force_gpu_interpret_mode(plgpu.InterpretGPUParams(detect_races=True)):
        yield request.param
    # The interpreter only prints a race.
    assert "RACE DETECTED" not in "".join(capfd.readouterr())


@pytest.fixture
def implementation(backend):
    return "reference" if backend == "reference" else "mosaic"
