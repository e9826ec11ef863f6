"""Holds the published sizes, for random weights. A real checkpoint's sizes always come from its own files."""

from typing import Any

LOCAL: dict[str, Any] = {
    "model_type": "moss_tts_local",
    "audio_tokenizer_name_or_path": "../codec",
    "n_vq": 12,
    "audio_vocab_size": 1024,
    "local_text_head_mode": "binary",
    "im_start_token_id": 151644,
    "im_end_token_id": 151645,
    "audio_user_slot_token_id": 151654,
    "audio_assistant_slot_token_id": 151656,
    "audio_start_token_id": 151669,
    "audio_end_token_id": 151670,
    "qwen3_config": {
        "vocab_size": 151936,
        "hidden_size": 2560,
        "intermediate_size": 9728,
        "num_hidden_layers": 36,
        "num_attention_heads": 32,
        "num_key_value_heads": 8,
        "head_dim": 128,
        "rms_norm_eps": 1e-6,
        "rope_theta": 1e6,
    },
    "gpt2_config": {"n_embd": 2560, "n_head": 32, "n_inner": 9728, "layer_norm_epsilon": 1e-6, "rope_base": 1e6},
}
