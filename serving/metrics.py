"""Prometheus metrics, under the names that vllm-omni's dashboards read."""

import collections
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import prometheus_client as prometheus

from omnijax.engine.client import Load

GAP_S = 0.1
"""A stream counts as continuous if its player never waited longer."""

_SECONDS = (0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2, 5, 10, 20, 30, 60, 120, 300)
_UNDERRUN = (0.001, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 60)
_UNIT = (0.025, 0.05, 0.08, 0.1, 0.15, 0.25, 0.5, 0.75, 1, 2, 5, 30)
_RATIO = (0.1, 0.25, 0.5, 0.75, 0.9, 1, 1.25, 1.5, 2, 5, 10)
_STAGE = {"stage": "0", "replica": "0"}


class Playback:
    """Follows a player that starts on the first chunk, to find when that came and how long it ever had to wait."""

    def __init__(self) -> None:
        self.first_audio_s: float | None = None
        self.underrun_s = self._dry_at = 0.0

    def add(self, at_s: float, duration_s: float) -> None:
        """Notes a chunk that came `at_s` after the request."""
        if self.first_audio_s is None:
            self.first_audio_s = self._dry_at = at_s
        self.underrun_s = max(self.underrun_s, at_s - self._dry_at)
        self._dry_at = max(self._dry_at, at_s) + duration_s


class Summary(NamedTuple):
    """Describes a text that was spoken to its end."""

    finish_reason: str
    prompt_rows: int
    num_frames: int
    num_samples: int
    audio_s: float
    elapsed_s: float
    waited_s: float
    streamed: bool
    first_audio_s: float | None
    underrun_s: float
    key_name: str | None = None


