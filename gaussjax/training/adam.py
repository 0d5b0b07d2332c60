"""The default optimiser for a loss that takes a key."""

from typing import Any, final

import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array, Int, PyTree

from gaussjax.training.chart import Step, moved, origin
from gaussjax.training.methods import Method, Objective, Value

_ADAM = optax.scale_by_adam(b2=0.95, eps=1e-16)
_RATES = Step(plain=0.01, shifts=0.05, stretches=0.05)  # pyright: ignore[reportArgumentType]


@final
class DecayingAdam(Method):
    """Adam in a chart that follows the point, at a rate that falls to zero over `steps`.

    A mean can lie thousands of standard deviations from its optimum, and a plain array has no
    units at all. So each such coordinate has a gain, which grows while its gradient keeps one
    sign and falls back to 1 under noise.
    """

    steps: Int[Array, ""]

    def remember(self, point: PyTree) -> Any:
        step = origin(point)
        return _ADAM.init(step), jax.tree.map(jnp.ones_like, step)

    def step(self, loss: Objective, point: PyTree, memory: Any) -> tuple[Value, PyTree, Any]:
        state, gains = memory
        value, grad = jax.value_and_grad(lambda step: loss(moved(point, step)))(origin(point))

        def adapt(gain: Array, grad: Array, momentum: Array) -> Array:
            agrees = jnp.sign(grad) * jnp.sign(momentum) > 0
            return jnp.clip(jnp.where(agrees, 1.1 * gain, 0.7 * gain), 1, 1e8)

        gains = jax.tree.map(adapt, gains, grad, state.mu)._replace(stretches=gains.stretches)
        decay = ((1 + jnp.cos(jnp.pi * state.count / self.steps)) / 2).astype(value.dtype)
        directions, state = _ADAM.update(grad, state)
        step = jax.tree.map(
            lambda rate, part: optax.tree.scale(-rate * decay, part),
            _RATES,
            optax.tree.mul(gains, directions),
        )
        return value, moved(point, step), (state, gains)
