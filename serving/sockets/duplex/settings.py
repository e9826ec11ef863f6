"""Holds a call's settings, lays a session.update over them, and says which may not change."""

import dataclasses
import hashlib
from typing import Any

from omnijax.duplex.conversation import RETUNABLE, Conversations, DuplexPrompts
from omnijax.duplex.options import MAX_UNIT_TOKENS, DuplexOptions
from omnijax.serving import limits
from omnijax.serving.errors import Refusal
from omnijax.serving.schema import CustomVoice
from omnijax.serving.sockets.duplex import schema
from omnijax.serving.sockets.duplex.sound import INPUTS, OUTPUTS, SoundFormat

WINDOW = (
    "sliding_window_mode",
    "basic_window_high_tokens",
    "basic_window_low_tokens",
    "context_max_units",
    "context_previous_max_tokens",
)
_NOT_EXTRAS = ("instructions", "speak", "allow_special_tokens", "context_rows", *WINDOW)
_EXTRAS = [field.name for field in dataclasses.fields(DuplexOptions) if field.name not in _NOT_EXTRAS]
_CODES = {
    **dict.fromkeys(WINDOW, "sliding_window_update_unsupported"),
    **{name: f"{name}_update_unsupported" for name in ("instructions", "ref_audio", "voice")},
}


@dataclasses.dataclass(frozen=True)
class Settings:
    """Holds all that a client has chosen."""

    options: DuplexOptions
    input: SoundFormat
    output: SoundFormat
    ref_audio: bytes | None = None  # a digest, since the clip may be large
    voice: str = "default"
    auto_response: bool = False
    turn_detection: schema.TurnDetection | None = None
    idle_timeout_s: float = limits.CALL_IDLE_S
    script: schema.Script | None = None

    def updated(self, asked: schema.Session, prompts: DuplexPrompts) -> "Settings":
        """Returns these settings with what a session.update names. A null changes nothing but `turn_detection`."""
        audio, extras = asked.audio or schema.Directions(), asked.extra_body or schema.Extras()
        voice = asked.voice or audio.output.voice
        heard = asked.input_audio_format or audio.input.format, asked.sample_rate_hz or audio.input.sample_rate_hz
        spoken = asked.output_audio_format or audio.output.format, audio.output.sample_rate_hz
        digest = hashlib.sha256(asked.ref_audio.encode(errors="replace")).digest() if asked.ref_audio else None
        return Settings(
            options=_options(self.options, asked, extras),
            input=self.input.updated(*heard, INPUTS, prompts.input_rate, "input_audio_format"),
            output=self.output.updated(*spoken, OUTPUTS, prompts.sample_rate, "output_audio_format").as_output(),
            ref_audio=digest or self.ref_audio,
            voice=(voice.id if isinstance(voice, CustomVoice) else voice) or self.voice,
            auto_response=self.auto_response if extras.auto_response is None else extras.auto_response,
            turn_detection=_turn_detection(self.turn_detection, asked, audio.input),
            idle_timeout_s=asked.idle_timeout_s or self.idle_timeout_s,
            script=extras.script or self.script,
        )

    def refusal_of(self, later: "Settings") -> Refusal | None:
        """Returns the error for a change that an open conversation cannot follow, if there is one."""
        before, after = self._fixed(), later._fixed()
        if name := next((name for name in before if before[name] != after[name]), None):
            message = f"{name} cannot be changed once the session has been created; open another"
            return Refusal(400, message, _CODES.get(name, "session_update_unsupported"), name)
        return None

    def described(self) -> dict[str, Any]:
        """Returns the settings as clients are shown them."""
        options, rule = self.options, self.turn_detection and self.turn_detection.model_dump()
        modalities = ["audio", "text"] if options.speak else ["text"]
        return {
            "modalities": modalities,
            "output_modalities": modalities[:1],
            "instructions": options.instructions,
            "voice": self.voice,
            "temperature": options.temperature,
            "max_output_tokens": options.max_unit_tokens,
            "input_audio_format": self.input.name,
            "output_audio_format": self.output.name,
            "sample_rate_hz": self.input.rate,
            "turn_detection": rule,
            "audio": {
                "input": {"format": self.input.described(), "turn_detection": rule},
                "output": {"format": self.output.described(), "voice": self.voice},
            },
            "idle_timeout_s": self.idle_timeout_s,
            "extra_body": {"auto_response": self.auto_response}
            | {name: getattr(options, name) for name in (*WINDOW, *_EXTRAS)},
        }

    def _fixed(self) -> dict[str, Any]:
        options = {name: value for name, value in vars(self.options).items() if name not in RETUNABLE}
        voice = {"ref_audio": self.ref_audio, "voice": None if self.ref_audio else self.voice}
        return {"modalities": options.pop("speak"), **options, **voice, "script": self.script}


def default_settings(conversations: Conversations) -> Settings:
    """Returns the settings of a session that names none."""
    rates = conversations.prompts.input_rate, conversations.prompts.sample_rate
    return Settings(
        conversations.options({}, served=True), SoundFormat("pcm16", rates[0]), SoundFormat("pcm16", rates[1])
    )


def _options(options: DuplexOptions, asked: schema.Session, extras: schema.Extras) -> DuplexOptions:
    more, limit = extras.model_extra or {}, asked.max_output_tokens
    with schema.coded("invalid_sliding_window_config"):
        options = options.updated({name: more.get(name) for name in WINDOW})
    named = {
        "instructions": asked.instructions,
        "initial_user_text": asked.initial_user_text,
        "speak": asked.modalities and asked.modalities == ["audio"],
        "temperature": asked.temperature,
        "max_unit_tokens": limit and (MAX_UNIT_TOKENS if limit == "inf" else min(max(limit, 2), MAX_UNIT_TOKENS)),
        "context_rows": extras.script and extras.script.context_rows,
    }
    return options.updated({name: more.get(name) for name in _EXTRAS}).updated(named)


def _turn_detection(
    rule: schema.TurnDetection | None, *places: schema.Session | schema.Direction
) -> schema.TurnDetection | None:
    for given in (place.turn_detection for place in places if "turn_detection" in place.model_fields_set):
        if isinstance(given, dict):
            given = (rule.model_dump() if rule else {}) | {k: v for k, v in given.items() if v is not None}
        with schema.coded("unsupported_turn_detection"):
            return None if given is None else schema.TurnDetection.model_validate(given)
    return rule
