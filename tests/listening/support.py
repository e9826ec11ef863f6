"""A Whisper that compiles quickly, and real speech to listen to."""

import functools
import itertools
import json

import numpy as np
from safetensors.numpy import load_file

import omnijax
from omnijax.audio.resampling import resample
from omnijax.families.random_weights import write_random_checkpoint
from omnijax.families.whisper.sizes import published_sizes
from omnijax.listening.transcript import Segment, Transcript
from tests.checkpoints import DATA

RATE = 16000
BYTE_SPELLINGS = [*range(33, 127), *range(161, 173), *range(174, 324)]  # as in a byte-level vocabulary


def write_tiny_whisper(folder, name="large-v3", **sizes):
    """Its tokenizer has a token for each byte, and one more for " a"."""
    files = published_sizes(name)
    config = files["config.json"] | {"d_model": 128, "max_source_positions": 100, "max_target_positions": 48}
    for side, layers in (("encoder", 2), ("decoder", 2)):
        config |= {f"{side}_layers": layers, f"{side}_attention_heads": 2, f"{side}_ffn_dim": 128}
    config |= {"pad_token_id": config["eos_token_id"], **sizes}
    write_random_checkpoint(folder, config, dtype="F16")
    untimed = files["generation_config.json"]["no_timestamps_token_id"]
    generation = files["generation_config.json"] | {
        **{key: config[key] for key in ("eos_token_id", "pad_token_id", "decoder_start_token_id")},
        "task_to_id": {"transcribe": untimed - 4},
        "suppress_tokens": [1, 2, *range(config["eos_token_id"] + 1, untimed)],
        "begin_suppress_tokens": [220, config["eos_token_id"]],
        "max_initial_timestamp_index": 50,
        "alignment_heads": [[1, 0], [1, 1]],
    }
    (folder / "generation_config.json").write_text(json.dumps(generation))
    spellings = [*map(chr, BYTE_SPELLINGS), "Ġa"]
    (folder / "vocab.json").write_text(json.dumps({spelling: index for index, spelling in enumerate(spellings)}))
    (folder / "merges.txt").write_text("#version: 0.2\nĠ a\n", "utf-8")
    return folder


@functools.cache
def spoken(index):
    """A sentence of the built-in voice, at 16 kHz. It needs the `real_mimi` fixture."""
    audio = _mimi().decode(load_file(DATA / "demo/expected.safetensors")[f"{index}.frames"])
    return resample(audio, _mimi().sample_rate, RATE)[0]


def evenly(samples, text, spans, language):
    """Stands in for `Listener.align`, and gives each span an equal share of the sound."""
    yield from ()
    return list(itertools.pairwise(np.linspace(0, len(samples) / RATE, len(spans) + 1).tolist()))


def hearing(text, progress=None):
    """Stands in for the end of `Transcriber.transcribe`."""
    heard = Transcript([Segment(f" {text}", 0, 1)], "en", 1)
    if progress:
        progress(heard)
    return heard


def silence(seconds):
    return np.zeros(round(seconds * RATE), np.float32)


@functools.cache
def _mimi():
    return omnijax.load_codec("kyutai/mimi")
