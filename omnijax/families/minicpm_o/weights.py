"""Reads MiniCPM-o's config, names the tensors of its two language models, and joins every part's table."""

import dataclasses
import functools
from collections.abc import Container

import numpy as np

from omnijax.convert.config_file import ConfigFile
from omnijax.convert.qwen3 import qwen3_config, qwen3_rules
from omnijax.convert.table import NameTable, Part, Rules, Shape, table_of_parts, tensor, with_bias
from omnijax.families.minicpm_o.hearing import hearing_config, hearing_table
from omnijax.families.minicpm_o.model import MiniCpmConfig, MiniCpmModel
from omnijax.families.minicpm_o.talker import Talker, TalkerConfig
from omnijax.families.minicpm_o.thinker import Thinker, ThinkerConfig, head_rows
from omnijax.families.minicpm_o.vision import vision_config, vision_table

_TALKER_SIZES = {"hidden_size": 768, "intermediate_size": 3072, "num_hidden_layers": 20, "num_attention_heads": 12}
_LLAMA_VOCAB_SIZE = 32000  # The library's default, for a table that the talker stores and never uses.


def minicpm_config(settings: ConfigFile) -> MiniCpmConfig:
    """Reads the sizes from config.json."""
    settings.choice("version", "4.5", 4.5)
    thinker = ThinkerConfig(
        transformer=qwen3_config(settings),
        vocab_size=settings.integer("vocab_size"),
        max_rows=settings.integer("max_position_embeddings", default=40960),
    )
    can_speak = settings.choice("init_tts", True, False)
    talker = _talker_config(settings.section("tts_config"), thinker) if can_speak else None
    return MiniCpmConfig(
        thinker=thinker, talker=talker, hearing=hearing_config(settings), vision=vision_config(settings)
    )


def minicpm_table(settings: ConfigFile, stored: Container[str]) -> NameTable[MiniCpmModel]:
    """Returns the name table of the parts that lie in the safetensors files."""
    config = minicpm_config(settings)
    is_tied = settings.choice("tie_word_embeddings", False, True)
    tables: dict[str, NameTable] = {"thinker": _thinker_table(config.thinker, is_tied=is_tied)}
    tables |= {"hearing": hearing_table(config.hearing), "vision": vision_table(config.vision)}
    if config.talker:
        tables["talker"] = _talker_table(config.talker, stored)
    return table_of_parts(functools.partial(MiniCpmModel, config), tables)


def _talker_config(settings: ConfigFile, thinker: ThinkerConfig) -> TalkerConfig:
    settings.choice("backbone_model", "llama")
    settings.choice("condition_type", "hidden_text_merge")
    settings.choice("projector_type", "mlp")
    settings.choice("normalize_projected_hidden", True)
    settings.choice("num_vq", 1)
    # The authors give their library these sizes alone, so all else has its defaults.
    sizes = {key: settings.integer(key, default=default) for key, default in _TALKER_SIZES.items()}
    sizes["num_key_value_heads"] = settings.integer("num_key_value_heads", default=sizes["num_attention_heads"])
    sizes |= {"head_dim": sizes["hidden_size"] // sizes["num_attention_heads"], "rope_theta": 10000}
    num_texts = settings.integer("num_text_tokens", least=thinker.vocab_size)
    return TalkerConfig(
        transformer=dataclasses.replace(qwen3_config(ConfigFile(sizes, settings.where)), qk_norm=False),
        input_width=settings.choice("llm_dim", thinker.transformer.width),
        num_texts=num_texts,
        num_classes=settings.integer("num_audio_tokens", least=2),
        max_rows=settings.integer("max_position_embeddings", default=4096),
        start_row=settings.token("audio_bos_token_id", vocab_size=num_texts, default=151687),
        text_end_row=settings.token("text_eos_token_id", vocab_size=num_texts, default=151692),
    )


def _thinker_table(config: ThinkerConfig, *, is_tied: bool) -> NameTable[Thinker]:
    shape, table, head = (config.vocab_size, config.transformer.width), "llm.model.embed_tokens", "llm.lm_head"
    rules: Rules = {
        "text_table": tensor(f"{table}.weight", *shape),
        **qwen3_rules(config.transformer, "llm.model", "backbone"),
        "text_head": Part({f"{table if is_tied else head}.weight": shape}, _as_head),
    }
    return NameTable(functools.partial(Thinker, config), rules, {f"{head}.weight": shape} if is_tied else {})


def _talker_table(config: TalkerConfig, stored: Container[str]) -> NameTable[Talker]:
    classes, width, head = config.num_classes, config.transformer.width, "tts.head_code.0"
    names = ("weight_g", "weight_v")
    if f"{head}.weight_g" not in stored:
        names = ("parametrizations.weight.original0", "parametrizations.weight.original1")

    def projector(name: str) -> dict[str, Part]:
        first = with_bias("narrow", f"tts.{name}.linear1", width, config.input_width)
        return first | with_bias("mix", f"tts.{name}.linear2", width, width)

    rules: Rules = {
        "text_table": tensor("tts.emb_text.weight", config.num_texts, width),
        "code_table": tensor("tts.emb_code.0.weight", classes, width),
        **projector("projector_semantic"),
        **qwen3_rules(config.transformer, "tts.model", "backbone"),
        "code_head": Part({f"{head}.{names[0]}": (classes, 1), f"{head}.{names[1]}": (classes, width)}, _normalised),
    }
    unused: dict[str, Shape] = {"tts.model.embed_tokens.weight": (_LLAMA_VOCAB_SIZE, width)}
    unused |= {name: shape for part in projector("projector_spk").values() for name, shape in part.tensors.items()}
    return NameTable(functools.partial(Talker, config), rules, unused)


def _normalised(gain: np.ndarray, direction: np.ndarray) -> np.ndarray:
    direction = direction.astype(np.float32)
    return _as_head(gain.astype(np.float32) * direction / np.linalg.norm(direction, axis=1, keepdims=True))


def _as_head(matrix: np.ndarray) -> np.ndarray:
    return np.pad(matrix, ((0, head_rows(len(matrix)) - len(matrix)), (0, 0)))
