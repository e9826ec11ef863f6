"""Sizes clips, images and videos as the authors do, and turns them into the encoders' items. It needs no device."""

import dataclasses
import itertools
import math
from collections.abc import Iterator

import numpy as np

from omnijax.chat.medium import LazyMedium
from omnijax.convert.checkpoint import Checkpoint
from omnijax.convert.config_file import ConfigFile
from omnijax.errors import InputError
from omnijax.families.qwen_omni.hearing import CHUNKS_A_CALL, HEARING, HearingConfig, hearing_config
from omnijax.families.qwen_omni.vision import CHANNELS, VISION, VisionConfig, vision_config
from omnijax.media.images import Pictures, open_image
from omnijax.media.sounds import open_sound
from omnijax.media.sources import Source, naming
from omnijax.media.videos import open_video, sound_track

PREPROCESSOR_FILE = "preprocessor_config.json"

_MEAN, _DEVIATION = (0.48145466, 0.4578275, 0.40821073), (0.26862954, 0.26130258, 0.27577711)
_LEAST_IMAGE_CELLS, _MOST_IMAGE_CELLS = 4, 16384
_LEAST_VIDEO_CELLS, _MOST_VIDEO_CELLS, _VIDEO_TOKENS = 128, 768, 115_200  # The first two are for a pair of frames.
_FPS = 2
_MAX_ASPECT = 200


@dataclasses.dataclass(frozen=True, kw_only=True)
class Medium(LazyMedium):
    """Describes a clip, an image or a video whose size is known."""

    grid: tuple[int, int, int] | None = None  # pairs of frames, and rows and columns of cells


class MediaReader:
    """Opens the parts of a conversation. Each method takes the part's name, which its errors then carry."""

    def __init__(self, hearing: HearingConfig, vision: VisionConfig, settings: ConfigFile) -> None:
        self._hearing, self._vision, self._cell_pixels = hearing, vision, vision.cell**2
        size = settings.section("size", optional=True)  # where transformers 5 writes the limits
        least, most = (cells * self._cell_pixels for cells in (_LEAST_IMAGE_CELLS, _MOST_IMAGE_CELLS))
        self._least = settings.integer("min_pixels", default=size.integer("shortest_edge", default=least))
        self._most = settings.integer("max_pixels", default=size.integer("longest_edge", default=most))
        self._mean = _by_channel(settings, "image_mean", _MEAN)
        self._deviation = _by_channel(settings, "image_std", _DEVIATION)

    @classmethod
    def of(cls, files: Checkpoint) -> "MediaReader":
        """Returns a model's reader. Without the preprocessor's file it has the published settings."""
        return cls(
            hearing_config(files.config), vision_config(files.config), files.optional_settings(PREPROCESSOR_FILE)
        )

    def audio(self, source: Source, name: str) -> Medium:
        """Opens a clip: a file, or (samples, sample rate)."""
        config, rate = self._hearing, self._hearing.encoder.mel.sample_rate
        with naming(name):
            sound = open_sound(source)
            if not (tokens := config.tokens(sound.length(rate))):
                raise InputError(f"the audio must last more than {1000 * config.encoder.row_samples / rate:g} ms")

        def items() -> Iterator[np.ndarray]:
            chunks, most = config.items(sound.mono(rate)), CHUNKS_A_CALL[-1]
            return (chunks[start : start + most] for start in range(0, len(chunks), most))

        return Medium(name=name, stage=HEARING, tokens=tokens, digest=b"audio" + sound.digest, items=items)

    def sound_of(self, video: Source, name: str) -> Medium | None:
        """Opens a video's sound track, or returns None if it has none."""
        return None if (data := sound_track(video, name)) is None else self.audio(data, name)

    def image(
        self, source: Source, name: str, *, min_pixels: int | None = None, max_pixels: int | None = None
    ) -> Medium:
        """Opens an image, which is resized to lie between the two limits, and never beyond the model's own."""
        most = min(max_pixels or self._most, self._most)
        with naming(name):
            return self._pictured(open_image(source), name, min(min_pixels or self._least, most), most)

    def video(
        self,
        source: Source,
        name: str,
        *,
        fps: float | None = None,
        min_pixels: int | None = None,
        max_pixels: int | None = None,
        max_tokens: int = _VIDEO_TOKENS,
    ) -> Medium:
        """Opens a video. The frames of a long one shrink, as far as `min_pixels`, so that it takes `max_tokens`."""
        ceiling = min(max_pixels or math.inf, _MOST_VIDEO_CELLS * self._cell_pixels)
        least = min(min_pixels or _LEAST_VIDEO_CELLS * self._cell_pixels, ceiling)
        with naming(name):
            frames = open_video(source, fps or _FPS)
            share = min(max_tokens, _VIDEO_TOKENS) * self._cell_pixels * self._vision.frames / frames.count
            return self._pictured(frames, name, least, min(max(share, int(1.05 * least)), ceiling))

    def _pictured(self, pictures: Pictures, name: str, least: float, most: float) -> Medium:
        config = self._vision
        if max(pictures.height, pictures.width) > _MAX_ASPECT * min(pictures.height, pictures.width):
            size = f"{pictures.width} x {pictures.height} pixels"
            raise InputError(f"the picture has {size}, and one side may be at most {_MAX_ASPECT} times the other")
        rows, columns = fit(pictures.height, pictures.width, config.cell, least, most)
        grid = -(-pictures.count // config.frames), rows, columns

        def items() -> Iterator[np.ndarray]:
            frames = pictures.resized(rows * config.cell, columns * config.cell)
            while pair := list(itertools.islice(frames, config.frames)):
                yield config.items(
                    np.stack(pair + pair[-1:] * (config.frames - len(pair))), self._mean, self._deviation
                )

        digest = f"{grid}".encode() + pictures.digest
        return Medium(name=name, stage=VISION, tokens=math.prod(grid), digest=digest, items=items, grid=grid)


def fit(height: int, width: int, cell: int, least: float, most: float) -> tuple[int, int]:
    """Returns the rows and columns of cells nearest to a picture's size that have from `least` to `most` pixels."""
    rows, columns = (max(round(side / cell), 1) for side in (height, width))
    if rows * columns * cell**2 > most:
        shrink = math.sqrt(height * width / most)
        rows, columns = (max(math.floor(side / shrink / cell), 1) for side in (height, width))
    elif rows * columns * cell**2 < least:
        grow = math.sqrt(least / (height * width))
        rows, columns = (math.ceil(side * grow / cell) for side in (height, width))
    return rows, columns


def _by_channel(settings: ConfigFile, key: str, default: tuple[float, ...]) -> np.ndarray:
    values = settings.get(key, default=list(default))
    if not isinstance(values, list) or len(values) != CHANNELS:
        raise settings.error(f"{key} must be a list of {CHANNELS} numbers")
    return np.array([ConfigFile({key: value}, settings.where).number(key) for value in values], np.float32)
