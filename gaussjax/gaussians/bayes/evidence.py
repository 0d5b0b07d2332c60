"""An observation y = H x + noise, and what each side of Bayes' rule makes of it."""

from typing import NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, Bool

from gaussjax.linalg.arrays import Mask, Scalar, Square, Vector, diagonal, eps, matvec, total
from gaussjax.linalg.product import Matrix
from gaussjax.linalg.selection import Rows
from gaussjax.structures.diagonal import Diagonal
from gaussjax.structures.factor import Factor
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
        return Evidence(matrix, self.noise.masked_submatrix(mask), jnp.where(mask, self.y, 0))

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
        return self.residual(x)[..., None] - self.noise.matmat(solved)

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
    return k > 2 * d + 1 and evidence.noise.is_structured


def has_density(given: Square, noise: Structure) -> Bool[Array, "..."]:
    """Whether every exact row says something that the rows before it do not."""
    rounding = 16 * eps(given) * total(jnp.abs(given))
    return ((jnp.abs(diagonal(given)) > rounding) | ~noise.exact_rows()).all(-1)


def one_after_another(first: Posterior, second: Posterior) -> Posterior:
    """`second` has `first` as its prior."""
    quadratic, logdet = first.quadratic + second.quadratic, first.logdet + second.logdet
    return Posterior(second.mean, second.covariance, quadratic, logdet)
