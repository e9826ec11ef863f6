"""What the routes that chat share: the model, the encoders of speech, and the threads that prepare prompts."""

import functools
import math
import threading
import time
from collections.abc import Mapping, Sequence
from typing import Any

from omnijax.api.chat import Chat
from omnijax.errors import InputError
from omnijax.serving.base_service import BaseService
from omnijax.serving.chat_jobs import ChatJob
from omnijax.serving.chat_schema import OPENAI_CHAT_MODELS
from omnijax.serving.encoding.admission import Admission
from omnijax.serving.encoding.runners import start_runners
from omnijax.serving.keys import current_key
from omnijax.serving.monitor import Monitor
from omnijax.serving.pools import ClipPool, ThreadPool
from omnijax.serving.settings import ServerSettings


class ChatService(BaseService):
    """Serves `chat`, which requests may also call by `other_names`. Without `admission`, threads encode its speech."""

    def __init__(
        self,
        chat: Chat,
        other_names: tuple[str, ...],
        settings: ServerSettings,
        monitor: Monitor | None = None,
        admission: Admission | None = None,
    ) -> None:
        super().__init__(chat, (*other_names, *OPENAI_CHAT_MODELS), settings, monitor, chat.transcriber)
        self.chat, self.admission = chat, admission or Admission(start_runners(0))
        self.clips, self.texts = ClipPool(), ThreadPool(2, "omnijax-texts")

    async def start_chat(
        self,
        messages: Sequence[Any],
        request_id: str,
        *,
        streamed: bool = True,
        arrived: float | None = None,
        **given: Any,
    ) -> ChatJob:
        """Checks a conversation and the options of `ChatOptions`, encodes its media, and starts the reply.

        All of that counts as one of its key's streams. Speech gets the system message that it needs.
        """
        arrived, abandoned = arrived or time.monotonic(), threading.Event()
        options = self.chat.turns.options({"speech_system": True, **given})
        most = min(options.max_pixels or math.inf, self.chat.prompts.served_pixels)
        options = options.updated(
            {"max_pixels": most, "min_pixels": options.min_pixels and min(options.min_pixels, most)}
        )
        self.chat.engine.load().check_room(streamed=streamed)
        make = functools.partial(self.chat.turns.turn, streamed=streamed, fetch=self._fetch, abandoned=abandoned)
        release = await self.take_stream(current_key.get())
        try:
            turn = await (self.texts if all(map(_is_text, messages)) else self.clips).run(make, messages, options)
            return ChatJob(self.chat.prompts, turn, self.monitor, request_id, arrived, release)
        except BaseException:
            abandoned.set()
            release()
            raise

    def _fetch(self, place: str) -> bytes:
        try:
            return self.settings.allowed.read(place)
        except InputError as error:
            raise InputError(str(error).replace("ref_audio", "its url").replace("audio/wav", "<media type>")) from None


def _is_text(message: Any) -> bool:
    """Tells whether a message has no media, and so need not wait behind those that do."""
    parts = message.get("content") if isinstance(message, Mapping) else None
    return not isinstance(parts, list) or all(not isinstance(x, Mapping) or x.get("type") == "text" for x in parts)
