"""The gains of a nearby model, written exactly in terms of this one's, to be differentiated.

A triangular root is a poor thing to differentiate: it spins fast at a small pivot, and has no
derivative where its rank changes. So each step keeps the basis that it found, and turns it only as
far as the innovation moves. What then no longer fits in a d x d root is carried as a covariance.
Nothing is inverted but the innovation's covariance, so derivatives of any order hold at any rank.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.custom_derivatives import SymbolicZero
from jaxtyping import Array

from gaussjax.core.promotion import custom_jvp
from gaussjax.linalg.arrays import (
    Square,
    beside,
    diagonal,
    eps,
    eye_like,
    gram,
    outer,
    padded,
    squared_norm,
    total,
)
from gaussjax.linalg.kinks import undefined_product
from gaussjax.linalg.orthogonal import lower_root
from gaussjax.linalg.product import Matrix, matmul
from gaussjax.linalg.tangents import live_rows, variation
from gaussjax.linalg.triangular import cholesky, invert_lower, solve_lower
from gaussjax.structures.factor import TriangularFactor
from gaussjax.systems.kalman.chain import Chain
from gaussjax.systems.kalman.gains import find_gains, steps_of
from gaussjax.systems.kalman.recursions import Series, advanced, scan_time
from gaussjax.systems.kalman.steps import Gains, Step, predict

# The relative error that a derivative may take from a detour through a vague state.
_MAX_DETOUR = 1e-3


class Excess(NamedTuple):
    """What the gains of a nearby model leave out. Each has the value zero.

    The filtered covariance is W W^T + `covariance`. The filtered error's covariance with e[t - 1]
    is W `from_state`^T + `link`, and `backward` adds to that of the backward residual.
    """

    covariance: Series
    link: Series
    backward: Series


class Filter(NamedTuple):
    """The gains, whether their memory is short, and their excess if they are differentiated."""

    gains: Gains
    has_short_memory: Array
    excess: Excess | None


def from_filter(backward: bool) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    """Turns `function(chain, filter, diffuse, parallel)` into one that finds its own filter."""

    def decorate(function: Callable[..., Any]) -> Callable[..., Any]:
        def plain(chain: Chain, diffuse: bool, parallel: bool) -> Any:
            found = find_gains(chain, backward * chain.mean.shape[-2], parallel)
            return function(chain, Filter(*found, None), diffuse, parallel)

        def rule(diffuse: bool, parallel: bool, primals: tuple, tangents: tuple) -> Any:
            leaves, structure = jax.tree.flatten(primals[0])
            changes = dict(enumerate(structure.flatten_up_to(tangents[0])))
            changes = {i: x for i, x in changes.items() if not isinstance(x, SymbolicZero)}

            def nearby(moved: dict[int, Array]) -> Any:
                chain = structure.unflatten([moved.get(i, x) for i, x in enumerate(leaves)])
                return function(chain, _nearby_filter(chain, parallel), diffuse, parallel)

            return jax.jvp(nearby, ({i: leaves[i] for i in changes},), (changes,))

        result = custom_jvp(plain, nondiff_argnums=(1, 2))
        result.defjvp(rule, symbolic_zeros=True)
        return result

    return decorate


def congruence(matrix: Matrix, middle: Square) -> Square:
    """A M A^T."""
    return matmul(matmul(matrix, middle), matrix.mT)


def _nearby_filter(chain: Chain, parallel: bool) -> Filter:
    (initial, steps), (k, d) = steps_of(chain), chain.observation.shape[-2:]
    known, is_short = find_gains(jax.tree.map(lax.stop_gradient, chain), 2 * d + k, parallel)
    # The gain times the innovation's root, which is the state's loading on the innovation.
    cross = solve_lower(known.whitener, known.gain.mT, transpose=True).mT
    steps = _with_undefined(chain, steps, known, cross)

    def step(carry: Matrix, inputs: tuple) -> tuple[Matrix, tuple[Gains, Excess]]:
        known, cross, step, sensor, process = inputs
        gains, spilled = _turn(carry[..., : 2 * d], known, cross, step)
        gains, excess = _add_noise(gains, spilled, carry[..., 2 * d :], step, sensor)
        predicted = congruence(step.transition, excess.covariance) + process
        return beside(predict(gains.root, step), predicted), (gains, excess)

    start = beside(initial, chain.initial.excess)[..., 0, :, :]
    inputs = known, cross, steps, chain.sensor.excess, chain.process.excess
    gains, excess = scan_time(step, start, inputs, chain.length)[1]
    return Filter(gains, is_short, excess)


def _with_undefined(chain: Chain, steps: Step, known: Gains, cross: Series) -> Step:
    """The steps, with a derivative of NaN in the entries of H and F for which it would be wrong.

    A change that shows a still vague state to a sharp innovation moves the filter hugely, and a
    later step takes that back. The derivative keeps the rounding of the huge part.
    """
    fixed = jax.tree.map(lax.stop_gradient, steps)
    observation, limit = fixed.observation, _MAX_DETOUR / eps(known.root)
    links = advanced(known.from_state[..., : known.root.shape[-1], :])
    before = squared_norm(beside(cross, known.root))
    after = squared_norm(predict(known.root, fixed))
    # For each state, the greatest precision that a later step jumps to.
    jumps = jnp.where((before > limit * after) & (after > 0), 1 / after, 0)
    jumps = advanced(lax.cummax(jumps, jumps.ndim - 2, reverse=True)[..., None])[..., 0]

    def is_lost(weights: Series, root: Series) -> Series:
        sharpness = squared_norm(weights.mT)
        sharpness = sharpness / sharpness.max(-2, keepdims=True)
        return (outer(sharpness, squared_norm(root) * jumps) > limit).astype(root.dtype)

    # A missing sensor has a row of zeros and unit noise, which says nothing of its sharpness.
    is_blank = (observation == 0).all(-1)[..., None, :]
    sensors = is_lost(jnp.where(is_blank, 0, known.whitener), known.root)
    moves = is_lost(advanced(matmul(known.whitener, observation)), matmul(known.root, links))
    if chain.spill is None:
        undefined = undefined_product(sensors, variation(steps.observation))
    else:
        undefined = undefined_product(sensors.max(-2, keepdims=True), chain.spill.sensors)
        undefined = undefined.sum((-2, -1), keepdims=True) + chain.spill.undefined
    return steps._replace(
        observation=steps.observation + undefined,
        transition=steps.transition + undefined_product(moves, variation(steps.transition)),
    )


def _turn(predicted: Matrix, known: Gains, cross: Matrix, step: Step) -> tuple[Gains, Matrix]:
    """The step in its known basis (u, e, rest), and the state's loading on that rest."""
    k, d = step.observation.shape[-2:]
    columns = beside(known.from_innovation, known.from_state, known.residual)
    moved = matmul(variation(predicted), columns[..., : 2 * d, :])
    state = padded(beside(cross, known.root), after=2 * d + k)
    seen = (
        matmul(step.observation, moved)
        + matmul(variation(step.observation), state)
        + matmul(variation(step.sensor), columns[..., 2 * d :, :])
    )
    seen = matmul(known.whitener, seen)
    # The triangular part turns nothing, and may be huge: a sharp sensor beside a vague one.
    is_lower = lax.broadcast_to_rank(jnp.tri(*seen.shape[-2:], dtype=bool), seen.ndim)
    shear = _plus_identity(jnp.where(is_lower, seen, 0)[..., :k])
    innovation = _plus_identity(solve_lower(shear, jnp.where(is_lower, 0, seen)))
    scale = cholesky(gram(innovation), symmetric=True)
    unit, scale = solve_lower(scale, innovation), matmul(shear, scale)
    # A block reflection takes the old u to the new, and moves the other directions least.
    normal = _plus_identity(unit[..., :k])
    inverse = invert_lower(cholesky(gram(normal), symmetric=True))
    tilt = matmul(matmul(normal.mT, gram(inverse.mT)), unit[..., k:])

    def turned(rows: Matrix) -> tuple[Matrix, Matrix, Matrix]:
        along = matmul(rows, unit.mT)
        rest = rows[..., k:] - matmul(along + rows[..., :k], tilt)
        return along, rest[..., :d], rest[..., d:]

    cross, root, spilled = turned(state + moved)
    whitener = solve_lower(scale, known.whitener)
    logdet = known.logdet + TriangularFactor(scale).logdet()[..., None, None]
    backward = turned(columns[..., :d, :])
    return Gains(whitener, logdet, matmul(cross, whitener), root, *backward), spilled


