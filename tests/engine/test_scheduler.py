"""The scheduler against a pretend device, which notices any slot or page that two streams share."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from omnijax.engine.pace import Pace
from omnijax.engine.plan import Plan
from omnijax.engine.request import Generation, Request
from omnijax.engine.scheduler import WAITING_FRAMES, Scheduler, Stream
from omnijax.errors import OverloadedError
from omnijax.pallas_kernels import PAGE_ROWS


class Job:
    """A request whose frame i is the number i, as is that frame's audio."""

    def __init__(self, rows=5, max_frames=20, stops_at=None, primer=0, streamed=True):
        sampling = {"temperature": 1, "top_k": 0, "top_p": 1, "repetition_penalty": 1, "stop_temperature": 1}
        prompt, primer = np.zeros((rows, 2)), np.zeros((primer, 1))
        request = Request(rows=prompt, primer=primer, max_frames=max_frames, seed=0, **sampling)
        self.chunks, self.result, self.stops_at = [], None, stops_at
        self.stream = Stream(request, lambda audio: self.chunks.append(audio[:, 0].tolist()), streamed)


class Simulation:
    """Runs a step ahead of its results, as the engine does."""

    def __init__(self, slots=4, pages=16, context_pages=4, rows=64, frames=32, step_s=0.001):
        rows, frames = (tuple(np.atleast_1d(sizes).tolist()) for sizes in (rows, frames))
        plan = Plan(slots=slots, pages=pages, context_pages=context_pages, row_buckets=rows, frame_buckets=frames)
        self.scheduler, self.plan, self.step_s = Scheduler(plan, 0.08), plan, step_s
        self.jobs, self.now, self.pending, self.codec_calls = {}, 0.0, ([], []), []
        self.talker_calls = []
        self.cache, self.rings, self.decoders = {}, {}, {}

    def add(self, job):
        self.jobs[job.stream] = job
        job.stream.submitted_at = self.now
        self.scheduler.enqueue(job.stream)
        return job

    def step(self):
        talker = self.scheduler.plan_talker(self.now)
        assert sum(span.length for span in talker) <= self.plan.row_buckets[-1]
        for span in talker:
            self._talk(span)
        codec = self.scheduler.plan_codec(self.now)
        assert sum(span.length for span in codec) <= self.plan.frame_buckets[-1]
        self.plan.codec_shape(sum(span.length for span in codec), len(codec))
        self.codec_calls.append(codec)
        self.talker_calls.append(talker)
        (spans, decoded), self.pending = self.pending, (talker, [(span, self._decode(span)) for span in codec])
        self.now += self.step_s
        for span in spans:
            stop = span.frame_index < 0 or span.frame_index == self.jobs[span.stream].stops_at
            self.scheduler.on_frame(span, np.array([span.frame_index]), stop)
        for span, audio in decoded:
            self.scheduler.on_audio(span, audio, self.now)
        for stream, event in self.scheduler.take_closed():
            self.jobs[stream].result = event

    def run(self):
        for _ in range(20_000):
            if not self.scheduler.waiting and not self.scheduler.running:
                assert sorted(self.scheduler.free_slots) == list(range(self.plan.slots))
                assert sorted(self.scheduler.free_pages) == list(range(self.plan.pages))
                return
            self.step()
        raise AssertionError("the scheduler is stuck")

    def _talk(self, span):
        stream = span.stream
        for position in range(span.position + span.length):
            place = stream.pages[position // PAGE_ROWS], position % PAGE_ROWS
            if position >= span.position:
                self.cache[place] = stream, position
            assert self.cache[place] == (stream, position)
        if span.frame_index >= 0:
            self.rings[stream.slot, span.frame_index % WAITING_FRAMES] = stream, span.frame_index

    def _decode(self, span):
        stream = span.stream
        assert span.position == 0 or self.decoders[stream.slot] == (stream, span.position)
        self.decoders[stream.slot] = stream, span.position + span.length
        indices = np.arange(span.length) + span.position - len(stream.request.primer)
        for index in indices[indices >= 0]:
            assert self.rings[stream.slot, index % WAITING_FRAMES] == (stream, index)
        return indices.reshape(-1, 1, 1)


jobs = st.builds(
    Job,
    rows=st.integers(1, 100),
    max_frames=st.integers(1, 150),
    stops_at=st.none() | st.integers(0, 150),
    primer=st.integers(0, 100),
    streamed=st.booleans(),
)


@settings(max_examples=100)
@given(
    st.builds(
        Simulation,
        slots=st.integers(1, 5),
        pages=st.integers(4, 12),
        rows=st.sampled_from([3, 64]),
        frames=st.sampled_from([1, 32]),
        step_s=st.sampled_from([0.001, 0.1]),
    ),
    st.lists(st.tuples(jobs, st.integers(0, 10), st.none() | st.integers(0, 7)), max_size=8),
)
def test_every_request_gets_its_own_frames_once_and_nothing_leaks(simulation, arrivals):
    added = []
    for job, pause, cancel in arrivals:
        added.append(simulation.add(job))
        for _ in range(pause):
            simulation.step()
        if cancel is not None and cancel < len(added):
            added[cancel].stream.cancel()
    simulation.run()
    for job in added:
        played = [frame for chunk in job.chunks for frame in chunk]
        assert played == list(range(len(played)))
        if not job.stream.cancelled:
            stops = job.stops_at is not None and job.stops_at < job.stream.request.max_frames
            assert len(played) == (job.stops_at if stops else job.stream.request.max_frames)
            assert job.result.frames[:, 0].tolist() == played
            assert job.result.finish_reason == ("stop" if stops else "length")


def test_chunks_start_at_one_frame_and_grow():
    simulation = Simulation()
    streamed, whole = simulation.add(Job(max_frames=50)), simulation.add(Job(max_frames=50, streamed=False))
    simulation.run()
    assert [len(chunk) for chunk in streamed.chunks] == [1, 2, 4, 8, 16, 16, 3]
    assert [len(chunk) for chunk in whole.chunks] == [16, 16, 16, 2]


@pytest.mark.parametrize("step_s", [0.02, 0.05, 0.07])
def test_no_player_runs_dry_while_steps_keep_up_with_real_time(step_s):
    simulation, arrivals = Simulation(step_s=step_s), []
    job = simulation.add(Job(max_frames=100))
    job.stream.sink = lambda audio: arrivals.append((simulation.now, audio[0, 0]))
    simulation.add(Job(max_frames=100))
    simulation.run()
    assert all(at <= arrivals[0][0] + 0.08 * first_frame for at, first_frame in arrivals)
    assert len(arrivals) < 50


def test_a_short_last_chunk_shares_a_call():
    simulation = Simulation()
    simulation.add(Job(max_frames=15))
    for _ in range(9):
        simulation.step()
    simulation.add(Job(max_frames=6))
    simulation.run()
    assert [8, 3] in [sorted((span.length for span in call), reverse=True) for call in simulation.codec_calls]


def test_the_driest_stream_is_decoded_first():
    simulation = Simulation(frames=1)
    ahead = simulation.add(Job(max_frames=60))
    for _ in range(40):
        simulation.step()
    newcomer = simulation.add(Job())
    simulation.step()
    assert ahead.stream.frames_waiting > 0
    assert [span.stream for span in simulation.codec_calls[-1]] == [newcomer.stream]


def test_a_long_prompt_does_not_hold_up_speech():
    simulation = Simulation(rows=16)
    speaking = simulation.add(Job(max_frames=50))
    simulation.step()
    simulation.add(Job(rows=200))
    for count in range(2, 10):
        simulation.step()
        assert speaking.stream.frames_queued == count


@given(st.integers(0, 2**32 - 1), st.sampled_from([0, 58]))
@settings(max_examples=4)
def test_a_busy_engine_fills_its_buckets_and_spaces_its_codec_calls(seed, primer):
    rng, rows, frames = np.random.default_rng(seed), (16, 64, 128, 256, 512), (2, 16, 64, 128, 256, 512)
    simulation = Simulation(slots=64, pages=400, rows=rows, frames=frames, step_s=0.01)
    stops = [None if rng.random() < 0.5 else int(rng.integers(30, 60)) for _ in range(200)]
    added = [simulation.add(Job(int(rng.integers(60, 120)), 60, stop, primer)) for stop in stops]
    simulation.run()
    for job, stop in zip(added, stops, strict=True):
        assert [frame for chunk in job.chunks for frame in chunk] == list(range(stop or 60))
    busy = slice(20, 120)
    for calls, shape in (
        (simulation.talker_calls, simulation.plan.talker_shape),
        (simulation.codec_calls, simulation.plan.codec_shape),
    ):
        sizes = [(sum(span.length for span in call), len(call)) for call in calls[busy] if call]
        assert sum(size for size, _ in sizes) > 0.9 * sum(shape(*size)[0] for size in sizes)
    assert sum(map(bool, simulation.codec_calls[busy])) < 60


def test_a_model_that_stops_at_once():
    simulation = Simulation()
    job = simulation.add(Job(stops_at=0, primer=3))
    simulation.run()
    assert isinstance(job.result, Generation)
    assert (job.chunks, job.result.frames.shape, job.result.finish_reason) == ([], (0, 1), "stop")


@pytest.mark.parametrize("paced", [False, True])
def test_admission_keeps_players_from_running_dry(paced):
    """A step takes 10 ms for each stream, and the guess at start-up is 8. All 16 slots would take two frames' time."""
    simulation, stalls = Simulation(slots=16, pages=64, rows=128, frames=(16, 64)), []
    simulation.scheduler.pace = Pace([1, 16], [0.008, 0.128], 0.08) if paced else None

    def listen(job):
        def hear(audio):
            if job.chunks:
                stalls.append(simulation.now - dry_at[0])
            dry_at[0] = max(dry_at[0], simulation.now + 0.2 * (not job.chunks)) + 0.08 * len(audio)
            job.chunks.append(audio)

        dry_at, job.stream.sink = [0.0], hear
        return simulation.add(job)

    jobs = [listen(Job(max_frames=60)) for _ in range(40)]
    while not all(job.result for job in jobs):
        simulation.step_s = 0
        simulation.step()
        simulation.now += 0.01 * len(simulation.talker_calls[-1])
    assert (max(stalls) <= 0) == paced


def test_a_long_wait_is_refused_and_speech_that_goes_on_is_first():
    simulation = Simulation(slots=1, step_s=0.1)
    simulation.scheduler.max_wait_s = 1
    first = simulation.add(Job())
    simulation.step()
    late, sequel = simulation.add(Job()), Job()
    sequel.stream.follows = True
    simulation.add(sequel)
    assert list(simulation.scheduler.waiting) == [sequel.stream, late.stream]
    while not sequel.result:
        simulation.step()
    assert [type(job.result) for job in (first, late, sequel)] == [Generation, OverloadedError, Generation]
