"""Holds a medium whose pixels or samples are decoded only once its vectors are needed."""

import dataclasses
from collections.abc import Callable, Iterator, Sequence

import numpy as np

from omnijax.media.sources import naming


@dataclasses.dataclass(frozen=True, kw_only=True)
class LazyMedium:
    """Implements `Medium` for an encoder whose outputs are its vectors in order, and perhaps some spare ones."""

    name: str
    stage: str
    tokens: int
    digest: bytes
    items: Callable[[], Iterator[np.ndarray]]

    def requests(self) -> Iterator[np.ndarray]:
        """Yields the items of each of the encoder's requests."""
        with naming(self.name):
            yield from self.items()

    def rows(self, outputs: Sequence[np.ndarray]) -> np.ndarray:
        """Joins the encoder's outputs, one for each of `requests`, into [tokens, width]."""
        return np.concatenate([output.reshape(-1, output.shape[-1]) for output in outputs])[: self.tokens]
