import os

import pytest
import torch

# Triton reads this when it is imported, which the package does on first use.
if not torch.cuda.is_available():
    os.environ.setdefault("TRITON_INTERPRET", "1")

from support import Backend, available


def _backend(name):
    if reason := available(name):
        pytest.skip(reason)
    on_gpu = name == "triton" and torch.cuda.is_available()
    return Backend(name, "cuda" if on_gpu else "cpu")


@pytest.fixture(params=["reference", "cpu", "triton"])
def backend(request):
    return _backend(request.param)


@pytest.fixture(params=["cpu", "triton"])
def fused(request):
    """The backends that have kernels."""
    return _backend(request.param)


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a GPU")
