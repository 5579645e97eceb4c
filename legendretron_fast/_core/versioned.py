"""Modules whose stored state has a version, and loads whole or not at all."""

import math
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

from .torch_state import Notified

STATE_VERSION = 1

_ALTERED = "if _extra_state was altered along with the weights, take it from one checkpoint"
# transformers sets this on each tensor that it has loaded, and then on each module.
_LOADED = "_is_hf_initialized"
_WEIGHTS = "weight", "pos_weight"


def check_version(version: object, hint: str = "", newest: int = STATE_VERSION) -> None:
    if version not in range(1, newest + 1):
        raise RuntimeError(
            f"the state dict has format version {version}, and this release reads version "
            f"{newest}: upgrade legendretron-fast{hint}"
        )


def _read(stored: Tensor, expected: list[int]) -> list[float]:
    """The entries of `stored`, with what a mean or a cast has left of an expected one put right."""
    entries = stored.tolist()
    if not stored.is_floating_point():
        return entries
    tolerance = max(4 * torch.finfo(stored.dtype).eps, 1e-4)
    for i, value in enumerate(expected[: len(entries)]):
        exact = torch.tensor(float(value), device="cpu")
        casts = exact, exact.half(), exact.bfloat16()
        if any(math.isclose(entries[i], cast, rel_tol=tolerance) for cast in casts):
            entries[i] = value
    return entries


class Restores(nn.Module):
    """A module whose own `load_state_dict` undoes a load that fails."""

    def _tensors(self) -> dict[str, Tensor]:
        tensors = dict([*self.named_parameters(), *self.named_buffers()])
        for path, module in self.named_modules():
            for name in getattr(module, "_unlisted", ()):
                tensors[f"{path}.{name}".removeprefix(".")] = getattr(module, name)
        return tensors

    def load_state_dict(
        self, state_dict: Mapping[str, Any], strict: bool = True, assign: bool = False
    ) -> Any:
        # torch finds missing and unexpected keys after it has loaded the others.
        tensors = self._tensors()
        values = {name: tensor.detach().clone() for name, tensor in tensors.items()}
        attributes = [(module, dict(vars(module))) for module in self.modules()]
        try:
            return super().load_state_dict(state_dict, strict, assign)
        except RuntimeError:
            for name, tensor in tensors.items():
                tensor.detach().copy_(values[name])
                owner, _, leaf = name.rpartition(".")
                setattr(self.get_submodule(owner), leaf, tensor)
            for module, saved in attributes:
                vars(module).update(saved)
            raise


class KeepsWeights(nn.Module):
    """A module whose class weights outlast transformers' `from_pretrained`.

    That builds a model on the meta device, puts raw memory in place of each buffer that the
    checkpoint lacks, and then marks the module as initialised.
    """

    _built_with: Mapping[str, Tensor] = {}  # on the meta device, until something replaces them
    _dropped: Mapping[str, Tensor] = {}  # those of them that unmarked memory has replaced
    _refusal: RemovableHandle | None = None

    def register_buffer(self, name: str, tensor: Tensor | None, persistent: bool = True) -> None:
        if name in _WEIGHTS:
            built = {key: value for key, value in self._built_with.items() if key != name}
            dropped = {key: value for key, value in self._dropped.items() if key != name}
            if isinstance(tensor, Tensor):
                old = self._built_with.get(name)
                if torch.get_default_device().type == "meta":
                    built[name] = tensor
                elif (
                    old is not None and old is getattr(self, name) and not hasattr(tensor, _LOADED)
                ):
                    dropped[name] = old
            self._built_with, self._dropped = built, dropped
        super().register_buffer(name, tensor, persistent)

    @property
    def _is_hf_initialized(self) -> bool:
        return vars(self).get(_LOADED, False) and not self._has_raw_memory()

    @_is_hf_initialized.setter
    def _is_hf_initialized(self, value: bool) -> None:
        vars(self)[_LOADED] = value
        self._fill_raw_memory()

    def _has_raw_memory(self) -> bool:
        return bool(self._dropped)

    @torch.no_grad()
    def _fill_raw_memory(self) -> None:
        for name, given in self._dropped.items():
            if not given.is_meta:
                getattr(self, name).copy_(given)
                continue
            getattr(self, name).fill_(torch.nan)
            self._refusal = self._refusal or self.register_forward_pre_hook(_refuse_lost_weights)
        self._dropped = {}


def _refuse_lost_weights(loss: Any, _: Any) -> None:
    for name in _WEIGHTS:
        if (weight := getattr(loss, name, None)) is not None and weight.isnan().any():
            raise RuntimeError(
                f"the checkpoint has no {name!r} for {type(loss).__name__}, and from_pretrained "
                "made the given one on the meta device, where it has no values. Make it with "
                f"torch.tensor(..., device='cpu'), or assign criterion.{name} after loading"
            )
    loss._refusal.remove()
    loss._refusal = None


