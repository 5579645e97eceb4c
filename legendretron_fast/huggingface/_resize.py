"""`resize_token_embeddings`, which the loss follows."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils.parametrize import is_parametrized

from ..modules.noisy import NoisyLabelLoss
from ._stored import NAME


def resize_token_embeddings(model: Any, *args: Any, **kwargs: Any) -> Any:
    loss, before = getattr(model, NAME).loss, _vocabulary(model)
    classes = getattr(loss, "num_classes", None if loss.weight is None else len(loss.weight))
    # A classifier's classes are not its tokens.
    follows = classes == before and model.get_output_embeddings() is not None
    if follows and (isinstance(loss, NoisyLabelLoss) or is_parametrized(loss, "rows")):
        raise ValueError(
            f"this {type(loss).__name__} cannot be resized: patch the model with "
            "lf.CrossEntropyLoss(), resize it, and then patch it with a loss of the new size"
        )
    embeddings = type(model).resize_token_embeddings(model, *args, **kwargs)
    if follows and _vocabulary(model) != before:
        _resize(loss, _vocabulary(model))
    return embeddings


def _vocabulary(model: Any) -> int:
    return model.config.get_text_config(decoder=True).vocab_size


@torch.no_grad()
def _resize(loss: Any, classes: int) -> None:
    """The canonical link needs no change, since it holds its weights times the class count."""
    if loss.weight is not None:
        loss.weight = _resized(loss.weight, classes)
    if (rows := loss._learned()[0]) is not None:
        # The net centres its rows, so a column of their means leaves the old classes' scores alone.
        loss.rows = nn.Parameter(_resized(rows, classes), rows.requires_grad)
    if hasattr(loss, "num_classes"):
        loss.num_classes = classes
    loss._renewed()


def _resized(tensor: Tensor, classes: int) -> Tensor:
    new = max(classes - tensor.shape[-1], 0)
    means = tensor.mean(-1, keepdim=True).expand(*tensor.shape[:-1], new)
    return torch.cat([tensor[..., :classes], means], -1)
