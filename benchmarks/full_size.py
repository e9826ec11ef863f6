"""Writes Local v1.5 and codec v2 in their published sizes and layout, with random values (17.6 GB)."""

import argparse
import json
import string
from pathlib import Path
from typing import Any

import numpy as np

from omnijax.convert.random_weights import write_random_checkpoint

TALKER: dict[str, Any] = {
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


CODEC: dict[str, Any] = {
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

CODEC_PROJECTIONS = frozenset(
    f"{half}.{index}.{end}_proj.weight"
    for half in ("encoder", "decoder")
    for index in range(2 * len(_STAGES))
    for end in ("input", "output")
)
"""Codec v2 stores a stage's projections even where they are square."""


# fmt: off
MIMI: dict[str, Any] = {
    "model_type": "mimi", "sampling_rate": 24000, "audio_channels": 1, "upsampling_ratios": [8, 6, 5, 4],
    "num_filters": 64, "num_residual_layers": 1, "kernel_size": 7, "last_kernel_size": 3, "residual_kernel_size": 3,
    "dilation_growth_rate": 2, "compress": 2, "hidden_size": 512, "upsample_groups": 512, "num_hidden_layers": 8,
    "num_attention_heads": 8, "intermediate_size": 2048, "norm_eps": 1e-5, "rope_theta": 1e4, "sliding_window": 250,
    "num_quantizers": 32, "num_semantic_quantizers": 1, "codebook_size": 2048, "codebook_dim": 256,
}
# fmt: on


def write(folder: Path) -> None:
    """Writes `folder`/talker and `folder`/codec."""
    # Random weights cannot tell when to stop. These make the stop head go on, so that max_new_tokens sets the length.
    go_on = {"local_transformer.ln_f.bias": np.array(0.1), "local_text_lm_head.weight": np.array([[0.05], [-0.05]])}
    write_random_checkpoint(folder / "talker", TALKER, dtype="BF16", fixed=go_on)
    write_random_checkpoint(folder / "codec", CODEC, shards=3, optional_tensors=CODEC_PROJECTIONS)
    # A token for each word or run of punctuation gives prompts about as long as Qwen's tokenizer does.
    vocabulary = {word: index for index, word in enumerate(["<unk>", *string.ascii_letters])}
    tokenizer = {
        "version": "1.0",
        "added_tokens": [],
        "pre_tokenizer": {"type": "Whitespace"},
        "model": {"type": "WordLevel", "vocab": vocabulary, "unk_token": "<unk>"},
    }
    (folder / "talker" / "tokenizer.json").write_text(json.dumps(tokenizer))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--mimi", action="store_true", help="write a random codec of Mimi's size instead")
    args = parser.parse_args()
    if args.mimi:
        write_random_checkpoint(args.folder, MIMI)
    else:
        write(args.folder)
