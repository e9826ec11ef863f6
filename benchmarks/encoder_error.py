"""Measures what each effort of the MP3 and AAC encoders costs, and how much error it leaves in the built-in voice.

The error is given as a signal-to-noise ratio, and against a simple masking threshold: the speech's power in each
critical band, spread by Schroeder's function and lowered by 18 dB, or the threshold of hearing if that is higher.
Noise above it may be audible. This ranks settings, and is no listening test.
"""

import argparse
import io
import time
from pathlib import Path
from typing import Any

import av
import numpy as np

import omnijax
from benchmarks.harness import SENTENCES, report
from omnijax.audio.av_frames import Frames, layout_name
from omnijax.audio.formats import Layout
from omnijax.audio.mixing import remix
from omnijax.audio.reading import decode_clip
from omnijax.audio.resampling import resample

_FOR_SCALE = {"compression_level": "5"}  # The default effort at a lower bit rate gives the differences a scale.
_SETTINGS = [
    *(("mp3", 96_000, {"compression_level": level}) for level in ("5", "7")),
    ("mp3", 64_000, _FOR_SCALE),
    *(("aac", 64_000, options) for options in ({}, {"aac_coder": "fast"})),
]
# The voice is mono. Two equal channels are as easy as one, so the right channel is also tried some milliseconds late.
_LAYOUTS = ((Layout(48000, 2), 0), (Layout(48000, 2), 7), (Layout(24000, 1), 0), (Layout(8000, 1), 0))
_WINDOW_S, _MASKING_DB, _FULL_SCALE_DB_SPL = 0.02, 18, 92


def encode(
    audio: np.ndarray, layout: Layout, codec: str, bit_rate: int, options: dict[str, str]
) -> tuple[bytes, float]:
    """Returns the file that `audio` [channels, samples] becomes, and the CPU ms that each of its seconds took."""
    file, pcm, started = io.BytesIO(), np.rint(32767 * audio.clip(-1, 1).T).astype(np.int16), time.thread_time()
    with av.open(file, "w", "adts" if codec == "aac" else codec) as container:
        stream: Any = container.add_stream(
            codec, layout.sample_rate, options, layout=layout_name(layout), bit_rate=bit_rate
        )
        container.mux([*stream.encode(Frames(layout).next(pcm)), *stream.encode(None)])
    return file.getvalue(), round(1000 * (time.thread_time() - started) * layout.sample_rate / len(pcm), 1)


def error(speech: np.ndarray, decoded: np.ndarray, rate: int) -> dict[str, float]:
    """Compares one channel with its decoded copy, after taking out the encoder's delay and gain."""
    delay = int(np.correlate(decoded[: rate + 4096], speech[:rate]).argmax())
    speech = speech[: len(decoded) - delay]
    decoded = decoded[delay : delay + len(speech)]
    gain = float(decoded @ speech / (speech @ speech))
    noise, size = decoded / gain - speech, round(_WINDOW_S * rate)
    hertz, window = np.fft.rfftfreq(size, 1 / rate)[1:], np.hanning(size)
    bark = (13 * np.arctan(0.00076 * hertz) + 3.5 * np.arctan((hertz / 7500) ** 2)).astype(int)
    bands = np.unique(bark)
    members = bark[:, None] == bands

    def band_power(samples: np.ndarray) -> np.ndarray:
        windows = np.lib.stride_tricks.sliding_window_view(samples, size)[:: size // 2] * window
        return np.abs(np.fft.rfft(windows)[:, 1:] * 2 / window.sum()) ** 2 @ members

    above = bands - bands[:, None] + 0.474
    spread_db = 15.81 + 7.5 * above - 17.5 * np.hypot(1, above) - _MASKING_DB
    khz = hertz / 1000
    hearing_db = 3.64 * khz**-0.8 - 6.5 * np.exp(-0.6 * (khz - 3.3) ** 2) + 1e-3 * khz**4 - _FULL_SCALE_DB_SPL
    quiet = 10 ** (np.where(members, hearing_db[:, None], np.inf).min(axis=0) / 10)
    ratio = band_power(noise) / np.maximum(band_power(speech) @ 10 ** (spread_db / 10), quiet)
    worst_db = 10 * np.log10(ratio.max(axis=1) + 1e-12)
    return {
        "gain": round(gain, 3),
        "snr_db": round(float(10 * np.log10((speech @ speech) / (noise @ noise))), 1),
        "mean_noise_to_mask_db": round(float(10 * np.log10(ratio.mean())), 1),
        "p99_worst_band_db": round(float(np.percentile(worst_db, 99)), 1),
        "share_of_windows_above_mask": round(float((worst_db > 0).mean()), 4),
    }


def main() -> None:
    """Speaks some sentences, and encodes them with each setting in each layout."""
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--sentences", type=int, default=32)
    parser.add_argument("--json", type=Path)
    args = parser.parse_args()
    tts = omnijax.load("demo")
    spoken = np.hstack([each.audio for each in tts.speak_many(SENTENCES[: args.sentences], seed=1)])
    rows = []
    for layout, lag_ms in _LAYOUTS:
        speech = resample(remix(spoken, layout.channels), tts.sample_rate, layout.sample_rate)
        speech[1:] = np.roll(speech[1:], lag_ms * layout.sample_rate // 1000, axis=1)
        noise = 0.1 * np.random.default_rng(0).standard_normal((layout.channels, 10 * layout.sample_rate))
        for codec, bits_per_channel, options in _SETTINGS:
            bit_rate = min(bits_per_channel * layout.channels, 4 * layout.sample_rate)
            if options is _FOR_SCALE and bit_rate == 4 * layout.sample_rate:
                continue  # At this sample rate it is the usual bit rate.
            data, cpu_ms = encode(speech, layout, codec, bit_rate, options)
            costs = {"cpu_ms_speech": cpu_ms, "cpu_ms_noise": encode(noise, layout, codec, bit_rate, options)[1]}
            found = error(speech[0], decode_clip(data)[0][0], layout.sample_rate)
            setting = {"codec": codec, **vars(layout), "lag_ms": lag_ms, "bit_rate": bit_rate, "options": options}
            rows.append(setting | costs | found)
    voice = {**vars(tts.layout), "seconds": round(spoken.shape[1] / tts.sample_rate, 1)}
    report({"voice": voice, "av": av.__version__, "settings": rows}, args.json)


if __name__ == "__main__":
    main()
