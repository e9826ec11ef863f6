"""Gives words their times, whether a listener has heard them or a model was asked to speak them."""

import bisect
import dataclasses
import itertools

import numpy as np

from omnijax.listening.listener import Asked, Listener
from omnijax.listening.steps import Steps
from omnijax.listening.transcript import Transcript, Word
from omnijax.listening.words import word_spans


def hear_piece(listener: Listener, samples: np.ndarray, asked: Asked) -> Steps[Transcript]:
    """Transcribes up to a window of samples. With word times, a segment takes those of its words."""
    heard = yield from listener.hear(samples, asked)
    if not asked.word_timestamps:
        return heard
    text = "".join(segment.text for segment in heard.segments)
    words_text = text.lstrip()
    spans = word_spans(words_text)
    times = yield from listener.align(samples, words_text, spans, heard.language)
    ends = list(itertools.accumulate((len(each.text) for each in heard.segments), initial=len(words_text) - len(text)))
    by_segment: list[list[Word]] = [[] for _ in heard.segments]
    for (start, end), (start_s, end_s) in zip(spans, times, strict=True):
        by_segment[bisect.bisect(ends, start) - 1].append(Word(words_text[start:end], start_s, end_s))
    segments = [
        dataclasses.replace(segment, words=words, start=words[0].start, end=max(words[-1].end, words[0].start + 0.001))
        for segment, words in zip(heard.segments, by_segment, strict=True)
        if words
    ]
    return dataclasses.replace(heard, segments=segments)
