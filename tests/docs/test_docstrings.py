"""Every public name has a docstring that agrees with its signature, and its example runs."""

import doctest
import inspect
import re
from pathlib import Path

import numpy as np
import pytest
import torch
from support.public_names import NAMES, entries

import legendretron_fast as lf

_LIKE = re.compile(r"It takes and raises what `(\w+)` does")


def parameters(function):
    return inspect.signature(function).parameters.keys() - {"self", "ctx"}


@pytest.mark.parametrize("path", NAMES)
def test_a_docstring_names_the_arguments(path):
    name = NAMES[path]
    value, doc = name.value, name.doc
    assert doc
    if hasattr(value, "forward"):
        assert entries(doc, "Shape").keys() == parameters(value.forward) | {"output"}
    if like := _LIKE.search(" ".join(doc.split())):
        assert parameters(value) == parameters(getattr(name.owner, like[1]))
    elif callable(value) and not hasattr(value, "backward"):  # a Function is never built
        assert entries(doc, "Args").keys() == parameters(value)


@pytest.mark.parametrize("path", [path for path in NAMES if ">>>" in NAMES[path].doc])
def test_an_example_runs(path, request, tmp_path, monkeypatch):
    doc = NAMES[path].doc
    monkeypatch.chdir(tmp_path)
    if "init_process_group" in doc:
        request.getfixturevalue("one_process_group")
    if "link.pt" in doc:
        golden = np.load(Path(__file__).parents[1] / "golden" / "c10_blocks1_width4_depth4.npz")
        state = {k[6:]: torch.from_numpy(v) for k, v in golden.items() if k.startswith("state/")}
        torch.save(state, "link.pt")
    example = doctest.DocTestParser().get_doctest(doc, {"torch": torch, "lf": lf}, path, None, 0)
    report = []
    outcome = doctest.DocTestRunner(verbose=False).run(example, out=report.append)
    assert outcome.attempted and not outcome.failed, "".join(report)
