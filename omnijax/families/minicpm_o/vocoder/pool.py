"""Shares the vocoder's slots out among turns and their voices, and runs the turns' calls in batches."""

import collections
import dataclasses
import logging
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from omnijax.backend import runtime
from omnijax.backend.cuda.graphs import CAPTURE_ERRORS, Graphs
from omnijax.backend.program import Program, State, compile_all
from omnijax.engine.plan import bucket_for, num_bytes
from omnijax.families.minicpm_o.vocoder.code_encoder import AHEAD_CODES, CODE_FRAMES
from omnijax.families.minicpm_o.vocoder.hift import SAMPLE_RATE
from omnijax.families.minicpm_o.vocoder.model import (
    CALL_CODES,
    CALL_FRAMES,
    CALL_SAMPLES,
    CODE_SAMPLES,
    KEPT_SAMPLES,
    SILENCE,
    Calls,
    Utterance,
    Vocoder,
    VocoderState,
    short_seed,
    voice_buckets,
)
from omnijax.families.minicpm_o.voice.preparing import MAX_VOICE_FRAMES, Voice

logger = logging.getLogger(__name__)

_LEAST_FIRST_CODES = 8  # A turn's first unit is voiced without waiting for a whole call's codes.
_RESULTS_KEPT = 64


@dataclasses.dataclass(frozen=True)
class PoolSizes:
    """Says how many slots there are, how many frames of a voice are used, and how many turns a call may have."""

    slots: int
    voice_frames: int = MAX_VOICE_FRAMES
    buckets: tuple[int, ...] = (1, 2, 4, 8)

    def slot_bytes(self, vocoder: Vocoder) -> int:
        """Returns the memory of one slot. The vocoder may have no weights."""
        return num_bytes(jax.eval_shape(lambda: vocoder.empty_state(1, self.voice_frames)))


class Call(NamedTuple):
    """Describes one call of a turn."""

    codes: list[int]
    last: bool
    position: int  # how many codes the calls before it have voiced

    @property
    def voiced(self) -> int:
        """Returns how many of its codes it turns into frames."""
        return len(self.codes) - AHEAD_CODES * (not self.last)


class Turn:
    """Gathers the codes of one spoken turn into calls. With `pad`, it gets the authors' zeros in front of its sound."""

    def __init__(self, slot: int, voice_slot: int, voice_frames: int, seed: int, *, pad: bool = False) -> None:
        self.slot, self.voice_slot, self.voice_frames, self.pad = slot, voice_slot, voice_frames, pad
        self.seed = short_seed(seed)
        self.waiting: collections.deque[Call] = collections.deque()
        self._codes, self._position, self._least = [SILENCE] * AHEAD_CODES, 0, _LEAST_FIRST_CODES

    def feed(self, codes: Sequence[int] | np.ndarray, *, last: bool = False) -> None:
        """Takes the codes of one unit. Nothing may follow the `last`."""
        self._codes += map(int, codes)
        while len(self._codes) >= self._least:
            self._add(Call(self._codes[:CALL_CODES], False, self._position))
        self._least = CALL_CODES
        if last:
            self._add(Call(self._codes, True, self._position))

    def _add(self, call: Call) -> None:
        self.waiting.append(call)
        self._codes, self._position = self._codes[call.voiced :], self._position + call.voiced


