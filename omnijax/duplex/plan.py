"""Plans the memory of conversations: how many fit, how large their pools are, and which shapes are compiled."""

import dataclasses
from typing import Any

import jax

from omnijax.duplex.context import most_unit_rows
from omnijax.duplex.model import DuplexModel, Facts, LanguageModel
from omnijax.duplex.options import MAX_IMAGES, MAX_SLICES, MAX_UNIT_TOKENS, DuplexOptions
from omnijax.duplex.turn import most_unread_rows
from omnijax.engine.plan import num_bytes, pages_for
from omnijax.errors import DeviceMemoryError
from omnijax.pallas_kernels import PAGE_ROWS

_USUAL_VOICES = 16
_TALKER_PAGES_EACH = 6  # which let half of the conversations be 25 s into a turn
_LEAST_CONTEXT_PAGES = 23  # what the `context` window takes
_BYTES_PER_SCORE = 10  # of temporary memory, while a token is drawn
_WEIGHTS_PER_TEMPORARY_BYTE = 32  # for all else that the programs hold for a moment
_GPU_SHAPES: dict[str, Any] = {
    "hearers": (2, 8, 16),
    "rows": (16, 128, 256, 512),
    "segments": 64,
    "talkers": 16,
    "moved_rows": 512,
}
_CPU_SHAPES: dict[str, Any] = {"hearers": (2,), "rows": (32,), "segments": 4, "talkers": 2, "moved_rows": 32}
_CPU_CACHE_BYTES = 128 << 20  # for windows longer than the default. A CPU's memory is other programs' too.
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


def vocoders_for(conversations: int, voices: int) -> int:
    """Returns how many slots let half of the conversations speak at once, whichever they are. Each voice takes one."""
    turns = -(-conversations // 2)
    return turns + min(voices, turns)


def make_plan(model: DuplexModel, room: int, *, most: int, gpu: bool, exact: bool = False) -> DuplexPlan:
    """Fits up to `most` conversations into `room` bytes beside the weights; with `exact`, that many or an error.

    Without `exact`, each has room for the default window. With it, they may have room only for shorter ones.
    """
    facts, shapes = model.facts, _GPU_SHAPES if gpu else _CPU_SHAPES
    page, talker_page, usual = _page_bytes(model.thinker), _page_bytes(model.talker), usual_pages(facts)
    vocoder, beside_vocoders = model.vocoder_bytes() if model.talker else (0, 0)
    slot = num_bytes(jax.eval_shape(lambda: model.hearing.empty_state(1))) + _TALKER_PAGES_EACH * talker_page
    slot += 4 * (2 * MAX_UNIT_TOKENS + facts.unit_vectors) * model.thinker.backbone.config.width
    lent = pages_for(most_unit_rows(facts) + (MAX_SLICES + MAX_IMAGES) * facts.picture_rows)
    turn_pages = max(facts.talker_rows // PAGE_ROWS, pages_for(most_unread_rows(facts) + facts.unit_codes))
    fixed = beside_vocoders + lent * page + turn_pages * talker_page
    fixed += num_bytes(model.thinker) // _WEIGHTS_PER_TEMPORARY_BYTE
    fixed += _BYTES_PER_SCORE * facts.num_tokens * sum(min(rows, shapes["segments"]) for rows in shapes["rows"])

    def left(slots: int, vocoders: int, pages: int) -> int:
        return room - fixed - slots * slot - vocoders * vocoder - pages * page

    fitting = (n for n in range(most, 0, -1) if left(n, vocoders_for(n, _USUAL_VOICES), n * usual) >= 0)
    slots = most if exact else next(fitting, 1)
    least_pages = max(slots * _LEAST_CONTEXT_PAGES, usual)
    if (spare := left(slots, vocoders_for(slots, 1), least_pages)) < 0:
        raise DeviceMemoryError(
            f"{slots} conversation{'s need' if slots > 1 else ' needs'} {(room - spare) / 1e9:.1f} GB beside the "
            f"weights, and {room / 1e9:.1f} GB are left; use {'a lower --max-conversations, ' * (slots > 1)}"
            "--quantize int8 or a larger device"
        )
    # What is left goes to the usual voices, the default window, a turn and a voice for everyone, and longer windows.
    for_voices, for_all = (left(slots, 0, pages) // max(vocoder, 1) for pages in (least_pages, slots * usual))
    vocoders = max(min(for_voices, vocoders_for(slots, _USUAL_VOICES)), min(for_all, 2 * slots))
    wanted = slots * facts.max_rows // PAGE_ROWS if gpu else _CPU_CACHE_BYTES // page
    pages = min(left(slots, vocoders, 0) // page, max(wanted, slots * usual))
    return DuplexPlan(
        slots=slots,
        pages=pages + lent,
        lent_pages=lent,
        context_pages=min(facts.max_rows // PAGE_ROWS, pages + lent),
        vocoders=vocoders,
        talker_pages=slots * _TALKER_PAGES_EACH + turn_pages,
        turn_pages=turn_pages,
        talker_rows=max(_TALKER_ROWS_EACH * shapes["talkers"], -(-most_unread_rows(facts) // 8) * 8),
        num_bytes=room - left(slots, vocoders, pages),
        **shapes,
    )


def _page_bytes(model: LanguageModel | None) -> int:
    return num_bytes(jax.eval_shape(lambda: model.backbone.empty_cache(1))) if model else 0
