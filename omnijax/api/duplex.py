"""Holds a conversation in full duplex from Python, one unit at a time."""

import queue
import weakref
from typing import Any

from omnijax.duplex.conversation import Conversations, Unit
from omnijax.duplex.options import DuplexOptions


class DuplexSession:
    """Listens to a second of sound at each `push`, and may answer it. Closing it, or dropping it, frees its memory.

    Sessions that are pushed from several threads share passes over the weights.
    """

    def __init__(self, conversations: Conversations, options: DuplexOptions, clip: Any) -> None:
        self.options, self.sample_rate = options, conversations.prompts.sample_rate
        self._inbox = queue.SimpleQueue[Unit | Exception]()
        self._conversation = conversations.open(options, clip, self._inbox.put)
        self._close = weakref.finalize(self, self._conversation.close)

    def push(self, samples: Any, image: Any = None, max_slices: int = 1, *, force_listen: bool = False) -> Unit:
        """Hears one unit, and returns what the model makes of it.

        Args:
            samples: One second of mono sound at 16 kHz, as floats or int16.
            image: A camera frame, as a path, a file's bytes or uint8 [height, width, 3].
            max_slices: Above 1, a large frame is also seen in up to so many slices.
            force_listen: Makes this unit listen, and ends the model's turn if it is in one.
        """
        conversation = self._conversation
        frames = None if image is None else conversation.see([image], max_slices)
        index = conversation.push(samples, frames, force_listen=force_listen)
        # An earlier call may have been cut short by Ctrl-C, and have left its unit here.
        while isinstance(unit := self._inbox.get(), Unit):
            if unit.index == index:
                return unit
        raise unit

    def interrupt(self) -> None:
        """Ends the model's turn, so that the next unit listens. The model still remembers all that was said."""
        self._conversation.interrupt()

    def close(self) -> None:
        """Ends the conversation."""
        self._close()
        if error := self._conversation.error:  # Another thread may be waiting in `push`.
            self._inbox.put(error)

    def __enter__(self) -> "DuplexSession":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
