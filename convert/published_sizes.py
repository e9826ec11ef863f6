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


def _qwen3(width: int, ffn: int, layers: int, heads: int, vocab_size: int) -> dict[str, Any]:
    sizes = {"hidden_size": width, "intermediate_size": ffn, "num_hidden_layers": layers, "vocab_size": vocab_size}
    return {**sizes, "num_attention_heads": heads, "num_key_value_heads": 8, "head_dim": 128, "rope_theta": 1e6}


DELAY: dict[str, Any] = {
    "model_type": "moss_tts_delay",
    "n_vq": 32,
    "audio_vocab_size": 1024,
    "audio_start_token_id": 151652,
    "audio_end_token_id": 151653,
    "audio_user_slot_token_id": 151654,
    "audio_assistant_gen_slot_token_id": 151656,
    "audio_assistant_delay_slot_token_id": 151662,
    "language_config": _qwen3(4096, 12288, 36, 32, 155648),
}
DELAY_16 = DELAY | {"n_vq": 16}
VOICE_GENERATOR = DELAY_16 | {"language_config": _qwen3(2048, 6144, 28, 16, 155648)}

REALTIME: dict[str, Any] = {
    "model_type": "moss_tts_realtime",
    "rvq": 16,
    "audio_pad_token": 1024,
    "reference_audio_pad": 151654,
    "text_pad": 151655,
    "language_config": _qwen3(2048, 6144, 28, 16, 151936),
    "local_config": _qwen3(2048, 6144, 4, 16, 0),
}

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

Stage = tuple[int, int, int, int, float]
"""Inputs, outputs, width, layers and seconds of context."""


def _module(sizes: Stage | int) -> dict[str, Any]:
    if isinstance(sizes, int):
        return {"module_type": "PatchedPretransform", "patch_size": sizes}
    inputs, outputs, width, layers, seconds = sizes
    return {
        "module_type": "Transformer",
        "input_dimension": inputs,
        "output_dimension": outputs,
        "d_model": width,
        "num_heads": width // 64,
        "num_layers": layers,
        "dim_feedforward": 4 * width,
        "context_duration": seconds,
        "layer_scale": 0.01,
        "causal": True,
        "positional_embedding": "rope",
    }


def _codec(rate: int, channels: int, codebooks: int, *decoder: Stage | int) -> dict[str, Any]:
    """The decoder is stages and patch sizes, and the encoder is its mirror image."""
    encoder = [x if isinstance(x, int) else (x[1], x[0], *x[2:]) for x in reversed(decoder)]
    return {
        "model_type": "moss-audio-tokenizer",
        "sampling_rate": rate,
        "downsample_rate": rate * 2 // 25,
        "number_channels": channels,
        "encoder_kwargs": [_module(sizes) for sizes in encoder],
        "decoder_kwargs": [_module(sizes) for sizes in decoder],
        "quantizer_kwargs": {
            "quantizer_type": "rlfq",
            "input_dim": 768,
            "rvq_dim": 512,
            "output_dim": 768,
            "num_quantizers": codebooks,
            "codebook_size": 1024,
            "codebook_dim": 8,
        },
    }


# fmt: off
CODEC_V2 = _codec(
    48000, 2, 32, (768, 1280, 1280, 32, 10), 2, (640, 768, 768, 12, 10), 2, (384, 768, 768, 12, 8), 2,
    (384, 768, 768, 12, 4), 2, (384, 768, 768, 12, 2), 2, (384, 240, 768, 12, 1), 240,
)
CODEC_V1 = _codec(
    24000, 1, 32, (768, 1280, 1280, 32, 10), 2, (640, 768, 768, 12, 10), 2, (384, 768, 768, 12, 10), 2,
    (384, 240, 768, 12, 10), 240,
)
CODEC_NANO = _codec(
    48000, 2, 16, 4, (192, 768, 256, 4, 10), 2, (384, 768, 256, 2, 8), 2, (384, 768, 256, 2, 6), 2,
    (384, 240, 256, 4, 4), 240,
)
# fmt: on

CODEC_V2_PROJECTIONS = frozenset(
    f"{half}.{index}.{end}_proj.weight"
    for half in ("encoder", "decoder")
    for index in range(len(CODEC_V2["decoder_kwargs"]))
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
