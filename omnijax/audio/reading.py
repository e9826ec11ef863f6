"""Decodes a clip by its content, whatever its file is called, and prepares it for a codec."""

import contextlib
import contextvars
import io
import itertools
import re
from collections.abc import Callable, Iterator
from typing import IO, Any, NamedTuple

import numpy as np

from omnijax.audio.mixing import remix
from omnijax.audio.resampling import REFERENCE_FILTER, resample
from omnijax.audio.wav_header import normalize_header
from omnijax.errors import InputError

MAX_CLIP_SECONDS = 300
MAX_CLIP_SAMPLES = 64_000_000  # over all channels: those 300 s at 96 kHz in stereo
MAX_CHANNEL_SAMPLES = 96_000 * MAX_CLIP_SECONDS
CLIP_RATES = range(1000, 384_001)

before_long_clip = contextvars.ContextVar[Callable[[], None] | None]("before_long_clip", default=None)
"""Holds what `decode_clip` calls once a clip turns out to be long. A server waits there until it has the memory."""

_SHORT_CLIP_SECONDS, _SHORT_CLIP_SAMPLES = 30, 3_000_000
_SILENT_PEAK = 10 ** (-60 / 20)
_MAX_PARTS = 1000  # of a clip whose rate or channels change
_OGG_PAGE = re.compile(rb"OggS\0(?P<first>\x02\0{8})?")
_OGG_HEADER_BYTES, _SEARCH_BYTES = 27, 1 << 20

# Plain containers only. A playlist could make FFmpeg open other files or addresses.
_CONTAINERS = ",".join(
    [
        "wav,w64,aiff,caf,au,nistsphere,flac,wv,ape,tta,mp3,aac,ogg",
        "amr,asf,dss,qcp",  # from phones and dictaphones
        "mov,matroska,avi,flv,mpeg,mpegts,ac3,eac3,dts",  # from films
    ]
)


class _Part(NamedTuple):
    """Holds a run of a clip's frames, each [channels, samples], with one rate and one channel count."""

    rate: int
    channels: int
    frames: list[np.ndarray]


class OpenedClip(NamedTuple):
    """Holds a file's frames, and what it states about its clock."""

    frames: Iterator[Any]
    start_s: float  # when the earliest of its streams begins, a film's picture included
    seconds: float  # 0 if they are not stated
    may_jump: bool  # whether the format lets its clock be set anew, as in a broadcast


def decode_clip(data: bytes) -> tuple[np.ndarray, int]:
    """Decodes an audio file's bytes. Returns float32 [channels, samples] and the sample rate.

    If the rate or the channels change, as in files joined end to end, the clip gets the highest rate, and stereo.
    """
    if not data:
        raise InputError("the reference audio is empty", "ref_audio")
    first, *later = [data[start:end] for start, end in ogg_links(io.BytesIO(data))] or [normalize_header(data)]
    with opened_clip(io.BytesIO(first)) as opened:
        return _joined(_parts(itertools.chain(opened.frames, *map(_frames_of, later))))


@contextlib.contextmanager
def opened_clip(file: IO[bytes]) -> Iterator[OpenedClip]:
    """Opens a seekable audio file, which must be at its start."""
    import av

    big_endian = file.read(4) == b"RIFX"
    file.seek(0)
    # FFmpeg searches 16-bit PCM for a compressed stream in disguise. Unchecked, that costs ten times the decoding.
    options = {"format_whitelist": _CONTAINERS, "protocol_whitelist": "none", "max_probe_packets": "1"}
    # PyAV 18, the last for Python 3.11, otherwise refuses a file whose tags are not UTF-8.
    lenient: dict[str, Any] = {"metadata_errors": "ignore"} if int(av.__version__.split(".")[0]) < 19 else {}
    try:
        with av.open(file, "r", options=options, **lenient) as container:
            yield OpenedClip(
                _readable_frames(container, big_endian=big_endian),
                (container.start_time or 0) / av.time_base,
                (container.duration or 0) / av.time_base,
                bool(container.format.flags & av.format.Flags.ts_discont.value),
            )
    except InputError:
        raise
    except (av.FFmpegError, ValueError, IndexError):
        raise InputError(
            "the reference is damaged or is not audio; wav, mp3, flac, ogg, m4a, webm, amr and wma work", "ref_audio"
        ) from None


