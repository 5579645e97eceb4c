"""Train a transformers model, and predict with it, through one of this package's losses."""

import os
from typing import Any, TypeVar

from torch import nn

from ..modules.base import MulticlassLoss
from . import _checks, _forward, _stored
from ._holder import Holder, offloaded_to
from ._stored import NAME

__all__ = ["parameter_groups", "patch", "restore"]

_Model = TypeVar("_Model", bound=nn.Module)


def patch(model: _Model, loss: MulticlassLoss) -> _Model:
    """Put `loss` in place of the model's cross-entropy, and return the same model.

    The loss becomes the submodule `model.legendretron.loss`, so it is trained, moved and saved
    with the model. The softmax of the output's `logits` becomes the loss's probabilities. A
    language model in training mode that is given labels never builds its logits, and returns None
    for them.

    Args:
        model: a transformers language model or classifier, or a PEFT model of one. Patch it
            before DDP, FSDP2 or `torch.compile` wraps it. A second patch replaces the first.
        loss: any multiclass loss of this package, but no `NoisyLabelLoss` for a language model.

    Returns:
        `model`, whose inputs and outputs keep their shapes.

    Raises:
        TypeError: `model` is not such a model or takes no labels, or `loss` is not of this package.
        ValueError: the model is for regression or many labels, or `loss` has another number of
            classes, a `reduction` other than "mean", "softmax+" or sharded classes, or is a
            `NoisyLabelLoss` for a language model.

    Example:
        >>> from transformers import GPT2Config, GPT2LMHeadModel
        >>> model = GPT2LMHeadModel(GPT2Config(n_embd=8, n_layer=1, n_head=1))
        >>> model = lf.huggingface.patch(model, lf.CanonicalLinkLoss(model.config.vocab_size))
        >>> tokens = torch.randint(model.config.vocab_size, (2, 6))
        >>> model(tokens, labels=tokens).loss.backward()
        >>> model(tokens).logits.shape
        torch.Size([2, 6, 50257])
    """
    _checks.check_new_loss(_checks.transformers_model(model), loss)
    return _attach(model, loss)


def _attach(model: _Model, loss: MulticlassLoss) -> _Model:
    inner = _checks.transformers_model(model)
    _checks.check_loss(inner, loss)
    try:
        from ._peft import PeftHolder
    except ImportError:
        holder = Holder(loss, inner)
    else:
        holder = PeftHolder(loss, inner)
    head = inner.get_output_embeddings()
    modules = [*inner.modules(), *(() if head is None else head.modules())]
    last, weight = [(m, p) for m in modules for p in m.parameters(recurse=False)][-1]
    device = offloaded_to(last) or weight.device
    if device.type != "meta":
        holder.to(device)
    _forward.install(inner)
    inner.add_module(NAME, holder.train(inner.training))
    return model


def restore(model: _Model, folder: str | os.PathLike[str]) -> _Model:
    """Patch a model that was loaded from `folder` with the loss saved there.

    Args:
        model: as in `patch`. To restore a loss of a class of your own, first `patch` with one.
        folder: what `save_pretrained` wrote for a patched model or its PEFT adapter, or a
            checkpoint of `Trainer`.

    Returns:
        `model`.

    Raises:
        FileNotFoundError: `folder` is no folder, or holds no safetensors weights.
        ValueError: the weights hold no loss, a damaged one, or one of a later release. The other
            errors are those of `patch`.

    Example:
        >>> from transformers import GPT2Config, GPT2LMHeadModel
        >>> model = GPT2LMHeadModel(GPT2Config(n_embd=8, n_layer=1, n_head=1))
        >>> lf.huggingface.patch(model, lf.EntmaxLoss(1.25)).save_pretrained("tuned")
        >>> model = lf.huggingface.restore(GPT2LMHeadModel.from_pretrained("tuned"), "tuned")
        >>> model.legendretron.loss
        EntmaxLoss(alpha=1.25)
    """
    holder = getattr(_checks.transformers_model(model), NAME, None)
    return _attach(model, _stored.read(folder, None if holder is None else holder.loss))


def parameter_groups(model: nn.Module, loss_lr: float) -> list[dict[str, Any]]:
    """A patched model's parameters for an optimiser, with a learning rate of the loss's own.

    As in `Trainer`, the optimiser's weight decay reaches the model's matrices, and not its biases
    and norms. Nor does it reach the loss.

    Args:
        model: a patched model, or a module that holds one.
        loss_lr: the loss's learning rate.

    Returns:
        Up to three groups, which are the matrices, the model's other parameters and the loss's.

    Raises:
        ValueError: the model is not patched, or `loss_lr` is negative or not finite.

    Example:
        >>> from transformers import GPT2Config, GPT2LMHeadModel
        >>> model = GPT2LMHeadModel(GPT2Config(n_embd=8, n_layer=1, n_head=1))
        >>> model = lf.huggingface.patch(model, lf.CanonicalLinkLoss(model.config.vocab_size))
        >>> optimizer = torch.optim.AdamW(lf.huggingface.parameter_groups(model, 0.01), lr=5e-5)
        >>> [group["lr"] for group in optimizer.param_groups]
        [5e-05, 5e-05, 0.01]
    """
    holders = [module for module in model.modules() if isinstance(module, Holder)]
    if not holders:
        raise ValueError("the model has no loss yet: call patch(model, loss) first")
    _checks.check_rate(loss_lr)
    of_loss = {p for holder in holders for p in holder.parameters()}
    learning = [p for p in model.parameters() if p.requires_grad]
    rest = [p for p in learning if p not in of_loss]
    groups: list[dict[str, Any]] = [
        {"params": [p for p in rest if p.dim() > 1]},
        {"params": [p for p in rest if p.dim() <= 1], "weight_decay": 0.0},
        {"params": [p for p in learning if p in of_loss], "lr": loss_lr, "weight_decay": 0.0},
    ]
    return [group for group in groups if group["params"]]
