"""Margin and ranking losses: multiclass hinges, comparisons and AUC."""

from .hinge import (
    CrammerSingerLoss,
    LeeLinWahbaLoss,
    WestonWatkinsLoss,
    crammer_singer_loss,
    lee_lin_wahba_loss,
    weston_watkins_loss,
)

__all__ = [
    "CrammerSingerLoss",
    "LeeLinWahbaLoss",
    "WestonWatkinsLoss",
    "crammer_singer_loss",
    "lee_lin_wahba_loss",
    "weston_watkins_loss",
]
