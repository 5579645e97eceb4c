"""The exactly canonical learned link."""

from typing import Any

import torch
from torch import Tensor

from .._core.allowed import rule_out
from .._core.shapes import check_classes
from .._ops.operations import SQUASH
from .._options import Operands, Options, accumulator
from ..functional._rows import row_map
from ..functional.learned import canonical_link_loss
from ..reference import pipeline
from .base import Learned
from .learned import LearnedLoss


class CanonicalLinkLoss(LearnedLoss):
    """A learned link that is the gradient of a convex function, and its loss.

    p_i = φ(z_i − τ), where φ(t) = Σ_k w_k exp(s_k t) and τ makes the probabilities sum to 1. The
    last term is fixed at w = s = 1 and the other rates stay in (0, 1), so the link cannot rescale
    the logits. The slow terms learn a floor under every class, which absorbs label noise.

    Args:
        num_classes: the number of classes, C.
        terms: terms in φ, from 1 (softmax) to 8.
        objective: "likelihood" is −log p_y. "fenchel_young" is convex in the logits, with gradient
            p − y. Under it the link's parameters still take the likelihood's gradient, since
            minimising a Fenchel-Young loss over its own entropy collapses the entropy.
        z_loss: adds `z_loss * τ ** 2`.
        weight, ignore_index, reduction, label_smoothing, softcap, class_dim, backend: as in
            `CrossEntropyLoss`.
        device, dtype: of the parameters and of `weight`.

    Shape:
        input, target, output: as in `CrossEntropyLoss`.

    Raises:
        ValueError: `num_classes` is not from 2 to 2²⁴, `terms` or `objective` is not as above, or
            `input` has another number of classes. The other errors are those of `CrossEntropyLoss`.

    Example:
        >>> criterion = lf.CanonicalLinkLoss(5)
        >>> logits, labels = torch.randn(8, 5, requires_grad=True), torch.randint(5, (8,))
        >>> criterion(logits, labels).backward()
        >>> torch.allclose(criterion.prob(logits), criterion.log_prob(logits).exp())
        True
        >>> criterion.clean_prob(logits).shape, criterion.floor_share(logits).shape
        (torch.Size([8, 5]), torch.Size([8]))
        >>> weights, rates = criterion.link_terms()
        >>> rates.detach()
        tensor([0.0300, 0.3000, 1.0000])
        >>> criterion.link_curve(torch.linspace(-10, 0, 50)).shape
        torch.Size([50])
        >>> carried = lf.CanonicalLinkLoss.from_link(criterion, 26, freeze=True)
    """

    def __init__(
        self,
        num_classes: int,
        *,
        terms: int = 3,
        objective: str = "likelihood",
        weight: Tensor | None = None,
        ignore_index: int = -100,
        reduction: str = "mean",
        label_smoothing: float = 0.0,
        z_loss: float = 0.0,
        softcap: float | None = None,
        class_dim: int = 1,
        backend: str = "auto",
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__(
            weight, ignore_index, reduction, label_smoothing, z_loss, softcap, backend, class_dim
        )
        self.terms = terms
        self.objective = objective
        self._set_up(num_classes, terms, device, dtype)
        self._validate()
        self.reset_parameters()

    @classmethod
    def from_link(
        cls, source: LearnedLoss, num_classes: int, *, freeze: bool = False, **options: Any
    ) -> "CanonicalLinkLoss":
        """A loss for `num_classes` classes that starts from a copy of the link of `source`.

        The rates are kept, and the weights scaled by the ratio of the class counts, so that the
        floor holds about the same share of the probability.

        Args:
            source: a `CanonicalLinkLoss`, or a `LegendreTronLoss` with `squash="canonical"`, whose
                net belongs to its classes and is left behind.
            num_classes: of the new loss.
            freeze: whether the link stays as it is.
            options: the constructor's, apart from `terms`. `objective`, `device` and `dtype` are
                by default the source's.

        Returns:
            The new loss.

        Raises:
            TypeError: `source` is neither of those classes.
            ValueError: `source` has no canonical link, or `terms` is given and is not its own.
        """
        if not isinstance(source, LearnedLoss):
            raise TypeError(
                "source must be a CanonicalLinkLoss, or a LegendreTronLoss with "
                f"squash='canonical'; got {type(source).__name__}"
            )
        link: Any = source._required_link().detach()
        link = link.full_tensor() if hasattr(link, "full_tensor") else link
        terms = link.shape[1] + 1
        if (asked := options.pop("terms", terms)) != terms:
            raise ValueError(f"the source's link has {terms} terms, got terms={asked}")
        defaults = {"objective": source.objective, "device": link.device, "dtype": link.dtype}
        loss = cls(num_classes, terms=terms, **defaults | options)
        with torch.no_grad():
            loss._required_link().copy_(link)  # it holds log(C · w), and so needs no scaling
        return loss.requires_grad_(not freeze)

    def reset_parameters(self) -> None:
        """Put the link back to its start, as is needed after `to_empty`."""
        self._reset_link()
        self._renewed()

    def forward(self, input: Tensor, target: Tensor) -> Tensor:
        check_classes(input, self.class_dim, self.num_classes)
        return canonical_link_loss(
            input,
            target,
            raw_link=self.link,
            objective=self.objective,
            weight=self.weight,
            ignore_index=self.ignore_index,
            reduction=self.reduction,
            label_smoothing=self.label_smoothing,
            z_loss=self.z_loss,
            softcap=self.softcap,
            class_dim=self.class_dim,
            backend=self.backend,
        )

    def _options(self) -> Options:
        return self._options_of("canonical", objective=self.objective, pinned=True)

    def _learned(self) -> Learned:
        return None, None, self.link

    def _scores(self, input: Tensor) -> Tensor:
        return self._with_all_classes(input)

    def _link_input(self, input: Tensor) -> Tensor:
        logits = self._scores(input).to(accumulator(input.dtype))
        return pipeline.net(logits, None, None, self._options())

    def _log_prob(self, input: Tensor, allowed: Tensor | None) -> Tensor:
        scores = rule_out(self._scores(input), allowed, self.class_dim)
        return row_map(SQUASH, Operands(scores, link=self.link), self._options(), self._dim(input))

    def clean_prob(self, input: Tensor, *, allowed: Tensor | None = None) -> Tensor:
        """The probabilities of the true class, in the shape of `input`.

        `prob` describes the label, noise and all. This leaves out the slow terms, which hold the
        noise, and so is the softmax of the logits after the softcap.

        It takes and raises what `predict` does.
        """

        def softmax(input: Tensor) -> Tensor:
            z = rule_out(self._link_input(input), allowed, self.class_dim)
            return z.softmax(self._dim(z))

        return self._rounded_once(softmax, input)

    def extra_repr(self) -> str:
        return self._describe("num_classes", "terms", "objective")
