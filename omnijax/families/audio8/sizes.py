"""Holds the published sizes, for random weights. A real checkpoint's sizes always come from its own files."""

from typing import Any

from omnijax.convert.table import Shape

AUDIO8: dict[str, Any] = {
    "model_type": "arktts",
    "dim": 896,
    "n_layer": 24,
    "n_fast_layer": 4,
    **{
        prefix + key: size
        for prefix in ("", "fast_")
        for key, size in {"n_head": 14, "n_local_heads": 2, "head_dim": 64, "intermediate_size": 4864}.items()
    },
    "rope_base": 1e6,
    "norm_eps": 1e-6,
    "max_seq_len": 2048,
    "vocab_size": 155776,
    "num_codebooks": 10,
    "codebook_size": 4096,
    "semantic_begin_id": 151678,
    "semantic_end_id": 155773,
    "eos_token_id": 151645,
}


def _transformer(prefix: str, layers: int, kv_heads: int, ffn_width: int) -> dict[str, Shape]:
    shapes = {
        "attention.wqkv": ((16 + 2 * kv_heads) * 64, 1024),
        "attention.wo": (1024, 1024),
        "feed_forward.w1": (ffn_width, 1024),
    }
    return {f"{prefix}.layers.{i}.{name}.weight": shape for i in range(layers) for name, shape in shapes.items()}


CODEC_SHAPES: dict[str, Shape] = {
    "encoder.block.0.conv.bias": (64,),
    "encoder.block.6.conv.bias": (1024,),
    "decoder.model.0.conv.bias": (1536,),
    "quantizer.upsample.0.1.pwconv1.bias": (4096,),
    "quantizer.semantic_quantizer.quantizers.0.codebook.weight": (4096, 8),
    **{f"quantizer.quantizer.quantizers.{k}.codebook.weight": (1024, 8) for k in range(9)},
    **_transformer("encoder.block.4.block.5", 4, 16, 3072),
    **_transformer("quantizer.pre_module", 8, 16, 3072),
    **_transformer("quantizer.post_module", 8, 8, 1216),
}
"""Gives the shapes of those of the codec's tensors from which its sizes are read."""
