"""What a kind of matrix supplies to the Gaussians. Arguments are clean, and nothing is checked.

Each default either follows from other methods, or asks `fallback`. So `fallback` marks every place
where a structure that has no method of its own goes dense.
"""

import abc
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any, ClassVar, Self, cast

import equinox as eqx
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from gaussjax.linalg.arrays import (
    Mask,
    Scalar,
    Square,
    Vector,
    beside,
    split_rows,
    squared_norm,
    total,
)
from gaussjax.linalg.kinks import length, no_derivative
from gaussjax.linalg.orthogonal import lower_root
from gaussjax.linalg.product import Matrix
from gaussjax.linalg.remainder import Remainder
from gaussjax.linalg.spectral import Spectrum
from gaussjax.structures.coordinates import Coordinates
from gaussjax.structures.factor import Expansion, Factor
from gaussjax.structures.partition import Index

if TYPE_CHECKING:
    from gaussjax.structures.cholesky import Cholesky
    from gaussjax.structures.diagonal import Diagonal
    from gaussjax.structures.low_rank import LowRank
    from gaussjax.structures.structure import Structure

# Each message, if its flag is set, says what is wrong with a batch element and how to mend it.
Defects = dict[str, Bool[Array, "..."]]
# The kinds that are needed below their own files, which fill this in.
late = SimpleNamespace()


