"""L L^T, held as its lower triangular factor."""

from typing import ClassVar, Self, final

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, PyTree

from gaussjax.core.calls import compiled
from gaussjax.core.inputs import Values, float_arrays
from gaussjax.core.known import are_known, keeping_known
from gaussjax.core.shapes import check_square
from gaussjax.linalg.arrays import (
    Mask,
    Scalar,
    Square,
    Vector,
    beside,
    diagonal_matrix,
    eye_like,
    gram,
    joined,
    matvec,
    outer,
    safe_sqrt,
    squared_norm,
    symmetric_part,
)
from gaussjax.linalg.kinks import length
from gaussjax.linalg.least_squares import least_squares
from gaussjax.linalg.memory import rounded_once
from gaussjax.linalg.orthogonal import Conditional, conditional_root, lower_root
from gaussjax.linalg.primitive import of_one_type, shortcut
from gaussjax.linalg.product import Matrix, matmul
from gaussjax.linalg.rank import has_full_rank
from gaussjax.linalg.selection import take_rows
from gaussjax.linalg.spectral import Spectrum, spectrum
from gaussjax.linalg.sums import root_of_sum
from gaussjax.linalg.tangents import for_solving, live_rows, read_lower
from gaussjax.linalg.triangular import invert_lower, solve_lower
from gaussjax.linalg.updates import add_gram, subtract_gram
from gaussjax.structures.coordinates import decode_lower, encode_lower
from gaussjax.structures.factor import Factor, TriangularFactor
from gaussjax.structures.partition import Index
from gaussjax.structures.protocol import late
from gaussjax.structures.structure import Structure


