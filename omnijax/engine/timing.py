"""Times a device's empty steps, to learn the pace that it can keep."""

import bisect
import time

from omnijax.backend import runtime
from omnijax.engine.device import Device
from omnijax.engine.pace import Pace
from omnijax.engine.plan import GeneratorPlan, TransformPlan, WindowPlan
from omnijax.engine.readers import MAX_ROUNDS_PER_SOURCE_STEP

_TYPICAL_CHUNK = 4  # items
_WINDOWS_SHARE = 8  # About one stream in this many has a window in a call.


def measure_pace(device: Device) -> Pace:
    """Times a round for several numbers of streams. It must follow `warm_up`, and nothing else may be running."""
    slots = min(plan.slots for plan in device.plan.values())
    counts = sorted({min(2**power, slots) for power in range(slots.bit_length() + 1)})
    step_s = [sum(_round_share_s(device, name, streams) for name in device.plan) for streams in counts]
    if not runtime.on_gpu():  # A CPU pays for a bucket's padding, so five streams cost what eight do.
        step_s = [step_s[bisect.bisect_left(counts, streams + 1)] for streams in range(slots)]
        counts = list(range(1, slots + 1))
    frame_s = max((plan.item_s for plan in device.plan.values() if isinstance(plan, TransformPlan)), default=0)
    return Pace(counts, step_s, frame_s)


def _round_share_s(device: Device, name: str, streams: int) -> float:
    """Returns the time that the named stage takes for one frame of each of that many streams."""
    if isinstance(plan := device.plan[name], WindowPlan):
        size = min(max(streams // _WINDOWS_SHARE, 1), plan.buckets[-1])
        return _step_s(device, name, size, size) * streams / (size * plan.max_chunk)
    generates = isinstance(plan, GeneratorPlan)
    size = min(streams if generates else _TYPICAL_CHUNK * streams, plan.buckets[-1])
    has_reader = generates and any(edge.source == name and not edge.capacity for edge in device.edges)
    rounds = MAX_ROUNDS_PER_SOURCE_STEP if has_reader else 1
    return _step_s(device, name, size, size * generates) * streams / size / rounds


def _step_s(device: Device, name: str, items: int, segments: int) -> float:
    """Returns the shorter time of two empty steps."""
    times = []
    for _ in range(2):
        started = time.monotonic()
        device.run(name, [], items, segments).block_until_ready()
        times.append(time.monotonic() - started)
    return min(times)
