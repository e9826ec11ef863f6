"""Samples in the form that PyAV takes."""

from typing import Any

import numpy as np

from omnijax.audio.formats import Layout


class Frames:
    """Makes FFmpeg's frames, one following another."""

    def __init__(self, layout: Layout) -> None:
        self._layout, self.samples = layout, 0

    def next(self, pcm: np.ndarray) -> Any:
        import av

        frame = av.AudioFrame.from_ndarray(np.array(pcm, order="C").reshape(1, -1), "s16", layout_name(self._layout))
        frame.sample_rate, frame.pts = self._layout.sample_rate, self.samples
        self.samples += len(pcm)
        return frame


def layout_name(layout: Layout) -> str:
    return "mono" if layout.channels == 1 else "stereo"
