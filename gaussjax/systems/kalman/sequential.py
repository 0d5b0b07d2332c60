"""The covariance recursion in sequence, a block of steps at a time.

Steps run in working precision. They run in twice that where a pivot cancels, as after a vague
prior, and where the filter forgets so slowly that rounding would pile up.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array

from gaussjax.linalg.arrays import Square, Vector, eps, matvec, total
from gaussjax.linalg.lanes import loop
from gaussjax.linalg.primitive import with_batch_of, with_type_of
from gaussjax.linalg.product import Matrix, matmul
from gaussjax.systems.kalman.double_word import Double
from gaussjax.systems.kalman.recursions import TIME, Series, length_of
from gaussjax.systems.kalman.steps import (
    Gains,
    Step,
    advance,
    advance_precisely,
    closed_loop,
    loses_digits,
)

# Rounding adds up over as many steps as the filter remembers. The means need care beyond the first
# of these, as they may be far larger than their spread, and the covariances beyond the second.
SHORT_MEMORY = 64
LONG_MEMORY = 1024
# Steps between tests of whether a time-invariant recursion has settled.
_BLOCK = 16


class _Progress(NamedTuple):
    done: Array
    predicted: Double
    gains: Gains
    is_settled: Array
    has_short_memory: Array
    needs_precision: Array


def in_sequence(initial: Matrix, steps: Step, length: int, carried: int) -> tuple[Gains, Array]:
    """The gains, and whether the filter forgets an error within `SHORT_MEMORY` steps."""
    initial = with_batch_of(initial, *(each[..., 0, :, :] for each in steps))
    no = with_type_of(jnp.zeros((), bool), initial)
    if length <= SHORT_MEMORY:
        return _block(Double.of(initial), steps, length, carried, no)[1], ~no
    is_constant = length_of(steps) == 1
    size = _BLOCK if is_constant else -(-length // -(-length // LONG_MEMORY))
    extended = length + -length % size

    def extend(x: Series) -> Series:
        padding = [(0, 0)] * (x.ndim + TIME) + [(0, extended - length), (0, 0), (0, 0)]
        return x if x.shape[TIME] == 1 else jnp.pad(x, padding, mode="edge")

    def block(state: _Progress) -> _Progress:
        def window(x: Series) -> Series:
            return x if x.shape[TIME] == 1 else lax.dynamic_slice_in_dim(x, state.done, size, TIME)

        current, done = Step(*map(window, steps)), state.done + size
        predicted, gains = _block(state.predicted, current, size, carried, state.needs_precision)
        scales = total(jnp.abs(predicted.high))[..., None, :]
        is_short, is_bounded = _memory(gains, current, scales, length > LONG_MEMORY)
        if is_constant:
            is_settled = _is_settled(gains.root, is_short, is_bounded)
        else:
            is_settled, is_short = no, is_short & state.has_short_memory
        put = functools.partial(lax.dynamic_update_slice_in_dim, start_index=state.done, axis=TIME)
        gains = jax.tree.map(put, state.gains, gains)
        return _Progress(done, predicted, gains, is_settled, is_short, ~is_bounded)

    def empty(like: Any) -> Series:
        return jnp.zeros_like(initial, shape=(*like.shape[:TIME], extended, *like.shape[-2:]))

    def continued(x: Series) -> Series:
        last = lax.dynamic_slice_in_dim(x, end.done - 1, 1, TIME)
        is_known = lax.broadcast_to_rank(jnp.arange(length)[:, None, None] < end.done, x.ndim)
        return jnp.where(is_known, x[..., :length, :, :], last)

    steps = Step(*map(extend, steps))
    gains = Gains(*map(empty, gains_like(initial[..., None, :, :], steps, 1, carried)))
    start = _Progress(no.astype(jnp.int32), Double.of(initial), gains, no, ~no, no)
    if size == length:
        end = block(start)
    else:
        end = lax.while_loop(lambda state: (state.done < length) & ~state.is_settled, block, start)
    finish = continued if is_constant else lambda x: x[..., :length, :, :]
    return Gains(*map(finish, end.gains)), end.has_short_memory


def gains_like(initial: Series, steps: Step, length: int, carried: int) -> Gains:
    """Arrays with the types of the gains."""
    k, d = steps.observation.shape[-2:]
    corner = with_batch_of(initial[..., :1, :1], *(each[..., :1, :, :] for each in steps))
    shapes = (k, k), (1, 1), (d, k), (d, d), (carried, k), (carried, d), (carried, carried)
    batch = (*corner.shape[:TIME], length)
    return Gains(*(jnp.broadcast_to(corner, (*batch, *shape)) for shape in shapes))


def _block(
    start: Double, steps: Step, length: int, carried: int, needs_precision: Array
) -> tuple[Double, Gains]:
    """Runs `length` steps, and again with precision up to the last one that lost digits."""
    by_time = Step(*(jnp.moveaxis(each, TIME, 0) for each in steps))

    def recording(advance: Callable[..., tuple[Any, Square]]) -> Callable[..., Any]:
        def step(t: Array, state: tuple[Any, Array]) -> tuple[Any, Array]:
            current = (
                lax.dynamic_index_in_dim(each, t, keepdims=False) if len(each) > 1 else each[0]
                for each in by_time
            )
            predicted, lower = advance(state[0], Step(*current), carried)
            return predicted, lax.dynamic_update_index_in_dim(state[1], lower, t, 0)

        return step

    def attempt(state: tuple[Array, Array, Double, Array]) -> tuple[Array, Array, Double, Array]:
        _, precise, _, lowers = state
        (high, low), lowers = loop(precise, recording(advance_precisely), (start, lowers))
        high, lowers = loop(length, recording(advance), (high, lowers), precise)
        is_lost = loses_digits(jnp.moveaxis(lowers, 0, TIME), high[..., None, :, :], steps)
        counts = lax.broadcasted_iota(jnp.uint32, is_lost.shape, is_lost.ndim - 1) + 1
        needed = jnp.where(is_lost, counts, 0).max(initial=0)
        # Doubling bounds the work of all attempts.
        more = jnp.minimum(jnp.maximum(needed, 2 * precise), length)
        return needed > precise, more, Double(high, jnp.where(precise < length, 0, low)), lowers

    rows = sum(steps.observation.shape[-2:]) + carried
    lowers = jnp.zeros_like(start.high, shape=(length, *start.high.shape[:-2], rows, rows))
    state = jnp.ones_like(needs_precision), needs_precision.astype(jnp.uint32) * length
    *_, predicted, lowers = lax.while_loop(lambda state: state[0], attempt, (*state, start, lowers))
    return predicted, Gains.of(jnp.moveaxis(lowers, 0, TIME), steps)


def _memory(gains: Gains, steps: Step, scales: Vector, is_long: bool) -> tuple[Array, Array]:
    """Whether an error, in units of `scales`, halves within the short memory and the long one."""

    def halves(maps: Series) -> Array:
        maps = jnp.abs(maps)
        # A coordinate with no variance has no unit, and must forget entirely.
        return jnp.where(scales > 0, matvec(maps, scales) <= scales / 2, total(maps) == 0).all()

    def squared(maps: Series, factor: int) -> Series:
        return loop(factor.bit_length() - 1, lambda _, maps: matmul(maps, maps), maps)

    if length_of(steps) == 1:
        maps = closed_loop(steps.transition, gains.gain[..., -1:, :, :], steps.observation)
        maps = squared(maps, SHORT_MEMORY)
        whole = squared(maps, LONG_MEMORY // SHORT_MEMORY)
    else:
        maps = closed_loop(steps.transition, gains.gain, steps.observation)
        maps = maps[..., maps.shape[TIME] % SHORT_MEMORY :, :, :]
        for _ in range(SHORT_MEMORY.bit_length() - 1):
            maps = matmul(maps[..., 1::2, :, :], maps[..., ::2, :, :])
        whole = loop(
            maps.shape[TIME],
            lambda t, so_far: matmul(lax.dynamic_slice_in_dim(maps, t, 1, TIME), so_far),
            maps[..., :1, :, :],
            1,
        )
    is_short = halves(maps)
    return is_short, is_short | halves(whole) if is_long else jnp.ones_like(is_short)


def _is_settled(roots: Series, is_short: Array, is_bounded: Array) -> Array:
    """Whether the last of a block of steps can stand for all that follow.

    With a short memory, all later changes add up to a few times this block's. Otherwise only a
    recursion that repeats itself exactly may stop, as going on would change nothing.
    """
    last = roots[..., -1:, :, :]
    changes = jnp.abs(roots - last)
    is_close = (changes <= 8 * eps(last) * jnp.abs(last).max(-1, keepdims=True)).all()
    return (is_close & is_short) | ((changes == 0).all() & is_bounded)
