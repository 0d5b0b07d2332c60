"""Loops over time, in sequence or in logarithmic depth.

Every array here is `(..., T, rows, columns)`. A time axis of length 1 means constant in time.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float

from gaussjax.linalg.arrays import beside, broadcast_matrices
from gaussjax.linalg.orthogonal import lower_root
from gaussjax.linalg.primitive import with_batch_of
from gaussjax.linalg.product import matmul

Series = Float[Array, "... T rows columns"]

TIME = -3
# Elements combined in sequence at each level of a parallel scan. Each level is compiled apart, so
# a wide tree keeps compile time nearly flat in T.
_FAN_IN = 32


def length_of(*series: Any) -> int:
    """The number of time steps."""
    return max(leaf.shape[TIME] for leaf in jax.tree.leaves(series))


def lasting(x: Series, length: int) -> Series:
    """`x`, with a constant one repeated over `length` steps."""
    return jnp.broadcast_to(x, (*x.shape[:TIME], length, *x.shape[-2:]))


def delayed(first: Series, x: Series, length: int) -> Series:
    """`first` at time 0, and x[t - 1] at each later time."""
    first, x = broadcast_matrices(first, lasting(x, length))
    return jnp.concatenate([first[..., :1, :, :], x[..., :-1, :, :]], TIME)


def advanced(x: Series, last: Array | float = 0) -> Series:
    """x[t + 1] at each time but the last."""
    return jnp.concatenate([x[..., 1:, :, :], last + jnp.zeros_like(x[..., :1, :, :])], TIME)


def scan_time[Tree](
    step: Callable[[Array, Tree], tuple[Array, Any]],
    start: Array,
    inputs: Tree,
    length: int,
    reverse: bool = False,
) -> tuple[Array, Any]:
    """`lax.scan` along the time axis, with a matrix as its carry."""
    leaves, structure = jax.tree.flatten(inputs)
    varying = [jnp.moveaxis(leaf, TIME, 0) if leaf.shape[TIME] > 1 else None for leaf in leaves]
    first = [leaf[..., 0, :, :] for leaf in leaves]

    def body(carry: Array, current: list[Array | None]) -> tuple[Array, Any]:
        merged = [old if new is None else new for old, new in zip(first, current, strict=True)]
        return step(carry, structure.unflatten(merged))

    end, outputs = lax.scan(body, with_batch_of(start, *first), varying, length, reverse)
    return end, jax.tree.map(lambda output: jnp.moveaxis(output, 0, TIME), outputs)


def prefixes[Tree](combine: Callable[[Tree, Tree], Tree], elements: Tree) -> Tree:
    """An associative scan: at each time, `combine(earlier, later)` of everything so far."""
    length = length_of(elements)
    width = min(length, _FAN_IN)
    groups = -(-length // width)

    def grouped(x: Series) -> Array:
        padding = [(0, 0)] * (x.ndim + TIME) + [(0, groups * width - length), (0, 0), (0, 0)]
        x = jnp.pad(lasting(x, length), padding, mode="edge")
        return jnp.moveaxis(x.reshape(*x.shape[:TIME], groups, width, *x.shape[-2:]), TIME, 0)

    def ungrouped(x: Array) -> Series:
        x = jnp.moveaxis(x, 0, TIME)
        return x.reshape(*x.shape[:-4], groups * width, *x.shape[-2:])[..., :length, :, :]

    def extend(so_far: Tree, new: Tree) -> tuple[Tree, Tree]:
        so_far = combine(so_far, new)
        return so_far, so_far

    elements = jax.tree.map(grouped, elements)
    heads, tails = (jax.tree.map(lambda x, at=at: x[at], elements) for at in (0, slice(1, None)))
    totals, partial = lax.scan(extend, heads, tails)
    within = jax.tree.map(lambda head, rest: jnp.concatenate([head[None], rest]), heads, partial)
    if groups > 1:
        before = prefixes(combine, jax.tree.map(lambda x: x[..., :-1, :, :], totals))
        later = jax.tree.map(lambda x: x[..., 1:, :, :], within)
        later = jax.vmap(combine, (None, 0))(before, later)
        within = jax.tree.map(lambda old, new: old.at[..., 1:, :, :].set(new), within, later)
    return jax.tree.map(ungrouped, within)


def _accumulate(
    step: Callable[[tuple[Array, ...], Array, Array], Array],
    maps: tuple[Series, ...],
    terms: Series,
    parallel: bool,
    reverse: bool,
) -> Series:
    """X[t] = step(maps[t], X[t - 1], terms[t]) from zero, for a step that is linear in its maps."""
    length = length_of(maps, terms)
    if not parallel:
        zero = jnp.zeros(terms.shape[-2:], terms.dtype)

        def body(state: Array, current: tuple) -> tuple[Array, Array]:
            state = step(current[0], state, current[1])
            return state, state

        return scan_time(body, zero, (maps, terms), length, reverse)[1]

    def combine(earlier: tuple, later: tuple) -> tuple:
        products = tuple(matmul(*pair) for pair in zip(later[0], earlier[0], strict=True))
        return products, step(later[0], earlier[1], later[1])

    terms = with_batch_of(terms, *maps)
    flip = (lambda x: jnp.flip(x, TIME)) if reverse else (lambda x: x)
    return flip(prefixes(combine, jax.tree.map(flip, (maps, terms)))[1])


def linear_recursion(
    left: Series,
    terms: Series,
    right: Series | None = None,
    *,
    parallel: bool = False,
    reverse: bool = False,
) -> Series:
    """X[t] = left[t] X[t - 1] right[t]^T + terms[t], starting from zero."""

    def step(maps: tuple[Array, ...], state: Array, term: Array) -> Array:
        state = matmul(maps[0], state)
        return term + (state if right is None else matmul(state, maps[1].mT))

    return _accumulate(step, (left,) if right is None else (left, right), terms, parallel, reverse)


def root_recursion(
    matrix: Series, roots: Series, *, parallel: bool = False, reverse: bool = False
) -> Series:
    """Roots of X[t] = matrix[t] X[t - 1] matrix[t]^T + roots[t] roots[t]^T, starting from zero."""

    def step(maps: tuple[Array, ...], state: Array, root: Array) -> Array:
        return lower_root(beside(matmul(maps[0], state), root))

    # A scan leaves its first element as it came, so that has to be triangular already.
    if parallel or roots.shape[-1] != roots.shape[-2]:
        roots = lower_root(roots)
    return _accumulate(step, (matrix,), roots, parallel, reverse)
