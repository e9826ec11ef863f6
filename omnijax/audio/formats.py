"""Lists the file formats that speech is written in, and checks the rates, channels and speeds that are asked for."""

import dataclasses
import os
from pathlib import Path

from omnijax.errors import InputError

MEDIA_TYPES = {
    "mp3": "audio/mpeg",
    "opus": "audio/ogg",
    "aac": "audio/aac",
    "flac": "audio/flac",
    "wav": "audio/wav",
    "pcm": "audio/pcm",
    "mulaw": "audio/pcmu",
    "alaw": "audio/pcma",
}
G711_FORMATS = ("mulaw", "alaw")
MP3_RATES = (8000, 11025, 12000, 16000, 22050, 24000, 32000, 44100, 48000)
OUTPUT_RATES = range(4000, 192_001)

_OTHER_EXTENSIONS = {"ogg": "opus", "ulaw": "mulaw", "ul": "mulaw", "al": "alaw"}
_FIXED_RATES = {"mp3": MP3_RATES, "opus": (8000, 12000, 16000, 24000, 48000), "aac": (*MP3_RATES, 64000, 88200, 96000)}


@dataclasses.dataclass(frozen=True)
class Layout:
    """Holds the sample rate and channel count of some audio."""

    sample_rate: int
    channels: int


_TELEPHONE = Layout(8000, 1)


def output_layout(file_format: str, default: Layout, sample_rate: int | None, channels: int | None) -> Layout:
    """Returns the layout that was asked for, after checking that `file_format` allows it.

    A rate or channel count that is None becomes the nearest to `default`'s that fits. For G.711 it becomes the
    telephone's: 8 kHz, and mono.
    """
    default = _TELEPHONE if file_format in G711_FORMATS else default
    if channels not in (None, 1, 2):
        raise InputError(f"channels must be 1 or 2, not {channels}", "channels")
    rates = _FIXED_RATES.get(file_format)
    if sample_rate is None:
        sample_rate = next((r for r in rates if r >= default.sample_rate), rates[-1]) if rates else default.sample_rate
    elif rates and sample_rate not in rates:
        raise InputError(
            f"{file_format} cannot be {sample_rate} Hz; it has {', '.join(map(str, rates))}", "sample_rate"
        )
    elif sample_rate not in OUTPUT_RATES:
        raise InputError(f"sample_rate must be from 4000 to 192000, not {sample_rate}", "sample_rate")
    return Layout(sample_rate, channels or min(default.channels, 2))


def checked_speed(speed: float | None) -> float:
    """Returns `speed`, or 1 if it is None. Raises unless it is from 0.25 to 4."""
    if speed is not None and not 0.25 <= speed <= 4:
        raise InputError(f"speed must be from 0.25 to 4, not {speed}", "speed")
    return speed or 1


def file_format_of(path: str | os.PathLike[str]) -> str:
    """Returns the audio format that a file's extension asks for."""
    extension = Path(path).suffix.lower()[1:]
    if (file_format := _OTHER_EXTENSIONS.get(extension, extension)) not in MEDIA_TYPES:
        raise InputError(
            f"cannot tell a format from the name {os.fspath(path)!r}; "
            "end it in .wav, .mp3, .flac, .opus, .aac, .pcm, .mulaw or .alaw"
        )
    return file_format
