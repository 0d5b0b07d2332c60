"""One step of the covariance recursion, in working precision and in twice that.

Write the filtered state as x[t] = mean + W e[t], with e[t] standard normal. One triangularisation
of the joint root of (y[t], x[t], e[t - 1]) then gives the filter's step and the smoother's too,
and neither inverts a state covariance.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool

from gaussjax.gaussians.bayes.joint_root import nan_if_redundant
from gaussjax.linalg.arrays import Square, beside, diagonal, eps, lower_blocks, matvec, total
from gaussjax.linalg.lanes import loop, power_of_two
from gaussjax.linalg.orthogonal import Conditional, lower_root, one_pass
from gaussjax.linalg.primitive import Kernel
from gaussjax.linalg.product import Matrix, matmul
from gaussjax.linalg.triangular import invert_lower
from gaussjax.structures.cholesky import Cholesky
from gaussjax.structures.factor import TriangularFactor
from gaussjax.systems.kalman.double_word import Double
from gaussjax.systems.kalman.recursions import TIME, Series

# A pivot may be this much smaller than the terms it came from, in working precision.
_MAX_CANCELLATION = 256


class Step(NamedTuple):
    """H, the root of R, F and the root of Q."""

    observation: Series
    sensor: Series
    transition: Series
    process: Series


class Gains(NamedTuple):
    """What each step does to the innovation v, whose whitened form is u = `whitener` v.

    The filtered mean moves by `gain` v, and `root` is W. The joint root's columns stand for
    e[t - 1], the process noise and the sensor noise. As many of those as were asked for equal
    `from_innovation` u[t] + `from_state` e[t] + `residual` noise.
    """

    whitener: Series
    logdet: Series
    gain: Series
    root: Series
    from_innovation: Series
    from_state: Series
    residual: Series

    @classmethod
    def of(cls, lower: Series, steps: Step) -> "Gains":
        """From the triangular joint roots."""
        k, d = steps.observation.shape[-2:]
        parts = Conditional.split(lower, k)
        given = nan_if_redundant(parts, Cholesky.unchecked(steps.sensor)).given
        whitener = invert_lower(given)
        logdet = TriangularFactor(given).logdet()[..., None, None]
        gain = matmul(parts.cross[..., :d, :], whitener)
        root, below = parts.rest[..., :d, :d], parts.rest[..., d:, :]
        backward = parts.cross[..., d:, :], below[..., :d], below[..., d:]
        return cls(whitener, logdet, gain, root, *backward)


def closed_loop(transition: Series, gain: Series, observation: Series) -> Series:
    """F (I - K H), which takes one predicted mean to the next."""
    return transition - matmul(matmul(transition, gain), observation)


def joint_root(loadings: Matrix, sensor: Square, predicted: Matrix, carried: int) -> Matrix:
    """Rows for y, for x, and for the first `carried` columns themselves."""
    columns = jnp.eye(carried, dtype=predicted.dtype)
    return lower_blocks([[loadings, sensor], [predicted], [columns]])


def update(predicted: Matrix, step: Step, carried: int) -> Square:
    """The triangular joint root."""
    rows = joint_root(matmul(step.observation, predicted), step.sensor, predicted, carried)
    return _triangular_root(rows, regular=step.sensor.shape[-1])[0]


# It needs no guard of its own, as `loses_digits` tests a whole block of steps at once.
_triangular_root = Kernel(
    "triangular_root",
    lambda target, rows, regular: one_pass(target, rows)[:1],
    lambda rows, regular: [jnp.broadcast_to(rows[..., :1], (*rows.shape[:-1], rows.shape[-2]))],
)
_triangular_root.differentiate_as(lambda rows, regular: [lower_root(rows, regular)])


def predict(root: Square, step: Step) -> Matrix:
    """The next state's root."""
    return beside(matmul(step.transition, root), step.process)


