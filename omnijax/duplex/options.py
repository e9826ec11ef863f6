"""Defines and checks the options of a conversation in full duplex, which are the same in Python and on the socket."""

import dataclasses
from collections.abc import Mapping
from typing import Any, Literal

from omnijax.errors import InputError
from omnijax.options import FLAG, Rule, checked_by, integer_rule, is_text, number_rule

MAX_TEXT_CHARS = 100_000
MAX_UNIT_TOKENS = 20
MAX_IMAGES, MAX_SLICES = 2, 9  # of one unit
WINDOW_MODES = ("basic", "context", "off")


@dataclasses.dataclass(frozen=True, kw_only=True)
class DuplexOptions:
    """Holds the options of a conversation. A model's defaults fill in those that a caller leaves out."""

    instructions: str = ""
    initial_user_text: str = ""  # The model begins by answering it.
    speak: bool = True  # Without it a speaking unit has text alone.
    greedy: bool = False  # for the text and the codes alike
    seed: int = 0
    allow_special_tokens: bool = False

    temperature: float = 0.7
    top_k: int = 20
    top_p: float = 0.8
    repetition_penalty: float = 1.05
    length_penalty: float = 1.1  # Above 1, turns last longer.
    max_unit_tokens: int = MAX_UNIT_TOKENS  # with the token that ends the unit
    character_cap: int = 0  # A unit's text stays shorter than this, unless it is 0.
    force_listen_count: int = 0  # So many first units only listen.

    talker_temperature: float = 0.8
    talker_top_k: int = 0
    talker_top_p: float = 1
    talker_repetition_penalty: float = 1.05
    talker_penalty_spans_turn: bool = False  # Otherwise the penalty knows only the unit's own codes.
    last_unit_codes: int = 25  # More let the talker finish its sentence in a turn's last unit.
    pad_units: bool = True  # Silence in front brings a turn's first sound to a whole unit.

    sliding_window_mode: Literal["basic", "context", "off"] = "basic"
    basic_window_high_tokens: int = 4000
    basic_window_low_tokens: int = 3500
    context_max_units: int = 24
    context_previous_max_tokens: int = 500

    context_rows: int = 0  # For timing: the conversation starts with this many rows, as if it had long been going.

    def updated(self, given: Mapping[str, Any]) -> "DuplexOptions":
        """Returns these options with the given values that are not None. Raises `InputError` for a wrong one."""
        options = dataclasses.replace(self, **(given := checked_by(_RULES, given)))
        high, low = options.basic_window_high_tokens, options.basic_window_low_tokens
        if low < high:
            return options
        if "basic_window_low_tokens" not in given:
            return dataclasses.replace(options, basic_window_low_tokens=high * 7 // 8)
        problem = f"basic_window_low_tokens must be below basic_window_high_tokens, which is {high}, not {low}"
        raise InputError(problem, "basic_window_low_tokens")


_DRAWING = {
    "temperature": number_rule(0, 1000),
    "top_k": integer_rule(-1, 2**31 - 1, "a whole number (0 or -1 keeps every token)"),
    "top_p": number_rule(0, 1),
    "repetition_penalty": number_rule(0.001, 1000),
}
_TEXT: Rule = (lambda x: is_text(x) and len(x) <= MAX_TEXT_CHARS, f"a text of at most {MAX_TEXT_CHARS:,} characters")


def _count(least: int, most: int = 1_000_000) -> Rule:
    return integer_rule(least, most, f"a whole number from {least} to {most:,}")


_RULES: dict[str, Rule] = {
    **dict.fromkeys(("instructions", "initial_user_text"), _TEXT),
    **dict.fromkeys(("speak", "greedy", "allow_special_tokens", "talker_penalty_spans_turn", "pad_units"), FLAG),
    **dict.fromkeys(("character_cap", "force_listen_count", "context_previous_max_tokens", "context_rows"), _count(0)),
    **dict.fromkeys(("basic_window_low_tokens", "context_max_units"), _count(1)),
    **_DRAWING,
    **{f"talker_{name}": rule for name, rule in _DRAWING.items()},
    "seed": integer_rule(-(2**63), 2**64 - 1, "a 64-bit integer"),
    "length_penalty": number_rule(0.001, 1000),
    "max_unit_tokens": _count(2, MAX_UNIT_TOKENS),
    "last_unit_codes": _count(25, 250),
    "basic_window_high_tokens": _count(2),
    "sliding_window_mode": (lambda x: isinstance(x, str) and x in WINDOW_MODES, "basic, context or off"),
}
