"""What a patched model's weights file holds of its loss.

Under `legendretron.loss.` is the loss's own state dict. `legendretron._extra_state` says how to
build that loss: JSON as bytes, since an adapter's folder has no config.json, and safetensors holds
only tensors. Its length is fixed, as a distributed checkpoint is loaded in place.
"""

import inspect
import json
import numbers
import os
import sys
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from ..modules.base import MulticlassLoss

NAME = "legendretron"
VERSION = 1

_LENGTH = 1024
_DESCRIPTION = f"{NAME}._extra_state"
# These belong to a run or a machine, or else are in the state dict.
_NOT_STORED = {"backend", "device", "dtype", "weight"}
# In the order in which transformers prefers them.
_FILES = "adapter_model.safetensors", "model.safetensors", "model.safetensors.index.json"


def describe(loss: MulticlassLoss) -> Tensor:
    options = {}
    for name in inspect.signature(type(loss)).parameters:
        value = getattr(loss, name, ...)
        if name not in _NOT_STORED and (value is None or isinstance(value, str | numbers.Real)):
            options[name] = value.item() if hasattr(value, "item") else value  # type: ignore[union-attr]
    frozen = [name for name, p in loss.named_parameters() if not p.requires_grad]
    record = {"version": VERSION, "class": _class_name(loss), "options": options, "frozen": frozen}
    text = json.dumps(record).ljust(_LENGTH)
    return torch.tensor(list(text.encode()), dtype=torch.uint8, device="cpu")


def _class_name(loss: MulticlassLoss) -> str:
    # fully_shard gives a module a class of its own, with this prefix.
    return type(loss).__name__.removeprefix("FSDP")


def _parse(description: Tensor) -> dict[str, Any]:
    try:
        # Rounding reads a description that was averaged or cast along with the weights.
        record = json.loads(bytes(description.float().round().long().tolist()))
        version = record["version"]
    except (ValueError, TypeError, KeyError, AttributeError, RecursionError) as error:
        raise ValueError(f"{_DESCRIPTION} is damaged: it does not describe a loss") from error
    if version != VERSION:
        raise ValueError(
            f"the loss was saved in format version {version}, and this release reads version "
            f"{VERSION}: upgrade legendretron-fast"
        )
    kinds = {"class": str, "options": dict, "frozen": list}
    if not all(isinstance(record.get(key), kind) for key, kind in kinds.items()):
        raise ValueError(f"{_DESCRIPTION} is damaged: it needs the entries {list(kinds)}")
    return record


def check_describes(description: Tensor, loss: MulticlassLoss) -> None:
    if (saved := _parse(description)["class"]) != _class_name(loss):
        raise RuntimeError(
            f"the checkpoint's loss is a {saved}, but the model is patched with a "
            f"{_class_name(loss)}. Use restore(model, folder), or patch after loading"
        )


def _files(path: Path) -> list[Path]:
    if path.suffix != ".json":
        return [path]
    try:
        index = json.loads(path.read_bytes())["weight_map"]
        names = {file for key, file in index.items() if _own(key)}
        return [path.with_name(name) for name in sorted(names)]
    except (ValueError, TypeError, KeyError, AttributeError) as error:
        raise ValueError(f"{path} is not an index of weights: {error!r}") from error


def _own(key: str) -> str:
    """What follows the holder's name in `key`, which PEFT gives a prefix."""
    return f".{key}".partition(f".{NAME}.")[2]


def _tensors(folder: Path) -> dict[str, Tensor]:
    from safetensors import SafetensorError, safe_open

    if not folder.is_dir():
        raise FileNotFoundError(
            f"{folder} is not a folder. For a model on the hub, pass "
            "huggingface_hub.snapshot_download(name)"
        )
    paths = [folder / name for name in _FILES if (folder / name).is_file()]
    if not paths:
        raise FileNotFoundError(f"{folder} holds none of {', '.join(_FILES)}")
    found: dict[str, Tensor] = {}
    for file in _files(paths[0]):
        try:
            with safe_open(file, "pt") as stored:
                found |= {_own(k): stored.get_tensor(k) for k in stored.keys() if _own(k)}  # noqa: SIM118
        except SafetensorError as error:
            raise ValueError(f"cannot read {file}: {error}") from error
    if "_extra_state" not in found:
        raise ValueError(f"{paths[0]} holds no loss: the model was saved without being patched")
    return found


def read(folder: str | os.PathLike[str], present: MulticlassLoss | None) -> MulticlassLoss:
    """The loss in `folder`. One of a class that is not this package's is loaded into `present`."""
    tensors = _tensors(Path(folder))
    record = _parse(tensors.pop("_extra_state"))
    state = {key.removeprefix("loss."): tensor for key, tensor in tensors.items()}
    name = record["class"]
    kind = vars(sys.modules[__name__.partition(".")[0]]).get(name)
    if isinstance(kind, type) and issubclass(kind, MulticlassLoss):
        try:
            with torch.random.fork_rng([]):  # a start that is overwritten takes no random numbers
                loss = kind(**record["options"], weight=state.get("weight"))  # type: ignore[call-arg]
        except TypeError as error:
            raise ValueError(
                f"cannot build the {name} in {folder}: {error}. If a later release saved it, "
                "upgrade legendretron-fast"
            ) from error
        if any(tensor.dtype is torch.float64 for tensor in state.values()):
            loss.double()
        if hasattr(loss, "process_group"):  # which belongs to the job, and is not saved
            group: Any = getattr(present, "process_group", None)
            loss.process_group = group
    elif present is not None and _class_name(present) == name:
        loss = present
    else:
        raise ValueError(
            f"the loss in {folder} is a {name}, which this release does not have. If the class is "
            "your own, patch the model with one before restoring"
        )
    loss.load_state_dict(state)
    for key, parameter in loss.named_parameters():
        parameter.requires_grad_(key not in record["frozen"])
    return loss