class LoadsWhole(Restores, Notified, KeepsWeights):
    """A module that also checks its entries before any is loaded, even as a part of another."""

    def _before_load(self, state_dict: dict[str, Any], prefix: str) -> None:
        # torch would copy what fits, and only then report what does not.
        for name, own in self._tensors().items():
            stored = state_dict.get(prefix + name, own)
            if not isinstance(stored, Tensor):
                raise RuntimeError(f"{prefix}{name} must be a tensor, got {type(stored).__name__}")
            if stored.shape == own.shape:
                continue
            if {tuple(stored.shape), tuple(own.shape)} != {(), (1,)}:
                raise RuntimeError(
                    f"size mismatch for {prefix}{name}: the state dict's has shape "
                    f"{tuple(stored.shape)}, but this {type(self).__name__}'s {tuple(own.shape)}"
                )
            state_dict[prefix + name] = stored.reshape(own.shape)


class Versioned(LoadsWhole):
    """A module with parameters, whose state dict holds an int64 vector `_extra_state`.

    That is the format's version, then `_identity()`, then `_flags()`. A tensor, unlike a dict, also
    goes into safetensors files. It may come back averaged or cast, along with the weights.
    """

    _state_version = STATE_VERSION
    _unfilled: frozenset[str] = frozenset()  # parameters that have left the meta device, unmarked

    def reset_parameters(self) -> None:
        raise NotImplementedError

    def _identity(self) -> dict[str, int]:
        """The settings that give the stored parameters their meaning."""
        return {}

    def _flags(self) -> list[int]:
        """What is stored of the module's progress, and comes back through `_set_flags`."""
        return []

    def _set_flags(self, flags: list[float]) -> None:
        pass

    def get_extra_state(self) -> Tensor:
        entries = [self._state_version, *self._identity().values(), *self._flags()]
        return torch.tensor(entries, device="cpu")

    @property
    def _extra_state(self) -> Tensor:
        """Under FSDP2, accelerate looks up every key of a state dict as an attribute."""
        return self.get_extra_state()

    @_extra_state.setter
    def _extra_state(self, raw: Tensor) -> None:
        """transformers assigns raw memory to each key that a checkpoint lacks."""

    def set_extra_state(self, state: Tensor) -> None:
        # transformers calls this directly, and lets its users change the number of classes.
        self._set_flags(self._check(state, but="num_classes"))

    def _check(self, stored: object, but: str | None = None) -> list[float]:
        """Refuse the state of another version or of other settings, and give its flags."""
        if not (isinstance(stored, Tensor) and stored.dim() == 1 and len(stored)):
            raise RuntimeError(f"_extra_state must be a vector, got {stored!r}")
        own = self._identity()
        version, *rest = _read(stored, [self._state_version, *own.values()])
        check_version(version, f"; or, {_ALTERED}", self._state_version)
        settings, flags = dict(zip(own, rest, strict=False)), rest[len(own) :]
        if len(rest) != len(own) + len(self._flags()):
            raise RuntimeError(
                f"the state dict is not of a {type(self).__name__}: its _extra_state is "
                f"{stored.tolist()}, and this one's {self.get_extra_state().tolist()}"
            )
        if any(settings[name] != own[name] for name in own if name != but):
            raise RuntimeError(
                f"the state dict is of a loss with {settings}, but this {type(self).__name__} has "
                f"{own}; {_ALTERED}"
            )
        return flags

    def _before_load(self, state_dict: dict[str, Any], prefix: str) -> None:
        if (key := prefix + "_extra_state") in state_dict:
            self._check(state_dict[key])
        super()._before_load(state_dict, prefix)

    def _renewed(self) -> None:
        self._unfilled = frozenset()

    # transformers' `from_pretrained` builds a model on the meta device, gives raw memory to what
    # the checkpoint lacks, and initialises only the kinds of module that it knows.

    def register_parameter(self, name: str, param: nn.Parameter | None) -> None:
        self._note_if_raw(name, param)
        super().register_parameter(name, param)

    def _note_if_raw(self, name: str, new: Tensor | None) -> None:
        was_meta = getattr(getattr(self, name, None), "is_meta", False)
        if was_meta and new is not None and not new.is_meta and not hasattr(new, _LOADED):
            self._unfilled |= {name}

    def _has_raw_memory(self) -> bool:
        return bool(self._unfilled) or super()._has_raw_memory()

    def _fill_raw_memory(self) -> None:
        super()._fill_raw_memory()
        if self._unfilled:
            self._fill()
        self._renewed()

    @torch.no_grad()
    def _fill(self) -> None:
        """Start the tensors that hold raw memory, and keep the loaded ones."""
        raw = self._unfilled | {n for n, b in self.named_buffers() if not hasattr(b, _LOADED)}
        raw -= set(_WEIGHTS)
        tensors = self._tensors()
        loaded = {name: tensor.clone() for name, tensor in tensors.items() if name not in raw}
        for name in raw:
            tensors[name].fill_(torch.nan if tensors[name].is_floating_point() else 0)
        self.reset_parameters()
        for name, value in loaded.items():
            tensors[name].copy_(value)
