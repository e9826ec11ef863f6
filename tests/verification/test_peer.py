"""Live parity with vllm-omni's offline codec and depth block. VLLM_OMNI_WHEEL names its wheel, as it does in CI."""

import importlib
import json
import os
import shutil
from pathlib import Path

import numpy as np
import pytest

import omnijax
from omnijax.api import inspecting
from omnijax.families.moss_codec.sizes import CODEC_V2
from tests.checkpoints import expected
from tests.convert.test_reading import edit_json
from tests.helpers import AUDIO_ATOL, HIDDEN_ATOL, LOGITS_ATOL, assert_within


@pytest.fixture(scope="module")
def peers(torch):
    if "VLLM_OMNI_WHEEL" not in os.environ and not os.environ.get("CI"):
        pytest.skip("VLLM_OMNI_WHEEL does not name vllm-omni's wheel")
    return importlib.import_module("benchmarks.peers")


@pytest.fixture(scope="module")
def modules(peers):
    return peers.import_peer(Path(os.environ["VLLM_OMNI_WHEEL"]))


def test_depth_block(torch, peers, modules, golden, tmp_path):
    folder = shutil.copytree(golden / "talker", tmp_path / "talker")
    config = json.loads((folder / "config.json").read_text())
    edit_json(folder / "config.json", gpt2_config=config["gpt2_config"] | {"n_embd": 80})
    model = omnijax.load_talker(folder).model
    frames = np.random.default_rng(0).integers(model.codebook_size, size=(20, model.num_codebooks), dtype=np.int32)
    spoken = np.insert(frames, 0, model.config.tokens.assistant_slot, axis=1)
    rows = np.vstack([expected("talker")[0]["case.clone.rows"], spoken])
    want = peers.run_talker(modules[0], folder, [rows], len(frames), torch.float32, "cpu")
    *_, hidden = inspecting.hidden_states(model, rows)
    assert_within(hidden, want["hidden"], HIDDEN_ATOL)
    assert_within(inspecting.forced(model, hidden[-len(frames) - 1 : -1], spoken).logits, want["logits"], LOGITS_ATOL)


def test_offline_codec_against_our_stream(torch, peers, modules, golden, tmp_path):
    folder = shutil.copytree(golden / "codec-v2", tmp_path / "codec")
    config = json.loads((folder / "config.json").read_text())
    # The peer has no defaults for what the golden config leaves out.
    usual = CODEC_V2["decoder_kwargs"][0] | {"conv_layout": True}
    for half in ("encoder_kwargs", "decoder_kwargs"):
        config[half] = [module if "patch_size" in module else usual | module for module in config[half]]
    config["quantizer_kwargs"] |= {"quantizer_type": "rlfq", "output_dim": config["quantizer_kwargs"]["input_dim"]}
    edit_json(folder / "config.json", **config)
    codec = omnijax.load_codec(folder)
    codes = np.random.default_rng(0).integers(codec.codebook_size, size=(48, codec.num_codebooks))
    assert_within(codec.decode(codes), peers.run_codec(modules[1], folder, [codes], torch.float32, "cpu"), AUDIO_ATOL)
