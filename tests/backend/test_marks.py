"""Tests the mark and XLA's C interface: for real on the default device, and with made-up call frames."""

import ctypes

import jax
import numpy as np
import pytest
from flax import nnx

from omnijax.backend.cuda import ffi, marks
from omnijax.backend.cuda.graphs import CaptureError, Graphs
from omnijax.backend.program import Program
from tests.backend import fakes

ROWS = np.arange(4, dtype=np.float32)


def doubler():
    return Program("double", lambda model, state, x: (state, 2 * x), nnx.Module(), graphs=True)


@pytest.fixture
def unregistered(monkeypatch, request):
    monkeypatch.setattr(marks, "_MARK", f"mark of {request.node.name}")
    monkeypatch.setattr(marks, "register", marks.register.__wrapped__)


def test_a_marked_program_runs_and_the_mark_sees_its_memory():
    program = doubler()
    assert np.array_equal(program(None, ROWS)[1], 2 * ROWS)
    with marks.observing(record=False) as seen:
        jax.block_until_ready(program(None, ROWS))
    assert seen.address and not seen.error


def test_the_address_is_that_of_the_result():
    seen = []
    handler = ffi.handler(lambda frame: seen.append(ffi.result_address(frame)), seen.append)
    marks._handlers.append(handler)
    platform = "CUDA" if jax.default_backend() == "gpu" else "cpu"
    jax.ffi.register_ffi_target("result_address", jax.ffi.pycapsule(handler), platform=platform)
    result = jax.ffi.ffi_call("result_address", jax.ShapeDtypeStruct((4,), np.float32))(ROWS).block_until_ready()
    assert seen == [result.unsafe_buffer_pointer()]


@pytest.mark.parametrize("version", [(0, 0), (0, 999), (1, 0)])
def test_a_program_runs_without_graphs_if_the_versions_do_not_match(unregistered, monkeypatch, version):
    monkeypatch.setattr(ffi, "VERSION", version)
    program = doubler()
    assert np.array_equal(program(None, ROWS)[1], 2 * ROWS)
    with pytest.raises(CaptureError, match="version"):
        program.capture(Graphs(), None, ROWS)


def ask_version(call, metadata_size=36):
    metadata, errors = ffi.Metadata(metadata_size), []
    base = ffi.Extension(ctypes.sizeof(ffi.MetadataExtension), type=1)
    extension = ffi.MetadataExtension(base, ctypes.addressof(metadata))
    call.frame.extension_start = ctypes.addressof(extension)
    assert ffi.handler(pytest.fail, errors.append)(ctypes.addressof(call.frame)) is None
    return (metadata.api_version.major_version, metadata.api_version.minor_version), errors


def test_our_own_version_is_stated():
    assert ask_version(fakes.call_frame(version=(0, 9))) == (ffi.VERSION, [])


def test_nothing_is_written_to_a_structure_that_is_too_small():
    version, (error,) = ask_version(fakes.call_frame(), metadata_size=16)
    assert version == (0, 0) and "Metadata has 16 bytes" in str(error)


@pytest.mark.parametrize(
    ("part", "size"),
    [("frame", 64), ("frame.args", 48), ("frame.rets", 32), ("api", 80), ("api.api_version", 32), ("buffer", 24)],
)
def test_a_structure_of_another_size_is_reported_and_fails_no_run(part, size):
    structure = call = fakes.call_frame(4096)
    errors = []
    handler = ffi.handler(lambda frame: (ffi.stream_of(frame), ffi.result_address(frame)), errors.append)
    assert handler(ctypes.addressof(call.frame)) is None and not errors
    for name in part.split("."):
        structure = getattr(structure, name)
    structure.struct_size = size
    assert handler(ctypes.addressof(call.frame)) is None
    assert f"has {size} bytes" in str(errors[0])


def test_a_mark_inside_a_fusion_is_an_obstacle():
    mark = f'  %mark = u8[8] custom-call(%x), custom_call_target="{marks._MARK}"'
    assert marks.obstacle(f"ENTRY %main {{\n{mark}\n}}\n") is None
    assert "fused" in marks.obstacle(f"%fused {{\n{mark}\n}}\n\nENTRY %main {{\n  %y = u8[8] fusion(%x)\n}}\n")
