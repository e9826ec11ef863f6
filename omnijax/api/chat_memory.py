"""Divides a device's memory between a model's replies in turns and its conversations in full duplex."""

import contextlib
import functools
import logging

from omnijax.api.load_choices import checked_streams, default_streams
from omnijax.backend import runtime
from omnijax.duplex import plan as duplex_plan
from omnijax.duplex.model import DuplexModel
from omnijax.duplex.plan import DuplexPlan
from omnijax.engine.pipeline import Pipeline
from omnijax.engine.plan import Plan, context_rows, is_small, make_plan, num_bytes
from omnijax.errors import DeviceMemoryError, InputError

logger = logging.getLogger(__name__)

_GPU_SERVER_CONVERSATIONS, _GPU_CONVERSATIONS, _CPU_CONVERSATIONS, _CPU_CONVERSATIONS_OF_A_LARGE_MODEL = 128, 8, 16, 1
_LEAST_STREAMS, _LEAST_REPLY_ROWS = 2, 4096
_REPLIES_SHARES = (1 / 10, 1 / 9, 1 / 8, 1 / 6, 1 / 4, 1 / 3, 1 / 2, 3 / 4)  # of the memory that the weights leave
_LIBRARYS_SHARE = 1 / 3  # Outside a server, conversations take no more of it unless they are asked for.


def divide_memory(
    shapes: Pipeline,
    duplex: DuplexModel | None,
    free_bytes: int,
    *,
    max_streams: int | None,
    max_conversations: int | None,
    for_server: bool,
    gpu: bool | None = None,
) -> tuple[Plan, DuplexPlan | None]:
    """Gives replies the least share that serves them, conversations what they can use, and replies the rest."""
    if max_conversations is not None and (not isinstance(max_conversations, int) or max_conversations < 0):
        problem = f"max_conversations must be a whole number, 0 or more, not {max_conversations!r}"
        raise InputError(problem, "max_conversations")
    if max_conversations and not duplex:
        raise InputError("this model does not converse in full duplex, so omit max_conversations", "max_conversations")
    gpu = runtime.on_gpu() if gpu is None else gpu
    streams = checked_streams(max_streams, default_streams(shapes, for_server))
    replies = functools.partial(make_plan, shapes, max_streams=streams, gpu=gpu, exact=max_streams is not None)
    alone = replies(free_bytes)
    if not duplex or max_conversations == 0:
        return alone, None
    spare, room = free_bytes - num_bytes(list(shapes.stages.values())), 0
    least_streams = max_streams or min(_slots(alone), _LEAST_STREAMS)
    fewest = functools.partial(replies, max_streams=least_streams, exact=True)
    for share in _REPLIES_SHARES:
        with contextlib.suppress(DeviceMemoryError):
            rest = int(spare * (1 - share))
            if context_rows(fewest(free_bytes - rest)) >= min(context_rows(alone), _LEAST_REPLY_ROWS):
                room = rest if for_server or max_conversations else min(rest, int(spare * _LIBRARYS_SHARE))
                break
    if gpu:
        usual = _GPU_SERVER_CONVERSATIONS if for_server else _GPU_CONVERSATIONS
    else:
        usual = _CPU_CONVERSATIONS if is_small(shapes) else _CPU_CONVERSATIONS_OF_A_LARGE_MODEL
    try:
        plan = duplex_plan.make_plan(
            duplex, room, most=max_conversations or usual, gpu=gpu, exact=bool(max_conversations)
        )
    except DeviceMemoryError as error:
        if max_conversations:
            raise
        logger.warning("This model can only reply in turns here: %s", error)
        return alone, None
    usual_plan = replies(free_bytes - plan.num_bytes)  # It prefers one long context to a second stream.
    return usual_plan if _slots(usual_plan) >= least_streams else fewest(free_bytes - plan.num_bytes), plan


def _slots(plan: Plan) -> int:
    return next(iter(plan.values())).slots
