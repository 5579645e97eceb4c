"""The package's structure, read from its source."""

import ast
import importlib.util
from pathlib import Path

import torch

import legendretron_fast as lf

PACKAGE = Path(lf.__file__).parent
# Each may import only those before it.
LAYERS = [
    "_interrupts",
    "_options",
    "_core",
    "reference",
    "_ops",
    "kernels",  # which `_ops` loads by name, on first use
    "autograd",
    "functional",
    "modules",
    "margin",
    "distributed",
    "_train",
    "_files",
    "_columns",
    "estimators",
    "huggingface",
    "_benchmark",
    "cli",
    "__main__",
]


def sources():
    files = {str(p.relative_to(PACKAGE)): p for p in PACKAGE.rglob("*.py")}
    files |= {str(p.relative_to(PACKAGE.parent)): p for p in PACKAGE.parent.glob("kernels/**/*.py")}
    return {name: list(ast.walk(ast.parse(path.read_bytes()))) for name, path in files.items()}


SOURCES = sources()


def layer_of(file):
    return Path(file).parts[0].removesuffix(".py")


def imports(file, nodes):
    """The full name of everything that a file imports."""
    package = ".".join(["legendretron_fast", *Path(file).parts[:-1]])
    for node in nodes:
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            module = importlib.util.resolve_name("." * node.level + (node.module or ""), package)
            yield from (f"{module}.{alias.name}" for alias in node.names)


def test_imports_run_one_way():
    assert set(map(layer_of, SOURCES)) == {*LAYERS, "__init__"}, "give each new entry its place"
    edges = {
        (file, name.split(".")[1])
        for file, nodes in SOURCES.items()
        for name in imports(file, nodes)
        if name.startswith("legendretron_fast.") and file != "__init__.py"
    }
    assert ("modules/fixed.py", "functional") in edges
    # What is no layer is a name of `__init__.py`, which imports all that come before `_train`.
    rank = {name: i for i, name in enumerate(LAYERS)}
    assert not {(f, to) for f, to in edges if rank.get(to, rank["_train"]) > rank[layer_of(f)]}
    assert {layer_of(f) for f, to in edges if to == "kernels"} <= {"kernels"}


def names_used(nodes):
    """Attributes, methods, and the strings given to functions that look a name up."""
    for node in nodes:
        if isinstance(node, ast.Attribute):
            yield node.attr
        elif isinstance(node, ast.ClassDef):
            yield from (member.name for member in node.body if isinstance(member, ast.FunctionDef))
        elif isinstance(node, ast.Call) and ast.unparse(node.func).endswith(("attr", "_module")):
            texts = [a.value for a in node.args if isinstance(a, ast.Constant)]
            yield from (part for text in texts for part in str(text).split("."))


def names_defined(nodes):
    for node in nodes:
        if isinstance(node, ast.FunctionDef | ast.ClassDef):
            yield node.name
        elif isinstance(getattr(node, "ctx", None), ast.Store):
            yield getattr(node, "attr", getattr(node, "id", None))


def test_at_most_two_files_hold_private_names_of_torch():
    ours = {name for nodes in SOURCES.values() for name in names_defined(nodes)}
    for base in torch.nn.Module(), torch.optim.Optimizer, torch.Tensor:
        ours -= set(dir(base))
    others = {*dir(lf.autograd.Options), "_cpu", "_validate_params"}  # the last is scikit-learn's
    found = {}
    for file, nodes in SOURCES.items():
        names = set(names_used(nodes)) - ours - others
        imported = [name for name in imports(file, nodes) if name.startswith("torch.")]
        names |= {part for name in imported for part in name.split(".")}
        if private := {name for name in names if name.startswith("_") and name[1:2] != "_"}:
            found[file] = private
    assert sorted(found) == ["_core/torch_state.py", "_ops/head/products.py"], found
