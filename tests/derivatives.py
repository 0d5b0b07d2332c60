"""Derivatives of every order and mode against finite differences, from one compilation."""

import jax
import jax.numpy as jnp
import numpy as np
from jax.flatten_util import ravel_pytree
from oracles import assert_close


def weighted_sum(tree):
    """A scalar that depends differently on each entry, so that errors cannot cancel."""
    flat = jnp.concatenate([leaf.ravel() for leaf in jax.tree.leaves(tree)])
    return flat @ np.cos(np.arange(flat.size)).astype(flat.dtype)


def _flat(tree):
    return np.concatenate([np.ravel(leaf) for leaf in jax.tree.leaves(tree)])


def assert_derivatives(function, point, direction, reverse_twice=False):
    """Checks forward, reverse and second derivatives of `function(*point)` along `direction`."""
    step = 1e-5

    def loss(point):
        return weighted_sum(function(*point))

    @jax.jit
    def differentiate(point):
        if not reverse_twice:
            return jax.jvp(jax.value_and_grad(loss), (point,), (direction,))

        def slope(point):
            value, gradient = jax.value_and_grad(loss)(point)
            return ravel_pytree(gradient)[0] @ _flat(direction), (value, gradient)

        (first, results), second = jax.value_and_grad(slope, has_aux=True)(point)
        return results, (first, second)

    def moved(amount):
        shifted = jax.tree.map(
            lambda x, dx: np.asarray(x) + amount * np.asarray(dx), point, direction
        )
        return differentiate(shifted)

    (_, gradient), (forward, second) = moved(0)
    (above, gradient_above), (below, gradient_below) = moved(step)[0], moved(-step)[0]
    difference = (float(above) - float(below)) / (2 * step)
    assert_close(forward, difference, 1e-6)
    assert_close(_flat(gradient) @ _flat(direction), difference, 1e-6)
    assert_close(_flat(second), (_flat(gradient_above) - _flat(gradient_below)) / (2 * step), 1e-6)
