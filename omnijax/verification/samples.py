"""Makes the clip and the picture that `omnijax verify` shows to a model that chats."""

import numpy as np

_CLIP_SAMPLES, _PATCH_PIXELS = 41700, 10


def buzzing_clip(rng: np.random.Generator) -> np.ndarray:
    """Returns 2.6 s at 16 kHz, which have an odd number of frames and span several of an encoder's chunks."""
    time = np.arange(_CLIP_SAMPLES) / 16000
    buzz = ((140 * time + 3 * np.sin(5 * time)) % 1 - 0.5) * np.sin(7 * time)
    return (0.3 * buzz + rng.normal(0, 0.003, len(time))).astype(np.float32)


def patchwork(rng: np.random.Generator, width: int, height: int) -> np.ndarray:
    """Returns a picture of about that size, made of squares in random colours."""
    colours = rng.integers(256, size=(height // _PATCH_PIXELS, width // _PATCH_PIXELS, 3), dtype=np.uint8)
    return colours.repeat(_PATCH_PIXELS, 0).repeat(_PATCH_PIXELS, 1)
