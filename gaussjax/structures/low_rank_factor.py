"""A square root of diag(d) + U U^T that stays accurate when entries of d are tiny or zero.

Read the matrix as the covariance of x = U z + noise. Woodbury's identity divides by the noise, and
cancels on rows that have almost none. A well-conditioned matrix has at most r such rows. So the r
*sharp* rows with the largest |U_i|^2 / d_i are set aside, and Woodbury serves the *plain* ones:

    V = D^-1/2 U on plain rows,  G G^T = I + V^T V     precision of z given the plain rows
    B = U G^-T on sharp rows,    M M^T = D + B B^T     covariance of the sharp rows given them
"""

import math
from typing import NamedTuple

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool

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
from gaussjax.linalg.memory import computed_once
from gaussjax.linalg.orthogonal import conditional_root
from gaussjax.linalg.primitive import shortcut, with_batch_of
from gaussjax.linalg.remainder import Remainder
from gaussjax.linalg.selection import Rows, longest_rows, pivot_rows
from gaussjax.linalg.sums import capacitance_root, root_of_sum
from gaussjax.linalg.triangular import invert_lower, solve_lower
from gaussjax.structures.factor import Expansion, Factor

# A plain row's variance is its noise's less a share, the leverage, which magnifies rounding by
# 1 / (1 - share). Beyond this share it is computed as a sum of squares.
_MOST_LEVERAGE = 31 / 32

Pair = tuple[Matrix, Matrix]


class _Fit(NamedTuple):
    """Columns x as U c plus a residual, and what the residual still says of z."""

    start: Matrix  # c
    residual_t: Matrix  # D^-1/2 (x - U c) on plain rows
    scores: Matrix  # G^T (E[z given the plain rows] - c)
    surprise: Matrix  # the whitened error in predicting the sharp rows from the plain ones


