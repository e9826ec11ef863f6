"""Keeps the server's record of a call's items, and answers the events about them. The model never reads it."""

from collections.abc import Callable
from typing import Any

from omnijax.errors import InputError
from omnijax.serving import limits
from omnijax.serving.errors import Refusal
from omnijax.serving.sockets.duplex import schema
from omnijax.serving.sockets.duplex.journal import Journal
from omnijax.serving.sockets.duplex.response import SpokenItem
from omnijax.serving.sockets.voice_chat.conversation import Content, Conversation, Item, new_id
from omnijax.serving.sockets.voice_chat.schema import AboutItem, Truncate


class Record:
    """Holds the latest items, without their media. `before_edit` is told of an item that is to be cut or deleted."""

    def __init__(self, journal: Journal, before_edit: Callable[[Item], None]) -> None:
        self._journal, self._before_edit = journal, before_edit
        self._items = Conversation(limits.CALL_RECORD_BYTES)
        self.turn_id = new_id("item")  # of the item that the user's speech will become

    @property
    def ends_in_text(self) -> bool:
        """Tells whether the latest item is a text of the user's."""
        return any(x.role == "user" and x.content[0].type.endswith("text") for x in self._items.items[-1:])

    def add(self, item: Item) -> None:
        """Puts an item at the end."""
        self._items.add(item)

    def before(self, item: Item) -> str | None:
        """Returns the id of the item before this one, if there is one."""
        return self._items.before(item)

    def commit(self) -> None:
        """Records that the user has spoken."""
        item, self.turn_id = Item("user", [Content("input_audio")], self.turn_id), new_id("item")
        self._items.add(item)
        self._journal.write("input_audio_buffer.committed", previous_item_id=self.before(item), item_id=item.id)
        self._announce(item)

    def create(self, message: dict[str, Any]) -> None:
        """Acts on conversation.item.create."""
        given = (asked := schema.Create.model_validate(message)).item
        if given.id == self.turn_id:
            raise InputError("that id belongs to the turn that is being spoken", "item.id")
        content = [Content(part.type, part.text or part.transcript) for part in given.content]
        item = Item(given.role, content, given.id or new_id("item"))
        if item.num_bytes > limits.TEXT_CHARS:
            raise InputError(f"an item may have {limits.TEXT_CHARS:,} characters", "item.content")
        # The turns of the call must always find room, and the system's items are never forgotten for them.
        lasting = [each for each in (*self._items.items, item) if each.role == "system"]
        if len(lasting) > limits.CALL_SYSTEM_ITEMS:
            raise InputError(f"the record holds {limits.CALL_SYSTEM_ITEMS} items of the system's; delete one", "item")
        self._items.add(item, asked.previous_item_id)
        self._announce(item)

    def retrieve(self, message: dict[str, Any]) -> None:
        """Acts on conversation.item.retrieve."""
        self._journal.write("conversation.item.retrieved", item=self._named(message).described())

    def truncate(self, message: dict[str, Any]) -> None:
        """Acts on conversation.item.truncate."""
        item, asked = self._named(message), Truncate.model_validate(message)
        item.check_truncation(asked.audio_end_ms)
        self._before_edit(item)
        item.truncate(asked.audio_end_ms)
        self._journal.write("conversation.item.truncated", **asked.model_dump())

    def delete(self, message: dict[str, Any]) -> None:
        """Acts on conversation.item.delete."""
        self._before_edit(item := self._named(message))
        self._items.items.remove(item)
        self._journal.write("conversation.item.deleted", item_id=item.id)

    def acknowledge(self, message: dict[str, Any]) -> dict[str, Any]:
        """Acts on playback.ack, which is about the latest turn unless it names one. Returns the answer's details."""
        asked = schema.PlaybackAck.model_validate(message)
        wanted = f"item_{asked.response_id}" if asked.response_id else asked.item_id
        if asked.item_id and asked.item_id != wanted:
            raise Refusal(400, "item_id must be item_ and then response_id", "playback_item_mismatch", "item_id")
        spoken = (each for each in reversed(self._items.items) if isinstance(each, SpokenItem))
        item = next((each for each in spoken if wanted in (None, each.id)), None)
        if wanted and not item:
            raise Refusal(400, f"the model has spoken no item {wanted!r:.100}", "playback_item_not_found", "item_id")
        played_ms = int(asked.played_ms)
        committed_ms = played_ms if asked.committed_ms is None else int(asked.committed_ms)
        if item:
            item.acknowledge(played_ms, committed_ms)
        about = {"item_id": item and item.id, "playback": item and item.playback, "history_committed": bool(item)}
        return about | {"played_ms": played_ms, "committed_ms": committed_ms}

    def _named(self, message: dict[str, Any]) -> Item:
        with schema.coded("missing_item_id"):
            item_id = AboutItem.model_validate(message).item_id
        return self._items.find(item_id)

    def _announce(self, item: Item) -> None:
        for step in ("added", "created", "done"):
            self._journal.write(f"conversation.item.{step}", previous_item_id=self.before(item), item=item.described())
