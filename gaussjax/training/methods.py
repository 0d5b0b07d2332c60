"""The ways in which `fit` takes a step. Each holds its own state and says where it stands."""

import abc
from collections.abc import Callable
from typing import Any, final

import equinox as eqx
import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array, Float, Int, PyTree

from gaussjax.training.chart import Step, moved, origin
from gaussjax.training.coordinates import decode, map_matrices

Value = Float[Array, ""]
Objective = Callable[[PyTree], Value]


def select(condition: Array, if_true: PyTree, if_false: PyTree) -> PyTree:
    """One of two trees."""
    return jax.tree.map(lambda a, b: jnp.where(condition, a, b), if_true, if_false)


class Method(eqx.Module):
    """An optimiser whose state is a pair: a point, and whatever it remembers."""

    @abc.abstractmethod
    def remember(self, point: PyTree) -> Any:
        """The memory before the first step."""

    @abc.abstractmethod
    def step(self, loss: Objective, point: PyTree, memory: Any) -> tuple[Value, PyTree, Any]:
        """The loss at `point`, and the next point and memory."""

    def parameters(self, point: PyTree) -> PyTree:
        """The tree that `point` stands for."""
        return point


@final
class Given(Method):
    """An optax optimiser, on the coordinates of `unconstrain` in the shape of the user's tree."""

    optimizer: optax.GradientTransformation = eqx.field(static=True)
    is_deterministic: bool = eqx.field(static=True)

    def remember(self, point: PyTree) -> Any:
        return self.optimizer.init(point)

    def step(self, loss: Objective, point: PyTree, memory: Any) -> tuple[Value, PyTree, Any]:
        def objective(point: PyTree) -> Value:
            return loss(self.parameters(point))

        # A line search has already evaluated the point that it chose.
        if self.is_deterministic and _has_line_search(memory):
            value, grad = optax.value_and_grad_from_state(objective)(point, state=memory)
        else:
            value, grad = jax.value_and_grad(objective)(point)
        updates, memory = optax.with_extra_args_support(self.optimizer).update(
            grad, memory, point, value=value, grad=grad, value_fn=objective
        )
        return value, optax.apply_updates(point, updates), memory

    def parameters(self, point: PyTree) -> PyTree:
        return map_matrices(decode, point)


def _has_line_search(memory: Any) -> bool:
    def is_search(node: Any) -> bool:
        return isinstance(node, optax.ScaleByZoomLinesearchState)

    return isinstance(memory, tuple) and len(memory) > 0 and is_search(memory[-1])


_LBFGS = optax.lbfgs(memory_size=20)
# Beyond this stretch a chart's units are out of date.
_CHART_RADIUS = 1.0
# Steps that find no lower loss: so many restart the search, and twice as many end it.
_PATIENCE = 15


@final
class RestartedLBFGS(Method):
    """L-BFGS in a chart, which is drawn afresh once the covariances have left it behind."""

    def remember(self, point: PyTree) -> Any:
        step = origin(point)
        best = jnp.full((), jnp.inf, jax.tree.leaves(point)[0].dtype)
        return point, step, _LBFGS.init(step), best, best, jnp.zeros((), jnp.int32)

    def step(self, loss: Objective, point: PyTree, memory: Any) -> tuple[Value, PyTree, Any]:
        *_, value, _, stalls = memory
        return jax.lax.cond(
            stalls < 2 * _PATIENCE,
            lambda: self._search(loss, point, memory),
            lambda: (value, point, memory),
        )

    def _search(self, loss: Objective, point: PyTree, memory: Any) -> tuple[Value, PyTree, Any]:
        anchor, step, state, _, best, stalls = memory

        def objective(step: Step) -> Value:
            return loss(moved(anchor, step))

        value, grad = optax.value_and_grad_from_state(objective)(step, state=state)
        updates, state = _LBFGS.update(
            grad, state, step, value=value, grad=grad, value_fn=objective
        )
        step: Any = optax.apply_updates(step, updates)
        reached = optax.tree.get(state, "value")
        # A failed search can end anywhere. Rises within rounding still lead to the optimum.
        is_sound = jnp.isfinite(reached) & (reached <= value + 1e-5 * jnp.abs(value))
        point = select(is_sound, moved(anchor, step), point)
        stalls = jnp.where(is_sound & (reached < best), 0, stalls + 1)
        stretches = [jnp.abs(leaf).max(initial=0) for leaf in jax.tree.leaves(step.stretches)]
        is_stale = jnp.array([0, *stretches]).max() > _CHART_RADIUS
        restarts = is_stale | ~is_sound | (stalls == _PATIENCE)
        chart = select(restarts, self.remember(point)[:3], (anchor, step, state))
        # With no gradient the search cannot go on, and `fit` must hear of it.
        is_usable = jnp.stack([jnp.isfinite(leaf).all() for leaf in jax.tree.leaves(grad)]).all()
        reached = jnp.where(is_sound, reached, value)
        best = jnp.minimum(best, reached)
        return jnp.where(is_usable, value, jnp.nan), point, (*chart, reached, best, stalls)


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
