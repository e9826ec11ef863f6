"""Holds the published sizes, for random weights. A real checkpoint's sizes always come from its own files."""

from typing import Any

from omnijax.families.whisper.languages import LANGUAGES

# The width, the encoder's and the decoder's layers, and the bins of the features.
_SIZES = {
    "tiny": (384, 4, 4, 80),
    "base": (512, 6, 6, 80),
    "small": (768, 12, 12, 80),
    "medium": (1024, 24, 24, 80),
    "large": (1280, 32, 32, 80),
    "large-v2": (1280, 32, 32, 80),
    "large-v3": (1280, 32, 32, 128),
    "large-v3-turbo": (1280, 32, 4, 128),
}
NAMES = (*_SIZES, "tiny.en", "base.en", "small.en", "medium.en")

_END, _TIMES, _ALIGNMENT_HEADS = 50257, 1501, 8


def published_sizes(name: str) -> dict[str, dict[str, Any]]:
    """Returns the settings of a model of these sizes, by file. Its end token is suppressed, so it never stops."""
    width, encoder_layers, decoder_layers, bins = _SIZES[name.removesuffix(".en")]
    codes = [code for code in LANGUAGES if code != "yue" or "v3" in name]
    heads, untimed = width // 64, _END + len(codes) + 7
    config = {
        "model_type": "whisper",
        "d_model": width,
        "encoder_layers": encoder_layers,
        "decoder_layers": decoder_layers,
        **{f"{side}_attention_heads": heads for side in ("encoder", "decoder")},
        **{f"{side}_ffn_dim": 4 * width for side in ("encoder", "decoder")},
        "num_mel_bins": bins,
        "max_source_positions": 1500,
        "max_target_positions": 448,
        "vocab_size": untimed + 1 + _TIMES,
        "eos_token_id": _END,
        "decoder_start_token_id": _END + 1,
    }
    generation = {
        "is_multilingual": not name.endswith(".en"),
        "no_timestamps_token_id": untimed,
        "suppress_tokens": [_END],
        "alignment_heads": [[decoder_layers - 1 - index % 2, index // 2] for index in range(_ALIGNMENT_HEADS)],
    }
    if generation["is_multilingual"]:
        generation["lang_to_id"] = {f"<|{code}|>": _END + 2 + index for index, code in enumerate(codes)}
    return {"config.json": config, "generation_config.json": generation}
