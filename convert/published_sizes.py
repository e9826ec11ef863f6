"""The sizes of the published models, for random weights. A real checkpoint's sizes always come from its own files."""

import string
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

# The decoder's stages: inputs, outputs, width, layers, seconds of context, and the patch size that follows.
_STAGES = (
    (768, 1280, 1280, 32, 10, 2),
    (640, 768, 768, 12, 10, 2),
    (384, 768, 768, 12, 8, 2),
    (384, 768, 768, 12, 4, 2),
    (384, 768, 768, 12, 2, 2),
    (384, 240, 768, 12, 1, 240),
)


def _modules(*, mirrored: bool) -> list[dict[str, Any]]:
    modules: list[dict[str, Any]] = []
    for inputs, outputs, width, layers, seconds, patch in _STAGES:
        stage = {
            "module_type": "Transformer",
            "input_dimension": outputs if mirrored else inputs,
            "output_dimension": inputs if mirrored else outputs,
            "d_model": width,
            "num_heads": width // 64,
            "num_layers": layers,
            "dim_feedforward": 4 * width,
            "context_duration": seconds,
            "layer_scale": 0.01,
            "causal": True,
            "positional_embedding": "rope",
        }
        modules += [stage, {"module_type": "PatchedPretransform", "patch_size": patch}]
    return modules[::-1] if mirrored else modules


CODEC_V2: dict[str, Any] = {
    "model_type": "moss-audio-tokenizer",
    "sampling_rate": 48000,
    "downsample_rate": 3840,
    "number_channels": 2,
    "encoder_kwargs": _modules(mirrored=True),
    "decoder_kwargs": _modules(mirrored=False),
    "quantizer_kwargs": {
        "quantizer_type": "rlfq",
        "input_dim": 768,
        "rvq_dim": 512,
        "output_dim": 768,
        "num_quantizers": 32,
        "codebook_size": 1024,
        "codebook_dim": 8,
    },
}

CODEC_V2_PROJECTIONS = frozenset(
    f"{half}.{index}.{end}_proj.weight"
    for half in ("encoder", "decoder")
    for index in range(2 * len(_STAGES))
    for end in ("input", "output")
)
"""Codec v2 stores a stage's projections even where they are square."""

WORD_TOKENIZER: dict[str, Any] = {
    "version": "1.0",
    "added_tokens": [],
    "pre_tokenizer": {"type": "Whitespace"},
    "model": {
        "type": "WordLevel",
        "vocab": {word: index for index, word in enumerate(["<unk>", *string.ascii_letters])},
        "unk_token": "<unk>",
    },
}
"""A token for each word or run of punctuation gives prompts about as long as Qwen's tokenizer does."""
