"""Makes the clip and the picture that `omnijax verify` gives to a model that listens or chats."""

import numpy as np

_PATCH_PIXELS = 10


def buzzing_clip(rng: np.random.Generator, num_samples: int = 41700, rate: int = 16000) -> np.ndarray:
    """Returns a gliding buzz. The default 2.6 s have an odd number of frames, and span several encoder chunks."""
    time = np.arange(num_samples) / rate
    buzz = ((140 * time + 3 * np.sin(5 * time)) % 1 - 0.5) * np.sin(7 * time)
    return (0.3 * buzz + rng.normal(0, 0.003, len(time))).astype(np.float32)


def patchwork(rng: np.random.Generator, width: int, height: int) -> np.ndarray:
    """Returns a picture of about that size, made of squares in random colours."""
    colours = rng.integers(256, size=(height // _PATCH_PIXELS, width // _PATCH_PIXELS, 3), dtype=np.uint8)
    return colours.repeat(_PATCH_PIXELS, 0).repeat(_PATCH_PIXELS, 1)