def to_float(samples: np.ndarray) -> np.ndarray:
    """Returns integer or float samples as float32, with full scale at 1."""
    if samples.dtype.kind == "f":
        return samples.astype(np.float32, copy=False)
    scale = np.float32(2.0 ** (1 - 8 * samples.dtype.itemsize))
    return samples.astype(np.float32) * scale - np.float32(samples.dtype.kind == "u")


def check_clip(audio: np.ndarray, rate: int, least_s: float, *, may_be_silent: bool = False) -> None:
    """Raises unless a clip [channels, samples] is valid, lasts `least_s` or more, and is loud enough to be a voice."""
    _check_samples(audio, rate)
    if (seconds := audio.shape[1] / rate) < least_s:
        raise InputError(
            f"the reference is too short: {seconds:.2f} s, and at least {least_s:g} s is needed; 10 to 20 s works best",
            "ref_audio",
        )
    if not may_be_silent and np.ptp(audio, axis=1).max() < 2 * _SILENT_PEAK:
        raise InputError("the reference is silent; check the microphone, and use 10 to 20 s of speech", "ref_audio")


def prepare_reference(audio: np.ndarray, rate: int, target_rate: int, channels: int, *, level: bool) -> np.ndarray:
    """Returns a clip [channels, samples] at a codec's rate and channel count.

    With `level`, the clip is also moved up to 3 dB towards -20 dBFS.
    """
    _check_samples(audio, rate)
    audio = remix(audio, channels) if len(audio) > channels else audio
    audio = remix(resample(audio, rate, target_rate, REFERENCE_FILTER), channels)
    if level and audio.size:
        decibels = 10 * np.log10(np.mean(np.square(audio, dtype=np.float64)) + 1e-9)
        audio = audio * np.float32(10 ** (np.clip(-20 - decibels, -3, 3) / 20))
    return audio


def ogg_links(file: IO[bytes]) -> list[tuple[int, int]]:
    """Returns the first and end byte of each Ogg file that was joined into this one, or none if it is not Ogg.

    They are read one by one, since FFmpeg stops where their channels change.
    """
    file.seek(0)
    if file.read(4) != b"OggS":
        return []
    starts, was_first, size = [0], True, file.seek(0, io.SEEK_END)
    for start, is_first in _ogg_pages(file, size):  # A file with several streams begins with a first page for each.
        if is_first and not was_first:
            starts.append(start)
        if len(starts) > _MAX_PARTS:
            raise InputError(f"the reference is joined from over {_MAX_PARTS} files; save it as one", "ref_audio")
        was_first = is_first
    return list(itertools.pairwise([*starts, size]))


def _ogg_pages(file: IO[bytes], size: int) -> Iterator[tuple[int, bool]]:
    """Yields where each page begins, and whether it is the first of a stream."""
    for offset in range(0, size, _SEARCH_BYTES):
        file.seek(offset)
        for page in _OGG_PAGE.finditer(file.read(_SEARCH_BYTES + _OGG_HEADER_BYTES)):
            if page.start() < _SEARCH_BYTES:
                yield offset + page.start(), bool(page["first"])


def _frames_of(data: bytes) -> Iterator[Any]:
    with opened_clip(io.BytesIO(data)) as opened:
        yield from opened.frames


