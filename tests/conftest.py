import sys
from pathlib import Path

import pytest
import torch

pytest_plugins = ["support.backends_plugin"]

# transformers imports a package named `kernels`, which the checkout's folder must not hide.
sys.path.sort(key=lambda entry: Path(entry).resolve() == Path(__file__).resolve().parents[1])


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)


@pytest.fixture(autouse=True)
def _fresh_compiler():
    """Each test may compile the same `forward` again without meeting the limit on that."""
    yield
    if "torch._dynamo" in sys.modules and torch._dynamo.utils.counters.get("stats"):
        torch._dynamo.reset()
        torch._dynamo.utils.counters.clear()


@pytest.fixture
def poisoned_outputs():
    from support import emulation

    with emulation.poisoned_outputs():
        yield
