"""Makes the inputs of the thinker, the talker and the vocoder from a conversation."""

import functools
from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np

from omnijax.chat.messages import MediaPart, Message
from omnijax.chat.model import TALKER, THINKER, VOCODER, ChatPrompts, Medium, Prompt
from omnijax.chat.options import ChatOptions
from omnijax.convert.checkpoint import Checkpoint
from omnijax.engine.request import GeneratorInput, TransformInput
from omnijax.errors import CheckpointError
from omnijax.families.qwen_omni.layout import OmniLayout
from omnijax.families.qwen_omni.media import MediaReader
from omnijax.families.qwen_omni.speakers import Speaker, read_speakers
from omnijax.families.qwen_omni.vision import SERVED_CELLS, vision_config
from omnijax.families.qwen_omni.vocoder import vocoder_input
from omnijax.text.tokenizer import Tokenizer

if TYPE_CHECKING:
    from omnijax.families.qwen_omni.model import OmniConfig

_DEFAULT_SYSTEM = "You are a helpful assistant."
_VOICES = ("Chelsie", "Ethan")  # The first is the authors' default.
_TALKER_ROWS = 2  # after the thinker's prompt: the speaker, and the start
_EXPECTED_TOKENS, _EXPECTED_CODES = 256, 750
_LOW_DETAIL_PIXELS = 512 * 512


class OmniPrompts(ChatPrompts):
    """Follows the authors' chat template, and has their library's defaults."""

    speech_system = (
        "You are Qwen, a virtual human developed by the Qwen Team, Alibaba Group, capable of perceiving auditory and "
        "visual inputs, as well as generating text and speech."
    )
    defaults = ChatOptions(talker_temperature=0.9, talker_top_p=0.8, talker_top_k=40, talker_repetition_penalty=1.05)

    def __init__(self, config: "OmniConfig", files: Checkpoint, context_rows: int) -> None:
        self._config, self._context_rows = config, min(context_rows, config.max_rows)
        self.tokenizer, self.end_token = Tokenizer(files.tokenizer_file()), config.markup.turn_end
        if self.tokenizer.size > config.thinker.vocab_size:
            raise CheckpointError(f"{files.name}: the tokenizer has more ids than the thinker's table has rows")
        self._speakers = _speakers(config, files)
        self.voices = tuple(sorted(self._speakers, key=lambda name: name != _VOICES[0]))
        self.sample_rate = config.token2wav.sample_rate if config.token2wav else 0
        self._reader = MediaReader.of(files)
        self.served_pixels = SERVED_CELLS * vision_config(files.config).cell ** 2

    def open_media(self, part: MediaPart, options: ChatOptions) -> Sequence[Medium]:
        reader, pixels = self._reader, {"min_pixels": options.min_pixels, "max_pixels": options.max_pixels}
        if part.kind == "audio":
            return [reader.audio(part.source, part.where)]
        if part.kind == "image":
            if part.detail == "low":
                pixels["max_pixels"] = min(options.max_pixels or _LOW_DETAIL_PIXELS, _LOW_DETAIL_PIXELS)
            return [reader.image(part.source, part.where, **pixels)]
        video = reader.video(part.source, part.where, fps=options.fps, max_tokens=self._context_rows * 3 // 4, **pixels)
        if part.sound is not None:
            return [video, reader.audio(part.sound, part.where)]
        sound = reader.sound_of(part.source, part.where) if options.use_audio_in_video else None
        return [video, sound] if sound else [video]

    def prompt(self, messages: Sequence[Message], media: dict[str, Sequence[Medium]], options: ChatOptions) -> Prompt:
        tokenise = self.tokenizer.template if options.allow_special_tokens else self.tokenizer.literal
        layout, opening = OmniLayout(self._config.markup, tokenise), [Message("system", [_DEFAULT_SYSTEM])]
        for role, parts in [*opening * (messages[0].role != "system"), *messages]:
            layout.begin_turn(role)
            for part in parts:
                if isinstance(part, str):
                    layout.add_text(part)
                elif part.kind == "audio":
                    layout.add_audio(*media[part.where])
                else:
                    picture, *sound = media[part.where]
                    layout.add_picture(part.kind, picture, options.fps, *sound)
            layout.end_turn()
        layout.begin_turn("assistant")
        return layout.prompt()

    def room(self, prompt_rows: int) -> int:
        return self._context_rows - prompt_rows - _TALKER_ROWS

    def inputs(
        self, prompt: Prompt, vectors: np.ndarray | None, options: ChatOptions
    ) -> dict[str, GeneratorInput | TransformInput]:
        generator = functools.partial(GeneratorInput, marks=prompt.marks)
        thinker = generator(
            rows=prompt.rows,
            vectors=vectors,
            max_frames=options.max_tokens,
            expected_frames=_EXPECTED_TOKENS,
            extras=(options.frequency_penalty, options.presence_penalty, options.min_tokens),
            **options.drawing(),
        )
        if not (options.speak and self._config.token2wav):
            return {THINKER: thinker}
        speaker = self._speakers[options.voice]
        talker = generator(
            rows=self._talker_rows(prompt.rows, speaker.bos_token),
            max_frames=options.max_codes,
            expected_frames=_EXPECTED_CODES,
            **options.drawing("talker_"),
        )
        vocoder = vocoder_input(self._config.token2wav, options.seed, speaker.vector, options.noise)
        return {THINKER: thinker, TALKER: talker, VOCODER: vocoder}

    def _talker_rows(self, thinkers: np.ndarray, speaker_token: int) -> np.ndarray:
        config = self._config.talker
        assert config
        count, (last, top) = len(thinkers), thinkers[-1, 3:5]
        rows = np.zeros((count + _TALKER_ROWS, 7), np.int32)
        rows[:count, 2], rows[:count, 3:] = np.arange(count), thinkers[:, 1:5]
        rows[-2] = config.pad_code + 1, speaker_token + 1, 0, *[last + 1] * 3, max(top, last + 1)
        rows[-1] = config.start_code + 1, 0, count, *[last + 2] * 3, max(top, last + 2)
        return rows


def _speakers(config: "OmniConfig", files: Checkpoint) -> dict[str, Speaker]:
    if not config.token2wav:
        return {}
    if not files.tensors:  # random weights
        vectors = np.random.default_rng(0).standard_normal((len(_VOICES), config.token2wav.voice_width), np.float32)
        return {name: Speaker(token, vectors[token]) for token, name in enumerate(_VOICES)}
    speakers = read_speakers(files)
    if wrong := [name for name, each in speakers.items() if not 0 <= each.bos_token < config.thinker.vocab_size]:
        raise CheckpointError(f"{files.name}: the bos_token of the speaker {wrong[0]} is outside the vocabulary")
    return speakers