def _parts(frames: Iterator[Any]) -> list[_Part]:
    """Gathers a clip's frames, and raises as soon as the clip that they would make is too long."""
    parts: list[_Part] = []
    rate, channels, samples, on_long = 1, 1, 0.0, before_long_clip.get()  # The first three describe that clip.
    for frame in frames:
        if not parts or parts[-1][:2] != (frame.sample_rate, frame.layout.nb_channels):
            _check_rate(frame.sample_rate)
            if len(parts) == _MAX_PARTS:
                raise InputError("the reference is damaged: its rate or channels keep changing", "ref_audio")
            parts.append(_Part(frame.sample_rate, frame.layout.nb_channels, []))
            samples *= max(frame.sample_rate / rate, 1)
            rate, channels = max(rate, frame.sample_rate), max(channels, frame.layout.nb_channels)
        samples += frame.samples * rate / frame.sample_rate
        _check_length(channels, round(samples), rate)
        if on_long and samples > min(_SHORT_CLIP_SECONDS * rate, _SHORT_CLIP_SAMPLES / channels):
            on_long()
            on_long = None
        parts[-1].frames.append(frame_samples(frame))
    return parts


def _joined(parts: list[_Part]) -> tuple[np.ndarray, int]:
    if not parts:
        raise InputError("the reference file holds no audio", "ref_audio")
    if len(parts) == 1:
        return np.hstack(parts[0].frames), parts[0].rate
    rate, channels = max(part.rate for part in parts), min(max(part.channels for part in parts), 2)
    return np.hstack([resample(remix(np.hstack(part.frames), channels), part.rate, rate) for part in parts]), rate


def _check_rate(rate: int) -> None:
    if rate not in CLIP_RATES:
        raise InputError(f"the reference's sample rate is {rate} Hz; it must be from 1000 to 384000", "ref_audio")


def _check_samples(audio: np.ndarray, rate: int) -> None:
    _check_rate(rate)
    _check_length(len(audio), audio.shape[1], rate)
    if not np.isfinite(audio).all():
        raise InputError("the reference audio holds NaN or infinite samples", "ref_audio")


def _check_length(channels: int, samples: int, rate: int) -> None:
    if samples > (most := min(MAX_CLIP_SECONDS * rate, MAX_CHANNEL_SAMPLES, MAX_CLIP_SAMPLES // channels)):
        raise InputError(f"the reference is too long: over {most // rate} s; 10 to 20 s works best", "ref_audio")


def _readable_frames(container: Any, *, big_endian: bool) -> Iterator[Any]:
    """Yields the frames of the first audio stream.

    A packet that does not decode is skipped, as in players: MP3 files joined end to end have a tag in mid-stream,
    and FFmpeg cannot decode the frames with which a phone's AMR marks a silence.
    """
    import av

    if not container.streams.audio:
        return
    if (decoder := container.streams.audio[0].codec_context) is None:
        raise InputError("the reference's sample format cannot be decoded; save it as 16-bit wav or flac", "ref_audio")
    if big_endian and decoder.name.endswith("le"):  # FFmpeg reads a RIFX header, but takes its samples as RIFF's.
        stated, decoder = decoder, av.CodecContext.create(decoder.name.removesuffix("le") + "be", "r")
        decoder.sample_rate, decoder.layout = stated.sample_rate, stated.layout
    for packet in container.demux(audio=0):
        with contextlib.suppress(av.InvalidDataError, av.error.PatchWelcomeError):
            yield from decoder.decode(packet)


def frame_samples(frame: Any) -> np.ndarray:
    """Returns a frame as float32 [channels, samples]."""
    if frame.format.is_planar:
        return to_float(frame.to_ndarray())
    # `to_ndarray` lacks 64-bit integers, and FFmpeg's own conversion stops at 64 channels.
    kind = {"u": "u", "s": "i"}.get(frame.format.name[0], "f")
    values = np.frombuffer(frame.planes[0], f"{kind}{frame.format.bytes}", frame.samples * frame.layout.nb_channels)
    return to_float(values).reshape(frame.samples, -1).T
