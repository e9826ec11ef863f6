"""Runs `omnijax prepare`, which adds codes to the records of a manifest.

Each clip's codes go into an SQLite file beside the output as soon as they are made, under a digest of the clip and
the codec. So a run can be killed at any time, and a later one encodes only what is new.
"""

import concurrent.futures
import contextlib
import dataclasses
import functools
import hashlib
import logging
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from omnijax.audio.reading import decode_clip, prepare_reference
from omnijax.backend import runtime
from omnijax.errors import InputError
from omnijax.families.pairing import checked_codec
from omnijax.files import replacing
from omnijax.models.interfaces import CodecFormat
from omnijax.text.files import tidied
from omnijax.training.base import fingerprint, open_base
from omnijax.training.clip_cache import ClipCache, open_cache
from omnijax.training.clip_paths import find_clip
from omnijax.training.codec_stamp import CODEC_KEY, CodecCheck, stamp_of
from omnijax.training.encoding import encode_all
from omnijax.training.manifest import Entry, read_manifest
from omnijax.training.records import (
    FORMAT_VERSION,
    TURNS_KEY,
    Record,
    RecordParser,
    Sound,
    is_conversation,
    is_prepared,
    prepared_line,
    without_codes,
)

logger = logging.getLogger(__name__)

_CLIPS_READ_AT_ONCE = 16
_TEXT_KEYS = ("text", "reference_text", "ref_text", "instruction", "ambient_sound")


class Prepared(NamedTuple):
    """Counts what a run of `prepare` wrote, encoded and left out."""

    records: int  # in the output
    frames: int
    encoded_clips: int  # the others were in the cache
    bad_records: int  # each has been logged


def prepare(
    manifest: Path,
    output: Path,
    model: str,
    *,
    codec: str | None = None,
    dtype: str = "float32",
    encoding: str | None = None,
    encode_again: bool = False,
    variant: str | None = None,
    progress: Callable[[int, int], None] = lambda done, total: None,
) -> Prepared:
    """Writes the good records to `output`, and logs the others. `progress` is told the clips done and the total.

    With `encode_again`, a record's codes are ignored wherever it also names the clip.
    """
    precision = runtime.resolve_dtype(dtype)
    if not (entries := list(read_manifest(manifest, encoding))):
        raise InputError(f"{manifest} holds no records")
    if output.exists() and not (output.is_file() and is_prepared(output)):
        raise _output_exists_error(output)
    base = open_base(model, codec, variant)
    talker, prompts, codec_files = base.table.abstract("float32"), base.prompts(), base.open_codec()
    table = checked_codec(base.talker, base.table, codec_files)
    sizes: CodecFormat = table.abstract("float32").format
    entries = [_as_prepared(entry, encode_again) for entry in entries]

    good: list[tuple[Entry, Record]] = []
    parser, check_codec = RecordParser(talker, prompts), CodecCheck(dataclasses.replace(base, codec=codec_files))
    for entry in entries:
        with _logging_faults(entry):
            record = parser.parse(entry)
            if not all(isinstance(sound, str) for sound in record.sounds):
                check_codec(entry.fields())
            good.append((entry, record.with_sounds(functools.partial(_located, folder=entry.folder))))
    paths = list(dict.fromkeys(Path(sound) for _, record in good for sound in record.sounds if isinstance(sound, str)))

    with open_cache(output) as cache:
        clips = _Clips(
            cache, sizes, f"{FORMAT_VERSION} {fingerprint(codec_files)} {precision}", level=prompts.levels_references
        )
        encoded = 0
        if new := clips.not_cached(paths):
            runtime.enable_compilation_cache()
            for key, codes in encode_all(table.load(codec_files, precision), clips.read(new)):
                cache.put(key, codes.astype("<i4").tobytes())
                encoded += 1
                progress(len(paths) - len(new) + encoded + len(clips.faults), len(paths))

        lengths, stamp = [], {CODEC_KEY: stamp_of(codec_files)}

        def lines() -> Iterator[bytes]:
            for entry, record in good:
                with _logging_faults(entry):
                    coded = record.with_sounds(lambda sound: clips.codes(sound)[:, : talker.num_codebooks])
                    lengths.append(sum(len(turn.speech) for turn in coded.turns))
                    has_clips = any(isinstance(sound, str) for sound in record.sounds)  # Given codes may be anyone's.
                    yield prepared_line({**entry.fields(), **(stamp if has_clips else {})}, coded)
            if not lengths:
                raise InputError(f"none of the {len(entries)} records of {manifest} can be used")

        _write_output(output, lines(), cache)
    return Prepared(len(lengths), sum(lengths), encoded, len(entries) - len(lengths))


