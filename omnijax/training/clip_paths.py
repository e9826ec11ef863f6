"""Finds the clips that a list names."""

import itertools
import os
import unicodedata
from pathlib import Path

from omnijax.errors import InputError

CLIP_SUFFIXES = (
    *(".wav", ".flac", ".mp3", ".ogg", ".opus", ".m4a", ".aac", ".aif", ".aiff", ".caf", ".webm"),
    *(".amr", ".3gp", ".wma", ".oga", ".au", ".sph"),
)


def find_clip(name: str, folder: Path) -> Path:
    """Returns the path of a clip that a list in `folder` names.

    It looks in that folder, in wavs/ and clips/ there as in LJ Speech and Common Voice, and in the working directory.
    """
    # Windows writes backslashes, and macOS stores an accent apart from its letter.
    paths = [os.path.expanduser(spelling) for spelling in (name, name.replace("\\", "/"))]
    spellings = dict.fromkeys([*paths, *(unicodedata.normalize(form, paths[1]) for form in ("NFC", "NFD"))])
    for place, spelling, suffix in itertools.product(
        (folder, folder / "wavs", folder / "clips", Path()), spellings, ("", ".wav")
    ):
        if os.path.isfile(path := place / f"{spelling}{suffix}"):
            return path.absolute()
    raise InputError(f"there is no clip {name!r:.200} in {folder.absolute()}")


def names_clip(cell: str, folder: Path) -> bool:
    """Tells whether a cell of a list in `folder` names a clip: by its extension, or because there is such a file."""
    try:
        return cell.lower().endswith(CLIP_SUFFIXES) or bool(cell and find_clip(cell, folder))
    except InputError:
        return False
