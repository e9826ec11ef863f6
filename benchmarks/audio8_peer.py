"""Times vllm-omni's Audio8 decoder for `benchmarks.audio8_parts`, in a CUDA graph with random weights.

Its server runs the module uncompiled in float32, and decodes up to 25 frames of context again with each chunk. Here
it gets every advantage: bfloat16, folded weight norms, cuDNN's tuning, and only the new frames.
"""

import argparse
import copy
import importlib
import sys
import tempfile
import zipfile
from pathlib import Path
from typing import Any

import torch
from torch.nn.utils import parametrize

from benchmarks.peer_parts import Setup
from benchmarks.peer_timing import benchmark

_FILE = "vllm_omni/model_executor/models/audio8_tts/codec.py"


class PeerDecoder:
    """Runs the module from codes to waveform."""

    def __init__(self, module: Any, device: str, *, compiled: bool) -> None:
        self.device, self.compiled = device, compiled
        with torch.device(device):
            self.codec = module.build_arktts_codec()
        del self.codec.encoder, self.codec.quantizer.pre_module
        for layer in list(self.codec.modules()):
            if parametrize.is_parametrized(layer):
                parametrize.remove_parametrizations(layer, "weight")
            elif hasattr(layer, "weight_g"):
                torch.nn.utils.remove_weight_norm(layer)

    def setups(self, case: str) -> list[list[Setup]]:
        """Returns the rival set-ups for a case named STREAMSxFRAMES."""
        streams, frames = map(int, case.split("x"))
        codes = torch.randint(1024, (streams, 10, frames), device=self.device)
        narrow = copy.deepcopy(self.codec).to(torch.bfloat16)

        def decode(codec: Any) -> Any:
            return codec.decoder(codec.quantizer.decode(codes))

        if not self.compiled:
            return [[Setup("float32", lambda: decode(self.codec)), Setup("bfloat16", lambda: decode(narrow))]]
        decode(narrow)  # It fills its tables of masks and angles.
        compiled = torch.compile(decode, fullgraph=True, dynamic=False)
        return [[Setup("bfloat16, compiled", lambda: compiled(narrow))]]


def main() -> None:
    """Takes the module from the wheel, and times it as `benchmarks.peer_timing` does."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("wheel", type=Path)
    parser.add_argument("how", choices=("eager", "compiled"))
    parser.add_argument("cases", nargs="+")
    parser.add_argument("--json", type=Path, required=True)
    parser.add_argument("--wait-for", type=Path)
    args = parser.parse_args()
    torch.backends.cudnn.benchmark = True
    torch.backends.cuda.enable_cudnn_sdp(False)  # As vLLM does.
    with tempfile.TemporaryDirectory() as folder, zipfile.ZipFile(args.wheel) as archive:
        Path(folder, "peer_codec.py").write_bytes(archive.read(_FILE))
        sys.path.append(folder)
        module, device = importlib.import_module("peer_codec"), "cuda" if torch.cuda.is_available() else "cpu"
        decoder = PeerDecoder(module, device, compiled=args.how == "compiled")
        benchmark("codec", lambda: decoder, args.cases, args.json, args.wait_for)


if __name__ == "__main__":
    main()
