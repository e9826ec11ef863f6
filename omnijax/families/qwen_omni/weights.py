"""Reads Qwen2.5-Omni's config, names the tensors of its two language models, and joins every part's table."""

import functools
from collections.abc import Container

from omnijax.convert.config_file import ConfigFile
from omnijax.convert.qwen3 import qwen2_config, qwen3_rules
from omnijax.convert.table import NameTable, Rules, table_of_parts, tensor
from omnijax.families.qwen_omni.hearing import hearing_table
from omnijax.families.qwen_omni.layout import Markup
from omnijax.families.qwen_omni.model import OmniConfig, OmniModel
from omnijax.families.qwen_omni.talker import Talker, TalkerConfig
from omnijax.families.qwen_omni.thinker import StackConfig, Thinker
from omnijax.families.qwen_omni.token2wav_weights import token2wav_config, token2wav_table
from omnijax.families.qwen_omni.vision import vision_table


def omni_config(settings: ConfigFile) -> OmniConfig:
    """Reads the sizes and ids from config.json."""
    section = settings.section("thinker_config")
    thinker = _stack_config(section.section("text_config"))
    markup = _markup(section, thinker.vocab_size)
    if not settings.choice("enable_audio_output", True, False):
        return OmniConfig(thinker=thinker, markup=markup, talker=None, token2wav=None)
    num_codes = settings.section("token2wav_config").section("dit_config").integer("num_embeds")
    talker = _talker_config(settings.section("talker_config"), thinker, num_codes)
    return OmniConfig(thinker=thinker, markup=markup, talker=talker, token2wav=token2wav_config(settings))


def omni_table(settings: ConfigFile, stored: Container[str]) -> NameTable[OmniModel]:
    """Returns the name table of the whole model."""
    config = omni_config(settings)
    tables: dict[str, NameTable] = {"thinker": _thinker_table(config.thinker)}
    tables |= {"hearing": hearing_table(settings, stored), "vision": vision_table(settings, stored)}
    if config.talker:
        tables |= {"talker": _talker_table(config.talker), "token2wav": token2wav_table(settings, stored)}
    return table_of_parts(functools.partial(OmniModel, config), tables)


def _stack_config(settings: ConfigFile) -> StackConfig:
    transformer = qwen2_config(settings)
    rope = settings.section("rope_parameters", "rope_scaling")
    sections = rope.integers("mrope_section", count=3, least=0)
    if 2 * sum(sections) != transformer.head_dim:
        raise rope.error(f"mrope_section = {list(sections)} must add up to half of a head, {transformer.head_dim}")
    max_rows = settings.integer("max_position_embeddings", default=32768)
    return StackConfig(
        transformer=transformer, sections=sections, vocab_size=settings.integer("vocab_size"), max_rows=max_rows
    )


def _markup(settings: ConfigFile, vocab_size: int) -> Markup:
    token = functools.partial(settings.token, vocab_size=vocab_size)
    per_s = settings.integer("position_id_per_seconds", default=25)
    return Markup(
        turn_start=token("bos_token_id", default=151644),
        turn_end=token("eos_token_id", default=151645),
        audio_start=token("audio_start_token_id", default=151647),
        audio_end=token("audio_end_token_id", default=151648),
        vision_start=token("vision_start_token_id", default=151652),
        vision_end=token("vision_end_token_id", default=151653),
        audio=token("audio_token_index", "audio_token_id", default=151646),
        image=token("image_token_index", "image_token_id", default=151655),
        video=token("video_token_index", "video_token_id", default=151656),
        positions_per_s=per_s,
        chunk_positions=max(int(per_s * settings.number("seconds_per_chunk", default=2)), 1),
    )


def _talker_config(settings: ConfigFile, thinker: StackConfig, num_codes: int) -> TalkerConfig:
    stack = _stack_config(settings)
    code, text = (functools.partial(settings.token, vocab_size=each.vocab_size) for each in (stack, thinker))
    return TalkerConfig(
        stack=stack,
        input_width=settings.choice("embedding_size", thinker.transformer.width),
        num_codes=num_codes,
        pad_code=code("tts_codec_pad_token_id"),
        start_code=code("tts_codec_start_token_id"),
        end_code=code("tts_codec_end_token_id"),
        text_pad=text("tts_text_pad_token_id"),
        text_end=text("tts_text_end_token_id"),
    )


def _thinker_table(config: StackConfig) -> NameTable[Thinker]:
    shape = config.vocab_size, config.transformer.width
    rules: Rules = {
        "text_table": tensor("thinker.model.embed_tokens.weight", *shape),
        **qwen3_rules(config.transformer, "thinker.model", "backbone"),
        "text_head": tensor("thinker.lm_head.weight", *shape),
    }
    return NameTable(functools.partial(Thinker, config), rules)


def _talker_table(config: TalkerConfig) -> NameTable[Talker]:
    size, width = config.stack.vocab_size, config.stack.transformer.width
    rules: Rules = {
        "code_table": tensor("talker.model.embed_tokens.weight", size, config.input_width),
        "from_thinker.weight": tensor("talker.thinker_to_talker_proj.weight", width, config.input_width),
        "from_thinker.bias": tensor("talker.thinker_to_talker_proj.bias", width),
        **qwen3_rules(config.stack.transformer, "talker.model", "backbone"),
        "code_head": tensor("talker.codec_head.weight", size, width),
    }
    return NameTable(functools.partial(Talker, config), rules)
