"""Defines the calls that look inside a talker and change it, which `Talker` and `TextToSpeech` share."""

import collections
import math
from collections.abc import Iterable, Sequence
from typing import Any, Unpack

import jax
import numpy as np
from numpy.typing import ArrayLike

from omnijax.api import inspecting
from omnijax.api.conversation import is_in_parts
from omnijax.backend.program import UsersFunction
from omnijax.convert.states import fitted, replace_parameters
from omnijax.engine.client import EngineClient
from omnijax.engine.codec import checked_codes
from omnijax.engine.local import LocalEngine
from omnijax.errors import EngineError, InputError
from omnijax.models.interfaces import TalkerModel
from omnijax.models.sampling import AdjustLogits
from omnijax.options import Options, described
from omnijax.speech.live_text import LiveText
from omnijax.speech.prompt import Layout
from omnijax.speech.prompting import RequestMaker, check_unicode

Text = str | Iterable[str] | None
RefCodes = ArrayLike | Sequence[ArrayLike | None] | None
"""A reference's codes [frames, Q], or a list with one entry (or None) for each speaker."""


class ResearchCalls:
    """Scores given frames on the modules that serve, and replaces their weights.

    `text`, `ref_codes` and the options make one prompt, as in `Talker.generate`. Options for sampling change nothing.
    """

    model: TalkerModel
    requests: RequestMaker
    engine: EngineClient

    def logits(
        self, text: Text, frames: ArrayLike, ref_codes: RefCodes = None, **options: Unpack[Options]
    ) -> np.ndarray:
        """Returns the raw scores of every code, float32 [F, Q, K], with frames [F, Q] fed back."""
        return self._logits(self.layout_of(text, frames, ref_codes, **options))

    def score(
        self, text: Text, frames: ArrayLike, ref_codes: RefCodes = None, **options: Unpack[Options]
    ) -> np.ndarray:
        """Returns each code's log-probability among its codebook's, float32 [F, Q]. It is 0 in an unused codebook."""
        layout = self.layout_of(text, frames, ref_codes, **options)
        logits, codes = self._logits(layout), layout.rows[layout.places, 1 + np.arange(self.model.num_codebooks)]
        logits = logits - logits.max(axis=-1, keepdims=True)
        chosen = np.take_along_axis(logits, codes.clip(max=logits.shape[-1] - 1)[..., None], axis=-1)[..., 0]
        return np.where(codes < logits.shape[-1], chosen - np.log(np.exp(logits).sum(axis=-1)), np.float32(0))

    def hidden_states(
        self, text: Text, frames: ArrayLike, ref_codes: RefCodes = None, **options: Unpack[Options]
    ) -> np.ndarray:
        """Returns the output of each of the backbone's layers, float32 [layers, rows, width].

        The rows are the prompt's and then those that hold the frames. The last layer's has been through the final norm.
        """
        self._local_engine()
        layout = self.layout_of(text, frames, ref_codes, **options)
        return np.stack(list(inspecting.hidden_states(self.model, layout.rows[: _end_of_codes(layout)])))

    def layout_of(
        self, text: Text, frames: ArrayLike, ref_codes: RefCodes = None, **options: Unpack[Options]
    ) -> Layout:
        """Returns the rows that the talker reads and draws for these frames, and which row holds each code."""
        prompt = self.requests.prompt(self._whole(text, options), self._references(ref_codes), options)
        used = options.get("num_codebooks") or self.model.num_codebooks
        frames = self._checked_frames(frames, used, pad=int(prompt.rows[0, 1]))  # Every prompt opens with text.
        layout = self.requests.prompts.lay_out(prompt, frames, as_drawn=True)
        if (rows := _end_of_codes(layout)) > (most := self.requests.context_rows):
            raise InputError(f"the prompt and the frames take {rows} rows, and this model holds {most}", "frames")
        return layout

    def set_weights(self, state: Any) -> None:
        """Gives the talker a copy of these weights: an NNX state, a model, or a dict by dotted path. Nothing compiles.

        Requests that are running end first, with the old weights. Under CUDA graphs the steps are captured again, and
        nothing else in the process may use the GPU meanwhile.
        """
        engine, values = self._local_engine(), fitted(self.model, state)

        def assign() -> None:
            replace_parameters(self.model, values)
            self._depart_from_checkpoint()

        engine.change_weights(assign)

    def _depart_from_checkpoint(self) -> None:
        """Stops reading and writing what is kept on disk in the name of the checkpoint's weights."""

    def _logits(self, layout: Layout) -> np.ndarray:
        self._local_engine()
        model, places = self.model, layout.places
        if not places.size:
            return np.zeros((*places.shape, model.codebook_size), np.float32)
        first, end = places.min(), places.max() + 1
        hidden = collections.deque(inspecting.hidden_states(model, layout.rows[: end - 1]), maxlen=1).pop()
        logits = np.asarray(inspecting.forced(model, hidden[first - 1 :], layout.rows[first:end]).logits)
        return logits[places - first, np.arange(model.num_codebooks), : model.codebook_size]

    def _local_engine(self) -> LocalEngine:
        if not isinstance(self.engine, LocalEngine):
            raise EngineError("this model's weights are in another process; load it in this one")
        return self.engine

    def _checked_frames(self, frames: ArrayLike, used: int, pad: int) -> np.ndarray:
        """Returns frames as int32 [F, Q]. Codebooks from `used` on may be left out, and are given the pad."""
        count, size = self.model.num_codebooks, self.model.codebook_size
        if used < count:
            frames = checked_codes(frames, range(used, count + 1), pad + 1, "frames")[:, :used]
        codes = checked_codes(frames, range(used, used + 1), size, "frames")
        return np.pad(codes, ((0, 0), (0, count - used)), constant_values=pad)

    def _references(self, ref_codes: RefCodes) -> list[np.ndarray | None]:
        widths, size = range(self.model.num_codebooks, self.model.num_codebooks + 1), self.model.codebook_size
        return [x if x is None else checked_codes(x, widths, size, "ref_codes") for x in _by_speaker(ref_codes)]

    def _whole(self, text: Text, options: Options) -> Any:
        """Reads a text in parts to its end, and returns it as `RequestMaker.make` takes it."""
        if not is_in_parts(text):
            return self.requests.as_asked(text, options)
        if not self.requests.live_prompts or options.get("normalize") or options.get("pronunciations"):
            return self.requests.as_asked("".join(text), options)
        live = LiveText(self.requests.live_prompts, options, math.inf)
        for part in text:
            check_unicode(part)
            live.write(part)
        live.end()
        return live.piece


