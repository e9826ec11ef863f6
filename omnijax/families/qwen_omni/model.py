"""Holds the parts of Qwen2.5-Omni together, and joins them into stages."""

import dataclasses
from collections.abc import Mapping
from typing import Any

from omnijax.chat.model import TALKER, THINKER, VOCODER, ChatModel, ChatPrompts, DecodeClip
from omnijax.convert.checkpoint import Checkpoint
from omnijax.engine.pipeline import Edge, Pipeline, Stage
from omnijax.families.qwen_omni.hearing import HEARING
from omnijax.families.qwen_omni.layout import Markup
from omnijax.families.qwen_omni.prompts import OmniPrompts
from omnijax.families.qwen_omni.talker import TalkerConfig, TalkerStage
from omnijax.families.qwen_omni.thinker import StackConfig, ThinkerStage
from omnijax.families.qwen_omni.token2wav import Token2WavConfig
from omnijax.families.qwen_omni.vision import VISION
from omnijax.families.qwen_omni.vocoder import VocoderStage, WholeClips
from omnijax.models.layers import Init

_WAITING_CHUNKS = 4  # The talker pauses this far ahead of the vocoder.


@dataclasses.dataclass(frozen=True, kw_only=True)
class OmniConfig:
    """Describes the model. A fine-tune that only writes has no talker and no token2wav."""

    thinker: StackConfig
    markup: Markup
    talker: TalkerConfig | None
    token2wav: Token2WavConfig | None

    @property
    def max_rows(self) -> int:
        """Returns how many rows both language models can take."""
        return min(self.thinker.max_rows, (self.talker.stack if self.talker else self.thinker).max_rows)


class OmniModel(ChatModel):
    """Has an attribute for each of `parts`, which are functions that make a module."""

    int8_paths = r"thinker\.text_(table|head)|(thinker|talker)\.backbone\.layers\.(qkv|out|up|down)\.weight"

    thinker: Any
    talker: Any
    token2wav: Any
    hearing: Any
    vision: Any

    def __init__(self, config: OmniConfig, parts: Mapping[str, Any], init: Init) -> None:
        self.config = config
        for name, make in parts.items():
            setattr(self, name, make(init))

    def prepare_for_cpu(self) -> None:
        for stack in (self.thinker, *([self.talker] if self.config.talker else [])):
            stack.backbone.unstack()

    def pipeline(self, pcm16: bool) -> Pipeline:
        to_talker = self.talker.from_thinker if self.config.talker else None
        stages: dict[str, Stage] = {THINKER: ThinkerStage(self.thinker, self.config.markup.turn_end, to_talker)}
        edges = []
        if self.config.talker:
            vocoder = VocoderStage(self.token2wav, pcm16=pcm16)
            stages |= {TALKER: TalkerStage(self.talker, self.thinker.text_table), VOCODER: vocoder}
            capacity = _WAITING_CHUNKS * vocoder.chunking.most
            edges = [Edge(THINKER, TALKER), Edge(TALKER, VOCODER, capacity, via_host=True)]
        return Pipeline(stages | {HEARING: self.hearing, VISION: self.vision}, edges)

    def prompts(self, files: Checkpoint, context_rows: int) -> ChatPrompts:
        return OmniPrompts(self.config, files, context_rows)

    def clip_decoder(self) -> DecodeClip:
        return WholeClips(self.token2wav)
