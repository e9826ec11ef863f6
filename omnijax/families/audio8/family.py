"""Describes this family to the registry."""

from omnijax.families.audio8.codec_weights import codec_table
from omnijax.families.audio8.prompts import Audio8Prompts
from omnijax.families.audio8.sizes import AUDIO8, CODEC_SHAPES
from omnijax.families.audio8.weights import audio8_table
from omnijax.families.family import BundledCodec, Family, RandomModel

_REPOSITORY = "Audio8/Audio8-TTS-Preview-0.6b"
# The end then scores 0, which is never among the likeliest of thousands of random codes.
_NEVER_STOP = {"first_head": lambda head: head.at[AUDIO8["codebook_size"] :].set(0)}

FAMILY = Family(
    role="talker",
    model_types=("arktts",),
    table=audio8_table,
    files=("tokenizer.json",),
    default_codec=_REPOSITORY,
    bundled_codec=BundledCodec(lambda settings: str(settings.get("codec_filename", default="codec.pth")), codec_table),
    prompts={"arktts": Audio8Prompts},
    aliases={"audio8": _REPOSITORY},
    random_models={"audio8": RandomModel(AUDIO8, CODEC_SHAPES, frozenset(), _NEVER_STOP)},
)