def _add_noise(
    gains: Gains, spilled: Matrix, predicted: Square, step: Step, sensor: Square
) -> tuple[Gains, Excess]:
    """The step with covariances added to the state and the sensor, by Joseph's form."""
    loadings = matmul(gains.whitener, step.observation)
    kept = _plus_identity(-matmul(gains.gain, step.observation))
    added = congruence(loadings, predicted) + congruence(gains.whitener, sensor)
    scale = cholesky(_plus_identity(added), symmetric=True)
    inverse = invert_lower(scale)
    whitener = matmul(inverse, gains.whitener)
    shared = matmul(matmul(kept, predicted), step.observation.mT) - matmul(gains.gain, sensor)
    cross = matmul(shared, whitener.mT)
    from_innovation = matmul(gains.from_innovation, inverse.mT)
    covariance = congruence(kept, predicted) + congruence(gains.gain, sensor)
    excess = Excess(
        covariance + gram(spilled) - gram(cross),
        matmul(spilled, gains.residual.mT) - matmul(cross, from_innovation.mT),
        congruence(from_innovation, variation(gram(scale.mT))),
    )
    gains = gains._replace(
        whitener=whitener,
        logdet=gains.logdet + TriangularFactor(scale).logdet()[..., None, None],
        gain=gains.gain + matmul(cross, whitener),
        from_innovation=from_innovation,
    )
    return gains, excess


def _plus_identity(x: Matrix) -> Matrix:
    return x + lax.broadcast_to_rank(jnp.eye(*x.shape[-2:], dtype=x.dtype), x.ndim)


def root_with_excess(root: Series, excess: Series, chain: Chain) -> Series:
    """The triangular root of R R^T + `excess`, for an excess whose value is zero.

    No root can follow a variance that grows from zero, so that derivative is NaN.
    """
    lower = lower_root(root)
    is_live = live_rows(lower)[..., None]
    identity = lax.broadcast_to_rank(eye_like(lower), lower.ndim)
    inverse = jnp.where(is_live.mT, invert_lower(jnp.where(is_live, lower, identity)), 0)
    whitened = congruence(inverse, excess)
    scale = cholesky(_plus_identity(whitened), symmetric=True)
    outside = matmul(excess, inverse.mT) - matmul(lower, whitened)
    dependent = solve_lower(scale, outside.mT).mT
    lost = at_zero_variances(jnp.where(is_live, 0, identity), chain)
    return matmul(lower, scale) + jnp.where(is_live, 0, dependent) + lost


def at_zero_variances(flags: Series, chain: Chain) -> Series:
    """Zeros. Where `flags` is not zero, their derivative in a noise variance of zero is NaN."""
    noises = chain.initial, chain.process, chain.sensor
    growth = sum(total(diagonal(noise.excess)).sum(-1)[..., None, None, None] for noise in noises)
    return undefined_product(flags, jnp.asarray(growth))