class Protocol(Coordinates):
    """The methods that a subclass of `Structure` may override."""

    dim: eqx.AbstractVar[int]
    # Whether the leaves are entries of A, which may then be indefinite, and not of a root.
    holds_entries: ClassVar[bool] = True
    holds_inverse: ClassVar[bool] = False
    # Whether `explicit_inverse` is of the same kind, and as cheap.
    inverts_cheaply: ClassVar[bool] = False

    @abc.abstractmethod
    def to_dense(self) -> Float[Array, "... d d"]:
        """A as an array."""

    def fallback(self) -> "Structure":
        """The same matrix as a more general kind, which does whatever this one does not."""
        return late.Dense.unchecked(self.to_dense())

    # What it can be read as

    def as_diagonal(self) -> "Diagonal | None":
        """A as `Diagonal`, if that holds it."""
        return None

    def as_low_rank(self) -> "Diagonal | LowRank | None":
        """A as a diagonal plus a Gram matrix, if it is stored as one."""
        return self.as_diagonal()

    @property
    def low_rank(self) -> int | None:
        """The rank by which A differs from a diagonal, if all its calls are linear in d."""
        return None if (terms := self.as_low_rank()) is None else terms.root_width - self.dim

    @property
    def is_structured(self) -> bool:
        """Whether `factorization` costs far less than d^3."""
        return self.low_rank is not None

    @property
    def rounds_entries(self) -> bool:
        """Whether it has only half the digits that a root of it would."""
        return self.holds_entries and self.low_rank is None

    def expansion(self) -> Expansion:
        """A as a diagonal and terms of either sign, if it has a `low_rank`."""
        return cast("Structure", self.as_low_rank()).expansion()

    def diagonal_blocks(self, sizes: tuple[int, ...] | None = None) -> "list[Structure] | None":
        """Its blocks, if nothing lies outside them: those of the given `sizes`, or its own."""
        if sizes is None or (diagonal := self.as_diagonal()) is None:
            return None
        return [diagonal.unchecked(part) for part in split_rows(diagonal.diag, sizes, -1)]

    # Products and roots

    def diagonal(self) -> Float[Array, "... d"]:
        """The diagonal of A."""
        return self.fallback().diagonal()

    def diagonal_root(self) -> Vector:
        """The roots of the diagonal. At zero their slope is infinite, and given as NaN."""
        squares = self.diagonal()
        return length(squares, squares[..., None][..., :0]) + no_derivative(squares == 0, squares)

    def matmat(self, columns: Matrix) -> Matrix:
        """A X."""
        return self.fallback().matmat(columns)

    def quadratic_form(self, x: Vector) -> Scalar:
        """x^T A x. As a sum of squares, it keeps its digits along directions where A is small."""
        if self.holds_entries:
            return total(x * self.matmat(x[..., None])[..., 0])
        return squared_norm(self.root_matmat(x[..., None], transpose=True)[..., 0])

    def factorization(self) -> Factor:
        """A square root of a definite A, for solves and determinants."""
        return self.fallback().factorization()

    @property
    def root_width(self) -> int:
        """The number of columns of R. If that is d, R is also the root in `factorization`."""
        return self.fallback().root_width

    def root_matmat(self, columns: Matrix, transpose: bool = False) -> Matrix:
        """R X or R^T X, for a root R R^T = A that exists when A is singular too."""
        return self.fallback().root_matmat(columns, transpose)

    def root(self) -> Matrix:
        """R as an array."""
        return self.root_matmat(jnp.eye(self.root_width, dtype=self.dtype))

    def remainder(self) -> Remainder:
        """What R leaves out of the derivative of A."""
        return self.fallback().remainder() if self.holds_entries else Remainder()

    def add_remainder(self, lower: Square, loadings: Matrix) -> Square:
        """A triangular root of B R R^T B^T and more, with what it lacks of that derivative."""
        return self.remainder().add_to(lower, loadings)

    def root_kinks(self, where: Array | bool = True) -> Vector:
        """Zeros, with a derivative of NaN in each row of R whose slope is infinite, if `where`."""
        return jnp.zeros(self.dim, self.dtype)

    def sorted_root(self, inverse: bool = False) -> Matrix:
        """A root of A or A^-1, at most d wide, whose derivative is accurate in any units."""
        return self.fallback().sorted_root(inverse)

    def to_cholesky(self) -> "Cholesky":
        """A semidefinite A as its triangular factor."""
        return self.fallback().to_cholesky()

    def spectrum(self, k: int, smallest: bool = False) -> Spectrum:
        """The k largest or smallest eigenpairs, as accurate as the leaves allow."""
        return self.fallback().spectrum(k, smallest)

    # Inverses

    def inverse(self) -> "Structure":
        """A^-1, with nothing computed. Inverting twice gives this matrix back."""
        return late.Inverse(self)

    def explicit_inverse(self) -> "Structure":
        """A^-1, computed."""
        return self.fallback().explicit_inverse()

    def masked_inverse(self, mask: Mask) -> "Structure":
        """The inverse of a `masked_submatrix` under `mask`, continued by zeros."""
        return self.explicit_inverse().zero_rows(~mask)

    def updates_inverse(self, k: int) -> bool:
        """Whether `inverse_updated` with k vectors is the cheap way to observe them."""
        return self.low_rank is not None and self.low_rank + k < self.dim

    def inverse_updated(self, vectors: Matrix) -> "Structure":
        """(A^-1 + V V^T)^-1, which exists when A is singular too."""
        return cast("Structure", self.as_low_rank()).inverse_updated(vectors)

    def tilted(self, diag: Vector) -> tuple["Structure", Scalar]:
        """(A^-1 + E)^-1 and log det(I + A E), for E = diag(`diag`), if it has a `low_rank`."""
        return cast("Structure", self.as_low_rank()).tilted(diag)

    def gain(self, diag: Vector, x: Vector) -> Vector:
        """A (A + D)^-1 x, for a positive D = diag(`diag`), if it has a `low_rank`."""
        return cast("Structure", self.as_low_rank()).gain(diag, x)

    # Partitions

    def submatrix(self, index: Index, others: Index) -> "Structure":
        """The principal block A[index, index]; `others` is the complement."""
        return self.fallback().submatrix(index, others)

    def masked_submatrix(self, mask: Mask) -> "Structure":
        """The block under `mask`, continued by the identity to full size."""
        return self.fallback().masked_submatrix(mask)

    def schur_complement(
        self, given: Index, rest: Index, x: Vector, semidefinite: bool
    ) -> tuple[Vector, "Structure"]:
        """A_rg A_gg^-1 x, and A_rr - A_rg A_gg^-1 A_gr.

        If A is `semidefinite`, rounding must not make the complement less so.
        """
        return self.fallback().schur_complement(given, rest, x, semidefinite)

    def masked_schur_complement(self, mask: Mask, x: Vector) -> tuple[Vector, "Structure"]:
        """The same at full size, for a semidefinite A and an x that is zero outside `mask`.

        The complement has zero rows under `mask`, and the vector's entries there mean nothing.
        """
        return self.fallback().masked_schur_complement(mask, x)

    def minimize(self, given: Index, rest: Index, x: Vector) -> tuple[Vector, "Structure"]:
        """-A_rr^-1 A_rg x, the rest of the v with v[given] = x and least v^T A v; and A_rr."""
        block, pull = self.submatrix(rest, given), self.matmat(given.embed(x, self.dim)[..., None])
        return -block.factorization().inverse_matmat(rest.take(pull, -2))[..., 0], block

    def masked_minimize(self, mask: Mask, x: Vector) -> tuple[Vector, "Structure"]:
        """The same at full size, for an x that is zero outside `mask`."""
        block, pull = self.masked_submatrix(~mask), self.matmat(x[..., None])
        pull = jnp.where(mask[..., None], 0, pull)
        return -block.factorization().inverse_matmat(pull)[..., 0], block

    def zero_rows(self, mask: Mask) -> Self:
        """With zeros under `mask`, if the first event axis of each leaf runs over the rows."""
        return self.map_leaves(
            lambda leaf, ndim: jnp.where(mask[..., None] if ndim == 2 else mask, 0, leaf)
        )

    # Sums

    def scaled(self, multiple: Scalar, root: Scalar) -> "Structure":
        """`multiple` times A. `root` is either square root of that number."""
        return self.fallback().scaled(multiple, root)

    def shifted(self, multiple: Scalar) -> "Structure":
        """A + `multiple` I."""
        return self.plus_diagonal(multiple[..., None] + jnp.zeros(self.dim, multiple.dtype))

    def plus_diagonal(self, diag: Vector) -> "Structure":
        """A + diag(`diag`)."""
        return self.fallback().plus_diagonal(diag)

    def updated(self, vectors: Matrix) -> "Structure":
        """A + V V^T."""
        return self.fallback().updated(vectors)

    def downdated(self, vectors: Matrix) -> "Structure":
        """A - V V^T."""
        return self.fallback().downdated(vectors)

    def added_to(self, other: "Structure") -> "Structure | None":
        """A + B, if A can be added to B at the cost of B's own kind."""
        terms = self.as_low_rank()
        if terms is None or other.low_rank is None:
            return None
        diag, factor, _ = terms.expansion()
        other = other.plus_diagonal(diag)
        return other if terms.as_diagonal() else other.updated(factor)

    def plus(self, other: Any, semidefinite: bool = True) -> "Structure":
        """A + B, in the cheapest structure that holds it. Neither need be `semidefinite`."""
        if found := other.added_to(self) or self.added_to(other):
            return found
        if pairs := matching_blocks(self, other):
            owner: Any = self if self.diagonal_blocks() else other
            return owner.unchecked(tuple(a.plus(b, semidefinite) for a, b in pairs))
        if not semidefinite or self.rounds_entries or other.rounds_entries:
            return late.Dense.unchecked(self.to_dense() + other.to_dense())
        lower = self.remainder().add_to(lower_root(beside(self.root(), other.root())))
        return late.Cholesky.unchecked(other.remainder().add_to(lower))

    def compressed(self, rank: int) -> "Structure":
        """`compress`. A matrix with no diagonal term is whitened by its own diagonal."""
        terms = self.as_low_rank()
        terms = terms or late.LowRank.unchecked(jnp.zeros(self.dim, self.dtype), self.root())
        return terms.compressed(rank)

    # Pairs. None leaves them to the general formulas in `divergence`.

    def trace_against(self, other: "Structure") -> Scalar | None:
        """tr(B^-1 A)."""
        return None

    def divergence_from(self, other: "Structure") -> Scalar | None:
        """tr(B^-1 A) - d - log det(B^-1 A)."""
        return None

    # Validity

    def checked(self) -> Self:
        """A covariance with NaN for a negative variance, which a sum could hide."""
        return self

    def defects(self, semidefinite: bool) -> Defects:
        """What, besides entries that are not finite, can make this matrix invalid."""
        return self.fallback().defects(semidefinite) if self.holds_entries else {}

    def is_definite(self) -> Bool[Array, "..."]:
        """Whether A is positive definite beyond its rounding."""
        if self.rounds_entries:
            return self.fallback().is_definite()
        return jnp.isfinite(self.factorization().logdet())

    def exact_rows(self) -> Mask:
        """The rows that may have no variance beyond what the rows before them explain."""
        return self.fallback().exact_rows()


def matching_blocks(a: Any, b: Any) -> "list[tuple[Structure, Structure]]":
    """The pairs of diagonal blocks, if one matrix is made of blocks and the other fits them."""
    own = a.diagonal_blocks() or b.diagonal_blocks() or ()
    sizes = tuple(block.dim for block in own)
    if sizes and (first := a.diagonal_blocks(sizes)) and (second := b.diagonal_blocks(sizes)):
        return list(zip(first, second, strict=True))
    return []


def defects_of_parts(parts: "dict[str, Structure]", semidefinite: bool) -> Defects:
    """The defects of the named structures that another is made of."""
    return {
        f"has a part, {name}, that {message}": flags
        for name, part in parts.items()
        for message, flags in part.defects(semidefinite).items()
    }
