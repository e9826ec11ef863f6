"""Describes this family to the registry."""

from omnijax.families.family import Family, RandomChat
from omnijax.families.qwen_omni.sizes import END_CODE, END_TOKEN, OMNI_3B, OMNI_7B
from omnijax.families.qwen_omni.speakers import SPEAKERS_FILE
from omnijax.families.qwen_omni.weights import omni_table

# A score of 0 is never among the best few of thousands of random ones.
_NEVER_STOP = {
    "thinker.text_head": lambda head: head.at[END_TOKEN].set(0),
    "talker.code_head": lambda head: head.at[END_CODE].set(0),
}

FAMILY = Family(
    role="chat",
    model_types=("qwen2_5_omni",),
    table=omni_table,
    files=("tokenizer.json", "preprocessor_config.json", SPEAKERS_FILE),
    aliases={"qwen-omni-3b": "Qwen/Qwen2.5-Omni-3B", "qwen-omni-7b": "Qwen/Qwen2.5-Omni-7B"},
    random_chats={"qwen-omni-3b": RandomChat(OMNI_3B, _NEVER_STOP), "qwen-omni-7b": RandomChat(OMNI_7B, _NEVER_STOP)},
)
