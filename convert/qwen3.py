"""Reads the config and tensor names of a Qwen3 or Qwen2 stack."""

import dataclasses
from typing import Any

from omnijax.convert.config_file import ConfigFile
from omnijax.convert.table import Part, Rules, joined, stacked, tensor
from omnijax.models.transformer import ACTIVATIONS, TransformerConfig


def qwen3_config(settings: ConfigFile) -> TransformerConfig:
    """Returns the transformer that a Qwen3 section of config.json describes."""
    settings.choice("attention_bias", False)
    settings.choice("use_sliding_window", False)
    heads = settings.integer("num_attention_heads")
    kv_heads = settings.integer("num_key_value_heads", default=heads)
    if heads % kv_heads:
        raise settings.error(f"{heads} attention heads cannot share {kv_heads} key heads")
    return TransformerConfig(
        width=settings.integer("hidden_size"),
        layers=settings.integer("num_hidden_layers"),
        heads=heads,
        kv_heads=kv_heads,
        head_dim=settings.integer("head_dim", default=128),
        ffn_width=settings.integer("intermediate_size"),
        activation=settings.choice("hidden_act", "silu", *(name for name in ACTIVATIONS if name != "silu")),
        norm="rms",
        norm_eps=settings.number("rms_norm_eps", default=1e-6),
        rope_base=settings.rope_base(),
        gated=True,
        qk_norm=True,
        final_norm=True,
    )


def qwen2_config(settings: ConfigFile) -> TransformerConfig:
    """Returns the transformer of a Qwen2 section: Qwen3's, with a bias on q, k and v in place of the heads' norms."""
    config = qwen3_config(ConfigFile({**settings.values, "attention_bias": None}, settings.where))
    head_dim = settings.integer("head_dim", default=config.width // config.heads)
    return dataclasses.replace(config, head_dim=head_dim, qk_norm=False, qkv_bias=True)


def qwen3_rules(c: TransformerConfig, source: str, target: str) -> Rules:
    """Maps the layers and final norm stored under `source` to the transformer at `target`."""

    def layer(index: int) -> dict[str, Part]:
        def weight(name: str, *shape: int) -> Part:
            return tensor(f"{source}.layers.{index}.{name}.weight", *shape)

        def qkv(kind: str, *inputs: int) -> Part:
            stored, sizes = f"{source}.layers.{index}.self_attn", {"q": c.heads, "k": c.kv_heads, "v": c.kv_heads}
            return joined(*(tensor(f"{stored}.{x}_proj.{kind}", n * c.head_dim, *inputs) for x, n in sizes.items()))

        norms = {"query_norm.weight": "self_attn.q_norm", "key_norm.weight": "self_attn.k_norm"} if c.qk_norm else {}
        return {
            "attention_norm.weight": weight("input_layernorm", c.width),
            "qkv.weight": qkv("weight", c.width),
            **({"qkv.bias": qkv("bias")} if c.qkv_bias else {}),
            **{path: weight(name, c.head_dim) for path, name in norms.items()},
            "out.weight": weight("self_attn.o_proj", c.width, c.heads * c.head_dim),
            "ffn_norm.weight": weight("post_attention_layernorm", c.width),
            "up.weight": joined(*(weight(f"mlp.{name}_proj", c.ffn_width, c.width) for name in ("gate", "up"))),
            "down.weight": weight("mlp.down_proj", c.width, c.ffn_width),
        }

    final_norm = tensor(f"{source}.norm.weight", c.width)
    return {**stacked(f"{target}.layers", map(layer, range(c.layers))), f"{target}.norm.weight": final_norm}


def qwen3_sizes(width: int, ffn: int, layers: int, heads: int, vocab_size: int) -> dict[str, Any]:
    """Returns the config section of a Qwen3 stack that has the usual key heads and RoPE base."""
    sizes = {"hidden_size": width, "intermediate_size": ffn, "num_hidden_layers": layers, "vocab_size": vocab_size}
    return {**sizes, "num_attention_heads": heads, "num_key_value_heads": 8, "head_dim": 128, "rope_theta": 1e6}
