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
    inner,
    matmul,
    row_products,
    safe_sqrt,
    squared_norm,
    total,
    transposed,
)
from gaussjax.linalg.orthogonal import capacitance_root, conditional_root
from gaussjax.linalg.selection import Rows
from gaussjax.linalg.triangular import invert_lower, solve_lower
from gaussjax.linalg.updates import root_of_sum
from gaussjax.structures.factor import Expansion, Factor


class LowRankFactor(Factor):
    """A block triangular root: D^1/2 (I + V (I + G)^-1 V^T) on plain rows, then M on sharp ones.

    Tall arrays are held transposed, marked by `_t`, so that arithmetic runs along their long axis.
    """

    def __init__(self, diag: Vector, factor: Matrix):
        factor_t = transposed(factor)
        self._sharp = sharp = Rows(squared_norm(factor_t.mT) / diag, min(factor.shape[-2:]))
        self._plain_diag = jnp.where(sharp.mask, 1, diag)
        self._weights_t = jnp.where(sharp.mask, 0, 1 / jnp.sqrt(self._plain_diag))[..., None, :]
        self._v_t = self._weights_t * factor_t
        self._g = capacitance_root(self._v_t)
        self._b = solve_lower(self._g, sharp.take(factor).mT).mT
        self._sharp_diag = sharp.take(diag[..., None])[..., 0]
        self._m = root_of_sum(self._sharp_diag, self._b)

    def _project(self, columns_t: Matrix) -> Matrix:
        """V^T X."""
        return row_products(self._v_t, columns_t)

    def _spread(self, latent: Matrix) -> Matrix:
        """(V Z)^T."""
        return matmul(latent.mT, self._v_t)

    def _innovations(self, columns: Matrix) -> tuple[Matrix, Matrix, Matrix]:
        """The weighted plain rows y^T, G^-1 V^T y, and the whitened surprise in the sharp rows."""
        return self._innovations_of(transposed(columns), self._sharp.take(columns))

    def _innovations_of(self, columns_t: Matrix, sharp: Matrix) -> tuple[Matrix, Matrix, Matrix]:
        weighted_t = self._weights_t * columns_t
        scores = solve_lower(self._g, self._project(weighted_t))
        return weighted_t, scores, solve_lower(self._m, sharp - matmul(self._b, scores))

    def _regress(self, columns: Matrix) -> tuple[Matrix, Matrix, Matrix]:
        """y^T, E[z given x], and the sharp rows of A^-1 x."""
        weighted_t, scores, surprise = self._innovations(columns)
        solved = solve_lower(self._m, surprise, transpose=True)
        latent = solve_lower(self._g, scores + matmul(self._b.mT, solved), transpose=True)
        return weighted_t, latent, solved

    def latent(self, x: Vector) -> tuple[Vector, Square]:
        """The mean of z given x, and a root of its covariance."""
        noise = diagonal_matrix(safe_sqrt(self._sharp_diag))
        rest = conditional_root(beside(self._b, noise), eye_like(self._g)).rest
        return self._regress(x[..., None])[1][..., 0], solve_lower(self._g, rest, transpose=True)

    def apply(self, columns: Matrix, transpose: bool = False) -> Matrix:
        b, shifted, sharp = self._b, self._g + eye_like(self._g), self._sharp.take(columns)
        stddev, columns_t = jnp.sqrt(self._plain_diag)[..., None, :], transposed(columns)
        if transpose:
            scaled_t = stddev * columns_t
            scores = self._project(scaled_t) + matmul(shifted, matmul(b.mT, sharp))
            plain_t = scaled_t + self._spread(solve_lower(shifted, scores, transpose=True))
            return self._sharp.put(matmul(self._m.mT, sharp), plain_t.mT)
        scores = solve_lower(shifted, self._project(columns_t))
        sharp = matmul(b, matmul(shifted.mT, scores)) + matmul(self._m, sharp)
        return self._sharp.put(sharp, (stddev * (columns_t + self._spread(scores))).mT)

    def solve(self, columns: Matrix, transpose: bool = False) -> Matrix:
        shifted = self._g + eye_like(self._g)
        if transpose:
            columns_t = transposed(columns)
            sharp = solve_lower(self._m, self._sharp.take(columns), transpose=True)
            scores = solve_lower(shifted, self._project(columns_t)) + matmul(self._b.mT, sharp)
            plain_t = columns_t - self._spread(solve_lower(self._g, scores, transpose=True))
            return self._sharp.put(sharp, (self._weights_t * plain_t).mT)
        weighted_t, scores, surprise = self._innovations(columns)
        plain_t = weighted_t - self._spread(solve_lower(shifted, scores, transpose=True))
        return self._sharp.put(surprise, plain_t.mT)

    def inverse_multiply(self, columns: Matrix) -> Matrix:
        weighted_t, latent, sharp = self._regress(columns)
        return self._sharp.put(sharp, (self._weights_t * (weighted_t - self._spread(latent))).mT)

    def trace_of_difference(self, a: Matrix, b: Matrix) -> Scalar:
        pairs = [(transposed(a), transposed(b)), (self._sharp.take(a), self._sharp.take(b))]
        difference = self._innovations_of(*(a - b for a, b in pairs))
        both = self._innovations_of(*(a + b for a, b in pairs))
        weighted, scores, surprise = map(inner, difference, both)
        return weighted - scores + surprise

    def inverse_quadratic(self, x: Vector) -> Scalar:
        # As a minimum over z, this sum of squares feels only the square of the error in z.
        weighted_t, scores, surprise = self._innovations(x[..., None])
        latent = solve_lower(self._g, scores, transpose=True)
        residual = (weighted_t - self._spread(latent))[..., 0, :]
        return squared_norm(residual) + inner(latent, latent) + inner(surprise, surprise)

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
        leverage = total((self._spread(gram(g) - gram(explained)) * self._v_t).mT)
        plain = self._weights_t.mT**2 * (1 - leverage[..., None])
        return self._sharp.put(squared_norm(m)[..., None], plain)[..., 0]

    def inverse_expansion(self) -> Expansion:
        g, m, explained = self._inverse_roots()
        plus, minus = ((self._weights_t * self._spread(each)).mT for each in (-explained, g))
        return Expansion(self._weights_t[..., 0, :] ** 2, self._sharp.put(m, plus), minus)
