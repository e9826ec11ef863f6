"""Writes when each sentence was spoken, as SRT or WebVTT."""

import html
import os
import re
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

from omnijax._moved import old_names
from omnijax.errors import InputError
from omnijax.files import replacing

# SRT has no escapes. Players take <b> and {\an8} for markup, and \N for a new line.
_SRT_MARKUP = re.compile(r"<(?=/?[A-Za-z!]| ?/? ?(?:[biusBIUS] ?>|(?i:font)\b))|\{(?=\\|[A-Za-z]:)|\\(?=[Nnh])")
_LOOKALIKES = {"<": "‹", "{": "｛", "\\": "＼"}


class SubtitleCue(NamedTuple):
    """Holds a piece of the text, and the times at which it starts and ends in the audio."""

    text: str
    start_s: float
    end_s: float


def subtitle_format_of(path: str | os.PathLike[str]) -> str:
    """Returns the subtitle format that a file's extension asks for: "srt" or "vtt"."""
    if (extension := Path(path).suffix.lower()[1:]) not in ("srt", "vtt"):
        raise InputError(f"cannot tell a subtitle format from the name {os.fspath(path)!r}; end it in .srt or .vtt")
    return extension


def subtitles(segments: Iterable[SubtitleCue], subtitle_format: str, speed: float = 1) -> str:
    """Returns a subtitle file's text, with a cue for each segment that made a sound, timed for playing at `speed`."""
    vtt = subtitle_format == "vtt"

    def clock(seconds: float) -> str:
        minutes, ms = divmod(round(1000 * seconds / speed), 60_000)
        return f"{minutes // 60:02}:{minutes % 60:02}:{ms // 1000:02}{'.' if vtt else ','}{ms % 1000:03}"

    cues = ["WEBVTT\n\n"] if vtt else []
    for number, (text, start_s, end_s) in enumerate((s for s in segments if s.end_s > s.start_s and s.text.strip()), 1):
        # On one line, and with no arrow, a text cannot end its cue or pass for a time.
        line = " ".join(text.split())
        line = html.escape(line, quote=False) if vtt else _as_srt_text(line)
        cues.append(f"{number}\n{clock(start_s)} --> {clock(end_s)}\n{line}\n\n")
    return "".join(cues)


def _as_srt_text(line: str) -> str:
    return _SRT_MARKUP.sub(lambda mark: _LOOKALIKES[mark[0]], line.replace("-->", "→"))


def save_subtitles(segments: Iterable[SubtitleCue], path: str | os.PathLike[str], speed: float = 1) -> None:
    """Writes subtitles to `path` as UTF-8, in the format that its extension asks for."""
    text = subtitles(segments, subtitle_format_of(path), speed)
    with replacing(path) as file:
        file.write(text.encode())


__getattr__ = old_names("text.subtitles")
