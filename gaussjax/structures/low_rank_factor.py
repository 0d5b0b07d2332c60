"""A square root of diag(d) + U U^T that stays accurate when entries of d are tiny or zero.

Read the matrix as the covariance of x = U z + noise. Woodbury's identity divides by the noise, and
cancels on rows that have almost none. A well-conditioned matrix has at most r such rows. So the r
*sharp* rows with the largest |U_i|^2 / d_i are set aside, and Woodbury serves the *plain* ones:

    V = D^-1/2 U on plain rows,  G G^T = I + V^T V     precision of z given the plain rows
    B = U G^-T on sharp rows,    M M^T = D + B B^T     covariance of the sharp rows given them
"""

import jax.numpy as jnp

from gaussjax.linalg.arrays import (
    Matrix,
    Scalar,
    Square,
    Vector,
    beside,
    diagonal,
    diagonal_matrix,
    eye_like,
    gram,
    matmul,
    safe_sqrt,
    squared_norm,
    total,
)
from gaussjax.linalg.orthogonal import capacitance_root, conditional_root, root_of_sum
from gaussjax.linalg.selection import Rows
from gaussjax.linalg.triangular import invert_lower, solve_lower
from gaussjax.structures.factor import Expansion, Factor


class LowRankFactor(Factor):
    """A block triangular root: D^1/2 (I + V (I + G)^-1 V^T) on plain rows, then M on sharp ones."""

    def __init__(self, diag: Vector, factor: Matrix):
        self._sharp = sharp = Rows(squared_norm(factor) / diag, min(factor.shape[-2:]))
        self._plain_diag = jnp.where(sharp.mask, 1, diag)
        self._weights = jnp.where(sharp.mask, 0, 1 / jnp.sqrt(self._plain_diag))[..., None]
        self._v = self._weights * factor
        self._g = capacitance_root(self._v.mT)
        self._b = solve_lower(self._g, sharp.take(factor).mT).mT
        self._sharp_diag = sharp.take(diag[..., None])[..., 0]
        self._m = root_of_sum(self._sharp_diag, self._b)

    def _innovations(self, columns: Matrix) -> tuple[Matrix, Matrix, Matrix]:
        """The weighted plain rows y, G^-1 V^T y, and the whitened surprise in the sharp rows."""
        weighted = self._weights * columns
        scores = solve_lower(self._g, matmul(self._v.mT, weighted))
        surprise = self._sharp.take(columns) - matmul(self._b, scores)
        return weighted, scores, solve_lower(self._m, surprise)

    def _regress(self, columns: Matrix) -> tuple[Matrix, Matrix]:
        """E[z given x], and the sharp rows of A^-1 x."""
        _, scores, surprise = self._innovations(columns)
        solved = solve_lower(self._m, surprise, transpose=True)
        return solve_lower(self._g, scores + matmul(self._b.mT, solved), transpose=True), solved

    def latent(self, x: Vector) -> tuple[Vector, Square]:
        """The mean of z given x, and a root of its covariance."""
        noise = diagonal_matrix(safe_sqrt(self._sharp_diag))
        rest = conditional_root(beside(self._b, noise), eye_like(self._g)).rest
        return self._regress(x[..., None])[0][..., 0], solve_lower(self._g, rest, transpose=True)

    def apply(self, columns: Matrix, transpose: bool = False) -> Matrix:
        v, b, shifted = self._v, self._b, self._g + eye_like(self._g)
        stddev, sharp = jnp.sqrt(self._plain_diag)[..., None], self._sharp.take(columns)
        if transpose:
            scaled = stddev * columns
            scores = solve_lower(
                shifted, matmul(v.mT, scaled) + matmul(shifted, matmul(b.mT, sharp)), True
            )
            return self._sharp.put(matmul(self._m.mT, sharp), scaled + matmul(v, scores))
        scores = solve_lower(shifted, matmul(v.mT, columns))
        sharp = matmul(b, matmul(shifted.mT, scores)) + matmul(self._m, sharp)
        return self._sharp.put(sharp, stddev * (columns + matmul(v, scores)))

    def solve(self, columns: Matrix, transpose: bool = False) -> Matrix:
        v, shifted = self._v, self._g + eye_like(self._g)
        if transpose:
            sharp = solve_lower(self._m, self._sharp.take(columns), transpose=True)
            scores = solve_lower(shifted, matmul(v.mT, columns)) + matmul(self._b.mT, sharp)
            plain = columns - matmul(v, solve_lower(self._g, scores, transpose=True))
            return self._sharp.put(sharp, self._weights * plain)
        weighted, scores, surprise = self._innovations(columns)
        plain = weighted - matmul(v, solve_lower(shifted, scores, transpose=True))
        return self._sharp.put(surprise, plain)

    def inverse_multiply(self, columns: Matrix) -> Matrix:
        latent, sharp = self._regress(columns)
        residual = self._weights * columns - matmul(self._v, latent)
        return self._sharp.put(sharp, self._weights * residual)

    def inverse_quadratic(self, x: Vector) -> Scalar:
        # As a minimum over z, this sum of squares feels only the square of the error in z.
        weighted, scores, surprise = self._innovations(x[..., None])
        latent = solve_lower(self._g, scores, transpose=True)
        parts = weighted - matmul(self._v, latent), latent, surprise
        first, second, third = (squared_norm(part[..., 0]) for part in parts)
        return first + second + third

    def _sharp_pivots(self) -> Vector:
        # If U is wider than tall there are no plain rows, and G is the identity.
        return (diagonal(self._m) * diagonal(self._g)[..., : self._m.shape[-1]]) ** 2

    def pivots(self) -> Vector:
        return self._sharp.put(self._sharp_pivots()[..., None], self._plain_diag[..., None])[..., 0]

    def logdet(self) -> Scalar:
        return total(jnp.log(self._plain_diag)) + total(jnp.log(self._sharp_pivots()))

    def _inverse_roots(self) -> tuple[Square, Square, Matrix]:
        """G^-T, M^-T, and G^-T B^T M^-T."""
        g, m = invert_lower(self._g).mT, invert_lower(self._m).mT
        return g, m, matmul(g, matmul(self._b.mT, m))

    def inverse_diagonal(self) -> Vector:
        g, m, explained = self._inverse_roots()
        leverage = total(matmul(self._v, gram(g) - gram(explained)) * self._v)
        plain = self._weights**2 * (1 - leverage[..., None])
        return self._sharp.put(squared_norm(m)[..., None], plain)[..., 0]

    def inverse_expansion(self) -> Expansion:
        g, m, explained = self._inverse_roots()
        scaled = self._weights * self._v
        plus = self._sharp.put(m, -matmul(scaled, explained))
        return Expansion(self._weights[..., 0] ** 2, plus, matmul(scaled, g))
