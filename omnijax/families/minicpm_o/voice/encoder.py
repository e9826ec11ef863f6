"""Runs the speech tokenizer and the speaker encoder as one stage, which prepares a voice."""

import dataclasses

import jax
import jax.numpy as jnp

from omnijax.backend.program import State
from omnijax.engine.pipeline import Chunking, TransformStage
from omnijax.engine.plan import TransformPlan
from omnijax.families.minicpm_o.voice.features import SPEAKER_BINS, TOKENIZER_BINS
from omnijax.families.minicpm_o.voice.preparing import ITEM_SHAPE, MAX_VOICE_FRAMES
from omnijax.families.minicpm_o.voice.speaker import SpeakerConfig, SpeakerEncoder
from omnijax.families.minicpm_o.voice.speech_tokenizer import SpeechTokenizer, TokenizerConfig
from omnijax.models.layers import Init
from omnijax.pallas_kernels import Segments


@dataclasses.dataclass(frozen=True)
class VoiceEncoderConfig:
    """Describes both networks."""

    tokenizer: TokenizerConfig
    speaker: SpeakerConfig


class VoiceEncoder(TransformStage):
    """Turns each of a `VoiceClip`'s items into its code, followed by the speaker's vector.

    It is float32 in any model, since rounding would change codes, and a voice is prepared only once.
    """

    chunking, item_shape, item_dtype = Chunking(1, sizes=(192, MAX_VOICE_FRAMES // 2)), ITEM_SHAPE, "float32"

    def __init__(self, config: VoiceEncoderConfig, init: Init) -> None:
        self.tokenizer = SpeechTokenizer(config.tokenizer, init.in_float32())
        self.speaker = SpeakerEncoder(config.speaker, init.in_float32())
        self.item_bytes = (
            32 * config.tokenizer.ffn_width + 48 * ITEM_SHAPE[0] * SPEAKER_BINS * config.speaker.head_width
        )

    def init_state(self, plan: TransformPlan) -> State:
        return ()

    def step(self, state: State, items: jax.Array, segments: Segments) -> tuple[State, jax.Array]:
        digits, speaker = self.encode(items)
        return state, jnp.column_stack([self.tokenizer.codes(digits), jnp.tile(speaker, (len(items), 1))])

    def encode(self, items: jax.Array) -> tuple[jax.Array, jax.Array]:
        """Returns the digits of each item's code before they are rounded, and the speaker's vector."""
        kinds = jnp.split(items.reshape(-1, items.shape[-1]), [TOKENIZER_BINS + 1], axis=1)
        for_codes, for_speaker = ((x[:, :-1], x[:, -1].sum().astype(jnp.int32)) for x in kinds)
        return self.tokenizer.digits(*for_codes), self.speaker(*for_speaker)
