"""An engine's process under `--gpus`: one card, and no routes."""

import contextlib
import logging
import os
import socket
import sys
import threading
from collections.abc import Sequence
from multiprocessing.connection import Connection
from typing import NamedTuple

from omnijax.backend import progress, runtime
from omnijax.errors import InputError, OmnijaxError
from omnijax.logs import log_to_stderr
from omnijax.serving.base_service import Served
from omnijax.serving.draining import log_peak_memory
from omnijax.serving.launch import ready_model
from omnijax.serving.settings import Launch
from omnijax.serving.workers.remote import SharedLoad, host_engine

logger = logging.getLogger(__name__)

_PROGRESS_EVERY_S = 0.5


class Card(NamedTuple):
    """Says where one engine runs."""

    name: str | None  # as CUDA_VISIBLE_DEVICES spells it; None for the CPU
    share: float = 1  # of its memory


def choose_cards(count: int) -> list[Card]:
    """Returns the first `count` visible cards. One that is listed several times is shared."""
    if not (visible := runtime.visible_cards()):
        logger.warning("No GPU is visible, so the %d engine%s will use the CPU", count, "s" * (count > 1))
        return [Card(None)] * count
    if len(visible) < count:
        raise InputError(
            f"--gpus is {count}, and {len(visible)} GPU{' is' if len(visible) == 1 else 's are'} visible. "
            "For two engines to share a card, name it twice, as in CUDA_VISIBLE_DEVICES=0,0"
        )
    return [Card(name, 1 / visible[:count].count(name)) for name in visible[:count]]


def run(launch: Launch, card: Card, ends: Sequence[socket.socket], load: SharedLoad, parent: Connection) -> None:
    """Serves the workers at `ends` until the main process closes `parent`, or ends.

    It sends that process the model's name and `EngineInfo` once they are known, and None once it is ready. If it
    cannot start, it sends the error. In between it sends its progress.
    """
    if card.name is not None:
        os.environ["CUDA_VISIBLE_DEVICES"] = card.name
    log_to_stderr(launch.log)
    is_ready, sending = threading.Event(), threading.Lock()

    def send(message: object) -> None:
        with sending:
            parent.send(message)

    def end_with_parent() -> None:
        with contextlib.suppress(EOFError, OSError):
            while not parent.poll(None if is_ready.is_set() else _PROGRESS_EVERY_S):
                send(progress.latest())
        if is_ready.is_set():
            log_peak_memory()
        os._exit(0)

    def announce(model: Served) -> None:
        send((model.name, model.engine.info))

    (watcher := threading.Thread(target=end_with_parent, daemon=True)).start()
    try:
        host_engine(ready_model(launch, announce, memory_share=card.share).engine, ends, load)
    except (OmnijaxError, OSError) as error:
        send(error)
    else:
        sys.setswitchinterval(0.001)  # The other threads here only pass messages on, and in batches if they wait.
        is_ready.set()
        send(None)
    watcher.join()
