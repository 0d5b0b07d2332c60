"""A (x) B + s I, in O(m^3 + n^3) time and O(m^2 + n^2) memory.

A vector is an m x n matrix X flattened by rows, which the product takes to A X B. With no shift,
each operation is that of the factors. With one, solves go through `ShiftedKronecker`.
"""

import functools
from collections.abc import Callable
from typing import Self, TypeGuard, cast, final

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Float, PyTree

from gaussjax.core.calls import compiled
from gaussjax.core.inputs import Values, floats
from gaussjax.core.shapes import broadcast_batches, check_array
from gaussjax.linalg.arrays import (
    Mask,
    Scalar,
    Square,
    Vector,
    eps,
    nan_unless,
    padded,
    stacked,
    total,
)
from gaussjax.linalg.kronecker import both_sides, flat_outer, kron, squares_of_points
from gaussjax.linalg.primitive import shortcut
from gaussjax.linalg.product import Matrix, matmul
from gaussjax.linalg.ratios import log_ratio
from gaussjax.linalg.remainder import Remainder
from gaussjax.linalg.semidefinite import clear_rounding
from gaussjax.linalg.tangents import with_value
from gaussjax.linalg.triangular import invert_lower
from gaussjax.structures.cholesky import Cholesky
from gaussjax.structures.conversion import densified
from gaussjax.structures.coordinates import inverse_squareplus, squareplus
from gaussjax.structures.dense import Dense
from gaussjax.structures.diagonal import Diagonal
from gaussjax.structures.divergence import divergence, trace_of_solve
from gaussjax.structures.factor import CompositeFactor, Factor, TriangularFactor
from gaussjax.structures.isotropic import Isotropic
from gaussjax.structures.partition import Index, columnwise
from gaussjax.structures.protocol import Defects, defects_of_parts
from gaussjax.structures.shifted_kronecker import ShiftedKronecker
from gaussjax.structures.structure import Structure
from gaussjax.structures.validation import as_structure

# From this many columns for each row on, a product with a factor's inverse beats substitution.
_MANY_COLUMNS = 8
# The terms of the plain formula for a divergence may be this many times the result.
_MOST_CANCELLATION = 64


