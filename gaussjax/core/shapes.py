"""Checks of an argument's type and shape, with errors that name it and a remedy."""

import operator
from collections.abc import Sequence
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float

from gaussjax.core.known import is_traced
from gaussjax.core.layout import Shape
from gaussjax.core.pytree import broadcast_shapes


def check_array(name: str, value: Any) -> None:
    """Raises for None or a module, which `floats` and `compiled` let through."""
    if value is None or isinstance(value, eqx.Module):
        got = "None" if value is None else type(value).__name__
        raise ValueError(
            f"`{name}` must be an array of numbers, got {got}. Check the argument order; a "
            "structure's `to_dense()` gives its array."
        )


def check_key(key: Any) -> None:
    """Raises unless `key` is one random key, typed or raw."""
    key_type = jax.typeof(key) if key is not None else None
    is_typed = key_type is not None and jnp.issubdtype(key_type.dtype, jax.dtypes.prng_key)
    if key_type is None or not (is_typed or (key_type.dtype == np.uint32 and key_type.ndim)):
        raise ValueError(
            f"`key` must be a random key, got {key_type}. Make one with `jax.random.key(seed)`."
        )
    if key_type.ndim != (0 if is_typed else 1):
        raise ValueError(
            f"`key` must be one key, got shape {key_type.shape}. One key serves a whole batch; "
            "for several, use `jax.vmap`."
        )


def as_shape(name: str, value: int | Sequence[int]) -> Shape:
    """An integer or a sequence of them, as a tuple of sizes."""
    try:
        sizes: Any = value if isinstance(value, (tuple, Sequence)) or np.ndim(value) else (value,)
        shape = tuple(map(operator.index, sizes))
        if min(shape, default=0) >= 0:
            return shape
    except TypeError:
        pass
    raise ValueError(f"`{name}` must be non-negative Python integers, such as (100,); got {value}.")


def as_size(name: str, value: Any) -> int:
    """A number of coordinates or steps, which sets a shape and so cannot be traced."""
    if (
        not is_traced(value)
        and np.ndim(value) == 0
        and np.asarray(value).dtype.kind in "iu"
        and value >= 0
    ):
        return int(value)
    raise ValueError(f"`{name}` must be a non-negative Python integer, such as 3; got {value}.")


def broadcast_batches(**shapes: Shape) -> Shape:
    """The common batch shape of named arguments."""
    try:
        return broadcast_shapes(*shapes.values())
    except ValueError:
        listed = " and ".join(f"`{name}` has {shape}" for name, shape in shapes.items())
        raise ValueError(
            f"Batch shapes must broadcast, but {listed}. Batch axes line up from the right: "
            "insert axes of size 1, or use `jax.vmap`."
        ) from None


def as_vectors(name: str, x: Any, dim: int, batch_shape: Shape = ()) -> Array:
    """`x` as vectors of length `dim` whose batch fits `batch_shape`; a scalar fills a vector."""
    check_array(name, x)
    x = jnp.asarray(x)
    if x.ndim == 0:
        return jnp.broadcast_to(x, (dim,))
    if x.shape[-1] != dim:
        remedy = f"Write a batch of scalars as `{name}[..., None]`" if dim == 1 else None
        raise ValueError(
            f"`{name}` must have shape (..., {dim}), got {x.shape}. "
            f"{remedy or 'Put the coordinates, all of them, on the last axis'}."
        )
    broadcast_batches(**{"self": batch_shape, name: x.shape[:-1]})
    return x


def as_mask(mask: Any, x: Float[Array, "... d"], batch_shape: Shape) -> Bool[Array, "... d"]:
    """`mask` as boolean vectors that fit the data `x` and a batch of models."""
    batch_shape = broadcast_batches(self=batch_shape, data=x.shape[:-1])
    return as_vectors("mask", mask, x.shape[-1], batch_shape)


def check_matrix(name: str, x: Array, rows: int | None = None, columns: int | None = None) -> None:
    """Raises unless `x` is a batch of matrices with those of the two sizes that are given."""
    check_array(name, x)
    if x.ndim < 2 or rows not in (None, x.shape[-2]) or columns not in (None, x.shape[-1]):
        expected = f"(..., {'n' if rows is None else rows}, {'k' if columns is None else columns})"
        remedy = (
            f"Write one column as `{name}[:, None]` and one row as `{name}[None, :]`"
            if x.ndim < 2
            else "Check its size, and whether it is transposed"
        )
        raise ValueError(f"`{name}` must have shape {expected}, got {x.shape}. {remedy}.")


def check_square(name: str, x: Array) -> None:
    """Raises unless `x` is a batch of square matrices."""
    check_array(name, x)
    if x.ndim < 2 or x.shape[-1] != x.shape[-2]:
        remedy = (
            "For variances use `Diagonal`"
            if x.ndim < 2
            else "For data use `MomentGaussian.from_samples`, and for a factor `LowRank`"
        )
        raise ValueError(f"`{name}` must be square, (..., d, d), got {x.shape}. {remedy}.")
