"""A step of steepest descent in the KL geometry of Gaussians.

    K' = K + 2 r dL/dS,    m' = m - r K'^-1 dL/dm

for step size r. With R R^T = S, it is computed as M = R^T K' R = I + 2 r R^T (dL/dS) R, which
does not depend on the units of the coordinates.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from gaussjax.core.inputs import Values, floats
from gaussjax.core.known import is_traced
from gaussjax.core.promotion import standard_promotion
from gaussjax.gaussians.forms import MomentGaussian, NaturalGaussian
from gaussjax.gaussians.gaussian import Gaussian
from gaussjax.linalg.arrays import Scalar, Square, Vector, diagonal, eps, eye_like
from gaussjax.linalg.product import matmul
from gaussjax.linalg.triangular import cholesky
from gaussjax.structures.cholesky import Cholesky
from gaussjax.structures.structure import Structure
from gaussjax.training.parameters import scalar_loss
from gaussjax.training.unconstrain import to_free

# A pivot of M within this many roundings of zero may truly be zero.
_ROUNDINGS = 4
# A log-concave problem keeps M above (1 - r) I. Rounding must not take it under this share of that.
_SLACK = 0.9


def natural_gradient_step[G: Gaussian](
    loss: Callable[[G], Any], gaussian: G, step_size: Values
) -> tuple[G, Float[Array, ""]]:
    """One natural gradient step on `loss(gaussian)`: the new Gaussian, and the loss before it.

    K' = K + 2 r dL/dS and m' = m - r K'^-1 dL/dm, so r = 1 solves a conjugate problem. A step
    is shortened until K' is at least K / 2, unless r <= 1 and K' is above 0.9 (1 - r) K, as it is
    in any log-concave problem. The form and structure are kept, and a `NaturalGaussian` comes
    back normalised. O(d^3), or O(d) for `Diagonal`.
    """
    gaussian, step_size = _read_arguments(gaussian, step_size)
    value, slopes = jax.value_and_grad(lambda step: scalar_loss(loss(_nudged(gaussian, *step))))(
        _origin(gaussian)
    )
    return _descend(gaussian, *slopes, step_size), value


def _read_arguments(gaussian: Any, step_size: Values) -> tuple[Any, Array]:
    if not isinstance(gaussian, Gaussian):
        raise ValueError(
            f"`gaussian` must be a Gaussian, got {type(gaussian).__name__}. Use `fit` for a tree."
        )
    if not (_is_diagonal(_stored(gaussian)) or _stored(gaussian).holds_any_matrix):
        raise ValueError(
            "`gaussian` must hold `Dense`, `Cholesky` or `Diagonal`, since a natural gradient step "
            "does not keep another structure, such as a low rank. Pass `gaussian.factorize()`, or "
            "use `fit`."
        )
    if not is_traced(step_size):
        known = np.asarray(step_size)
        if known.dtype.kind not in "iuf" or not (np.isfinite(known) & (known >= 0)).all():
            raise ValueError(f"`step_size` must be finite and non-negative, got {step_size}.")
    if np.ndim(step_size):
        raise ValueError(f"`step_size` must be a scalar, got shape {np.shape(step_size)}.")
    if not is_traced(gaussian):
        to_free("gaussian", gaussian)
    # Each element of a batch gets a precision of its own.
    return gaussian.expand(gaussian.batch_shape), floats(step_size=step_size, like=gaussian)[0]


def _stored(gaussian: Gaussian) -> Any:
    """Whichever of the covariance and the precision is held as arrays."""
    return gaussian.precision if gaussian.covariance.holds_inverse else gaussian.covariance


def _is_diagonal(matrix: Structure) -> bool:
    return matrix.inverts_cheaply and matrix.as_diagonal() is matrix


def _like(gaussian: Gaussian, mean: Vector, stored: Structure) -> Any:
    covariance = stored.inverse() if gaussian.covariance.holds_inverse else stored
    moments = MomentGaussian.unchecked(mean, covariance)
    return moments.to_natural() if isinstance(gaussian, NaturalGaussian) else moments


@jax.jit
@standard_promotion()
def _origin(gaussian: Gaussian) -> tuple[Vector, Array]:
    return jnp.zeros_like(gaussian.mean), jnp.zeros_like(jax.tree.leaves(_stored(gaussian))[0])


@jax.jit
@standard_promotion()
def _nudged(gaussian: Gaussian, shift: Vector, stretch: Array) -> Any:
    """The Gaussian with mean m + `shift`, and stored root L (I + `stretch`)."""
    stored = _stored(gaussian)
    if _is_diagonal(stored):
        stored = stored.unchecked(stored.diag * (1 + stretch) ** 2)
    else:
        lower = matmul(
            jnp.tril(stored.factorization().lower), eye_like(stretch) + jnp.tril(stretch)
        )
        stored = stored.with_cholesky(lower)
    return _like(gaussian, gaussian.mean + shift, stored)


@jax.jit
@standard_promotion()
def _descend(gaussian: Gaussian, slope: Vector, pull: Array, step_size: Array) -> Any:
    stored, is_precision = _stored(gaussian), gaussian.covariance.holds_inverse
    step_size = step_size.astype(slope.dtype)
    # Stretching the precision shrinks the covariance.
    pull = -pull if is_precision else pull
    if _is_diagonal(stored):
        is_safe = 1 - _floor(step_size) + step_size * pull > _ROUNDINGS * eps(pull)
        rates = jnp.where(is_safe, step_size, -0.5 / jnp.where(is_safe, -1, pull))
        ratio = 1 + rates * pull
        stored = stored.unchecked(stored.diag * ratio if is_precision else stored.diag / ratio)
    else:
        curvature = pull + jnp.tril(pull, -1).mT
        # The inverse of the factor of M in reverse order is the factor of M^-1.
        curvature = curvature if is_precision else curvature[..., ::-1, ::-1]
        rates = _safe_share(*jax.lax.stop_gradient((curvature, step_size)))[..., None] * step_size
        root = cholesky(eye_like(pull) + rates[..., None] * curvature)
        root = root if is_precision else Cholesky.of_inverse(root).lower
        lower = matmul(jnp.tril(stored.factorization().lower), root)
        stored = stored.with_cholesky(lower, definite=True)
    covariance = stored.inverse() if is_precision else stored
    return _like(gaussian, gaussian.mean - covariance.matvec(rates * slope), stored)


def _floor(step_size: Array) -> Array:
    """The least eigenvalue of M in a full step. Near zero, noise would throw the mean far away."""
    return jnp.where(step_size > 1, 0.5, jnp.minimum(0.5, _SLACK * (1 - step_size)))


def _safe_share(curvature: Square, step_size: Array) -> Scalar:
    """The share of the step to take: 1 if M is above its floor, else one that keeps M > I / 2."""

    def fails(share: Scalar) -> Array:
        floor = jnp.where(share < 1, 0.5, _floor(step_size))[..., None, None]
        change = (share * step_size)[..., None, None] * curvature
        pivots = diagonal(cholesky((1 - floor) * eye_like(curvature) + change)) ** 2
        is_definite = (jnp.isfinite(pivots) & (pivots > _ROUNDINGS * eps(pivots))).all(-1)
        return ~is_definite & (share > 0) & jnp.isfinite(curvature).all((-2, -1))

    def halve(carry: tuple[Scalar, Array]) -> tuple[Scalar, Array]:
        share = jnp.where(carry[1], carry[0] / 2, carry[0])
        return share, fails(share)

    start = jnp.full_like(curvature[..., 0, 0], 2)
    return jax.lax.while_loop(lambda carry: carry[1].any(), halve, (start, start > 0))[0]
