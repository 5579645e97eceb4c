"""What the losses with parameters share: a versioned state, and the canonical link."""

from typing import Any

import torch
from torch import Tensor, nn

from .._core.checks import check_count
from .._ops.dispatch import mode_without_derivatives
from .._ops.operations import LOG_PROB, PROB, Operation
from .._options import MAX_TERMS, Operands, accumulator
from ..functional._rows import row_prediction
from ..reference import canonical
from .base import MulticlassLoss
from .init import draw, paper
from .learner import Learner


class LearnedLoss(MulticlassLoss, Learner):
    """A multiclass loss with parameters."""

    link: nn.Parameter | None
    _pending = paper.DONE  # whether a start from the data is still to come

    def _set_up(
        self,
        num_classes: int,
        terms: int | None,
        device: torch.device | str | None,
        dtype: torch.dtype | None,
    ) -> None:
        """Record the class count, and make room for a link of `terms` terms if there is one."""
        self._set_classes(num_classes, device, dtype)
        self.register_parameter("link", None)
        if terms is not None:
            check_count("terms", terms, 1, MAX_TERMS)
            self.link = nn.Parameter(torch.empty(2, terms - 1, device=device, dtype=dtype))

    def _reset_link(self) -> None:
        if (link := self.link) is not None:
            draw.init_link(link)
            draw.write_back(self, "link", link)

    def link_terms(self) -> tuple[Tensor, Tensor]:
        """The canonical link's terms. The last is w = s = 1.

        Returns:
            The weights w (terms) and the rates s (terms).

        Raises:
            ValueError: the loss has no canonical link.
        """
        return canonical.pinned_pairs(self._required_link(), self.num_classes)

    def _required_link(self) -> Tensor:
        if self.link is None:
            raise ValueError("this loss has no canonical link; build it with squash='canonical'")
        return self.link

    def link_curve(self, t: Tensor) -> Tensor:
        """φ(t): the probability of a class whose score is `t` above its row's normaliser.

        Args:
            t: a tensor of any shape.

        Returns:
            φ(t), in the shape of `t`.

        Raises:
            ValueError: the loss has no canonical link.
        """
        w, s = self.link_terms()
        return (w * (s * t[..., None]).exp()).sum(-1)

    def floor_share(self, input: Tensor) -> Tensor:
        """The share of each row's probability that the slow terms hold.

        These terms put a floor under every class. Under label noise the share nears the noise rate.

        Args:
            input: as in `predict`.

        Returns:
            The shares, in the shape of `input` without its classes.

        Raises:
            ValueError: the loss has no canonical link, or `input` does not fit `num_classes`.
        """
        link, z = self._required_link(), self._link_input(input)
        z = z.movedim(self._dim(z), z.dim() - 1).to(accumulator(z.dtype))
        w, s = canonical.pinned_pairs(link.to(z.dtype), self.num_classes)
        return canonical.term_shares(z, w, s)[..., :-1].sum(-1)

    def _link_input(self, input: Tensor) -> Tensor:
        """z: the logits after the softcap and the net."""
        raise NotImplementedError

    def _fused(self, operation: Operation, input: Tensor, allowed: Tensor | None) -> Tensor | None:
        """A prediction in one operation, or None if it may have to be differentiated."""
        dim, (rows, scalars, link) = self._dim(input), self._learned()
        operands = Operands(input, rows=rows, scalars=scalars, link=link, allowed=allowed)
        if (how := mode_without_derivatives(operands)) is None:
            return None
        if rows is None:  # or else the net knows the class count
            self._with_all_classes(input)
        return row_prediction(operation, operands, self._options(), dim, how)

    def _log_prob(self, input: Tensor, allowed: Tensor | None) -> Tensor:
        """`log_prob`, from differentiable parts."""
        raise NotImplementedError

    def log_prob(self, input: Tensor, *, allowed: Tensor | None = None) -> Tensor:
        """Log-probabilities, in the shape of `input` but with all C classes under "softmax+".

        It takes and raises what `predict` does. Under `torch.no_grad()`, this and `prob` are fused.
        """
        fused = self._fused(LOG_PROB, input, allowed)
        return self._log_prob(input, allowed) if fused is None else fused

    def prob(self, input: Tensor, *, allowed: Tensor | None = None) -> Tensor:
        """Probabilities, in the shape of `log_prob`'s. It takes and raises what `predict` does."""
        inherited = type(self).log_prob is LearnedLoss.log_prob  # or else follow the subclass's
        fused = self._fused(PROB, input, allowed) if inherited else None
        if fused is not None:
            return fused
        return self._rounded_once(lambda x: self.log_prob(x, allowed=allowed).exp(), input)

    def _identity(self) -> dict[str, int]:
        return {"num_classes": self.num_classes}

    def _flags(self) -> list[int]:
        return [int(self._pending)]

    def _set_flags(self, flags: list[float]) -> None:
        (pending,) = flags  # a fraction is the mean of a pending and a started state
        exact = pending in (paper.DONE, paper.ALWAYS)
        self._pending = int(pending) if exact else paper.IF_UNTOUCHED

    def _before_load(self, state_dict: dict[str, Any], prefix: str) -> None:
        super()._before_load(state_dict, prefix)
        if prefix + "scalars" in state_dict:
            self._pending = paper.DONE  # unless `_extra_state`, which is read later, says otherwise
