"""Puts a model that speaks together: finds its files, plans its memory, loads its weights and starts its engine."""

import concurrent.futures
import logging
import os
import tempfile
from pathlib import Path
from typing import cast

import jax
from jax.typing import DTypeLike

from omnijax.api.load_choices import announce, checked_streams, default_streams, served_name, uses_graphs
from omnijax.api.research import checked_adjustment
from omnijax.api.talker import Talker
from omnijax.api.text_to_speech import TextToSpeech
from omnijax.api.transcriber import Transcriber
from omnijax.api.transcriber_loading import transcriber_beside, transcriber_loader
from omnijax.backend import runtime
from omnijax.convert.checkpoint import Checkpoint
from omnijax.convert.quantizing import int8_table, load_quantized, quantized_shapes
from omnijax.convert.table import NameTable
from omnijax.engine.client import EngineInfo
from omnijax.engine.codec import Codec
from omnijax.engine.local import LocalEngine
from omnijax.engine.plan import context_rows, make_plan
from omnijax.errors import CheckpointError, InputError
from omnijax.families.pairing import checked_pair
from omnijax.families.random_models import random_tables, write_talker_files
from omnijax.families.registry import checked_table, family_of, prompts_of, with_variant
from omnijax.families.sources import Source, open_model, open_source, part_of, with_codec
from omnijax.models.interfaces import TalkerModel
from omnijax.models.sampling import AdjustLogits
from omnijax.options import checked_options
from omnijax.speech.prompting import RequestMaker
from omnijax.voices.store import VoiceStore

logger = logging.getLogger(__name__)

_QUANTIZED = {"fp8": "an fp8 backbone", "int8": "int8 weights"}


def load(
    model: Source | None = None,
    codec: Source | None = None,
    dtype: DTypeLike | None = None,
    *,
    max_streams: int | None = None,
    for_server: bool = False,
    quantize: str | None = None,
    voices_dir: str | os.PathLike[str] | None = None,
    variant: str | None = None,
    transcriber: Source | None = None,
    adjust_logits: AdjustLogits | None = None,
) -> TextToSpeech:
    """Loads a talker and its codec. Programs compile as they are first used, and stay in a cache on disk.

    Args:
        model: An alias (see docs/models.md), a hub id, or a published or converted folder. "demo" by default.
        codec: The same, in place of the codec that the model names.
        dtype: "float32" or "bfloat16". By default bfloat16 on a GPU and float32 on a CPU.
        max_streams: How many requests run at once. By default as many as fit, up to 32 on a GPU and 2 on a
            CPU (8 for the built-in voice).
        for_server: Raises that 32 to 256, and has the device round the audio to 16 bits. `warm_up` then
            captures the steps as CUDA graphs, and nothing else in the process may use the GPU while it does.
        quantize: "fp8" runs the backbone's matrix products in 8-bit floats: faster, smaller and less exact.
            "int8" keeps most weights of the talker and the codec as 8-bit integers, on any device. They take
            under 60% of the memory of bfloat16, and are more exact than fp8.
        voices_dir: The folder of named voices. By default ~/.local/share/omnijax/voices.
        variant: Which Delay model this is, where its files do not tell: "tts", "tts_v1_5", "ttsd", "sound_effect"
            or "voice_generator".
        transcriber: The model that finds word times and transcripts, as `load_transcriber` takes it. Without it,
            word times load "whisper-base" when they are first asked for.
        adjust_logits: A JAX function (logits, codebook) -> logits, which is traced into the step and changes what each
            code is drawn from. See docs/research.md.
    """
    if model is None:
        model = "demo"
        logger.warning(
            "Using the small built-in demo voice. For MOSS-TTS, choose a model: -m local on a GPU, -m nano on a CPU."
        )
    dtype = runtime.resolve_dtype(dtype)
    _check_quantize(quantize)
    parts = open_source(model)
    talker_files = with_variant(part_of(parts, "talker", model), variant)
    codec_files = with_codec(parts, model, codec)["codec"]
    tables = checked_pair(talker_files, codec_files)
    ears = transcriber_beside(transcriber, dtype, for_server)
    tts = _assemble(
        served_name(model), tables, talker_files, codec_files, dtype, max_streams, for_server, quantize, adjust_logits
    )
    _join(tts, ears)
    tts.load_transcriber = None if for_server else transcriber_loader(dtype)
    tts.speakers.store = VoiceStore(voices_dir)
    return tts


