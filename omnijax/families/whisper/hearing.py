"""Transcribes a piece of a clip as Whisper's authors do: by its time tokens, and again where it loops or is unsure."""

import dataclasses
import zlib
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from omnijax.engine.request import GeneratorInput, Request, TransformInput
from omnijax.families.whisper.drawing import Frame, Row
from omnijax.families.whisper.model import WhisperConfig
from omnijax.families.whisper.stages import DECODER, ENCODER
from omnijax.families.whisper.tokens import Controls, Vocabulary
from omnijax.listening.listener import Asked
from omnijax.listening.loudness import Sound, may_hold_speech
from omnijax.listening.steps import Steps
from omnijax.listening.transcript import Segment, Transcript
from omnijax.listening.words import word_spans

_TEMPERATURES = (0.2, 0.4, 0.6, 0.8, 1.0)  # of the tries after the first
_MOST_COMPRESSION, _LEAST_LOGPROB, _MOST_NO_SPEECH = 2.4, -1.0, 0.6
_FEW_TOKENS, _LEAST_LOGPROB_OF_FEW = 5, -0.5  # For noise, Whisper is fairly sure of "You" or "Thank you."
_FAINTEST = 10 ** (-50 / 10)  # of the power of loud speech, that may still be someone else's
_LEAD_S, _LEAST_REST_S, _LEAST_PROGRESS_S = 0.5, 0.3, 0.5


class Decoded(NamedTuple):
    """Holds one try at a window."""

    tokens: list[int]  # text and times
    language: str
    temperature: float
    avg_logprob: float
    compression_ratio: float
    no_speech_prob: float
    is_cut_off: bool

    @property
    def loops(self) -> bool:
        """Tells whether the text repeats itself more than speech does."""
        return self.compression_ratio > _MOST_COMPRESSION

    @property
    def is_silence(self) -> bool:
        """Tells whether the model thinks that nobody speaks, and has no confident text to show otherwise."""
        least = _LEAST_LOGPROB_OF_FEW if len(self.tokens) <= _FEW_TOKENS else _LEAST_LOGPROB
        return self.no_speech_prob > _MOST_NO_SPEECH and (self.avg_logprob < least or self.loops)


