"""Packs prepared records into batches. The batch of a step depends only on the records, the seed and the step."""

import bisect
import functools
import hashlib
import logging
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import grain
import jax
import numpy as np

from omnijax.errors import InputError
from omnijax.speech.prompt import PromptBuilder, Utterance
from omnijax.training.base import Base
from omnijax.training.codec_stamp import CodecCheck
from omnijax.training.loss import IGNORED, Batch
from omnijax.training.manifest import read_manifest
from omnijax.training.records import Record, RecordParser

logger = logging.getLogger(__name__)

_MAX_FAULTS_LOGGED = 20


class Example(NamedTuple):
    """Holds one record as rows: the prompt that serving would build, the speech, and the rows that end it."""

    rows: np.ndarray  # int32 [rows, 1 + Q]
    learnt: np.ndarray  # bool, of the same shape: the entries that are labels

    @property
    def length(self) -> int:
        """Returns how many rows the example takes in a sequence. Its last row is only a label, and takes none."""
        return len(self.rows) - 1


def read_examples(path: Path, base: Base, sequence_rows: int | None) -> list[Example]:
    """Reads every record of a prepared file. Raises if any is bad, after logging the first bad ones."""
    talker, prompts = base.table.abstract("float32"), base.prompts()
    parser, most_rows = RecordParser(talker, prompts), min(sequence_rows or talker.max_rows, talker.max_rows)
    limit = f"--sequence-rows is {most_rows}" if most_rows == sequence_rows else f"the model holds {most_rows}"
    examples, faults, characters = [], 0, set[str]()
    check_codec = CodecCheck(base)
    for entry in read_manifest(path):
        try:
            example = _example(record := parser.parse(entry), prompts)
            if jax.process_count() == 1:  # In a cluster, Orbax cannot open a converted codec.
                check_codec(entry.fields())
            if example.length > most_rows:
                raise InputError(f"it takes {example.length} rows, and {limit}")
            examples.append(example)
            characters.update(*(turn.text or "" for turn in record.turns))
        except InputError as error:
            if (faults := faults + 1) <= _MAX_FAULTS_LOGGED:
                logger.warning("%s: %s", entry.where, error)
    if faults or not examples:
        raise InputError(f"{faults} of the records of {path} cannot be used" if faults else f"{path} holds no records")
    if unknown := prompts.tokenizer.unknown_characters("".join(sorted(characters))):
        logger.warning("%s has characters that the tokenizer cannot read: %r", path, unknown[:40])
    return examples


def _example(record: Record, prompts: PromptBuilder) -> Example:
    """Lays a record out as rows."""
    if any(isinstance(sound, str) for sound in record.sounds):
        raise InputError("it has a clip with no codes; run `omnijax prepare` first")
    coded: Any = record
    first, *later = utterances = [Utterance(*turn) for turn in coded.turns]
    if later:
        layout = prompts.lay_out_conversation(coded.references, utterances)
    else:
        layout = prompts.lay_out(prompts.build(first.text, coded.references, record.options), first.frames)
    return Example(layout.rows, layout.learnt)


def digest(examples: Sequence[Example]) -> str:
    """Returns a digest of the examples, by which a resumed run knows whether it has the same data."""
    hashed = hashlib.sha256()
    for example in examples:
        hashed.update(example.rows.astype("<i4").tobytes())
    return hashed.hexdigest()[:16]


def shuffled(examples: Sequence[Example], seed: int) -> list[Example]:
    """Returns the examples in a seeded order that no library's version can change."""
    order = sorted(range(len(examples)), key=lambda index: hashlib.sha256(b"%d %d" % (seed, index)).digest())
    return [examples[index] for index in order]


def pack(examples: Sequence[Example], sequence_rows: int) -> list[list[Example]]:
    """Puts each example, whole, into the fullest sequence that has room for it.

    Packing once, and not as the data flows by, lets a run start at any step without replaying the ones before.
    """
    sequences: list[list[Example]] = []
    rooms: list[tuple[int, int]] = []
    for example in examples:
        if (place := bisect.bisect_left(rooms, (example.length, 0))) == len(rooms):
            rooms.append((sequence_rows, len(sequences)))
            sequences.append([])
        room, index = rooms.pop(place)
        sequences[index].append(example)
        bisect.insort(rooms, (room - example.length, index))
    return sequences


class Batches:
    """Makes batches of `batch_size` sequences, filled up with empty ones to a multiple of `devices`."""

    def __init__(self, examples: Sequence[Example], sequence_rows: int, batch_size: int, devices: int = 1) -> None:
        self._sequences, self._batch_size = pack(examples, sequence_rows), batch_size
        self._shape = (batch_size + -batch_size % devices, sequence_rows)
        self.steps_per_epoch = len(self._sequences) / batch_size

    def once(self) -> Iterator[Batch]:
        """Returns batches that hold every sequence once, in order."""
        return self._batched(grain.MapDataset.source(self._sequences)) if self._sequences else iter(())

    def for_training(self, seed: int, first_step: int, steps: int) -> Iterator[Batch]:
        """Returns the batches from `first_step` up to `steps`. Each epoch has another order."""
        endless = grain.MapDataset.source(self._sequences).shuffle(seed).repeat()
        return self._batched(endless[first_step * self._batch_size : steps * self._batch_size])

    def _batched(self, sequences: grain.MapDataset) -> Iterator[Batch]:
        batches = sequences.batch(self._batch_size, batch_fn=functools.partial(batch_of, shape=self._shape))
        return iter(batches.to_iter_dataset(grain.ReadOptions(num_threads=1, prefetch_buffer_size=4)))


def batch_of(sequences: Sequence[Sequence[Example]], shape: tuple[int, int]) -> Batch:
    """Writes the examples of each sequence end to end into one padded batch of `shape`, which is (sequences, rows)."""
    wide = (*shape, sequences[0][0].rows.shape[1])
    batch = Batch(np.zeros(wide, np.int32), np.full(wide, IGNORED, np.int32), *np.zeros((2, *shape), np.int32))
    for index, examples in enumerate(sequences):
        start = 0
        for number, example in enumerate(examples, 1):
            place = index, slice(start, start := start + example.length)
            batch.rows[place] = example.rows[:-1]
            batch.labels[place] = np.where(example.learnt, example.rows, IGNORED)[1:]
            batch.examples[place] = number
            batch.positions[place] = np.arange(example.length)
    return batch
