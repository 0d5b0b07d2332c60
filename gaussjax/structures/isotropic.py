"""One variance for all coordinates."""

from typing import ClassVar, Self, final

import equinox as eqx
import jax.numpy as jnp
from jaxtyping import Array, Float, PyTree

from gaussjax.core.calls import compiled
from gaussjax.core.inputs import Values, float_arrays
from gaussjax.core.shapes import as_size
from gaussjax.linalg.arrays import Mask, Scalar, Vector, nan_unless, quotient, squared_norm
from gaussjax.structures.coordinates import inverse_squareplus, squareplus
from gaussjax.structures.diagonal import Diagonal, DiagonalFactor
from gaussjax.structures.factor import Factor
from gaussjax.structures.partition import Index
from gaussjax.structures.structure import Structure


@final
class Isotropic(Structure):
    """The matrix `variance` times I, in `dim` dimensions. Training keeps it as one number."""

    variance: Float[Array, "..."]
    dim: int = eqx.field(static=True)
    event_ndims: ClassVar = {"variance": 0}
    inverts_cheaply: ClassVar = True

    def __init__(self, variance: Values, dim: int):
        (self.variance,) = float_arrays(variance=variance)
        self.dim = as_size("dim", dim)

    @compiled()
    def to_dense(self) -> Float[Array, "... d d"]:
        return self.as_diagonal().to_dense()

    @compiled()
    def diagonal(self) -> Float[Array, "... d"]:
        return self.as_diagonal().diag

    def as_diagonal(self) -> Diagonal:
        shape = (*self.variance.shape, self.dim)
        return Diagonal.unchecked(jnp.broadcast_to(self.variance[..., None], shape))

    fallback = as_diagonal

    def diagonal_blocks(self, sizes: tuple[int, ...] | None = None) -> list[Structure] | None:
        return None if sizes is None else [self.unchecked(self.variance, size) for size in sizes]

    def root_kinks(self, where: Array | bool = True) -> Vector:
        return self.as_diagonal().root_kinks(where)

    def factorization(self) -> Factor:
        return _IsotropicFactor(self)

    def explicit_inverse(self) -> Structure:
        return self._holding(quotient(1.0, self.checked().variance))

    def masked_inverse(self, mask: Mask) -> Structure:
        return self.as_diagonal().masked_inverse(mask)

    def submatrix(self, index: Index, others: Index) -> Structure:
        return self.unchecked(self.variance, index.size)

    def schur_complement(
        self, given: Index, rest: Index, x: Vector, semidefinite: bool
    ) -> tuple[Vector, Structure]:
        shift, _ = self.as_diagonal().schur_complement(given, rest, x, semidefinite)
        return shift, self.submatrix(rest, given)

    def scaled(self, multiple: Scalar, root: Scalar) -> Self:
        return self._holding(multiple * self.variance)

    def shifted(self, multiple: Scalar) -> Self:
        return self._holding(self.variance + multiple)

    def added_to(self, other: Structure) -> Structure | None:
        return other.shifted(self.variance) if other.is_structured else None

    def compressed(self, rank: int) -> Structure:
        return self

    def checked(self) -> Self:
        return self._holding(nan_unless(self.variance >= 0, self.variance))

    def unconstrained(self) -> Self:
        return self._holding(inverse_squareplus(jnp.sqrt(self.variance)))

    def constrained(self) -> Self:
        return self._holding(squareplus(self.variance) ** 2)

    def stretched(self, stretch: PyTree) -> Self:
        # It moves d variances at once.
        return self._holding(self.variance * squareplus(stretch[0] / max(self.dim, 1) ** 0.5) ** 2)

    def _holding(self, variance: Scalar) -> Self:
        return self.unchecked(variance, self.dim)


class _IsotropicFactor(DiagonalFactor):
    """A density then takes one division and one logarithm."""

    def __init__(self, matrix: Isotropic):
        super().__init__(matrix.as_diagonal().diag)
        self._variance = matrix.variance

    def misfit(self, x: Vector) -> Scalar:
        return quotient(squared_norm(x), self._variance) + x.shape[-1] * jnp.log(self._variance)
