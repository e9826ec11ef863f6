"""Cuts a picture into an overview and slices as the authors do. It needs no device."""

import dataclasses
import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from PIL import Image

from omnijax.convert.checkpoint import Checkpoint
from omnijax.errors import InputError
from omnijax.media.images import Pictures, on_white

PREPROCESSOR_FILE = "preprocessor_config.json"
MAX_ASPECT = 200
USUAL_ASPECT = 4
"""No camera's frame is longer than this many times its other side."""

_PATCH_ALIGNMENT = 64


class Cut(NamedTuple):
    """Says how one picture is cut. Sizes are (width, height) in pixels."""

    overview: tuple[int, int]
    columns: int = 0
    rows: int = 0
    slice: tuple[int, int] = (0, 0)

    @property
    def pieces(self) -> int:
        """Returns how many pieces are encoded: the overview and the slices."""
        return 1 + self.columns * self.rows


@dataclasses.dataclass(frozen=True)
class Slicing:
    """Resizes each piece of a picture to about `resolution` squared pixels, in whole patches."""

    resolution: int
    patch: int
    max_slices: int = 9  # in a chat
    numbers_images: bool = True  # likewise

    @classmethod
    def of(cls, files: Checkpoint) -> "Slicing":
        """Returns a model's slicing. What the preprocessor's file lacks comes from config.json, or is as published."""
        settings, config = files.optional_settings(PREPROCESSOR_FILE), files.config
        for key in ("norm_mean", "norm_std"):
            settings.choice(key, [0.5, 0.5, 0.5])
        resolution = config.section("slice_config", optional=True).integer("scale_resolution", default=448)
        patch = config.section("vision_config").integer("patch_size")
        most = settings.integer("max_slice_nums", default=9) if settings.choice("slice_mode", True, False) else 1
        sizes = settings.integer("scale_resolution", default=resolution), settings.choice("patch_size", patch)
        return cls(*sizes, most, settings.choice("use_image_id", True, False))

    def most_patches(self, aspect: float = MAX_ASPECT) -> int:
        """Returns a round number of patches that holds any piece whose sides differ by at most this factor."""
        side = self.resolution / self.patch
        most = max(side / aspect**0.5 + 0.5, 1) * (side * aspect**0.5 + 0.5)
        return math.ceil(most / _PATCH_ALIGNMENT) * _PATCH_ALIGNMENT

    def plan(self, width: int, height: int, max_slices: int) -> Cut:
        """Returns how a picture of this size is cut. Raises `InputError` for one that is too narrow."""
        aspect = min(MAX_ASPECT, self.resolution**2)
        if max(width, height) > aspect * min(width, height):
            size = f"{width} x {height} pixels"
            raise InputError(f"the picture has {size}, and one side may be at most {aspect} times the other")
        overview, wanted = self._fit(width, height), min(math.ceil(width * height / self.resolution**2), max_slices)
        if wanted <= 1:
            return Cut(overview)
        counts = range(max(wanted - 1, 2), min(wanted + 1, max_slices) + 1)
        grids = [(across, count // across) for count in counts for across in range(1, count + 1) if not count % across]
        columns, rows = min(grids, key=lambda grid: abs(math.log(width / height) - math.log(grid[0] / grid[1])))
        return Cut(overview, columns, rows, self._fit(_snap(width, columns) / columns, _snap(height, rows) / rows))

    def cut(self, pictures: Pictures, max_slices: int) -> Iterator[np.ndarray]:
        """Yields each picture's overview and then its slices, row by row, as uint8 [height, width, 3]."""
        overview, columns, rows, (width, height) = self.plan(pictures.width, pictures.height, max_slices)
        for picture in map(on_white, pictures.decode()):
            yield np.asarray(picture.resize(overview, Image.Resampling.BICUBIC))
            if columns:
                whole = np.asarray(picture.resize((width * columns, height * rows), Image.Resampling.BICUBIC))
                yield from (piece for strip in np.split(whole, rows) for piece in np.split(strip, columns, axis=1))

    def _fit(self, width: float, height: float) -> tuple[int, int]:
        fitted = int(self.resolution / math.sqrt(ratio := width / height))
        return _snap(int(fitted * ratio), self.patch), _snap(fitted, self.patch)


def _snap(length: int, step: int) -> int:
    return max(round(length / step), 1) * step
