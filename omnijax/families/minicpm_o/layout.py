"""Lays a conversation in turns out as the thinker's rows, with the authors' markers around its media."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from omnijax.chat.layout import Layout
from omnijax.chat.messages import Message
from omnijax.chat.model import Prompt, Run
from omnijax.families.minicpm_o.media import Heard, MediaReader, Seen
from omnijax.families.minicpm_o.tokens import Tokens


class TurnLayout(Layout):
    """Gathers a prompt whose rows are an id, and 0 or `HAS_VECTOR`."""

    def __init__(self, tokens: Tokens, reader: MediaReader, tokenise: Callable[[str], list[int]]) -> None:
        super().__init__(tokens.message_start, tokens.message_end, tokenise)
        self._tokens, self._reader, self._num_images = tokens, reader, 0

    def add_message(self, message: Message, media: dict[str, Sequence[Any]]) -> None:
        """Adds a message, with a line feed between its parts. Its clips are encoded as one."""
        clips = [media[part.where][0] for part in message.parts if not isinstance(part, str) and part.kind == "audio"]
        joined, heard = self._reader.joined(clips) if clips else None, 0
        self.begin_turn(message.role)
        for index, part in enumerate(message.parts):
            self.add_text("\n" * bool(index))
            if isinstance(part, str):
                self.add_text(part)
                continue
            if joined and part.kind == "audio":
                self._add_audio(joined, heard, heard := heard + media[part.where][0].tokens)
            else:
                (self._add_image if part.kind == "image" else self._add_video)(*media[part.where])
            self.mark()
        self.end_turn()

    def prompt(self) -> Prompt:
        prompt = super().prompt()
        return prompt._replace(rows=prompt.rows[:, [0, -1]])

    def _add_audio(self, clip: Heard, start: int, end: int) -> None:
        self._enclose(Run(clip, slice(start, end), "audio"), self._tokens.audio_start, self._tokens.audio_end)

    def _add_image(self, image: Seen) -> None:
        tokens, size = self._tokens, image.config.queries
        if self._reader.slicing.numbers_images:
            self.add_controls(tokens.number_start)
            self.add_text(str(self._num_images))
            self.add_controls(tokens.number_end)
        self._num_images += 1
        self._enclose(Run(image, slice(0, size), "image"), tokens.image_start, tokens.image_end)
        for index in range(image.cut.pieces - 1):
            self.add_text("\n" if index and not index % image.cut.columns else "")
            rows = slice((index + 1) * size, (index + 2) * size)
            self._enclose(Run(image, rows, "image"), tokens.slice_start, tokens.slice_end)

    def _add_video(self, video: Seen, sound: Heard | None = None) -> None:
        """Adds frames with no numbers. Each is followed by its share of the sound, or else by a line feed."""
        tokens, size = self._tokens, video.config.queries
        edges = (np.arange(video.pictures + 1) * (sound.tokens if sound else 0) // video.pictures).tolist()
        for index in range(video.pictures):
            self.add_text("\n" if index and not sound else "")
            rows = slice(index * size, (index + 1) * size)
            self._enclose(Run(video, rows, "video"), tokens.image_start, tokens.image_end)
            if sound and edges[index] < edges[index + 1]:
                self._add_audio(sound, edges[index], edges[index + 1])

    def _enclose(self, run: Run, before: int, after: int) -> None:
        self.add_controls(before)
        self.add_vectors(run, self._tokens.vector)
        self.add_controls(after)
