"""Independent groups of coordinates, each at the cost of its own structure."""

import functools
import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, Self, final

import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, PyTree

from gaussjax.core.calls import compiled
from gaussjax.core.inputs import Values, floats
from gaussjax.core.shapes import broadcast_batches
from gaussjax.linalg.arrays import (
    Mask,
    Scalar,
    Square,
    Vector,
    joined,
    lower_blocks,
    padded,
    split_rows,
    stacked,
)
from gaussjax.linalg.product import Matrix
from gaussjax.linalg.remainder import Remainder
from gaussjax.structures.cholesky import Cholesky
from gaussjax.structures.conversion import densified
from gaussjax.structures.factor import CompositeFactor, Factor
from gaussjax.structures.partition import Index
from gaussjax.structures.protocol import Defects, defects_of_parts
from gaussjax.structures.structure import Structure
from gaussjax.structures.validation import as_structure

# A block with the coordinates of it that are in one set, and those that are in the other.
_Part = tuple[Structure, Index, Index]


@final
class BlockDiagonal(Structure):
    """The matrix with `blocks` along its diagonal: structures or arrays, of any sizes."""

    blocks: tuple[Structure, ...]

    def __init__(self, *blocks: Structure | Values):
        if not blocks or any(isinstance(x, Structure) for x in _listed(blocks[0])):
            raise ValueError("`BlockDiagonal` needs a block. Pass a list of them as `*blocks`.")
        named = {f"blocks[{i}]": block for i, block in enumerate(blocks)}
        found = zip(named, floats(**named), strict=True)
        self.blocks = tuple(as_structure(name, block, None) for name, block in found)
        shapes = (block.batch_shape for block in self.blocks)
        broadcast_batches(**dict(zip(named, shapes, strict=True)))

    @property
    def _sizes(self) -> tuple[int, ...]:
        return tuple(block.dim for block in self.blocks)

    @property
    def dim(self) -> int:
        return sum(self._sizes)

    @property
    def holds_entries(self) -> bool:  # pyright: ignore
        return all(block.holds_entries for block in self.blocks)

    @property
    def is_structured(self) -> bool:
        return True

    def _zip(self, *vectors: Array) -> Iterator[tuple]:
        """Each block, with its part of each vector."""
        return zip(self.blocks, *(split_rows(x, self._sizes, -1) for x in vectors), strict=True)

    def _of(self, blocks: Iterable[Structure]) -> Self:
        return self.unchecked(tuple(blocks))

    @compiled()
    def to_dense(self) -> Float[Array, "... d d"]:
        return _assembled([block.to_dense() for block in self.blocks])

    @compiled()
    def diagonal(self) -> Float[Array, "... d"]:
        return joined(*(block.diagonal() for block in self.blocks))

    def diagonal_root(self) -> Vector:
        return joined(*(block.diagonal_root() for block in self.blocks))

    def fallback(self) -> Structure:
        return densified(self)

    def diagonal_blocks(self, sizes: tuple[int, ...] | None = None) -> list[Structure] | None:
        return list(self.blocks) if sizes in (None, self._sizes) else None

    def inverse(self) -> Self:
        return self._of(block.inverse() for block in self.blocks)

    def explicit_inverse(self) -> Self:
        return self._of(block.explicit_inverse() for block in self.blocks)

    def matmat(self, columns: Matrix) -> Matrix:
        return _blockwise([block.matmat for block in self.blocks], self._sizes, columns)

    def quadratic_form(self, x: Vector) -> Scalar:
        return _sum(block.quadratic_form(part) for block, part in self._zip(x))

    def factorization(self) -> Factor:
        return _BlockFactor(self)

    @property
    def root_width(self) -> int:
        widths = tuple(block.root_width for block in self.blocks)
        # A root that is square only by chance gets a spare column, as it is not `factorization`'s.
        return sum(widths) + (sum(widths) == self.dim and widths != self._sizes)

    def root_matmat(self, columns: Matrix, transpose: bool = False) -> Matrix:
        widths = [block.root_width for block in self.blocks]
        products = [functools.partial(b.root_matmat, transpose=transpose) for b in self.blocks]
        if not transpose:
            return _blockwise(products, widths, columns[..., : sum(widths), :])
        result = _blockwise(products, self._sizes, columns)
        return padded(result.mT, after=self.root_width - sum(widths)).mT

    def root_kinks(self, where: Array | bool = True) -> Vector:
        return joined(*(block.root_kinks(where) for block in self.blocks))

    def remainder(self) -> Remainder:
        return self._remainder(jnp.eye(self.dim, dtype=self.dtype))

    def add_remainder(self, lower: Square, loadings: Matrix) -> Square:
        return self._remainder(loadings).add_to(lower)

    def _remainder(self, loadings: Matrix) -> Remainder:
        parts = [block.remainder() for block in self.blocks]
        multiply = functools.partial(_blockwise, [part.matmat for part in parts], self._sizes)
        return Remainder.of_parts(parts, multiply, loadings)

    def to_cholesky(self) -> Cholesky:
        return Cholesky.unchecked(_assembled([b.to_cholesky().root() for b in self.blocks]))

    def _parts(self, first: Index, second: Index) -> list[_Part] | None:
        """None unless it is known, while tracing, how many coordinates each block gets."""
        if (known := (first.known(), second.known()))[0] is None or known[1] is None:
            return None
        parts, start = [], 0
        for block in self.blocks:
            local = (x[(x >= start) & (x < start + block.dim)] - start for x in known)  # pyright: ignore
            parts.append((block, *(Index.of(x, block.dim) for x in local)))
            start += block.dim
        return parts

    def submatrix(self, index: Index, others: Index) -> Structure:
        if (parts := self._parts(index, others)) is None or index.size == 0:
            return super().submatrix(index, others)
        return self._of(b.submatrix(i, j) if j.size else b for b, i, j in parts if i.size)

    def schur_complement(
        self, given: Index, rest: Index, x: Vector, semidefinite: bool
    ) -> tuple[Vector, Structure]:
        if (parts := self._parts(given, rest)) is None or rest.size == 0:
            return super().schur_complement(given, rest, x, semidefinite)
        pieces = split_rows(x, [own.size for _, own, _ in parts], -1)
        return self._joined(
            b.schur_complement(i, j, piece, semidefinite)
            if i.size
            else (jnp.zeros((*x.shape[:-1], b.dim), x.dtype), b)
            for (b, i, j), piece in zip(parts, pieces, strict=True)
            if j.size
        )

    def masked_submatrix(self, mask: Mask) -> Self:
        return self._of(block.masked_submatrix(part) for block, part in self._zip(mask))

    def masked_schur_complement(self, mask: Mask, x: Vector) -> tuple[Vector, Structure]:
        return self._joined(b.masked_schur_complement(*parts) for b, *parts in self._zip(mask, x))

    def _joined(self, results: Iterable[tuple[Vector, Structure]]) -> tuple[Vector, Structure]:
        shifts, blocks = zip(*results, strict=True)
        return joined(*shifts), self._of(blocks)

    def scaled(self, multiple: Scalar, root: Scalar) -> Self:
        return self._of(block.scaled(multiple, root) for block in self.blocks)

    def shifted(self, multiple: Scalar) -> Self:
        return self._of(block.shifted(multiple) for block in self.blocks)

    def plus_diagonal(self, diag: Vector) -> Self:
        return self._of(block.plus_diagonal(part) for block, part in self._zip(diag))

    def checked(self) -> Self:
        return self._of(block.checked() for block in self.blocks)

    def defects(self, semidefinite: bool) -> Defects:
        return defects_of_parts(
            {f"block {i}": block for i, block in enumerate(self.blocks)}, semidefinite
        )

    def is_definite(self) -> Bool[Array, "..."]:
        return functools.reduce(jnp.logical_and, (block.is_definite() for block in self.blocks))

    def exact_rows(self) -> Mask:
        return joined(*(block.exact_rows() for block in self.blocks))

    def unconstrained(self) -> Self:
        return self._of(block.unconstrained() for block in self.blocks)

    def constrained(self) -> Self:
        return self._of(block.constrained() for block in self.blocks)

    def zero_stretch(self) -> PyTree:
        return [block.zero_stretch() for block in self.blocks]

    def stretched(self, stretch: PyTree) -> Self:
        return self._of(b.stretched(part) for b, part in zip(self.blocks, stretch, strict=True))

    def metric(self) -> Structure:
        return self._of(block.metric() for block in self.blocks)


