"""Second derivatives from a slower formula, which a value or a gradient never runs."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.interpreters import ad
from jaxtyping import Array

from gaussjax.linalg.arrays import broadcast_matrices
from gaussjax.linalg.primitive import Kernel, of_one_type, with_batch_of
from gaussjax.linalg.product import Matrix
from gaussjax.linalg.tangents import variation


def curvature_of(name: str, function: Callable[..., Matrix]) -> Callable[..., Matrix]:
    """Zeros like a first argument, with no slope and the higher derivatives of `function`.

    `function` takes the other arguments. Add this to a result that is linear in their `variation`.
    """

    def zeros(*matrices: Matrix, chosen: slice) -> list[Array]:
        return [jnp.zeros_like(with_batch_of(each, *matrices)) for each in matrices[chosen]]

    def kernel(suffix: str, chosen: slice) -> Kernel:
        like = functools.partial(zeros, chosen=chosen)
        return Kernel(f"{name}_{suffix}", lambda target, *all_: like(*all_), like, spread=False)

    value, forward = kernel("curvature", slice(1)), kernel("forward", slice(1))
    backward = kernel("backward", slice(1, None))

    def beyond_the_slope(linear: Callable, matrices: Sequence[Matrix]) -> list[Array]:
        pairs = zip(linear(matrices), linear(lax.stop_gradient(matrices)), strict=True)
        return [variation(moving - fixed) for moving, fixed in pairs]

    @value.defjvp
    def value_jvp(*arguments: Any) -> tuple:
        (like, *matrices), tangents = arguments[: len(arguments) // 2], arguments
        pairs = zip(matrices, tangents[-len(matrices) :], strict=True)
        tangents = [jnp.zeros_like(x) if dx is None else dx for x, dx in pairs]
        return value(like, *matrices), forward(like, *matrices, *tangents)

    @forward.differentiate_as
    def slope(like: Matrix, *arguments: Matrix) -> list[Array]:
        *whole, _ = broadcast_matrices(*arguments, like)
        matrices, tangents = whole[: len(whole) // 2], whole[len(whole) // 2 :]
        return beyond_the_slope(lambda at: jax.jvp(function, at, tangents)[1:], matrices)

    @forward.deftranspose
    def transpose(cotangents: list[Any], like: Matrix, *arguments: Any) -> list[Array | None]:
        matrices, tangents = arguments[: len(arguments) // 2], arguments[len(arguments) // 2 :]
        pulled = backward(ad.instantiate_zeros(cotangents[0]), *matrices)

        def summed(x: Matrix, shape: tuple[int, ...]) -> Matrix:
            return x.sum([i for i, size in enumerate(shape) if size < x.shape[i]], keepdims=True)

        return [None] * (1 + len(matrices)) + [
            summed(x, each.aval.shape) if ad.is_undefined_primal(each) else None
            for x, each in zip(pulled, tangents, strict=True)
        ]

    @backward.differentiate_as
    def gradient(*arguments: Matrix) -> list[Array]:
        cotangent, *matrices = broadcast_matrices(*arguments)
        return beyond_the_slope(lambda at: jax.vjp(function, *at)[1](cotangent), matrices)

    return lambda like, *matrices: value(*of_one_type((lax.stop_gradient(like), *matrices)))[0]
