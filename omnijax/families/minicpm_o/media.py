"""Sizes clips, images and videos as the authors do, and turns them into the encoders' items. It needs no device."""

import dataclasses
from collections.abc import Iterator, Sequence

import numpy as np

from omnijax.chat.medium import LazyMedium
from omnijax.errors import InputError
from omnijax.families.minicpm_o.hearing import HEARING, HearingConfig
from omnijax.families.minicpm_o.slicing import Cut, Slicing
from omnijax.families.minicpm_o.vision import VISION, VisionConfig
from omnijax.media.images import Pictures, open_image
from omnijax.media.sounds import Sound, open_sound
from omnijax.media.sources import Source, digest_of, naming
from omnijax.media.videos import open_video


@dataclasses.dataclass(frozen=True, kw_only=True)
class Heard(LazyMedium):
    """Describes one clip, or several that are encoded end to end."""

    sounds: tuple[Sound, ...]


@dataclasses.dataclass(frozen=True, kw_only=True)
class Seen(LazyMedium):
    """Describes an image or a video. Its vectors are those of each picture's overview and then of its slices."""

    pictures: int
    cut: Cut
    config: VisionConfig

    def rows(self, outputs: Sequence[np.ndarray]) -> np.ndarray:
        return np.concatenate([self.config.vectors(output) for output in outputs])


class MediaReader:
    """Opens the parts of a conversation. Each method takes the part's name, which its errors then carry."""

    def __init__(self, hearing: HearingConfig, vision: VisionConfig, slicing: Slicing) -> None:
        self._hearing, self._vision, self.slicing = hearing, vision, slicing
        self._rate = hearing.encoder.mel.sample_rate

    def audio(self, source: Source, name: str) -> Heard:
        """Opens a clip: a file, or (samples, sample rate)."""
        with naming(name):
            if not (clip := self._heard((open_sound(source),), name)).tokens:
                least_ms = 1000 * (self._hearing.pooled - 1) * self._hearing.encoder.row_samples / self._rate
                raise InputError(f"the audio must last more than {least_ms:g} ms")
        return clip

    def joined(self, clips: Sequence[Heard]) -> Heard:
        """Returns the clips of one message as one, with as many vectors as they have between them."""
        return self._heard(tuple(sound for clip in clips for sound in clip.sounds), clips[0].name)

    def image(self, source: Source, name: str, max_slices: int) -> Seen:
        """Opens an image, which is seen whole and, if it is large, in up to `max_slices` slices."""
        with naming(name):
            return self._seen(open_image(source), name, max_slices)

    def video(self, source: Source, name: str, fps: float) -> Seen:
        """Opens a video, whose frames are not sliced."""
        with naming(name):
            return self._seen(open_video(source, fps), name, 1)

    def _heard(self, sounds: tuple[Sound, ...], name: str) -> Heard:
        config = self._hearing
        tokens = sum(config.tokens(sound.length(self._rate)) for sound in sounds)

        def items() -> Iterator[np.ndarray]:
            samples = np.concatenate([sound.mono(self._rate) for sound in sounds])
            # Each clip's count is rounded up a little, so several may need some silence after them.
            least = (tokens * config.pooled - 1) * config.encoder.row_samples + 1
            return config.requests(np.pad(samples, (0, max(least - len(samples), 0))))

        digest = b"audio" + digest_of(b"".join(sound.digest for sound in sounds))
        return Heard(name=name, stage=HEARING, tokens=tokens, digest=digest, items=items, sounds=sounds)

    def _seen(self, pictures: Pictures, name: str, max_slices: int) -> Seen:
        cut = self.slicing.plan(pictures.width, pictures.height, max_slices)
        return Seen(
            name=name,
            stage=VISION,
            tokens=pictures.count * cut.pieces * self._vision.queries,
            digest=f"{cut}".encode() + pictures.digest,
            items=lambda: map(self._vision.request, self.slicing.cut(pictures, max_slices)),
            pictures=pictures.count,
            cut=cut,
            config=self._vision,
        )