@dataclasses.dataclass(frozen=True)
class Hearing:
    """Makes the decoder's requests, and reads their answers."""

    config: WhisperConfig
    controls: Controls
    vocabulary: Vocabulary

    def hear(self, samples: np.ndarray, asked: Asked) -> Steps[Transcript]:
        """Transcribes up to a window of samples. What follows the last complete segment is heard again."""
        rate, segments = self.config.encoder.mel.sample_rate, list[Segment]()
        sound, duration, start_s = Sound(samples, rate, _FAINTEST), len(samples) / rate, 0.0
        while heard := sound.within(start_s, duration):
            if heard[0] - start_s > 2 * _LEAD_S:  # The first time token cannot be later than a second.
                start_s = heard[0] - _LEAD_S
            if not may_hold_speech(rest := samples[round(start_s * rate) :], rate):
                break
            if (decoded := (yield from self._best_try(rest, asked))).is_silence:
                break
            asked = asked._replace(language=decoded.language, is_first=False)
            found, next_s = self._segments(decoded, duration - start_s)
            moved = (segment.shifted(start_s) for segment in found)
            segments += [each for each in moved if sound.within(each.start - _LEAD_S, each.end + _LEAD_S)]
            if (start_s := start_s + max(next_s, _LEAST_PROGRESS_S)) > duration - _LEAST_REST_S:
                break
        return Transcript(segments, asked.language if segments else None, duration)

    def decode(
        self, samples: np.ndarray, asked: Asked, *, timed: bool = True, most: int | None = None
    ) -> Steps[Decoded]:
        """Encodes a window and draws up to `most` tokens for it, at the temperature that is asked for."""
        c, max_rows, languages = self.controls, self.config.max_rows, dict(self.controls.languages)
        prompt = self.vocabulary.encode(f" {asked.prompt}")[1 - max_rows // 2 :] if asked.prompt else []
        tokens = [*[c.previous] * bool(prompt), *prompt, c.start]
        rows = np.array([Row(token, languages.get(asked.language or "", 0), timed) for token in tokens], np.int32)
        num_controls = 2 * bool(languages) + (not timed)
        window = np.zeros((1, self.config.encoder.window_samples), np.float32)
        window[0, : len(samples)] = samples
        decoder = GeneratorInput(
            rows=rows,
            max_frames=min(num_controls + (most or max_rows), max_rows - len(rows)),
            seed=round(1000 * asked.temperature),
            temperature=asked.temperature,
            top_k=0,
            top_p=1,
            repetition_penalty=1,
            stop_temperature=0,
        )
        inputs: Any = {ENCODER: TransformInput(items=window), DECODER: decoder}
        later = not asked.is_first
        answer = yield Request(inputs=inputs, streamed=not later, follows=later, gives_way=later)

        frames = Frame(*answer.finished.results[DECODER].frames.T)
        drawn = frames.token[num_controls:].tolist()
        is_cut_off = drawn[-1:] != [c.end]
        drawn = drawn if is_cut_off else drawn[:-1]
        return Decoded(
            tokens=drawn,
            language=next((code for code, token in c.languages if token == frames.token[0]), "en"),
            temperature=asked.temperature,
            avg_logprob=float(frames.log_probability.view(np.float32).sum()) / (len(drawn) + 1),
            compression_ratio=self._compression(drawn),
            no_speech_prob=float(frames.no_speech.view(np.float32)[0]),
            is_cut_off=is_cut_off,
        )

    def text_of(self, tokens: Sequence[int]) -> str:
        """Returns the text among some tokens."""
        return self.vocabulary.decode(token for token in tokens if token < self.controls.end)

    def _best_try(self, samples: np.ndarray, asked: Asked) -> Steps[Decoded]:
        """Raises the temperature until a try is good. Failing that, returns the surest, cut short if all loop."""
        tries = []
        for temperature in (asked.temperature, *(each for each in _TEMPERATURES if each > asked.temperature)):
            asked = asked._replace(temperature=temperature)
            tries.append(last := (yield from self.decode(samples, asked, most=self.config.max_rows // 2)))
            if last.is_silence or (not last.loops and last.avg_logprob >= _LEAST_LOGPROB):
                return last
            asked = asked._replace(language=last.language, is_first=False)
        best = max(tries, key=lambda each: (not each.loops, each.avg_logprob))
        tokens = list(best.tokens)
        while self._compression(tokens) > _MOST_COMPRESSION:
            tokens.pop()
        return best._replace(tokens=tokens, is_cut_off=best.is_cut_off or best.loops)

    def _segments(self, decoded: Decoded, duration: float) -> tuple[list[Segment], float]:
        """Returns a window's segments, and the time from which the rest has still to be heard."""
        encoder, first_time = self.config.encoder, self.controls.first_time
        row_s, segments = encoder.row_samples / encoder.mel.sample_rate, []
        start, closed_at, tokens = None, None, list[int]()

        def close(end: float) -> None:
            if word_spans(text := self.text_of(tokens)) and (start or 0) < duration:
                scores = decoded.temperature, decoded.avg_logprob, decoded.compression_ratio, decoded.no_speech_prob
                segments.append(Segment(text, start or 0, min(end, duration), tokens, (), *scores))

        for token in decoded.tokens:
            if token < self.controls.end:
                tokens.append(token)
            elif token >= first_time and start is None:
                start = (token - first_time) * row_s
            elif token >= first_time:
                close(closed_at := (token - first_time) * row_s)
                start, tokens = None, []
        if closed_at is None:
            close(duration)
            return segments, duration
        # A last segment that is closed, with no other begun, says that nobody speaks after it.
        return segments, duration if start is None and not decoded.is_cut_off else closed_at

    def _compression(self, tokens: Sequence[int]) -> float:
        text = self.text_of(tokens).strip().encode()
        return len(text) / len(zlib.compress(text))