class Sounds:
    """Stands for the sound of the calls that were launched together, which may not have been made yet."""

    def __init__(self, turns: Sequence[Turn]) -> None:
        self._pads, self._results = [turn.pad for turn in turns], list[Any]()
        self._calls: list[list[tuple[Call, int, int]]] = [[] for _ in turns]  # with a result's number, and a row of it

    def add(self, result: Any, calls: Sequence[tuple[int, Call]]) -> None:
        """Notes a step's result, and for each of its rows the turn's number and the call."""
        for row, (number, call) in enumerate(calls):
            self._calls[number].append((call, len(self._results), row))
        self._results.append(result)

    def is_ready(self) -> bool:
        """Tells whether `result` would return at once."""
        return all(isinstance(each, np.ndarray) or each.is_ready() for each in self._results)

    def fetch(self) -> None:
        """Waits for the results and copies them to the host, where no later launch overwrites them."""
        self._results = [np.asarray(each) for each in self._results]

    def result(self) -> list[np.ndarray]:
        """Returns each turn's float32 samples, which are none for a turn that had no call."""
        self.fetch()
        sounds = []
        for calls, pad in zip(self._calls, self._pads, strict=True):
            parts = [self._results[number][row, _audible(call, pad)] for call, number, row in calls]
            sound = np.concatenate([np.zeros(0, np.float32), *parts])
            is_padded = pad and calls and not calls[-1][0].last
            sounds.append(np.pad(sound, (max(SAMPLE_RATE - len(sound), 0), 0)) if is_padded else sound)
        return sounds

    def mels(self) -> list[np.ndarray]:
        """Returns each turn's new mel frames, [frames, bins]."""
        self.fetch()

        def frames(call: Call, number: int, row: int) -> np.ndarray:
            return self._results[number][row, CALL_SAMPLES:].reshape(CALL_FRAMES, -1)[: CODE_FRAMES * call.voiced]

        return [np.vstack([frames(*each) for each in calls]) if calls else np.zeros((0, 0)) for calls in self._calls]


class VocoderPool:
    """Owns the vocoder's state and programs, for one thread.

    A turn takes a slot while it lasts, and its voice takes another, which all of that voice's turns share. A voice
    stays after them, until its slot is needed and it is the one that has been idle longest.
    """

    def __init__(self, vocoder: Vocoder, sizes: PoolSizes, *, graphs: bool = False) -> None:
        self.sizes, self._vocoder, self._wants_graphs = sizes, vocoder, graphs
        self.stepper = Program("vocoder_step", _step, vocoder, keep=runtime.on_gpu(), graphs=graphs)
        self.primer = Program("vocoder_prime", _prime, vocoder, keep=runtime.on_gpu(), graphs=graphs)
        self._graphs: dict[Program, Graphs] = {}
        self._unread: collections.deque[Sounds] = collections.deque()  # one entry for each of the last launches
        self.num_primed = 0
        self.reset()

    @property
    def has_graphs(self) -> bool:
        """Tells whether calls are replayed as CUDA graphs."""
        return bool(self._graphs)

    def reset(self) -> None:
        """Forgets every turn and voice. It must follow a failure, which may have consumed the state."""
        self._free, self._turns = list(range(self.sizes.slots)), set[Turn]()
        self._voices: collections.OrderedDict[bytes, int] = collections.OrderedDict()  # last used last
        if not self._graphs:
            self._state: State = None  # so that the device never holds two
            self._state = jax.jit(lambda: self._vocoder.empty_state(self.sizes.slots, self.sizes.voice_frames))()

    def calls(self) -> list[tuple[Program, State, Any]]:
        """Returns an empty call of every shape, the largest first, as `compile_all` takes them."""
        return [(program, self._state, inputs) for program, inputs in self._empty_calls()]

    def warm_up(self) -> None:
        """Compiles every shape, captures it if it can, and runs it once. Nothing else may use the GPU meanwhile."""
        compile_all(self.calls())
        if self._wants_graphs:
            self._wants_graphs = False
            try:
                self._capture()
            except CAPTURE_ERRORS as error:
                logger.warning("The vocoder runs without CUDA graphs, much more slowly: %.300s", error)
                self.reset()
        for program, inputs in self._empty_calls():
            self._run(program, inputs).block_until_ready()

    def has_room(self, voice: Voice) -> bool:
        """Tells whether `begin` would give a turn in this voice."""
        busy = {turn.voice_slot for turn in self._turns}
        own = self._voices.get(voice.key)
        return len(self._turns) + len(busy) + 1 + (own not in busy) <= self.sizes.slots

    def prime(self, voice: Voice) -> int | None:
        """Returns the voice's slot, and queues the work that fills a new one. None says that all are busy."""
        if voice.key not in self._voices:
            if (slot := self._take_slot()) is None:
                return None
            used = voice.cut(self.sizes.voice_frames)
            rows = bucket_for(len(used.codes), voice_buckets(self.sizes.voice_frames))
            self._run(self.primer, (Utterance.of(used, (), rows), np.array([slot], np.int32)))
            self._voices[voice.key], self.num_primed = slot, self.num_primed + 1
        self._voices.move_to_end(voice.key)
        return self._voices[voice.key]

    def begin(self, voice: Voice, seed: int, *, pad: bool = False) -> Turn | None:
        """Starts a turn, or returns None if there is no room for it."""
        if not self.has_room(voice):
            return None
        voice_slot = self.prime(voice)
        slot = self._take_slot(spared=voice_slot)
        assert voice_slot is not None and slot is not None
        self._turns.add(turn := Turn(slot, voice_slot, len(voice.cut(self.sizes.voice_frames).mel), seed, pad=pad))
        return turn

    def end(self, turn: Turn) -> None:
        """Frees a turn's slot, and drops the calls that it has waiting. A turn that has ended is left alone."""
        turn.waiting.clear()
        if turn in self._turns:
            self._turns.remove(turn)
            self._free.append(turn.slot)

    def launch(self, turns: Sequence[Turn]) -> Sounds:
        """Queues every call that the turns have waiting, the first turns first. A turn ends with its last call."""
        sounds = Sounds(turns)
        while ready := [number for number, turn in enumerate(turns) if turn.waiting and turn in self._turns]:
            chosen = [(number, turns[number].waiting.popleft()) for number in ready[: self.sizes.buckets[-1]]]
            batch = _batch(
                [(turns[number], call) for number, call in chosen], bucket_for(len(chosen), self.sizes.buckets)
            )
            if self._graphs:
                if len(self._unread) == _RESULTS_KEPT - 1:
                    self._unread.popleft().fetch()
                self._unread.append(sounds)
            sounds.add(self._run(self.stepper, batch), chosen)
            for number, call in chosen:
                if call.last:
                    self.end(turns[number])
        return sounds

    def _take_slot(self, spared: int | None = None) -> int | None:
        if self._free:
            return self._free.pop()
        busy = {spared, *(turn.voice_slot for turn in self._turns)}
        idle = next((key for key, slot in self._voices.items() if slot not in busy), None)
        return None if idle is None else self._voices.pop(idle)

    def _run(self, program: Program, inputs: Any) -> Any:
        if self._graphs:
            return program.replay(self._graphs[program], inputs)
        self._state, result = program(self._state, inputs)
        result.copy_to_host_async()
        return result

    def _empty_calls(self) -> list[tuple[Program, Any]]:
        """Returns each of the programs with inputs that change nothing, once for each shape."""
        steps = [(self.stepper, _batch([], size)) for size in reversed(self.sizes.buckets)]
        voices = self._vocoder.empty_voices(self.sizes.voice_frames)
        return steps + [(self.primer, (voice, np.zeros(1, np.int32))) for voice in voices]

    def _capture(self) -> None:
        graphs = {self.stepper: Graphs(urgent=True, results_kept=_RESULTS_KEPT)}
        for program, inputs in self._empty_calls():
            if program not in graphs:
                graphs[program] = graphs[self.stepper].on_same_stream(results_kept=self.sizes.slots)
            self._state = program.capture(graphs[program], self._state, inputs)
        self._graphs = graphs


