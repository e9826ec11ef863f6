"""Finds the ids of the control tokens in a model's tokenizer, by their spelling."""

import dataclasses

from omnijax.convert.checkpoint import Checkpoint
from omnijax.errors import CheckpointError
from omnijax.text.tokenizer import Tokenizer

TOKENIZER_SETTINGS = "tokenizer_config.json"

SPELLINGS = {
    **{"message_start": "<|im_start|>", "message_end": "<|im_end|>", "end_of_text": "<|endoftext|>"},
    **{"unit_start": "<unit>", "unit_end": "</unit>", "image_start": "<image>", "image_end": "</image>"},
    **{"slice_start": "<slice>", "slice_end": "</slice>", "number_start": "<image_id>", "number_end": "</image_id>"},
    **{"vector": "<unk>", "audio_start": "<|audio_start|>", "audio_end": "<|audio_end|>"},
    **{name: f"<|{name}|>" for name in ("listen", "speak", "tts_bos", "tts_eos", "tts_pad")},
    **{name: f"<|{name}|>" for name in ("turn_eos", "chunk_eos", "chunk_tts_eos")},
}


@dataclasses.dataclass(frozen=True, kw_only=True)
class Tokens:
    """Holds the id of each of `SPELLINGS`, and the ordinary tokens that may not be spoken in full duplex."""

    message_start: int
    message_end: int
    end_of_text: int
    unit_start: int
    unit_end: int
    image_start: int
    image_end: int
    slice_start: int
    slice_end: int
    number_start: int
    number_end: int
    vector: int
    audio_start: int
    audio_end: int
    listen: int
    speak: int
    tts_bos: int
    tts_eos: int
    tts_pad: int
    turn_eos: int
    chunk_eos: int
    chunk_tts_eos: int
    forbidden: tuple[int, ...]

    @classmethod
    def of(cls, files: Checkpoint, tokenizer: Tokenizer) -> "Tokens":
        """Looks the tokens up. Raises `CheckpointError` if one is missing, or lies outside the thinker's table."""
        if tokenizer.size > (vocab_size := files.config.integer("vocab_size")):
            raise CheckpointError(f"{files.name}: the tokenizer has more ids than the thinker's table has rows")
        found = {name: tokenizer.template(spelling) for name, spelling in SPELLINGS.items()}
        if missing := [SPELLINGS[name] for name, ids in found.items() if len(ids) != 1]:
            raise CheckpointError(f"{files.name}: the tokenizer has no token {missing[0]}")
        settings = files.optional_settings(TOKENIZER_SETTINGS)
        if max(forbidden := settings.integers("bad_token_ids", default=[], least=0), default=0) >= vocab_size:
            raise settings.error(f"bad_token_ids has {max(forbidden)}, outside the vocabulary of {vocab_size}")
        return cls(forbidden=forbidden, **{name: ids[0] for name, ids in found.items()})
