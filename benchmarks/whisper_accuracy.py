"""Measures the real whisper-base in float32, beside transformers.

parity: features, logits and greedy tokens, on 8 sentences of the built-in voice and 12 of espeak-ng in four languages.
words:  the times of the same words, in the built-in voice's sentences.
joined: word error on ten minutes of those sentences joined in changing orders, and on each alone.
speed:  seconds for 28 s of them. faster-whisper is timed too if it is installed and --ctranslate2 names its model.
"""

import argparse
import concurrent.futures
import functools
import os
import statistics
import subprocess
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

import omnijax
from benchmarks.harness import SENTENCES, report
from benchmarks.word_error import saved_clips
from omnijax.audio.long_clips import LongClip, mono_blocks
from omnijax.evaluation import scoring
from omnijax.evaluation.sentences import Sentence
from omnijax.evaluation.speaking import Clip
from omnijax.listening.steps import start
from omnijax.listening.words import word_spans
from omnijax.verification.checks import peak_error, worst_row_error
from omnijax.verification.whisper import greedy_tokens, results_of

_MODEL, _RATE, _MOST_TOKENS = "openai/whisper-base", 16000, 40
_OTHER_LANGUAGES = {
    "de": ("Der Zug fährt um acht Uhr ab.", "Heute ist das Wetter sehr schön.", "Ich möchte ein Glas Wasser."),
    "es": ("El tren sale a las ocho.", "Hoy hace muy buen tiempo en la ciudad.", "Quiero un vaso de agua, por favor."),
    "fr": ("Le train part à huit heures.", "Il fait très beau aujourd'hui.", "Je voudrais un verre d'eau."),
    "ru": ("Поезд отправляется в восемь часов.", "Сегодня очень хорошая погода.", "Я хочу стакан воды."),
}


def samples_of(clip: LongClip) -> np.ndarray:
    """Returns a whole clip as Whisper takes it."""
    return np.concatenate(list(mono_blocks(clip, _RATE)))


@functools.cache
def sentences() -> list[np.ndarray]:
    """Returns the built-in voice's sentences."""
    return [samples_of(clip) for clip in saved_clips(Path(__file__).parent / "results/demo_frames.json")]


def their_whisper(attention: str = "sdpa") -> Any:
    """Loads transformers' model."""
    from omnijax.verification.pytorch.whisper import TheirWhisper

    return TheirWhisper(_MODEL, attention)


def parity(ears: omnijax.Transcriber) -> dict[str, Any]:
    """Compares each clip's features, logits and tokens. Half of the clips are decoded with times."""
    commands = [
        ["espeak-ng", "-v", code, "-s", "140", "--stdout", x] for code, xs in _OTHER_LANGUAGES.items() for x in xs
    ]
    clips, theirs = sentences()[:8] + [samples_of(subprocess.check_output(x)) for x in commands], their_whisper()
    begin, features, logits, equal, texts = theirs.model.config.decoder_start_token_id, [], [], 0, []
    for index, clip in enumerate(clips):
        drawn = theirs.greedy_tokens(clip, None, timed=bool(index % 2), most=_MOST_TOKENS)
        equal += greedy_tokens(ears, clip, bool(index % 2), _MOST_TOKENS) == drawn
        ours = results_of(ears.model, clip, tokens := np.resize([begin, *drawn], 16).tolist())
        features.append(peak_error(ours.features, theirs.features(clip)))
        logits.append(worst_row_error(ours.logits, theirs.encoded_and_logits(clip, tokens)[1]))
        texts.append(ears.listener.text_of(drawn).strip())
    errors = {"features_error": max(features), "logits_error": max(logits)}
    return {"clips": len(clips), "equal_tokens": equal, **errors, "heard": texts}