def advance(predicted: Matrix, step: Step, carried: int) -> tuple[Matrix, Square]:
    """The next predicted root, and this step's triangular joint root."""
    lower, (k, d) = update(predicted, step, carried), step.observation.shape[-2:]
    return predict(lower[..., k : k + d, k : k + d], step), lower


def loses_digits(lower: Series, following: Series, steps: Step) -> Bool[Array, "... T"]:
    """Whether a pivot of `advance` cancelled too far. `following` is the last predicted root."""
    k, d = steps.observation.shape[-2:]
    rows = lower[..., : k + d, : k + d]
    sizes, allowed = total(jnp.abs(rows)), _MAX_CANCELLATION * jnp.abs(diagonal(rows))
    states = sizes[..., k:]
    terms = sizes[..., :k] + matvec(jnp.abs(steps.observation), states)
    # An exact sensor leaves pivots of zero. What they could hide must be small at the next step.
    is_exact = (diagonal(steps.sensor) == 0).any(-1, keepdims=True) & (allowed[..., k:] == 0)
    later = jnp.concatenate([states[..., 1:, :], total(jnp.abs(following))], TIME + 1)
    limit = jnp.where(is_exact, _MAX_CANCELLATION * later, allowed[..., k:])
    return (terms > allowed[..., :k]).any(-1) | (states > limit).any(-1)


def advance_precisely(predicted: Double, step: Step, carried: int) -> tuple[Double, Square]:
    """`advance`, with twice the digits."""
    k, d = step.observation.shape[-2:]
    loadings, sizes = predicted.after(step.observation), jnp.abs(predicted.high)
    rows = Double(
        joint_root(loadings.high, step.sensor, predicted.high, carried),
        joint_root(loadings.low, jnp.zeros_like(step.sensor), predicted.low, carried)
        .at[..., k + d :, :]
        .set(0),
    )
    terms = joint_root(matmul(jnp.abs(step.observation), sizes), step.sensor, sizes, carried)
    lower = _triangularize(rows, jnp.abs(terms))
    root = Double(*(each[..., k : k + d, k : k + d] for each in lower))
    return jax.tree.map(beside, root.after(step.transition), Double.of(step.process)), lower.high


def _triangularize(rows: Double, terms: Matrix) -> Double:
    """Modified Gram-Schmidt, for entries that are sums of terms as large as `terms`."""
    count, axis = rows.high.shape[-2], rows.high.ndim - 2
    positions = lax.broadcasted_iota(jnp.uint32, (count, 1), 0)
    rounding = eps(terms) ** 1.5

    def column(j: Array, state: tuple[Double, Array, Double]) -> tuple[Double, Array, Double]:
        def take(x: Double) -> Double:
            return Double(*(lax.dynamic_slice_in_dim(each, j, 1, axis) for each in x))

        rows, terms, lower = state
        # What is left of a vague prior's cancelled entry can dwarf a sharp sensor's noise.
        is_rounding = (jnp.abs(rows.high) < rounding * terms) | (positions < j)
        rows = Double(*(jnp.where(is_rounding, 0, each) for each in rows))
        row = take(rows)
        scale = power_of_two(jnp.abs(row.high).max(-1, keepdims=True))
        row = Double(*(each / scale for each in row))
        products = Double(*(each[..., None] for each in rows.times(row).total()))
        norm = Double(*(each / scale for each in take(products))).sqrt()
        norm = norm._replace(high=jnp.where(norm.high == 0, 1, norm.high))
        lengths, unit = products.over(norm), row.over(norm)
        along = lengths.times(unit)
        lower = Double(
            *(
                lax.dynamic_update_slice_in_dim(*pair, j, axis + 1)
                for pair in zip(lower, lengths, strict=True)
            )
        )
        terms = jnp.maximum(jnp.where(is_rounding, 0, terms), jnp.abs(along.high))
        return rows.minus(along), terms, lower

    empty = Double.of(jnp.zeros_like(terms, shape=(*terms.shape[:-1], count)))
    return loop(count, column, (rows, terms, empty))[2]
