"""A program that is built for graphs always runs plainly, whatever XLA makes of the options for graphs."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

from omnijax.backend import program as program_module
from omnijax.backend import runtime
from omnijax.backend.cuda.graphs import CaptureError, Graphs
from omnijax.backend.program import Program
from omnijax.models.layers import Init, Norm
from tests.helpers import compilations

ROWS = np.arange(8, dtype=np.float32).reshape(2, 4)


@pytest.fixture(autouse=True)
def _gpu_options_and_a_cache(monkeypatch, kept):
    monkeypatch.setattr(runtime, "on_gpu", lambda: True)


def norm_program(graphs=True):
    model = Norm(4, "rms", 1e-6, Init(jnp.float32, nnx.Rngs(0)))
    return Program("norm", lambda model, _, x: (None, model(x)), model, keep=True, graphs=graphs)


def test_a_dropped_option_costs_only_the_graphs_also_after_a_restart(monkeypatch, caplog):
    monkeypatch.setitem(program_module.GRAPH_COMPILER_OPTIONS, "xla_dropped_option", True)
    monkeypatch.setattr(program_module.logger, "handlers", [caplog.handler])
    want, first, second = norm_program(graphs=False)(None, ROWS)[1], norm_program(), norm_program()
    assert np.array_equal(first(None, ROWS)[1], want)
    assert "xla_dropped_option" in caplog.text
    with compilations() as seen:
        result = second(None, ROWS)[1]
    assert np.array_equal(result, want) and not seen
    for program in (first, second):
        with pytest.raises(CaptureError, match="xla_dropped_option"):
            program.capture(Graphs(), None, ROWS)


def test_a_passing_failure_is_not_kept_on_disk(monkeypatch, tmp_path):
    compile_plainly = jax.stages.Lowered.compile

    def compile_or_fail(lowered, options):
        if options.items() & program_module.GRAPH_COMPILER_OPTIONS.items():
            raise jax.errors.JaxRuntimeError("RESOURCE_EXHAUSTED: out of memory")
        return compile_plainly(lowered, options)

    monkeypatch.setattr(jax.stages.Lowered, "compile", compile_or_fail)
    assert norm_program()(None, ROWS)[1].shape == ROWS.shape
    assert not list(tmp_path.glob("omnijax/*"))


def test_a_program_without_graphs_cannot_be_captured():
    with pytest.raises(CaptureError, match="without graphs=True"):
        norm_program(graphs=False).capture(Graphs(), None, ROWS)
