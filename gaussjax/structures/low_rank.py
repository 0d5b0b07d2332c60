"""diag(d) + U U^T, in O(d r^2) time and O(d r) memory."""

from typing import TYPE_CHECKING, Any, ClassVar, Self, final

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Float, PyTree

from gaussjax.core.calls import compiled
from gaussjax.core.inputs import Values, float_arrays
from gaussjax.core.known import keeping_known
from gaussjax.core.pytree import NodeType
from gaussjax.core.shapes import as_vectors, broadcast_batches, check_matrix
from gaussjax.linalg.arrays import (
    Mask,
    Scalar,
    Vector,
    beside,
    diagonal_matrix,
    eye_like,
    gram,
    matvec,
    nan_unless,
    negligible_variance,
    quotient,
    safe_sqrt,
    squared_norm,
    stacked,
    total,
)
from gaussjax.linalg.kinks import length, no_derivative
from gaussjax.linalg.memory import rounded_once
from gaussjax.linalg.orthogonal import lower_root
from gaussjax.linalg.primitive import shortcut
from gaussjax.linalg.product import Matrix, matmul
from gaussjax.linalg.rank import has_full_rank
from gaussjax.linalg.ratios import log_ratio
from gaussjax.linalg.remainder import Remainder
from gaussjax.linalg.scatter_matrix import scatter_matrix
from gaussjax.linalg.selection import Rows, descending, take_rows
from gaussjax.linalg.spectral import Spectrum, leading_basis, spectrum
from gaussjax.linalg.sums import capacitance_root, root_of_sum
from gaussjax.linalg.triangular import cholesky, invert_lower
from gaussjax.linalg.updates import add_gram
from gaussjax.structures.cholesky import Cholesky
from gaussjax.structures.conversion import complete_root
from gaussjax.structures.coordinates import inverse_squareplus, shifted_by, squareplus, zero_shift
from gaussjax.structures.factor import Expansion, TriangularFactor
from gaussjax.structures.low_rank_factor import LowRankFactor
from gaussjax.structures.low_rank_posterior import LowRankPosterior
from gaussjax.structures.partition import Index
from gaussjax.structures.protocol import Defects, late
from gaussjax.structures.structure import Structure


class _OrGram(NodeType):
    """Makes a missing diagonal part of the type."""

    def __call__(cls, diag: Values, factor: Values) -> Any:  # pyright: ignore
        return late.Gram(factor) if diag is None else super().__call__(diag, factor)

    def __instancecheck__(cls, instance: Any) -> bool:
        return type(instance) in (cls, late.Gram)


