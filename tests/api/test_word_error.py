"""Listens to the built-in voice with Whisper."""

from benchmarks.harness import SENTENCES
from benchmarks.word_error import saved_clips, served_clips, word_error
from tests.helpers import ROOT

MAX_WORD_ERROR = 0.08


def test_sentences_served_eight_at_a_time(ears, real_mimi):
    assert word_error(served_clips(), SENTENCES) <= MAX_WORD_ERROR


def test_frames_that_the_kernels_drew_in_bfloat16(ears, real_mimi):
    assert word_error(saved_clips(ROOT / "benchmarks/results/demo_frames.json"), SENTENCES) <= MAX_WORD_ERROR