def _as_prepared(entry: Entry, encode_again: bool) -> Entry:
    """Returns an entry with its texts tidied and, with `encode_again`, without the codes that can be made again."""

    def cleaned(fields: Any) -> Any:
        if not isinstance(fields, dict):
            return fields
        fields = fields | {key: tidied(fields[key]).strip() for key in _TEXT_KEYS if isinstance(fields.get(key), str)}
        return without_codes(fields) if encode_again else fields

    if (
        isinstance(record := cleaned(entry.record), dict)
        and is_conversation(record)
        and isinstance(turns := record[TURNS_KEY], list)
    ):
        record = record | {TURNS_KEY: list(map(cleaned, turns))}
    return entry._replace(record=record)


class _Clips:
    """Reads clips and finds their cached codes by path. A bad clip raises only when its codes are asked for."""

    def __init__(self, cache: ClipCache, sizes: CodecFormat, salt: str, *, level: bool) -> None:
        self._cache, self._sizes, self._level = cache, sizes, level
        self._salt = salt if level else f"{salt} unlevelled"
        self._keys: dict[Path, str] = {}
        self.faults: dict[str, str] = {}

    def not_cached(self, paths: list[Path]) -> list[Path]:
        """Works out each clip's key, and returns one path for each different clip that is still to be encoded."""
        for path in paths:
            try:
                self._keys[path] = f"{self._salt} {_digest(path)}"
            except OSError as error:
                self._keys[path], self.faults[str(path)] = str(path), str(error.strerror)
        by_key = {key: path for path, key in self._keys.items()}
        return [path for key, path in by_key.items() if key not in self.faults and not self._cache.has(key)]

    def read(self, paths: list[Path]) -> Iterator[tuple[str, np.ndarray]]:
        """Yields the key and samples of each clip that can be read, prepared as a reference is."""
        with concurrent.futures.ThreadPoolExecutor() as pool:
            for start in range(0, len(paths), _CLIPS_READ_AT_ONCE):
                yield from filter(None, pool.map(self._read, paths[start : start + _CLIPS_READ_AT_ONCE]))

    def codes(self, sound: Sound) -> np.ndarray:
        """Returns the cached codes of a clip's path. Codes are returned as they are."""
        if not isinstance(sound, str):
            return sound
        if fault := self.faults.get(key := self._keys[Path(sound)]):
            raise InputError(f"{sound}: {fault}")
        return np.frombuffer(self._cache.get(key), "<i4").reshape(-1, self._sizes.num_codebooks)

    def _read(self, path: Path) -> tuple[str, np.ndarray] | None:
        sizes = self._sizes
        try:
            audio = prepare_reference(
                *decode_clip(path.read_bytes()), sizes.sample_rate, sizes.channels, level=self._level
            )
            if audio.shape[1] < sizes.hop:
                raise InputError(f"the clip is shorter than a frame ({1000 * sizes.hop // sizes.sample_rate} ms)")
        except (InputError, OSError) as error:
            self.faults[self._keys[path]] = str(error).replace("the reference", "the clip")
            return None
        return self._keys[path], audio


@contextlib.contextmanager
def _logging_faults(entry: Entry) -> Iterator[None]:
    """Logs an `InputError` as the fault of `entry`, and suppresses it."""
    try:
        yield
    except InputError as error:
        logger.warning("%s: %s", entry.where, error)


def _write_output(output: Path, lines: Iterator[bytes], cache: ClipCache) -> None:
    """Replaces `output` with `lines`, unless that would undo an edit of the user's.

    The output's digest goes into the cache, so that a later run knows that it is untouched.
    """
    hashed, old = hashlib.sha256(), _digest(output) if output.exists() else None
    with replacing(output) as file:
        for line in lines:
            file.write(line)
            hashed.update(line)
        if old and old != hashed.hexdigest() and not cache.has(old):
            raise _output_exists_error(output)
        cache.put(hashed.hexdigest(), b"")


def _located(sound: Sound, folder: Path) -> Sound:
    """Returns the file that a clip's path names. Codes are returned as they are."""
    return str(find_clip(sound, folder)) if isinstance(sound, str) else sound


def _digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def _output_exists_error(output: Path) -> InputError:
    return InputError(f"{output} exists, and is not as `omnijax prepare` left it; move it, or choose another output")
