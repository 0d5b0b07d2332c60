"""What `fit` asks of an optimiser, and how it runs one of optax's."""

import abc
from collections.abc import Callable
from typing import Any, final

import equinox as eqx
import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array, Float, PyTree

from gaussjax.core.module import Batched
from gaussjax.training.unconstrain import Builder, flattened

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
    """An optax optimiser, on the user's tree with each gaussjax object as one free vector."""

    optimizer: optax.GradientTransformation = eqx.field(static=True)
    is_deterministic: bool = eqx.field(static=True)
    # One for each leaf of a point, or None if that is a plain array.
    builders: tuple[Builder | None, ...] = eqx.field(static=True)

    @classmethod
    def starting_at(
        cls, free: PyTree, optimizer: optax.GradientTransformation, is_deterministic: bool
    ) -> tuple["Given", PyTree]:
        """The method, and its first point."""
        nodes, outline = jax.tree.flatten(free, lambda node: isinstance(node, Batched))
        pairs = [flattened(node) if isinstance(node, Batched) else (node, None) for node in nodes]
        leaves, builders = zip(*pairs, strict=True)
        return cls(optimizer, is_deterministic, builders), outline.unflatten(leaves)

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
        return jnp.asarray(value), optax.apply_updates(point, updates), memory

    def parameters(self, point: PyTree) -> PyTree:
        leaves, outline = jax.tree.flatten(point)
        pairs = zip(self.builders, leaves, strict=True)
        return outline.unflatten(x if build is None else build(x) for build, x in pairs)


def _has_line_search(memory: Any) -> bool:
    def is_search(node: Any) -> bool:
        return isinstance(node, optax.ScaleByZoomLinesearchState)

    return isinstance(memory, tuple) and len(memory) > 0 and is_search(memory[-1])
