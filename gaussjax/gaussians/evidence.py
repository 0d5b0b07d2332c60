"""An observation y = H x + noise, and the square-root step that updates and chains share."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool

from gaussjax.linalg.arrays import (
    Mask,
    Matrix,
    Scalar,
    Square,
    Vector,
    beside,
    diagonal,
    eps,
    eye_like,
    matmul,
    matvec,
    nan_unless,
    squared_norm,
    stacked,
    total,
)
from gaussjax.linalg.observation import observe_root
from gaussjax.linalg.orthogonal import Conditional, conditional_root
from gaussjax.linalg.remainder import Remainder
from gaussjax.linalg.selection import Rows
from gaussjax.linalg.tangents import for_multiplying, live_rows
from gaussjax.linalg.triangular import cholesky, solve_lower
from gaussjax.structures.cholesky import Cholesky
from gaussjax.structures.conversion import as_cholesky, is_structured
from gaussjax.structures.dense import Dense
from gaussjax.structures.diagonal import Diagonal
from gaussjax.structures.factor import Factor, TriangularFactor
from gaussjax.structures.low_rank import LowRank
from gaussjax.structures.structure import Structure


class Evidence(NamedTuple):
    """The observation y = `matrix` x + `noise`."""

    matrix: Matrix
    noise: Structure
    y: Vector

    def masked(self, mask: Mask | None) -> "Evidence":
        """With each missing row made a zero that is observed with unit noise."""
        if mask is None:
            return self
        matrix = jnp.where(mask[..., None], self.matrix, 0)
        return Evidence(matrix, self.noise.restrict(mask), jnp.where(mask, self.y, 0))

    def residual(self, x: Vector) -> Vector:
        """y - H x."""
        return self.y - matvec(self.matrix, x)

    def whitened(self, factor: Factor) -> tuple[Matrix, Vector]:
        """H and y, divided by a root of the noise."""
        return factor.solve(self.matrix), factor.solve(self.y[..., None])[..., 0]

    def misfit(self, x: Vector, solved: Matrix) -> Matrix:
        """y - H x - R S^-1 (y - H m) as a column, which is zero at the posterior's mean.

        That mean holds rounding of the size of the prior's, m, however little m counts in it. The
        gain times this takes it out.
        """
        return self.residual(x)[..., None] - self.noise.multiply(solved)

    def split(self, number: int) -> tuple["Evidence", "Evidence"]:
        """The `number` rows of a diagonal noise that may be zero, and the rest, masked."""
        variances = self.noise.diagonal()
        rows = Rows(1 / variances, number)
        noise, y = (rows.take(vector[..., None])[..., 0] for vector in (variances, self.y))
        sharp = Evidence(rows.take(self.matrix), Diagonal.unchecked(noise), y)
        return sharp, self.masked(~rows.mask)


class Posterior(NamedTuple):
    """x given y, and the terms y^T S^-1 y and log det S of the evidence N(y; 0, S)."""

    mean: Vector
    covariance: Structure
    quadratic: Scalar
    logdet: Scalar


def is_tall(evidence: Evidence) -> bool:
    """Whether there are many more rows than unknowns, with noise that need not go dense."""
    k, d = evidence.matrix.shape[-2:]
    return k > 2 * d + 1 and is_structured(evidence.noise)


def condition_root(root: Matrix, matrix: Matrix, noise_root: Matrix) -> Conditional:
    """The conditional of x = R z given y. Rows of R beyond H's columns are carried along."""
    loadings = matmul(matrix, root[..., : matrix.shape[-1], :])
    return conditional_root(beside(loadings, noise_root), root)


def condition_on(prior: Structure, matrix: Matrix, noise: Structure) -> Conditional:
    """The conditional of x ~ N(0, `prior`) given y, in O(d^2 k) from a triangular root."""
    lower = for_multiplying(as_cholesky(prior).root())
    # A sensor of one coordinate then repeats that row of the root exactly, and cancels it exactly.
    sizes = lax.stop_gradient(jnp.abs(matrix).max(-1, keepdims=True, initial=0))
    sizes = jnp.where(sizes == 0, 1, sizes)
    parts = observe_root(lower, matmul(matrix / sizes, lower), noise.root() / sizes)
    parts = parts._replace(given=sizes * parts.given)
    return nan_if_redundant(with_remainders(parts, prior.remainder(), matrix, noise), noise)


def with_remainders(
    parts: Conditional, prior: Remainder, matrix: Matrix, noise: Structure
) -> Conditional:
    """With derivatives in those variances of the prior and the noise that are zero."""
    k, d = matrix.shape[-2:]
    parts = noise.remainder().add_to_parts(parts, jnp.eye(k + d, k, dtype=matrix.dtype))
    return prior.add_to_parts(parts, stacked(matrix, eye_like(matrix.mT)))


def nan_if_redundant(parts: Conditional, noise: Structure) -> Conditional:
    """NaN where y has a singular covariance, whose last pivots would be only rounding."""
    is_regular = has_density(parts.given, noise)[..., None, None]
    return Conditional(*(nan_unless(is_regular, part) for part in parts))


def exact_rows(noise: Structure) -> Mask:
    """The rows that may have no noise beyond that of the rows before them."""
    if isinstance(noise, Diagonal | LowRank):
        return noise.diag == 0
    if isinstance(noise, Cholesky):
        return ~live_rows(noise.lower)
    if isinstance(noise, Dense):
        matrix = lax.stop_gradient(noise.matrix)
        return ~(diagonal(cholesky(matrix)) ** 2 > 16 * eps(matrix) * diagonal(matrix))
    return jnp.zeros(noise.dim, bool)


def has_density(given: Square, noise: Structure) -> Bool[Array, "..."]:
    """Whether every exact row says something that the rows before it do not."""
    rounding = 16 * eps(given) * total(jnp.abs(given))
    return ((jnp.abs(diagonal(given)) > rounding) | ~exact_rows(noise)).all(-1)


def from_conditional(parts: Conditional, mean: Vector, evidence: Evidence) -> Posterior:
    """The posterior, for a prior with that `mean`."""
    innovation = TriangularFactor(parts.given)
    whitened = innovation.solve(evidence.residual(mean)[..., None])
    mean = mean + matmul(parts.cross, whitened)[..., 0]
    misfit = evidence.misfit(mean, innovation.solve(whitened, transpose=True))
    given, cross = lax.stop_gradient(parts[:2])
    mean = mean + matmul(cross, solve_lower(given, misfit))[..., 0]
    covariance = Cholesky.unchecked(parts.rest)
    return Posterior(mean, covariance, squared_norm(whitened[..., 0]), innovation.logdet())


def in_sequence(first: Posterior, second: Posterior) -> Posterior:
    """`second` has `first` as its prior."""
    quadratic, logdet = first.quadratic + second.quadratic, first.logdet + second.logdet
    return Posterior(second.mean, second.covariance, quadratic, logdet)
