"""Defines a row of `omnijax verify`'s table, and the measures by which two results are compared."""

import contextlib
import dataclasses
from collections.abc import Callable, Iterator

import numpy as np

from omnijax.errors import CheckpointError

_COLUMNS = "{:<28}{:<24}{:>8}{:>9}  {}"
HEADING = _COLUMNS.format("Check", "Against", "Error", "Bound", "Result")
NOT_IN_BFLOAT16 = "bfloat16 flips too many near ties"
OWN_CODE = "the checkpoint's code"


@dataclasses.dataclass(frozen=True)
class Check:
    """Holds the result of one comparison. If `error` is None the check was left out, and the note says why."""

    name: str
    against: str = ""
    error: float | None = None
    bound: float = 0
    note: str = ""

    @property
    def failed(self) -> bool:
        """Returns whether the error is above the bound, or is NaN."""
        return self.error is not None and not self.error <= self.bound

    def __str__(self) -> str:
        figures = ("", "") if self.error is None else (f"{x:.1e}" if x else "0" for x in (self.error, self.bound))
        result = "left out" if self.error is None else "FAILED" if self.failed else "ok"
        return _COLUMNS.format(self.name, self.against, *figures, f"{result}: {self.note}" if self.note else result)


def worst_row_error(ours: np.ndarray, theirs: np.ndarray) -> float:
    """Returns the largest relative L2 error of any row. A few of Qwen3's rows are huge, and must not hide others."""
    if ours.shape != theirs.shape:
        return np.inf
    norms = np.linalg.norm(theirs.astype(np.float64), axis=-1)
    return float(np.max(np.linalg.norm(np.asarray(ours, np.float64) - theirs, axis=-1) / np.maximum(norms, 1e-30)))


def peak_error(ours: np.ndarray, theirs: np.ndarray, least_peak: float = 1e-30) -> float:
    """Returns the largest difference, divided by the largest magnitude in `theirs` or by `least_peak` if larger."""
    if ours.shape != theirs.shape:
        return np.inf
    return float(np.abs(ours - theirs).max() / max(np.abs(theirs).max(), least_peak))


def unequal_rows(ours: np.ndarray, theirs: np.ndarray) -> list[int]:
    """Returns the indices of the rows that differ, or that only one of the two arrays has."""
    return [i for i in range(max(len(ours), len(theirs))) if not np.array_equal(ours[i : i + 1], theirs[i : i + 1])]


def exact_check(name: str, against: str, ours: np.ndarray, theirs: np.ndarray) -> Check:
    """Compares two arrays whose rows must be equal."""
    wrong = unequal_rows(ours, theirs)
    return Check(name, against, len(wrong) / len(theirs), note=f"the first to differ is {wrong[0]}" if wrong else "")


def prompt_check(prompts: list[np.ndarray], their_prompts: Callable[[], list[np.ndarray]]) -> Check:
    """Compares our prompts with those that the checkpoint's processor builds."""
    try:
        theirs = their_prompts()
    except Exception as error:  # All the rest can be compared without it.
        return Check("prompt rows", note=f"the checkpoint's processor does not run: {_one_line(error)}")
    unequal = [row for pair in zip(prompts, theirs, strict=True) for row in unequal_rows(*pair)]
    total = sum(map(len, prompts))
    note = f"row {unequal[0]} is the first to differ" if unequal else f"{total} equal"
    return Check("prompt rows", OWN_CODE, len(unequal) / total, 0, note)


@contextlib.contextmanager
def reporting_failure_of(what: str) -> Iterator[None]:
    """Turns any exception into a `CheckpointError` which says that `what` does not run."""
    try:
        yield
    except Exception as error:  # It is others' code, and may raise anything.
        raise CheckpointError(f"{what} does not run: {_one_line(error)}") from error


def _one_line(error: Exception) -> str:
    return f"{type(error).__name__}: {' '.join(str(error).split())[:300]}"
