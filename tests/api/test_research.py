"""The research calls on every golden talker. What needs a codec too is in test_text_to_speech.py."""

import functools
import queue
import shutil
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from hypothesis import given
from hypothesis import strategies as st

import omnijax
from omnijax.engine.request import Request
from omnijax.models.sampling import Sampling, adjust_codes
from omnijax.verification.talkers import Case, greedy_gap
from tests import checkpoints
from tests.families.audio8 import write_audio8
from tests.families.checkpoints import expected, write_family
from tests.families.support import assert_close, stacked_weights
from tests.helpers import compilations, eventually

FAMILIES = ["local", "nano", "delay", "realtime", "audio8"]


def every_third(logits, codebook):
    return jnp.where(jnp.arange(logits.shape[1]) % 3 == codebook % 3, logits, -jnp.inf)


@pytest.fixture(scope="module")
def folders(golden, tmp_path_factory):
    folder = write_family(tmp_path_factory.mktemp("talkers"))
    write_audio8(folder / "audio8")
    shutil.copytree(golden / "talker", folder / "local")
    return folder


@pytest.fixture(scope="module")
def talkers(folders):
    """Loads each talker once, with a single bucket. All draw only every third code, which `logits` must not show."""

    @functools.cache
    def load(name):
        with mock.patch("omnijax.engine.plan._CPU_ROW_BUCKETS", (64,)):
            variant = "tts" if name == "delay" else None
            return omnijax.load_talker(folders / name, variant=variant, adjust_logits=every_third)

    return load


def clone_case(name):
    """The golden arrays of a family's case with a reference, and the arguments of a research call for it."""
    arrays, about = checkpoints.expected("talker") if name == "local" else expected(name)
    prefix, case = "case.clone." if name == "local" else "clone.", about["cases"]["clone"]
    want = {key.removeprefix(prefix): value for key, value in arrays.items() if key.startswith(prefix)}
    fields = case.get("request") or case.get("fields") or case
    reference = want.get("reference0", want.get("reference"))
    reference = arrays[f"reference.{fields['reference'][0]}.codes"] if name == "local" else reference
    options = {"language": fields.get("language"), "ref_text": fields.get("reference_text")}
    return want, functools.partial(dict, text=fields["text"], frames=want["frames"], ref_codes=reference, **options)


def golden_logits(name, want):
    """The authors' scores as [F, Q, codes]. Realtime's were kept for the first 32 codes only."""
    frames, codebooks = np.indices(want["frames"].shape)
    if name == "delay":  # The first row that is drawn opens the block.
        return want["audio_logits"][1 + frames + codebooks, codebooks, :-1]
    if name == "realtime":
        return want["logits_cols"][:-1, :, :32]
    if name == "audio8":
        return np.hstack([want["slow_logits"][:-1, None, :-1], want["fast_logits"]])
    return want["audio_logits"]


@pytest.mark.parametrize("name", FAMILIES)
def test_logits_scores_and_hidden_states_are_the_authors(talkers, name):
    talker, (want, call) = talkers(name), clone_case(name)
    logits, wanted = talker.logits(**call()), golden_logits(name, want)
    assert (logits.dtype, logits.shape) == (np.float32, (*want["frames"].shape, talker.model.codebook_size))
    assert_close(logits[..., : wanted.shape[-1]], wanted)

    score = talker.score(**call())
    assert score.dtype == np.float32
    assert_close(
        score, np.take_along_axis(np.asarray(jax.nn.log_softmax(logits)), want["frames"][..., None], 2)[..., 0]
    )

    states = talker.hidden_states(**call())
    assert len(states) == talker.model.backbone.config.layers
    assert_close(states[-1], want["hidden"][: -1 if name == "delay" else None])  # whose last row holds no code
    if "layer0" in want:
        assert_close(states[0], want["layer0"][: states.shape[1]])

    none = want["frames"][:0]
    assert talker.score(**call(frames=none)).shape == none.shape
    assert_close(talker.hidden_states(**call(frames=none)), states[:, : len(want.get("prompt", want.get("rows")))])


