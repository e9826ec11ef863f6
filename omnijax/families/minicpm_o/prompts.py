"""Makes the inputs of the thinker, the talker and the vocoder from a conversation in turns."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np

from omnijax.chat.messages import MediaPart, Message
from omnijax.chat.model import THINKER, ChatPrompts, Medium, Prompt
from omnijax.chat.options import ChatOptions
from omnijax.convert.checkpoint import Checkpoint
from omnijax.engine.client import EngineClient
from omnijax.engine.request import GeneratorInput, TransformInput
from omnijax.families.minicpm_o.duplex_prompts import MiniCpmDuplexPrompts
from omnijax.families.minicpm_o.hearing import HEARING
from omnijax.families.minicpm_o.layout import TurnLayout
from omnijax.families.minicpm_o.media import Heard, MediaReader
from omnijax.families.minicpm_o.slicing import Slicing
from omnijax.families.minicpm_o.tokens import Tokens
from omnijax.families.minicpm_o.turn_stages import talker_rows
from omnijax.families.minicpm_o.vocoder.stage import vocoder_input
from omnijax.families.minicpm_o.voice.choosing import Voices
from omnijax.families.minicpm_o.voice.features import SPEAKING_RATE
from omnijax.media.videos import sound_track
from omnijax.text.tokenizer import Tokenizer

if TYPE_CHECKING:
    from omnijax.families.minicpm_o.model import MiniCpmConfig

_NO_THOUGHTS = "<think>\n\n</think>\n\n"
_EXPECTED_TOKENS, _CODES_PER_TOKEN = 256, 8


class MiniCpmPrompts(ChatPrompts):
    """Follows the authors' chat template, and has their library's defaults, with one beam."""

    speech_system = "As an assistant, you will speak using this voice style."
    defaults = ChatOptions(
        max_tokens=4096,
        temperature=0.7,
        top_k=100,
        top_p=0.8,
        repetition_penalty=1.02,
        max_codes=2047,
        talker_temperature=0.8,
        talker_top_k=25,
        talker_top_p=0.85,
        talker_repetition_penalty=1.05,
        fps=1,
    )
    clones_voices = talks_afterwards = True

    def __init__(self, config: "MiniCpmConfig", files: Checkpoint, context_rows: int) -> None:
        self._config, self._context_rows = config, min(context_rows, config.thinker.max_rows)
        self.tokenizer = Tokenizer(files.tokenizer_file())
        self.tokens, slicing = Tokens.of(files, self.tokenizer), Slicing.of(files)
        self.end_token, self.other_end_tokens = self.tokens.message_end, (self.tokens.end_of_text,)
        self.reader = MediaReader(config.hearing, config.vision, slicing)
        self.served_pixels = slicing.max_slices * slicing.resolution**2
        self.voices, self.sample_rate = (("default",), SPEAKING_RATE) if config.talker else ((), 0)
        self.cloning = Voices(files)
        self.duplex = MiniCpmDuplexPrompts(
            self.tokenizer, self.tokens, self.reader, self.cloning, speaks=bool(self.voices)
        )

    def for_speech(self, messages: list[Message], stored: bytes | None, options: ChatOptions) -> list[Message]:
        is_wanted = stored or options.speech_system
        return self.cloning.introduced(messages, stored, self.speech_system) if is_wanted else messages

    def open_media(self, part: MediaPart, options: ChatOptions) -> Sequence[Medium]:
        reader = self.reader
        if part.kind == "audio":
            return [reader.audio(part.source, part.where)]
        if part.kind == "image":
            most = 1 if part.detail == "low" else options.max_slices or reader.slicing.max_slices
            if options.max_pixels:
                most = min(most, max(options.max_pixels // reader.slicing.resolution**2, 1))
            return [reader.image(part.source, part.where, most)]
        video, sound = reader.video(part.source, part.where, options.fps), part.sound
        if sound is None and options.use_audio_in_video:
            sound = sound_track(part.source, part.where)
        return [video] if sound is None else [video, reader.audio(sound, part.where)]

    def prompt(self, messages: Sequence[Message], media: dict[str, Sequence[Medium]], options: ChatOptions) -> Prompt:
        tokenise = self.tokenizer.template if options.allow_special_tokens else self.tokenizer.literal
        layout = TurnLayout(self.tokens, self.reader, tokenise)
        for message in messages:
            layout.add_message(message, media)
        layout.begin_turn("assistant")
        has_sound = any(each.stage == HEARING for opened in media.values() for each in opened)
        layout.add_controls(
            *self.tokenizer.template(_NO_THOUGHTS), *[self.tokens.tts_bos] * (options.speak or has_sound)
        )
        return layout.prompt()

    def room(self, prompt_rows: int) -> int:
        return self._context_rows - prompt_rows

    def inputs(
        self, prompt: Prompt, vectors: np.ndarray | None, options: ChatOptions
    ) -> dict[str, GeneratorInput | TransformInput]:
        ends = self.end_token, *self.other_end_tokens
        thinker = GeneratorInput(
            rows=prompt.rows,
            vectors=vectors,
            marks=prompt.marks,
            max_frames=options.max_tokens + options.speak,  # A token can be spoken only once it has been fed.
            expected_frames=_EXPECTED_TOKENS,
            extras=(options.frequency_penalty, options.presence_penalty, options.min_tokens, *ends),
            **options.drawing(),
        )
        return {THINKER: thinker}

    def cloning_input(
        self, prompt: Prompt, stored: bytes | None, options: ChatOptions, engine: EngineClient
    ) -> TransformInput:
        first = next((run.medium for run in prompt.runs if isinstance(run.medium, Heard)), None)
        return vocoder_input(self.cloning.of_reply(stored, first, engine), options.seed, options.noise)

    def talker_input(self, frames: np.ndarray, count: int, options: ChatOptions) -> GeneratorInput | None:
        config, spoken = self._config.talker, self.spoken(frames[:count, 0].tolist())
        assert config
        # Half of the talker's rows hold far more text than the other half's codes can say.
        room = min(self._context_rows, config.max_rows)
        vectors = np.ascontiguousarray(frames[1:, 1:][spoken][: room // 2 - 1]).view(np.float32)
        if not len(vectors):
            return None
        rows = talker_rows(config, len(vectors))
        return GeneratorInput(
            rows=rows,
            vectors=vectors,
            max_frames=min(options.max_codes, room - len(rows) + 1),
            expected_frames=_CODES_PER_TOKEN * len(rows),
            **options.drawing("talker_"),
        )

    def spoken(self, tokens: list[int]) -> slice:
        """Returns which of a reply's tokens are spoken: those after the last start of speech, up to its end."""
        start = max((index + 1 for index, token in enumerate(tokens) if token == self.tokens.tts_bos), default=0)
        ends = self.tokens.tts_eos, self.end_token, *self.other_end_tokens
        return slice(start, next((at for at in range(start, len(tokens)) if tokens[at] in ends), len(tokens)))