def load_random(
    name: str,
    dtype: DTypeLike | None = None,
    *,
    max_streams: int | None = None,
    for_server: bool = False,
    quantize: str | None = None,
    transcriber: str | None = None,
) -> TextToSpeech:
    """Loads random weights at the published sizes of `name`, as `load` would. They make noise at the real speed."""
    dtype, tables = runtime.resolve_dtype(dtype), random_tables(name)
    _check_quantize(quantize)
    with tempfile.TemporaryDirectory() as folder:
        files = write_talker_files(name, Path(folder))
        ears = transcriber_beside(transcriber, dtype, for_server, random_weights=True)
        return _join(_assemble(name, tables, files, files, dtype, max_streams, for_server, quantize), ears)


def _join(tts: TextToSpeech, ears: Transcriber | None) -> TextToSpeech:
    """Has one engine run both models, so that a worker's link reaches both."""
    if ears:
        cast(LocalEngine, tts.engine).take_over(cast(LocalEngine, ears.engine))
    tts.transcriber = ears
    return tts


def _assemble(
    name: str,
    tables: tuple[NameTable, NameTable],
    talker_files: Checkpoint,
    codec_files: Checkpoint,
    dtype: DTypeLike,
    max_streams: int | None,
    for_server: bool,
    quantize: str | None,
    adjust_logits: AdjustLogits | None = None,
) -> TextToSpeech:
    """Plans the memory, loads both models, and starts their engine."""
    talker_table, codec_table = map(int8_table, tables) if quantize == "int8" else tables
    make_pipeline, talker_shapes = family_of(talker_files.config).pipeline, _shapes(talker_table, dtype, quantize)
    shapes = make_pipeline(talker_shapes, codec_table.abstract(dtype), for_server)
    streams = checked_streams(max_streams, default_streams(shapes, for_server))
    plan = make_plan(
        shapes, runtime.free_bytes(), max_streams=streams, gpu=runtime.on_gpu(), exact=max_streams is not None
    )
    requests = _request_maker(talker_files, talker_shapes, context_rows(plan))
    adjustment = checked_adjustment(adjust_logits, talker_shapes)
    announce(f"{dtype} with {_QUANTIZED[quantize]}" if quantize else dtype)
    runtime.enable_compilation_cache()
    talker_files, talker_digest = talker_files.sampled()
    codec_files, codec_digest = codec_files.sampled(notes_progress=False)
    with concurrent.futures.ThreadPoolExecutor(1) as pool:
        loading_codec = pool.submit(codec_table.load, codec_files, dtype)
        talker, codec = _load_talker(talker_table, talker_files, dtype, quantize), loading_codec.result()
    if adjustment:
        talker.adjustment = adjustment
    if graphs := uses_graphs(for_server):
        codec.prepare_for_graphs()
    engine = LocalEngine(make_pipeline(talker, codec, for_server), plan, codec.format, graphs=graphs)
    engine.info = engine.info._replace(model_digest=talker_digest())
    configs = talker_files.config.values, codec_files.config.values
    origin = (engine.info.model_digest, codec_digest(), *configs, jax.numpy.dtype(dtype).name, quantize)
    return TextToSpeech(name, talker, Codec(codec), requests, engine, origin)


