"""Owns the device state, and queues steps on it without waiting for them."""

import functools
from collections.abc import Sequence
from typing import Any

import jax

from omnijax import runtime
from omnijax.engine.batches import codec_inputs, talker_inputs
from omnijax.engine.plan import Plan
from omnijax.engine.program import Program, compile_all
from omnijax.engine.scheduler import Span
from omnijax.engine.steps import codec_step, empty_talker_state, talker_step
from omnijax.models.interfaces import CodecModel, TalkerModel


class Device:
    """A talker and its codec on one queue. With `pcm16` the audio comes back as int16, otherwise as float32."""

    def __init__(self, talker: TalkerModel, codec: CodecModel | None, plan: Plan, *, pcm16: bool = False) -> None:
        self.plan, self._talker, self._codec = plan, talker, codec
        self.frame_s = codec.format.hop / codec.format.sample_rate if codec else None
        self.talker_program = Program("talker_step", talker_step, talker, keep=runtime.on_gpu())
        name, step = "codec_step_pcm16" if pcm16 else "codec_step", functools.partial(codec_step, pcm16=pcm16)
        self.codec_program = codec and Program(name, step, codec, keep=runtime.on_gpu())
        self.reset()

    def reset(self) -> None:
        """Makes the state anew. A failed step may have consumed the old one."""
        self._talker_state: Any = None
        self._codec_state: Any = None

        def empty() -> tuple[Any, Any]:
            slots = self.plan.slots
            return empty_talker_state(self._talker, self.plan), self._codec and self._codec.empty_decoder_state(slots)

        self._talker_state, self._codec_state = jax.block_until_ready(jax.jit(empty)())

    def warm_up(self, *others: tuple[Program, Any, Any]) -> None:
        """Compiles every bucket and runs it once, empty, so that no request waits for either.

        `others` are further (program, state, inputs) to compile at the same time.
        """
        plan, codebooks = self.plan, self._talker.num_codebooks
        frame_buckets = plan.frame_buckets if self.codec_program else ()
        calls: list[tuple[Any, Any, Any]] = [
            (self.codec_program, (self._talker_state.frames, self._codec_state), codec_inputs([], plan, codebooks, n))
            for n in frame_buckets
        ]
        calls += [
            (self.talker_program, self._talker_state, talker_inputs([], plan, codebooks, *shape))
            for shape in plan.talker_shapes
        ]
        compile_all([*others, *calls])
        for shape in plan.talker_shapes:
            self.run_talker([], *shape).block_until_ready()
        for size in frame_buckets:
            self.run_codec([], size).block_until_ready()

    def run_talker(self, spans: Sequence[Span], at_least: int = 0, streams: int = 0) -> jax.Array:
        """Queues a talker step. The result has a row for each span: the stop flag, then the frame."""
        inputs = talker_inputs(spans, self.plan, self._talker.num_codebooks, at_least, streams)
        self._talker_state, drawn = self.talker_program(self._talker_state, inputs)
        drawn.copy_to_host_async()
        return drawn

    def run_codec(self, spans: Sequence[Span], at_least: int = 0) -> jax.Array:
        """Queues a codec step. The result is the spans' audio, end to end: [frames, hop, channels]."""
        assert self.codec_program is not None
        inputs = codec_inputs(spans, self.plan, self._talker.num_codebooks, at_least)
        (frames, self._codec_state), audio = self.codec_program((self._talker_state.frames, self._codec_state), inputs)
        self._talker_state = self._talker_state._replace(frames=frames)
        audio.copy_to_host_async()
        return audio
