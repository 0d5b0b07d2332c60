"""From input as users hold it to floating arrays of one width."""

from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from gaussjax.core.containers import check_labels, is_masked, is_sparse, not_numbers, to_array
from gaussjax.core.known import keeping_known
from gaussjax.core.pytree import Node, NodeType
from gaussjax.core.shapes import check_array

# A JAX or NumPy array, a nested list, a Python number, or a pandas Series or DataFrame.
Values = Any
_WIDTHS = np.dtype(np.float32), np.dtype(np.float64)


class Widthless(NamedTuple):
    """A list or an integer array: like a Python number, it takes the width of what it meets."""

    values: Any


def read_numbers(name: str, value: Values) -> Any:
    if type(value) is np.ndarray and value.dtype in _WIDTHS:
        return value.copy("K")
    if isinstance(value, Node):
        return _owned(value) if value._layout.is_borrowed else value
    if value is None or isinstance(value, eqx.Module):
        return value
    if type(value) in (int, float):
        return float(value)
    array = to_array(name, value)
    check_real(name, array)
    if isinstance(value, jax.Array):
        return value
    if array.dtype.kind in "iub":
        return Widthless(array.astype(float))
    if not array.dtype.isnative or array.dtype.itemsize > 8:
        # Files may hold the other byte order, or extended precision. JAX takes neither.
        array = array.astype(np.float64 if array.dtype.itemsize > 4 else np.float32)
    is_literal = isinstance(value, list | tuple) and all(
        type(leaf) in (int, float) for leaf in jax.tree.leaves(value)
    )
    return Widthless(array) if is_literal else array


def _owned(tree: Any) -> Any:
    return jax.tree.map(lambda leaf: leaf.copy() if isinstance(leaf, np.ndarray) else leaf, tree)


def check_real(name: str, array: Array | np.ndarray) -> None:
    if getattr(array.dtype, "kind", None) is None:
        raise ValueError(f"`{name}` must hold real numbers, got a key. Check the argument order.")
    if array.dtype.kind == "c":
        raise ValueError(f"`{name}` must be real, got {array.dtype}. Pass its `.real` part.")
    if array.dtype.kind in "USMm":
        raise not_numbers(name, array.dtype)


def _has_width(leaf: Any) -> bool:
    if isinstance(leaf, Widthless) or type(leaf) is float or getattr(leaf, "weak_type", False):
        return False
    return not jnp.issubdtype(leaf.dtype, jnp.integer) and leaf.dtype != bool


def promote(tree: Any) -> Any:
    leaves, structure = jax.tree.flatten(tree, is_leaf=lambda leaf: isinstance(leaf, Widthless))
    widths = {leaf.dtype for leaf in leaves if _has_width(leaf)}
    if any(width.kind == "c" for width in widths):
        raise ValueError("Inputs must be real, got a complex array. Pass its `.real` part.")
    is_wide = not widths or any(width.itemsize > 4 for width in widths)
    dtype = np.dtype(jax.dtypes.canonicalize_dtype(np.float64) if is_wide else np.float32)

    def convert(leaf: Any) -> Array:
        if isinstance(leaf, jax.Array) and leaf.dtype == dtype and not leaf.weak_type:
            return leaf
        with keeping_known(leaf):
            return jnp.asarray(leaf.values if isinstance(leaf, Widthless) else leaf, dtype)

    return structure.unflatten([convert(leaf) for leaf in leaves])


def floats(**named: Values) -> list[Any]:
    """Arrays and modules at their common width, which is float32 or float64."""
    values = list(named.values())
    for dtype in _WIDTHS:
        if _are_clean(values, dtype) and jax.dtypes.canonicalize_dtype(dtype) == dtype:
            return values
    check_labels(named)
    return promote([read_numbers(*item) for item in named.items()])


def _are_clean(values: list[Values], dtype: np.dtype) -> bool:
    """Whether these are JAX arrays of `dtype` or modules of them: usual, and quick to see."""
    for value in values:
        if isinstance(type(value), NodeType):
            if not _are_clean(jax.tree.leaves(value), dtype):
                return False
        elif not (isinstance(value, jax.Array) and value.dtype == dtype and not value.weak_type):
            return False
    return True


def float_arrays(**named: Values) -> list[Array]:
    """`floats`, for values that must all be arrays."""
    for name, value in named.items():
        check_array(name, value)
    return floats(**named)


def _false_where_hidden(part: Any) -> Any:
    return part.filled(False) if isinstance(part, np.ma.MaskedArray) else part


def read_mask(name: str, value: Values) -> Any:
    if value is None:
        return None
    # An entry of the mask that is itself hidden or missing says that nothing was observed.
    value = jax.tree.map(_false_where_hidden, value) if is_masked(value) else value
    if hasattr(value, "iloc") and np.asarray(value).dtype == object:
        value = value.to_numpy(dtype=object, na_value=False)
    is_plain = not (isinstance(value, jax.Array | list | tuple) or is_sparse(value))
    array = np.array(value) if is_plain else to_array(name, value)
    if array.dtype == object and all(isinstance(entry, bool | np.bool_) for entry in array.ravel()):
        array = array.astype(bool)
    if array.dtype != bool:
        raise ValueError(
            f"`{name}` must be boolean, True where observed; got {array.dtype}. Numbers could be "
            "indices or weights, so say which: `mask != 0`, or `~np.isnan(x)`."
        )
    return array
