"""The public surface: each `__all__`, the members that its classes add, and their docstrings."""

import importlib
import inspect
import pkgutil
import re
from pathlib import Path
from typing import Any, NamedTuple

import legendretron_fast as lf

# The command's code, the files behind the top-level classes, and the Triton backend.
_INTERNAL = {"cli", "modules", "kernels"}
_FOLDER = Path(lf.__file__).parent  # an editable install has the whole checkout in `lf.__path__`
MODULES = {
    "lf": lf,
    **{
        f"lf.{found.name}": importlib.import_module(f"{lf.__name__}.{found.name}")
        for found in pkgutil.iter_modules([str(_FOLDER)])
        if not found.name.startswith("_") and found.name not in _INTERNAL
    },
}


class Name(NamedTuple):
    value: Any
    owner: type | None  # of a method or a property
    paths: list[str]  # every way to reach it, such as `lf.CrossEntropyLoss.predict`

    @property
    def doc(self):
        return inspect.cleandoc(self.value.__doc__ or "")


def section(doc, title):
    found = re.search(rf"^{title}:\n((?: +.*\n?)+)", doc, re.M)
    return found[1] if found else ""


def entries(doc, title):
    """A section's text for each name. One entry may serve several names."""
    pairs = re.findall(r"^ {4}(\w[\w, ]*):(.*(?:\n {8}.*)*)", section(doc, title), re.M)
    return {name: " ".join(text.split()) for names, text in pairs for name in names.split(", ")}


def _members(kind):
    """What this package adds. An override of torch's or scikit-learn's is theirs to document."""
    foreign = [base for base in kind.__mro__ if not base.__module__.startswith(lf.__name__)]
    # The noise table's buffers and settings are properties, and documented with their class.
    data = {*kind._unlisted, "sync", "process_group"} if hasattr(kind, "_unlisted") else set()
    for name in dir(kind):
        if name[0] != "_" and name not in data and not any(hasattr(b, name) for b in foreign):
            member = getattr(kind, name)
            code = member.fget if isinstance(member, property) else member
            if inspect.isroutine(code) and getattr(code, "__module__", "").startswith(lf.__name__):
                yield name, member


def _all_names():
    found = {}
    for prefix, module in MODULES.items():
        for name in module.__all__:
            if not inspect.ismodule(value := getattr(module, name)):
                found.setdefault(value, Name(value, None, [])).paths.append(f"{prefix}.{name}")
    names = list(found.values())
    for kind, _, paths in found.values():
        for name, member in _members(kind) if inspect.isclass(kind) else ():
            names.append(Name(member, kind, [f"{path}.{name}" for path in paths]))
    return {name.paths[0]: name for name in names}


NAMES = _all_names()
