"""Times MiniCPM-o's vocoder at the published sizes with random weights, each case as a CUDA graph on a GPU.

A case is PART:COUNT. `step` takes that many turns, each with its own slot and in the middle of speaking, and makes a
second of sound for each. `prime` fills a slot from a voice of that many frames, and `voice` prepares that many codes.
"""

import argparse
import functools
from pathlib import Path
from typing import Any

import jax
import numpy as np

from benchmarks.timing import launch_of, report_cases
from omnijax.backend import runtime
from omnijax.backend.program import Program, State, compile_all
from omnijax.engine.plan import bucket_for, num_bytes
from omnijax.families.minicpm_o.vocoder.model import CALL_CODES, Calls, Utterance, Vocoder, voice_buckets
from omnijax.families.minicpm_o.vocoder.weights import PUBLISHED_VOCODER
from omnijax.families.minicpm_o.voice.encoder import VoiceEncoder
from omnijax.families.minicpm_o.voice.preparing import ITEM_SHAPE, Voice
from omnijax.families.minicpm_o.voice.weights import PUBLISHED_VOICE_ENCODER
from omnijax.families.random_models import RandomTable

CASES = "step:1 step:2 step:4 step:8 prime:300 voice:192"
_SPOKEN_CODES = 500  # Every list is full by then.


def inputs_of(part: str, count: int, voice_frames: int) -> tuple[Any, Any]:
    """Returns a case's inputs, and some of the same shape that leave the state alone. Slot 0 holds the voice."""
    rng, sizes = np.random.default_rng(0), PUBLISHED_VOCODER
    if part == "voice":
        items = np.ones((count, *ITEM_SHAPE), np.float32)
        return items, items
    if part == "prime":
        codes, mel = rng.integers(0, sizes.encoder.codes, count // 2), rng.normal(size=(count, sizes.flow.mel_dim))
        voice = Voice(codes, mel, rng.normal(size=sizes.speaker_width)).cut(voice_frames)
        utterance = Utterance.of(voice, (), bucket_for(len(voice.codes), voice_buckets(voice_frames)))
        return utterance, utterance._replace(length=utterance.length * 0)
    zero, codes = np.zeros(count, np.int32), rng.integers(0, sizes.encoder.codes, (count, CALL_CODES), np.int32)
    slots = np.arange(1, count + 1, dtype=np.int32)
    calls = Calls(codes, zero + CALL_CODES, zero, zero + _SPOKEN_CODES, slots, zero, zero + voice_frames, zero)
    return calls, calls._replace(length=zero)


def _step(vocoder: Vocoder, state: State, calls: Calls) -> tuple[State, jax.Array]:
    state, sound = vocoder.step(state, calls)
    return state, sound.samples


def _prime(vocoder: Vocoder, state: State, voice: Utterance) -> tuple[State, jax.Array]:
    return vocoder.prime(state, voice, voice.length * 0), voice.length + 1


def _voice(encoder: VoiceEncoder, state: State, items: jax.Array) -> tuple[State, jax.Array]:
    digits, speaker = encoder.encode(items)
    return state, (digits.mean() + speaker.mean())[None]


def main() -> None:
    """Compiles the cases side by side, and then times each."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cases", nargs="+", default=CASES.split())
    parser.add_argument("--voice-frames", type=int, default=300, help="of the voice that the turns speak in")
    parser.add_argument("--profile", action="store_true", help="also say where each call's time goes")
    parser.add_argument("--json", type=Path, metavar="FILE")
    args = parser.parse_args()

    cases, gpu = {case: (case.split(":")[0], int(case.split(":")[1])) for case in args.cases}, runtime.on_gpu()
    vocoder = RandomTable(functools.partial(Vocoder, PUBLISHED_VOCODER), {}).load(None, "bfloat16")
    programs = {
        "step": Program("step", _step, vocoder, graphs=gpu),
        "prime": Program("prime", _prime, vocoder, graphs=gpu),
    }
    if any(part == "voice" for part, _ in cases.values()):
        encoder = RandomTable(functools.partial(VoiceEncoder, PUBLISHED_VOICE_ENCODER), {}).load(None, "bfloat16")
        programs["voice"] = Program("voice", _voice, encoder, graphs=gpu)
    slots = 1 + max(count * (part == "step") for part, count in cases.values())
    shared = [jax.jit(lambda: vocoder.empty_state(slots, args.voice_frames))()]  # Each call replaces its state.
    states: dict[str, list[State]] = {"step": shared, "prime": shared, "voice": [()]}
    inputs = {case: inputs_of(*cases[case], args.voice_frames) for case in cases}
    compile_all((programs[part], states[part][0], inputs[case][0]) for case, (part, _) in cases.items())
    launches = {case: launch_of(programs[part], states[part], *inputs[case]) for case, (part, _) in cases.items()}
    slot_mb = round(num_bytes(shared) / slots / 1e6)
    report_cases(launches, args.json, profiled=args.profile, voice_frames=args.voice_frames, slot_mb=slot_mb)


if __name__ == "__main__":
    main()
