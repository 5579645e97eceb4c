"""Refuse now what would otherwise fail, or destroy a file, after the training."""

import zipfile
from pathlib import Path

from .._files.atomic import check_destination


def check_seed(seed: int) -> None:
    if not 0 <= seed < 2**32:
        raise ValueError(f"--seed must be from 0 to 2**32 - 1, got {seed}")


def _is_model(path: str) -> bool:
    try:
        with zipfile.ZipFile(path) as archive:
            return {"header.npy", "coef.npy"} <= set(archive.namelist())
    except zipfile.BadZipFile:
        return False


def check_outputs(inputs: list[str | None], outputs: dict[str, str | None]) -> None:
    taken = [Path(path).resolve() for path in inputs if path]
    for flag, path in outputs.items():
        if path is not None:
            check_destination(path)
            if Path(path).resolve() in taken:
                raise ValueError(f"{flag} would overwrite {path}, which this command also uses")
            taken.append(Path(path).resolve())
    old = outputs.get("--save")
    if old and Path(old).exists() and Path(old).stat().st_size and not _is_model(old):
        raise ValueError(f"--save would overwrite {old}, which is no saved model. Remove it first")
    if image := outputs.get("--plot"):
        from ._plot import image_format

        image_format(image)
