"""Reads the Audio8 talker's config and names its tensors."""

import functools
from collections.abc import Container

import numpy as np

from omnijax.convert.config_file import ConfigFile
from omnijax.convert.table import NameTable, Part, Rules, joined, stacked, tensor
from omnijax.families.audio8.model import Audio8Config, Audio8Talker, Redraw
from omnijax.models.transformer import TransformerConfig


def audio8_config(settings: ConfigFile) -> Audio8Config:
    """Reads an Audio8 talker's sizes from config.json, and refuses settings that are not implemented."""
    if any(key.startswith("mamba_") for key in settings.values):
        raise settings.error("this talker has a Falcon-H1 backbone, as the 0.1B does, and only the 0.6B is supported")
    settings.choice("norm_fastlayer_input", True)
    settings.choice("tie_word_embeddings", True)
    settings.choice("fast_dim", settings.integer("dim"))
    vocab_size, codebook_size = settings.integer("vocab_size"), settings.integer("codebook_size")
    first_code_id = settings.token("semantic_begin_id", vocab_size=vocab_size)
    if settings.token("semantic_end_id", vocab_size=vocab_size) != first_code_id + codebook_size - 1:
        raise settings.error(f"semantic_begin_id to semantic_end_id must span the {codebook_size} codes")
    return Audio8Config(
        backbone=_stack_config(settings, "", settings.integer("n_layer")),
        depth=_stack_config(settings, "fast_", settings.integer("n_fast_layer")),
        vocab_size=vocab_size,
        num_codebooks=settings.integer("num_codebooks", least=2),
        codebook_size=codebook_size,
        max_rows=settings.integer("max_seq_len"),
        first_code_id=first_code_id,
        end_id=settings.token("eos_token_id", vocab_size=vocab_size),
        redraw=Redraw(
            settings.integer("ras_window_size", default=10),
            settings.number("ras_temperature", default=1),
            settings.number("ras_top_p", default=0.9),
        ),
    )


def audio8_table(settings: ConfigFile, stored: Container[str]) -> NameTable[Audio8Talker]:
    """Returns an Audio8 talker's name table. Its first head is the few rows of the text table that can be drawn."""
    config = audio8_config(settings)
    width, size = config.backbone.width, config.codebook_size
    text_table = tensor("embeddings.weight", config.vocab_size, width)
    rules: Rules = {
        "text_table": text_table,
        "first_head": Part(text_table.tensors, lambda table: table[config.head_ids]),
        "audio_table": tensor("codebook_embeddings.weight", config.num_codebooks * size, width),
        **stack_rules(config.backbone, "", "backbone"),
        "depth_table": tensor("fast_embeddings.weight", size, width),
        **stack_rules(config.depth, "fast_", "depth"),
        "depth_head": tensor("fast_output.weight", size, width),
    }
    return NameTable(functools.partial(Audio8Talker, config), rules)


def stack_rules(c: TransformerConfig, prefix: str, target: str, stored_kv_heads: int | None = None) -> Rules:
    """Maps the layers and final norm whose names start with `prefix` to the transformer at `target`.

    If fewer key heads are stored than the transformer has, each is repeated for the query heads that share it.
    """
    kv_heads = stored_kv_heads or c.kv_heads
    rows = np.arange((c.heads + 2 * kv_heads) * c.head_dim).reshape(-1, c.head_dim)
    # Queries and keys go from RoPE on adjacent pairs to the split-half layout.
    rows[:-kv_heads] = np.hstack([rows[:-kv_heads, 0::2], rows[:-kv_heads, 1::2]])
    order = np.vstack([rows[: c.heads], rows[c.heads :].repeat(c.kv_heads // kv_heads, axis=0)]).reshape(-1)

    def layer(index: int) -> dict[str, Part]:
        def stored(name: str, *shape: int) -> Part:
            return tensor(f"{prefix}layers.{index}.{name}", *shape)

        def reordered(name: str, *width: int) -> Part:
            return Part(stored(name, rows.size, *width).tensors, lambda fused: fused[order])

        parts = {
            "attention_norm.weight": stored("attention_norm.weight", c.width),
            "qkv.weight": reordered("attention.wqkv.weight", c.width),
            "out.weight": stored("attention.wo.weight", c.width, c.heads * c.head_dim),
            "ffn_norm.weight": stored("ffn_norm.weight", c.width),
            "up.weight": joined(*(stored(f"feed_forward.{w}.weight", c.ffn_width, c.width) for w in ("w1", "w3"))),
            "down.weight": stored("feed_forward.w2.weight", c.width, c.ffn_width),
        }
        if c.qkv_bias:
            parts["qkv.bias"] = reordered("attention.wqkv.bias")
        if c.layer_scale:
            parts |= {f"{x}_scale": stored(f"{x}_layer_scale.gamma", c.width) for x in ("attention", "ffn")}
        return parts

    final_norm = tensor(f"{prefix}norm.weight", c.width)
    return {**stacked(f"{target}.layers", map(layer, range(c.layers))), f"{target}.norm.weight": final_norm}


def _stack_config(settings: ConfigFile, prefix: str, layers: int) -> TransformerConfig:
    """Returns the transformer that the keys with this prefix describe."""
    settings.choice(f"{prefix}attention_o_bias", False)
    settings.choice(f"{prefix}attention_qk_norm", False)
    heads, kv_heads = settings.integer(f"{prefix}n_head"), settings.integer(f"{prefix}n_local_heads")
    if heads % kv_heads:
        raise settings.error(f"{heads} attention heads cannot share {kv_heads} key heads")
    if (head_dim := settings.integer(f"{prefix}head_dim")) % 2:
        raise settings.error(f"{prefix}head_dim must be even, not {head_dim}")
    return TransformerConfig(
        width=settings.integer("dim"),
        layers=layers,
        heads=heads,
        kv_heads=kv_heads,
        head_dim=head_dim,
        ffn_width=settings.integer(f"{prefix}intermediate_size"),
        activation="silu",
        norm="rms",
        norm_eps=settings.number("norm_eps"),
        rope_base=settings.number("rope_base"),
        gated=True,
        qkv_bias=settings.choice(f"{prefix}attention_qkv_bias", not prefix, bool(prefix)),
        rounded_rope=True,
        final_norm=True,
    )
