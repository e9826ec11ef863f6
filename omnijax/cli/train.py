"""Defines `omnijax train`, which trains a talker."""

import dataclasses
import functools
import logging
import signal
from pathlib import Path
from typing import Annotated

import typer

from omnijax.backend.process import deferred_signals
from omnijax.cli.flags import Codec, Dtype, Model, Variant
from omnijax.cli.support import progress_shown, require_extra
from omnijax.errors import InputError
from omnijax.models.recipe import Recipe
from omnijax.training.settings import TrainingSettings

logger = logging.getLogger(__name__)


def train(
    context: typer.Context,
    records: Annotated[Path, typer.Argument(help="A JSONL file with codes, from `omnijax prepare` or the authors.")],
    output: Annotated[Path, typer.Argument(help="A new folder, or a run to resume. When done, -m takes it.")],
    model: Model = None,
    from_scratch: Annotated[
        bool, typer.Option("--from-scratch", help="New weights. The model then needs only its config and tokenizer.")
    ] = False,
    lora_rank: Annotated[int, typer.Option(help="Trains adapters of this rank; 0 trains every weight.")] = 0,
    lora_alpha: Annotated[float | None, typer.Option(help="By default twice the rank.")] = None,
    epochs: Annotated[float, typer.Option(help="Passes over the records.")] = TrainingSettings.epochs,
    steps: Annotated[int | None, typer.Option(help="In place of --epochs.")] = None,
    batch_size: Annotated[
        int, typer.Option(help="Sequences in a step, over all devices.")
    ] = TrainingSettings.batch_size,
    sequence_rows: Annotated[
        int | None, typer.Option(help="Records are packed into sequences this long. By default about 1024.")
    ] = None,
    learning_rate: Annotated[
        float | None, typer.Option(help="By default the authors'; 2e-4 with LoRA; 1e-3 from scratch.")
    ] = None,
    warmup_steps: Annotated[int, typer.Option(help="The rate rises over these.")] = TrainingSettings.warmup_steps,
    decay_fraction: Annotated[
        float, typer.Option(help="The rate falls to 0 over this last part of the run.")
    ] = TrainingSettings.decay_fraction,
    weight_decay: Annotated[float, typer.Option(help="AdamW's.")] = TrainingSettings.weight_decay,
    adam_epsilon: Annotated[
        float | None, typer.Option(help="By default the authors'; 1e-8 with LoRA or from scratch.")
    ] = None,
    max_grad_norm: Annotated[
        float, typer.Option(help="Clips the gradient; 0 does not.")
    ] = TrainingSettings.max_grad_norm,
    dropout: Annotated[
        float, typer.Option(help="On the backbone's input and residual branches.")
    ] = TrainingSettings.dropout,
    loss_weights: Annotated[
        str,
        typer.Option(
            help="Of the stop decision and of all codes, or of the stop decision and each codebook.",
            show_default="the authors': 1,32, or 1,1 for Audio8",
        ),
    ] = Recipe._field_defaults["loss_weights"],
    remat: Annotated[bool, typer.Option(help="Saves memory by running each layer again for its gradient.")] = True,
    seed: Annotated[int, typer.Option(help="Of new weights, the data's order and dropout.")] = TrainingSettings.seed,
    validation: Annotated[Path | None, typer.Option(help="Prepared records to validate on.")] = None,
    hold_out: Annotated[
        int | None, typer.Option(help="Records kept back to validate on. By default 5%, and at most 256.")
    ] = None,
    save_every: Annotated[
        int, typer.Option(help="Steps between checkpoints and validations.")
    ] = TrainingSettings.save_every,
    keep: Annotated[int, typer.Option(help="How many checkpoints.")] = TrainingSettings.keep,
    log_every: Annotated[int, typer.Option(help="Steps between TensorBoard's points.")] = TrainingSettings.log_every,
    coordinator: Annotated[
        str | None, typer.Option(help="For several processes: HOST:PORT of process 0, or auto under Slurm or MPI.")
    ] = None,
    num_processes: Annotated[int | None, typer.Option(min=1, help="With --coordinator.")] = None,
    process_id: Annotated[int | None, typer.Option(min=0, help="With --coordinator, from 0.")] = None,
    codec: Codec = None,
    dtype: Dtype = None,
    variant: Variant = None,
) -> None:
    """Fine-tune a model that speaks, fully or with LoRA, or train one from a config."""
    settings = TrainingSettings(
        **{field.name: context.params[field.name] for field in dataclasses.fields(TrainingSettings)}
    )
    if (source := context.get_parameter_source("loss_weights")) and source.name == "DEFAULT":
        settings = dataclasses.replace(settings, loss_weights=None)
    require_extra("train")
    if model is None:
        logger.warning("Training the built-in demo voice. For MOSS-TTS, choose the model `local` (-m local).")
    if coordinator or num_processes or process_id is not None:
        _join_cluster(coordinator, num_processes, process_id)
    else:
        from omnijax.backend import runtime

        runtime.claim_free_gpu_memory()
    from jax.experimental import multihost_utils

    from omnijax.training import loop

    signals = functools.cache(deferred_signals)  # Until the first step there is nothing to save, and no need to wait.

    def should_stop(step: int) -> bool:
        # In a cluster JAX catches SIGTERM itself, and has all the processes agree on a step.
        return multihost_utils.reached_preemption_sync_point(step) if coordinator else bool(signals())

    with progress_shown("Step") as show:
        finished = loop.train(
            records,
            output,
            model or "demo",
            settings,
            codec=codec,
            variant=variant,
            validation=validation,
            progress=show,
            should_stop=should_stop,
        )
    if not finished:
        raise typer.Exit(128 + (signal.SIGTERM if coordinator else signals()[0]))
    logger.info("Trained. Try: omnijax say -m %s Hello.", output)


def _join_cluster(coordinator: str | None, num_processes: int | None, process_id: int | None) -> None:
    """Joins this process to the JAX cluster. All processes but the first then log only warnings and errors."""
    named = coordinator and coordinator.rpartition(":")[2].isdecimal() and ":" in coordinator
    if coordinator != "auto" and not (named and process_id in range(num_processes or 0)):
        raise InputError("several processes need --coordinator HOST:PORT, --num-processes N and a --process-id below N")
    import jax

    address = None if coordinator == "auto" else coordinator
    loopback = address and address.startswith(("127.", "localhost:", "[::1]"))
    try:
        jax.distributed.initialize(
            address, num_processes, process_id, coordinator_bind_address=address if loopback else None
        )
    except ValueError as error:
        raise InputError(f"cannot join the other processes ({error}); give --coordinator HOST:PORT") from None
    if jax.process_index():
        logging.getLogger("omnijax").setLevel(logging.WARNING)
