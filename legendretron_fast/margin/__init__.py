"""Margin and ranking losses: multiclass hinges, comparisons and AUC."""

from .auc_margin import AUCMarginLoss
from .comparison import ComparisonLoss
from .decode import ordered_partition_loss, predict_or_abstain, predict_ordered_partition
from .federated import CODASCA, CODAPlus
from .hinge import (
    CrammerSingerLoss,
    LeeLinWahbaLoss,
    WestonWatkinsLoss,
    crammer_singer_loss,
    lee_lin_wahba_loss,
    weston_watkins_loss,
)
from .pairwise import PairwiseAUCLoss, pairwise_auc_loss
from .pesg import PESG

__all__ = [
    "CODASCA",
    "PESG",
    "AUCMarginLoss",
    "CODAPlus",
    "ComparisonLoss",
    "CrammerSingerLoss",
    "LeeLinWahbaLoss",
    "PairwiseAUCLoss",
    "WestonWatkinsLoss",
    "crammer_singer_loss",
    "lee_lin_wahba_loss",
    "ordered_partition_loss",
    "pairwise_auc_loss",
    "predict_or_abstain",
    "predict_ordered_partition",
    "weston_watkins_loss",
]