def load_prompts(
    model: Source | None, variant: str | None, random_weights: str | None, info: EngineInfo
) -> tuple[TalkerModel, RequestMaker]:
    """Returns a talker without its weights, and its prompts, for a process that uses another's engine."""
    with tempfile.TemporaryDirectory() as folder:
        if random_weights:
            files = write_talker_files(random_weights, Path(folder))
            table: NameTable = random_tables(random_weights)[0]
        else:
            files = with_variant(part_of(open_source(model := model or "demo"), "talker", model), variant)
            table = checked_table(files)
        talker = table.abstract("float32")
        return talker, _request_maker(files, talker, info.context_rows)


def load_talker(
    path: Source,
    dtype: DTypeLike | None = "float32",
    *,
    max_streams: int = 1,
    quantize: str | None = None,
    variant: str | None = None,
    adjust_logits: AdjustLogits | None = None,
) -> Talker:
    """Loads a talker alone, as `load` would. Its codec is neither opened nor downloaded."""
    dtype = runtime.resolve_dtype(dtype)
    _check_quantize(quantize)
    files = with_variant(part_of(open_source(path), "talker", path), variant)
    table = int8_table(checked_table(files)) if quantize == "int8" else checked_table(files)
    make_pipeline, shapes, streams = (
        family_of(files.config).pipeline,
        _shapes(table, dtype, quantize),
        checked_streams(max_streams, 1),
    )
    plan = make_plan(
        make_pipeline(shapes, None, False), runtime.free_bytes(), max_streams=streams, gpu=runtime.on_gpu()
    )
    requests = _request_maker(files, shapes, context_rows(plan))
    adjustment = checked_adjustment(adjust_logits, shapes)
    runtime.enable_compilation_cache()
    model = _load_talker(table, files, dtype, quantize)
    if adjustment:
        model.adjustment = adjustment
    return Talker(model, requests, LocalEngine(make_pipeline(model, None, False), plan))


def load_codec(path: Source, dtype: DTypeLike | None = "float32") -> Codec:
    """Loads a codec, or the codec of a talker."""
    dtype = runtime.resolve_dtype(dtype)
    files = part_of(open_model(path), "codec", path)
    runtime.enable_compilation_cache()
    return Codec(checked_table(files).load(files, dtype))


def _shapes(table: NameTable, dtype: DTypeLike, quantize: str | None) -> TalkerModel:
    """Returns the talker as it will be once loaded, with shapes in place of its weights."""
    return quantized_shapes(table, dtype) if quantize == "fp8" else table.abstract(dtype)


def _load_talker(table: NameTable, files: Checkpoint, dtype: DTypeLike, quantize: str | None) -> TalkerModel:
    if quantize == "fp8":
        return load_quantized(table, files, dtype)
    talker = table.load(files, dtype)
    if not runtime.on_gpu():
        if not quantize:  # int8 reads its stacks where they lie, so it would gain nothing.
            talker.prepare_for_cpu()
        runtime.release_host_memory()
    return talker


def _check_quantize(quantize: str | None) -> None:
    if quantize not in (None, *_QUANTIZED):
        raise InputError(f"quantize must be fp8 or int8, not {quantize!r}", "quantize")
    device = jax.local_devices()[0]
    if quantize == "fp8" and not (runtime.on_gpu() and float(device.compute_capability) >= 8.9):
        logger.warning("The device (%s) has no 8-bit floats, so fp8 only makes it slower", device.device_kind)


def _request_maker(files: Checkpoint, model: TalkerModel, context_rows: int) -> RequestMaker:
    prompts = prompts_of(files, model)
    generation = files.optional_settings("generation_config.json")
    names = ("temperature", "top_k", "top_p", "repetition_penalty")
    try:
        defaults = checked_options({name: generation.get(f"audio_{name}") for name in names})
    except ValueError as error:
        raise CheckpointError(f"{files.name}: {error}") from None
    max_text_chars = generation.integer("max_text_chars", default=0, least=0)
    return RequestMaker(prompts, defaults, min(context_rows, model.max_rows), max_text_chars, model)
