"""Plans the memory of conversations: how many fit, how large their pools are, and which shapes are compiled."""

import dataclasses
import math
from typing import Any

import jax

from omnijax.duplex.context import most_unit_rows
from omnijax.duplex.model import DuplexModel, Facts, LanguageModel
from omnijax.duplex.options import MAX_IMAGES, MAX_SLICES, MAX_UNIT_TOKENS, DuplexOptions
from omnijax.duplex.turn import most_unread_rows
from omnijax.engine.plan import num_bytes, pages_for
from omnijax.errors import DeviceMemoryError
from omnijax.pallas_kernels import PAGE_ROWS

_SPEAKING_SHARE = 5 / 8  # The pools are sized for this share of the conversations to speak at once, if they all fit.
_TYPICAL_TURN_PAGES = 12  # 25 s of speech
_LEAST_CONTEXT_PAGES = 24  # what the `context` window takes
_BYTES_PER_SCORE = 20  # of temporary memory, while a token is drawn
_WEIGHTS_PER_TEMPORARY_BYTE = 24  # for all else that the programs hold for a moment
_GPU_SHAPES: dict[str, Any] = {"hearers": (2, 8, 16), "rows": (16, 128, 256, 512), "talkers": 16, "moved_rows": 512}
_CPU_SHAPES: dict[str, Any] = {"hearers": (2,), "rows": (32,), "talkers": 2, "moved_rows": 32}
_CPU_CACHE_BYTES = 128 << 20  # for windows longer than the default. A CPU's memory is other programs' too.
_GPU_SEGMENTS, _CPU_SEGMENTS = 64, 4
_TALKER_ROWS_EACH = 24  # A talker's step has so many rows for each of its turns.


@dataclasses.dataclass(frozen=True, kw_only=True)
class DuplexPlan:
    """Holds every size of the state and the programs. The scheduler knows the device by this alone."""

    slots: int
    pages: int  # of the thinker
    lent_pages: int  # those of them that no conversation may claim, since units with many pictures borrow them
    context_pages: int  # the most that one conversation may hold
    vocoders: int
    talker_pages: int
    turn_pages: int  # the most that one turn may hold
    hearers: tuple[int, ...]  # the numbers of units that the audio encoder is compiled for
    rows: tuple[int, ...]  # the numbers of rows that the thinker is compiled for
    segments: int  # how many conversations one of its steps takes at most
    talkers: int
    talker_rows: int
    moved_rows: int
    num_bytes: int = 0


def usual_pages(facts: Facts) -> int:
    """Returns how many pages a conversation with the default window claims."""
    return pages_for(DuplexOptions().basic_window_high_tokens + most_unit_rows(facts) + facts.picture_rows)


def make_plan(model: DuplexModel, room: int, *, most: int, gpu: bool, exact: bool = False) -> DuplexPlan:
    """Fits up to `most` conversations into `room` bytes beside the weights; with `exact`, that many or an error.

    Without `exact`, each has room for the default window. With it, they share the pages that are left.
    """
    facts, shapes = model.facts, _GPU_SHAPES if gpu else _CPU_SHAPES
    page, talker_page = _page_bytes(model.thinker), _page_bytes(model.talker)
    vocoder, beside_vocoders = model.vocoder_bytes() if model.talker else (0, 0)
    width, segments = model.thinker.backbone.config.width, _GPU_SEGMENTS if gpu else _CPU_SEGMENTS
    slot = num_bytes(jax.eval_shape(lambda: model.hearing.empty_state(1))) + 12 * MAX_UNIT_TOKENS * width
    turn, usual = vocoder + _TYPICAL_TURN_PAGES * talker_page, usual_pages(facts)
    lent = pages_for(most_unit_rows(facts) + (MAX_SLICES + MAX_IMAGES) * facts.picture_rows)
    turn_pages = max(facts.talker_rows // PAGE_ROWS, pages_for(most_unread_rows(facts) + facts.unit_codes))
    fixed = beside_vocoders + lent * page + turn_pages * talker_page
    fixed += num_bytes(model.thinker) // _WEIGHTS_PER_TEMPORARY_BYTE
    fixed += _BYTES_PER_SCORE * facts.num_tokens * sum(min(rows, segments) for rows in shapes["rows"])

    def needed(slots: int, turns: int, pages: int) -> int:
        return fixed + slots * slot + turns * turn + pages * page

    def usual_turns(slots: int) -> int:
        return math.ceil(slots * _SPEAKING_SHARE) + 1  # A voice takes a slot too.

    fitting = (slots for slots in range(most, 0, -1) if needed(slots, usual_turns(slots), slots * usual) <= room)
    slots = most if exact else next(fitting, 1)
    least_turns, least_pages = -(-slots // 2) + 1, max(slots * _LEAST_CONTEXT_PAGES, usual)
    if (least := needed(slots, least_turns, least_pages)) > room:
        raise DeviceMemoryError(
            f"{slots} conversation{'s need' if slots > 1 else ' needs'} {least / 1e9:.1f} GB beside the weights, and "
            f"{max(room, 0) / 1e9:.1f} GB are left; use {'a lower --max-conversations, ' * (slots > 1)}"
            "--quantize int8 or a larger device"
        )
    # The default window comes first, then a turn and a voice for everyone, and then longer windows.
    turns = min(max((room - needed(slots, 0, slots * usual)) // max(turn, 1), least_turns), 2 * slots)
    wanted = slots * facts.max_rows // PAGE_ROWS if gpu else _CPU_CACHE_BYTES // page
    pages = min((room - needed(slots, turns, 0)) // page, max(wanted, slots * usual))
    return DuplexPlan(
        slots=slots,
        pages=pages + lent,
        lent_pages=lent,
        context_pages=min(facts.max_rows // PAGE_ROWS, pages + lent),
        vocoders=turns,
        talker_pages=turns * _TYPICAL_TURN_PAGES + turn_pages,
        turn_pages=turn_pages,
        segments=segments,
        talker_rows=max(_TALKER_ROWS_EACH * shapes["talkers"], -(-most_unread_rows(facts) // 8) * 8),
        num_bytes=needed(slots, turns, pages),
        **shapes,
    )


def _page_bytes(model: LanguageModel | None) -> int:
    return num_bytes(jax.eval_shape(lambda: model.backbone.empty_cache(1))) if model else 0
