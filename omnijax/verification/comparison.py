"""Runs PyTorch and omnijax on the same inputs, one after the other, and compares them for `omnijax verify`."""

import contextlib
import functools
import gc
import tempfile
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from omnijax.api.loading import load_talker
from omnijax.backend import runtime
from omnijax.convert.checkpoint import Checkpoint
from omnijax.convert.config_file import ConfigFile
from omnijax.convert.export import export
from omnijax.engine.codec import Codec
from omnijax.errors import CheckpointError
from omnijax.families.pairing import checked_pair
from omnijax.families.registry import PROMPT_BUILDERS, checked_table, family_of, with_variant
from omnijax.families.sources import open_model, open_source
from omnijax.models.interfaces import CodecFormat
from omnijax.text.tokenizer import open_tokenizer
from omnijax.verification import audio8_pytorch, ours, pytorch
from omnijax.verification.checks import NOT_IN_BFLOAT16, OWN_CODE, Check, peak_error, reporting_failure_of, unequal_rows
from omnijax.verification.delay_pytorch import TheirDelay
from omnijax.verification.local_pytorch import TheirLocal
from omnijax.verification.minicpm_o import minicpm_checks
from omnijax.verification.nano_pytorch import TheirNano
from omnijax.verification.qwen_omni import omni_checks
from omnijax.verification.realtime_pytorch import TheirRealtime
from omnijax.verification.talkers import TheirTalker, has_own_code, talker_checks
from omnijax.verification.whisper import whisper_checks

_TALKERS: dict[str, type[TheirTalker]] = {
    "moss_tts_local": TheirLocal,
    "moss_tts_nano": TheirNano,
    "moss_tts_delay": TheirDelay,
    "moss_tts_realtime": TheirRealtime,
    "arktts": audio8_pytorch.TheirAudio8,
}
_UNTRUSTED = "it needs --trust-remote-code"
_TOLERANCES = {"float32": 1e-4, "bfloat16": 0.1}
_CODEC_FRAMES = 160  # which is past the window of every published stage
_FLIPPED_FRAMES = 0.02  # Rounding tips the odd near tie between two codes; a fault changes far more.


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
            theirs = _TALKERS[kind := files.config.get("model_type")]
            reason = theirs.lacks_code(files) if trust_remote_code else _UNTRUSTED
            folders = None if reason else folder("talker"), codec_folder if codec or files.converted_in else None
            yield from talker_checks(
                lambda: theirs(files, talker.config, *folders),
                lambda: load_talker(model, dtype, variant=variant),
                PROMPT_BUILDERS[files.variant or kind](talker, open_tokenizer(files.tokenizer_file())),
                reason,
                bound,
            )
            gc.collect()
        depth = talker.num_codebooks if talker is not None else None
        yield from _codec_checks(parts["codec"], codec_folder, codec_reason, depth, dtype, bound)


def _why_no_codec_code(parts: dict[str, Checkpoint], other_codec: str | None) -> str:
    """Returns why the codec's own code cannot be run, or "" if it can."""
    if not parts["codec"].is_bundled:
        return "" if has_own_code(parts["codec"]) else "the codec has no PyTorch code of its own"
    if other_codec is not None:  # The authors' code loads only the codec that lies beside it.
        return "the checkpoint's code takes no other codec"
    return TheirTalker.lacks_code(parts["talker"])


def _codec_checks(
    files: Checkpoint, folder: Path | None, skip_reason: str, depth: int | None, dtype: str, bound: float
) -> Iterator[Check]:
    """Yields the codec's checks, for `depth` codebooks or all. With no `folder`, only streaming is checked."""
    table = checked_table(files)
    sizes: CodecFormat = table.abstract(dtype).format
    shape = (_CODEC_FRAMES, depth or sizes.num_codebooks)
    audio, codes = (
        _test_sound(sizes),
        np.random.default_rng(0).integers(sizes.codebook_size, size=shape, dtype=np.int32),
    )
    is_mimi = files.config.get("model_type") == "mimi"
    against = "transformers' Mimi" if is_mimi else OWN_CODE
    with reporting_failure_of(against):
        own_codec = audio8_pytorch.own_codec if files.is_bundled else pytorch.own_codec
        theirs = folder and (pytorch.mimi if is_mimi else own_codec)(folder, audio, codes)
    gc.collect()

    codec = Codec(table.load(files, dtype))
    whole = ours.whole(codec, codes, dtype)
    if theirs and dtype == "float32":
        unequal = len(unequal_rows(codec.encode(audio, shape[1]), theirs[0]))
        note = f"{_CODEC_FRAMES - unequal} of {_CODEC_FRAMES} frames equal"
        yield Check("codec codes", against, unequal / _CODEC_FRAMES, _FLIPPED_FRAMES, note)
    else:
        yield Check("codec codes", note=NOT_IN_BFLOAT16 if theirs else skip_reason)
    if theirs:
        yield Check("codec waveform", against, peak_error(whole, theirs[1]), bound)
    else:
        yield Check("codec waveform", note=skip_reason)
    yield Check("streamed against whole", "omnijax", peak_error(ours.streamed(codec, codes), whole), bound)


def _test_sound(sizes: CodecFormat) -> np.ndarray:
    """Returns a gliding buzz in noise, which differs between channels. It fades until the norms' epsilons matter."""
    time = np.arange(_CODEC_FRAMES * sizes.hop) / sizes.sample_rate + np.arange(sizes.channels)[:, None]
    buzz = sum(np.sin(n * (2 * np.pi * 140 * time + 90 * np.sin(3 * time))) / n for n in range(1, 12))
    noise = np.random.default_rng(0).standard_normal(time.shape)
    return ((0.1 * buzz + 0.02 * noise) * (1e-4 + np.sin(time) ** 6)).astype(np.float32)
