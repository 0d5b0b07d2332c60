"""The covariance half of the Kalman filter, which does not depend on the data.

Write the filtered state as x[t] = mean + W e[t], with e[t] standard normal. One triangularisation
of the joint root of (y[t], x[t], e[t - 1]) then gives the filter's step and the smoother's too,
and neither inverts a state covariance.
"""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array

from gaussjax.gaussians.evidence import condition_root, nan_if_redundant
from gaussjax.linalg.arrays import (
    Matrix,
    Square,
    beside,
    broadcast_matrices,
    eps,
    eye_like,
    lower_blocks,
    matmul,
    nan_unless,
    padded,
)
from gaussjax.linalg.least_squares import has_full_rank
from gaussjax.linalg.orthogonal import Conditional, lower_root
from gaussjax.linalg.primitive import everywhere, with_batch_of
from gaussjax.linalg.triangular import invert_lower, solve_lower
from gaussjax.structures.cholesky import Cholesky
from gaussjax.structures.factor import TriangularFactor
from gaussjax.systems.chain import Chain
from gaussjax.systems.recursions import (
    TIME,
    Series,
    delayed,
    length_of,
    prefixes,
    scan_time,
)

# Steps between tests of whether a time-invariant recursion has settled.
_BLOCK = 16


class Gains(NamedTuple):
    """What each step does to the innovation v, whose whitened form is u = `whitener` v.

    The filtered mean moves by `gain` v, and `root` is W. If the backward blocks were asked for,
    e[t - 1] = `from_innovation` u[t] + `from_state` e[t] + `residual` noise.
    """

    whitener: Series
    logdet: Series
    gain: Series
    root: Series
    from_innovation: Series
    from_state: Series
    residual: Series


class _Step(NamedTuple):
    observation: Series
    sensor: Series
    transition: Series
    process: Series


def find_gains(chain: Chain, backward: bool, parallel: bool) -> Gains:
    """The gains at every time step."""
    steps = _Step(chain.observation, chain.sensor.root, chain.transition, chain.process.root)
    initial = padded(chain.initial.root, after=chain.process.root.shape[-1])
    if parallel:
        return _in_parallel(initial, steps, chain.length, backward)
    is_constant = length_of(steps) == 1 and chain.length > 2 * _BLOCK
    run = _until_settled if is_constant else _in_sequence
    return run(initial[..., 0, :, :], steps, chain.length, backward)[1]


def _update(predicted: Matrix, step: _Step, backward: bool) -> Conditional:
    if backward:
        predicted = lower_blocks([[predicted], [eye_like(predicted)]])
    return condition_root(predicted, step.observation, step.sensor)


def _predict(root: Square, step: _Step) -> Matrix:
    return beside(matmul(step.transition, root), step.process)


def _gains_of(parts: Conditional, steps: _Step) -> Gains:
    d = steps.transition.shape[-1]
    parts = parts._replace(given=nan_if_redundant(parts, Cholesky.unchecked(steps.sensor)).given)
    whitener = invert_lower(parts.given)
    logdet = TriangularFactor(parts.given).logdet()[..., None, None]
    gain = matmul(parts.cross[..., :d, :], whitener)
    root, below = parts.rest[..., :d, :d], parts.rest[..., d:, :]
    return Gains(
        whitener, logdet, gain, root, parts.cross[..., d:, :], below[..., :d], below[..., d:]
    )


def _in_sequence(
    predicted: Matrix, steps: _Step, length: int, backward: bool
) -> tuple[Matrix, Gains]:
    d = predicted.shape[-2]

    def advance(predicted: Matrix, step: _Step) -> tuple[Matrix, Conditional]:
        parts = _update(predicted, step, backward)
        return _predict(parts.rest[..., :d, :d], step), parts

    predicted, parts = scan_time(advance, predicted, steps, length)
    return predicted, _gains_of(parts, steps)