def words(ears: omnijax.Transcriber) -> dict[str, Any]:
    """Aligns the text that transformers hears, and compares with its token times as its pipeline joins them."""
    theirs, differences = their_whisper("eager"), []
    for clip in sentences():
        tokens, bounds = theirs.token_bounds(clip, "en", _MOST_TOKENS)
        firsts = [index for index, token in enumerate(tokens) if ears.listener.text_of([token]).startswith(" ")]
        text = ears.listener.text_of(tokens).strip()
        ours = start(ears.engine, ears.listener.align(clip, text, word_spans(text), "en")).result()
        differences.append(np.abs(np.column_stack([bounds[firsts], bounds[[*firsts[1:], -1]]]) - ours))
    ms = 1000 * np.concatenate(differences)
    spread = {f"percentile_{share}_ms": np.percentile(ms, share, axis=0).round().tolist() for share in (50, 90)}
    return {"words": len(ms), "columns": ["start", "end"], **spread}


def joined(ears: omnijax.Transcriber) -> dict[str, Any]:
    """Scores the same sentences both ways."""

    def score(text: str, heard: omnijax.Transcript) -> scoring.Score:
        return scoring.score(Sentence("", text), Clip(np.zeros((1, 0)), _RATE), heard.text)

    clips, rng, order = sentences(), np.random.default_rng(0), list[int]()
    while sum(len(clips[index]) for index in order) < 600 * _RATE:
        order += rng.permutation(len(clips)).tolist()
    with concurrent.futures.ThreadPoolExecutor(4) as pool:
        alone = list(map(score, SENTENCES, pool.map(lambda clip: ears.transcribe((clip, _RATE)), clips)))
    heard = ears.transcribe((np.concatenate([clips[index] for index in order]), _RATE))
    whole = score(" ".join(SENTENCES[index] for index in order), heard)
    errors = {"alone": round(scoring.word_error(alone), 4), "joined": round(scoring.word_error([whole]), 4)}
    counts = {name: getattr(whole, name) for name in ("words", "substitutions", "deletions", "insertions")}
    return {"seconds": heard.duration, "word_error": errors, **counts}


def speed(ears: omnijax.Transcriber, ctranslate2: str | None = None) -> dict[str, Any]:
    """Times each side in turn, from samples to text with segment times, and returns the medians of five rounds."""
    clip, theirs = np.concatenate(sentences())[: 28 * _RATE], their_whisper()
    sides: dict[str, Callable[[], object]] = {
        "omnijax": lambda: greedy_tokens(ears, clip, True, 224),
        "transformers": lambda: theirs.greedy_tokens(clip, None, timed=True, most=224),
    }
    if ctranslate2:
        from faster_whisper import WhisperModel

        def run(model: Any) -> list[Any]:
            return list(model.transcribe(clip, beam_size=1, temperature=0, condition_on_previous_text=False)[0])

        for kind in ("float32", "int8"):
            sides[f"faster-whisper, {kind}"] = functools.partial(run, WhisperModel(ctranslate2, compute_type=kind))
    times: dict[str, list[tuple[float, float]]] = {name: [] for name in sides}
    for _ in range(6):
        for name, side in sides.items():
            wall, cpu = time.perf_counter(), time.process_time()
            side()
            times[name].append((time.perf_counter() - wall, time.process_time() - cpu))
    medians = {
        name: [round(statistics.median(x), 2) for x in zip(*each[1:], strict=True)] for name, each in times.items()
    }
    return {"columns": ["seconds", "cpu_seconds"], "load_average": os.getloadavg()[0], **medians}


def main() -> None:
    """Runs one of the four."""
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("step", choices=("parity", "words", "joined", "speed"))
    parser.add_argument("--ctranslate2", help="a hub id or folder, such as Systran/faster-whisper-base")
    parser.add_argument("--json", type=Path)
    args = parser.parse_args()
    steps: dict[str, Callable[..., dict[str, Any]]] = {"parity": parity, "words": words, "joined": joined}
    steps["speed"] = functools.partial(speed, ctranslate2=args.ctranslate2)
    report({"step": args.step} | steps[args.step](omnijax.load_transcriber(_MODEL, "float32")), args.json)


if __name__ == "__main__":
    main()
