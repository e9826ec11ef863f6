"""Turns a `TalkerModel` and a `CodecModel` into stages, and joins them into the pipeline that speaks."""

import jax
import jax.numpy as jnp

from omnijax.backend import runtime
from omnijax.backend.program import State
from omnijax.engine.pipeline import Chunking, Edge, GeneratorStage, Pipeline, Rows, Stage, TransformStage
from omnijax.engine.plan import GeneratorPlan, TransformPlan
from omnijax.models.interfaces import CodecModel, Drawn, TalkerModel
from omnijax.models.sampling import Sampling
from omnijax.pallas_kernels import Segments

TALKER, CODEC, ENCODER = "talker", "codec", "encoder"

_MAX_CHUNK_FRAMES = 16
_WAITING_FRAMES = 64


def speech_pipeline(talker: TalkerModel, codec: CodecModel | None, pcm16: bool = False) -> Pipeline:
    """Returns a talker joined to its codec, and the encoder of references. With `pcm16` the audio is int16."""
    stages: dict[str, Stage] = {TALKER: TalkerStage(talker)}
    if codec is None:
        return Pipeline(stages)
    stages |= {CODEC: DecoderStage(codec, talker.num_codebooks, pcm16=pcm16), ENCODER: EncoderStage(codec)}
    return Pipeline(stages, [Edge(TALKER, CODEC, _WAITING_FRAMES, via_host=not talker.steady)])


class TalkerStage(GeneratorStage):
    """Draws frames of codes. Its state is the backbone's pages and the frame head's history."""

    def __init__(self, talker: TalkerModel) -> None:
        self.talker, self.max_rows = talker, talker.max_rows
        self.row_width, self.frame_width = 1 + talker.num_codebooks, talker.num_codebooks
        self.frame_limit = None if talker.steady else talker.codebook_size

    def init_state(self, plan: GeneratorPlan) -> State:
        return self.talker.backbone.empty_cache(plan.pages), self.talker.empty_history(plan.slots)

    def step(self, state: State, rows: Rows, sampling: Sampling) -> tuple[State, Drawn]:
        talker, segments, (pages, histories) = self.talker, rows.segments, state
        with jax.named_scope("backbone"):
            hidden, pages = talker.backbone(talker.embed(rows.ids), pages, segments, rows.page_table)
        histories = talker.read_rows(histories, rows.ids, segments)
        history = jax.tree.map(lambda x: x[segments.slot], histories)
        drawn, history = talker.draw_frame(hidden[segments.end - 1], history, sampling)
        histories = jax.tree.map(lambda old, new: old.at[rows.drawing_slot].set(new, mode="drop"), histories, history)
        return (pages, histories), drawn


class DecoderStage(TransformStage):
    """Decodes frames of the first `num_codebooks` codebooks to audio [frames, hop, channels]."""

    def __init__(self, codec: CodecModel, num_codebooks: int, *, pcm16: bool = False) -> None:
        self.codec, self.pcm16 = codec, pcm16
        self.chunking, self.item_shape = Chunking(_MAX_CHUNK_FRAMES), (num_codebooks,)
        self.item_s, self.item_bytes = codec.format.hop / codec.format.sample_rate, codec.frame_bytes

    def init_state(self, plan: TransformPlan) -> State:
        return self.codec.empty_decoder_state(plan.slots)

    def step(self, state: State, items: jax.Array, segments: Segments) -> tuple[State, jax.Array]:
        audio, state = self.codec.decode(items, state, segments)
        return state, as_pcm16(audio) if self.pcm16 else audio


class EncoderStage(TransformStage):
    """Encodes audio [frames, hop, channels] to the codes of every codebook."""

    item_dtype = "float32"

    def __init__(self, codec: CodecModel) -> None:
        self.codec, self.item_shape = codec, (codec.format.hop, codec.format.channels)
        self.item_bytes = codec.frame_bytes
        # A GPU takes twice as long over four short clips as over one. A CPU gains nothing from company.
        self.chunking = Chunking(256, block=64) if runtime.on_gpu() else Chunking(16, block=16)

    def init_state(self, plan: TransformPlan) -> State:
        return self.codec.empty_encoder_state(plan.slots)

    def step(self, state: State, items: jax.Array, segments: Segments) -> tuple[State, jax.Array]:
        return self.codec.encode(items, state, segments)[::-1]


def as_pcm16(audio: jax.Array) -> jax.Array:
    """Rounds samples to 16 bits on the device, which halves what is copied to the host."""
    return jnp.clip(jnp.rint(audio * 32768), -32768, 32767).astype(jnp.int16)
