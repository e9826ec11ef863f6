"""Compares MiniCPM-o with its own code or with transformers' parts, for `omnijax verify`."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from omnijax.api.chat_loading import load_chat
from omnijax.chat.model import THINKER
from omnijax.convert.checkpoint import Checkpoint
from omnijax.engine.plan import pages_for
from omnijax.families.minicpm_o.talker import Talker
from omnijax.families.minicpm_o.thinker import Thinker
from omnijax.media.images import open_image
from omnijax.models.transformer import PagedTransformer
from omnijax.pallas_kernels import Segments
from omnijax.verification.checks import (
    NOT_IN_BFLOAT16,
    OWN_CODE,
    Check,
    exact_check,
    prompt_check,
    reporting_failure_of,
    worst_row_error,
)
from omnijax.verification.samples import buzzing_clip, patchwork

_SYSTEM, _TEXT, _TOKENS, _CODES = "Be brief.", "Describe these.", 8, 16


def minicpm_checks(
    model: str, files: Checkpoint, folder: Path | None, reason: str, dtype: str, bound: float
) -> Iterator[Check]:
    """Yields the checks of a checkpoint, against its code in `folder`. Without one, `reason` says why.

    PyTorch reads our greedy reply in one pass. Each of our parts is given what its own was given, so a fault shows in
    the part that has it. The vocoder is not compared, since its code is not among a checkpoint's.
    """
    from omnijax.verification.pytorch.minicpm_o import LibraryParts, OwnCode

    chat, rng = load_chat(model, dtype, max_streams=1), np.random.default_rng(0)
    ours: Any = chat.model
    prompts: Any = chat.prompts
    slicing, speaks = prompts.reader.slicing, bool(chat.voices)
    clip, image = buzzing_clip(rng), patchwork(rng, 3 * slicing.resolution // 2, slicing.resolution)
    parts = [{"type": "audio", "audio": (clip, 16000)}, {"type": "image", "image": image}, _TEXT]
    messages = [{"role": "system", "content": _SYSTEM}, {"role": "user", "content": parts}]
    given: Any = chat.turns.turn(messages, chat.turns.options({"speak": False}), streamed=False).request.inputs[THINKER]
    plain: Any = {"repetition_penalty": 1, "talker_repetition_penalty": 1, "max_codes": _CODES}
    list(stream := chat.stream(messages, greedy=True, max_tokens=_TOKENS, **plain))
    reply: Any = stream.reply

    against, prompt = OWN_CODE if folder else "transformers", given.rows[:, 0]
    with reporting_failure_of(against):
        theirs = OwnCode(files, ours.config, folder) if folder else LibraryParts(files, ours.config)
        heard = theirs.hear(clip)
        seen = theirs.see(image, list(slicing.cut(open_image(image), slicing.max_slices)))
    if isinstance(theirs, OwnCode):
        yield prompt_check([prompt], lambda: [theirs.prompt(_SYSTEM, clip, image, _TEXT)])
    else:
        yield Check("prompt rows", note=reason)
    count = ours.config.hearing.tokens(len(clip))
    yield Check("audio encoder", against, worst_row_error(given.vectors[:count], heard), bound)
    yield Check("vision encoder", against, worst_row_error(given.vectors[count:], seen), bound)

    spoken = prompts.spoken(reply.token_ids.tolist())
    with reporting_failure_of(against):
        ids, places = np.concatenate([prompt, reply.token_ids]), np.flatnonzero(given.rows[:, 1])
        inputs, hidden, scores = theirs.think(ids, places, np.concatenate([heard, seen]))
        said = reply.token_ids[spoken], hidden[len(prompt) :][spoken], reply.codes
        code_scores = theirs.talk(*said) if speaks else None
    yield Check("thinker's logits", against, worst_row_error(np.asarray(_thought(ours.thinker, inputs)), scores), bound)
    if code_scores is not None:
        own = np.asarray(_talked(ours.talker, *said))
        yield Check("talker's logits", against, worst_row_error(own, code_scores), bound)
    if dtype != "float32":
        yield Check("greedy reply", note=NOT_IN_BFLOAT16)
        return
    yield exact_check("greedy tokens", against, reply.token_ids, scores[len(prompt) - 1 : -1].argmax(axis=1))
    if code_scores is not None and len(reply.codes):  # Speech this short may not end yet.
        yield exact_check("greedy codes", against, reply.codes, code_scores[:-1, :-1].argmax(axis=1))


@jax.jit
def _thought(thinker: Thinker, inputs: jax.Array) -> jax.Array:
    return thinker.scores(_read(thinker.backbone, inputs))


@jax.jit
def _talked(talker: Talker, tokens: jax.Array, hidden: jax.Array, codes: jax.Array) -> jax.Array:
    ends = talker.text(jnp.array([talker.config.text_end_row, talker.config.start_row]))
    inputs = jnp.concatenate([talker.condition(tokens, hidden), ends, talker.embed(codes)])
    return talker.scores(_read(talker.backbone, inputs)[len(tokens) + 1 :])


def _read(backbone: PagedTransformer, inputs: jax.Array) -> jax.Array:
    pages, segments = pages_for(len(inputs)), Segments(*jnp.array([[0], [0], [len(inputs)]]))
    return backbone(inputs, backbone.empty_cache(pages), segments, jnp.arange(pages)[None])[0]
