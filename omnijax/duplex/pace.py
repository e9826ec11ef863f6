"""Times waves of scripted units, to learn how many conversations a device can keep in real time."""

import queue
import time
from collections.abc import Callable
from typing import Any

import numpy as np

from omnijax.duplex.delays import LATE_S
from omnijax.duplex.messages import Opening, Push, Rows, Script
from omnijax.duplex.model import DuplexModel
from omnijax.duplex.options import DuplexOptions
from omnijax.duplex.plan import DuplexPlan
from omnijax.engine.client import Line
from omnijax.engine.request import Failed

_WAVES = (1, 4, 16, 32)  # units
_TRIES = 3
_SCRIPT = Script(words=4)
_SMALL_WINDOW = DuplexOptions(basic_window_high_tokens=200, basic_window_low_tokens=100)

Connect = Callable[[Opening, Callable[[Any], None]], Line]


def measure_capacity(connect: Connect, model: DuplexModel, plan: DuplexPlan) -> int:
    """Returns how many units a second the device speaks in waves that are short enough. Nothing else may be running.

    A unit may have to wait for one wave, and then takes another.
    """
    capacity, most = 0.0, min(plan.slots, plan.vocoders - 1)
    for size in sorted({min(size, most) for size in _WAVES}):
        if 2 * (seconds := _wave_s(connect, model, size)) > LATE_S:
            return max(int(capacity), int(LATE_S * size / seconds), 1)
        capacity = max(capacity, size / seconds)
    return int(capacity)


def _wave_s(connect: Connect, model: DuplexModel, size: int) -> float:
    """Returns the shortest time in which that many conversations each speak a unit."""
    events, times, prompt = queue.SimpleQueue[Any](), [], Rows(np.zeros(1, np.int32))
    opening = Opening(_SMALL_WINDOW, prompt, prompt, model.any_voice() if model.talker else None)
    push = Push(np.zeros(model.facts.unit_samples, np.float32), script=_SCRIPT)

    def wait() -> None:
        for event in (events.get() for _ in range(size)):
            if isinstance(event, Failed):
                raise event.error

    lines = [connect(opening, events.put) for _ in range(size)]
    wait()
    for _ in range(_TRIES):
        started = time.monotonic()
        for line in lines:
            line.send(push)
        wait()
        times.append(time.monotonic() - started)
    for line in lines:
        line.close()
        events.get()
    return min(times)
