"""Reading what holds a user's numbers: lists, NumPy and masked arrays, and pandas objects."""

import itertools
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.core import Tracer
from jaxtyping import Array


def to_array(name: str, value: Any) -> Array | np.ndarray:
    """`value` as a JAX array, or as a NumPy array that nobody else holds. Hidden entries are NaN.

    On a CPU, JAX may use a NumPy array's own memory, and reads it after the call has returned.
    """
    if isinstance(value, jax.Array):
        return value
    if is_sparse(value):
        raise ValueError(
            f"`{name}` must be a dense array, got a sparse {type(value).__name__}. Pass "
            f"`{name}.todense()`."
        )
    kinds = set(map(type, _parts(value)))
    if any(issubclass(kind, np.ma.MaskedArray) for kind in kinds):
        value = jax.tree.map(_filled, value)
    try:
        is_traced = any(issubclass(kind, Tracer) for kind in kinds)
        array = jnp.asarray(value) if is_traced else np.array(value)
    except (TypeError, ValueError) as error:
        raise ValueError(
            f"`{name}` must be a rectangular array of real numbers, got {type(value).__name__} "
            f"({error}). Give every row the same length."
        ) from None
    if array.dtype != object:
        return array
    # pandas' nullable columns arrive as objects, and its missing value is not a number.
    is_pandas = hasattr(value, "to_numpy")
    entries: Any = value.to_numpy(dtype=object, na_value=np.nan) if is_pandas else array
    for kind in set(map(type, entries.flat)) - {type(None)}:
        # `float` would parse a string, and count a date's ticks in whatever unit it has.
        if not hasattr(kind, "__float__") or issubclass(kind, str | np.datetime64 | np.timedelta64):
            raise not_numbers(name, kind.__name__)
    return entries.astype(float)


def not_numbers(name: str, got: Any) -> ValueError:
    """The error for dates, text and other objects."""
    return ValueError(
        f"`{name}` must hold real numbers, got {got}. Keep a frame's numeric columns with "
        f'`{name}.select_dtypes("number", exclude="timedelta")`, and give dates a unit, as in '
        '`(dates - dates.min()) / np.timedelta64(1, "D")`.'
    )


def is_sparse(value: Any) -> bool:
    """Whether this is a sparse matrix of SciPy's or JAX's."""
    return hasattr(type(value), "todense")


def _parts(value: Any) -> list[Any]:
    return jax.tree.leaves(value) if isinstance(value, (list, tuple)) else [value]


def _filled(part: Any) -> Any:
    if not isinstance(part, np.ma.MaskedArray):
        return part
    if not np.ma.is_masked(part):
        return part.data
    dtype = np.result_type(part.dtype, np.float32) if part.dtype.kind in "biuf" else object
    return np.ma.filled(part.astype(dtype), np.nan)


def is_masked(value: Any) -> bool:
    """Whether this is a masked array with hidden entries, or a list that holds one."""
    return any(
        isinstance(part, np.ma.MaskedArray) and np.ma.is_masked(part) for part in _parts(value)
    )


def unhidden(value: Any) -> np.ndarray:
    """Which entries of a masked array, or of a list of its rows, are there."""
    return np.logical_not(jax.tree.map(np.ma.getmaskarray, value))


def check_labels(arguments: Mapping[str, Any]) -> None:
    """Raises if pandas objects have the same labels in different orders."""
    labelled = [
        (name, part.axes)
        for name, value in arguments.items()
        for part in _parts(value)
        if hasattr(part, "iloc")
    ]
    if not labelled:
        return
    for name, axes in labelled:
        # Shuffled rows are not at odds with columns that were never named.
        if len(axes) == 2 and not any(hasattr(axis, "step") for axis in axes):
            _check_order(f"The rows and columns of `{name}`", axes[:1], axes[1:])
    # A list's rows are each compared with its first.
    firsts = dict(reversed(labelled))
    for (name, axes), (other, others) in itertools.product(firsts.items(), labelled):
        if axes is not others:
            subject = f"The rows of `{name}`" if name == other else f"`{other}` and `{name}`"
            _check_order(subject, others, axes)


def _check_order(subject: str, axes: list[Any], others: list[Any]) -> None:
    # An axis that has its twin in the other object is accounted for.
    others, left = list(others), []
    for axis in axes:
        twins = [i for i, other in enumerate(others) if axis.equals(other)]
        if twins:
            del others[twins[0]]
        else:
            left.append(axis)
    for a, b in itertools.product(left, others):
        if len(a) == len(b) and set(a) == set(b):
            raise ValueError(
                f"{subject} have the same labels in different orders, {a[:5].tolist()} and "
                f"{b[:5].tolist()}, but entries are matched by position. Put them in one order, "
                "as in `series.loc[labels]` or `frame.loc[rows, columns]`, or drop the labels "
                "with `.to_numpy()`."
            )
