"""Plain, differentiable PyTorch twins of the kernels, for checking them and for comparing speed.

`loss` takes the arguments of `autograd.FusedLoss.apply`. Any module or functional form runs on
this code when it is given `backend="reference"`.
"""

from .canonical import canonical_log_prob
from .fenchel_young import FenchelYoungLoss
from .gev import gev_canonical_loss, gev_likelihood_loss, gev_loss
from .net import monotone_net
from .pipeline import loss
from .potential import potential_net
from .softmax import log_softmax_plus, softmax_plus
from .sparse import entmax

__all__ = [
    "FenchelYoungLoss",
    "canonical_log_prob",
    "entmax",
    "gev_canonical_loss",
    "gev_likelihood_loss",
    "gev_loss",
    "log_softmax_plus",
    "loss",
    "monotone_net",
    "potential_net",
    "softmax_plus",
]
