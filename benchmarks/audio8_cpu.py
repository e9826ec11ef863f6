"""Times one stream of Audio8 on a CPU, with random weights at the published sizes. `taskset` chooses the cores."""

import argparse
import os
import time
from collections.abc import Callable
from pathlib import Path

from benchmarks.family import peak_resident_gb
from benchmarks.harness import report
from omnijax.api.loading import load_random

_TEXT, _FRAMES = "The ferry leaves at nine, if the fog lifts.", 48


def main() -> None:
    """Speaks a sentence, and then decodes its frames alone. Each is run once before it is timed."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--dtype", default="float32")
    parser.add_argument("--quantize")
    parser.add_argument("--json", type=Path)
    args = parser.parse_args()
    tts = load_random("audio8", args.dtype, max_streams=1, quantize=args.quantize)

    def per_audio_s(run: Callable[[], object]) -> dict[str, float]:
        wall, cpu = time.perf_counter(), time.process_time()
        run()
        spent = {"wall_s": time.perf_counter() - wall, "cpu_s": time.process_time() - cpu}
        return {name: round(seconds / (_FRAMES * tts.frame_s), 2) for name, seconds in spent.items()}

    frames, codec = tts.speak(_TEXT, seed=0, max_frames=_FRAMES).frames, tts.codec
    assert codec and len(frames) == _FRAMES
    results = {"whole": per_audio_s(lambda: tts.speak(_TEXT, seed=0, max_frames=_FRAMES))}
    codec.decode(frames[:16])
    results["codec"] = per_audio_s(lambda: codec.decode(frames))
    about = {"cores": len(os.sched_getaffinity(0)), "load_average": round(os.getloadavg()[0], 1)}
    figures = {"for_a_second_of_audio": results, "peak_host_memory_gb": peak_resident_gb(os.getpid())}
    report({"dtype": args.dtype, "quantize": args.quantize, **about, **figures}, args.json)


if __name__ == "__main__":
    main()
