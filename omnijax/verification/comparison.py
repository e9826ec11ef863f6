"""Runs PyTorch and omnijax on the same inputs, one after the other, and compares them for `omnijax verify`."""

import contextlib
import dataclasses
import gc
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from omnijax.api import Talker
from omnijax.api.loading import load_talker
from omnijax.backend import runtime
from omnijax.convert.checkpoint import Checkpoint
from omnijax.convert.config_file import ConfigFile
from omnijax.convert.export import export
from omnijax.engine.codec import Codec
from omnijax.errors import CheckpointError
from omnijax.families.audio8.model import Audio8Talker
from omnijax.families.moss_local.model import LocalTalker
from omnijax.families.moss_local.prompts import LocalPrompts
from omnijax.families.pairing import checked_pair
from omnijax.families.registry import checked_table, family_of
from omnijax.families.sources import open_model, open_source
from omnijax.models.interfaces import CodecFormat
from omnijax.options import Options
from omnijax.text.tokenizer import Tokenizer
from omnijax.verification import audio8, audio8_pytorch, ours, pytorch
from omnijax.verification.checks import (
    NOT_IN_BFLOAT16,
    OWN_CODE,
    Check,
    peak_error,
    prompt_check,
    reporting_failure_of,
    unequal_rows,
    worst_row_error,
)
from omnijax.verification.qwen_omni import omni_checks
from omnijax.verification.whisper import whisper_checks

_TALKERS = ("moss_tts_local", "arktts")
_TOLERANCES = {"float32": 1e-4, "bfloat16": 0.1}
_FRAMES, _REFERENCE_FRAMES = 16, 24
_CODEC_FRAMES = 160  # which is past the window of every published stage
_FLIPPED_FRAMES = 0.02  # Rounding tips the odd near tie between two codes; a fault changes far more.


@dataclasses.dataclass(frozen=True)
class _Case:
    """Holds one request that both sides build a prompt for and speak."""

    text: str
    references: list[np.ndarray]
    options: Options

    def message(self) -> dict[str, Any]:
        """Returns the request's fields under the names that the authors' processor uses."""
        names = {"instructions": "instruction", "duration_frames": "tokens"}
        fields = {names.get(name, name): value for name, value in self.options.items()}
        return {"text": self.text, **fields, **({"reference": self.references} if self.references else {})}


def compare(
    model: str,
    codec: str | None = None,
    dtype: str = "float32",
    *,
    trust_remote_code: bool = False,
    tolerance: float | None = None,
) -> Iterator[Check]:
    """Yields the checks in the order of the computation. The checkpoint's code runs only with `trust_remote_code`."""
    dtype = runtime.resolve_dtype(dtype).name
    bound = tolerance or _TOLERANCES[dtype]

    def check_supported(config: ConfigFile) -> None:
        family_of(config).table(config, ())
        if family_of(config).role == "talker" and (kind := config.get("model_type")) not in _TALKERS:
            raise CheckpointError(
                f"{model} is of type {kind}, and only the Local talker (moss_tts_local) and Audio8 (arktts) "
                "can be verified; a codec can be verified alone, by its own name"
            )

    for part in open_source(model, check=check_supported).values():
        check_supported(part.config)
    parts = open_model(model, codec, every_file=trust_remote_code)
    talker = checked_pair(parts["talker"], parts["codec"])[0].abstract(dtype) if "talker" in parts else None
    runtime.enable_compilation_cache()
    with contextlib.ExitStack() as stack:

        def folder(role: str) -> Path:
            """Returns a folder from which transformers can read the part. A converted part is exported first."""
            path = parts[role].file("config.json").parent.absolute()
            if parts[role].converted_in:
                export(parts[role], path := Path(stack.enter_context(tempfile.TemporaryDirectory())) / role)
            return path

        def skip_reason(role: str) -> str:
            """Returns why the part's own code cannot be run, or "" if it can."""
            if not trust_remote_code:
                return "it needs --trust-remote-code"
            named = str(parts[role].config.section("auto_map", optional=True).get("AutoModel", default=""))
            if "--" in named or f"{named.rpartition('.')[0]}.py" in parts[role].files:
                return ""
            return f"the {role} has no PyTorch code of its own"

        if "transcriber" in parts:
            yield from whisper_checks(model, folder("transcriber"), dtype, bound)
            return
        if isinstance(talker, Audio8Talker):
            own_folder = None if (reason := skip_reason("talker")) else folder("talker")
            yield from audio8.talker_checks(model, parts["talker"], talker, own_folder, reason, dtype, bound)
            gc.collect()
            if codec is not None:  # The authors' code loads only the codec that lies beside it.
                own_folder, reason = None, "the checkpoint's code takes no other codec"
            yield from _codec_checks(parts["codec"], own_folder, reason, None, dtype, bound)
            return
        if "chat" in parts:
            yield from omni_checks(model, parts["chat"], folder("chat"), dtype, bound)
            return
        is_mimi = parts["codec"].config.get("model_type") == "mimi"
        codec_folder = folder("codec") if is_mimi or not skip_reason("codec") else None
        if talker is not None:
            talker_folder = None if skip_reason("talker") else folder("talker")
            codec_override = codec_folder if codec or parts["talker"].converted_in else None
            files, reason = parts["talker"], skip_reason("talker")
            yield from _talker_checks(model, files, talker, talker_folder, codec_override, reason, dtype, bound)
            gc.collect()
        depth = talker.num_codebooks if talker is not None else None
        yield from _codec_checks(parts["codec"], codec_folder, skip_reason("codec"), depth, dtype, bound)


