"""Audio8's files: the published tensor lists, its codec.pth, and converting and exporting them."""

import json
import os
import pickle
import zipfile

import numpy as np
import pytest
from typer.testing import CliRunner

import omnijax
from omnijax.cli import app
from omnijax.convert import hub
from omnijax.convert.config_file import ConfigFile
from omnijax.convert.export import export
from omnijax.convert.table import parameters_of
from omnijax.engine.plan import make_plan
from omnijax.engine.stages import speech_pipeline
from omnijax.families.audio8.codec_weights import codec_table
from omnijax.families.audio8.weights import audio8_config, audio8_table
from omnijax.families.conversion import convert
from omnijax.families.pairing import checked_pair
from omnijax.families.random_models import random_tables
from omnijax.families.registry import checked_table
from omnijax.families.sources import open_model, open_source
from tests.checkpoints import SHARED
from tests.families.audio8 import CONFIG, write_audio8
from tests.families.test_published import needs_shared
from tests.helpers import lowered_for_cuda
from tests.pallas_kernels.test_programs import kernels_of, needs_kernels


def weights_of(model):
    return {path: np.asarray(parameter[...]).tobytes() for path, parameter in parameters_of(model).items()}


def codec_of(source, codec=None):
    files = open_model(source, codec)["codec"]
    return weights_of(checked_table(files).load(files, "float32"))


@needs_shared
def test_both_published_lists_are_accounted_for_and_give_the_random_models():
    folder = SHARED / "published/Audio8-TTS-Preview-0.6b"
    settings = ConfigFile.read(folder / "config.json")
    lists = {"tensors.json": audio8_table, "codec_tensors.json": codec_table}
    for (file, table_of), random in zip(lists.items(), random_tables("audio8"), strict=True):
        shapes = {name: tuple(shape) for name, shape in json.loads((folder / file).read_text()).items()}
        table = table_of(settings, shapes)
        assert (table.required, table.unused, table.make.args) == (shapes, {}, random.make.args)
    golden = ConfigFile.read(SHARED / "golden/audio8/checkpoint/config.json")
    assert audio8_config(golden) == audio8_config(ConfigFile(CONFIG, ""))


@needs_kernels
def test_full_size_steps_lower_for_cuda():
    talking, decoding = lowered_for_cuda("audio8", 64)
    assert kernels_of(talking) >= {"normalise", "paged_attention", "frame_attention"}
    assert "draw_filtered" in talking.as_text() and "stablehlo.sort" not in talking.as_text()
    assert kernels_of(decoding) == {"normalise", "ring_attention", "ring_write"}


def test_a_small_card_gets_smaller_codec_calls_and_short_frames_more_pages():
    pipeline = speech_pipeline(*(table.abstract("bfloat16") for table in random_tables("audio8")))
    small, large = (make_plan(pipeline, gb * 10**9, max_streams=256, gpu=True) for gb in (6, 70))
    assert (small["codec"].buckets[-1], large["codec"].buckets[-1], large["talker"].typical_pages) == (128, 512, 10)


def test_converted_and_exported_bit_for_bit(audio8_folder, tmp_path):
    convert(audio8_folder, tmp_path / "store")
    assert codec_of(tmp_path / "store") == codec_of(audio8_folder)
    export(open_source(tmp_path / "store")["talker"], tmp_path / "back")
    assert {x.name: x.read_bytes() for x in (tmp_path / "back").iterdir()} == {
        x.name: x.read_bytes() for x in audio8_folder.iterdir()
    }
    refused = CliRunner().invoke(app, ["export", str(tmp_path / "store"), str(tmp_path / "codec"), "--part", "codec"])
    assert "is exported with it" in str(refused.exception)


def test_the_codec_may_have_another_name_or_come_from_another_folder(audio8_folder, tiny, tmp_path):
    folder = write_audio8(tmp_path / "model", codec_filename="other.pth")
    with pytest.raises(omnijax.CheckpointError, match=r"has no other\.pth"):
        open_model(folder)
    convert(folder, tmp_path / "store", codec=audio8_folder)
    (folder / "codec.pth").rename(folder / "other.pth")
    assert codec_of(folder) == codec_of(tmp_path / "store") == codec_of(audio8_folder)
    for talker, codec in ((folder, tiny), (tiny, folder)):
        with pytest.raises(omnijax.CheckpointError, match="codec"):
            checked_pair(*open_model(talker, codec).values())


def test_from_the_hub_the_codec_comes_only_when_it_is_needed(audio8_folder, monkeypatch):
    asked = []

    def optional(self, name, **options):
        asked.append(name)
        return audio8_folder / name if (audio8_folder / name).exists() else None

    monkeypatch.setattr(hub.HubRepository, "optional", optional)
    monkeypatch.setattr(hub.HubRepository, "file_names", lambda self: None)
    assert open_source("audio8")["talker"].name == "Audio8/Audio8-TTS-Preview-0.6b" and "codec.pth" not in asked
    assert codec_of("audio8") == codec_of(audio8_folder)
    assert "codec.pth" in open_source("audio8", every_file=True)["talker"].files


def test_a_codec_as_training_leaves_it_loads_alike_and_a_faulty_one_is_named(torch, audio8_folder, tmp_path):
    folder, tensors = write_audio8(tmp_path / "model"), torch.load(audio8_folder / "codec.pth", weights_only=True)
    extras = {"generator.quantizer.pre_module.freqs_cis": torch.ones(2), "discriminator.weight": torch.ones(2)}
    wrapped = {"state_dict": {f"generator.{name}": x for name, x in tensors.items()} | extras, "step": 9}
    torch.save(wrapped, folder / "codec.pth")
    assert codec_of(folder) == codec_of(audio8_folder)
    for name in (
        "decoder.model.0.conv.bias",
        "decoder.model.5.alpha",
        "quantizer.post_module.layers.1.ffn_norm.weight",
    ):
        torch.save({key: x for key, x in tensors.items() if key != name}, folder / "codec.pth")
        with pytest.raises(omnijax.CheckpointError, match=rf"codec\.pth: missing tensor: {name}"):
            codec_of(folder)


def test_the_codecs_file_runs_no_code(tmp_path):
    class Trap:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    with zipfile.ZipFile(write_audio8(tmp_path / "model") / "codec.pth", "w") as archive:
        archive.writestr("codec/data.pkl", pickle.dumps({"state_dict": {"a": Trap()}}))
    with pytest.raises(omnijax.CheckpointError, match="mkdir"):
        omnijax.load(tmp_path / "model")
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    "change", [{"fast_dim": 64}, {"attention_qk_norm": True}, {"semantic_end_id": 499}, {"codec_frame_size": 1024}]
)
def test_settings_that_are_not_implemented_are_named(tmp_path, change):
    with pytest.raises(omnijax.CheckpointError, match=next(iter(change))):
        omnijax.load(write_audio8(tmp_path / "model", **change))
