"""Predictions in half precision, and in the older ONNX exporter's traces."""

import copy

import pytest
import torch
from support import LOSSES, scramble

import legendretron_fast as lf

BUILDERS = LOSSES | {"noisy": lf.NoisyLabelLoss}


@pytest.mark.parametrize("softcap", [None, 20.0])
@pytest.mark.parametrize("grad", [False, True])
@pytest.mark.parametrize("name", BUILDERS)
def test_probabilities_of_bfloat16_logits_are_rounded_once(name, grad, softcap):
    criterion = scramble(BUILDERS[name](200, softcap=softcap))
    logits = (3 * torch.randn(32, 200 - (name == "softmax+"))).bfloat16().requires_grad_(grad)
    exact = copy.deepcopy(criterion).double()
    with torch.set_grad_enabled(grad):
        for method in {"prob", "log_prob", "clean_prob"} & {*dir(criterion)}:
            found, truth = (
                getattr(criterion, method)(logits),
                getattr(exact, method)(logits.double()),
            )
            assert found.dtype is torch.bfloat16
            # Below these, float32's own rounding shows.
            floor = 1e-3 if method == "log_prob" else 1e-6
            torch.testing.assert_close(found.double(), truth, rtol=1.01 * 2**-8, atol=floor)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("shape", [(4, 6), (4, 6, 2)], ids=str)
@pytest.mark.parametrize("name", BUILDERS)
def test_a_trace_moves_no_axis_by_a_negative_number(name, shape):
    """The older exporter copies it into a Transpose node, which ONNX Runtime then refuses."""
    criterion = BUILDERS[name](6 + (name == "softmax+")).requires_grad_(False)
    graph = torch.jit.trace(
        lambda x: criterion.prob(x), torch.randn(shape), check_trace=False
    ).graph
    moves = [node for node in graph.nodes() if node.kind() == "aten::movedim"]
    assert all(axis.toIValue() >= 0 for node in moves for axis in [*node.inputs()][1:])
