"""Points where a function has no derivative, marked so that asking for one gives NaN."""

from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
from jax import lax
from jax.interpreters import ad
from jaxtyping import Array, Bool

from gaussjax.linalg.arrays import Scalar, Vector, eps, inner, nan_unless, total
from gaussjax.linalg.primitive import Kernel, Target, with_type_of
from gaussjax.linalg.product import Matrix


def no_derivative(where: Bool[Array, "..."], x: Array) -> Array:
    """Zeros, to be added to a result that has no derivative in the entries of `x` under `where`.

    Forward mode gives NaN if such an entry moves. Reverse mode cannot see that, and gives it a
    NaN gradient; that goes no further if `jnp.where` holds the entry fixed.
    """
    flags, x = (each[..., None, None] for each in (where.astype(x.dtype), x))
    return _marker(flags, x)[0][..., 0, 0]


def no_second_derivative(where: Bool[Array, "..."], x: Matrix) -> Matrix:
    """A zero for each matrix `x`, whose first derivative is zero and second NaN under `where`."""
    return _flat(where.astype(x.dtype)[..., None, None], x)[0]


def undefined_product(a: Matrix, b: Matrix) -> Matrix:
    """An entrywise product of unknown size: zero where either factor is, and NaN elsewhere.

    It marks a derivative that cannot be had, and spares those that do not depend on it.
    """
    ndim = max(a.ndim, b.ndim)
    a, b = jnp.broadcast_arrays(*(lax.broadcast_to_rank(each, ndim) for each in (a, b)))
    return _product(with_type_of(a, b), with_type_of(b, a))[0]


def length(square: Scalar, x: Vector) -> Scalar:
    """The root of `square`, a definite quadratic form in `x`.

    At x = 0 its gradient is 0, as befits a minimum, and its second derivative in x is NaN.
    """
    return _length(x[..., None, :], square[..., None, None])[0][..., 0, 0]


def with_ties(values: Vector, tied: Bool[Array, "... k"], coupled: bool) -> Vector:
    """The first k of some sorted values, where each may be `tied` with the next.

    Only a symmetric function of tied values has a derivative: reverse mode gives NaN unless their
    cotangents agree. If they are `coupled`, as eigenvalues are, the second derivative of such a
    function is not that of its arguments, and is NaN unless the function is linear.
    """
    flags = tied.astype(values.dtype)[..., None, :]
    return _ties(flags, values[..., None, :], coupled=coupled)[0][..., 0, :]


def _same(*operands: Array, **options: Any) -> list[Array]:
    return [operands[-1]]


def _nan_if_moving(target: Target, flags: Matrix, tangent: Matrix) -> list[Array]:
    return [jnp.where((flags != 0) & (tangent != 0), jnp.nan, jnp.zeros_like(tangent))]


_marker = Kernel("no_derivative", lambda target, flags, x: [jnp.zeros_like(x)], _same)
_undefined = Kernel("undefined", _nan_if_moving, _same)


def _marked_jvp(kernel: Kernel) -> None:
    kernel.defjvp(
        lambda flags, x, _, dx: (kernel(flags, x), [None] if dx is None else _undefined(flags, dx))
    )


def _undefined_transpose(cotangents: Sequence[Any], flags: Matrix, _: Any) -> list[Array | None]:
    if isinstance(cotangent := cotangents[0], ad.Zero):
        return [None, None]
    return [None, jnp.where(flags != 0, cotangent * jnp.nan, 0)]


_marked_jvp(_marker)
_marked_jvp(_undefined)
_undefined.deftranspose(_undefined_transpose)

_product = Kernel(
    "undefined_product",
    lambda target, a, b: [jnp.where((a == 0) | (b == 0), jnp.zeros_like(a), jnp.nan)],
    lambda a, b: [a * b],
    spread=False,
)


@_product.defjvp
def _product_jvp(a: Matrix, b: Matrix, da: Matrix | None, db: Matrix | None) -> tuple:
    pairs = [(x, y) for x, y in ((a, db), (b, da)) if y is not None]
    return [undefined_product(a, b)], [sum(undefined_product(*pair) for pair in pairs)]


