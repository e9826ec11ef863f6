"""Holds the parts of MiniCPM-o together, and joins them into the stages of a chat in turns."""

import dataclasses
from collections.abc import Mapping
from typing import Any

from omnijax.chat.model import TALKER, THINKER, VOCODER, ChatModel, DecodeClip
from omnijax.convert.checkpoint import Checkpoint
from omnijax.engine.pipeline import Edge, Pipeline, Stage
from omnijax.families.minicpm_o.duplex import MiniCpmDuplex
from omnijax.families.minicpm_o.hearing import HEARING, Hearing, HearingConfig
from omnijax.families.minicpm_o.prompts import MiniCpmPrompts
from omnijax.families.minicpm_o.talker import Talker, TalkerConfig
from omnijax.families.minicpm_o.thinker import Thinker, ThinkerConfig
from omnijax.families.minicpm_o.turn_stages import TalkerStage, ThinkerStage
from omnijax.families.minicpm_o.vision import VISION, Vision, VisionConfig
from omnijax.families.minicpm_o.vocoder.model import Vocoder
from omnijax.families.minicpm_o.vocoder.stage import VocoderStage, WholeClips
from omnijax.families.minicpm_o.voice.encoder import VoiceEncoder
from omnijax.families.minicpm_o.voice.preparing import VOICE
from omnijax.models.layers import Init

_WAITING_CHUNKS = 4  # The talker pauses this far ahead of the vocoder.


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
    vocoder: Vocoder
    voice_encoder: VoiceEncoder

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
        encoders: dict[str, Stage] = {HEARING: self.hearing, VISION: self.vision}
        if not talker:
            return Pipeline(stages | encoders)
        vocoder = VocoderStage(self.vocoder, pcm16=pcm16)
        stages |= {TALKER: TalkerStage(talker), VOCODER: vocoder, **encoders, VOICE: self.voice_encoder}
        return Pipeline(stages, [Edge(TALKER, VOCODER, _WAITING_CHUNKS * vocoder.chunking.most, via_host=True)])

    def prompts(self, files: Checkpoint, context_rows: int) -> MiniCpmPrompts:
        return MiniCpmPrompts(self.config, files, context_rows)

    def duplex(self, files: Checkpoint, served: bool) -> MiniCpmDuplex:
        return MiniCpmDuplex(self, files, served=served)

    def clip_decoder(self) -> DecodeClip:
        return WholeClips(self.vocoder)