def test_the_engine_draws_from_the_adjusted_logits(talkers):
    frames = talkers("delay").generate("Good day.", seed=0, max_frames=12).frames
    assert len(frames) and (frames % 3 == np.arange(frames.shape[1]) % 3).all()


@pytest.mark.parametrize("name", ["local", "realtime", "audio8"])  # Nano draws as Local does.
def test_greedy_codes_are_the_best_of_the_adjusted_logits(talkers, name):
    talker, (want, call) = talkers(name), clone_case(name)
    model, count = talker.model, len(want["frames"])
    hidden, zeros, ones = want["hidden"][-count - 1 : -1], np.zeros(count, np.uint32), np.ones(count, np.float32)
    greedy = Sampling(0 * ones, np.int32(zeros), ones, ones, 0 * ones, zeros, zeros, np.int32(zeros))
    drawn = jax.jit(lambda model: model.draw_frame(hidden, model.empty_history(count), greedy)[0])(model)
    frame = np.asarray(drawn.frame[:1])
    logits = talker.logits(**call(frames=frame))[0]
    assert frame[0].tolist() == [k % 3 + 3 * int(line[k % 3 :: 3].argmax()) for k, line in enumerate(logits)]


def test_verify_measures_the_gap_where_greedy_frames_part(talkers):
    talker, case = talkers("delay"), Case("Good day.", [], {})
    frames = talker.generate(case.text, greedy=True, max_frames=19).frames
    other = frames.copy()
    other[1, 2] = other[2, 0] = (frames[2, 0] + 1) % 32  # The later frame's code is drawn first.
    logits = talker.logits(case.text, frames)[2, 0]
    gap, note = greedy_gap(talker, case, other, 19)
    assert gap == pytest.approx(abs(logits[frames[2, 0]] - logits[other[2, 0]]) / np.abs(logits).max(), rel=1e-4)
    assert note.endswith("code 0") and greedy_gap(talker, case, frames, 19)[0] == 0
    gap, note = greedy_gap(talker, case, frames[:-1], 19)
    assert gap > 0 and note.endswith("its text id")


@given(st.integers(0, 2**32), st.floats(-5, 5))
def test_an_adjustment_leaves_the_end_as_likely_as_it_was(seed, factor):
    logits = np.random.default_rng(seed).standard_normal((2, 9), np.float32)
    adjusted = adjust_codes(lambda x, k: every_third(factor * x, k), logits, 1, 8)
    assert_close(jax.nn.softmax(adjusted)[:, 8], jax.nn.softmax(logits)[:, 8])
    assert np.isfinite(adjusted).all()


@pytest.mark.parametrize(
    ("adjust", "message"),
    [
        (3, "must be a function"),
        (lambda logits: logits, "cannot trace.*TypeError"),
        (lambda logits, codebook: logits if codebook else -logits, "cannot trace"),
        (lambda logits, codebook: logits[0], "input's shape"),
        (lambda logits, codebook: None, "input's shape"),
    ],
)
def test_an_adjustment_that_cannot_work_is_refused_at_once(tiny, adjust, message):
    for load in (omnijax.load, omnijax.load_talker):
        with pytest.raises(omnijax.InputError, match=message):
            load(tiny, adjust_logits=adjust)


def test_codebooks_that_nano_does_not_use_score_nothing(talkers):
    talker = talkers("nano")
    frames = expected("nano")[0]["fewer_codebooks.frames"]
    score = talker.score("Good day.", frames, num_codebooks=2)
    assert (score[:, :2] < 0).all() and (score[:, 2:] == 0).all() and score.size
    assert np.array_equal(talker.score("Good day.", frames[:, :2], num_codebooks=2), score)


@pytest.mark.parametrize(
    ("frames", "message"),
    [
        (np.zeros((3, 5), int), r"frames must be integers \[frames, 4\]"),
        (np.zeros((3, 4)), "not float64"),
        (np.full((3, 4), 32), "from 0 to 31"),
        (np.zeros((40000, 4), int), "this model holds"),
    ],
)
def test_bad_frames_are_refused(talkers, frames, message):
    with pytest.raises(omnijax.InputError, match=message):
        talkers("delay").logits("Hi.", frames)