class LowRankFactor(Factor):
    """A block triangular root: D^1/2 (I + V (I + G)^-1 V^T) on plain rows, then M on sharp ones.

    Tall arrays are held transposed, marked by `_t`, so that arithmetic runs along their long axis.
    """

    def __init__(self, diag: Vector, factor: Matrix, pivoted: bool = False):
        self._diag, self._factor, self._is_pivoted = diag, factor, pivoted
        factor_t = transposed(factor)
        self._sharp = sharp = (pivot_rows if pivoted else longest_rows)(factor_t, diag)
        self._plain_diag = jnp.where(sharp.mask, 1, diag)
        self._weights_t = jnp.where(sharp.mask, 0, 1 / jnp.sqrt(self._plain_diag))[..., None, :]
        self._v_t = self._weights_t * factor_t
        self._g = capacitance_root(self._v_t)
        self._sharp_factor = sharp.take(factor)
        self._b = solve_lower(self._g, self._sharp_factor.mT).mT
        self._sharp_diag = sharp.take(diag[..., None])[..., 0]
        self._m = root_of_sum(self._sharp_diag, self._b)

    def _project(self, columns_t: Matrix) -> Matrix:
        """V^T X."""
        return row_products(self._v_t, columns_t)

    def _spread(self, latent: Matrix) -> Matrix:
        """(V Z)^T."""
        return matmul(latent.mT, self._v_t)

    def _fit_from(self, start: Matrix, residual_t: Matrix, scores: Matrix, sharp: Matrix) -> _Fit:
        return _Fit(
            start, residual_t, scores, solve_lower(self._m, sharp - matmul(self._b, scores))
        )

    def _rough_fit(self, weighted_t: Matrix, sharp: Matrix, offset: Matrix | float = 0.0) -> _Fit:
        """From c = 0. It holds rounding of the size of x along U, where A^-1 is small."""
        scores = solve_lower(self._g, self._project(weighted_t) - offset)
        return self._fit_from(jnp.zeros_like(scores), weighted_t, scores, sharp)

    def _step(self, fit: _Fit) -> tuple[Matrix, Matrix]:
        """E[z given x] - c, and the sharp rows of A^-1 x."""
        solved = solve_lower(self._m, fit.surprise, transpose=True)
        return solve_lower(self._g, fit.scores + matmul(self._b.mT, solved), transpose=True), solved

    def _fit(self, columns: Matrix, offset: Matrix | float = 0.0, alike: bool = False) -> _Fit:
        """From the c of a rough fit, if z has mean -`offset`. Any c will do, so it has no tangent.

        Columns that may later be subtracted must be `alike` in the rounding that G^-1 magnifies.
        """
        weighted_t, sharp = self._weights_t * transposed(columns), self._sharp.take(columns)
        start = lax.stop_gradient(self._step(self._rough_fit(weighted_t, sharp, offset))[0])
        residual_t = computed_once(weighted_t - self._spread(start))
        if alike:
            basis = computed_once(solve_lower(self._g, self._v_t))
            scores = row_products(basis, residual_t) - solve_lower(self._g, start + offset)
        else:
            scores = solve_lower(self._g, self._project(residual_t) - (start + offset))
        return self._fit_from(start, residual_t, scores, sharp - matmul(self._sharp_factor, start))

    def _regress(self, columns: Matrix) -> Pair:
        """y = A^-1 x and z = E[z given x], which solve D y + U z = x and U^T y - z = 0.

        Their tangents solve the same equations, and so get the same two rounds.
        """

        def multiply(unknowns: Pair) -> Pair:
            y, z = unknowns
            x = self._diag[..., None] * y + matmul(self._factor, z)
            return x, matmul(self._factor.mT, y) - z

        def solve(_: object, sides: Pair) -> Pair:
            fit = self._fit(*sides)
            step, sharp = self._step(fit)
            plain_t = self._weights_t * (fit.residual_t - self._spread(step))
            return self._sharp.put(sharp, plain_t.mT), fit.start + step

        columns = with_batch_of(columns, self._v_t)
        # JAX's rule for the derivative fails if only one of the two sides has a tangent.
        first = columns[..., :1, :].sum(-2, keepdims=True)
        zeros = jnp.zeros((self._g.shape[-1], 1), columns.dtype) * first
        sides = columns, zeros
        return lax.custom_linear_solve(multiply, sides, solve, symmetric=True)

    def latent(self, x: Vector) -> tuple[Vector, Square]:
        """The mean of z given x, and a root of its covariance."""
        noise = diagonal_matrix(safe_sqrt(self._sharp_diag))
        count, identity = noise.shape[-1], eye_like(self._g)
        joint = conditional_root(beside(self._b, noise), identity).joined()
        rest = Remainder.of_variances(self._sharp_diag).add_to(joint, regular=count)
        root = solve_lower(self._g, rest[..., count:, count:], transpose=True)
        return self._regress(x[..., None])[1][..., 0], root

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
        fit = self._fit(columns, alike=True)
        explained = solve_lower(shifted, fit.start - fit.scores, transpose=True)
        return self._sharp.put(fit.surprise, (fit.residual_t + self._spread(explained)).mT)

    def inverse_multiply(self, columns: Matrix) -> Matrix:
        return self._regress(columns)[0]

    def quick_trace_of_difference(self, a: Matrix, b: Matrix) -> tuple[Scalar, Scalar]:
        # Woodbury's identity, with a quarter of the products that whitening takes.
        (a_t, b_t), (a, b) = map(transposed, (a, b)), map(self._sharp.take, (a, b))
        difference = self._rough_fit(self._weights_t * (a_t - b_t), a - b)
        both = self._rough_fit(self._weights_t * (a_t + b_t), a + b)
        weighted, scores, surprise = map(inner, difference[1:], both[1:])
        lengths = (
            jnp.sqrt(inner(x, x)) for x in lax.stop_gradient((difference.scores, both.scores))
        )
        return weighted - scores + surprise, jnp.abs(weighted) + math.prod(lengths)

    def inverse_quadratic(self, x: Vector) -> Scalar:
        # The least |y - V z|^2 + |z|^2 on plain rows, from its value and slope near the minimum.
        weighted_t, sharp = self._weights_t * x[..., None, :], self._sharp.take(x[..., None])
        latent = solve_lower(self._g, solve_lower(self._g, self._project(weighted_t)), True)
        residual_t = computed_once(weighted_t - self._spread(latent))
        rounding = lax.stop_gradient(solve_lower(self._g, self._project(residual_t) - latent))
        sharp = sharp - matmul(self._sharp_factor, latent) - matmul(self._b, rounding)
        surprise = solve_lower(self._m, sharp)
        small = inner(latent, latent) - inner(rounding, rounding) + inner(surprise, surprise)
        return squared_norm(residual_t[..., 0, :]) + small

    def _sharp_roots(self) -> Vector:
        # If U is wider than tall there are no plain rows, and G is the identity.
        return diagonal(self._m) * diagonal(self._g)[..., : self._m.shape[-1]]

    def pivots(self) -> Vector:
        return self._sharp.put(self._sharp_roots()[..., None] ** 2, self._plain_diag[..., None])[
            ..., 0
        ]

    def logdet(self) -> Scalar:
        return total(jnp.log(self._plain_diag)) + 2 * total(jnp.log(self._sharp_roots()))

    def _inverse_roots(self) -> tuple[Square, Square, Matrix]:
        """G^-T, M^-T, and G^-T B^T M^-T."""
        g, m = invert_lower(self._g).mT, invert_lower(self._m).mT
        return g, m, matmul(g, matmul(self._b.mT, m))

    def _from_leverage(self, leverage: Vector, m: Square) -> Vector:
        plain = self._weights_t.mT**2 * (1 - leverage[..., None])
        return self._sharp.put(squared_norm(m)[..., None], plain)[..., 0]

    def quick_inverse_diagonal(self) -> tuple[Vector, Bool[Array, "..."]]:
        g, m, explained = self._inverse_roots()
        leverage = total((self._spread(gram(g) - gram(explained)) * self._v_t).mT)
        # That product rounds as the square of the condition number of G, in the units of its rows.
        conditioning = squared_norm(self._g) * squared_norm(g)
        is_sound = (leverage < _MOST_LEVERAGE).all(-1) & (conditioning < 32).all(-1)
        return self._from_leverage(leverage, m), is_sound

    def careful_inverse_diagonal(self) -> Vector:
        g, m, explained = self._inverse_roots()
        leverage = squared_norm(self._spread(g).mT) - squared_norm(self._spread(explained).mT)
        diagonal, (d, r) = self._from_leverage(leverage, m), self._factor.shape[-2:]
        if self._is_pivoted:
            return diagonal
        # Leverages add up to at most r, so few can be near 1.
        rows = Rows(leverage, count := min(r + r // 8, d))
        units = rows.put(jnp.eye(count, dtype=m.dtype), jnp.zeros((d, count), m.dtype))
        return rows.put(squared_norm(self.solve(units).mT)[..., None], diagonal[..., None])[..., 0]

    def inverse_diagonal(self) -> Vector:
        quick, is_sound = self.quick_inverse_diagonal()
        return shortcut(is_sound, lambda: quick, self.careful_inverse_diagonal)

    def inverse_expansion(self) -> Expansion:
        if not self._is_pivoted:
            return LowRankFactor(self._diag, self._factor, pivoted=True).inverse_expansion()
        g, m, explained = self._inverse_roots()
        plus, minus = ((self._weights_t * self._spread(each)).mT for each in (-explained, g))
        return Expansion(self._weights_t[..., 0, :] ** 2, self._sharp.put(m, plus), minus)
