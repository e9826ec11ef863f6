"""What the routes of a model that listens while it speaks share: its conversations, its voices and the open calls."""

import asyncio
import concurrent.futures
import contextlib
import functools
from collections.abc import Callable
from typing import Any

from omnijax.duplex.conversation import Conversation, Unit
from omnijax.duplex.options import DuplexOptions
from omnijax.errors import OverloadedError
from omnijax.serving import limits
from omnijax.serving.chat_service import ChatService
from omnijax.serving.errors import Refusal
from omnijax.serving.pools import ThreadPool, on_this_loop
from omnijax.serving.sockets.duplex.switchboard import Switchboard
from omnijax.voices.references import Clip
from omnijax.voices.store import OPENAI_VOICES, VoiceStore, voice_key

_ROOM_TRIES, _ROOM_DELAY_S = 5, 0.05


class DuplexService(ChatService):
    """Serves a chat that has `conversations`. Calls have threads of their own, so no upload holds up their frames."""

    def __init__(self, *arguments: Any, **named: Any) -> None:
        super().__init__(*arguments, **named)
        assert self.chat.conversations
        self.conversations, self.calls = self.chat.conversations, Switchboard(self)
        self.live = ThreadPool(limits.CALL_THREADS, "omnijax-calls")
        self._opening = ThreadPool(limits.CALLS_OPENING, "omnijax-opening")

    @property
    def store(self) -> VoiceStore:
        """Returns the stored voices."""
        return self.chat.store

    def check_voice(self, clip: bytes, ref_text: str | None) -> None:
        """Raises if the model cannot speak in a clip's voice. It has no use for a transcript."""
        self.conversations.prompts.opening(self.conversations.options({}, served=True), clip, self.chat.engine.choose())

    async def check_room(self) -> None:
        """Raises if the server is full. An engine takes a moment to free the place of a call that has just ended."""
        for _ in range(_ROOM_TRIES):
            with contextlib.suppress(OverloadedError):
                return self.chat.engine.load().check_room_for_conversation()
            await asyncio.sleep(_ROOM_DELAY_S)
        return self.chat.engine.load().check_room_for_conversation()

    async def clip_of(self, ref_audio: str | None, voice: str, speaks: bool) -> Clip | None:
        """Returns the clip of a call: its own, or else a stored voice's, or else the model's sample."""
        if ref_audio:
            return await self.clip(ref_audio)
        if voice_key(voice) != "default" and (stored := await self._opening.run(self.store.read, voice)):
            return stored[1]
        if voice_key(voice) not in ("default", *OPENAI_VOICES) and not self.compat.ignores_unknown_voices:
            problem = f"there is no voice called {voice!r:.60}; GET /v1/audio/voices lists them"
            raise Refusal(400, problem, "voice_not_found", "voice")
        if speaks and self.conversations.prompts.sample_voice is None:
            problem = "this model came with no sample voice; give a clip as ref_audio, or name a stored voice"
            raise Refusal(400, problem, "ref_audio_required", "ref_audio")
        return self.conversations.prompts.sample_voice if speaks else None

    async def converse(
        self, options: DuplexOptions, clip: Clip | None, sink: Callable[[Unit | Exception], None]
    ) -> Conversation:
        """Opens a conversation whose sink is called on the event loop."""
        pass_on = functools.partial(on_this_loop(), sink)
        opening = self._opening.submit(self.conversations.open, options, clip, pass_on, pcm16=True)
        try:
            return await asyncio.wrap_future(opening)
        except asyncio.CancelledError:
            opening.add_done_callback(_close_unwanted)
            raise


def _close_unwanted(opening: concurrent.futures.Future[Conversation]) -> None:
    if not (opening.cancelled() or opening.exception()):
        opening.result().close()
