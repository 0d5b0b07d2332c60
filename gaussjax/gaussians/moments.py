"""The mean and covariance of weighted data."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool

from gaussjax.inputs import Values, as_vectors, check_matrix, compiled, is_traced
from gaussjax.linalg.arrays import Square, Vector, matmul, nan_unless
from gaussjax.linalg.scatter_matrix import scatter_matrix

_DEFECTS = (
    "`weights` must be finite and non-negative. For log weights, pass their `softmax`.",
    "The number of rows, or the sum of `weights`, must exceed `ddof`. Weights count as repeats, "
    "so use `ddof=0` with normalised ones.",
    "`x` must be finite, but holds NaN or infinity. Drop those rows, or give them weight 0.",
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
    if weights is None:
        weights = jnp.ones(x.shape[-2], x.dtype)
    else:
        weights = as_vectors("weights", weights, x.shape[-2], x.shape[:-2])
        x = jnp.where(jnp.isfinite(x) | (weights != 0)[..., None], x, 0)
    is_weight = jnp.isfinite(weights) & (weights >= 0)
    count = weights.sum(-1, keepdims=True)
    shares = nan_unless(is_weight & (count > ddof), weights / count)
    rough = matmul(shares[..., None, :], x)
    # A second pass removes the rounding of the first, which matters far from the origin.
    centred = x - rough
    correction = matmul(shares[..., None, :], centred)
    spread = scatter_matrix(centred - correction, shares * (count / (count - ddof)))
    mean = (rough + correction)[..., 0, :]
    return mean, spread, jnp.stack([~is_weight.all(), (count <= ddof).any(), jnp.isnan(mean).any()])
