"""The check that float64 data on the host survive being narrowed to float32."""

import functools
import inspect
from collections.abc import Callable
from typing import Any, cast

import jax
import numpy as np

from gaussjax.core.calls import method
from gaussjax.core.containers import to_array
from gaussjax.core.inputs import Values
from gaussjax.core.known import are_known, is_traced, keeping_known

# The check reads at most this many steps of this many sequences.
_STEPS, _SEQUENCES = 256, 16
# Data have drowned if their rounding exceeds this share of the noise that they are to resolve.
_SHARE = 0.03


def refusing_drowned_data[Function: Callable[..., Any]](function: Function) -> Function:
    """Checks the `y` and `mask` of a chain's compiled method before they are narrowed."""
    names = list(inspect.signature(function).parameters)

    @functools.wraps(function, updated=())
    def checked(*args: Any, **kwargs: Any) -> Any:
        given = dict(zip(names, args, strict=False), **kwargs)
        y, mask = given.get("y"), given.get("mask")
        is_on_host = y is not None and not isinstance(y, jax.Array) and not is_traced((y, mask))
        if is_on_host and jax.dtypes.canonicalize_dtype(np.float64) == np.float32:
            _check(given["self"], y, mask)
        return function(*args, **kwargs)

    return cast(Function, method(checked))


def _check(model: Any, y: Values, mask: Values | None) -> None:
    y = np.asarray(to_array("y", y))
    if y.dtype.kind not in "fi" or y.dtype == np.float32 or y.ndim < 2 or y.size == 0:
        return
    try:
        is_seen = np.broadcast_to(np.asarray(True if mask is None else mask, bool), y.shape)
    except ValueError:
        return  # The call itself names what is wrong with the mask.
    y, is_seen = (x[..., -_STEPS:, :] for x in (y, is_seen))
    count = y[..., 0, 0].size
    chosen = np.unravel_index(np.arange(0, count, -(-count // _SEQUENCES)), (1, *y.shape[:-2]))
    with np.errstate(all="ignore"):
        y = np.where(is_seen[None][chosen], y[None][chosen], np.nan).astype(np.float64)
        rounding = _typical(y - y.astype(np.float32))
        # Data that are rough beside their rounding have kept their noise.
        is_drowned = rounding > _SHARE * _typical(np.diff(y, 2, axis=1))
        if not is_drowned.any() or y.shape[-1] != model.observation_dim:
            return
        if are_known(model):
            noise = _noise(model)
        else:
            noise = _typical(y - np.fmax.reduce(y, 1, keepdims=True))
        # A constant series has nothing to lose.
        is_drowned &= (rounding > _SHARE * noise) & (noise > 2**-20 * rounding)
    if is_drowned.any():
        raise ValueError(
            f"`y` loses its variation in float32: values near {np.nanmax(np.abs(y)):.3g} round by "
            f"{rounding[is_drowned].max():.2g}. Enable x64 with "
            '`jax.config.update("jax_enable_x64", True)`, or centre the data and the model by '
            "subtracting a level or trend on the host."
        )


def _typical(x: np.ndarray) -> np.ndarray:
    """The root mean square of the finite entries of each sequence and sensor."""
    is_finite = np.isfinite(x)
    return np.sqrt((np.where(is_finite, x, 0) ** 2).sum(1) / np.maximum(is_finite.sum(1), 1))


def _noise(model: Any) -> np.ndarray:
    """The standard deviation of the noise that one step adds to each sensor."""

    def largest(x: Any, ndim: int) -> np.ndarray:
        x = np.abs(np.asarray(x, np.float64))
        return x.max(tuple(range(x.ndim - ndim)), initial=0)

    with keeping_known(model):
        process, sensor = (
            largest(each.noise.diagonal(), 1) for each in (model.transition, model.observation)
        )
    transition, observation = (
        largest(each.matrix, 2) ** 2 for each in (model.transition, model.observation)
    )
    return np.sqrt(sensor + observation @ np.where(process > 0, process, transition @ process))
