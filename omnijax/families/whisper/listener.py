"""Puts Whisper's stages and rules together, and plans their memory."""

from collections.abc import Sequence

import jax
import numpy as np

from omnijax.backend import runtime
from omnijax.convert.checkpoint import Checkpoint
from omnijax.engine.pipeline import Edge, Pipeline, Stage
from omnijax.engine.plan import GeneratorPlan, Plan, StagePlan, TransformPlan, num_bytes, pages_for
from omnijax.errors import DeviceMemoryError
from omnijax.families.whisper.aligning import Aligning
from omnijax.families.whisper.hearing import Hearing
from omnijax.families.whisper.languages import LANGUAGES, language_code
from omnijax.families.whisper.model import Whisper
from omnijax.families.whisper.stages import (
    ALIGNER,
    DECODER,
    ENCODER,
    SHORT_ALIGNER,
    Aligner,
    AlignerSize,
    TextDecoder,
    WindowEncoder,
)
from omnijax.families.whisper.tokens import Vocabulary, read_controls
from omnijax.listening.listener import Asked, Listener
from omnijax.listening.steps import Steps
from omnijax.listening.transcript import Transcript
from omnijax.listening.words import Span

# Most pieces of speech fit this much, and the host then copies far less for each.
_SHORT_TOKENS, _SHORT_ROWS = 64, 600
_GPU_ROW_BUCKETS, _CPU_ROW_BUCKETS = (16, 64, 128, 256), (1, 2, 4, 8)
_PROMPT_ROWS = 64
_GPU_WINDOW_BUCKETS = (1, 2, 4)
_ALIGNER_SLOTS = 16
_QUICK_TO_COMPILE = 12  # layers


class WhisperListener(Listener):
    """Hears and aligns with Whisper."""

    def __init__(self, model: Whisper, files: Checkpoint) -> None:
        self._model, config, vocabulary = model, model.config, Vocabulary(files)
        self.sample_rate, self.window_samples = config.encoder.mel.sample_rate, config.encoder.window_samples
        self.controls, self._heads = read_controls(files, config, vocabulary), _alignment_heads(files, model)
        whole = AlignerSize(config.max_rows, config.encoder.rows, config.encoder.row_samples)
        short = whole._replace(tokens=min(whole.tokens, _SHORT_TOKENS), rows=min(whole.rows, _SHORT_ROWS))
        self._hearing = Hearing(config, self.controls, vocabulary)
        self._aligning = Aligning({SHORT_ALIGNER: short, ALIGNER: whole}, self.sample_rate, self.controls, vocabulary)

    def pipeline(self, model: Whisper) -> Pipeline:
        # XLA copies some matrices out of their stacks for every token, and on a CPU all of them.
        if not runtime.on_gpu() or model.config.decoder.layers <= _QUICK_TO_COMPILE:
            model.decoder.unstack()
        stages: dict[str, Stage] = {ENCODER: WindowEncoder(model), DECODER: TextDecoder(model, self.controls)}
        stages |= {name: Aligner(model, self._heads, size) for name, size in self._aligning.sizes.items()}
        return Pipeline(stages, [Edge(ENCODER, DECODER)])

    def plan(self, free_bytes: int, *, max_streams: int, gpu: bool) -> Plan:
        model, pages = self._model, pages_for(self._model.config.max_rows)
        memory, cache = (
            num_bytes(jax.eval_shape(make))
            for make in (lambda: model.empty_memory(1), lambda: model.decoder.empty_cache(pages))
        )
        windows = _GPU_WINDOW_BUCKETS if gpu else (1,)
        # Each program holds its windows' memory, and about twenty float32 copies of their rows.
        encoder = model.config.encoder
        window = memory + 80 * encoder.rows * encoder.transformer.width
        fixed = (weights := num_bytes(model)) + memory + (2 * sum(windows) + 1) * window
        if free_bytes < fixed + memory + cache:
            raise DeviceMemoryError(
                f"this model needs {(fixed + memory + cache) / 1e9:.1f} GB ({weights / 1e9:.1f} GB of it weights), and "
                f"{free_bytes / 1e9:.1f} GB are free; free some memory, or use --dtype bfloat16 or a smaller model"
            )
        slots = min(max_streams, max((free_bytes - fixed) // 2 // (memory + cache), 1))
        buckets = [rows for rows in (_GPU_ROW_BUCKETS if gpu else _CPU_ROW_BUCKETS) if rows < 2 * slots]
        plans: dict[str, StagePlan] = {
            ENCODER: TransformPlan(slots=slots, buckets=tuple(n for n in windows if n <= slots), max_chunk=1),
            DECODER: GeneratorPlan(
                slots=slots,
                buckets=tuple(sorted({*buckets, _PROMPT_ROWS})),
                pages=(slots + 1) * pages,
                context_pages=pages,
                frame_width=TextDecoder.frame_width,
            ),
            SHORT_ALIGNER: TransformPlan(slots=_ALIGNER_SLOTS, buckets=windows, max_chunk=1),
            ALIGNER: TransformPlan(slots=_ALIGNER_SLOTS, buckets=(1,), max_chunk=1),
        }
        return plans

    def language_code(self, language: str | None) -> str | None:
        return language_code(language, tuple(dict(self.controls.languages)) or ("en",))

    def language_name(self, code: str) -> str:
        return LANGUAGES.get(code, code)

    def hear(self, samples: np.ndarray, asked: Asked) -> Steps[Transcript]:
        return self._hearing.hear(samples, asked)

    def greedy_tokens(
        self, samples: np.ndarray, language: str | None = None, *, timed: bool = False, most: int | None = None
    ) -> Steps[list[int]]:
        return (yield from self._hearing.decode(samples, Asked(language), timed=timed, most=most)).tokens

    def text_of(self, tokens: Sequence[int]) -> str:
        return self._hearing.text_of(tokens)

    def align(
        self, samples: np.ndarray, text: str, spans: Sequence[Span], language: str | None
    ) -> Steps[list[tuple[float, float]]]:
        return self._aligning.align(samples, text, spans, language)


def _alignment_heads(files: Checkpoint, model: Whisper) -> tuple[tuple[int, int], ...]:
    """Returns the (layer, head) pairs that follow the sound: those named, or else all of the later half's.

    A model that was distilled or cut down may still name heads that it has lost. That list counts as none.
    """
    decoder = model.config.decoder
    every = [[layer, head] for layer in range(decoder.layers) for head in range(decoder.heads)]
    named = files.optional_settings("generation_config.json").get("alignment_heads")
    if not (isinstance(named, list) and named and all(pair in every for pair in named)):
        named = every[decoder.layers // 2 * decoder.heads :]
    return tuple((layer, head) for layer, head in named)
