"""Every backend against the results of the authors' code."""

from pathlib import Path

import numpy as np
import pytest
import torch
from support import assert_close

import legendretron_fast as lf
from legendretron_fast.modules.paper_state import pack

FILES = sorted((Path(__file__).parents[1] / "golden").glob("*.npz"))
assert len(FILES) == 4


def load(path, device="cpu"):
    data = {key: torch.from_numpy(value).to(device) for key, value in np.load(path).items()}
    state = {key[6:]: value for key, value in data.items() if key.startswith("state/")}
    return data, state


@pytest.mark.parametrize("path", FILES, ids=lambda path: path.stem)
def test_golden(path, backend):
    data, state = load(path, backend.device)
    criterion = lf.LegendreTronLoss.from_paper_state_dict(state, backend=backend.name)
    assert criterion.rows.dtype == torch.float64
    x = data["logits"].requires_grad_()
    loss = criterion(x, data["target"])
    loss.backward()
    ours = {"loss": loss, "log_prob": criterion.log_prob(x), "grad_logits": x.grad}
    torch.optim.SGD(criterion.parameters(), lr=0.01).step()
    ours["loss_after_sgd_step"] = criterion(x, data["target"])
    assert_close(ours, {name: data[name] for name in ours}, 1e-7)

    rows, scalars, _ = pack({k[5:]: v for k, v in data.items() if k.startswith("grad/")})
    torch.testing.assert_close(criterion.rows.grad, rows, rtol=1e-7, atol=1e-7)
    torch.testing.assert_close(criterion.scalars.grad, scalars, rtol=1e-7, atol=1e-7)


@pytest.mark.parametrize("path", FILES, ids=lambda path: path.stem)
def test_the_papers_own_way(path):
    data, state = load(path)
    rows, scalars, width = pack(state)
    x = data["logits"].requires_grad_()
    z = lf.reference.potential_net(x, rows, scalars, width=width, centered=False, learn_scale=True)
    log_prob = lf.reference.log_softmax_plus(z)
    torch.nn.functional.nll_loss(log_prob, data["target"]).backward()
    ours = {"log_prob": log_prob, "grad_logits": x.grad}
    assert_close(ours, {name: data[name] for name in ours}, 1e-7)


def test_a_broken_state_names_its_key():
    _, state = load(FILES[0])
    key = "cpflows.1.icnn.Wxs.1.bias"
    with pytest.raises(ValueError, match=f"{key}.*shape"):
        lf.LegendreTronLoss.from_paper_state_dict({**state, key: torch.zeros(5)})
    del state[key]
    with pytest.raises(ValueError, match=f"no '{key}'"):
        lf.LegendreTronLoss.from_paper_state_dict(state)
