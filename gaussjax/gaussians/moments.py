"""The mean and covariance of weighted data."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool

from gaussjax.core.calls import compiled
from gaussjax.core.containers import to_array
from gaussjax.core.inputs import Values
from gaussjax.core.known import is_traced
from gaussjax.core.shapes import as_vectors, check_matrix
from gaussjax.linalg.arrays import Square, Vector, nan_unless
from gaussjax.linalg.product import matmul
from gaussjax.linalg.scatter_matrix import scatter_matrix

_DEFECTS = (
    "`weights` must be finite and non-negative. For log weights, pass their `softmax`.",
    "The number of rows, or the sum of `weights`, must exceed `ddof`. Weights count as repeats, "
    "so use `ddof=0` with normalised ones.",
    "`x` must be finite, but holds NaN or infinity. Drop those rows, or give them weight 0.",
)
# The origin is the median of about this many rows, which a few outliers do not move.
_ORIGIN_ROWS = 15
# Without these bits, an integer fits the float of its own width.
_LOW_BITS = 2**11 - 1


def sample_moments(x: Values, weights: Values | None, ddof: float) -> tuple[Vector, Square]:
    """Raises on known bad data, and gives NaN for traced."""
    parts = _narrowed_rows(x, weights) | _narrowed_weights(weights, ddof)
    mean, covariance, defects = _moments(**parts)
    if not is_traced(defects):
        for message, is_found in zip(_DEFECTS, jax.device_get(defects), strict=True):
            if is_found:
                raise ValueError(message)
    return mean, covariance


def _is_wider_than_float32(array: Array | np.ndarray) -> bool:
    kind = getattr(array.dtype, "kind", None)
    return kind in ("i", "u", "f") and array.dtype.itemsize > (4 if kind == "f" else 2)


def _narrowed_rows(x: Values, weights: Values | None) -> dict[str, Values]:
    """Data that float32 would round, as the sum `origin + x + remainder` of parts that it holds."""
    if x is None or isinstance(x, eqx.Module):
        return {"x": x}
    rows = to_array("x", x)
    if rows.ndim < 2 or rows.size == 0 or not _is_wider_than_float32(rows):
        return {"x": x}
    is_integer = rows.dtype.kind != "f"
    # Lists and integers take the width of the weights.
    follows_weights = is_integer or isinstance(x, list | tuple)
    if _has_float64() and not (follows_weights and getattr(weights, "dtype", None) == np.float32):
        return {"x": x}
    if isinstance(rows, jax.Array):
        if not is_integer:
            return {"x": rows}
        low = rows & _LOW_BITS
        return {"x": rows - low, "remainder": low}
    some = rows[..., :: -(-rows.shape[-2] // _ORIGIN_ROWS), :].astype(float)
    some = np.sort(np.where(np.isfinite(some), some, 0), -2)
    origin, parts = some[..., some.shape[-2] // 2, None, :], {}
    with np.errstate(over="ignore", invalid="ignore"):
        if is_integer and np.abs(origin).max() > 2**48:
            low = rows & _LOW_BITS
            rows, parts["origin"] = (rows - low) - origin + low, origin.astype(np.float32)
        elif weights is None:
            narrow = np.subtract(rows, origin, out=np.empty_like(rows, np.float32))
            return {"x": narrow, "origin": origin.astype(np.float32)}
        # Weights can pick a cluster far from any origin, so each number is kept as two.
        narrow = rows.astype(np.float32)
        remainder = np.subtract(rows, narrow, out=np.empty_like(narrow))
    return parts | {"x": narrow, "remainder": remainder}


def _narrowed_weights(weights: Values | None, ddof: float) -> dict[str, Values]:
    """Weights that float32 might not hold, as shares of their sum, with `ddof` accounted for."""
    given = {"weights": weights, "ddof": ddof}
    if weights is None or isinstance(weights, jax.Array | eqx.Module) or _has_float64():
        return given
    wide = to_array("weights", weights)
    if is_traced((wide, ddof)) or wide.ndim == 0 or not _is_wider_than_float32(wide):
        return given
    with np.errstate(all="ignore"):
        count = np.sum(wide, -1, float, keepdims=True)
        shares = np.where(wide < 0, np.nan, wide / np.where(count > 0, count, 1))
        spare = np.where(count > ddof, (count - ddof) / count, 0)
    return {"weights": shares, "ddof": 0.0, "spare": spare}


def _has_float64() -> bool:
    return jax.dtypes.canonicalize_dtype(np.float64) == np.float64


@compiled()
def _moments(
    x: Values,
    weights: Values | None,
    ddof: Values,
    origin: Values | None = None,
    remainder: Values | None = None,
    spare: Values | None = None,
) -> tuple[Vector, Square, Bool[Array, "3"]]:
    """`spare` is the share of the weights' sum that `ddof` leaves, if that is already known."""
    check_matrix("x", x)
    if weights is None:
        weights = jnp.ones(x.shape[-2], x.dtype)
    else:
        weights = as_vectors("weights", weights, x.shape[-2], x.shape[:-2])
        is_read = jnp.isfinite(x) | (weights != 0)[..., None]
        x, remainder = jax.tree.map(lambda part: jnp.where(is_read, part, 0), (x, remainder))
    is_weight = jnp.isfinite(weights) & (weights >= 0)
    # Large weights must not overflow their sum.
    scale = jnp.where((weights > 2.0**64).any(-1, keepdims=True), 2.0**-64, 1).astype(x.dtype)
    count = (scale * weights).sum(-1, keepdims=True)
    left: Array = (count - scale * ddof) / count if spare is None else spare
    is_enough = (count > 0) & (left > 0)
    shares = nan_unless(is_weight & is_enough, scale * weights / count)
    rough = matmul(shares[..., None, :], x)
    # A second pass removes the rounding of the first, which matters far from the origin.
    centred = x - rough
    correction = matmul(shares[..., None, :], centred)
    centred = centred - correction
    if remainder is not None:
        # XLA would add the two parts first if both were constants.
        centred = centred + jax.lax.optimization_barrier(remainder)
        last = matmul(shares[..., None, :], centred)
        centred, correction = centred - last, correction + last
    spread = scatter_matrix(centred, shares / left)
    mean = (rough + correction if origin is None else rough + correction + origin)[..., 0, :]
    return mean, spread, jnp.stack([~is_weight.all(), ~is_enough.all(), ~jnp.isfinite(mean).all()])
