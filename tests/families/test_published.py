"""The published sizes: the random models have them, and lower for CUDA with the kernels."""

import pytest

from omnijax.convert.config_file import ConfigFile
from omnijax.families.random_models import RANDOM_MODELS
from omnijax.families.registry import family_of
from omnijax.families.sources import ALIASES
from tests.checkpoints import SHARED, published_tensors
from tests.families.checkpoints import CONFIGS
from tests.helpers import lowered_for_cuda
from tests.pallas_kernels.test_programs import kernels_of, needs_kernels

needs_shared = pytest.mark.skipif(not SHARED.is_dir(), reason="the publishers' files are not here")


def sizes_of(config, tensors=()):
    """All that a model is made from, bar the length of its context."""
    made = family_of(config).table(config, tensors).make.args[0]
    return {name: value for name, value in vars(made).items() if name != "max_rows"}


@needs_shared
@pytest.mark.parametrize("alias", [alias for alias in RANDOM_MODELS if alias != "audio8"])
def test_the_random_models_have_the_published_sizes(alias):
    model = RANDOM_MODELS[alias]
    repositories = ALIASES[alias], family_of(ConfigFile(model.talker, "")).default_codec
    for ours, repository in zip((model.talker, model.codec), repositories, strict=True):
        folder = SHARED / "published" / repository.split("/")[1]
        tensors = published_tensors(folder)
        assert sizes_of(ConfigFile(ours, ""), model.codec_projections) == sizes_of(
            ConfigFile.read(folder / "config.json"), tensors
        )


@needs_shared
@pytest.mark.parametrize("name", CONFIGS)
def test_the_goldens_own_configs_give_the_same_models(name):
    theirs = ConfigFile.read(SHARED / "golden/family" / name / "checkpoint/config.json")
    assert sizes_of(theirs) == sizes_of(ConfigFile(CONFIGS[name], ""))


@needs_kernels
@pytest.mark.parametrize("alias", ["tts", "realtime", "nano"])
def test_full_size_steps_lower_for_cuda(alias):
    talking, decoding = lowered_for_cuda(alias, 64)
    depth = set() if alias == "tts" else {"frame_attention"}
    assert kernels_of(talking) == {"normalise", "paged_write", "paged_attention", "draw_token", *depth}
    assert kernels_of(decoding) == {"normalise", "ring_attention", "ring_write"}