@final
class Cholesky(Structure):
    """L L^T. The diagonal of `lower` may have any signs; entries above it are dropped."""

    lower: Float[Array, "... d d"]
    event_ndims: ClassVar = {"lower": 2}
    holds_any_matrix: ClassVar = True
    holds_entries: ClassVar = False

    def __init__(self, lower: Values):
        (lower,) = float_arrays(lower=lower)
        lower = lower.reshape(1, 1) if lower.ndim == 0 else lower
        check_square("lower", lower)
        if are_known(lower) and lower.is_fully_addressable and _is_upper(np.asarray(lower)):
            raise ValueError(
                "`lower` must be lower triangular, but has entries only above its diagonal. For "
                "the upper factor U of `scipy.linalg.cholesky`, pass `Cholesky(U.mT)`."
            )
        with keeping_known(lower):
            self.lower = jnp.tril(lower)

    @classmethod
    def from_root(cls, root: Matrix) -> "Cholesky":
        """R R^T, for a d x m array R."""
        return cls.unchecked(lower_root(root))

    @classmethod
    def of_inverse(cls, reversed_lower: Square) -> "Cholesky":
        """A^-1, from the factor of A with its coordinates in reverse order."""
        return cls.unchecked(invert_lower(reversed_lower).mT[..., ::-1, ::-1])

    @property
    def dim(self) -> int:
        return self.lower.shape[-1]

    @property
    def root_width(self) -> int:
        return self.dim

    @compiled()
    def to_dense(self) -> Float[Array, "... d d"]:
        return symmetric_part(gram(self.root()))

    @compiled()
    def diagonal(self) -> Float[Array, "... d"]:
        return squared_norm(self.root())

    def diagonal_root(self) -> Vector:
        return length(self.diagonal(), self.root())

    def explicit_inverse(self) -> Structure:
        return Cholesky.from_root(self.inverse().root())

    def matmat(self, columns: Matrix) -> Matrix:
        return self.root_matmat(rounded_once(self.root_matmat(columns, transpose=True)))

    def factorization(self) -> Factor:
        return TriangularFactor(for_solving(self.lower))

    def root_matmat(self, columns: Matrix, transpose: bool = False) -> Matrix:
        return matmul(self.root().mT if transpose else self.root(), columns)

    def root(self) -> Square:
        return read_lower(self.lower)

    def sorted_root(self, inverse: bool = False) -> Square:
        return (self.inverse() if inverse else self).root()

    def to_cholesky(self) -> "Cholesky":
        return self

    def spectrum(self, k: int, smallest: bool = False) -> Spectrum:
        return spectrum(jnp.zeros((self.dim, 0), self.dtype), self.root(), k, smallest)

    def submatrix(self, index: Index, others: Index) -> Structure:
        rows = index.take(self.root(), -2)
        return self.unchecked(index.take(rows) if index.is_leading else lower_root(rows))

    def schur_complement(
        self, given: Index, rest: Index, x: Vector, semidefinite: bool
    ) -> tuple[Vector, Structure]:
        lower = self.root()
        if given.is_leading and rest.run is not None:
            return _regress(Conditional.split(lower, given.size), x)
        return _regress(conditional_root(given.take(lower, -2), rest.take(lower, -2)), x)

    def masked_submatrix(self, mask: Mask) -> Structure:
        return Cholesky.from_root(self._restricted_root(mask))

    def _restricted_root(self, mask: Mask) -> Matrix:
        continuation = diagonal_matrix((~mask).astype(self.dtype))
        return beside(jnp.where(mask[..., None], self.root(), 0), continuation)

    def masked_schur_complement(self, mask: Mask, x: Vector) -> tuple[Vector, Structure]:
        # Triangularise with the given rows first. Each group keeps its order, so that its block
        # is still triangular when rows and columns go back to their places.
        count = mask.sum(-1, keepdims=True)
        places = jnp.where(mask, mask.cumsum(-1), count + (~mask).cumsum(-1)) - 1
        order = jnp.argsort(places)
        lower = lower_root(take_rows(self.root(), order), regular=count[..., 0])
        lower = take_rows(take_rows(lower, places).mT, places).mT
        given = jnp.where(outer(mask, mask), lower, eye_like(lower))
        cross, rest = (jnp.where(outer(~mask, columns), lower, 0) for columns in (mask, ~mask))
        return _regress(Conditional(given, cross, rest), x)

    def minimize(self, given: Index, rest: Index, x: Vector) -> tuple[Vector, Structure]:
        # As least squares in the factor, since A_rg x would square its condition number.
        lower = self.root()
        targets = matvec(given.take(lower, -2).mT, x)
        if not rest.is_leading:
            return _minimum(rest.take(lower, -2), targets)
        block = self.submatrix(rest, given)
        return -block.factorization().solve(rest.take(targets)[..., None], True)[..., 0], block

    def masked_minimize(self, mask: Mask, x: Vector) -> tuple[Vector, Structure]:
        targets = joined(matvec(self.root().mT, x), jnp.zeros(self.dim, self.dtype))
        return _minimum(self._restricted_root(~mask), targets)

    def scaled(self, multiple: Scalar, root: Scalar) -> Self:
        return self.unchecked(self.root() * root[..., None, None])

    def plus_diagonal(self, diag: Vector) -> Structure:
        diag, root = of_one_type((diag, self.root()))
        raised = root_of_sum(jnp.where(diag < 0, 0, diag), root)

        def lowered() -> Square:
            return subtract_gram(raised, diagonal_matrix(safe_sqrt(jnp.where(diag < 0, -diag, 0))))

        return self.unchecked(shortcut(diag >= 0, lambda: raised, lowered))

    def updated(self, vectors: Matrix) -> Structure:
        return self.unchecked(add_gram(self.root(), vectors))

    def downdated(self, vectors: Matrix) -> Structure:
        return self.unchecked(subtract_gram(self.root(), vectors))

    def is_definite(self) -> Bool[Array, "..."]:
        return has_full_rank(self.lower)

    def exact_rows(self) -> Mask:
        return ~live_rows(self.lower)

    def unconstrained(self) -> Self:
        return self.unchecked(encode_lower(self.lower))

    def constrained(self) -> Self:
        return self.unchecked(decode_lower(self.lower))

    def stretched(self, stretch: PyTree) -> Self:
        return self.unchecked(matmul(self.root(), decode_lower(*stretch)))

    def with_cholesky(self, lower: Square, definite: bool = False) -> Self:
        return self.unchecked(lower)


late.Cholesky = Cholesky


def _regress(parts: Conditional, x: Vector) -> tuple[Vector, Structure]:
    whitened = solve_lower(parts.given, x[..., None])[..., 0]
    return matvec(parts.cross, whitened), Cholesky.unchecked(parts.rest)


def _minimum(root: Matrix, targets: Vector) -> tuple[Vector, Structure]:
    x, _, lower = least_squares(root.mT, -targets)
    return x, Cholesky.unchecked(lower)


def _is_upper(matrix: np.ndarray) -> bool:
    """Whether there are entries above the diagonal but none below. A corner usually settles it."""
    if matrix.shape[-1] < 2 or np.count_nonzero(matrix[..., -1, 0]):
        return False
    return bool(np.triu(matrix, 1).any()) and not np.tril(matrix, -1).any()