@final
class Kronecker(Structure):
    """The matrix A (x) B + `shift` I. Coordinate i n + j is entry (i, j) of an m x n matrix.

    Args:
        a: A, over the m rows, as a structure or an array.
        b: B, over the n columns. Like A, it may be singular if there is a shift.
        shift: a non-negative number or a batch of them, or None for no shift.
    """

    a: Structure
    b: Structure
    shift: Float[Array, "..."] | None

    def __init__(self, a: Structure | Values, b: Structure | Values, shift: Values | None = None):
        if shift is not None:
            check_array("shift", shift)
        a, b, self.shift = floats(a=a, b=b, shift=shift)
        self.a, self.b = as_structure("a", a, None), as_structure("b", b, None)
        shifts = () if self.shift is None else self.shift.shape
        broadcast_batches(a=self.a.batch_shape, b=self.b.batch_shape, shift=shifts)

    @property
    def event_ndims(self) -> dict[str, int]:  # pyright: ignore
        return {} if self.shift is None else {"shift": 0}

    @property
    def dim(self) -> int:
        return self.a.dim * self.b.dim

    @property
    def holds_entries(self) -> bool:  # pyright: ignore
        return self.a.holds_entries and self.b.holds_entries

    @property
    def is_structured(self) -> bool:
        return True

    @property
    def _shift(self) -> Isotropic:
        shift = jnp.zeros((), self.dtype) if self.shift is None else self.shift
        return Isotropic.unchecked(shift, self.dim)

    def _map(self, function: Callable, shift: Callable = lambda shift: shift) -> Self:
        moved = None if self.shift is None else shift(self.shift)
        return self.unchecked(function(self.a), function(self.b), moved)

    @compiled()
    def to_dense(self) -> Float[Array, "... d d"]:
        return kron(self.a.to_dense(), self.b.to_dense()) + self._shift.to_dense()

    @compiled()
    def diagonal(self) -> Float[Array, "... d"]:
        return flat_outer(self.a.diagonal(), self.b.diagonal()) + self._shift.diagonal()

    def fallback(self) -> Structure:
        return densified(self)

    def inverse(self) -> Structure:
        return self._map(lambda part: part.inverse()) if self.shift is None else super().inverse()

    def matmat(self, columns: Matrix) -> Matrix:
        product = both_sides(self.a.matmat, self.b.matmat, self.a.dim, self.b.dim, columns)
        return product if self.shift is None else product + self.shift[..., None, None] * columns

    def factorization(self) -> Factor:
        return _KroneckerFactor(self.a, self.b) if self.shift is None else self._in_eigenbasis()

    def _in_eigenbasis(self) -> ShiftedKronecker:
        return ShiftedKronecker(self.a, self.b, self._shift.variance)

    @property
    def root_width(self) -> int:
        width = self.a.root_width * self.b.root_width
        if self.shift is not None:
            return width + self.dim
        # A root that is square only by chance gets a spare column, as it is not `factorization`'s.
        return width + (width == self.dim and self.a.root_width != self.a.dim)

    def root_matmat(self, columns: Matrix, transpose: bool = False) -> Matrix:
        a, b = (functools.partial(x.root_matmat, transpose=transpose) for x in (self.a, self.b))
        m, n = self.a.root_width, self.b.root_width
        if not transpose:
            product = both_sides(a, b, m, n, columns[..., : m * n, :])
            noise = columns[..., m * n :, :]
            return product if self.shift is None else product + self._shift.root_matmat(noise)
        product = both_sides(a, b, self.a.dim, self.b.dim, columns)
        if self.shift is None:
            return padded(product.mT, after=self.root_width - m * n).mT
        return stacked(product, self._shift.root_matmat(columns))

    def root_kinks(self, where: Array | bool = True) -> Vector:
        a, b = (part.root_kinks(where) for part in (self.a, self.b))
        both = flat_outer(a, jnp.ones_like(b)) + flat_outer(jnp.ones_like(a), b)
        return both + self._shift.root_kinks(where)

    def remainder(self) -> Remainder:
        return self._remainder(jnp.eye(self.dim, dtype=self.dtype))

    def add_remainder(self, lower: Square, loadings: Matrix) -> Square:
        return self._remainder(loadings).add_to(lower)

    def _remainder(self, loadings: Matrix) -> Remainder:
        a, b, sizes = self.a.remainder(), self.b.remainder(), (self.a.dim, self.b.dim)
        shift = Remainder() if self.shift is None else self._shift.remainder()

        def multiply(columns: Matrix) -> Matrix:
            first = both_sides(a.matmat, lambda x: self.b.matmat(x) - b.matmat(x), *sizes, columns)
            return (
                first + both_sides(self.a.matmat, b.matmat, *sizes, columns) + shift.matmat(columns)
            )

        return Remainder.of_parts([a, b, shift], multiply, loadings)

    def to_cholesky(self) -> Cholesky:
        return Cholesky.from_root(self.root())

    def _rows(self, *indices: Index) -> list[Index] | None:
        """The rows that these coordinates make up, if they are known to be whole ones."""
        found, n = [], self.b.dim
        for index in indices:
            if (known := index.known()) is None or n == 0:
                return None
            if len(rows := np.unique(known // n)) * n != len(known):
                return None
            found.append(Index.of(rows, self.a.dim))
        return found

    def submatrix(self, index: Index, others: Index) -> Structure:
        if (rows := self._rows(index, others)) is None:
            return super().submatrix(index, others)
        return self.unchecked(self.a.submatrix(*rows), self.b, self.shift)

    def schur_complement(
        self, given: Index, rest: Index, x: Vector, semidefinite: bool
    ) -> tuple[Vector, Structure]:
        if (rows := self._rows(given, rest)) is None or given.size == 0 or rest.size == 0:
            return super().schur_complement(given, rest, x, semidefinite)
        if self.shift is None:
            regress = functools.partial(self.a.schur_complement, *rows, semidefinite=semidefinite)
            columns = x.reshape(*x.shape[:-1], rows[0].size, self.b.dim)
            shifts, a = columnwise(regress, columns, self.a.batch_shape)
            return shifts.reshape(*shifts.shape[:-2], rest.size), self.unchecked(a, self.b, None)
        seen = cast(Kronecker, self.submatrix(given, rest))._in_eigenbasis()
        units = rows[1].embed(jnp.eye(rows[1].size, dtype=self.dtype), self.a.dim)
        cross, own = (each.take(self.a.matmat(units.mT), -2) for each in rows)
        shift, schur = seen.regress(cross, own, x)
        if semidefinite:
            values = lax.stop_gradient(seen.pivots())
            ratios = values / values.max(-1, keepdims=True)
            schur = clear_rounding(schur, rest.take(self.diagonal()), ratios)
        return shift, Dense.unchecked(schur)

    def scaled(self, multiple: Scalar, root: Scalar) -> Self:
        shift = None if self.shift is None else multiple * self.shift
        return self.unchecked(self.a.scaled(multiple, root), self.b, shift)

    def shifted(self, multiple: Scalar) -> Self:
        return self.unchecked(self.a, self.b, self._shift.variance + multiple)

    def trace_against(self, other: Structure) -> Scalar | None:
        if not self._is_like(other):
            return None
        if other.shift is not None:
            return other._in_eigenbasis().trace_of_solve(self.a, self.b, self._shift.variance)
        trace = trace_of_solve(self.a, other.a) * trace_of_solve(self.b, other.b)
        if self.shift is None:
            return trace
        return trace + self.shift * total(other.inverse().diagonal())

    def divergence_from(self, other: Structure) -> Scalar | None:
        if other.as_diagonal():
            # The way to any diagonal leads through this matrix's own.
            own = self._map(lambda part: Diagonal.unchecked(part.diagonal()))
            return divergence(self, own) + divergence(Diagonal.unchecked(own.diagonal()), other)
        if not self._is_like(other):
            return None
        trace, logdets = cast(Scalar, self.trace_against(other)), (self.logdet(), other.logdet())
        plain = trace - self.dim - logdets[0] + logdets[1]
        p, q, quick = lax.stop_gradient((self, other, plain))
        if p.shift is not None or q.shift is not None:
            return with_value(plain, p._in_eigenbasis().divergence_from(q._in_eigenbasis()))
        is_safe = trace + self.dim + abs(logdets[0]) + abs(logdets[1]) < _MOST_CANCELLATION * quick
        careful = functools.partial(_divergence_of_products, (p.a, q.a), (p.b, q.b))
        return with_value(plain, shortcut(is_safe, lambda: quick, careful))

    def _is_like(self, other: Structure) -> "TypeGuard[Kronecker]":
        return isinstance(other, Kronecker) and other.a.dim == self.a.dim and self.dim > 0

    def checked(self) -> Self:
        return self._map(lambda part: part.checked(), lambda shift: nan_unless(shift >= 0, shift))

    def defects(self, semidefinite: bool) -> Defects:
        found = defects_of_parts({"`a`": self.a, "`b`": self.b}, semidefinite)
        return found | {"has a negative `shift`. Pass a variance": self._shift.variance < 0}

    def is_definite(self) -> Bool[Array, "..."]:
        if self.shift is None:
            return self.a.is_definite() & self.b.is_definite()
        return jnp.isfinite(self.logdet())

    def exact_rows(self) -> Mask:
        is_noisy = flat_outer(~self.a.exact_rows(), ~self.b.exact_rows())
        return ~is_noisy & self._shift.exact_rows()

    def unconstrained(self) -> Self:
        return self._map(lambda x: x.unconstrained(), lambda s: inverse_squareplus(jnp.sqrt(s)))

    def constrained(self) -> Self:
        return self._map(lambda part: part.constrained(), lambda shift: squareplus(shift) ** 2)

    def zero_stretch(self) -> PyTree:
        shift = None if self.shift is None else self._shift.zero_stretch()
        return self.a.zero_stretch(), self.b.zero_stretch(), shift

    def stretched(self, stretch: PyTree) -> Self:
        def damped(part: Structure, step: PyTree, copies: int) -> Structure:
            return part.stretched(jax.tree.map(lambda x: x / max(copies, 1) ** 0.5, step))

        a, b = damped(self.a, stretch[0], self.b.dim), damped(self.b, stretch[1], self.a.dim)
        shift = None if self.shift is None else self._shift.stretched(stretch[2]).variance
        return self.unchecked(a, b, shift)

    def metric(self) -> Structure:
        return self._map(lambda part: part.metric())


def _divergence_of_products(*pairs: tuple[Structure, Structure]) -> Scalar:
    """n D_a + m D_b + t_a t_b, where D is a pair's divergence, and t its trace less its size.

    A multiple can move from one factor to the other. Where it makes t_a zero, nothing cancels.
    """
    (p, q), (other_p, other_q) = sorted(pairs, key=lambda pair: pair[0].dim)
    ratio = trace_of_solve(p, q) / p.dim
    # Equal factors must stay equal, and far ones need not be exactly balanced.
    ratio = jnp.where(jnp.abs(ratio - 1) > 16 * eps(ratio), ratio, 1)
    p, other_p = p.scaled(1 / ratio, lax.rsqrt(ratio)), other_p.scaled(ratio, jnp.sqrt(ratio))

    def terms(p: Structure, q: Structure) -> tuple[Scalar, Scalar]:
        found, pivots = divergence(p, q), (each.factorization().pivots() for each in (p, q))
        return found, found + total(log_ratio(*pivots))

    (first, first_trace), (second, second_trace) = terms(p, q), terms(other_p, other_q)
    found = other_p.dim * first + p.dim * second
    return found + jnp.where(jnp.isinf(found), 0, first_trace * second_trace)


class _KroneckerFactor(CompositeFactor):
    def __init__(self, a: Structure, b: Structure):
        self._sizes, self._a, self._b = (a.dim, b.dim), a.factorization(), b.factorization()
        self._is_shared = not (a.batch_shape or b.batch_shape)

    def _each(self, name: str, columns: Matrix, **options: bool) -> Matrix:
        a, b = (functools.partial(getattr(each, name), **options) for each in (self._a, self._b))
        return both_sides(a, b, *self._sizes, columns)

    def inverse_quadratic(self, x: Vector) -> Scalar:
        if not self._is_shared:
            return super().inverse_quadratic(x)

        def solve(factor: Factor, columns: Matrix) -> Matrix:
            size, count = columns.shape
            if isinstance(factor, TriangularFactor) and count >= _MANY_COLUMNS * size:
                return matmul(invert_lower(factor.lower), columns)
            return factor.solve(columns)

        a, b = (functools.partial(solve, factor) for factor in (self._a, self._b))
        return squares_of_points(a, b, jnp.ones(self._sizes, x.dtype), x)

    def logdet(self) -> Scalar:
        return self._sizes[1] * self._a.logdet() + self._sizes[0] * self._b.logdet()

    def pivots(self) -> Vector:
        return flat_outer(self._a.pivots(), self._b.pivots())

    def inverse_diagonal(self) -> Vector:
        return flat_outer(self._a.inverse_diagonal(), self._b.inverse_diagonal())