@final
class LowRank(Structure, metaclass=type(eqx.Module) if TYPE_CHECKING else _OrGram):  # pyright: ignore
    """The matrix diag(`diag`) + U U^T, or U U^T alone if `diag` is None.

    `factor` U is d x r, of any rank. `diag` is non-negative; up to r of its entries may be tiny or
    zero without loss of accuracy.
    """

    diag: Float[Array, "... d"]
    factor: Float[Array, "... d r"]
    event_ndims: ClassVar = {"diag": 1, "factor": 2}
    holds_entries: ClassVar = False

    def __init__(self, diag: Values, factor: Values):
        diag, self.factor = float_arrays(diag=diag, factor=factor)
        check_matrix("factor", self.factor, rows=diag.shape[-1] if diag.ndim else None)
        broadcast_batches(diag=diag.shape[:-1], factor=self.factor.shape[:-2])
        with keeping_known(diag):
            self.diag = as_vectors("diag", diag, self.factor.shape[-2])

    @property
    def dim(self) -> int:
        return self.factor.shape[-2]

    @compiled()
    def to_dense(self) -> Float[Array, "... d d"]:
        return diagonal_matrix(self.diag) + gram(self.factor)

    @compiled()
    def diagonal(self) -> Float[Array, "... d"]:
        return self.diag + squared_norm(self.factor)

    def diagonal_root(self) -> Vector:
        variance = self.diagonal()
        return length(variance, self.factor) + no_derivative(variance == 0, self.diag)

    def as_low_rank(self) -> "LowRank":
        return self

    def explicit_inverse(self) -> Structure:
        return Cholesky.of_inverse(root_of_sum(self.diag[..., ::-1], self.factor[..., ::-1, :]))

    def masked_inverse(self, mask: Mask) -> Structure:
        if self.factor.shape[-1] >= self.dim:
            return super().masked_inverse(mask)
        return LowRankPosterior.unchecked(mask.astype(self.dtype), self, self._no_columns())

    def inverse_updated(self, vectors: Matrix) -> LowRankPosterior:
        identity = self.unchecked(jnp.ones(self.dim, self.dtype), self._no_columns())
        prior = LowRankPosterior.unchecked(safe_sqrt(self.diag), identity, self.factor)
        return prior.inverse_updated(vectors)

    def _no_columns(self) -> Matrix:
        return jnp.zeros((self.dim, 0), self.dtype)

    def matmat(self, columns: Matrix) -> Matrix:
        scores = rounded_once(matmul(self.factor.mT, columns))
        return self.diag[..., None] * columns + matmul(self.factor, scores)

    def quadratic_form(self, x: Vector) -> Scalar:
        return total(x * self.diag * x) + squared_norm(matvec(self.factor.mT, x))

    def remainder(self) -> Remainder:
        return Remainder.of_variances(self.diag)

    def checked(self) -> Self:
        return self.unchecked(nan_unless(self.diag >= 0, self.diag), self.factor)

    def factorization(self) -> LowRankFactor:
        return LowRankFactor(self.diag, self.factor)

    @property
    def root_width(self) -> int:
        return self.dim + self.factor.shape[-1]

    def root(self) -> Matrix:
        return beside(diagonal_matrix(safe_sqrt(self.diag)), self.factor)

    def root_matmat(self, columns: Matrix, transpose: bool = False) -> Matrix:
        stddev = safe_sqrt(self.diag)[..., None]
        if transpose:
            return stacked(stddev * columns, matmul(self.factor.mT, columns))
        noise, latent = columns[..., : self.dim, :], columns[..., self.dim :, :]
        return stddev * noise + matmul(self.factor, latent)

    def root_kinks(self, where: Array | bool = True) -> Vector:
        return no_derivative((self.diag == 0) & where, self.diag)

    def sorted_root(self, inverse: bool = False) -> Matrix:
        if inverse:
            return self.inverse().root()
        order, places = descending(self.diagonal())
        diag, factor = (take_rows(x, order) for x in (self.diag[..., None], self.factor))
        return take_rows(complete_root(self.unchecked(diag[..., 0], factor)), places)

    def to_cholesky(self) -> Cholesky:
        return Cholesky.unchecked(add_gram(diagonal_matrix(safe_sqrt(self.diag)), self.factor))

    def spectrum(self, k: int, smallest: bool = False) -> Spectrum:
        return spectrum(self.diag[..., None], self.factor, k, smallest)

    def expansion(self) -> Expansion:
        return Expansion.of(self.diag, self.factor)

    def submatrix(self, index: Index, others: Index) -> "LowRank":
        return self.unchecked(index.take(self.diag), index.take(self.factor, -2))

    def schur_complement(
        self, given: Index, rest: Index, x: Vector, semidefinite: bool
    ) -> tuple[Vector, Structure]:
        return self.submatrix(rest, given)._given(self.submatrix(given, rest), x)

    def _keep(self, mask: Mask, elsewhere: float) -> "LowRank":
        factor = jnp.where(mask[..., None], self.factor, 0)
        return self.unchecked(jnp.where(mask, self.diag, elsewhere), factor)

    def masked_submatrix(self, mask: Mask) -> "LowRank":
        return self._keep(mask, 1)

    def masked_schur_complement(self, mask: Mask, x: Vector) -> tuple[Vector, Structure]:
        shift, rest = self._keep(~mask, 0)._given(self.masked_submatrix(mask), x)
        # These rows are zero already. Selecting that stops the NaN in their `stddev`'s slope.
        return shift, rest.zero_rows(mask)

    def _given(self, other: "LowRank", x: Vector) -> tuple[Vector, Structure]:
        """Rows depend on one another only through the r latent variables that U multiplies."""
        mean, root = other.factorization().latent(x)
        return matvec(self.factor, mean), self.unchecked(self.diag, matmul(self.factor, root))

    def minimize(self, given: Index, rest: Index, x: Vector) -> tuple[Vector, Structure]:
        block = self.submatrix(rest, given)
        return -block.factorization().solve_loaded(matvec(given.take(self.factor, -2).mT, x)), block

    def masked_minimize(self, mask: Mask, x: Vector) -> tuple[Vector, Structure]:
        block = self.masked_submatrix(~mask)
        return -block.factorization().solve_loaded(matvec(self.factor.mT, x)), block

    def scaled(self, multiple: Scalar, root: Scalar) -> Self:
        return self.unchecked(self.diag * multiple[..., None], self.factor * root[..., None, None])

    def plus_diagonal(self, diag: Vector) -> Structure:
        return self.unchecked(self.diag + diag, self.factor)

    def tilted(self, diag: Vector) -> tuple["LowRank", Scalar]:
        """With F = (I + E D)^-1, the matrix is F D + F U (I + U^T E F U)^-1 U^T F."""
        # Scaling the fraction keeps E D in range.
        scale = 1 / jnp.maximum(lax.stop_gradient(self.diag), 1)
        divisor = scale + diag * (scale * self.diag)
        divisor = nan_unless(divisor > 0, divisor)
        weights = quotient(scale * diag, divisor)
        # Whitening by a first, careful root leaves a product that rounds nothing away.
        rows = lax.stop_gradient(safe_sqrt(jnp.maximum(weights, 0))[..., None] * self.factor).mT
        whitener = invert_lower(capacitance_root(rows))
        factor = matmul(self.factor, whitener.mT)
        lower = cholesky(gram(whitener) + scatter_matrix(factor, weights), symmetric=True)
        factor = quotient(scale, divisor)[..., None] * matmul(factor, invert_lower(lower).mT)
        latent = TriangularFactor(lower).logdet() - TriangularFactor(whitener).logdet()
        logdet = total(log_ratio(divisor, scale)) + latent
        return self.unchecked(quotient(scale * self.diag, divisor), factor), logdet

    def gain(self, diag: Vector, x: Vector) -> Vector:
        solved, latent = LowRankFactor(self.diag + diag, self.factor).regress(x[..., None])
        return self.diag * solved[..., 0] + matvec(self.factor, latent[..., 0])

    def updated(self, vectors: Matrix) -> Structure:
        return self.unchecked(self.diag, beside(self.factor, vectors))

    def compressed(self, rank: int) -> "LowRank":
        if rank >= self.factor.shape[-1]:
            return self
        diag = jnp.where(self.diag == 0, negligible_variance(self.diagonal()), self.diag)
        whitened = (self.factor * lax.rsqrt(diag)[..., None]).mT
        turned = matmul(self.factor, leading_basis(whitened, rank))
        return self.unchecked(self.diag + squared_norm(turned[..., rank:]), turned[..., :rank])

    def exact_rows(self) -> Mask:
        return self.diag == 0

    def is_definite(self) -> Bool[Array, "..."]:
        is_finite = jnp.isfinite(self.diagonal()).all(-1)

        def with_zeros() -> Array:
            # Rows with nothing on the diagonal must be independent in the factor.
            is_bare = (self.diag == 0).astype(self.dtype)
            rows = Rows(is_bare, min(self.factor.shape[-2:]))
            flags = rows.take(is_bare[..., None])
            root = beside(flags * rows.take(self.factor), (1 - flags) * eye_like(flags))
            are_few = (self.diag <= 0).sum(-1) == flags.sum((-2, -1))
            return are_few & is_finite & has_full_rank(lower_root(root))

        return shortcut(self.diag > 0, lambda: is_finite, with_zeros)

    def defects(self, semidefinite: bool) -> Defects:
        message = "has a negative entry in `diag`. Pass variances, such as `softplus(raw)`"
        return {message: (self.diag < 0).any(-1)}

    def unconstrained(self) -> Self:
        stddev = jnp.sqrt(self.diag)
        return self.unchecked(inverse_squareplus(stddev), self.factor / self._row_scales(stddev))

    def constrained(self) -> Self:
        stddev = squareplus(self.diag)
        return self.unchecked(stddev**2, self._row_scales(stddev) * self.factor)

    def _row_scales(self, stddev: Vector) -> Array | float:
        """The scale of each row of the factor, or 1 if it is shared by diagonals that differ."""
        rows = self.factor.shape[:-1]
        return stddev[..., None] if np.broadcast_shapes(stddev.shape, rows) == rows else 1.0

    def zero_stretch(self) -> PyTree:
        return jnp.zeros_like(self.diag), zero_shift(self.factor, self)

    def stretched(self, stretch: PyTree) -> Self:
        diag = self.diag * squareplus(stretch[0]) ** 2
        return self.unchecked(diag, shifted_by(self.factor, self, stretch[1]))

    def free_columns(self) -> Matrix:
        return self.factor


late.LowRank = LowRank
