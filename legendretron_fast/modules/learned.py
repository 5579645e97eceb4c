"""What the losses with parameters share: a versioned state, and the canonical link."""

import math
from typing import Any

import torch
from torch import Tensor, nn

from .._core.checks import FLOATS, check_count
from .._options import MAX_CLASSES, MAX_TERMS
from ..reference import canonical
from .base import MulticlassLoss
from .watch import watch

STATE_VERSION = 1

_SLOWEST_RATE, _FASTEST_FREE_RATE = 0.03, 0.3
_FLOOR_LOG_WEIGHT = -2.0  # the slowest term starts with weight exp(-2) / C, the fastest with 1 / C


class LearnedLoss(MulticlassLoss):
    """A multiclass loss with parameters.

    Its state dict holds an int64 vector `_extra_state`: the format's version, then `_identity()`,
    then whether a data-dependent initialisation is still to come. A tensor, unlike a dict, also
    goes into safetensors files.
    """

    num_classes: int
    link: nn.Parameter | None
    _pending = False

    def _set_up(
        self,
        num_classes: int,
        terms: int | None,
        device: torch.device | str | None,
        dtype: torch.dtype | None,
    ) -> None:
        """Record the class count, and make room for a link of `terms` terms if there is one."""
        check_count("num_classes", num_classes, 2, MAX_CLASSES)
        if dtype is not None and dtype not in FLOATS:
            raise TypeError(f"dtype must be float32, bfloat16, float16 or float64; got {dtype}")
        if self.weight is not None:
            if self.weight.shape != (num_classes,):
                raise ValueError(
                    f"weight must have shape ({num_classes},), got {tuple(self.weight.shape)}"
                )
            self.weight = self.weight.to(device=device, dtype=dtype)
        self.num_classes = int(num_classes)
        self.register_parameter("link", None)
        if terms is not None:
            check_count("terms", terms, 1, MAX_TERMS)
            self.link = nn.Parameter(torch.empty(2, terms - 1, device=device, dtype=dtype))

    def _reset_link(self) -> None:
        if self.link is None:
            return
        along = torch.linspace(0, 1, self.link.shape[1], dtype=torch.float64, device="cpu")
        rates = _SLOWEST_RATE * torch.exp(along * math.log(_FASTEST_FREE_RATE / _SLOWEST_RATE))
        with torch.no_grad():
            self.link.copy_(torch.stack([_FLOOR_LOG_WEIGHT * (1 - along), rates.logit()]))

    def link_terms(self) -> tuple[Tensor, Tensor]:
        """The canonical link's weights w and rates s. The last term is w = s = 1."""
        if self.link is None:
            raise ValueError("this loss has no canonical link; build it with squash='canonical'")
        return canonical.pinned_pairs(self.link, self.num_classes)

    def link_curve(self, t: Tensor) -> Tensor:
        """φ(t): the probability of a class whose score is `t` above its row's normaliser."""
        w, s = self.link_terms()
        return (w * (s * t[..., None]).exp()).sum(-1)

    def floor_share(self, input: Tensor) -> Tensor:
        """The share of each row's probability that the slow terms hold, shaped as a target.

        These terms put a floor under every class. Under label noise the share nears the noise rate.
        """
        w, s = self.link_terms()
        z = self._link_input(input)
        z = z.movedim(min(1, z.dim() - 1), -1).to(torch.promote_types(z.dtype, torch.float32))
        return canonical.term_shares(z, w.to(z.dtype), s.to(z.dtype))[..., :-1].sum(-1)

    def _link_input(self, input: Tensor) -> Tensor:
        """z: the logits after the softcap and the net."""
        raise NotImplementedError

    def log_prob(self, input: Tensor) -> Tensor:
        raise NotImplementedError

    def prob(self, input: Tensor) -> Tensor:
        """Probabilities, with the classes where `input` has them."""
        return self.log_prob(input).exp()

    def _identity(self) -> dict[str, int]:
        """The settings that give the stored parameters their meaning."""
        return {"num_classes": self.num_classes}

    def get_extra_state(self) -> Tensor:
        values = [STATE_VERSION, *self._identity().values(), int(self._pending)]
        return torch.tensor(values, device="cpu")

    def set_extra_state(self, state: Tensor) -> None:
        self._pending = bool(state[-1])

    def _load_from_state_dict(
        self, state_dict: dict[str, Any], prefix: str, *args: Any, **kwargs: Any
    ) -> None:
        # Checked before any parameter is overwritten, so that a refused load loses nothing.
        stored = state_dict.get(prefix + "_extra_state")
        if stored is not None:
            version, *identity, _ = stored.tolist()
            if version != STATE_VERSION:
                raise RuntimeError(
                    f"the state dict has format version {version}, and this release reads "
                    f"version {STATE_VERSION}: upgrade legendretron-fast"
                )
            own = self._identity()
            if identity != list(own.values()):
                raise RuntimeError(
                    f"the state dict is of a loss with {dict(zip(own, identity, strict=False))}, "
                    f"but this {type(self).__name__} has {own}"
                )
        elif prefix + "scalars" in state_dict:
            self._pending = False  # parameters that were loaded must not be initialised over
        super()._load_from_state_dict(state_dict, prefix, *args, **kwargs)
        self._watch()

    def _watch(self) -> None:
        smallest = min(self.parameters(recurse=False), key=lambda p: p.numel() or math.inf)
        watch(smallest, type(self).__name__)

    # Copies, unpickled modules and `to_empty` have new parameters, which carry no hook.

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self._watch()

    def _apply(self, *args: Any, **kwargs: Any) -> Any:
        super()._apply(*args, **kwargs)
        self._watch()
        return self
