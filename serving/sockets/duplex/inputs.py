"""Cuts a call's sound into units, gives each the oldest camera frames, and keeps them until the model takes them."""

import collections
import time
from typing import NamedTuple

import numpy as np

from omnijax.serving import limits

Images = tuple[bytes, ...]

_SAMPLE_BYTES = 4


class Input(NamedTuple):
    """Holds one unit of input."""

    samples: np.ndarray
    images: Images
    is_speech: bool
    force_listen: bool
    arrived: float  # when its last sample did
    number: int | None  # among the units of the client's sound; None for silence of the server's

    @property
    def num_bytes(self) -> int:
        """Returns how much memory it takes."""
        return self.samples.nbytes + sum(map(len, self.images))


class InputBuffer:
    """Holds the units that are `ready` for the model, those that wait to be released, and the remainder after them."""

    def __init__(self, unit_samples: int) -> None:
        self.ready: collections.deque[Input] = collections.deque()
        self._held: list[Input] = []
        self._images: collections.deque[Images] = collections.deque()
        self._unit_bytes, self._remainder = unit_samples * _SAMPLE_BYTES, bytearray()
        self._num_units = self._num_committed = self._image_bytes = 0
        self._is_speech = self._force_listen = False

    @property
    def room_bytes(self) -> int:
        """Returns how much more may wait."""
        units = sum(each.num_bytes for each in (*self.ready, *self._held))
        return limits.CALL_INPUT_BYTES - units - len(self._remainder) - self._image_bytes

    @property
    def next_images(self) -> Images:
        """Returns the frames that the next unit of all will take, if they have come before its sound."""
        return self._images[0] if self._images and not (self.ready or self._held) else ()

    def add(self, samples: np.ndarray, images: Images, is_speech: bool, force_listen: bool) -> None:
        """Takes an append. A unit is speech, or must listen, if any append in it is or must."""
        if images:
            self._images.append(images)
            self._image_bytes += sum(map(len, images))
        self._remainder += samples.astype(np.float32, copy=False).tobytes()
        self._is_speech |= is_speech
        self._force_listen |= force_listen
        while len(self._remainder) >= self._unit_bytes:
            self._cut()
            if self._remainder:
                self._is_speech, self._force_listen = is_speech, force_listen

    def pad(self, beyond: int = 0) -> None:
        """Completes the remainder with silence, if it has more than `beyond` samples."""
        if len(self._remainder) > beyond * _SAMPLE_BYTES:
            self._remainder += bytes(self._unit_bytes - len(self._remainder))
            self._cut()

    def commit(self) -> None:
        """Keeps the units that are held from being cleared."""
        self._num_committed = len(self._held)

    def release(self, *, everything: bool = False) -> None:
        """Makes the committed units ready, or all of them."""
        count = len(self._held) if everything else self._num_committed
        self.ready += self._held[:count]
        self._held, self._num_committed = self._held[count:], 0

    def clear(self) -> None:
        """Drops all that has been neither committed nor released."""
        del self._held[self._num_committed :], self._remainder[:]
        self._images.clear()
        self._image_bytes, self._is_speech, self._force_listen = 0, False, False

    def silence(self) -> Input:
        """Returns a unit in which nobody speaks."""
        samples = np.zeros(self._unit_bytes // _SAMPLE_BYTES, np.float32)
        return Input(samples, (), False, False, time.monotonic(), None)

    def _cut(self) -> None:
        samples = np.frombuffer(self._remainder[: self._unit_bytes], np.float32)
        images = self._images.popleft() if self._images else ()
        del self._remainder[: self._unit_bytes]
        self._image_bytes -= sum(map(len, images))
        self._held.append(
            Input(samples, images, self._is_speech, self._force_listen, time.monotonic(), self._num_units)
        )
        self._num_units, self._is_speech, self._force_listen = self._num_units + 1, False, False
