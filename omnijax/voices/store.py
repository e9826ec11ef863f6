"""Stores named voices on disk. Each keeps its original clip, so it works with any model.

docs/voices.md describes the format. Whatever version a release wrote, every later release must open.
"""

import contextlib
import dataclasses
import hashlib
import json
import logging
import os
import time
import unicodedata
import zipfile
from collections.abc import Callable, Iterator
from pathlib import Path

from omnijax.audio.reading import check_clip, decode_clip
from omnijax.errors import InputError, OmnijaxError
from omnijax.files import PARTIAL_SUFFIX, replacing
from omnijax.options import is_text

logger = logging.getLogger(__name__)

FORMAT_VERSION = 1
OPENAI_VOICES = (
    *("alloy", "ash", "ballad", "cedar", "coral", "echo", "fable"),
    *("marin", "nova", "onyx", "sage", "shimmer", "verse"),
)
MAX_VOICES, MAX_NAME_CHARS, MAX_NOTE_CHARS, MAX_CLIP_BYTES = 10_000, 100, 10_000, 60 << 20

_MIN_CLIP_S, _LONG_CLIP_S = 1.0, 30
_MAX_CHARS_PER_SECOND = 200  # ten times what a fast speaker says
_SUFFIX = ".voice"
_ABANDONED_S = 3600
_HEAD_BYTES = 1024  # enough for the details of a voice that a model made


class VoiceStoreError(OmnijaxError):
    """Reports that a voice's file cannot be read or written."""


class DamagedVoiceError(VoiceStoreError):
    """Reports that a voice's file is damaged. `was_made` says that what is left of it shows that a model made it."""

    def __init__(self, message: str, was_made: bool = False) -> None:
        super().__init__(message)
        self.was_made = was_made


@dataclasses.dataclass(frozen=True, kw_only=True)
class Voice:
    """Holds a stored voice's name, and everything else that is kept beside its clip."""

    name: str
    ref_text: str | None = None
    description: str | None = None
    consent: str | None = None
    mime_type: str | None = None
    made_by: str | None = None  # the model that spoke the clip; None for an upload
    created_at: int = 0
    file_size: int = 0
    sha256: str = ""


def default_folder() -> Path:
    """Returns the folder in which voices are kept unless another is given."""
    data = os.environ.get("XDG_DATA_HOME") or os.path.expanduser("~/.local/share")
    return Path(os.environ.get("OMNIJAX_VOICES_DIR") or Path(data) / "omnijax" / "voices")


def voice_key(name: str) -> str:
    """Returns the form in which voices' names are compared.

    Names that differ only in case, in Unicode form or in the space around them are one voice.
    """
    return unicodedata.normalize("NFC", name.strip()).casefold()