def _listed(block: Any) -> Sequence[Any]:
    return block if isinstance(block, list | tuple) else ()


def _sum(terms: Iterable[Scalar]) -> Scalar:
    return functools.reduce(jnp.add, terms)


def _assembled(blocks: list[Square]) -> Square:
    starts = itertools.accumulate((block.shape[-1] for block in blocks), initial=0)
    return lower_blocks([[padded(block, before=next(starts))] for block in blocks])


def _blockwise(functions: Sequence[Callable], sizes: Sequence[int], columns: Matrix) -> Matrix:
    pairs = zip(functions, split_rows(columns, sizes), strict=True)
    return stacked(*(function(rows) for function, rows in pairs))


class _BlockFactor(CompositeFactor):
    def __init__(self, matrix: BlockDiagonal):
        self._sizes, self._factors = matrix._sizes, [b.factorization() for b in matrix.blocks]

    def _each(self, name: str, columns: Matrix, **options: bool) -> Matrix:
        methods = [functools.partial(getattr(each, name), **options) for each in self._factors]
        return _blockwise(methods, self._sizes, columns)

    def inverse_quadratic(self, x: Vector) -> Scalar:
        parts = zip(self._factors, split_rows(x, self._sizes, -1), strict=True)
        return _sum(factor.inverse_quadratic(part) for factor, part in parts)

    def logdet(self) -> Scalar:
        return _sum(factor.logdet() for factor in self._factors)

    def pivots(self) -> Vector:
        return joined(*(factor.pivots() for factor in self._factors))

    def inverse_diagonal(self) -> Vector:
        return joined(*(factor.inverse_diagonal() for factor in self._factors))