class Metrics:
    """Holds one server's metrics. A counter that has a label of its own is a function of that label's value."""

    def __init__(
        self, load: Callable[[], Load], model_name: str, prefix: str, count_sockets: Callable[[], int]
    ) -> None:
        self._registry, self._model_name, self._prefix = prometheus.CollectorRegistry(), model_name, prefix
        prometheus.ProcessCollector(registry=self._registry)
        gauges: dict[str, tuple[str, Callable[[], float]]] = {
            "num_requests_running": ("Requests that hold a slot", lambda: load().running),
            "num_requests_waiting": ("Requests in the queue", lambda: max((now := load()).requests - now.running, 0)),
            "stream_capacity": ("Streams that can play at once without gaps", lambda: load().capacity),
            "kv_cache_usage_perc": ("The share of pages in use", lambda: 1 - load().free_pages / load().pages),
            "num_sockets": ("Open WebSockets", count_sockets),
            "num_conversations": ("Conversations in full duplex", lambda: load().conversations),
            "num_conversations_speaking": ("Those of them in which the model has the turn", lambda: load().speaking),
            "conversation_capacity": ("Conversations that can be kept in real time", lambda: load().max_conversations),
        }
        for name, (meaning, read) in gauges.items():
            self._make(prometheus.Gauge, name, meaning).set_function(read)

        def histogram(name: str, meaning: str, buckets: tuple[float, ...] = _SECONDS, **labels: str) -> Any:
            return self._make(prometheus.Histogram, name, meaning, labels, buckets=buckets)

        def counter(name: str, meaning: str, **labels: str) -> Any:
            return self._make(prometheus.Counter, name, meaning, labels)

        self._load, self._counted = load, collections.Counter[str]()
        self._of_engines = {
            "shared_rows": counter("prefix_cache_hits", "Prompt rows that were taken from a shared voice"),
            "late_units": counter("duplex_late_units", "Units that came in real time and took over half a second"),
            "deferred_turns": counter("duplex_deferred_turns", "Units that listened because no talker was free"),
        }  # by their names in `Load`
        self._listened = histogram("duplex_listen_latency_s", "From a unit's last sample to response.listen", _UNIT)
        self._spoke = histogram("duplex_sound_latency_s", "From a unit's last sample to its sound", _UNIT)
        self.latency = histogram("e2e_request_latency_s", "From arrival to the last audio")
        self.queue_wait = histogram("request_queue_wait_s", "Time spent waiting for a slot")
        self.first_audio = histogram("audio_ttfp_s", "From arrival to the first audio of a stream", _SECONDS, **_STAGE)
        self.duration = histogram("audio_duration_s", "Seconds of audio in a reply", _SECONDS, **_STAGE)
        self.real_time_factor = histogram("audio_rtf", "Latency over duration", _RATIO, **_STAGE)
        self.underrun = histogram("audio_underrun_s", "The longest wait of a stream's player", _UNDERRUN, **_STAGE)
        self.prompt_tokens = counter("prompt_tokens", "Prompt rows")
        self.generation_tokens = counter("generation_tokens", "Frames drawn")
        self.frames = counter("audio_frames", "Samples of audio made", **_STAGE)
        self.continuous = counter("audio_continuity_ok", "Streams with no gap", **_STAGE, threshold_ms="100")
        self.completed = counter("speech_stream_completed", "Streams that were sent to their end")
        self.succeeded = self._by("requests_success", "Texts spoken", "finished_reason", ("stop", "length"))
        self.failed = self._by("requests_failed", "Errors", "reason", ("invalid", "overloaded", "error"))
        self.aborted = self._by("speech_stream_aborted", "Texts given up", "reason", ("closed", "cancelled", "error"))
        guards = ("runaway", "loop", "silence", "short", "redrawn")
        self.guarded = self._by(
            "guard_stops", "Pieces that a guard cut off, drew again or found short", "guard", guards
        )
        self._transcribed = counter("transcriptions", "Clips that were transcribed")
        self._heard_audio = counter("transcribed_audio_seconds", "Seconds of audio in those clips")
        self._heard_latency = histogram("transcription_latency_s", "From the end of the upload to the transcript")
        self._key_heard = self._by_key(prometheus.Counter, "key_transcribed_seconds", "Seconds transcribed for a key")
        self.key_streams = self._by_key(prometheus.Gauge, "key_streams", "Texts that a key has under way")
        self.key_refused = self._by_key(prometheus.Counter, "key_refused", "Texts refused for a key's own limit")
        self._key_texts = self._by_key(prometheus.Counter, "key_requests", "Texts spoken for a key")
        self._key_audio = self._by_key(prometheus.Counter, "key_audio_seconds", "Seconds of audio made for a key")

    def record(self, text: Summary) -> None:
        """Counts a text that was spoken to its end."""
        self.succeeded(text.finish_reason).inc()
        self.prompt_tokens.inc(text.prompt_rows)
        self.generation_tokens.inc(text.num_frames)
        self.frames.inc(text.num_samples)
        self.latency.observe(text.elapsed_s)
        self.queue_wait.observe(text.waited_s)
        if text.key_name:
            self._key_texts(text.key_name).inc()
            self._key_audio(text.key_name).inc(text.audio_s)
        if text.audio_s:
            self.duration.observe(text.audio_s)
            self.real_time_factor.observe(text.elapsed_s / text.audio_s)
        if text.streamed:
            self.completed.inc()
        if text.streamed and text.first_audio_s is not None:
            self.first_audio.observe(text.first_audio_s)
            self.underrun.observe(text.underrun_s)
            self.continuous.inc(text.underrun_s <= GAP_S)

    def record_transcription(self, audio_s: float, elapsed_s: float, key_name: str | None) -> None:
        """Counts a clip that was transcribed to its end."""
        self._transcribed.inc()
        self._heard_audio.inc(audio_s)
        self._heard_latency.observe(elapsed_s)
        if key_name:
            self._key_heard(key_name).inc(audio_s)

    def record_unit(self, spoke: bool, elapsed_s: float) -> None:
        """Counts a unit of a call."""
        (self._spoke if spoke else self._listened).observe(elapsed_s)

    def text(self) -> bytes:
        """Returns every metric in Prometheus's text format."""
        load = self._load()
        for name, counter in self._of_engines.items():  # The engines count, and these follow.
            counter.inc(max(getattr(load, name) - self._counted[name], 0))
            self._counted[name] = getattr(load, name)
        return prometheus.generate_latest(self._registry)

    def _make(self, kind: Any, name: str, meaning: str, labels: dict[str, str] | None = None, **options: Any) -> Any:
        labels = {"model_name": self._model_name, **(labels or {})}
        return kind(self._prefix + name, meaning, list(labels), registry=self._registry, **options).labels(**labels)

    def _by(self, name: str, meaning: str, label: str, values: tuple[str, ...]) -> Callable[[str], Any]:
        family = prometheus.Counter(self._prefix + name, meaning, ["model_name", label], registry=self._registry)
        return {value: family.labels(self._model_name, value) for value in values}.__getitem__

    def _by_key(self, kind: Any, name: str, meaning: str) -> Callable[[str], Any]:
        family = kind(self._prefix + name, meaning, ["model_name", "key"], registry=self._registry)
        return functools.partial(family.labels, self._model_name)
