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
from gaussjax.linalg.primitive import OLD_JAXLIB, Kernel, Target, with_type_of

Matrix = Float[Array, "... rows columns"]

# GPUs and TPUs round float32 operands unless every product says otherwise.
_einsum = functools.partial(jnp.einsum, precision=lax.Precision.HIGHEST)
# Up to this many terms, a sum written out fuses with its neighbours and beats a library call.
_FEW_TERMS = 8
# In a batch on a CPU that holds for longer, as the library has a cost for each matrix.
_BATCH_TERMS = 15
_MANY_ROWS = 2**13
_BUNDLE = 8


def matmul(a: Matrix, b: Matrix, over_rows: bool = False) -> Matrix:
    """A B, with batch axes that broadcast. Say `over_rows` if A^T and B are rows of data."""
    if a.size == 0 or b.size == 0:
        return _einsum("...ij,...jk->...ik", a, b)
    return _product(with_type_of(a, b), with_type_of(b, a), over_rows=over_rows)[0]


def _multiply(target: Target, a: Matrix, b: Matrix, over_rows: bool) -> list[Array]:
    (rows, terms), columns = a.shape[-2:], b.shape[-1]
    is_batch = min(math.prod(a.shape[:-2]), math.prod(b.shape[:-2])) > 1
    if columns == 1:
        if terms > _FEW_TERMS or (terms > 4 and not is_batch and b.size > 64):
            return [_einsum("...j,...ij->...i", b[..., 0], a)[..., None]]
        products = (a[..., j] * b[..., j, :] for j in range(terms))
        return [functools.reduce(operator.add, products)[..., None]]
    if (is_batch and terms <= (_BATCH_TERMS if target.cpu else _FEW_TERMS)) or (
        terms <= _FEW_TERMS and rows * columns <= 16
    ):
        # Each entry of B is read many times, and must lie along the result's rows.
        b = materialize(target, b) if is_batch and terms > 4 and rows > 1 else b
        products = (a[..., :, j, None] * b[..., None, j, :] for j in range(terms))
        product = functools.reduce(operator.add, products)
        return [materialize(target, product) if terms > 4 else product]
    is_thin = over_rows and max(rows, columns) <= 4 and terms >= _MANY_ROWS
    if is_thin and target.cpu and not target.partitioned:
        return [_by_bundles(materialize(target, a.mT), materialize(target, b))]
    if target.cpu and OLD_JAXLIB and (is_batch or rows <= 16 < terms // 64):
        # With a transpose folded into it, a batched or very thin product takes a slow path.
        a = lax.optimization_barrier(a)
    return [_einsum("...ij,...jk->...ik", a, b)]


def _by_bundles(x: Matrix, y: Matrix) -> Matrix:
    """X^T Y. Rows too short to fill a register are joined, and the diagonal blocks added."""
    whole = x.shape[-2] // _BUNDLE * _BUNDLE
    wide = (z[..., :whole, :].reshape(*z.shape[:-2], whole // _BUNDLE, -1) for z in (x, y))
    blocks = _einsum("...ki,...kj->...ij", *wide)
    blocks = blocks.reshape(*blocks.shape[:-2], _BUNDLE, x.shape[-1], _BUNDLE, y.shape[-1])
    rest = _einsum("...ki,...kj->...ij", x[..., whole:, :], y[..., whole:, :])
    return sum((blocks[..., i, :, i, :] for i in range(_BUNDLE)), rest)


_product = Kernel(
    "matmul", _multiply, lambda a, b, over_rows: [a[..., :1] * b[..., :1, :]], spread=False
)


def _transpose(cotangents: Sequence[Any], a: Any, b: Any, **_: bool) -> list[Array | None]:
    cotangent = ad.instantiate_zeros(cotangents[0])
    if ad.is_undefined_primal(a):
        return [_summed_product(cotangent, b, a.aval.shape), None]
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

    return matmul(folded(x).mT, folded(y), over_rows=True).reshape(shape)


ad.primitive_transposes[_product.primitive] = _transpose


@_product.defjvp
def _product_jvp(
    a: Matrix, b: Matrix, da: Matrix | None, db: Matrix | None, over_rows: bool
) -> tuple:
    changes = [matmul(x, y) for x, y in ((da, b), (a, db)) if x is not None and y is not None]
    return [matmul(a, b, over_rows)], [functools.reduce(operator.add, changes)]
