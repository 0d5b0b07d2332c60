"""An observation y = H x + noise, and the square-root step that updates and chains share."""

from typing import NamedTuple

import jax.numpy as jnp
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
    matmul,
    matvec,
    nan_unless,
    squared_norm,
    total,
)
from gaussjax.linalg.orthogonal import (
    Conditional,
    conditional_root,
    live_rows,
)
from gaussjax.linalg.selection import Rows
from gaussjax.structures.cholesky import Cholesky
from gaussjax.structures.conversion import as_cholesky
from gaussjax.structures.dense import Dense
from gaussjax.structures.diagonal import Diagonal
from gaussjax.structures.factor import Factor, TriangularFactor
from gaussjax.structures.inverse import Inverse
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

    def whitened(self, factor: Factor) -> tuple[Matrix, Vector]:
        """H and y, divided by a root of the noise."""
        return factor.solve(self.matrix), factor.solve(self.y[..., None])[..., 0]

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
    noise = evidence.noise.inner if isinstance(evidence.noise, Inverse) else evidence.noise
    return k > 2 * d + 1 and noise.expansion() is not None


def condition_root(root: Matrix, matrix: Matrix, noise_root: Matrix) -> Conditional:
    """The conditional of x = R z given y. Rows of R beyond H's columns are carried along."""
    loadings = matmul(matrix, root[..., : matrix.shape[-1], :])
    return conditional_root(beside(loadings, noise_root), root)


def nan_if_redundant(parts: Conditional, noise: Structure) -> Conditional:
    """NaN where y has a singular covariance, whose last pivots would be only rounding."""
    is_regular = has_density(parts.given, noise)[..., None, None]
    return Conditional(*(nan_unless(is_regular, part) for part in parts))


def exact_rows(noise: Structure) -> Mask:
    """The rows that may have no noise beyond that of the rows before them."""
    if isinstance(noise, Diagonal | LowRank):
        return noise.diag == 0
    if isinstance(noise, Dense | Cholesky):
        return ~live_rows(as_cholesky(noise).lower)
    return jnp.zeros(noise.dim, bool)


def has_density(given: Square, noise: Structure) -> Bool[Array, "..."]:
    """Whether every exact row says something that the rows before it do not."""
    rounding = 16 * eps(given) * total(jnp.abs(given))
    return ((jnp.abs(diagonal(given)) > rounding) | ~exact_rows(noise)).all(-1)


def from_conditional(parts: Conditional, y: Vector) -> Posterior:
    innovation = TriangularFactor(parts.given)
    whitened = innovation.solve(y[..., None])[..., 0]
    covariance = Cholesky.unchecked(parts.rest)
    return Posterior(
        matvec(parts.cross, whitened), covariance, squared_norm(whitened), innovation.logdet()
    )


def in_sequence(first: Posterior, second: Posterior) -> Posterior:
    """`second` is centred on the mean of `first`."""
    quadratic, logdet = first.quadratic + second.quadratic, first.logdet + second.logdet
    return Posterior(first.mean + second.mean, second.covariance, quadratic, logdet)
