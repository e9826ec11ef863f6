"""Describes this family to the registry."""

import numpy as np

from omnijax.families.family import Family, RandomChat
from omnijax.families.minicpm_o.side_parts import SIDE_FILES, side_parts
from omnijax.families.minicpm_o.sizes import CONTROL_IDS, END_CODE, MINICPM_O
from omnijax.families.minicpm_o.slicing import PREPROCESSOR_FILE
from omnijax.families.minicpm_o.tokens import TOKENIZER_SETTINGS
from omnijax.families.minicpm_o.voice.choosing import SAMPLE_FILES
from omnijax.families.minicpm_o.weights import minicpm_table

# A score of 0 is never among the best few of thousands of random ones.
_NEVER_STOP = {
    "thinker.text_head": lambda head: head.at[np.array(list(CONTROL_IDS.values()))].set(0),
    "talker.code_head": lambda head: head.at[END_CODE].set(0),
}

FAMILY = Family(
    role="chat",
    model_types=("minicpmo",),
    table=minicpm_table,
    files=("tokenizer.json", TOKENIZER_SETTINGS, PREPROCESSOR_FILE, *SIDE_FILES, *SAMPLE_FILES[:1]),
    side_parts=side_parts,
    aliases={"minicpm-o": "openbmb/MiniCPM-o-4_5"},
    random_chats={"minicpm-o": RandomChat(MINICPM_O, _NEVER_STOP, CONTROL_IDS)},
)
