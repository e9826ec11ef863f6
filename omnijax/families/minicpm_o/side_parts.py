"""Opens the files under assets/token2wav, which hold the vocoder and the networks that prepare a voice."""

import functools
from collections.abc import Mapping

from omnijax.convert.checkpoint import Checkpoint
from omnijax.convert.onnx_file import OnnxFile
from omnijax.convert.table import NameTable
from omnijax.convert.torch_file import TorchFile
from omnijax.errors import CheckpointError
from omnijax.families.family import SidePart
from omnijax.families.minicpm_o.vocoder.weights import (
    PUBLISHED_VOCODER,
    hift_name,
    read_flow_settings,
    vocoder_config,
    vocoder_table,
)
from omnijax.families.minicpm_o.voice.encoder import VoiceEncoder
from omnijax.families.minicpm_o.voice.weights import PUBLISHED_VOICE_ENCODER, Graph, voice_encoder_table

_FOLDER = "assets/token2wav"
_NAMES = "flow.yaml", "flow.pt", "hift.pt", "hift_original.pt", "speech_tokenizer_v2_25hz.onnx", "campplus.onnx"
SIDE_FILES = tuple(f"{_FOLDER}/{name}" for name in _NAMES)
_FLOW_SETTINGS, _FLOW, _HIFT, _ORIGINAL_HIFT, _TOKENIZER, _CAMPPLUS = SIDE_FILES


def side_parts(files: Checkpoint) -> dict[str, SidePart]:
    """Returns the model's `vocoder` and `voice_encoder`: none if it only writes, and for random weights no tensors."""
    if not files.config.get("init_tts", default=True):
        return {}
    if not files.tensors:
        voices = NameTable(functools.partial(VoiceEncoder, PUBLISHED_VOICE_ENCODER), {})
        return {"vocoder": SidePart(files, vocoder_table(PUBLISHED_VOCODER)), "voice_encoder": SidePart(files, voices)}

    # Where both are present, hift.pt is another network, for a later version of the authors' code.
    flow, hift = TorchFile(files.file(_FLOW)), TorchFile(files.files.get(_ORIGINAL_HIFT) or files.file(_HIFT))
    homes = {name: (flow, name) for name in flow.tensors} | {hift_name(name): (hift, name) for name in hift.tensors}
    sounds = _joined(files, homes)
    shapes = {name: info.shape for name, info in sounds.tensors.items()}
    config = vocoder_config(read_flow_settings(files.file(_FLOW_SETTINGS)), shapes, str(hift.path))

    graphs = {"tokenizer.": OnnxFile(files.file(_TOKENIZER)), "campplus.": OnnxFile(files.file(_CAMPPLUS))}
    constants = _joined(files, {key + name: (file, name) for key, file in graphs.items() for name in file.tensors})
    voices = voice_encoder_table(*(_graph(file, key) for key, file in graphs.items()))
    _check_pair(voices.abstract("float32"), config.encoder.codes, config.speaker_width, sounds.name)
    return {"vocoder": SidePart(sounds, vocoder_table(config)), "voice_encoder": SidePart(constants, voices)}


def _graph(file: OnnxFile, prefix: str) -> Graph:
    return Graph(file.nodes, {name: info.shape for name, info in file.tensors.items()}, str(file.path), prefix)


def _joined(files: Checkpoint, homes: Mapping[str, tuple[TorchFile | OnnxFile, str]]) -> Checkpoint:
    """Returns a checkpoint of tensors from several files, given each one's file and its name there."""
    tensors = {name: file.tensors[stored] for name, (file, stored) in homes.items()}
    return Checkpoint(f"{files.name}/{_FOLDER}", {}, {}, tensors, lambda name: homes[name][0].read(homes[name][1]))


def _check_pair(encoder: VoiceEncoder, codes: int, speaker_width: int, where: str) -> None:
    made = 3**encoder.tokenizer.config.digits, encoder.speaker.norm.weight.shape[0]
    if made[0] > codes or made[1] != speaker_width:
        raise CheckpointError(
            f"{where}: the ONNX files make {made[0]} codes and speakers of {made[1]} numbers, "
            f"but the flow takes {codes} and {speaker_width}"
        )