@_product.deftranspose
def _product_transpose(cotangents: list[Any], known: Matrix, linear: Any) -> list[Array | None]:
    return [None, undefined_product(known, ad.instantiate_zeros(cotangents[0]))]


_flat = Kernel(
    "no_second_derivative",
    lambda target, flags, x: [jnp.zeros_like(x[..., :1, :1])],
    lambda flags, x: [x[..., :1, :1]],
)


@_flat.defjvp
def _flat_jvp(flags: Matrix, x: Matrix, _: None, dx: Matrix) -> tuple:
    return _flat(flags, x), [inner(no_derivative(flags != 0, x), dx)[..., None, None]]


_length = Kernel("length", lambda target, x, square: [jnp.sqrt(square)], _same)


@_length.defjvp
def _length_jvp(x: Matrix, square: Matrix, dx: Matrix | None, dsquare: Matrix | None) -> tuple:
    (result,), is_zero = _length(x, square), square == 0
    change = None
    if dsquare is not None:
        change = dsquare * jnp.where(is_zero, 0, 0.5 / jnp.where(is_zero, 1, result))
        if dx is not None and x.size:
            change = change + total(no_derivative(is_zero, x) * dx)[..., None]
    return [result], [change]


def _shifted(x: Matrix, by: int) -> Matrix:
    """Each entry's successor (1) or predecessor (-1), with zero beyond the ends."""
    zero = jnp.zeros_like(x[..., :1])
    return jnp.concatenate([x[..., 1:], zero] if by > 0 else [zero, x[..., :-1]], -1)


def _either_side(links: Matrix) -> Bool[Array, "... 1 k"]:
    return (links != 0) | (_shifted(links, -1) != 0)


def _cut_tangent(target: Target, tied: Matrix, tangent: Matrix, coupled: bool) -> list[Array]:
    """No function of the first k is symmetric in a tie that runs past them."""
    is_cut = jnp.cumprod(tied[..., ::-1], -1)[..., ::-1] != 0
    return [jnp.where(is_cut, jnp.nan, tangent)]


def _agreed_cotangent(target: Target, tied: Matrix, weights: Matrix, coupled: bool) -> list[Array]:
    differs = jnp.abs(weights - _shifted(weights, 1)) > eps(weights) ** 0.5 * jnp.abs(weights)
    # Tied eigenvalues have any basis, so one bad pair leaves no gradient for the others either.
    is_bad = (differs & (tied != 0)).any(-1, keepdims=True) & _either_side(tied)
    return [jnp.where(is_bad, jnp.nan, weights)]


_ties = Kernel("ties", lambda target, tied, values, coupled: [values], _same)
_tied_tangent = Kernel("tied_tangent", _cut_tangent, _same)
_tied_cotangent = Kernel("tied_cotangent", _agreed_cotangent, _same)


@_ties.defjvp
def _ties_jvp(tied: Matrix, values: Matrix, _: None, tangent: Matrix, coupled: bool) -> tuple:
    return _ties(tied, values, coupled=coupled), _tied_tangent(tied, tangent, coupled=coupled)


def _define_linear(kernel: Kernel, transposed: Kernel) -> None:
    @kernel.defjvp
    def jvp(tied: Matrix, x: Matrix, _: None, dx: Matrix, coupled: bool) -> tuple:
        (change,) = kernel(tied, dx, coupled=coupled)
        change = nan_unless(~_either_side(tied), change) if coupled else change
        return kernel(tied, x, coupled=coupled), [change]

    def transpose(cotangents: Sequence[Any], tied: Matrix, _: Any, coupled: bool) -> list:
        if isinstance(cotangents[0], ad.Zero):
            return [None, None]
        return [None, *transposed(tied, cotangents[0], coupled=coupled)]

    kernel.deftranspose(transpose)


_define_linear(_tied_tangent, _tied_cotangent)
_define_linear(_tied_cotangent, _tied_tangent)
