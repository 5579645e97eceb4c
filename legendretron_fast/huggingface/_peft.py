"""The holder as PEFT sees it.

PEFT freezes all that it did not add, and saves only what it added, apart from the modules of one
class. Being of that class keeps the loss learning and saved, whether the adapter comes before the
patch or after it. Unlike `modules_to_save`, it makes no copy: there is one loss for all adapters.
"""

from typing import Any

from peft.utils.other import AuxiliaryTrainingWrapper
from torch import Tensor, nn

from ._holder import Holder


class PeftHolder(Holder, AuxiliaryTrainingWrapper):  # type: ignore[misc]
    _adapters: Any = frozenset()
    _active_adapter: Any = ()

    __getattr__ = nn.Module.__getattr__  # type: ignore[assignment]

    def adapter_state_dict(  # type: ignore[override]
        self, adapter_name: str, state_dict: dict[str, Tensor]
    ) -> dict[str, Tensor]:
        # A state dict that was gathered from shards may hold the parameters alone.
        return {**self.state_dict(), **state_dict}

    def adapter_state_dict_load_map(self, adapter_name: str) -> dict[str, str]:
        return {}  # no key is renamed, and an adapter that was saved without a loss still loads

    def enable_adapters(self, enabled: bool) -> None:
        """Under `disable_adapter()` the model is the base model, link and all."""
        self.enabled = enabled

    @property
    def disable_adapters(self) -> bool:
        return not self.enabled

    def unload_and_optionally_merge_module(self, *args: Any, **kwargs: Any) -> nn.Module:
        return self

    def _get_available_adapters(self) -> set[str]:
        return set()

    def _for_one_adapter(self, *args: Any, **kwargs: Any) -> None:
        pass

    check_set_adapter = set_adapter = delete_adapter = _for_one_adapter
