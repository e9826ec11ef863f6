import jax
import pytest
from jax.experimental.compilation_cache import compilation_cache


@pytest.fixture
def kept(tmp_path):
    """Gives a test a compilation cache of its own, and a function that lists the programs kept there."""
    before = jax.config.jax_compilation_cache_dir
    jax.config.update("jax_compilation_cache_dir", str(tmp_path))
    compilation_cache.reset_cache()  # On a CPU, a program taken from the shared cache cannot be saved again.
    yield lambda: list((tmp_path / "omnijax").glob("*"))
    jax.config.update("jax_compilation_cache_dir", before)
    compilation_cache.reset_cache()