class VoiceStore:
    """Keeps named voices in a folder, one file for each.

    A file is replaced in one step and never cached, so several processes can share the folder. A voice that a model
    has made is filed under that model's digest as well as its name, so each model has its own.
    """

    def __init__(self, folder: str | os.PathLike[str] | None = None) -> None:
        self.folder = default_folder() if folder is None else Path(os.path.expanduser(folder))

    def add(
        self,
        voice: Voice,
        clip: bytes,
        check: Callable[[], object] | None = None,
        transcribe: Callable[[], str] | None = None,
    ) -> Voice:
        """Checks a voice and its clip, then stores it in place of any of that name. Returns the voice as stored.

        `transcribe` gives the transcript of a clip that has passed. `check` is called last, and may still refuse it.
        """
        voice = dataclasses.replace(voice, name=_checked_name(voice.name))
        for field in ("ref_text", "description", "consent", "mime_type"):
            if (note := getattr(voice, field)) is not None and not (is_text(note) and len(note) <= MAX_NOTE_CHARS):
                raise InputError(f"{field} must be valid text of at most {MAX_NOTE_CHARS} characters", field)
        if len(clip) > MAX_CLIP_BYTES:
            raise InputError(f"the clip is over {MAX_CLIP_BYTES >> 20} MiB; 10 to 20 s works best", "ref_audio")
        seconds = _checked_seconds(clip)
        if len(voice.ref_text or "") > _MAX_CHARS_PER_SECOND * seconds:
            raise InputError(f"ref_text is far more than can be said in the clip's {seconds:.0f} s", "ref_text")
        if not self._path(voice.name).exists() and len(self._paths()) >= MAX_VOICES:
            raise InputError(f"there are {MAX_VOICES} voices already; delete one first", "name")
        if transcribe:
            voice = dataclasses.replace(voice, ref_text=transcribe())
        if check:
            check()
        elif seconds > _LONG_CLIP_S:
            logger.warning("The clip lasts %.0f s, which is too long for some models; 10 to 20 s works best", seconds)
        return self.write(voice, clip)

    def write(self, voice: Voice, clip: bytes, *, only_if_absent: bool = False, model: str = "") -> Voice:
        """Stores a voice without checking it, and returns it with its time, size and hash filled in.

        With `only_if_absent`, a stored voice of that name is kept.
        """
        digest = hashlib.sha256(clip).hexdigest()
        voice = dataclasses.replace(voice, created_at=int(time.time()), file_size=len(clip), sha256=digest)
        try:
            self.folder.mkdir(mode=0o700, parents=True, exist_ok=True)
            self._remove_abandoned_files()
            path = self._path(voice.name, model)
            with replacing(path, only_if_absent=only_if_absent) as file, zipfile.ZipFile(file, "w") as archive:
                archive.writestr("voice.json", json.dumps({"version": FORMAT_VERSION, **dataclasses.asdict(voice)}))
                archive.writestr("clip", clip)
        except OSError as error:
            raise VoiceStoreError(f"cannot write to {self.folder}: {error.strerror}; see --voices-dir") from None
        return voice

    def get(self, name: str, model: str = "") -> Voice | None:
        """Returns the voice of that name without reading its clip, or None if there is none."""
        with (
            contextlib.suppress(FileNotFoundError, NotADirectoryError),
            _open_voice(self._path(name, model), name) as (voice, _),
        ):
            return voice
        return None

    def read(self, name: str, model: str = "") -> tuple[Voice, bytes] | None:
        """Returns the voice of that name and its clip's bytes, or None if there is none."""
        with (
            contextlib.suppress(FileNotFoundError, NotADirectoryError),
            _open_voice(self._path(name, model), name) as (voice, archive),
        ):
            return voice, archive.read("clip")
        return None

    def check_name(self, name: str) -> None:
        """Raises unless `name` is a stored voice, is one of OpenAI's names, or stands for no voice."""
        if voice_key(name) not in ("", "default", *OPENAI_VOICES) and self.get(name) is None:
            raise InputError(
                f"there is no voice called {name!r:.60}; add it, give a clip of it as ref_audio, use a stored "
                f"voice (`omnijax voices list`, GET /v1/audio/voices), or use one of {', '.join(OPENAI_VOICES)}",
                "voice",
            )

    def delete(self, name: str) -> bool:
        """Deletes a voice, and those that models have made under its name. Returns False if there was none."""
        paths = [self._path(name)]
        if voice_key(name) in OPENAI_VOICES:
            paths += [path for path, voice in self._readable() if voice.made_by and voice.name == voice_key(name)]
        deleted = False
        for path in paths:
            try:
                with contextlib.suppress(FileNotFoundError, NotADirectoryError):
                    path.unlink()
                    deleted = True
            except OSError as error:
                raise VoiceStoreError(f"cannot delete from {self.folder}: {error.strerror}") from None
        return deleted

    def __iter__(self) -> Iterator[Voice]:
        """Iterates over the voices in order of name. One that cannot be read is logged and left out."""
        return iter(sorted((voice for _, voice in self._readable()), key=lambda voice: voice_key(voice.name)))

    def _readable(self) -> Iterator[tuple[Path, Voice]]:
        for path in self._paths():
            try:
                with contextlib.suppress(FileNotFoundError), _open_voice(path) as (voice, _):
                    yield path, voice
            except VoiceStoreError as error:
                logger.warning("%s", error)

    def _path(self, name: str, model: str = "") -> Path:
        """Returns a voice's file. It is named by a hash, so that a user's name for it is never part of a path."""
        key = f"{model}/{voice_key(name)}" if model else voice_key(name)
        return self.folder / (hashlib.sha256(key.encode(errors="surrogatepass")).hexdigest()[:32] + _SUFFIX)

    def _paths(self) -> list[Path]:
        return list(self.folder.glob("?" * 32 + _SUFFIX))

    def _remove_abandoned_files(self) -> None:
        """Removes the partial files that killed writers left over an hour ago."""
        for path in self.folder.glob(f".*{_SUFFIX}.*{PARTIAL_SUFFIX}"):
            with contextlib.suppress(OSError):
                if time.time() - path.stat().st_mtime > _ABANDONED_S:
                    path.unlink()


@contextlib.contextmanager
def _open_voice(path: Path, name: str | None = None) -> Iterator[tuple[Voice, zipfile.ZipFile]]:
    which = f"the voice {name!r:.110} in {path}" if name else f"the voice in {path}"
    try:
        with open(path, "rb") as file:
            try:
                with zipfile.ZipFile(file) as archive:
                    fields = json.loads(archive.read("voice.json"))
                    if (version := fields.pop("version")) > FORMAT_VERSION:
                        raise VoiceStoreError(f"{path} has format version {version}, which needs a newer omnijax")
                    yield Voice(**fields), archive
            except VoiceStoreError:
                raise
            except Exception as error:  # zipfile has an error of another kind for nearly every field of a header.
                file.seek(0)
                was_made = b'"made_by": "' in file.read(_HEAD_BYTES)
                raise DamagedVoiceError(f"{which} is damaged ({error}); add it again", was_made) from None
    except (FileNotFoundError, NotADirectoryError):
        raise
    except OSError as error:
        raise VoiceStoreError(f"cannot read {which}: {error.strerror}") from None


def _checked_seconds(clip: bytes) -> float:
    audio, rate = decode_clip(clip)
    check_clip(audio, rate, _MIN_CLIP_S)
    return audio.shape[1] / rate


def _checked_name(name: str) -> str:
    name = name.strip()
    if not 0 < len(name) <= MAX_NAME_CHARS or any(unicodedata.category(c) in ("Cc", "Cs", "Zl", "Zp") for c in name):
        raise InputError(f"a voice's name must be 1 to {MAX_NAME_CHARS} characters on one line", "name")
    # Clients put the name into a URL's path to delete the voice.
    if name in (".", "..") or "/" in name or "\\" in name:
        raise InputError("a voice's name cannot be . or .., or hold a slash or backslash", "name")
    if voice_key(name) == "default":
        raise InputError("the name default stands for no voice; choose another", "name")
    return name