@functools.partial(jax.custom_jvp, nondiff_argnums=(2, 3))
def _until_settled(
    predicted: Matrix, steps: _Step, length: int, backward: bool
) -> tuple[Matrix, Gains]:
    """`_in_sequence`, repeating its last step once a block of them differ only by rounding."""

    def block(state: tuple[Array, Array, Matrix, Gains]) -> tuple[Array, Array, Matrix, Gains]:
        done, _, predicted, series = state
        predicted, gains = _in_sequence(predicted, steps, _BLOCK, backward)
        last = gains.root[..., -1:, :, :]
        scales = jnp.abs(last).max(-1, keepdims=True)
        is_settled = everywhere(jnp.abs(gains.root - last) <= 8 * eps(last) * scales)
        put = functools.partial(lax.dynamic_update_slice_in_dim, start_index=done, axis=TIME)
        return done + _BLOCK, is_settled, predicted, Gains(*map(put, series, gains))

    def empty(like: Any) -> Series:
        shape = (*like.shape[:TIME], length + -length % _BLOCK, *like.shape[-2:])
        return jnp.zeros_like(predicted, shape=shape)

    def continued(x: Series) -> Series:
        is_known = jnp.arange(length)[:, None, None] < done
        return jnp.where(
            is_known, x[..., :length, :, :], lax.dynamic_slice_in_dim(x, done - 1, 1, TIME)
        )

    predicted = with_batch_of(predicted, *(each[..., 0, :, :] for each in steps))
    shapes = jax.eval_shape(lambda: _in_sequence(predicted, steps, 1, backward)[1])
    done, is_settled = (jnp.zeros_like(everywhere(predicted == 0), kind) for kind in (int, bool))
    done, _, predicted, series = lax.while_loop(
        lambda state: (state[0] < length) & ~state[1],
        block,
        (done, is_settled, predicted, Gains(*map(empty, shapes))),
    )
    return predicted, Gains(*map(continued, series))


@_until_settled.defjvp
def _until_settled_jvp(length: int, backward: bool, primals: tuple, tangents: tuple) -> tuple:
    # A recursion can settle long before its derivative does.
    return jax.jvp(
        functools.partial(_in_sequence, length=length, backward=backward), primals, tangents
    )


class _Span(NamedTuple):
    """A run of steps, given the state x before it: its last state is `matrix` x + `root` noise,
    and its data have precision `information` `information`^T about x."""

    matrix: Square
    root: Square
    information: Matrix


def _observed(span: _Span, matrix: Matrix, noise_root: Matrix) -> tuple[_Span, Square]:
    """The span with one more observation of its last state, and that innovation's root."""
    given, cross, root = condition_root(span.root, matrix, noise_root)
    loadings = solve_lower(given, matmul(matrix, span.matrix))
    left = span.matrix - matmul(cross, loadings)
    # Exact zeros keep a singular root unique.
    is_rounding = jnp.abs(left) <= 4 * eps(left) * jnp.abs(span.matrix)
    left = left - lax.stop_gradient(jnp.where(is_rounding, left, 0))
    return _Span(left, root, lower_root(beside(loadings.mT, span.information))), given


def _join(earlier: _Span, later: _Span) -> _Span:
    earlier, _ = _observed(earlier, later.information.mT, eye_like(later.root))
    root = lower_root(beside(matmul(later.matrix, earlier.root), later.root))
    return _Span(matmul(later.matrix, earlier.matrix), root, earlier.information)


def _in_parallel(initial: Series, steps: _Step, length: int, backward: bool) -> Gains:
    d = initial.shape[-2]
    zero = jnp.zeros((1, d, d), initial.dtype)
    matrix = delayed(zero, steps.transition, length)
    root = delayed(initial[..., :d], steps.process, length)
    spans, given = _observed(_Span(matrix, root, zero[..., :0]), steps.observation, steps.sensor)
    is_regular = has_full_rank(given, d)[..., None, None]
    spans = _Span(*(nan_unless(is_regular, each) for each in broadcast_matrices(*spans)))
    roots = prefixes(_join, spans).root
    gains = _gains_of(
        _update(delayed(initial, _predict(roots, steps), length), steps, backward), steps
    )
    # Backward blocks refer to this step's root and to the scan's root of the step before. The two
    # roots of one covariance can differ where it is singular by rounding.
    scales = jnp.abs(roots).max(-1, keepdims=True)
    agree = (jnp.abs(gains.root - roots) <= eps(roots) ** 0.4 * scales).all((-2, -1), keepdims=True)
    return gains._replace(from_state=nan_unless(agree, gains.from_state))
