"""Makes image and video files as cameras and programs write them."""

import io
from fractions import Fraction

import av
import numpy as np
from PIL import Image


def image_file(image, kind, **options):
    file = io.BytesIO()
    (Image.fromarray(image) if isinstance(image, np.ndarray) else image).save(file, kind, **options)
    return file.getvalue()


def video_file(frames, times_ms, *, kind="mp4", codec="libx264", rotation=0, sound=None, stretch=1):
    """Shows uint8 frames from the given times on. `sound` is float32 samples at 16 kHz."""
    file, usual = io.BytesIO(), Fraction(1000, int(np.diff(times_ms).min()) if len(frames) > 1 else 40)
    with av.open(file, "w", kind) as container:
        stream = container.add_stream(codec, rate=usual, options={"lossless": "1"} if "vp9" in codec else {})
        stream.codec_context.height, stream.codec_context.width = frames[0].shape[:2]
        stream.codec_context.time_base = Fraction(1, 1000)
        stream.codec_context.sample_aspect_ratio = Fraction(stretch)
        if rotation:
            stream.set_display_rotation(rotation)
        track = None if sound is None else container.add_stream("aac", rate=16000, layout="mono")
        for pixels, time in zip(frames, times_ms, strict=True):
            frame = av.VideoFrame.from_ndarray(np.ascontiguousarray(pixels), "rgb24")
            frame.pts, frame.time_base = int(time), Fraction(1, 1000)
            container.mux(stream.encode(frame))
        container.mux(stream.encode(None))
        if track:
            frame = av.AudioFrame.from_ndarray(sound[None], "fltp", "mono")
            frame.sample_rate = 16000
            container.mux([*track.encode(frame), *track.encode(None)])
    return file.getvalue()


def greys(count, size=(32, 48)):
    """Frames whose brightness is four times their number."""
    return [np.full((*size, 3), 4 * number % 256, np.uint8) for number in range(count)]