def test_new_weights_are_used_at_once_and_the_old_can_come_back(talkers, folders):
    talker, (_, call) = talkers("delay"), clone_case("delay")

    def results():
        request = {key: value for key, value in call().items() if key != "frames"}
        return talker.generate(**request, seed=1, max_frames=6).frames.tobytes(), talker.score(**call()).tobytes()

    before, old, rng = results(), nnx.state(talker.model), np.random.default_rng(0)
    new = {path: x * rng.normal(1, 0.3, x.shape) for path, x in stacked_weights(folders / "delay").items()}
    with compilations() as compiled:
        talker.set_weights(new)
        after = results()
        talker.set_weights(old)
        assert results() == before
    assert compiled == [] and after[0] != before[0] and after[1] != before[1]


def as_bytes(model):
    return [np.asarray(leaf).tobytes() for leaf in jax.tree.leaves(model)]


@pytest.mark.parametrize("form", [{}, {"dtype": "bfloat16"}, {"quantize": "int8"}, {"quantize": "fp8"}], ids=str)
def test_any_form_of_a_checkpoints_weights_gives_what_loading_it_does(talkers, folders, form):
    talker = omnijax.load_talker(folders / "nano", **form)
    loaded, own = jax.tree.leaves(talker.model), nnx.state(talker.model)
    for state in (stacked_weights(folders / "nano"), talkers("nano").model, own, nnx.to_pure_dict(own)):
        with compilations() as compiled:
            talker.set_weights(state)
        assert compiled == []
        for got, want in zip(jax.tree.leaves(talker.model), loaded, strict=True):
            assert got is not want and got.dtype == want.dtype
            # NumPy and XLA differ in a scale's last bit, which in fp8 tips the odd value that lies between two.
            differing = ~np.isclose(np.float32(got), np.float32(want), rtol=1e-6, atol=0)
            assert differing.mean() <= (0.01 if got.dtype == jnp.float8_e4m3fn else 0)


def test_the_caller_may_change_or_donate_its_arrays_afterwards(folders):
    talker, weights = omnijax.load_talker(folders / "local"), stacked_weights(folders / "local")
    before = as_bytes(talker.model)
    talker.set_weights(weights | {"text_table": (on_device := jnp.array(weights["text_table"]))})
    on_device.delete()
    for array in weights.values():
        array[...] = 0
    assert as_bytes(talker.model) == before


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda weights: list(weights.values()), "must be an nnx state, a model or a dict, not list"),
        (lambda weights: {}, "missing tensors: "),
        (lambda weights: weights | {"extra": np.zeros(2)}, "unexpected tensor: extra"),
        (lambda weights: weights | {"text_table": np.zeros((2, 48))}, r"text_table is \[2, 48\], not \[448, 48\]"),
        (lambda weights: weights | {"text_table": np.zeros((448, 48), int)}, "text_table is no array of floats"),
        (lambda weights: weights | {"backbone.layers.up.bias": np.zeros((3, 112))}, "backbone.layers.up.bias"),
    ],
)
def test_a_wrong_tree_is_refused_and_changes_nothing(talkers, folders, change, message):
    talker = talkers("nano")
    before, weights = as_bytes(talker.model), {path: -x for path, x in stacked_weights(folders / "nano").items()}
    with pytest.raises(omnijax.InputError, match=message):
        talker.set_weights(change(weights))
    assert as_bytes(talker.model) == before


def test_weights_cannot_change_under_a_stream_that_waits_for_text(talkers, monkeypatch):
    monkeypatch.setattr("omnijax.engine.scheduler.PARKED_GRACE_S", 0)
    talker = talkers("delay")
    waiting = talker.requests.make("Hi.", [], {}).with_talker(is_open=True).talker
    handle = talker.engine.submit(Request(inputs={"talker": waiting}), queue.SimpleQueue().put)
    eventually(lambda: talker.engine.load().idle)
    with pytest.raises(omnijax.EngineError, match="waits for more input"):
        talker.set_weights(talker.model)
    handle.cancel()
    talker.set_weights(talker.model)
    assert len(talker.generate("Good day.", seed=0, max_frames=1).frames) == 1
