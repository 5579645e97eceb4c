"""Loads the compiled C++ module, or says why it is missing."""

import importlib
from pathlib import Path
from typing import Any

import torch  # noqa: F401  Loaded first, so that its own failures are not taken for ours.


class MissingKernelsError(RuntimeError):
    """The C++ module did not load."""


class _Missing:
    """Stands in for the module, so that the other backends work from a bare checkout."""

    def __init__(self, error: ImportError) -> None:
        self._error = error

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        package = Path(__file__).parents[1]
        if (package.parent / "csrc").is_dir():
            raise MissingKernelsError(
                f"legendretron_fast was imported from the source folder {package}, which holds no "
                "compiled kernels and hides any installed copy. Run Python from another folder, "
                "or install this checkout with `pip install -e .`"
            ) from self._error
        raise MissingKernelsError(
            f"legendretron_fast's C++ kernels did not load ({self._error}); reinstall the package"
        ) from self._error


native: Any
try:
    native = importlib.import_module("legendretron_fast._cpu")
    AVAILABLE = True
except ImportError as error:
    native = _Missing(error)
    AVAILABLE = False