def _talker_checks(
    model: str,
    files: Checkpoint,
    abstract: LocalTalker,
    folder: Path | None,
    codec_folder: Path | None,
    skip_reason: str,
    dtype: str,
    bound: float,
) -> Iterator[Check]:
    """Yields the talker's checks. With no `folder`, only the backbone is compared, with transformers' Qwen3."""
    config, rng = abstract.config, np.random.default_rng(0)
    reference, frames = (
        rng.integers(config.codebook_size, size=(count, config.num_codebooks), dtype=np.int32)
        for count in (_REFERENCE_FRAMES, _FRAMES)
    )
    fields = Options(language="English", instructions="Speak calmly.", duration_frames=40)
    cases = [_Case("The ferry leaves at 9, if the fog lifts.", [], {}), _Case("Is it far? 不远。", [reference], fields)]
    builder = LocalPrompts(abstract, Tokenizer(files.file("tokenizer.json")))
    prompts = [builder.build(case.text, case.references, case.options).rows for case in cases]
    rows = _followed_by(prompts[-1], frames, abstract)

    if folder:
        yield prompt_check(prompts, lambda: pytorch.prompt_rows(folder, codec_folder, [x.message() for x in cases]))
    else:
        yield Check("prompt rows", note=skip_reason)
    against = OWN_CODE if folder else "transformers' Qwen3"
    with reporting_failure_of(against):
        if folder:
            theirs = pytorch.own_talker(folder, files, config, rows, _FRAMES, prompts)
        else:
            theirs = pytorch.qwen3_backbone(files, config, rows)
    gc.collect()

    talker = load_talker(model, dtype)
    loaded: Any = talker.model
    yield from ours.backbone_checks(loaded, rows, theirs.states, against, bound)

    if theirs.logits is None or theirs.stop_logits is None or theirs.greedy is None:
        yield from (
            Check(name, note=skip_reason) for name in ("depth block and logits", "stop logits", "greedy frames")
        )
        return
    depth = ours.forced_depth(loaded, theirs.states[-1][-_FRAMES - 1 : -1], frames)
    yield Check("depth block and logits", against, worst_row_error(depth.logits, theirs.logits), bound)
    yield Check("stop logits", against, peak_error(np.asarray(depth.stop_logits), theirs.stop_logits, 1), bound)
    results = [_greedy_gap(talker, *each) for each in zip(cases, prompts, theirs.greedy, strict=True)]
    yield Check("greedy frames", against, max(gap for gap, _ in results), bound, "; ".join(note for _, note in results))


def _greedy_gap(talker: Talker, case: _Case, prompt: np.ndarray, theirs: np.ndarray) -> tuple[float, str]:
    """Generates greedily, and returns the gap at the first code that differs from `theirs`, with a note.

    The gap is how far their choice's logit lies below ours, over the largest logit. It is 0 if the frames are equal.
    """
    mine = talker.generate(case.text, case.references, **(case.options | Options(greedy=True, max_frames=_FRAMES)))
    if not (unequal := unequal_rows(mine.frames, theirs)):
        return 0, f"{len(theirs)} equal"
    model: Any = talker.model
    index = unequal[0]
    hidden = ours.hidden_states(model, _followed_by(prompt, theirs[:index], model))[-1:]
    if index in (len(mine.frames), len(theirs)):
        logits = np.asarray(ours.forced_depth(model, hidden, np.zeros((1, model.num_codebooks), np.int32)).stop_logits)
        gap, where = np.ptp(logits), f"only one stops at frame {index}"
    else:
        k = unequal_rows(mine.frames[index], theirs[index])[0]
        logits = np.asarray(ours.forced_depth(model, hidden, mine.frames[index : index + 1]).logits[0, k])
        gap, where = abs(logits[mine.frames[index, k]] - logits[theirs[index, k]]), f"frame {index} parts at code {k}"
    return float(gap / max(np.abs(logits).max(), 1)), where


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


def _followed_by(prompt: np.ndarray, frames: np.ndarray, model: LocalTalker) -> np.ndarray:
    """Returns a prompt's rows, followed by a spoken row for each frame."""
    return np.vstack([prompt, np.insert(frames, 0, model.config.tokens.assistant_slot, axis=1)]).astype(np.int32)
