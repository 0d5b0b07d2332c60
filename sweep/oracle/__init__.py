"""The public API again, as dense textbook formulas on float64 jets. It imports no JAX.

A result is NaN where there is no answer, and carries the natural scale of its rounding.
"""

from sweep.oracle import linalg
from sweep.oracle.chains import StateSpaceModel
from sweep.oracle.gaussians import LinearGaussian, MomentGaussian, NaturalGaussian
from sweep.oracle.matrices import (
    BlockDiagonal,
    Cholesky,
    Dense,
    Diagonal,
    Isotropic,
    Kronecker,
    LowRank,
    Matrix,
)

__all__ = [
    "BlockDiagonal",
    "Cholesky",
    "Dense",
    "Diagonal",
    "Isotropic",
    "Kronecker",
    "LinearGaussian",
    "LowRank",
    "Matrix",
    "MomentGaussian",
    "NaturalGaussian",
    "StateSpaceModel",
    "linalg",
]
