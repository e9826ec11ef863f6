"""Keeps the items of a conversation, and turns them into the messages that the model reads."""

import dataclasses
import re
import uuid
from collections.abc import Sequence
from typing import Any

import numpy as np

from omnijax.audio.voice_activity import SAMPLE_RATE
from omnijax.chat.messages import MediaPart
from omnijax.errors import InputError
from omnijax.media.images import open_image
from omnijax.media.sources import naming
from omnijax.serving import limits
from omnijax.serving.errors import Refusal
from omnijax.serving.sockets.voice_chat.microphone import whole_clip
from omnijax.serving.sockets.voice_chat.schema import Format, NewItem, Part

# Chinese and Japanese have no spaces, so there each character is a word.
_UNSPACED = "\u3000-\u9fff\uff00-\uffef"
_WORD = re.compile(f"[{_UNSPACED}]|[^\\s{_UNSPACED}]+")
_MS_A_BYTE = 65  # of UTF-8, in speech at a usual pace. English and Chinese come out nearly alike.


def new_id(kind: str) -> str:
    """Returns a fresh id, which starts with the kind of thing that it names."""
    return f"{kind}_{uuid.uuid4().hex[:24]}"


@dataclasses.dataclass
class Content:
    """Holds one part of an item: its type on the wire, its text or transcript, and a user's samples or image."""

    type: str
    text: str | None = None
    media: np.ndarray | bytes | None = None

    def described(self) -> dict[str, Any]:
        """Returns the part as clients are shown it, which is without its media."""
        if self.type == "input_image":
            return {"type": self.type}
        return {"type": self.type, "transcript" if self.type.endswith("audio") else "text": self.text}

    def for_the_model(self) -> dict[str, Any]:
        """Returns the part as a chat's messages have it."""
        if isinstance(self.media, bytes):
            return {"type": "image", "image": self.media}
        if self.media is not None:
            return {"type": "audio", "audio": (self.media, SAMPLE_RATE)}
        return {"type": "text", "text": self.text or ""}


@dataclasses.dataclass(eq=False)
class Item:
    """Holds one message. One that has been forgotten keeps its id, but the model no longer reads it."""

    role: str
    content: list[Content]
    id: str = dataclasses.field(default_factory=lambda: new_id("item"))
    status: str = "completed"
    audio_ms: int | None = None  # of the model's speech that has been sent, if it spoke

    @property
    def is_empty(self) -> bool:
        """Tells whether the model would find nothing in it."""
        return not any(part.text or part.media is not None for part in self.content)

    @property
    def num_bytes(self) -> int:
        """Returns about how much memory it takes."""
        return sum(len(x.text or "") + (0 if x.media is None else memoryview(x.media).nbytes) for x in self.content)

    def described(self) -> dict[str, Any]:
        """Returns the item as clients are shown it."""
        fixed = {"id": self.id, "object": "realtime.item", "type": "message", "role": self.role, "status": self.status}
        return fixed | {"content": [part.described() for part in self.content]}

    def forget(self) -> None:
        """Drops all that it holds."""
        self.content = [Content(part.type, "") for part in self.content]

    def check_truncation(self, end_ms: int) -> None:
        """Raises unless the item is speech of the model's that lasts until `end_ms`."""
        if self.audio_ms is None:
            raise InputError("only an item that the model has spoken can be truncated", "item_id")
        if end_ms > self.audio_ms:
            raise InputError(f"audio_end_ms is {end_ms}, and the item's audio lasts {self.audio_ms} ms", "audio_end_ms")

    def truncate(self, end_ms: int) -> None:
        """Keeps the words that were heard by `end_ms`. The model gives no times, so they are taken to be even."""
        text, whole_ms = self.content[0].text or "", self.audio_ms or 0
        if self.status != "completed":  # Its text ran ahead of its sound.
            whole_ms = max(whole_ms, _MS_A_BYTE * len(text.encode()))
        self.content[0].text, self.audio_ms = whole_words(text, len(text) * end_ms / max(whole_ms, 1)), end_ms


