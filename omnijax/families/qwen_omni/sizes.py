"""Holds the published sizes of Qwen2.5-Omni, for `--random-weights`."""

from typing import Any

END_TOKEN, END_CODE = 151645, 8294

_DIT = {
    **{"dim": 1024, "depth": 22, "heads": 16, "head_dim": 64, "ff_mult": 2, "mel_dim": 80, "repeats": 2},
    **{"num_embeds": 8193, "emb_dim": 512, "enc_emb_dim": 192, "enc_dim": 128, "enc_res2net_scale": 2},
    **{"enc_channels": [256, 256, 256, 256, 768], "enc_kernel_sizes": [5, 3, 3, 3, 1]},
    **{"enc_dilations": [1, 2, 3, 4, 1], "enc_se_channels": 64, "enc_attention_channels": 64},
}
_BIGVGAN = {
    **{"mel_dim": 80, "upsample_initial_channel": 1536, "upsample_rates": [5, 3, 2, 2, 2, 2]},
    **{"upsample_kernel_sizes": [11, 7, 4, 4, 4, 4], "resblock_kernel_sizes": [3, 7, 11]},
    "resblock_dilation_sizes": 3 * [[1, 3, 5]],
}
_AUDIO = {
    **{"num_mel_bins": 128, "d_model": 1280, "encoder_layers": 32, "encoder_attention_heads": 20},
    **{"encoder_ffn_dim": 5120, "n_window": 100},
}
_VISION = {
    **{"hidden_size": 1280, "depth": 32, "num_heads": 16, "intermediate_size": 3420, "patch_size": 14},
    **{"temporal_patch_size": 2, "spatial_merge_size": 2, "window_size": 112},
    "fullatt_block_indexes": [7, 15, 23, 31],
}
_TALKER_IDS = {
    **{"tts_text_pad_token_id": 151859, "tts_text_end_token_id": 151861, "tts_codec_pad_token_id": 8292},
    **{"tts_codec_start_token_id": 8293, "tts_codec_end_token_id": END_CODE},
}


def _stack(width: int, ffn: int, layers: int, heads: tuple[int, int, int], vocab_size: int) -> dict[str, Any]:
    sizes = {"hidden_size": width, "intermediate_size": ffn, "num_hidden_layers": layers, "vocab_size": vocab_size}
    rope = {"rope_theta": 1e6, "rope_scaling": {"mrope_section": [16, 24, 24] if heads[2] == 128 else [16, 16, 0]}}
    return sizes | rope | dict(zip(("num_attention_heads", "num_key_value_heads", "head_dim"), heads, strict=True))


def _model(thinker: dict[str, Any], talker: dict[str, Any]) -> dict[str, Any]:
    width = thinker["hidden_size"]
    encoders = {"audio_config": _AUDIO | {"output_dim": width}, "vision_config": _VISION | {"out_hidden_size": width}}
    return {
        "model_type": "qwen2_5_omni",
        "thinker_config": {"text_config": thinker, **encoders},
        "talker_config": talker | _TALKER_IDS,
        "token2wav_config": {"dit_config": _DIT, "bigvgan_config": _BIGVGAN},
    }


OMNI_3B = _model(_stack(2048, 11008, 36, (16, 2, 128), 151936), _stack(896, 4864, 24, (14, 2, 64), 8448))
OMNI_7B = _model(_stack(3584, 18944, 28, (28, 4, 128), 152064), _stack(896, 18944, 24, (12, 4, 128), 8448))
