"""The golden Qwen2.5-Omni: its weights under a minimal config, and its cases."""

import json
import shutil
from pathlib import Path
from unittest import mock

from safetensors import safe_open
from safetensors.numpy import load_file

_DATA = Path(__file__).parent / "data" / "family" / "qwen_omni"
_DESCRIBED = json.loads((_DATA / "expected.json").read_text("utf-8"))

EXPECTED = load_file(_DATA / "expected.safetensors")
CASES = _DESCRIBED["cases"] | _DESCRIBED["extra_cases"]
CLOSE = {"atol": 2e-4, "rtol": 1e-4}  # what the fixtures' makers suggest for float32


def _stack(width, ffn, vocab_size, sections):
    sizes = {"hidden_size": width, "intermediate_size": ffn, "vocab_size": vocab_size, "num_hidden_layers": 2}
    rope = {"rope_theta": 1e6, "rope_scaling": {"mrope_section": sections}}
    return {**sizes, **rope, "num_attention_heads": 4, "num_key_value_heads": 2}


CONFIG = {
    "model_type": "qwen2_5_omni",
    "thinker_config": {
        "text_config": _stack(64, 80, 544, [2, 1, 5]),
        "audio_config": {
            **{"d_model": 32, "encoder_attention_heads": 2, "encoder_ffn_dim": 48, "encoder_layers": 2},
            **{"n_window": 100, "num_mel_bins": 128, "output_dim": 64},
        },
        "vision_config": {
            **{"depth": 3, "fullatt_block_indexes": [1], "hidden_size": 32, "intermediate_size": 44, "num_heads": 2},
            **{"out_hidden_size": 64, "patch_size": 14, "spatial_merge_size": 2, "temporal_patch_size": 2},
            "window_size": 112,
        },
        **{"bos_token_id": 501, "eos_token_id": 502, "audio_token_index": 503, "audio_start_token_id": 504},
        **{"audio_end_token_id": 505, "vision_start_token_id": 509, "vision_end_token_id": 510},
        **{"image_token_index": 512, "video_token_index": 513},
    },
    "talker_config": {
        **_stack(40, 56, 96, [2, 6, 0]),
        **{"head_dim": 16, "tts_text_pad_token_id": 527, "tts_text_end_token_id": 529},
        **{"tts_codec_pad_token_id": 76, "tts_codec_start_token_id": 77, "tts_codec_end_token_id": 78},
    },
    "token2wav_config": {
        "dit_config": {
            **{"dim": 32, "depth": 4, "heads": 2, "head_dim": 16, "ff_mult": 2, "mel_dim": 80, "repeats": 2},
            **{"num_embeds": 65, "emb_dim": 12, "look_ahead_layers": [1], "look_backward_layers": [0, 3]},
            **{"enc_emb_dim": 14, "enc_dim": 10, "enc_channels": [8, 8, 8, 8, 24], "enc_se_channels": 4},
            **{"enc_kernel_sizes": [5, 3, 3, 3, 1], "enc_dilations": [1, 2, 3, 4, 1], "enc_res2net_scale": 2},
            "enc_attention_channels": 6,
        },
        "bigvgan_config": {
            **{"mel_dim": 80, "upsample_initial_channel": 32, "upsample_rates": [5, 3, 4, 4]},
            **{"upsample_kernel_sizes": [11, 7, 8, 8], "resblock_kernel_sizes": [3, 7, 11]},
            "resblock_dilation_sizes": 3 * [[1, 3, 5]],
        },
    },
}


def write_checkpoint(folder, config=CONFIG):
    """Makes `folder` a checkpoint in the published layout, and returns it."""
    shutil.copytree(_DATA / "weights", folder, dirs_exist_ok=True)
    files = {name: path.name for path in folder.glob("*.safetensors") for name in safe_open(path, "np").keys()}  # noqa: SIM118
    (folder / "model.safetensors.index.json").write_text(json.dumps({"metadata": {}, "weight_map": files}))
    (folder / "config.json").write_text(json.dumps(config))
    return folder


def few_shapes():
    """A context in which a model is planned with steps of 4 and 128 rows only."""
    return mock.patch("omnijax.engine.plan._CPU_ROW_BUCKETS", (4, 128))


def messages_of(case):
    """A case's messages, with its arrays in place of their names."""

    def filled(kind, value):
        if kind in ("type", "text"):
            return value
        array = EXPECTED[f"{case}.{value}"]
        return (array / 32768, 16000) if kind in ("audio", "sound") else array

    return [
        {"role": each["role"], "content": [{k: filled(k, v) for k, v in part.items()} for part in each["content"]]}
        for each in CASES[case]["messages"]
    ]
