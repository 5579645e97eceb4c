"""Every public name gives its arguments, shapes, errors and an example, and the example runs."""

import doctest
import inspect
import re
from pathlib import Path

import numpy as np
import pytest
import torch
from support.public_names import NAMES, Name, entries, section

import legendretron_fast as lf

_ARRAY = re.compile(r"Tensor|[Aa]rray")
_SHAPED = re.compile(r"\(|shape|\bas in\b")
_LIKE = re.compile(r"It takes and raises what `(\w+)` does")
_ERRORS = re.compile(r"Raises:|errors it raises|It raises as `|(checks|raises) nothing")


def parameters(function):
    found = inspect.signature(function).parameters
    return {name: str(p.annotation) for name, p in found.items() if name not in ("self", "ctx")}


def faults_in(described, real, title):
    if described.keys() != real.keys():
        yield f"{title} differs from the signature in {sorted(described.keys() ^ real.keys())}"
    for name, text in described.items():
        if _ARRAY.search(real.get(name, "")) and not _SHAPED.search(text):
            yield f"no shape for {name}"


def faults(name):
    """What the docstring lacks."""
    value, doc, flat = name.value, name.doc, " ".join(name.doc.split())
    if not doc:
        yield "no docstring"
        return
    if ">>>" not in doc and not (name.owner and is_shown(name)):
        yield "no example"
    if isinstance(value, property):
        return
    if hasattr(value, "forward"):
        yield from faults_in(
            entries(doc, "Shape"), parameters(value.forward) | {"output": "Tensor"}, "Shape"
        )
    built = not (inspect.isclass(value) and issubclass(value, torch.autograd.Function))
    taken = parameters(value) if built else {}
    if like := _LIKE.search(flat):
        if taken.keys() != parameters(getattr(name.owner, like[1])).keys():
            yield f"does not take what {like[1]} does"
    else:
        yield from faults_in(entries(doc, "Args"), taken, "Args")
        if (taken or not name.owner) and not _ERRORS.search(flat):
            yield "no errors"
    if not inspect.isclass(value) and (kind := inspect.signature(value).return_annotation):
        result = flat.partition(like[0])[0] if like else section(doc, "Returns")
        if not result or (_ARRAY.search(str(kind)) and not _SHAPED.search(result)):
            yield "no result, or no shape for it"


def is_shown(member):
    """Whether some class's example uses this very method. Several classes may share it."""
    last = member.paths[0].rpartition(".")[2]
    owners = [name.owner for name in NAMES.values() if name.owner and name.value == member.value]
    used = rf"(>>>|\.\.\.) .*\.{last}\b"
    # Each `reset_parameters` is torch's convention, and has nothing to show.
    return last == "reset_parameters" or any(re.search(used, kind.__doc__) for kind in owners)


@pytest.mark.parametrize("path", NAMES)
def test_a_docstring_is_complete(path):
    assert not list(faults(NAMES[path]))


@pytest.mark.parametrize(
    ("old", "new", "fault"),
    [
        ("alpha: from", "beta: from", "Args differs from the signature in ['alpha', 'beta']"),
        ("logits of any shape", "logits", "no shape for input"),
        ("in the shape of `input`", "sparse", "no result, or no shape for it"),
        ("Raises:", "Notes:", "no errors"),
        (">>>", "", "no example"),
    ],
)
def test_what_is_missing_is_found(old, new, fault, monkeypatch):
    function = lf.functional.entmax
    monkeypatch.setattr(function, "__doc__", function.__doc__.replace(old, new))
    assert list(faults(Name(function, None, []))) == [fault]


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
