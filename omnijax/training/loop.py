"""Runs `omnijax train`: sets up or resumes a run, and steps it to its end."""

import concurrent.futures
import contextlib
import dataclasses
import logging
import math
import multiprocessing
import os
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import jax
import numpy as np
from jax.experimental import multihost_utils
from tensorboard.summary import Writer

from omnijax.backend import runtime
from omnijax.convert.export import export
from omnijax.convert.store import is_store
from omnijax.errors import CheckpointError, DeviceMemoryError, InputError, OmnijaxError
from omnijax.families.pairing import checked_codec
from omnijax.training import data
from omnijax.training.base import Base, fingerprint, open_base
from omnijax.training.loss import Totals
from omnijax.training.run_folder import Description, RunFolder
from omnijax.training.settings import TrainingSettings
from omnijax.training.step import StepMetrics, Steps, TrainingState, placed
from omnijax.training.weights import Weights, initial_value, load_on_host

logger = logging.getLogger(__name__)

Progress = Callable[[int, int, str], None]
"""Receives the step, the number of steps, and a few figures as text."""

_USUAL_SEQUENCE_ROWS, _MOST_HELD_OUT = 1024, 256


def train(
    records: Path,
    output: Path,
    model: str,
    settings: TrainingSettings,
    *,
    codec: str | None = None,
    variant: str | None = None,
    validation: Path | None = None,
    progress: Progress = lambda step, steps, figures: None,
    should_stop: Callable[[int], bool] = lambda step: False,
) -> bool:
    """Trains into `output`, from its last checkpoint if it has one. Under `jax.distributed`, every process calls this.

    `should_stop` is asked after each step, and must answer the same in every process. The result is False
    if it ended the run.
    """
    folder, is_first_process = RunFolder(output), jax.process_index() == 0
    folder.check_free()
    if os.path.exists(model := os.path.expanduser(model)) and model != "demo":
        model = os.path.abspath(model)
    if Path(model).resolve().is_relative_to(folder.path.resolve()):
        raise InputError(f"{output} cannot be both the model and the output; to resume, repeat the first command")
    if jax.process_count() == 1:
        runtime.enable_compilation_cache()
    else:
        # Only process 0 fills JAX's cache. A step that it loads from there can wait for ever for one that was compiled.
        runtime.disable_compilation_cache()
    with _opened_base(model, codec, variant) as base, contextlib.ExitStack() as stack:
        if not (base.talker.tensors or settings.from_scratch):
            raise CheckpointError(f"{model} has no weights; add --from-scratch to train a new model of its sizes")
        if codec and jax.process_count() == 1:
            checked_codec(base.talker, base.table, base.open_codec())  # now, and not after the training
        settings, batches, held_out, data_digest = _plan(records, validation, base, settings)
        model_digest, earlier = fingerprint(base.talker, weights=not settings.from_scratch), folder.description()
        model_step, variant = earlier.model_step if earlier else None, base.talker.variant
        description = Description(model, model_digest, data_digest, settings, model_step, variant)
        steps = Steps(base.table, settings, jax.devices())

        folder.check_resumable(description)
        first_step = max(folder.saved_steps(), default=0)
        if not first_step and is_store(folder.path):
            logger.info("%s already holds this run's finished model", output)
            return True
        if is_first_process:
            stack.enter_context(folder.claimed())
            folder.describe(description)
        multihost_utils.sync_global_devices("described")

        try:
            finished = first_step == settings.steps or _run_steps(
                folder, base, steps, settings, first_step, batches, held_out, progress, should_stop
            )
        except jax.errors.JaxRuntimeError as error:
            if "RESOURCE_EXHAUSTED" not in str(error):
                raise
            raise DeviceMemoryError(
                "a step does not fit in memory; lower --batch-size or --sequence-rows, or use --lora-rank"
            ) from error
        if finished and is_first_process:
            _call_outside_cluster(folder.write_model, model, codec, variant)
            folder.describe(dataclasses.replace(description, model_step=settings.steps))
        multihost_utils.sync_global_devices("written")
    return finished


