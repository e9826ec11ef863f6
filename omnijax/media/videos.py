"""Opens a video by its content, and takes frames from it at an even pace, whatever its own frame rate does."""

import contextlib
import functools
import io
from collections.abc import Iterator
from typing import Any

import numpy as np
from PIL import Image

from omnijax.errors import InputError
from omnijax.media import sources
from omnijax.media.images import Pictures, from_array
from omnijax.media.sources import Source, check_pixels, digest_of, is_file, read_file

# Plain containers only. A playlist could make FFmpeg open other files or addresses.
_CONTAINERS = "mov,matroska,avi,flv,mpeg,mpegts,asf,ogg,gif"
_LEAST_FRAMES, MAX_TAKEN_FRAMES = 4, 768
_CLOCK_ERROR_S = 0.002  # Many containers round a frame's time to a millisecond.


def open_video(source: Source, fps: float) -> Pictures:
    """Opens a file to take an even number of frames, about `fps` a second. Frames in an array are all taken."""
    if not is_file(source):
        rule = "a video must be uint8 [frames, height, width, 3]"
        frames = np.asarray(source)
        if frames.ndim != 4:
            raise InputError(f"{rule}, not {frames.dtype} {list(frames.shape)}")
        if len(frames) > MAX_TAKEN_FRAMES:
            raise InputError(f"the video has {len(frames):,} frames, and may have {MAX_TAKEN_FRAMES}")
        return from_array(frames, sources.MAX_FRAME_PIXELS, rule)
    data = read_file(source)
    with _opened(data) as (container, stream):
        chosen = _choose(*_times(container, stream), fps)
        stretch = min(max(float(stream.sample_aspect_ratio or 1), 1 / 4), 4)
    with _opened(data) as (container, stream):  # Only a decoded frame tells how the camera was held.
        if (first := next(_frames(container, stream), None)) is None:
            raise InputError("no frame of the video can be decoded")
        sides = first.height, max(round(first.width * stretch), 1)
        height, width = sides[::-1] if _quarter_turns(first) % 2 else sides
    digest = digest_of(data) + digest_of(chosen)
    return Pictures(len(chosen), height, width, digest, functools.partial(_decode, data, chosen))


def has_sound(data: bytes) -> bool:
    """Tells whether a video file has a sound track."""
    with _opened(data) as (container, _):
        return bool(container.streams.audio)


def sound_track(video: Source, name: str) -> bytes | None:
    """Returns a video's file if it has a sound track, and otherwise None. Errors carry the video's `name`."""
    with sources.naming(name):
        return data if is_file(video) and has_sound(data := read_file(video)) else None


@contextlib.contextmanager
def _opened(data: bytes) -> Iterator[tuple[Any, Any]]:
    """Yields a file's container and its video stream, after checking the sizes that its header states."""
    import av

    limit = {"max_pixels": str(sources.MAX_FRAME_PIXELS)}  # A stream's frames may grow on the way.
    options = {"format_whitelist": _CONTAINERS, "protocol_whitelist": "none", **limit}
    # PyAV 18, the last for Python 3.11, otherwise refuses a file whose tags are not UTF-8.
    lenient: dict[str, Any] = {"metadata_errors": "ignore"} if int(av.__version__.split(".")[0]) < 19 else {}
    try:
        with av.open(io.BytesIO(data), "r", options=options, **lenient) as container:
            cover = av.stream.Disposition.attached_pic
            stream = next((each for each in container.streams.video if not each.disposition & cover), None)
            if stream is None or stream.codec_context is None:
                raise InputError("the file holds no video that can be decoded")
            decoder: Any = stream.codec_context
            if not decoder.width * decoder.height:  # FFmpeg forgets a size that is over its limit.
                raise InputError(f"the video is damaged, or its frames have over {sources.MAX_FRAME_PIXELS:,} pixels")
            check_pixels(decoder.height, decoder.width, sources.MAX_FRAME_PIXELS, "each frame")
            decoder.options = limit
            yield container, stream
    except InputError:
        raise
    except (av.FFmpegError, ValueError, IndexError):
        raise InputError("the file is damaged or is no video; mp4, mov, webm, mkv, avi and gif work") from None


def _times(container: Any, stream: Any) -> tuple[np.ndarray, float]:
    """Returns when each frame is shown and how long the video lasts, from its packets, which are not decoded."""
    width, height = stream.codec_context.width, stream.codec_context.height
    most = min(sources.MAX_VIDEO_FRAMES, sources.MAX_VIDEO_PIXELS // (width * height))
    shown: list[tuple[int | None, int]] = []
    for packet in container.demux(stream):
        if packet.size and not packet.is_discard:
            shown.append((packet.pts, packet.duration or 0))
            if len(shown) > most:
                raise InputError(f"a video of {width} x {height} pixels may have {most:,} frames")
    if len(shown) < 2:
        raise InputError("a video must have at least 2 frames; send a single one as an image")
    if any(start is None for start, _ in shown):
        times, last_s = np.arange(len(shown)) / float(stream.average_rate or stream.guessed_rate or 25), 0.0
    else:
        times, lengths = np.array(sorted(shown), np.float64).T * float(stream.time_base)
        times, last_s = times - times[0], lengths[-1]
    seconds = times[-1] + (last_s or times[-1] / (len(times) - 1))
    if seconds > sources.MAX_VIDEO_SECONDS + 1:
        raise InputError(f"the video lasts {seconds:,.0f} s, and may last {sources.MAX_VIDEO_SECONDS} s")
    return times, seconds


def _choose(times: np.ndarray, seconds: float, fps: float) -> np.ndarray:
    """Returns the numbers of the frames to take, from the first to the last."""
    count, usual_s = len(times), times[-1] / (len(times) - 1)
    is_steady = np.abs(np.append(times, seconds) - usual_s * np.arange(count + 1)).max() <= usual_s / 2
    seconds = count * usual_s if is_steady else seconds
    wanted = min(max((seconds + _CLOCK_ERROR_S) * fps, _LEAST_FRAMES), MAX_TAKEN_FRAMES)
    if is_steady:
        return np.linspace(0, count - 1, int(min(wanted, count)) // 2 * 2).round().astype(int)
    # A frame that stays on the screen, as in a recording of one, is taken for as long as it does.
    return np.searchsorted(times, np.linspace(0, seconds, int(wanted) // 2 * 2), side="right") - 1


def _frames(container: Any, stream: Any) -> Iterator[Any]:
    """Yields a stream's frames. A packet that does not decode is skipped, as in players."""
    import av

    for packet in container.demux(stream):
        with contextlib.suppress(av.InvalidDataError):
            yield from packet.decode()


def _decode(data: bytes, chosen: np.ndarray) -> Iterator[Image.Image]:
    """Yields the chosen frames. If the video ends early, its last frame stands for the rest."""
    with _opened(data) as (container, stream):
        frames, reached = enumerate(_frames(container, stream)), (-1, None)
        for number in chosen:
            while reached[0] < number:
                reached = next(frames, (number, reached[1]))
            frame: Any = reached[1]
            has_alpha = frame.format.has_palette or any(part.is_alpha for part in frame.format.components)
            picture = Image.fromarray(frame.to_ndarray(format="rgba" if has_alpha else "rgb24"))
            yield picture.rotate(90 * _quarter_turns(frame), expand=True)


def _quarter_turns(frame: Any) -> int:
    """Returns how far anticlockwise a player turns the frame."""
    return round(frame.rotation / 90) % 4
