"""The matrix product as a primitive, so that derivatives too get the fast form for their shape."""

import functools
import math
import operator
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
from jax import lax
from jax.interpreters import ad
from jaxtyping import Array, Float

from gaussjax.linalg.memory import materialize
from gaussjax.linalg.primitive import Kernel, Target, with_type_of

Matrix = Float[Array, "... rows columns"]

# GPUs and TPUs round float32 operands unless every product says otherwise.
_einsum = functools.partial(jnp.einsum, precision=lax.Precision.HIGHEST)
# Up to this many terms, a sum written out fuses with its neighbours and beats a library call.
_FEW_TERMS = 8
# In a batch on a CPU that holds for longer, as the library has a cost for each matrix.
_BATCH_TERMS = 15
# A library call takes as long to start as this many products take in a plain loop.
_FEW_PRODUCTS = 2048
# A CPU adds the terms of a thin product one by one, and loses 1% over a million. From this many
# on, they are added as a tree.
_MANY_TERMS = 2**11
# For a batch of matrices times vectors, the tree is the faster way from much shorter rows on.
_BATCH_MANY_TERMS = 64


def matmul(a: Matrix, b: Matrix) -> Matrix:
    """A B, with batch axes that broadcast."""
    if a.size == 0 or b.size == 0:
        return _einsum("...ij,...jk->...ik", a, b)
    return _product(with_type_of(a, b), with_type_of(b, a))[0]


def _products(a: Matrix, b: Matrix) -> int:
    batch = jnp.broadcast_shapes(a.shape[:-2], b.shape[:-2])
    return math.prod((*batch, *a.shape[-2:], b.shape[-1]))


def _is_thin(a: Matrix, b: Matrix) -> bool:
    """Whether one factor is a vector, or both nearly so, counting batch axes that it alone has."""
    products = _products(a, b)
    return products <= 3 * min(a.size, b.size) or products == max(a.size, b.size)


def _multiply(target: Target, a: Matrix, b: Matrix) -> list[Array]:
    (rows, terms), columns = a.shape[-2:], b.shape[-1]
    is_batch = min(math.prod(a.shape[:-2]), math.prod(b.shape[:-2])) > 1
    is_long = terms >= (_BATCH_MANY_TERMS if is_batch and columns == 1 else _MANY_TERMS)
    if target.cpu and is_long and _is_thin(a, b):
        if columns == 1:
            return [(a * b.mT).sum(-1, keepdims=True)]
        if rows == 1:
            return [(a.mT * b).sum(-2, keepdims=True)]
        return [(a[..., None, :] * b.mT[..., None, :, :]).sum(-1)]
    if columns == 1:
        if terms > _FEW_TERMS or (terms > 4 and not is_batch and b.size > 64):
            return [_einsum("...j,...ij->...i", b[..., 0], a)[..., None]]
        products = (a[..., j] * b[..., j, :] for j in range(terms))
        return [functools.reduce(operator.add, products)[..., None]]
    if target.cpu and rows * columns > 16 and _products(a, b) <= _FEW_PRODUCTS:
        return [(a[..., None] * b[..., None, :, :]).sum(-2)]
    if (is_batch and terms <= (_BATCH_TERMS if target.cpu else _FEW_TERMS)) or (
        terms <= _FEW_TERMS and rows * columns <= 16
    ):
        # Each entry of B is read many times, and must lie along the result's rows.
        b = materialize(target, b) if is_batch and terms > 4 and rows > 1 else b
        products = (a[..., :, j, None] * b[..., None, j, :] for j in range(terms))
        product = functools.reduce(operator.add, products)
        return [materialize(target, product) if terms > 4 else product]
    return [_einsum("...ij,...jk->...ik", a, b)]


_product = Kernel("matmul", _multiply, lambda a, b: [a[..., :1] * b[..., :1, :]], spread=False)


def _transpose(cotangents: Sequence[Any], a: Any, b: Any) -> list[Array | None]:
    cotangent = ad.instantiate_zeros(cotangents[0])
    if ad.is_undefined_primal(a):
        return [_summed_product(cotangent, b, a.aval.shape), None]
    if cotangent.shape[-1] == 1 and a.shape[-2] >= _MANY_TERMS:
        # As a row times A, this reads a tall A in place.
        row_shape = (*b.aval.shape[:-2], 1, a.shape[-1])
        return [None, _summed_product(cotangent.mT, a.mT, row_shape).mT]
    return [None, _summed_product(a.mT, cotangent.mT, b.aval.shape)]


def _summed_product(x: Matrix, y: Matrix, shape: tuple[int, ...]) -> Matrix:
    """X Y^T summed down to `shape`, with that sum as part of the product."""
    x, y = (lax.broadcast_to_rank(z, len(shape)) for z in (x, y))
    shared = [
        axis for axis, size in enumerate(shape[:-2]) if size < x.shape[axis] or size < y.shape[axis]
    ]
    if not shared:
        return matmul(x, y.mT)

    def folded(z: Matrix) -> Matrix:
        # Shared axes stay outermost, which keeps a sharded batch in place.
        z = jnp.moveaxis(z.mT, shared, range(-2 - len(shared), -2))
        return z.reshape(*z.shape[: -2 - len(shared)], -1, z.shape[-1])

    return matmul(folded(x).mT, folded(y)).reshape(shape)


_product.deftranspose(_transpose)


@_product.defjvp
def _product_jvp(a: Matrix, b: Matrix, da: Matrix | None, db: Matrix | None) -> tuple:
    changes = [matmul(x, y) for x, y in ((da, b), (a, db)) if x is not None and y is not None]
    return [matmul(a, b)], [functools.reduce(operator.add, changes)]
