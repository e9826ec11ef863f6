"""Holds the parts of MiniCPM-o together, and joins them into the stages of a chat in turns."""

import dataclasses
from collections.abc import Mapping
from typing import Any

from omnijax.chat.model import TALKER, THINKER, ChatModel, DecodeClip
from omnijax.convert.checkpoint import Checkpoint
from omnijax.engine.pipeline import Pipeline, Stage
from omnijax.families.minicpm_o.hearing import HEARING, Hearing, HearingConfig
from omnijax.families.minicpm_o.prompts import MiniCpmPrompts
from omnijax.families.minicpm_o.talker import Talker, TalkerConfig
from omnijax.families.minicpm_o.thinker import Thinker, ThinkerConfig
from omnijax.families.minicpm_o.turn_stages import TalkerStage, ThinkerStage
from omnijax.families.minicpm_o.vision import VISION, Vision, VisionConfig
from omnijax.models.layers import Init


@dataclasses.dataclass(frozen=True, kw_only=True)
class MiniCpmConfig:
    """Describes the model. A fine-tune that only writes has no talker."""

    thinker: ThinkerConfig
    talker: TalkerConfig | None
    hearing: HearingConfig
    vision: VisionConfig


class MiniCpmModel(ChatModel):
    """Has an attribute for each of `parts`, which are functions that make a module, and for each side part."""

    int8_paths = r"thinker\.text_(table|head)|(thinker|talker)\.backbone\.layers\.(qkv|out|up|down)\.weight"

    thinker: Thinker
    talker: Talker
    hearing: Hearing
    vision: Vision

    def __init__(self, config: MiniCpmConfig, parts: Mapping[str, Any], init: Init) -> None:
        self.config = config
        for name, make in parts.items():
            setattr(self, name, make(init))

    def prepare_for_cpu(self) -> None:
        self.thinker.backbone.unstack()
        if self.config.talker:
            self.talker.backbone.unstack()

    def pipeline(self, pcm16: bool) -> Pipeline:
        talker = self.talker if self.config.talker else None
        stages: dict[str, Stage] = {THINKER: ThinkerStage(self.thinker, talker)}
        if talker:
            stages[TALKER] = TalkerStage(talker)
        return Pipeline(stages | {HEARING: self.hearing, VISION: self.vision})

    def prompts(self, files: Checkpoint, context_rows: int) -> MiniCpmPrompts:
        return MiniCpmPrompts(self.config, files, context_rows)

    def clip_decoder(self) -> DecodeClip:
        raise NotImplementedError
