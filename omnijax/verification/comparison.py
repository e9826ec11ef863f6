"""Runs PyTorch and omnijax on the same inputs, one after the other, and compares them for `omnijax verify`."""

import contextlib
import functools
import gc
import tempfile
from collections.abc import Iterator
from pathlib import Path

from omnijax.api.loading import load_talker
from omnijax.backend import runtime
from omnijax.convert.checkpoint import Checkpoint
from omnijax.convert.config_file import ConfigFile
from omnijax.convert.export import export
from omnijax.errors import CheckpointError
from omnijax.families.pairing import checked_pair
from omnijax.families.registry import family_of, prompts_of, with_variant
from omnijax.families.sources import open_model, open_source
from omnijax.verification.checks import Check
from omnijax.verification.codecs import codec_checks
from omnijax.verification.minicpm_o import minicpm_checks
from omnijax.verification.pytorch.audio8 import TheirAudio8
from omnijax.verification.pytorch.moss_delay import TheirDelay
from omnijax.verification.pytorch.moss_local import TheirLocal
from omnijax.verification.pytorch.moss_nano import TheirNano
from omnijax.verification.pytorch.moss_realtime import TheirRealtime
from omnijax.verification.qwen_omni import omni_checks
from omnijax.verification.talkers import TheirTalker, has_own_code, talker_checks
from omnijax.verification.whisper import whisper_checks

_TALKERS: dict[str, type[TheirTalker]] = {
    "moss_tts_local": TheirLocal,
    "moss_tts_nano": TheirNano,
    "moss_tts_delay": TheirDelay,
    "moss_tts_realtime": TheirRealtime,
    "arktts": TheirAudio8,
}
_UNTRUSTED = "it needs --trust-remote-code"
_TOLERANCES = {"float32": 1e-4, "bfloat16": 0.1}


def compare(
    model: str,
    codec: str | None = None,
    dtype: str = "float32",
    *,
    trust_remote_code: bool = False,
    tolerance: float | None = None,
    variant: str | None = None,
) -> Iterator[Check]:
    """Yields the checks in the order of the computation. The checkpoint's code runs only with `trust_remote_code`."""
    dtype = runtime.resolve_dtype(dtype).name
    bound = tolerance or _TOLERANCES[dtype]

    def check_supported(config: ConfigFile) -> None:
        family_of(config).table(config, ())
        if family_of(config).role == "talker" and (kind := config.get("model_type")) not in _TALKERS:
            raise CheckpointError(f"{model} is of type {kind}, for which there is no PyTorch side to compare with")

    for part in open_source(model, check=check_supported).values():
        check_supported(part.config)
    parts = open_model(model, codec, every_file=trust_remote_code)
    if "talker" in parts:
        parts["talker"] = with_variant(parts["talker"], variant)
    talker = checked_pair(parts["talker"], parts["codec"])[0].abstract(dtype) if "talker" in parts else None
    runtime.enable_compilation_cache()
    with contextlib.ExitStack() as stack:

        @functools.cache
        def folder(role: str) -> Path:
            """Returns a folder from which transformers can read the part. A converted part is exported first."""
            path = parts[role].file("config.json").parent.absolute()
            if parts[role].converted_in:
                export(parts[role], path := Path(stack.enter_context(tempfile.TemporaryDirectory())) / role)
            return path

        if "transcriber" in parts:
            yield from whisper_checks(model, folder("transcriber"), dtype, bound)
            return
        if "chat" in parts and parts["chat"].config.get("model_type") == "minicpmo":
            lacking = "" if has_own_code(parts["chat"]) else "the model has no PyTorch code of its own"
            reason = lacking if trust_remote_code else _UNTRUSTED
            yield from minicpm_checks(model, parts["chat"], None if reason else folder("chat"), reason, dtype, bound)
            return
        if "chat" in parts:
            yield from omni_checks(model, parts["chat"], folder("chat"), dtype, bound)
            return
        codec_reason = _why_no_codec_code(parts, codec) if trust_remote_code else _UNTRUSTED
        is_bundled, is_mimi = parts["codec"].is_bundled, parts["codec"].config.get("model_type") == "mimi"
        codec_folder = folder("talker" if is_bundled else "codec") if is_mimi or not codec_reason else None
        if talker is not None:
            files = parts["talker"]
            theirs = _TALKERS[files.config.get("model_type")]
            reason = theirs.lacks_code(files) if trust_remote_code else _UNTRUSTED
            folders = None if reason else folder("talker"), codec_folder if codec or files.converted_in else None
            yield from talker_checks(
                lambda: theirs(files, talker.config, *folders),
                lambda: load_talker(model, dtype, variant=variant),
                prompts_of(files, talker),
                reason,
                bound,
            )
            gc.collect()
        depth = talker.num_codebooks if talker is not None else None
        yield from codec_checks(parts["codec"], codec_folder, codec_reason, depth, dtype, bound)


def _why_no_codec_code(parts: dict[str, Checkpoint], other_codec: str | None) -> str:
    """Returns why the codec's own code cannot be run, or "" if it can."""
    if not parts["codec"].is_bundled:
        return "" if has_own_code(parts["codec"]) else "the codec has no PyTorch code of its own"
    if other_codec is not None:  # The authors' code loads only the codec that lies beside it.
        return "the checkpoint's code takes no other codec"
    return TheirTalker.lacks_code(parts["talker"])
