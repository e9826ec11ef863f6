"""Compares any speech talker with PyTorch, through the research calls. What a family adds is a `TheirTalker`."""

import abc
import functools
import gc
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from omnijax.api import Talker, inspecting
from omnijax.convert.checkpoint import Checkpoint
from omnijax.models.forcing import Forced
from omnijax.options import Options
from omnijax.speech.prompt import Layout, PromptBuilder
from omnijax.verification.checks import (
    OWN_CODE,
    Check,
    prompt_check,
    reporting_failure_of,
    unequal_rows,
    worst_row_error,
)

_FRAMES, _REFERENCE_FRAMES = 16, 24
_TEXTS = "The ferry leaves at 9, if the fog lifts.", "Is it  far? 不远。We can walk there and back before it is dark."
_FIELDS = {"language": "English", "instructions": "Speak calmly.", "ambient_sound": "Rain.", "duration_frames": 40}


class Case(NamedTuple):
    """Holds one request, for which both sides build a prompt and speak."""

    text: str
    references: list[np.ndarray]
    options: Options


class Scores(NamedTuple):
    """Holds some of PyTorch's logits for given rows. Without `theirs`, they need the checkpoint's code."""

    name: str
    against: str = ""
    theirs: np.ndarray | None = None
    ours: Callable[[Forced], Any] = lambda forced: forced.logits
    error: Callable[[np.ndarray, np.ndarray], float] = worst_row_error


class TheirTalker(abc.ABC):
    """Runs a checkpoint in PyTorch: through the code in `folder`, or else through the layers that transformers has."""

    stock: str  # names those layers

    def __init__(self, files: Checkpoint, config: Any, folder: Path | None, codec_folder: Path | None) -> None:
        self.files, self.config, self.codec_folder = files, config, codec_folder
        self.folder: Any = folder  # If it is None, only `states` and `scores` are called.
        self.against = OWN_CODE if folder else self.stock

    @classmethod
    def lacks_code(cls, files: Checkpoint) -> str:
        """Returns why the authors' code cannot be found, or "" if it can."""
        return "" if has_own_code(files) else "the talker has no PyTorch code of its own"

    @abc.abstractmethod
    def prompt_rows(self, case: Case) -> np.ndarray:
        """Returns the prompt that the authors' code builds."""

    @abc.abstractmethod
    def states(self, rows: np.ndarray) -> list[np.ndarray]:
        """Returns the input of each of the backbone's layers, and then the output of its final norm."""

    @abc.abstractmethod
    def scores(self, hidden: np.ndarray, rows: np.ndarray) -> list[Scores]:
        """Scores rows of speech, each from its line of the backbone's output."""

    @abc.abstractmethod
    def greedy(self, case: Case, prompt: np.ndarray, most: int) -> np.ndarray:
        """Returns up to `most` frames that the authors' code draws greedily, with no repetition penalty."""


def has_own_code(files: Checkpoint) -> bool:
    """Tells whether a checkpoint's config names a model class that transformers can find."""
    named = str(files.config.section("auto_map", optional=True).get("AutoModel", default=""))
    return "--" in named or f"{named.rpartition('.')[0]}.py" in files.files


