"""Small array operations that broadcast over batch axes and keep full precision."""

import functools
import itertools
import operator
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax.custom_derivatives import SymbolicZero
from jaxtyping import Array, Bool, Float

from gaussjax.core.promotion import custom_jvp
from gaussjax.linalg.memory import computed_once, materialize
from gaussjax.linalg.primitive import Kernel, Target
from gaussjax.linalg.product import Matrix, matmul

Square = Float[Array, "... d d"]
Vector = Float[Array, "... d"]
Scalar = Float[Array, "..."]
Mask = Bool[Array, "... d"]

# XLA's reductions and products cost more than the arithmetic on axes this short.
_SHORT_AXIS = 8
_LONG_AXIS = 128


def eps(x: Array) -> float:
    """The spacing of `x`'s type at 1."""
    return float(jnp.finfo(x.dtype).eps)


def eye_like(x: Matrix) -> Square:
    """The identity with as many rows as `x`."""
    return jnp.eye(x.shape[-2], dtype=x.dtype)


def total(x: Vector) -> Scalar:
    """The sum over the last axis."""
    return _total(x)[0] if x.size else x.sum(-1)


def _add_up(target: Target, x: Vector) -> list[Array]:
    if x.shape[-1] <= _SHORT_AXIS:
        return [materialize(target, functools.reduce(operator.add, jnp.unstack(x, axis=-1)))]
    return [x.sum(-1)]


_total = Kernel("total", _add_up, lambda x: [x.sum(-1)])
_total.deflinear(lambda cotangent, shape: jnp.broadcast_to(cotangent[..., None], shape))


def least(x: Vector) -> Scalar:
    """The minimum over the last axis."""
    if 0 < x.shape[-1] <= _SHORT_AXIS:
        return functools.reduce(jnp.minimum, jnp.unstack(x, axis=-1))
    return x.min(-1, initial=jnp.inf)


def squared_norm(x: Vector) -> Scalar:
    """The sum of squares over the last axis."""
    return total(x * x)


def matvec(a: Matrix, x: Vector) -> Vector:
    """A x."""
    return matmul(a, x[..., None])[..., 0]


def transposed(a: Matrix) -> Matrix:
    """A^T, laid out by its own rows."""
    return computed_once(a.mT) if min(a.shape[-2:]) > 1 else a.mT


@custom_jvp
def row_products(a: Matrix, b: Matrix) -> Matrix:
    """A B^T, whose cotangents are computed in the layout of A and B."""
    return matmul(a, b.mT)


row_products.defjvps(
    lambda da, result, a, b: matmul(da, b.mT), lambda db, result, a, b: matmul(db, a.mT).mT
)


def gram(root: Matrix) -> Square:
    """R R^T."""
    return matmul(root, root.mT)


def outer(x: Vector, y: Vector) -> Matrix:
    """x y^T."""
    return x[..., :, None] * y[..., None, :]


def inner(a: Matrix, b: Matrix) -> Scalar:
    """The sum of the products of matching entries."""
    product = a * b
    # Long rows gain nothing by being joined, and may be sharded.
    if max(product.shape[-2:]) <= _SHORT_AXIS // 2 or product.shape[-1] >= _LONG_AXIS:
        return total(total(product))
    return total(product.reshape(*product.shape[:-2], product.shape[-2] * product.shape[-1]))


def diagonal(a: Square) -> Vector:
    """The main diagonal."""
    return _diagonal(a)[0] if a.shape[-1] > 1 else a.reshape(*a.shape[:-2], a.shape[-1])


def _read_diagonal(target: Target, a: Square) -> list[Array]:
    d = a.shape[-1]
    flat = a.reshape(*a.shape[:-2], d * d)
    return [materialize(target, jax.lax.slice_in_dim(flat, 0, d * d, d + 1, flat.ndim - 1))]


# JAX's own is a gather, whose transpose is a scatter.
_diagonal = Kernel("diagonal", _read_diagonal, lambda a: [a[..., 0]])
_diagonal.deflinear(lambda cotangent, shape: diagonal_matrix(computed_once(cotangent)))


