"""The mean and covariance of weighted data."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool

from gaussjax.inputs import Values, as_vectors, check_matrix, compiled, is_traced
from gaussjax.linalg.arrays import Square, Vector, matmul, matvec, nan_unless, symmetric_part

_DEFECTS = (
    "`x` must be finite, but holds NaN or infinity. Drop those rows, or give them weight 0.",
    "`weights` must be finite and non-negative. For log weights, pass their `softmax`.",
    "The number of rows, or the sum of `weights`, must exceed `ddof`. Weights count as repeats, "
    "so use `ddof=0` with normalised ones.",
)


def sample_moments(x: Values, weights: Values | None, ddof: float) -> tuple[Vector, Square]:
    """Raises on known bad data, and gives NaN for traced."""
    mean, covariance, defects = _moments(x, weights, ddof)
    if not is_traced(defects):
        for message, is_found in zip(_DEFECTS, jax.device_get(defects), strict=True):
            if is_found:
                raise ValueError(message)
    return mean, covariance


@compiled()
def _moments(
    x: Values, weights: Values | None, ddof: Values
) -> tuple[Vector, Square, Bool[Array, "3"]]:
    check_matrix("x", x)
    weights = jnp.ones((), x.dtype) if weights is None else weights
    weights = as_vectors("weights", weights, x.shape[-2], x.shape[:-2])
    x = jnp.where(jnp.isfinite(x) | (weights != 0)[..., None], x, 0)
    is_weight = jnp.isfinite(weights) & (weights >= 0)
    count = weights.sum(-1, keepdims=True)
    shares = nan_unless(is_weight & (count > ddof), weights / count)
    rough = matvec(x.mT, shares)
    # A second pass removes the rounding of the first, which matters far from the origin.
    centred = x - rough[..., None, :]
    correction = matvec(centred.mT, shares)
    centred = centred - correction[..., None, :]
    spread = matmul(centred.mT, (shares * (count / (count - ddof)))[..., None] * centred)
    defects = jnp.stack([~jnp.isfinite(x).all(), ~is_weight.all(), (count <= ddof).any()])
    return rough + correction, symmetric_part(spread), defects
