"""Least squares by QR, with one factorisation for every right-hand side that shares a design."""

from typing import NamedTuple

from gaussjax.linalg.arrays import Scalar, Square, Vector, matvec, squared_norm
from gaussjax.linalg.orthogonal import decompose, overlaps
from gaussjax.linalg.product import Matrix
from gaussjax.linalg.triangular import solve_lower


class Solution(NamedTuple):
    """The x that minimises |A x - b|^2, that minimum, and L with L L^T = A^T A."""

    x: Vector
    squared_residual: Scalar
    lower: Square


class LeastSquares:
    """A design A of full column rank, factorised as A^T = L Q."""

    def __init__(self, design: Matrix):
        self.lower, self._basis = decompose(design.mT, regular=design.shape[-1])
        self._overlaps = overlaps(self._basis)

    def _project(self, targets: Vector) -> tuple[Matrix, Vector]:
        scores = solve_lower(self._overlaps, matvec(self._basis, targets)[..., None])
        return scores, targets - matvec(self._basis.mT, scores[..., 0])

    def correction(self, residual: Vector) -> Vector:
        """The change in x that fits a `residual`."""
        return solve_lower(self.lower, self._project(residual)[0], transpose=True)[..., 0]

    def solve(self, targets: Vector) -> Solution:
        """In two rounds, as the first residual holds rounding of the size of the targets."""
        first, residual = self._project(targets)
        second, residual = self._project(residual)
        x = solve_lower(self.lower, first + second, transpose=True)[..., 0]
        return Solution(x, squared_norm(residual), self.lower)


def least_squares(design: Matrix, targets: Vector) -> Solution:
    """Solves for a design of full column rank."""
    return LeastSquares(design).solve(targets)