def whole_words(text: str, length: float) -> str:
    """Returns the words of a text that end within its first `length` characters."""
    return text[: max((word.end() for word in _WORD.finditer(text) if word.end() <= length), default=0)]


class Conversation:
    """Holds the items in order. Past its limits it forgets the oldest, but for the system's."""

    def __init__(self, most_bytes: int | None = None) -> None:
        self.items: list[Item] = []
        self._most_bytes = most_bytes or limits.CONVERSATION_BYTES

    def find(self, item_id: str) -> Item:
        """Returns the item with an id, or raises."""
        if item := next((item for item in self.items if item.id == item_id), None):
            return item
        raise Refusal(400, f"the conversation has no item {item_id!r:.100}", "item_not_found")

    def before(self, item: Item) -> str | None:
        """Returns the id of the item before this one, if there is one."""
        index = self.items.index(item) if item in self.items else 0
        return self.items[index - 1].id if index else None

    def add(self, item: Item, after: str | None = None) -> None:
        """Puts an item after the one with that id, at the start for "root", and by default at the end."""
        if any(each.id == item.id for each in self.items):
            raise InputError(f"the conversation already has an item {item.id!r:.100}", "item.id")
        index = len(self.items) if after is None else 0 if after == "root" else self.items.index(self.find(after)) + 1
        turns = [each for each in self.items if each.role != "system"]
        excess = item.num_bytes + sum(each.num_bytes for each in self.items) - self._most_bytes
        if excess > sum(each.num_bytes for each in turns) or len(self.items) - len(turns) >= limits.CONVERSATION_ITEMS:
            raise InputError("the conversation has no room for this item; delete some of the system's", "item")
        self.items.insert(index, item)
        for oldest in turns:
            if excess <= 0:
                break
            excess -= oldest.num_bytes
            oldest.forget()
        if len(self.items) > limits.CONVERSATION_ITEMS:
            self.items.remove(turns[0])


def read_item(given: NewItem, sent_as: Format, where: str) -> Item:
    """Checks a message that a client wrote, and decodes its media, so that a bad one never joins a conversation."""
    if given.type != "message" or not given.content:
        raise InputError(f"{where} must be a message with some content", where)
    content = [
        _content(part, given.role, sent_as, f"{where}.content[{index}]") for index, part in enumerate(given.content)
    ]
    return Item(given.role, content, given.id or new_id("item"))


def messages_of(items: Sequence[Item], system: str) -> list[dict[str, Any]]:
    """Returns a chat's messages. `system` comes first, unless it is empty."""
    turns = [{"role": item.role, "content": [part.for_the_model() for part in item.content]} for item in items]
    return [{"role": "system", "content": system}, *turns] if system else turns


def without_oldest(items: Sequence[Item]) -> list[Item] | None:
    """Returns the items less about a quarter of their turns, or None if there is only the last.

    Dropping several at once lets the next few responses reuse the cache.
    """
    turns = [item for item in items if item.role != "system"]
    if len(turns) < 2:
        return None
    count = max(len(turns) // 4, 1)
    while count < len(turns) - 1 and turns[count].role == "assistant":
        count += 1
    return [item for item in items if item not in turns[:count]]


def _content(part: Part, role: str, sent_as: Format, where: str) -> Content:
    if part.type == "input_image":
        image = MediaPart("image", part.image_url or "", where).loaded(_fetch_nothing).source
        with naming(where):
            next(open_image(image).decode())
        return Content(part.type, media=image)
    if part.type == "input_audio" and part.audio is not None:
        with naming(where):
            return Content(part.type, part.transcript, whole_clip(part.audio, sent_as))
    if part.type.endswith("audio") and part.transcript is not None:
        return Content(part.type, part.transcript)
    if part.type.endswith("audio") or part.text is None:
        raise InputError(f"{where} has no {'audio or transcript' if part.type.endswith('audio') else 'text'}", where)
    return Content("output_text" if role == "assistant" else "input_text", part.text)


def _fetch_nothing(place: str) -> bytes:
    raise InputError("image_url must be a data URL")
