"""Which prompt builder belongs to which `model_type`."""

from collections.abc import Callable
from typing import Any

from omnijax.text.local import LocalPrompts
from omnijax.text.prompt import PromptBuilder
from omnijax.text.tokenizer import Tokenizer

PROMPT_BUILDERS: dict[str, Callable[[Any, Tokenizer], PromptBuilder]] = {"moss_tts_local": LocalPrompts}
