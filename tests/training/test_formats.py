"""tests/data/training-v1 was written by the first release, and must never be made again.

It has a model, records prepared for it, two runs of two steps that were cut off before they wrote their models,
and the tensors that those models had.
"""

import shutil
from pathlib import Path

import jax
import numpy as np
import pytest
from safetensors.numpy import load_file

import omnijax
from omnijax.families.sources import open_source
from omnijax.training.base import open_base
from omnijax.training.data import read_examples
from omnijax.training.loop import train
from omnijax.training.run_folder import RunFolder
from omnijax.training.step import Steps
from tests.checkpoints import DATA
from tests.convert.test_reading import edit_json
from tests.helpers import assert_within, flip_largest_file, refuse_to_open


@pytest.fixture(autouse=True)
def inside_a_copy(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(DATA / "training-v1", tmp_path / "copy"))


@pytest.mark.parametrize("name", ["full", "lora"])
def test_version_1_still_resumes(name):
    folder = RunFolder(Path(name))
    settings = folder.description().settings
    state = folder.restore(2, Steps(open_base("base").table, settings, jax.devices()[:1]).state_shapes)
    assert all(np.any(moment) for moment in state["nu"].values())
    assert folder.model_is_behind()
    assert train(Path("records.jsonl"), Path(name), "base", settings)
    assert not folder.model_is_behind()
    talker, wanted = open_source(name)["talker"], load_file(f"{name}.safetensors")
    assert talker.tensors.keys() == wanted.keys()
    for tensor, want in wanted.items():
        assert_within(talker.read(tensor), want, 1e-7)  # Merging is a float32 product.


def test_a_description_of_version_1_may_name_a_variant():
    with_variant, without = (RunFolder(path).description() for path in (DATA / "training-v1-variant", Path("full")))
    assert (with_variant.variant, with_variant.settings.sequence_rows, without.variant) == ("tts", 384, None)


def test_what_cannot_be_opened_is_named():
    folder = RunFolder(Path("lora"))
    with pytest.raises(omnijax.CheckpointError, match="steps 2, not of 1"):
        folder.talker(1)
    shutil.rmtree("lora/checkpoints/2/default/d")
    with pytest.raises(omnijax.CheckpointError, match="checkpoints/2 is damaged"):
        folder.talker()
    shutil.copy("full.safetensors", "base/model.safetensors")
    with pytest.raises(omnijax.CheckpointError, match="base has changed"):
        folder.talker()
    shutil.rmtree("base")
    with pytest.raises(omnijax.CheckpointError, match="if it has moved"):
        folder.talker()
    edit_json(Path("lora/training.json"), version=2)
    with pytest.raises(omnijax.CheckpointError, match="version 2 is newer"):
        folder.talker()


def test_version_1_of_the_digests_still_finds_damage(monkeypatch):
    folder, checkpoint = RunFolder(Path("full")), Path("full/checkpoints/2")
    shutil.copy(DATA / "digests-v1.json", checkpoint / "digests.json")
    assert folder.talker().tensors
    with monkeypatch.context() as patch, pytest.raises(omnijax.CheckpointError, match=r"Permission denied$"):
        refuse_to_open(patch, checkpoint / "default")
        folder.talker()
    damaged = flip_largest_file(checkpoint)
    with pytest.raises(omnijax.CheckpointError, match=f"{damaged} is damaged"):
        folder.talker()


def test_a_stored_stamp_still_matches_its_codec(golden, caplog):
    assert read_examples(DATA / "codec-stamp-v1.jsonl", open_base(str(golden / "talker")), None)
    assert "cannot be compared" not in caplog.text
