import copy
import queue

import jax
import numpy as np

from omnijax.api import TextToSpeech
from omnijax.convert.table import parameters_of
from omnijax.families.registry import PROMPT_BUILDERS, checked_table
from omnijax.families.sources import open_source
from omnijax.models.sampling import penalise, temper, truncate
from omnijax.speech.prompting import RequestMaker
from tests.families.checkpoints import ATOL, RTOL
from tests.helpers import Watched, eventually, heard, is_idle, run_backbone


def assert_close(actual, wanted):
    assert np.shape(actual) == np.shape(wanted)
    np.testing.assert_allclose(actual, wanted, atol=ATOL, rtol=RTOL)


def hidden_of(model, rows, backbone=None):
    padded = np.pad(rows, ((0, -len(rows) % 256), (0, 0)))
    return np.asarray(run_backbone(backbone or model.backbone, model.embed(padded)))[: len(rows)]


@jax.jit
def forced_depth(model, hidden, frames):
    return model.run_depth(hidden, lambda k, logits: frames[:, k])


def check_samplers(arrays, about):
    for s in about["samplers"]:
        logits, history, wanted = (arrays[f"{s['name']}.{part}"] for part in ("logits", "history", "probs"))
        seen = np.isin(np.arange(len(logits)), history[-s.get("repetition_window", 99) :])
        penalty, temperature, top_k, top_p = (
            np.array([s[x]]) for x in ("repetition_penalty", "temperature", "top_k", "top_p")
        )
        kept = truncate(temper(penalise(logits[None], seen[None], penalty), temperature), top_k, top_p)
        np.testing.assert_allclose(jax.nn.softmax(kept)[0], wanted, atol=1e-6)


def run(engine, requests):
    """Each request, its audio and its result. Each starts once the one before has had a step, so slots are reused."""
    inboxes = [queue.SimpleQueue() for _ in requests]
    for request, inbox in zip(requests, inboxes, strict=True):
        talker = Watched(engine.submit(request, inbox.put)).talker
        eventually(lambda talker=talker: talker.rows_queued)
    outcomes = [(request, *heard(inbox)) for request, inbox in zip(requests, inboxes, strict=True)]
    eventually(lambda: is_idle(engine))
    return outcomes


def as_variant(tts, variant):
    """The same engine behind another variant's prompts, so that nothing is compiled again."""
    prompts = PROMPT_BUILDERS[variant](tts.model, tts.requests.prompts.tokenizer)
    requests = RequestMaker(prompts, {}, tts.requests.context_rows, None, tts.model)
    other = TextToSpeech(tts.name, tts.model, tts.codec, requests, tts.engine)
    other.speakers.store = copy.copy(tts.speakers.store)
    return other


def stacked_weights(folder):
    """The checkpoint's weights as training holds them: floats, with the layers stacked."""
    files = open_source(str(folder))["talker"]
    model = checked_table(files).load(files, "float32")
    return {path: np.array(parameter.get_value()) for path, parameter in parameters_of(model).items()}