def talker_checks(
    open_theirs: Callable[[], TheirTalker],
    load_ours: Callable[[], Talker],
    prompts: PromptBuilder,
    skip_reason: str,
    bound: float,
) -> Iterator[Check]:
    """Yields a talker's checks in the order of the computation. PyTorch's model has gone before ours is loaded."""
    theirs, rng = open_theirs(), np.random.default_rng(0)
    reference, frames = (
        rng.integers(theirs.config.codebook_size, size=(count, theirs.config.num_codebooks), dtype=np.int32)
        for count in (_REFERENCE_FRAMES, _FRAMES)
    )
    cases = _cases(prompts, reference)
    built = [prompts.build(*case) for case in cases]
    if theirs.folder:
        yield prompt_check([prompt.rows for prompt in built], functools.partial(list, map(theirs.prompt_rows, cases)))
    else:
        yield Check("prompt rows", note=skip_reason)

    layout, against = prompts.lay_out(built[-1], frames, as_drawn=True), theirs.against
    rows, start = layout.rows[: layout.places.max() + 1], len(built[-1].rows)
    most = _FRAMES + int(np.ptp(layout.places[0]))  # so that as many rows are whole where codebooks are delayed
    with reporting_failure_of(against):
        states = theirs.states(rows)
        scores = theirs.scores(hidden := states[-1][start - 1 : -1], rows[start:])
        greedy = theirs.folder and [theirs.greedy(case, x.rows, most) for case, x in zip(cases, built, strict=True)]
    del theirs
    gc.collect()

    talker, (text, references, options) = load_ours(), cases[-1]
    yield from _layer_checks(talker, rows, states, against, bound)
    whole = talker.hidden_states(text, frames, references, **options)[-1]
    yield Check("whole backbone", against, worst_row_error(whole, states[-1]), bound)
    forced = inspecting.forced(talker.model, hidden, rows[start:], with_text=True)
    for each in scores:
        if each.theirs is None:
            yield Check(each.name, note=skip_reason)
        else:
            yield Check(each.name, each.against, each.error(each.ours(forced), each.theirs), bound)
    if greedy:
        gaps, notes = zip(*(greedy_gap(talker, *each, most) for each in zip(cases, greedy, strict=True)), strict=True)
        yield Check("greedy frames", against, float(np.max(gaps)), bound, "; ".join(notes))
    else:
        yield Check("greedy frames", note=skip_reason)


def _cases(prompts: PromptBuilder, reference: np.ndarray) -> list[Case]:
    """Returns the plainest request that a talker takes, and one with a reference and fields."""
    least: Any = {name: _FIELDS[name] for name in prompts.needs}
    most: Any = {name: value for name, value in _FIELDS.items() if name in prompts.takes - {"ambient_sound"}}
    if prompts.needs_transcript:
        most["ref_text"] = "It is late."
    return [Case(_TEXTS[0], [], least), Case(_TEXTS[1], [reference] if prompts.speakers else [], least | most)]


def _layer_checks(
    talker: Talker, rows: np.ndarray, states: list[np.ndarray], against: str, bound: float
) -> Iterator[Check]:
    """Gives each layer PyTorch's input to it, so that one layer's error is not charged to the next."""
    yield Check("embedding", against, worst_row_error(inspecting.embedded(talker.model, rows), states[0]), bound)
    for index, x in enumerate(states[:-1]):
        [output] = inspecting.layer_outputs(talker.model.backbone, x, range(index, index + 1))
        name = f"layer {index}" + " and final norm" * (index == len(states) - 2)
        yield Check(name, against, worst_row_error(output, states[index + 1]), bound)


def greedy_gap(talker: Talker, case: Case, theirs: np.ndarray, most: int) -> tuple[float, str]:
    """Generates greedily, and returns the gap at the first choice that differs from `theirs`, with a note.

    The gap is how far the two choices' logits lie apart, over the largest logit. It is 0 if the frames are equal.
    """
    text, references, options = case
    mine = talker.generate(text, references, **options | Options(greedy=True, repetition_penalty=1, max_frames=most))
    if np.array_equal(mine.frames, theirs):
        return 0, f"{len(theirs)} equal"
    my_rows, their_rows = (
        _as_far_as_drawn(talker.layout_of(text, frames, references, **options), most)
        for frames in (mine.frames, theirs)
    )
    if not (unequal := unequal_rows(my_rows, their_rows)):
        return 0, f"{_FRAMES} equal"
    row = min(unequal[0], len(my_rows) - 1, len(their_rows) - 1)
    choices = np.stack([my_rows[row], their_rows[row]])
    *_, hidden = inspecting.hidden_states(talker.model, my_rows[:row])
    forced: Any = inspecting.forced(talker.model, hidden[[-1, -1]], choices, with_text=True)
    column = int(np.argmax(choices[0] != choices[1]))
    if column:
        logits, chosen, where = forced.logits[0, column - 1], choices[:, column], f"code {column - 1}"
    else:
        logits, chosen, where = forced.text_logits[0], forced.text_choice, "its text id"
    gap = np.ptp(logits[chosen]) / max(np.abs(logits[np.isfinite(logits)]).max(), 1)
    return float(gap), f"row {row} parts at {where}"


def _as_far_as_drawn(layout: Layout, most: int) -> np.ndarray:
    """Returns a layout's rows, without those that a cap of `most` frames has cut short."""
    return layout.rows[: layout.places[-1, 0] + 1] if len(layout.places) >= most else layout.rows
