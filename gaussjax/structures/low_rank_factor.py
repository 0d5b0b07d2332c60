"""A square root of diag(d) + U U^T that stays accurate when entries of d are tiny or zero.

Read the matrix as the covariance of x = U z + noise. Woodbury's identity divides by the noise, and
cancels on rows that have almost none. A well-conditioned matrix has at most r such rows. So the r
*sharp* rows with the largest |U_i|^2 / d_i are set aside, and Woodbury serves the *plain* ones:

    V = D^-1/2 U on plain rows,  G G^T = I + V^T V     precision of z given the plain rows
    B = U G^-T on sharp rows,    M M^T = D + B B^T     covariance of the sharp rows given them

The bases Q = G^-1 V^T and M^-1 B are nearly orthonormal, so products with them magnify no rounding.
"""

import functools
import math

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool

from gaussjax.linalg.arrays import (
    Scalar,
    Square,
    Vector,
    beside,
    diagonal,
    diagonal_matrix,
    eye_like,
    gram,
    inner,
    matvec,
    negligible_variance,
    row_products,
    safe_sqrt,
    squared_norm,
    total,
    transposed,
)
from gaussjax.linalg.memory import computed_once, rounded_once
from gaussjax.linalg.orthogonal import conditional_root
from gaussjax.linalg.primitive import of_one_type, shortcut, with_batch_of
from gaussjax.linalg.product import Matrix, matmul
from gaussjax.linalg.remainder import Remainder
from gaussjax.linalg.selection import Rows, longest_rows, pivot_rows
from gaussjax.linalg.sums import basis_of_sum, capacitance_and_basis, capacitance_root, root_of_sum
from gaussjax.linalg.tangents import with_value
from gaussjax.linalg.triangular import invert_lower, solve_lower
from gaussjax.structures.factor import Expansion, Factor

# A plain row's variance is its noise's less a share, the leverage, which magnifies rounding by
# 1 / (1 - share). Beyond this share it is computed as a sum of squares.
_MOST_LEVERAGE = 31 / 32
# A squared pivot of G may be this many times under its row in `solve_loaded`.
_MOST_CONDITIONING = 2.0**18