def diagonal_matrix(x: Vector) -> Square:
    """diag(x)."""
    return jnp.where(jnp.eye(x.shape[-1], dtype=bool), x[..., None], 0)


def mirrored(a: Square) -> Square:
    """A^T, to be read beside A."""
    # Rows this far apart collide in the cache, unless the transpose runs by itself and is tiled.
    return transposed(a) if a.shape[-1] % 256 == 0 else a.mT


def symmetric_part(a: Square) -> Square:
    """(A + A^T) / 2."""
    # Halving first keeps the sum in range.
    return a / 2 + mirrored(a) / 2


def safe_sqrt(x: Array) -> Array:
    """The square root, with derivative zero at zero, where the rank must not change."""
    return jnp.where(x == 0, 0, jnp.sqrt(jnp.where(x == 0, 1, x)))


@custom_jvp
def quotient(a: Array | float, b: Array) -> Array:
    """a / b. JAX's own derivative squares b, which leaves the range of float32 for a variance."""
    return a / b


@functools.partial(quotient.defjvp, symbolic_zeros=True)
def _quotient_jvp(primals: tuple[Array, Array], tangents: tuple[Array, Array]) -> tuple:
    (a, b), (da, db) = primals, tangents
    # Products with the reciprocal, as XLA would turn a / b / b into a / b^2.
    result, reciprocal = quotient(a, b), quotient(1.0, b)
    change = 0 if isinstance(da, SymbolicZero) else da * reciprocal
    return result, change if isinstance(db, SymbolicZero) else change - result * (db * reciprocal)


def nan_unless(valid: Bool[Array, "..."], x: Array) -> Array:
    """`x` where `valid`, and NaN elsewhere, in its derivatives too."""
    return x * jnp.where(valid, 1, jnp.nan).astype(x.dtype)


def broadcast_matrices(*matrices: Matrix) -> list[Matrix]:
    """The matrices with their batch axes made equal."""
    batch = np.broadcast_shapes(*(matrix.shape[:-2] for matrix in matrices))
    return [jnp.broadcast_to(matrix, batch + matrix.shape[-2:]) for matrix in matrices]


def beside(*matrices: Matrix) -> Matrix:
    """[A, B, ...]."""
    return jnp.concatenate(broadcast_matrices(*matrices), axis=-1)


def stacked(*matrices: Matrix) -> Matrix:
    """[A; B; ...]."""
    return jnp.concatenate(broadcast_matrices(*matrices), axis=-2)


def joined(*vectors: Vector) -> Vector:
    """The vectors end to end."""
    return stacked(*(vector[..., None] for vector in vectors))[..., 0]


def padded(a: Matrix, before: int = 0, after: int = 0) -> Matrix:
    """A with columns of zeros on either side."""
    return jnp.pad(a, [(0, 0)] * (a.ndim - 1) + [(before, after)])


def lower_blocks(blocks: Sequence[Sequence[Matrix]]) -> Matrix:
    """The block matrix with these rows of blocks, the shorter ones padded with zeros."""
    rows = [beside(*row) for row in blocks]
    width = max(row.shape[-1] for row in rows)
    return stacked(*(padded(row, after=width - row.shape[-1]) for row in rows))


def split_rows(a: Array, sizes: Sequence[int], axis: int = -2) -> list[Array]:
    """The pieces of those sizes, which undoes `stacked`."""
    return jnp.split(a, list(itertools.accumulate(sizes[:-1])), axis)


def smallest_variance(like: Array) -> float:
    """A variance that stands for zero, with room to compute with its reciprocal."""
    return float(jnp.finfo(like.dtype).tiny) / eps(like)


def negligible_variance(others: Array) -> Array:
    """One that stands for zero beside `others`. Rounding a root of those adds eps^2 of them."""
    return jnp.maximum(eps(others) ** 3 * jax.lax.stop_gradient(others), smallest_variance(others))