def _audible(call: Call, pad: bool) -> slice:
    """Returns which of a call's samples are played. A first call has zeros where others have an overlap."""
    has_zeros = call.position == 0 and (call.last or not pad)
    return slice(KEPT_SAMPLES * has_zeros, call.voiced * CODE_SAMPLES + KEPT_SAMPLES * call.last)


def _batch(calls: Sequence[tuple[Turn, Call]], size: int) -> Calls:
    codes, numbers = np.zeros((size, CALL_CODES), np.int32), np.zeros((len(Calls._fields) - 1, size), np.int32)
    for row, (turn, call) in enumerate(calls):
        codes[row, : len(call.codes)] = call.codes
        places = turn.slot, turn.voice_slot, turn.voice_frames
        numbers[:, row] = len(call.codes), call.last, call.position, *places, turn.seed
    return Calls(codes, *numbers)


def _step(vocoder: Vocoder, state: VocoderState, calls: Calls) -> tuple[VocoderState, jax.Array]:
    state, sound = vocoder.step(state, calls)
    return state, jnp.hstack([sound.samples, sound.mel.reshape(len(sound.mel), -1)])  # A graph has one result.


def _prime(vocoder: Vocoder, state: VocoderState, inputs: tuple[Utterance, jax.Array]) -> tuple[VocoderState, Any]:
    return vocoder.prime(state, *inputs), inputs[1] + 1