Pair = tuple[Matrix, Matrix]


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
        ones = jnp.ones(factor.shape[-1], factor.dtype)
        self._basis = computed_once(basis_of_sum(self._g, ones, self._v_t))
        self._sharp_basis = basis_of_sum(self._m, self._sharp_diag, self._b)

    def _project(self, columns_t: Matrix) -> Matrix:
        """V^T X."""
        return row_products(self._v_t, columns_t)

    def _spread(self, latent: Matrix) -> Matrix:
        """(V Z)^T."""
        return matmul(latent.mT, self._v_t)

    def _blend(self, scores: Matrix, transpose: bool = False) -> Matrix:
        """T Z or T^T Z, for T = I - (I + G)^-T. Then V (I + G)^-T is Q^T T."""
        return scores - solve_lower(self._g + eye_like(self._g), scores, not transpose)

    def _along_basis(self, scores: Matrix) -> Matrix:
        """(Q^T Z)^T."""
        return matmul(scores.mT, self._basis)

    def _split(self, columns_t: Matrix) -> tuple[Matrix, Matrix, Matrix]:
        """X as Q^T Z plus a rest, and Q times that rest, which takes out its rounding along Q."""
        scores = row_products(self._basis, columns_t)
        rest_t = rounded_once(columns_t - self._along_basis(scores))
        return scores, rest_t, row_products(self._basis, rest_t)

    def _surprise(self, scores: Matrix, sharp: Matrix) -> Matrix:
        """The whitened error in predicting the sharp rows from the plain ones."""
        return solve_lower(self._m, sharp - matmul(self._b, scores), stable=True)

    def _fit(self, weighted_t: Matrix, sharp: Matrix, offset: Matrix | float = 0.0) -> Pair:
        """G^T E[z given the plain rows] and the surprise, if z has mean -`offset`.

        They hold rounding of the size of x along U, where A^-1 is small.
        """
        scores = solve_lower(self._g, self._project(weighted_t) - offset, stable=True)
        return scores, self._surprise(scores, sharp)

    def _step(self, weighted_t: Matrix, sharp: Matrix, offset: Matrix | float = 0.0) -> Pair:
        """E[z given x] and the sharp rows of A^-1 x, with that rounding."""
        scores, surprise = self._fit(weighted_t, sharp, offset)
        back = functools.partial(solve_lower, transpose=True, stable=True)
        return back(self._g, scores + matmul(self._sharp_basis.mT, surprise)), back(
            self._m, surprise
        )

    def regress(self, given: Matrix, is_offset: bool = False) -> Pair:
        """The y and z that solve D y + U z = x and U^T y - z = offset, of which one is `given`.

        Given x, y = A^-1 x and z = E[z given x]. Tangents get the same two rounds.
        """

        def multiply(unknowns: Pair) -> Pair:
            y, z = unknowns
            x = self._diag[..., None] * y + matmul(self._factor, z)
            return x, matmul(self._factor.mT, y) - z

        def solve(_: object, sides: Pair) -> Pair:
            x, offset = sides
            weighted_t, sharp = self._weights_t * transposed(x), self._sharp.take(x)
            z, y = self._step(weighted_t, sharp, offset)
            # The second round starts from both unknowns, so that all it solves for is small.
            residual_t = rounded_once(weighted_t - self._spread(z))
            sharp = sharp - matmul(self._sharp_factor, z) - self._sharp_diag[..., None] * y
            offset = rounded_once(offset + (z - matmul(self._sharp_factor.mT, y)))
            step, more = self._step(residual_t, sharp, offset)
            plain_t = self._weights_t * (residual_t - self._spread(step))
            return self._sharp.put(y + more, plain_t.mT), z + step

        given = with_batch_of(given, self._v_t)
        # JAX's rule for the derivative fails if only one of the two sides has a tangent.
        first, (d, r) = given[..., :1, :].sum(-2, keepdims=True), self._factor.shape[-2:]
        zeros = jnp.zeros((d if is_offset else r, 1), given.dtype) * first
        sides = (zeros, given) if is_offset else (given, zeros)
        return lax.custom_linear_solve(multiply, sides, solve, symmetric=True)

    def solve_loaded(self, z: Vector) -> Vector:
        """A^-1 U z. The rounding of U z would lie where A^-1 is large."""
        solved = self.regress(z[..., None], is_offset=True)[0][..., 0]
        diag, factor, g, z, quick = of_one_type(
            lax.stop_gradient((self._diag, self._factor, self._g, z, solved))
        )

        def from_all_rows() -> Vector:
            weights = lax.rsqrt(
                jnp.where(diag == 0, negligible_variance(squared_norm(factor)), diag)
            )
            lower, basis = capacitance_and_basis((weights[..., None] * factor).mT)
            return weights * matvec(basis.mT, solve_lower(lower, z[..., None])[..., 0])

        # If the plain rows leave a direction of z vague, two rounds are too few.
        is_safe = squared_norm(g) < _MOST_CONDITIONING * diagonal(g) ** 2
        return with_value(solved, shortcut(is_safe, lambda: quick, from_all_rows))

    def latent(self, x: Vector) -> tuple[Vector, Square]:
        """The mean of z given x, and a root of its covariance."""
        noise = diagonal_matrix(safe_sqrt(self._sharp_diag))
        count, identity = noise.shape[-1], eye_like(self._g)
        joint = conditional_root(beside(self._b, noise), identity).joined()
        rest = Remainder.of_variances(self._sharp_diag).add_to(joint, regular=count)
        root = solve_lower(self._g, rest[..., count:, count:], transpose=True)
        return self.regress(x[..., None])[1][..., 0], root

    def dot(self, columns: Matrix, transpose: bool = False) -> Matrix:
        sharp, links = self._sharp.take(columns), self._b + self._sharp_factor
        stddev, columns_t = jnp.sqrt(self._plain_diag)[..., None, :], transposed(columns)
        if transpose:
            scaled_t = stddev * columns_t
            scores = self._blend(self._project(scaled_t) + matmul(links.mT, sharp))
            plain_t = scaled_t + self._along_basis(scores)
            return self._sharp.put(matmul(self._m.mT, sharp), plain_t.mT)
        scores = self._blend(row_products(self._basis, columns_t), transpose=True)
        sharp = matmul(links, scores) + matmul(self._m, sharp)
        return self._sharp.put(sharp, (stddev * (columns_t + self._spread(scores))).mT)

    def solve(self, columns: Matrix, transpose: bool = False) -> Matrix:
        return self._solve_transposed(columns) if transpose else self._whiten(columns)

    def _whiten(self, columns: Matrix) -> Matrix:
        """Of x = U z + residual. Any z will do, so it has no tangent; a good one cancels least."""
        weighted_t, sharp = self._weights_t * transposed(columns), self._sharp.take(columns)
        z = lax.stop_gradient(self._step(weighted_t, sharp)[0])
        scores, rest_t, rounding = self._split(rounded_once(weighted_t - self._spread(z)))
        sharp = sharp - matmul(self._sharp_factor, z)
        surprise = self._surprise(scores - solve_lower(self._g, z), sharp)
        z = z + solve_lower(self._g, scores, transpose=True)
        plain_t = rest_t + self._along_basis(self._blend(z + solve_lower(self._g, z) - rounding))
        return self._sharp.put(surprise, plain_t.mT)

    def _solve_transposed(self, columns: Matrix) -> Matrix:
        sharp = self._sharp.take(columns)
        scores, rest_t, rounding = self._split(transposed(columns))
        scores = scores + solve_lower(self._g, scores, transpose=True) + rounding
        scores = solve_lower(self._g + eye_like(self._g), scores) - rounding
        plain_t = rest_t + self._along_basis(scores - matmul(self._sharp_basis.mT, sharp))
        sharp = solve_lower(self._m, sharp, transpose=True)
        return self._sharp.put(sharp, (self._weights_t * plain_t).mT)

    def inverse_matmat(self, columns: Matrix) -> Matrix:
        return self.regress(columns)[0]

    def quick_trace_of_difference(self, a: Matrix, b: Matrix) -> tuple[Scalar, Scalar]:
        # Woodbury's identity, with a quarter of the products that whitening takes.
        (a_t, b_t), (a, b) = map(transposed, (a, b)), map(self._sharp.take, (a, b))
        weighted_t = self._weights_t * (a_t - b_t), self._weights_t * (a_t + b_t)
        scores, surprises = zip(
            self._fit(weighted_t[0], a - b), self._fit(weighted_t[1], a + b), strict=True
        )
        weighted, lengths = inner(*weighted_t), (inner(x, x) for x in lax.stop_gradient(scores))
        size = jnp.abs(weighted) + math.prod(map(jnp.sqrt, lengths))
        return weighted - inner(*scores) + inner(*surprises), size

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
