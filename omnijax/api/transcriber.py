"""Defines `Transcriber`, which `omnijax.load_transcriber` returns."""

import collections
import concurrent.futures
import contextlib
import numbers
from collections.abc import Callable, Generator
from typing import Any

from omnijax.audio.long_clips import LongClip, mono_blocks
from omnijax.engine.client import EngineClient
from omnijax.errors import InputError
from omnijax.listening.listener import Asked, Listener
from omnijax.listening.loudness import pieces
from omnijax.listening.passages import hear_piece
from omnijax.listening.steps import start
from omnijax.listening.transcript import Transcript
from omnijax.voices.references import WrappedClip

DEFAULT_TRANSCRIBER = "whisper-base"
MAX_PROMPT_CHARS = 10_000

_MOST_PIECES_AT_ONCE = 16


class Transcriber:
    """Turns speech into text. Calls from several threads are batched together, as are the pieces of a long clip.

    `model` has no weights where the engine is in another process.
    """

    def __init__(self, name: str, model: Any, listener: Listener, engine: EngineClient) -> None:
        self.name, self.model, self.listener, self.engine = name, model, listener, engine
        self._calls: set[object] = set()

    def transcribe(
        self,
        clip: LongClip | WrappedClip,
        language: str | None = None,
        word_timestamps: bool = False,
        *,
        prompt: str | None = None,
        temperature: float = 0,
        progress: Callable[[Transcript], None] | None = None,
    ) -> Transcript:
        """Returns what is said in a clip of up to 12 hours.

        Args:
            clip: A path, a file's bytes, an open binary file, or (samples, sample rate).
            language: A name or an ISO code. By default it is detected where the speech begins.
            word_timestamps: Also finds the times of each word.
            prompt: Text in the style of the speech, such as its names. Its last 223 tokens are used.
            temperature: That of the first try, from 0 to 1.
            progress: Is given the transcript of each piece of up to 30 s, in order. Its `duration` is the clip's
                so far. What it raises ends the call.
        """
        if isinstance(clip, WrappedClip):
            clip = clip.unwrap() or b""
        asked, parts = self._asked(language, word_timestamps, prompt, temperature), []
        with contextlib.closing(self._pieces_heard(clip, asked)) as heard:
            for part in heard:
                parts.append(part)
                if progress:
                    progress(part)
        return Transcript.joined(parts)

    def transcript_of(self, clip: LongClip | WrappedClip, param: str) -> str:
        """Returns the words of a voice's clip. Raises an error about the field `param` if there are none."""
        try:
            if text := self.transcribe(clip).text:
                return text
            raise InputError("no speech was heard in the clip; give its transcript, or use another")
        except InputError as error:
            raise InputError(str(error), param) from None

    def warm_up(self) -> None:
        """Compiles every program now, so that no later call does."""
        self.engine.warm_up()

    def _asked(self, language: str | None, word_timestamps: bool, prompt: str | None, temperature: float) -> Asked:
        if not isinstance(temperature, numbers.Real) or not 0 <= temperature <= 1:
            raise InputError(f"temperature must be from 0 to 1, not {temperature!r:.40}", "temperature")
        if not isinstance(prompt, str | None) or len(prompt or "") > MAX_PROMPT_CHARS:
            raise InputError(f"prompt must be a text of at most {MAX_PROMPT_CHARS} characters", "prompt")
        code = self.listener.language_code(language)
        return Asked(code, bool(word_timestamps), (prompt or "").strip(), float(temperature))

    def _pieces_heard(self, clip: LongClip, asked: Asked) -> Generator[Transcript, None, None]:
        """Hears several pieces at once, once the language is known, and yields them in order."""
        rate, position, slots = self.listener.sample_rate, 0, self.engine.load().slots
        running = collections.deque[tuple[concurrent.futures.Future[Transcript], int, int]]()

        def oldest() -> Transcript:
            nonlocal asked
            future, first, end = running[0]
            heard = future.result()
            running.popleft()
            asked = asked._replace(language=asked.language or heard.language)
            return Transcript([each.shifted(first / rate) for each in heard.segments], asked.language, end / rate)

        self._calls.add(call := object())
        try:
            for samples in pieces(mono_blocks(clip, rate), rate, self.listener.window_samples):
                steps = hear_piece(self.listener, samples, asked._replace(is_first=not position))
                running.append((start(self.engine, steps), position, position := position + len(samples)))
                # Calls share the slots, so that many long clips do not each hold many pieces.
                at_once = min(slots // len(self._calls), _MOST_PIECES_AT_ONCE)
                while len(running) > (at_once if asked.language else 0):
                    yield oldest()
            while running:
                yield oldest()
        finally:
            self._calls.remove(call)
            for future, _, _ in running:
                future.cancel()
