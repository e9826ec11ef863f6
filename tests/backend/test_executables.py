"""Tests how compiled programs are kept on disk, and which may not be captured as a graph."""

import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

from omnijax.backend.cuda import marks
from omnijax.backend.executables import source_digest
from omnijax.backend.program import Program, UsersFunction
from omnijax.models.layers import Init, Norm
from tests.helpers import compilations

ROWS = np.arange(8, dtype=np.float32).reshape(2, 4)


def run(eps=1e-6, rows=ROWS, kind=Norm):
    model = kind(4, "rms", eps, Init(jnp.float32, nnx.Rngs(0)))
    return np.asarray(Program("norm", lambda model, _, x: (None, model(x)), model, keep=True)(None, rows)[1])


def test_a_second_start_traces_nothing(kept):
    first = run()
    with compilations() as seen:
        assert np.array_equal(run(), first)
    assert not seen


def test_another_config_or_shape_is_another_program(kept):
    assert not np.array_equal(run(), run(eps=9.0))
    assert run(rows=ROWS[:1]).shape == (1, 4)
    assert len(kept()) == 3


def test_any_source_file_is_part_of_the_key_also_behind_a_link(tmp_path):
    package, elsewhere = tmp_path / "package", tmp_path / "elsewhere"
    for folder in (package / "families" / "new", elsewhere):
        folder.mkdir(parents=True)
    (package / "linked").symlink_to(elsewhere)
    digests = {source_digest(package)}
    for source in (package / "families" / "new" / "model.py", elsewhere / "kernel.py"):
        for text in ("x = 1", "x = 2"):
            source.write_text(text)
            digests.add(source_digest(package))
    assert len(digests) == 5


def test_a_damaged_file_is_replaced(kept):
    first, (file,) = run(), kept()
    file.write_bytes(file.read_bytes()[:100])
    assert np.array_equal(run(), first)
    assert file.stat().st_size > 100


def test_a_users_own_module_is_never_kept(kept):
    run(kind=type("Mine", (Norm,), {"__module__": "fork"}))
    assert not kept()


def test_a_program_that_traces_a_users_function_is_never_kept(kept):
    for factor in (2, 3):
        model = UsersFunction(lambda x, factor=factor: factor * x)
        program = Program("mine", lambda model, _, x: (None, model.call(x)), model, keep=True)
        assert np.array_equal(program(None, ROWS)[1], factor * ROWS)
    assert not kept()


MARK = '  %mark = s32[1]{0} custom-call(%a), custom_call_target="omnijax_mark"'


@pytest.mark.parametrize(
    ("before", "after", "reason"),
    [
        ('%w = (s32[]) while(%t), backend_config={"known_trip_count":{"n":"3"}}', "%r = (f32[2]) tuple(%a)", ""),
        ("%w = (s32[]) while(%t), body=%b", "%r = (f32[2]) tuple(%a)", "that the device decides"),
        ("%a = f32[2]{0} copy(%p)", "ROOT %late = f32[2]{0} copy(%a)", "%late after the mark"),
    ],
)
def test_work_that_a_graph_would_miss_is_noticed(before, after, reason):
    obstacle = marks.obstacle(f"ENTRY %main {{\n  {before}\n{MARK}\n  {after}\n}}\n")
    assert reason in obstacle if reason else obstacle is None