def _plan(
    records: Path, validation: Path | None, base: Base, settings: TrainingSettings
) -> tuple[TrainingSettings, data.Batches, data.Batches, str]:
    """Returns the settings with every default filled in, the training and validation batches, and the data's digest."""
    settings = settings.following(base.table.abstract("float32").recipe)
    settings = dataclasses.replace(settings, dtype=runtime.resolve_dtype(settings.dtype).name)
    examples = data.shuffled(data.read_examples(records, base, settings.sequence_rows), settings.seed)
    settings = settings.with_defaults(hold_out=0 if validation else min(len(examples) // 20, _MOST_HELD_OUT))
    held_out, examples = examples[: settings.hold_out], examples[settings.hold_out :]
    if not examples:
        raise InputError(f"--hold-out {settings.hold_out} leaves none of the {len(held_out)} records to train on")
    if validation:
        held_out += data.read_examples(validation, base, settings.sequence_rows)

    # A small data set gets short sequences, so that a batch is not mostly padding.
    rows = sum(example.length for example in examples)
    longest = max(example.length for example in examples + held_out)
    usual = max(longest, min(_USUAL_SEQUENCE_ROWS, rows // settings.batch_size))
    settings = settings.with_defaults(sequence_rows=usual + -usual % 64)
    sizes = (settings.sequence_rows or 0, settings.batch_size, jax.device_count())
    batches = data.Batches(examples, *sizes)
    settings = settings.with_defaults(steps=math.ceil(settings.epochs * batches.steps_per_epoch))
    logger.info(
        "%d records (%d rows) to train on and %d to validate on; %d steps of %d x %d rows, %.3g epochs; %d x %s, %s",
        *(len(examples), rows, len(held_out), settings.steps, settings.batch_size, settings.sequence_rows),
        *((settings.steps or 0) / batches.steps_per_epoch, sizes[2], jax.devices()[0].device_kind, settings.dtype),
    )
    if settings.batch_size % jax.device_count():
        logger.warning("Some devices will idle, since --batch-size is not a multiple of their number")
    return settings, batches, data.Batches(held_out, *sizes), data.digest(examples)


def _run_steps(
    folder: RunFolder,
    base: Base,
    steps: Steps,
    settings: TrainingSettings,
    first_step: int,
    batches: data.Batches,
    held_out: data.Batches,
    progress: Progress,
    should_stop: Callable[[int], bool],
) -> bool:
    """Trains from `first_step` on, with checkpoints and validation. Returns False if `should_stop` ended the run."""
    state, frozen = _starting_state(folder, base, steps, settings, first_step)
    last_step = settings.steps or 0
    with folder.saving(settings.keep) as save, contextlib.closing(_Reporter(folder, progress)) as reporter:

        def validate(step: int) -> None:
            parts = [steps.validate(state["weights"], frozen, steps.place(batch)) for batch in held_out.once()]
            if parts:
                summed = Totals(*np.sum(jax.device_get(parts), axis=0))
                reporter.report_validation(step, steps.loss(summed), summed)

        if not first_step and not settings.from_scratch:
            validate(0)
        for step, batch in enumerate(batches.for_training(settings.seed, first_step, last_step), first_step + 1):
            state, metrics = steps.train(state, frozen, steps.place(batch), np.int32(step - 1))
            reporter.rows += int(np.count_nonzero(batch.examples))
            stopping = step < last_step and should_stop(step)
            saving = stopping or step == last_step or step % settings.save_every == 0
            if saving or step == first_step + 1 or step % settings.log_every == 0:
                reporter.report_step(step, last_step, jax.device_get(metrics))
            if saving:
                save(step, state)
                if stopping:
                    logger.warning("Stopped after step %d. The same command goes on from there", step)
                    return False
                validate(step)
    if peak := runtime.peak_bytes():
        logger.info("Peak device memory: %.1f GB", peak / 1e9)
    return True


def _starting_state(
    folder: RunFolder, base: Base, steps: Steps, settings: TrainingSettings, step: int
) -> tuple[TrainingState, Weights]:
    """Returns the state after `step` steps, and the frozen weights."""
    loaded: Weights = {}
    if settings.lora_rank or not (step or settings.from_scratch):
        loaded = load_on_host(base.table, base.talker, (settings.lora_rank and settings.dtype) or "float32")
    frozen = {path: placed(loaded.pop(path), like.sharding) for path, like in steps.frozen_shapes.items()}
    if step:
        logger.info("Resuming after step %d", step)
        return folder.restore(step, steps.state_shapes), frozen

    def value(path: str, shape: tuple[int, ...]) -> np.ndarray:
        return loaded.pop(path) if path in loaded else initial_value(path, shape, settings.seed)

    return steps.first_state(value), frozen


class _Reporter:
    """Reports a run's losses and speed to the user and to TensorBoard."""

    def __init__(self, folder: RunFolder, progress: Progress) -> None:
        self._writer = Writer(str(folder.path / "tensorboard")) if jax.process_index() == 0 else None
        self._progress, self._since, self.rows = progress, time.monotonic(), 0

    def report_step(self, step: int, steps: int, metrics: StepMetrics) -> None:
        """Reports a training step. Raises if its loss or gradient is not finite."""
        if not np.isfinite([metrics.loss, metrics.grad_norm]).all():
            raise OmnijaxError(f"the loss or its gradient is not finite by step {step}; try a lower --learning-rate")
        speed = self.rows / (time.monotonic() - self._since)
        self._since, self.rows = time.monotonic(), 0
        more = {"grad_norm": metrics.grad_norm, "learning_rate": metrics.learning_rate, "rows_per_second": speed}
        self._write("train", step, metrics.loss, metrics.channel_losses, more)
        self._progress(step, steps, f"loss {metrics.loss:.4f}, {speed:,.0f} rows/s")

    def report_validation(self, step: int, loss: jax.Array, totals: Totals) -> None:
        """Reports the validation losses after `step`."""
        stop, *codes = np.asarray(totals.channel_losses)
        self._write("validation", step, loss, [stop, *codes], {})
        by_codebook = " ".join(f"{value:.2f}" for value in codes)
        of_stop = f"stop {stop:.3f}, " if totals.labels[0] else ""
        logger.info("Step %d: validation loss %.4f (%scodebooks %s)", step, loss, of_stop, by_codebook)
        self._since = time.monotonic()

    def close(self) -> None:
        if self._writer:
            self._writer.close()

    def _write(self, group: str, step: int, loss: Any, channel_losses: Any, more: dict[str, Any]) -> None:
        if self._writer:
            codes = {f"loss_codebook_{k}": value for k, value in enumerate(channel_losses[1:])}
            for name, value in {"loss": loss, "loss_stop": channel_losses[0], **codes, **more}.items():
                self._writer.add_scalar(f"{group}/{name}", float(value), step)
            self._writer.flush()


@contextlib.contextmanager
def _opened_base(model: str, codec: str | None, variant: str | None) -> Iterator[Base]:
    """Opens the talker to train. In a cluster a converted one is read from a temporary export, without Orbax."""
    if jax.process_count() == 1 or not is_store(Path(model)):
        yield open_base(model, codec, variant)
        return
    with tempfile.TemporaryDirectory() as folder:
        _call_outside_cluster(_export_talker, model, variant, Path(folder))
        yield open_base(folder, codec, variant)


def _export_talker(model: str, variant: str | None, folder: Path) -> None:
    export(open_base(model, variant=variant).talker, folder)


def _call_outside_cluster(function: Callable[..., None], *arguments: Any) -> None:
    """Calls `function` outside any JAX cluster, in a new process if need be.

    Inside a cluster, Orbax waits for every process to join each read or write.
    """
    if jax.process_count() == 1:
        return function(*arguments)
    with concurrent.futures.ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), _use_only_cpu) as pool:
        return pool.submit(function, *arguments).result()


def _use_only_cpu() -> None:
    jax.config.update("jax_platforms", "cpu")
