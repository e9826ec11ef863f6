import gc
import importlib
import os
import sys
from pathlib import Path

import hypothesis
import pytest

# Before JAX is imported, and in the environment so that the commands that tests start follow suit.
os.environ.setdefault("JAX_COMPILATION_CACHE_DIR", str(Path(__file__).parent.parent / ".pytest_cache" / "jax"))
os.environ.setdefault("JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS", "0")
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
os.environ.pop("PYTHONDONTWRITEBYTECODE", None)  # Container images set it, and every command would compile the package.

import jax

import omnijax
from omnijax.backend.runtime import on_gpu
from omnijax.families.sources import open_source
from omnijax.pallas_kernels.dispatch import why_no_kernels
from tests import checkpoints, qwen_omni
from tests.listening.support import write_tiny_whisper

sys.dont_write_bytecode = False
gc.set_threshold(50_000)  # Importing and tracing make many objects and little garbage.
hypothesis.settings.register_profile("seeded", derandomize=True, max_examples=20, deadline=None, database=None)
hypothesis.settings.load_profile("seeded")


SLOWEST_FILES = {"test_word_error.py", "test_soak.py", "test_train.py", "test_verify.py", "test_replicas.py"}
SLOWEST_FILES |= {"test_ring.py", "test_paged.py", "test_moss_codec.py"}


def pytest_collection_modifyitems(items):
    """Starts the slowest files first, so that no core is left to finish one alone."""
    items.sort(key=lambda item: item.path.name not in SLOWEST_FILES)


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and (reason := why_no_kernels()):
        pytest.skip(reason)
    # Tiny models compile for far longer than they run, and half as long without LLVM's optimisations.
    # `tiny` never has them, since its sound is compared bit for bit between tests and processes.
    quick = not on_gpu() and ("tiny" in item.fixturenames or "optimised" not in item.fixturenames)
    jax.config.update("jax_disable_most_optimizations", quick)
    os.environ["JAX_DISABLE_MOST_OPTIMIZATIONS"] = str(quick)


@pytest.fixture(scope="module", autouse=True)
def _keep_collections_short():
    """Has the garbage collector pass over the millions of objects that imports and earlier files have left."""
    gc.collect()
    gc.freeze()


@pytest.fixture(scope="session", autouse=True)
def _spare_the_users_voices(tmp_path_factory):
    os.environ["OMNIJAX_VOICES_DIR"] = str(tmp_path_factory.mktemp("voices"))


@pytest.fixture(scope="session")
def torch():
    """PyTorch, with transformers beside it. In CI their absence is a failure."""
    require = importlib.import_module if os.environ.get("CI") else pytest.importorskip
    require("transformers")
    return require("torch")


@pytest.fixture(scope="session")
def optimised():
    """Has a test compile as a user's process does, unless it also takes `tiny`."""


@pytest.fixture(scope="session")
def real_mimi(optimised):
    """The folder of kyutai/mimi, downloaded if need be."""
    try:
        return open_source("kyutai/mimi")["codec"].file("config.json").parent
    except omnijax.CheckpointError as error:
        pytest.skip(f"Mimi's real weights are not available: {error}")


@pytest.fixture(scope="session")
def ears(optimised):
    """The real openai/whisper-base in float32, downloaded if need be."""
    try:
        return omnijax.load_transcriber("whisper-base", "float32", max_streams=2)
    except omnijax.CheckpointError as error:
        pytest.skip(f"Whisper's real weights are not available: {error}")


@pytest.fixture(scope="session")
def tiny_whisper(tmp_path_factory):
    """The folder of a random Whisper with large-v3's features and vocabulary, and windows of 2 s."""
    return write_tiny_whisper(tmp_path_factory.mktemp("whisper") / "tiny-whisper")


@pytest.fixture(scope="session")
def tiny_ears(tiny_whisper):
    return omnijax.load_transcriber(tiny_whisper, "float32", max_streams=2)


@pytest.fixture(scope="session")
def golden(tmp_path_factory):
    """A folder with the four golden checkpoints."""
    return checkpoints.write_golden(tmp_path_factory.mktemp("golden"))


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    """The folder of a talker that compiles quickly, with its codec beside it. Not to be changed."""
    return checkpoints.write_tiny(tmp_path_factory.mktemp("tiny"))


@pytest.fixture(scope="session")
def tiny_mimi(tmp_path_factory):
    """The folder of a random codec that fits the built-in voice."""
    return checkpoints.write_tiny_mimi(tmp_path_factory.mktemp("mimi"))


@pytest.fixture(scope="session")
def omni_folder(tmp_path_factory):
    """The folder of the golden Qwen2.5-Omni. Not to be changed."""
    return qwen_omni.write_checkpoint(tmp_path_factory.mktemp("omni"))


@pytest.fixture(scope="session")
def chat(omni_folder):
    """The golden Qwen2.5-Omni with four slots. Its steps have two shapes, so that it compiles quickly."""
    with qwen_omni.few_shapes():
        return omnijax.load_chat(omni_folder, "float32", max_streams=4)
