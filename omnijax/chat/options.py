"""Defines and checks the options of a reply, which are the same in Python, on the command line and over HTTP."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from omnijax.options import FLAG, Rule, checked_by, integer_rule, is_text, number_rule

MAX_STOPS, MAX_STOP_CHARS, MAX_SLICES = 16, 200, 36


@dataclasses.dataclass(frozen=True, kw_only=True, eq=False)
class ChatOptions:
    """Holds the options of a reply. A model's `defaults` fill in those that a request leaves out."""

    speak: bool = True
    voice: str = ""
    greedy: bool = False  # for the text and the codes alike
    seed: int = 0  # of the text, the codes and the noise
    max_tokens: int = 1024
    min_tokens: int = 0
    temperature: float = 0
    top_k: int = 0
    top_p: float = 1
    repetition_penalty: float = 1
    frequency_penalty: float = 0
    presence_penalty: float = 0
    stop: Sequence[str] = ()
    stop_token_ids: Sequence[int] = ()
    max_codes: int = 4096
    talker_temperature: float = 1
    talker_top_k: int = 0
    talker_top_p: float = 1
    talker_repetition_penalty: float = 1
    noise: np.ndarray | None = None  # in place of the vocoder's random start
    use_audio_in_video: bool = False
    fps: float = 2
    min_pixels: int | None = None
    max_pixels: int | None = None
    max_slices: int | None = None  # of an image, in a model that slices
    speech_system: bool = False  # Speech gets the system message that it needs, unless the messages have their own.
    allow_special_tokens: bool = False

    def updated(self, given: Mapping[str, Any]) -> "ChatOptions":
        """Returns these options with the given values that are not None. Raises `InputError` for a wrong one."""
        given = {**given, "stop": [given["stop"]]} if isinstance(given.get("stop"), str) else given
        return dataclasses.replace(self, **checked_by(_RULES, given))

    def drawing(self, prefix: str = "") -> dict[str, Any]:
        """Returns the sampling settings of a `GeneratorInput`, from the options that begin with `prefix`."""
        own = {name: getattr(self, prefix + name) for name in _DRAWING}
        own |= {"temperature": own["temperature"] * (not self.greedy), "top_k": min(max(own["top_k"], 0), 2**24)}
        return own | {"seed": self.seed, "stop_temperature": 0}


def _few(accepts: Callable[[Any], bool], wanted: str) -> Rule:
    def accepts_all(x: Any) -> bool:
        return isinstance(x, list | tuple) and len(x) <= MAX_STOPS and all(map(accepts, x))

    return accepts_all, f"at most {MAX_STOPS} {wanted}"


def _is_noise(x: Any) -> bool:
    array = np.asarray(x) if hasattr(x, "shape") else np.zeros(0)
    return array.ndim == 2 and array.dtype.kind == "f" and bool(np.isfinite(array).all())


_DRAWING = {
    "temperature": number_rule(0, 1000),
    "top_k": integer_rule(-1, wanted="a whole number (0 or -1 keeps every token)"),
    "top_p": number_rule(0, 1),
    "repetition_penalty": number_rule(0.001, 1000),
}
_RULES: dict[str, Rule] = {
    **dict.fromkeys(("speak", "greedy", "use_audio_in_video", "speech_system", "allow_special_tokens"), FLAG),
    **dict.fromkeys(("max_tokens", "max_codes"), integer_rule(1)),
    **dict.fromkeys(("min_pixels", "max_pixels"), integer_rule(1, 2**31, "a whole number from 1 to 2 ** 31")),
    **dict.fromkeys(("frequency_penalty", "presence_penalty"), number_rule(-2, 2)),
    **_DRAWING,
    **{f"talker_{name}": rule for name, rule in _DRAWING.items()},
    "voice": (is_text, "a name"),
    "seed": integer_rule(-(2**63), 2**64 - 1, "a 64-bit integer"),
    "max_slices": integer_rule(1, MAX_SLICES, f"a whole number from 1 to {MAX_SLICES}"),
    "min_tokens": integer_rule(0),
    "stop": _few(lambda x: is_text(x) and 0 < len(x) <= MAX_STOP_CHARS, f"texts of 1 to {MAX_STOP_CHARS} characters"),
    "stop_token_ids": _few(integer_rule(0)[0], "token ids"),
    "noise": (_is_noise, "an array of finite floats [frames, mel bins]"),
    "fps": number_rule(0.01, 60),
}
