"""Which models and losses can be put together."""

import inspect
import math
import numbers
from typing import Any

from torch import nn

from .._core.torch_state import is_fsdp_managed
from .._options import holds_fixed_class
from ..modules.base import MulticlassLoss
from ..modules.noisy import NoisyLabelLoss


def transformers_model(model: nn.Module) -> Any:
    """`model`, or the transformers model inside a PEFT model."""
    try:
        import transformers
    except ModuleNotFoundError as error:
        raise ImportError(
            "legendretron_fast.huggingface needs transformers: pip install transformers"
        ) from error

    inner: Any = model
    if not isinstance(inner, transformers.PreTrainedModel) and hasattr(
        type(inner), "get_base_model"
    ):
        inner = inner.get_base_model()
    if not isinstance(inner, transformers.PreTrainedModel):
        raise TypeError(
            "model must be a transformers PreTrainedModel or a PEFT model of one, not yet wrapped "
            f"by DDP or torch.compile; got {type(model).__name__}"
        )
    if is_fsdp_managed(inner):
        raise ValueError("patch the model before fully_shard, so that the loss is sharded with it")
    if "labels" not in inspect.signature(type(inner).forward).parameters:
        raise TypeError(
            f"{type(inner).__name__} takes no labels, so it has no loss to replace. Load a model "
            "with a head, such as AutoModelForCausalLM or AutoModelForSequenceClassification"
        )
    return inner


def is_language_model(model: Any) -> bool:
    masked = any("ForMaskedLM" in kind.__name__ for kind in type(model).__mro__)
    return masked or model.can_generate() or model.get_output_embeddings() is not None


def check_loss(model: Any, loss: MulticlassLoss) -> None:
    if not isinstance(loss, MulticlassLoss):
        raise TypeError(
            "loss must be a multiclass loss module of legendretron_fast, such as "
            f"lf.CrossEntropyLoss(); got {type(loss).__module__}.{type(loss).__name__}"
        )
    if loss.reduction != "mean":
        raise ValueError(
            f"loss must have reduction='mean', got {loss.reduction!r}: the model does the reducing"
        )
    if holds_fixed_class(loss._options()):
        raise ValueError("squash='softmax+' takes C − 1 logits, and the model has one a class")
    if hasattr(loss, "_prepare_head"):
        raise ValueError("a loss whose classes are sharded cannot be patched into a model")

    if is_language_model(model):
        # A few models name something other than their last layer as the output embedding.
        counts = [
            getattr(model.get_output_embeddings(), "out_features", None),
            getattr(model.config.get_text_config(decoder=True), "vocab_size", None),
        ]
    else:
        counts = [model.config.num_labels]
        kind = getattr(model.config, "problem_type", None)
        if counts == [1] or kind not in (None, "single_label_classification"):
            raise ValueError(
                "a classifier must choose one of two or more classes; this one has "
                f"num_labels={counts[0]} and problem_type={kind!r}"
            )
    known, classes = [n for n in counts if n], getattr(loss, "num_classes", None)
    if known and classes is not None and classes not in known:
        raise ValueError(
            f"the loss has num_classes={classes}, but {type(model).__name__} has {known[0]} classes"
        )


def check_new_loss(model: Any, loss: MulticlassLoss) -> None:
    """What is refused for a new patch, though a model that was saved with it is still restored."""
    if isinstance(loss, NoisyLabelLoss) and is_language_model(model):
        raise ValueError(
            f"NoisyLabelLoss is for classifiers, and {type(model).__name__} is a language model. "
            "Many tokens can rightly come next, and the loss would read that entropy as label "
            "noise: in distilgpt2 it cost 0.1 nats a token. Use lf.CrossEntropyLoss()"
        )


def check_classes(loss: MulticlassLoss, classes: int, model_name: str) -> None:
    if (own := getattr(loss, "num_classes", classes)) != classes:
        raise ValueError(
            f"the loss has num_classes={own}, but {model_name} now gives {classes} logits. After "
            "changing the head, patch the model again with a loss of that size"
        )


def check_rate(loss_lr: float) -> None:
    if not (isinstance(loss_lr, numbers.Real) and math.isfinite(loss_lr) and loss_lr >= 0):
        raise ValueError(f"loss_lr must be a finite number of at least 0, got {loss_lr!r}")
