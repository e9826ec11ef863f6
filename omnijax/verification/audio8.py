"""Compares an Audio8 talker with PyTorch, for `omnijax verify`."""

import gc
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import jax
import numpy as np

from omnijax.api.loading import load_talker
from omnijax.convert.checkpoint import Checkpoint
from omnijax.families.audio8.model import Audio8Talker
from omnijax.families.audio8.prompts import Audio8Prompts
from omnijax.text.tokenizer import open_tokenizer
from omnijax.verification import audio8_pytorch, ours
from omnijax.verification.checks import (
    OWN_CODE,
    Check,
    prompt_check,
    reporting_failure_of,
    unequal_rows,
    worst_row_error,
)

_QWEN2 = "transformers' Qwen2"
_FRAMES, _REFERENCE_FRAMES = 16, 24


def talker_checks(
    model: str,
    files: Checkpoint,
    abstract: Audio8Talker,
    folder: Path | None,
    skip_reason: str,
    dtype: str,
    bound: float,
) -> Iterator[Check]:
    """Yields the talker's checks. With no `folder` of code, both stacks are compared with transformers' Qwen2."""
    config, rng = abstract.config, np.random.default_rng(0)
    reference, frames = (
        rng.integers(config.codebook_size, size=(count, config.num_codebooks), dtype=np.int32)
        for count in (_REFERENCE_FRAMES, _FRAMES)
    )
    cases = [("The ferry leaves at 9, if the fog lifts.", None, None), ("Is it  far? 不远。", reference, "It is late.")]
    builder = Audio8Prompts(abstract, open_tokenizer(files.tokenizer_file()))
    prompts = [builder.build(text, [codes], {"ref_text": said}).rows for text, codes, said in cases]
    rows = np.vstack([prompts[-1], builder.frame_rows(frames)])

    if folder:
        yield prompt_check(prompts, lambda: [audio8_pytorch.prompt_rows(folder, config, *case) for case in cases])
    else:
        yield Check("prompt rows", note=skip_reason)
    against, greedy = OWN_CODE if folder else _QWEN2, None
    with reporting_failure_of(against):
        if folder:
            states, greedy = audio8_pytorch.own_talker(folder, files, rows, prompts, _FRAMES)
        else:
            states = audio8_pytorch.qwen2_backbone(files, config, rows)
    hidden = states[-1][-_FRAMES - 1 : -1]
    with reporting_failure_of(_QWEN2):
        logits = audio8_pytorch.qwen2_logits(files, config, hidden, frames)
    gc.collect()

    talker = load_talker(model, dtype)
    loaded: Any = talker.model
    yield from ours.backbone_checks(loaded, rows, states, against, bound)
    names = "first code and stop logits", "depth block and logits"
    for name, mine, theirs in zip(names, _forced_logits(loaded, hidden, frames), logits, strict=True):
        yield Check(name, _QWEN2, worst_row_error(np.asarray(mine), theirs), bound)
    if greedy is None:
        yield Check("greedy frames", note=skip_reason)
        return
    results = []
    for (text, codes, said), prompt, theirs in zip(cases, prompts, greedy, strict=True):
        drawn = talker.generate(text, codes, ref_text=said, greedy=True, max_frames=_FRAMES).frames
        results.append(_greedy_gap(loaded, np.vstack([prompt, builder.frame_rows(theirs)]), drawn, theirs))
    yield Check("greedy frames", against, max(gap for gap, _ in results), bound, "; ".join(note for _, note in results))


@jax.jit
def _forced_logits(model: Audio8Talker, hidden: jax.Array, frames: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Returns the logits of the first code and of the later ones, teacher-forced with each frame's codes."""
    return model.first_logits(hidden), model.run_depth(hidden, frames[:, 0], lambda k, _: frames[:, k + 1])[1]


def _greedy_gap(model: Audio8Talker, rows: np.ndarray, mine: np.ndarray, theirs: np.ndarray) -> tuple[float, str]:
    """Returns how far their choice's logit lies below ours where the frames first part, over the largest, and a note.

    `rows` is the prompt followed by their frames.
    """
    if not (unequal := unequal_rows(mine, theirs)):
        return 0, f"{len(theirs)} equal"
    index, end = unequal[0], np.full((1, model.num_codebooks), model.codebook_size)
    my_frame, their_frame = (np.vstack([frames, end])[index] for frames in (mine, theirs))
    k, hidden = unequal_rows(my_frame, their_frame)[0], ours.hidden_states(model, rows)[index - len(theirs) - 1]
    first, later = _forced_logits(model, hidden[None], my_frame[None] % model.codebook_size)
    logits = np.asarray(later[0, k - 1] if k else first[0])
    gap = abs(logits[my_frame[k]] - logits[their_frame[k]])
    return float(gap / max(np.abs(logits).max(), 1)), f"frame {index} parts at code {k}"
