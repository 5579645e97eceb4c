"""A module whose state dict carries the version of its format."""

from typing import Any

import torch
from torch import Tensor, nn

STATE_VERSION = 1


def check_version(version: object) -> None:
    if version != STATE_VERSION:
        raise RuntimeError(
            f"the state dict has format version {version}, and this release reads version "
            f"{STATE_VERSION}: upgrade legendretron-fast"
        )


class VersionedModule(nn.Module):
    """Stores the version as an int64 vector `_extra_state`, which safetensors can hold too."""

    def get_extra_state(self) -> Tensor:
        return torch.tensor([STATE_VERSION], device="cpu")

    def set_extra_state(self, state: Tensor) -> None:
        """The version was checked before the parameters were loaded."""

    def _load_from_state_dict(
        self, state_dict: dict[str, Any], prefix: str, *args: Any, **kwargs: Any
    ) -> None:
        stored = state_dict.get(prefix + "_extra_state")
        if stored is not None:
            check_version(int(stored[0]))
        super()._load_from_state_dict(state_dict, prefix, *args, **kwargs)
