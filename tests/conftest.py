import hypothesis
import pytest

from omnijax.pallas_kernels.dispatch import why_no_kernels

hypothesis.settings.register_profile("seeded", derandomize=True, max_examples=20, deadline=None, database=None)
hypothesis.settings.load_profile("seeded")


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and (reason := why_no_kernels()):
        pytest.skip(reason)
