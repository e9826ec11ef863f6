"""The golden Audio8 weights under a minimal config, and the authors' results for them."""

import json
import shutil
from unittest import mock

import numpy as np

import omnijax
from tests.checkpoints import DATA
from tests.families.checkpoints import expected

ARRAYS, ABOUT = expected("audio8")
CASES = ABOUT["cases"]
CONFIG = {
    "model_type": "arktts",
    **{"dim": 48, "n_layer": 2, "n_head": 6, "n_local_heads": 2, "head_dim": 8, "intermediate_size": 80},
    **{"n_fast_layer": 2, "fast_n_head": 4, "fast_n_local_heads": 2, "fast_head_dim": 12, "fast_intermediate_size": 64},
    **{"rope_base": 1e6, "norm_eps": 1e-6, "max_seq_len": 2048, "num_codebooks": 10, "codebook_size": 64},
    **{"vocab_size": 501, "semantic_begin_id": 435, "semantic_end_id": 498, "eos_token_id": 402},
}


def write_audio8(folder, **changes):
    shutil.copytree(DATA / "family/audio8/weights", folder)
    (folder / "config.json").write_text(json.dumps(CONFIG | changes))
    return folder


def load_audio8(folder, **options):
    """Loads the model with few buckets, since each of the codec's takes some ten seconds to compile."""
    with mock.patch.multiple("omnijax.engine.plan", _CPU_ITEM_BUCKETS=(16,), _CPU_ROW_BUCKETS=(4, 64)):
        return omnijax.load(folder, dtype="float32", max_streams=3, **options)


def assert_close(actual, wanted):
    """Compares within the bounds that come with the golden arrays."""
    assert np.shape(actual) == np.shape(wanted)
    np.testing.assert_allclose(actual, wanted, atol=1e-4, rtol=1e-4)
