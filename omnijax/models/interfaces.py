"""Defines what the engine knows about a talker and a codec.

A new family implements these and changes no engine code.
"""

import abc
import dataclasses
from typing import NamedTuple

import jax
from flax import nnx

from omnijax.backend.program import State, UsersFunction
from omnijax.models.forcing import AS_SERVED, Forced, LookUp, Operations, look_up
from omnijax.models.recipe import Recipe
from omnijax.models.sampling import Sampling, adjust_codes
from omnijax.models.transformer import PagedTransformer
from omnijax.pallas_kernels import Segments


class Drawn(NamedTuple):
    """Holds what a frame head decides for each stream."""

    row: jax.Array  # [streams, 1 + Q]: the backbone's next input
    frame: jax.Array  # [streams, Q]
    stop: jax.Array  # [streams]: if true the stream has ended, and row and frame mean nothing


class TalkerModel(nnx.Module, abc.ABC):
    """Turns rows into frames, with an embedding, a backbone and a frame head."""

    backbone: PagedTransformer
    num_codebooks: int
    codebook_size: int
    max_rows: int
    steady = True
    """Says whether every step gives a frame to play, which then goes to the codec without visiting the host.

    If not, the host looks at each frame first, and plays those whose codes all lie within the codebooks.
    """
    recipe = Recipe()
    """Says how `omnijax train` weighs the scores that `force` gives."""

    adjustment: UsersFunction | None = None
    """Holds the user's `adjust_logits`, which `draw_frame` applies through `adjusted`."""

    def adjusted(self, logits: jax.Array, codebook: jax.Array | int) -> jax.Array:
        """Returns one codebook's logits [streams, K or more] as the user wants them drawn from."""
        if self.adjustment is None:
            return logits
        return adjust_codes(self.adjustment.call, logits, codebook, self.codebook_size)

    def prepare_for_cpu(self) -> None:
        """Rearranges the weights in place, to compile slower and run faster on a CPU. By default it does nothing."""

    @abc.abstractmethod
    def embed(self, rows: jax.Array, look_up: LookUp = look_up) -> jax.Array:
        """Embeds rows [rows, 1 + Q] as the backbone's input [rows, width]. `look_up` reads the codes' tables."""

    @abc.abstractmethod
    def empty_history(self, slots: int) -> State:
        """Returns the initial state that the frame head keeps between frames. Every array has the slot axis first."""

    def read_rows(self, history: State, rows: jax.Array, segments: Segments) -> State:
        """Updates the history of all slots from every packed row, prompts included. By default it changes nothing."""
        return history

    @abc.abstractmethod
    def draw_frame(self, hidden: jax.Array, history: State, sampling: Sampling) -> tuple[Drawn, State]:
        """Draws each stream's next frame from hidden [streams, width], and returns it with the new history.

        At frame 0, `history` is what the slot's previous stream left. It must be ignored then, unless `read_rows` has
        cleared it at position 0.
        """

    def force(self, hidden: jax.Array, rows: jax.Array, operations: Operations = AS_SERVED) -> Forced:
        """Scores rows [rows, 1 + Q] as if each were drawn from its line of hidden [rows, width].

        Scoring and training need this, and speaking does not.
        """
        raise NotImplementedError(f"{type(self).__name__} has no teacher-forced pass")


@dataclasses.dataclass(frozen=True)
class CodecFormat:
    """Holds the sizes of a codec's audio and of its codes."""

    sample_rate: int
    channels: int
    hop: int  # samples per channel in a frame
    num_codebooks: int
    codebook_size: int
    pads_clips: bool = False  # whether silence completes a clip's last frame, which is otherwise dropped


class CodecModel(nnx.Module, abc.ABC):
    """Encodes and decodes packed frames causally, with one state per slot.

    Segments count frames. One that starts at position 0 ignores what its slot held, and the result
    does not depend on how a stream is cut into calls.
    """

    format: CodecFormat
    frame_bytes = 0
    """Gives the temporary memory that one frame of a call takes, if that is large beside the weights."""

    def prepare_for_graphs(self) -> None:
        """Rearranges the weights in place, to compile slower and replay faster. By default it does nothing."""

    @abc.abstractmethod
    def empty_encoder_state(self, slots: int) -> State:
        """Returns the initial state that `encode` takes, for `slots` streams."""

    @abc.abstractmethod
    def empty_decoder_state(self, slots: int) -> State:
        """Returns the initial state that `decode` takes, for `slots` streams."""

    @abc.abstractmethod
    def encode(self, audio: jax.Array, state: State, segments: Segments) -> tuple[jax.Array, State]:
        """Encodes audio [frames, hop, channels] to the codes of every codebook, [frames, num_codebooks]."""

    @abc.abstractmethod
    def decode(self, codes: jax.Array, state: State, segments: Segments) -> tuple[jax.Array, State]:
        """Decodes codes [frames, n] of the first n codebooks to float32 audio [frames, hop, channels]."""
