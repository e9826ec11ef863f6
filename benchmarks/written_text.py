"""Measures the built-in voice on text as people write it.

page:  its word error under openai/whisper-base on a page of prices, dates and Markdown, with and without `normalize`.
       Whisper writes numbers in digits, so its own English normaliser is run on what it heard and on the reading.
guard: how near its good speech comes to the guard against dropped text.
"""

import argparse
import concurrent.futures
from pathlib import Path
from typing import Any

import omnijax
from benchmarks.harness import SENTENCES, report
from omnijax.evaluation.sentences import Sentence
from omnijax.evaluation.speaking import Clip
from omnijax.speech.narrator import Narrator

PAGE = """\
# Your trip to the coast 🎉

Here is the **final plan** for the weekend of March 5, 2027.

## What it costs

- The train ticket costs $12.50 for each person.
- The hotel is *only* $140 for the night.
- Dinner for 4 people comes to about £85.
- Children get 25% off at the museum.

| Item | Price |
|------|-------|
| Coffee | $3 |
| Lunch | $18 |

## Before you go

Read the [travel guide](https://example.org/guide) before June 21st.[^1]

```python
total = sum(prices)
```

The old bridge was built in 1984, and it is 2.5 km long. Last year 1,250 people walked across it every day.

> We will leave at 9 am, so please be on time! 😀
"""
READING = (  # model-labelled
    "Your trip to the coast. Here is the final plan for the weekend of March fifth, twenty twenty-seven. "
    "What it costs. The train ticket costs twelve dollars and fifty cents for each person. The hotel is only one "
    "hundred forty dollars for the night. Dinner for four people comes to about eighty-five pounds. Children get "
    "twenty-five percent off at the museum. Item, price. Coffee, three dollars. Lunch, eighteen dollars. "
    "Before you go. Read the travel guide before June twenty-first. The old bridge was built in nineteen eighty-four, "
    "and it is two point five kilometers long. Last year one thousand two hundred fifty people walked across it every "
    "day. We will leave at nine AM, so please be on time!"
)
_FRAME_S = 0.08


def page(seeds: int) -> dict[str, Any]:
    """Returns the word error of each setting over all seeds, and what Whisper heard."""
    from transformers.models.whisper.english_normalizer import EnglishTextNormalizer

    from omnijax.evaluation import scoring
    from omnijax.evaluation.whisper import Whisper

    tts, whisper, plain = omnijax.load("demo", max_streams=1), Whisper(), EnglishTextNormalizer({})
    results = {}
    for name, normalize in (("with_normalize", True), ("without", None)):
        speeches = [tts.speak(PAGE, seed=seed, normalize=normalize) for seed in range(seeds)]
        clips = [Clip(speech.audio, speech.sample_rate) for speech in speeches]
        heard = whisper.transcribe([clip[:2] for clip in clips], "English")
        wanted = Sentence("page", plain(READING))
        scores = [scoring.score(wanted, clip, plain(text)) for clip, text in zip(clips, heard, strict=True)]
        results[name] = {"word_error": round(scoring.word_error(scores), 4), "words": scores[0].words, "heard": heard}
    return results


def guard(seeds: int) -> dict[str, Any]:
    """Returns how many pieces were too short, and the least ratio of a piece's frames to the guard's."""
    talker = omnijax.load_talker("demo", max_streams=8)
    narrator = Narrator(talker.requests, [], {"normalize": True}, _FRAME_S)
    texts = [text for text in (*SENTENCES, *narrator.pieces(PAGE)) if narrator.least_frames(text)]

    def ratio(text: str, seed: int) -> float:
        return len(talker.generate(text, seed=seed).frames) / narrator.least_frames(text)

    with concurrent.futures.ThreadPoolExecutor(8) as pool:
        ratios = list(pool.map(ratio, texts * seeds, range(len(texts) * seeds)))
    return {"pieces": len(ratios), "too_short": sum(r < 1 for r in ratios), "least_ratio": round(min(ratios), 2)}


def main() -> None:
    """Runs one of the two."""
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("step", choices=("page", "guard"))
    parser.add_argument("--seeds", type=int, default=2)
    parser.add_argument("--json", type=Path)
    args = parser.parse_args()
    report({"step": args.step, "seeds": args.seeds, **(page if args.step == "page" else guard)(args.seeds)}, args.json)


if __name__ == "__main__":
    main()
