"""Compares Qwen2.5-Omni with transformers', for `omnijax verify`."""

import gc
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from omnijax.api.chat_loading import load_chat
from omnijax.chat.model import THINKER
from omnijax.convert.checkpoint import Checkpoint
from omnijax.engine.pipeline import Rows
from omnijax.engine.plan import pages_for
from omnijax.families.qwen_omni.clips import ClipDecoder
from omnijax.families.qwen_omni.speakers import read_speakers
from omnijax.families.qwen_omni.thinker import Stack
from omnijax.models.layers import project
from omnijax.pallas_kernels import Segments
from omnijax.verification.checks import NOT_IN_BFLOAT16, Check, exact_check, peak_error, worst_row_error
from omnijax.verification.samples import buzzing_clip, patchwork

_AGAINST = "transformers"
_TOKENS, _CODES = 8, 32


def omni_checks(model: str, files: Checkpoint, folder: Path, dtype: str, bound: float) -> Iterator[Check]:
    """Yields the checks of a checkpoint, which transformers reads from `folder`.

    Each part is given what transformers' own was given, so a fault shows in the part that has it.
    """
    from omnijax.verification.pytorch.qwen_omni import TheirOmni

    chat, rng = load_chat(model, dtype, max_streams=1), np.random.default_rng(0)
    ours: Any = chat.model
    clip, image = buzzing_clip(rng), patchwork(rng, 180, 150)
    parts = [{"type": "audio", "audio": (clip, 16000)}, {"type": "image", "image": image}, "Describe these."]
    messages = [{"role": "system", "content": chat.prompts.speech_system}, {"role": "user", "content": parts}]
    given: Any = chat.turns.turn(messages, chat.turns.options({"speak": False}), streamed=False).request.inputs[THINKER]
    sound = ours.config.token2wav
    noise = rng.standard_normal((_CODES * sound.dit.repeats, sound.mel_dim) if sound else 0, np.float32)

    ids, voice, settings = (
        given.rows[:, 0],
        "".join(chat.voices[:1]),
        files.optional_settings("preprocessor_config.json"),
    )
    theirs = TheirOmni(folder, dict(settings.values)).reply(ids, clip, image, voice, noise, (_TOKENS, _CODES))
    gc.collect()
    is_sound, is_picture = (ids == token for token in (ours.config.markup.audio, ours.config.markup.image))
    for name, rows in (("audio encoder", is_sound), ("vision encoder", is_picture)):
        vectors = given.vectors[rows[is_sound | is_picture]]
        yield Check(name, _AGAINST, worst_row_error(vectors, theirs.thinker.inputs[rows]), bound)
    yield exact_check("positions", _AGAINST, given.rows[:, 1:4], theirs.thinker.positions)
    logits = _logits(ours.thinker.backbone, ours.thinker.text_head[...], *theirs.thinker[:2])
    yield Check("thinker's logits", _AGAINST, worst_row_error(np.asarray(logits), theirs.thinker.logits), bound)
    if theirs.talker and theirs.codes is not None and theirs.mel is not None and theirs.samples is not None:
        logits = _logits(ours.talker.backbone, ours.talker.code_head[...], *theirs.talker[:2])
        yield Check("talker's logits", _AGAINST, worst_row_error(np.asarray(logits), theirs.talker.logits), bound)
        decoder = ClipDecoder(ours.token2wav)
        mel = decoder.mel(theirs.codes, read_speakers(files)[voice].vector, noise)
        yield Check("mel frames", _AGAINST, worst_row_error(mel, theirs.mel), bound)
        yield Check("samples", _AGAINST, peak_error(decoder.samples(theirs.mel), theirs.samples), bound)
    if dtype != "float32":
        yield Check("greedy reply", note=NOT_IN_BFLOAT16)
        return
    reply = chat.reply(messages, greedy=True, max_tokens=_TOKENS, max_codes=_CODES)
    yield exact_check("greedy tokens", _AGAINST, reply.token_ids, theirs.tokens)
    if theirs.codes is not None:
        yield exact_check("greedy codes", _AGAINST, reply.codes, theirs.codes)


@jax.jit
def _logits(stack: Stack, head: jax.Array, inputs: jax.Array, positions: jax.Array) -> jax.Array:
    pages, segments = pages_for(len(inputs)), Segments(*jnp.array([[0], [0], [len(inputs)]]))
    rows = Rows(positions, segments, jnp.arange(pages)[None], segments.slot)
    return project(stack.read(inputs, positions, stack.empty_cache(pages), rows)[0], head, jnp.float32)
