"""Reads a conversation in OpenAI's form, and names the place of whatever is wrong in it."""

import base64
import binascii
import os
import urllib.parse
import urllib.request
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from omnijax.errors import ContextError, InputError
from omnijax.options import described, is_text

MAX_MESSAGES, MAX_PARTS, MAX_MEDIA, MAX_TEXT_CHARS = 2048, 4096, 256, 1_000_000

Fetch = Callable[[str], Any]
"""Returns what lies at a path or URL that is no data URL, or raises `InputError` if it may not be read."""

_ROLES = {"system": "system", "developer": "system", "user": "user", "assistant": "assistant"}
_DETAILS = (None, "auto", "low", "high", "original")
_KINDS = ("audio", "image", "video")
_IN_MEMORY = bytes | bytearray | np.ndarray | tuple | os.PathLike


class MediaPart(NamedTuple):
    """Holds a clip, an image or a video as the caller gave it."""

    kind: str  # "audio", "image" or "video"
    source: Any  # a path or URL until it is `loaded`, a file's bytes, or an array
    where: str  # such as "messages[1].content[0]"
    detail: str | None = None
    sound: Any = None  # a clip that goes with a video

    def loaded(self, fetch: Fetch) -> "MediaPart":
        """Returns the part with what its URLs or paths stand for."""
        try:
            return self._replace(source=_load(self.source, fetch), sound=_load(self.sound, fetch))
        except InputError as error:
            raise InputError(f"{self.where}: {error}", self.where) from None


class Message(NamedTuple):
    """Holds one turn. Its role is "system", "user" or "assistant"."""

    role: str
    parts: Sequence[str | MediaPart]


def read_messages(messages: Any) -> list[Message]:
    """Checks OpenAI's messages, or takes a string as the user's only one. Nothing is decoded or fetched yet."""
    if isinstance(messages, str):
        messages = [{"role": "user", "content": messages}]
    if not isinstance(messages, list | tuple) or not messages:
        raise InputError("messages must be a list with at least one message", "messages")
    _check_count(len(messages), MAX_MESSAGES, "messages")
    contents = (each.get("content") for each in messages if isinstance(each, Mapping))
    _check_count(sum(len(each) for each in contents if isinstance(each, list | tuple)), MAX_PARTS, "parts")
    read = [_message(each, f"messages[{index}]") for index, each in enumerate(messages)]
    parts = [part for message in read for part in message.parts]
    _check_count(sum(isinstance(part, MediaPart) for part in parts), MAX_MEDIA, "clips, images and videos")
    _check_count(sum(len(part) for part in parts if isinstance(part, str)), MAX_TEXT_CHARS, "characters of text")
    return read


def local_file(place: str) -> str:
    """Returns a path or a file: URL as a path. It is the `Fetch` of callers in Python, and downloads nothing."""
    scheme = place.partition("://")[0].lower() if "://" in place else ""
    if scheme == "file":
        return urllib.request.url2pathname(urllib.parse.urlsplit(place).path)
    if scheme:
        raise InputError("only a server downloads media; give a path, a data URL or the file's bytes")
    return place


def _check_count(count: int, most: int, what: str) -> None:
    if count > most:
        raise ContextError(f"a conversation may have {most:,} {what}, and this one has {count:,}", "messages")


def _message(message: Any, where: str) -> Message:
    if not isinstance(message, Mapping):
        raise _wrong(where, "an object with a role and a content", message)
    if not isinstance(role := message.get("role"), str) or role not in _ROLES:
        raise _wrong(f"{where}.role", "system, developer, user or assistant", role)
    if message.get("tool_calls") or message.get("function_call"):
        raise InputError(f"{where}.tool_calls must be left out: this model knows no tools", f"{where}.tool_calls")
    content = message.get("content")
    if content is None and role == "assistant":
        content = message.get("refusal")
    if isinstance(content, str):
        return Message(_ROLES[role], [_text(content, f"{where}.content")])
    if not isinstance(content, list | tuple):
        raise _wrong(f"{where}.content", "a text or a list of parts", content)
    return Message(_ROLES[role], [_part(part, f"{where}.content[{index}]") for index, part in enumerate(content)])


def _part(part: Any, where: str) -> str | MediaPart:
    if isinstance(part, str):
        return _text(part, where)
    if not isinstance(part, Mapping) or not isinstance(kind := part.get("type"), str):
        raise InputError(f"{where} must be an object with a type", where)
    value = part.get(kind)
    if kind in ("text", "refusal"):
        return _text(value, where)
    if kind == "input_audio":
        if not isinstance(value, Mapping) or not isinstance(data := value.get("data"), str):
            raise InputError(f'{where} must have input_audio = {{"data": a file in base64}}', where)
        return MediaPart("audio", data if _is_data_url(data) else f"data:;base64,{data}", where)
    if kind.endswith("_url") and kind[:-4] in _KINDS:
        url, detail = (value.get("url"), value.get("detail")) if isinstance(value, Mapping) else (value, None)
        if not is_text(url) or not url:
            raise InputError(f'{where} must have {kind} = {{"url": a URL}}', where)
        if detail not in _DETAILS:
            raise InputError(f"{where}: detail must be auto, low, high or original, not {described(detail)}", where)
        return MediaPart(kind[:-4], url, where, detail)
    if kind not in _KINDS:
        kinds = "text, image_url, input_audio, audio_url and video_url"
        raise InputError(f"{where} has the type {described(kind)}; the types are {kinds}", where)
    sound = part.get("sound") if kind == "video" else None
    if not _is_source(value) or not (sound is None or _is_source(sound)):
        raise InputError(f"{where} must have {kind} = a path, a URL, a file's bytes or an array", where)
    return MediaPart(kind, value, where, sound=sound)


def _is_source(value: Any) -> bool:
    is_like_one = any(hasattr(value, name) for name in ("read", "__array__", "__array_interface__"))
    return is_text(value) or isinstance(value, _IN_MEMORY) or is_like_one


def _text(text: Any, where: str) -> str:
    if not is_text(text):
        raise _wrong(where, "valid Unicode text", text)
    return str(text)


def _wrong(where: str, wanted: str, value: Any) -> InputError:
    return InputError(f"{where} must be {wanted}, not {described(value)}", where)


def _is_data_url(place: str) -> bool:
    return place[:5].lower() == "data:"


def _load(source: Any, fetch: Fetch) -> Any:
    if not isinstance(source, str):
        return source
    if not _is_data_url(source):
        return fetch(source)
    head, _, data = source.rpartition(",")  # A browser's media type may list its codecs, with commas.
    if not head.lower().endswith(";base64"):
        raise InputError("a data URL must have the form data:<media type>;base64,<data>")
    try:  # Encoders differ in their line breaks, their padding and their last two characters.
        bare = "".join(urllib.parse.unquote(data).split()).rstrip("=")
        return base64.b64decode(bare + "=" * (-len(bare) % 4), b"-_", validate=True)
    except (binascii.Error, ValueError):
        raise InputError("its data is not valid base64") from None
