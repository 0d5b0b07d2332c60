"""The covariance recursion as an associative scan."""

from typing import NamedTuple

import jax.numpy as jnp
from jaxtyping import Array

from gaussjax.gaussians.bayes.joint_root import condition_root
from gaussjax.linalg.arrays import Square, beside, broadcast_matrices, diagonal, eps, eye_like
from gaussjax.linalg.orthogonal import lower_root
from gaussjax.linalg.product import Matrix, matmul
from gaussjax.linalg.triangular import solve_lower
from gaussjax.systems.kalman.recursions import Series, delayed, prefixes
from gaussjax.systems.kalman.steps import Gains, Step, loses_digits, predict, update


class _Span(NamedTuple):
    """A run of steps, given the state x before it: its last state is `matrix` x + `root` noise,
    and its data have precision `information` `information`^T about x."""

    matrix: Square
    root: Square
    information: Matrix


def _observed(span: _Span, matrix: Matrix, noise_root: Matrix) -> _Span:
    """The span with one more observation of its last state."""
    given, cross, root = condition_root(span.root, matrix, noise_root)
    loadings = solve_lower(given, matmul(matrix, span.matrix))
    information = lower_root(beside(loadings.mT, span.information))
    return _Span(span.matrix - matmul(cross, loadings), root, information)


def _join(earlier: _Span, later: _Span) -> _Span:
    earlier = _observed(earlier, later.information.mT, eye_like(later.root))
    root = lower_root(beside(matmul(later.matrix, earlier.root), later.root))
    return _Span(matmul(later.matrix, earlier.matrix), root, earlier.information)


def in_parallel(initial: Series, steps: Step, length: int, carried: int) -> tuple[Gains, Array]:
    """The gains, and whether they are accurate: each root must follow from the one before it."""
    k, d = steps.observation.shape[-2:]
    zero = jnp.zeros((1, d, d), initial.dtype)
    matrix = delayed(zero, steps.transition, length)
    root = delayed(initial[..., :d], steps.process, length)
    spans = _observed(_Span(matrix, root, zero[..., :0]), steps.observation, steps.sensor)
    roots = prefixes(_join, _Span(*broadcast_matrices(*spans))).root
    predicted = predict(roots, steps)
    lower = update(delayed(initial, predicted, length), steps, carried)
    gains = Gains.of(lower, steps)
    # Backward blocks refer to both roots of a covariance, so those must match entry by entry.
    pivots = diagonal(lower)[..., k : k + d, None]
    follows = jnp.abs(gains.root - roots) <= 256 * eps(roots) * pivots
    return gains, follows.all() & ~loses_digits(lower, predicted[..., -1:, :, :], steps).any()
