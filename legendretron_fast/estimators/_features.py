"""Scale features for training, and fold the scaling back into the model afterwards."""

from typing import Any, NamedTuple

import numpy as np
import torch
from scipy import sparse
from sklearn.preprocessing import StandardScaler
from torch import Tensor

from .._train.loop import Linear


class Scaling(NamedTuple):
    """The model is trained on (x − center) / scale."""

    center: np.ndarray
    scale: np.ndarray

    @classmethod
    def of(cls, X: Any, weights: np.ndarray | None, kind: str) -> "Scaling":
        center, scale = np.zeros(X.shape[1]), np.ones(X.shape[1])
        if kind in ("standard", "shared"):
            moments = StandardScaler(with_mean=False)
            # A constant feature's weighted variance can round below 0. It gets scale 1 even so.
            with np.errstate(invalid="ignore"):
                moments.fit(X.astype(np.float64, copy=False), sample_weight=weights)
            center, scale = moments.mean_, moments.scale_
            if kind == "shared":  # one scale, which gives the varying features a mean variance of 1
                varying = moments.var_[np.isclose(moments.var_, scale**2, atol=0)]
                scale = np.full_like(scale, np.sqrt(varying.mean()) if len(varying) else 1)
        elif kind == "max":
            # `abs` would sort the user's indices in place.
            largest = abs(X.copy() if sparse.issparse(X) else X).max(axis=0)
            largest = largest.toarray().ravel() if sparse.issparse(X) else largest
            scale[largest > 0] = largest[largest > 0]
        return cls(center, scale)

    def apply(self, X: Any, dtype: torch.dtype, device: str) -> "Tensor | SparseRows":
        """The scaled rows. Sparse ones are not centred: `linear` sees to that."""
        if sparse.issparse(X):
            return SparseRows(sparse.csr_array(X @ sparse.diags(1 / self.scale)), dtype, device)
        scaled = np.subtract(X, self.center, order="C")
        scaled /= self.scale
        return torch.from_numpy(scaled).to(device, dtype)

    def linear(self, X: Any, outputs: int, dtype: torch.dtype) -> Linear:
        """A fresh model for what `apply` makes of `X`."""
        if sparse.issparse(X) and self.center.any():
            return _CentringLinear(torch.from_numpy(self.center / self.scale).to(dtype), outputs)
        return Linear(X.shape[1], outputs, dtype)

    def fold(self, linear: Linear) -> tuple[np.ndarray, np.ndarray]:
        """Coefficients (outputs, features) and intercepts, for the unscaled features."""
        weight, bias = (p.detach().cpu().double().numpy() for p in (linear.weight, linear.bias))
        coef = weight.T / self.scale
        return coef, bias - coef @ self.center


class SparseRows:
    """A CSR matrix that hands its rows to the training loop as sparse tensors."""

    def __init__(self, matrix: sparse.csr_array, dtype: torch.dtype, device: str) -> None:
        matrix.sum_duplicates()
        self.matrix, self.dtype, self.device = matrix, dtype, device

    def index_select(self, dim: int, rows: Tensor) -> Tensor:
        batch = self.matrix[rows.cpu().numpy()].tocoo()
        return torch.sparse_coo_tensor(
            torch.from_numpy(np.stack([batch.row, batch.col]).astype(np.int64)),
            torch.from_numpy(batch.data).to(self.dtype),
            batch.shape,
            check_invariants=False,
            is_coalesced=True,
        ).to(self.device)


class _CentringLinear(Linear):
    """Subtracts `center` from its input without making it dense."""

    center: Tensor

    def __init__(self, center: Tensor, outputs: int) -> None:
        super().__init__(len(center), outputs, center.dtype)
        self.register_buffer("center", center)

    def forward(self, input: Tensor) -> Tensor:
        return torch.addmm(self.bias - self.center @ self.weight, input, self.weight)
