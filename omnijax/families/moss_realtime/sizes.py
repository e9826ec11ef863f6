"""Holds the published sizes, for random weights. A real checkpoint's sizes always come from its own files."""

from typing import Any

from omnijax.convert.qwen3 import qwen3_sizes

REALTIME: dict[str, Any] = {
    "model_type": "moss_tts_realtime",
    "rvq": 16,
    "audio_pad_token": 1024,
    "reference_audio_pad": 151654,
    "text_pad": 151655,
    "language_config": qwen3_sizes(2048, 6144, 28, 16, 151936),
    "local_config": qwen3_sizes(2048, 6144, 4, 16, 0),
}
