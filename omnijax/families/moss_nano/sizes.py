"""Holds the published sizes, for random weights. A real checkpoint's sizes always come from its own files."""

from typing import Any

NANO: dict[str, Any] = {
    "model_type": "moss_tts_nano",
    "n_vq": 16,
    "audio_vocab_size": 1024,
    "im_start_token_id": 4,
    "im_end_token_id": 5,
    "audio_start_token_id": 6,
    "audio_end_token_id": 7,
    "audio_user_slot_token_id": 8,
    "audio_assistant_slot_token_id": 9,
    "gpt2_config": {
        "n_embd": 768,
        "n_head": 12,
        "n_layer": 12,
        "vocab_size": 16384,
        "layer_norm_epsilon": 1e-5,
        "rope_base": 1e4,
    },
}
