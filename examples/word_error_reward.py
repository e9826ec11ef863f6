"""Trains the built-in voice to be understood: it speaks, Whisper listens, and the clearer takes become likelier.

python examples/word_error_reward.py examples/practice_sentences.txt tests/data/demo/sentences.txt
"""

import argparse
from collections.abc import Iterator
from pathlib import Path

import jax
import jiwer
import numpy as np
import optax

import omnijax
from omnijax.evaluation.scoring import words
from omnijax.evaluation.whisper import Whisper
from omnijax.models.interfaces import TalkerModel
from omnijax.training.data import Example, batch_of
from omnijax.training.loss import Batch, entropies

# The gradient is that of the raw distribution, so the samples must come from it, and each from one prompt.
RAW = omnijax.Options(temperature=1, top_k=0, top_p=1, repetition_penalty=1, split="none", normalize=False)
MOST_FRAMES = 100


def speak(tts: omnijax.TextToSpeech, texts: list[str], seed: int) -> list[omnijax.Speech]:
    """Speaks all the texts as one batch."""
    return tts.speak_many(texts, **RAW | omnijax.Options(seed=seed, max_frames=MOST_FRAMES))


def word_errors(ears: Whisper, texts: list[str], speeches: list[omnijax.Speech]) -> np.ndarray:
    """Counts the words that Whisper gets wrong in each speech."""
    heard = ears.transcribe([(speech.audio, speech.sample_rate) for speech in speeches], "English")
    aligned = (jiwer.process_words(*(" ".join(words(x)) for x in pair)) for pair in zip(texts, heard, strict=True))
    return np.array([each.substitutions + each.deletions + each.insertions for each in aligned])


def example(tts: omnijax.TextToSpeech, text: str, speech: omnijax.Speech) -> Example:
    """Returns a speech as the rows that the talker read, and the choices that it made among them."""
    layout = tts.layout_of(text, speech.frames, **RAW)
    layout.learnt[-1] &= speech.finish_reason == "stop"  # A speech that was cut off did not choose its end.
    return Example(layout.rows, layout.learnt)


def train(
    tts: omnijax.TextToSpeech, ears: Whisper, batches: list[list[str]], takes: int = 4, learning_rate: float = 5e-5
) -> Iterator[float]:
    """Takes a policy-gradient step for each batch of texts, and yields the word error of the step's samples."""
    optimiser = optax.chain(optax.clip_by_global_norm(1), optax.adam(learning_rate))
    model, moments = tts.model, optimiser.init(tts.model)

    @jax.jit
    def update(model: TalkerModel, moments: optax.OptState, batch: Batch, advantages: np.ndarray) -> tuple:
        # A sample's summed cross-entropy is minus its log-probability.
        gradients = jax.grad(lambda model: entropies(model, batch).sum(axis=(1, 2)) @ advantages)(model)
        changes, moments = optimiser.update(gradients, moments)
        return optax.apply_updates(model, changes), moments

    for step, texts in enumerate(batches):
        speeches = [speech for take in range(takes) for speech in speak(tts, texts, seed=1 + step * takes + take)]
        errors = word_errors(ears, texts * takes, speeches).reshape(takes, len(texts))
        lengths = np.array([len(words(text)) for text in texts])
        rewards = -np.minimum(errors / lengths, 1)
        advantages = (rewards - rewards.mean(axis=0)).ravel()  # Each take is judged against the others of its text.
        sequences = [[example(tts, *pair)] for pair in zip(texts * takes, speeches, strict=True)]
        rows = max(each.length for [each] in sequences)
        model, moments = update(model, moments, batch_of(sequences, (len(sequences), rows + -rows % 128)), advantages)
        tts.set_weights(model)
        yield float(errors.sum() / lengths.sum() / takes)


def main(practice: Path, held_out: Path, steps: int = 6, batch_size: int = 4) -> dict:
    """Measures the word error of the held-out sentences, trains on the others, and measures it again."""
    texts, tests = ([*filter(words, path.read_text("utf-8-sig").splitlines())] for path in (practice, held_out))
    tts, ears = omnijax.load("demo", dtype="float32"), Whisper()

    def measure(name: str) -> float:
        error = word_errors(ears, tests, speak(tts, tests, seed=0)).sum() / sum(len(words(text)) for text in tests)
        print(f"Held-out word error {name}: {error:.1%}", flush=True)
        return float(error)

    before, sampled = measure("before"), []
    for error in train(tts, ears, np.resize(texts, (steps, batch_size)).tolist()):
        sampled.append(error)
        print(f"Step {len(sampled)}: {error:.1%} in the samples", flush=True)
    return {"before": before, "samples_by_step": sampled, "after": measure("after")}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("practice", type=Path, help="Sentences to train on, one on each line.")
    parser.add_argument("held_out", type=Path, help="Sentences to measure on.")
    parser.add_argument("--steps", type=int, default=6)
    parser.add_argument("--batch-size", type=int, default=4, help="Sentences in a step. Each is spoken four times.")
    main(**vars(parser.parse_args()))