def checked_adjustment(adjust: AdjustLogits | None, model: TalkerModel) -> UsersFunction | None:
    """Returns `adjust_logits` as a talker holds it. Raises now if it would make every step fail."""
    if adjust is None:
        return None
    if not callable(adjust):
        raise InputError(f"adjust_logits must be a function, not {described(adjust)}", "adjust_logits")
    adjustment, logits = UsersFunction(adjust), jax.ShapeDtypeStruct((3, model.codebook_size), np.float32)
    try:
        result = jax.eval_shape(adjustment.call, logits, jax.ShapeDtypeStruct((), np.int32))
    except Exception as error:  # It is the user's code, and may raise anything.
        cause = f"{type(error).__name__}: {str(error).partition(chr(10))[0]}"
        raise InputError(f"JAX cannot trace adjust_logits(logits, codebook): {cause}", "adjust_logits") from error
    if not isinstance(result, jax.ShapeDtypeStruct) or result.shape != logits.shape:
        raise InputError(
            f"adjust_logits must return an array of its input's shape; for {logits.shape} it gave {result}",
            "adjust_logits",
        )
    return adjustment


def _end_of_codes(layout: Layout) -> int:
    """Counts the rows up to the last that holds a code of the frames. With no frames, those are the prompt's."""
    return int(layout.places.max() + 1 if layout.places.size else layout.learnt.any(axis=1).argmax())


def _by_speaker(ref_codes: RefCodes) -> list:
    """Returns a list of references, telling one that is written as nested lists from a list of several."""
    if isinstance(ref_codes, list | tuple) and all(x is None or not len(x) or np.ndim(x[0]) for x in ref_codes):
        return list(ref_codes)
    return [] if ref_codes is None else [ref_codes]
