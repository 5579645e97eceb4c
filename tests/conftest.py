import os
import sys

import pytest
import torch

# Triton reads this when it is imported, which the package does on first use.
if not torch.cuda.is_available():
    os.environ.setdefault("TRITON_INTERPRET", "1")

from support import Backend, available

if os.environ.get("TRITON_INTERPRET") == "1" and not available("triton"):
    from support import quick_interpreter

    quick_interpreter.install()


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


@pytest.fixture(autouse=True)
def _fresh_compiler():
    """Each test may compile the same `forward` again without meeting the limit on that."""
    yield
    if "torch._dynamo" in sys.modules and torch._dynamo.utils.counters.get("stats"):
        torch._dynamo.reset()
        torch._dynamo.utils.counters.clear()


@pytest.fixture
def poisoned_outputs():
    """`torch.empty` fills with NaN, so an output that a kernel leaves unwritten shows."""
    torch.use_deterministic_algorithms(True, warn_only=True)
    yield
    torch.use_deterministic_algorithms(False)
