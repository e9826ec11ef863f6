"""Holds the published sizes, for random weights. A real checkpoint's sizes always come from its own files."""

from typing import Any

from omnijax.convert.qwen3 import qwen3_sizes

DELAY: dict[str, Any] = {
    "model_type": "moss_tts_delay",
    "n_vq": 32,
    "audio_vocab_size": 1024,
    "audio_start_token_id": 151652,
    "audio_end_token_id": 151653,
    "audio_user_slot_token_id": 151654,
    "audio_assistant_gen_slot_token_id": 151656,
    "audio_assistant_delay_slot_token_id": 151662,
    "language_config": qwen3_sizes(4096, 12288, 36, 32, 155648),
}
DELAY_16 = DELAY | {"n_vq": 16}
VOICE_GENERATOR = DELAY_16 | {"language_config": qwen3_sizes(2048, 6144, 28, 16, 155648)}
