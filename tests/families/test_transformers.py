"""Qwen3 and Mimi against transformers, run side by side."""

import json

import numpy as np
import pytest
from safetensors.numpy import load_file

import omnijax
from benchmarks.full_size import MIMI
from omnijax.convert.config_file import ConfigFile
from omnijax.families.mimi.weights import mimi_config
from omnijax.families.random_weights import write_random_checkpoint
from tests.checkpoints import DATA, TINY_MIMI, TINY_TALKER, write_tiny
from tests.helpers import AUDIO_ATOL, HIDDEN_ATOL, assert_within, noise, run_backbone


@pytest.mark.parametrize(("heads", "kv_heads", "head_dim"), [(8, 2, 128), (3, 3, 10)])
def test_qwen3(torch, tmp_path, heads, kv_heads, head_dim):
    import transformers
    from safetensors.torch import load_file

    sizes = {"num_attention_heads": heads, "num_key_value_heads": kv_heads, "head_dim": head_dim}
    config = TINY_TALKER["qwen3_config"] | sizes | {"num_hidden_layers": 3}
    folder = write_tiny(tmp_path, qwen3_config=config)
    weights = load_file(folder / "model.safetensors")
    oracle = transformers.Qwen3Model(transformers.Qwen3Config(**config)).eval()
    oracle.load_state_dict({name: weights[f"transformer.{name}"] for name in oracle.state_dict()})
    x = noise(0, 300, config["hidden_size"])
    with torch.no_grad():
        want = oracle(inputs_embeds=torch.from_numpy(x)[None]).last_hidden_state[0].numpy()
    assert_within(run_backbone(omnijax.load_talker(folder).model.backbone, x), want, HIDDEN_ATOL)


def compare_mimi(torch, folder, frames, speech_codes=None):
    """Encodes noise, or the sound of `speech_codes`, and decodes the result in uneven chunks."""
    import transformers

    oracle, loading = transformers.MimiModel.from_pretrained(folder, output_loading_info=True)
    assert not loading["missing_keys"]
    assert not loading["unexpected_keys"]
    assert 2 * frames > oracle.config.sliding_window
    codec = omnijax.load_codec(folder)
    audio = noise(0, codec.channels, frames * codec.hop) if speech_codes is None else codec.decode(speech_codes)
    with torch.no_grad():
        codes = oracle.encode(torch.from_numpy(audio)[None]).audio_codes[:, :8]
        want = oracle.decode(codes).audio_values[0].numpy()
    codes, stream = codes[0].T.numpy(), codec.stream()
    assert len(np.unique(codes[:, -1])) > 5
    assert np.array_equal(codec.encode(audio, codes.shape[1]), codes)
    chunks = [stream.push(piece) for piece in np.split(codes, [1, 2, 5, 18])]
    # The bound is for full scale at 1, and random weights go past that.
    assert_within(np.hstack(chunks), want, AUDIO_ATOL * max(1, np.abs(want).max()))


def test_mimi_at_its_published_size_with_random_weights(torch, optimised, tmp_path):
    import transformers

    published = json.loads(transformers.MimiConfig().to_json_string(use_diff=False))
    assert mimi_config(ConfigFile(published, "")) == mimi_config(ConfigFile(MIMI, ""))
    write_random_checkpoint(tmp_path, published)
    compare_mimi(torch, tmp_path, frames=140)


def test_mimi_at_other_sizes(torch, tmp_path):
    sizes = {"upsampling_ratios": [3, 2], "num_residual_layers": 2, "num_filters": 4, "audio_channels": 2}
    sizes |= {"num_semantic_quantizers": 2, "upsample_groups": 4, "codebook_size": 32, "num_key_value_heads": 2}
    write_random_checkpoint(tmp_path, TINY_MIMI | sizes | {"vector_quantization_hidden_dimension": 4})
    compare_mimi(torch, tmp_path, frames=40)


def test_mimi_with_its_real_weights(torch, real_mimi):
    spoken = load_file(DATA / "demo/expected.safetensors")
    codes = np.resize(np.vstack([spoken[f"{index}.frames"] for index in range(3)]), (140, 8))
    compare_mimi(torch, real_mimi, frames=140, speech_codes=codes)
