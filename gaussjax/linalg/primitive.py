"""Kernels: JAX primitives that are compiled knowing their whole batch and their platform.

A Python function under `vmap` sees one element, and cannot tell that thousands of small matrices
want another algorithm than one does. A primitive's lowering can. A primitive also keeps its
derivative rule, which `jax.custom_jvp` loses when a `scan` is differentiated twice.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir
from jaxtyping import Array

from gaussjax.core.promotion import standard_promotion


class Target(NamedTuple):
    """Where a kernel will run."""

    cpu: bool
    partitioned: bool  # The compiler may split the batch over devices, so no loop may index it.


class Kernel:
    """A primitive on batches of matrices, with a list of results.

    Args:
        implementation: `(target, *matrices, **options)` to the results. The matrices' batch axes
            are equal in number and broadcast. It is never differentiated.
        results_like: `(*matrices, **options)` to arrays with the results' types.
        spread: whether the last matrix is given the whole batch, and so the results' type.
    """

    def __init__(
        self,
        name: str,
        implementation: Callable[..., Sequence[Array]],
        results_like: Callable[..., Sequence[Array]],
        spread: bool = True,
    ):
        self._spread = spread
        self.primitive = primitive = Primitive(f"gaussjax_{name}")
        primitive.multiple_results = True

        @primitive.def_impl
        def run(*matrices: Array, **options: Any) -> Sequence[Array]:
            with jax.disable_jit(False):
                return _jitted(primitive, tuple(options.items()))(*matrices)

        @primitive.def_abstract_eval
        @standard_promotion()
        def result_types(*types: Any, **options: Any) -> Sequence[Any]:
            # Tracing ordinary operations carries shardings and varying mesh axes along.
            return jax.make_jaxpr(functools.partial(results_like, **options))(*types).out_avals

        @standard_promotion()
        def batch(axis: Any, matrices: Sequence[Array], dims: Sequence[Any], **options: Any) -> Any:
            if all(dim is None for dim in dims):
                results = self(*matrices, **options)
                return results, [None] * len(results)
            leading = [
                matrix[None] if dim is None else jnp.moveaxis(matrix, dim, 0)
                for matrix, dim in zip(matrices, dims, strict=True)
            ]
            results = self(*leading, **options)
            return results, [0] * len(results)

        def lower(context: Any, *values: Any, cpu: bool, **options: Any) -> Any:
            axes = context.module_context.axis_context
            if isinstance(axes, mlir.SPMDAxisContext):
                partitioned = set(axes.manual_axes) != set(axes.mesh.axis_names)
            else:
                partitioned = axes.num_devices > 1
            function = functools.partial(implementation, Target(cpu, partitioned), **options)
            function = standard_promotion()(function)
            return mlir.lower_fun(lambda *matrices: list(function(*matrices)))(context, *values)

        batching.fancy_primitive_batchers[primitive] = batch
        mlir.register_lowering(primitive, functools.partial(lower, cpu=False))
        mlir.register_lowering(primitive, functools.partial(lower, cpu=True), platform="cpu")

    @standard_promotion()
    def __call__(self, *matrices: Array, **options: Any) -> Sequence[Array]:
        ndim = max(matrix.ndim for matrix in matrices)
        *first, last = (jax.lax.broadcast_to_rank(matrix, ndim) for matrix in matrices)
        if self._spread:
            *first, last = of_one_type([*first, with_batch_of(last, *first)])
        return self.primitive.bind(*first, last, **options)

    def defjvp(self, rule: Callable[..., Any]) -> Callable[..., Any]:
        """Registers `rule(*matrices, *tangents, **options)`, giving results and their tangents.

        A tangent known to be zero is None, on the way in and on the way out.
        """

        @standard_promotion()
        def jvp(matrices: Sequence[Array], tangents: Sequence[Any], **options: Any) -> Any:
            known = [None if isinstance(each, ad.Zero) else each for each in tangents]
            results, derivatives = rule(*matrices, *known, **options)
            return results, [
                ad.Zero(jax.typeof(result).to_tangent_aval()) if each is None else each
                for result, each in zip(results, derivatives, strict=True)
            ]

        ad.primitive_jvps[self.primitive] = jvp
        return rule

    def differentiate_as(self, function: Callable[..., Sequence[Array]]) -> None:
        """Takes derivatives from `function`, which gives the same results in another way."""

        @self.defjvp
        def rule(*arguments: Any, **options: Any) -> Any:
            matrices, tangents = arguments[: len(arguments) // 2], arguments[len(arguments) // 2 :]
            tangents = tuple(
                jnp.zeros_like(matrix) if tangent is None else tangent
                for matrix, tangent in zip(matrices, tangents, strict=True)
            )
            return jax.jvp(functools.partial(function, **options), matrices, tangents)

    def deflinear(self, transpose: Callable[[Array, tuple[int, ...]], Array]) -> None:
        """Declares one operand, in which it is linear, with `transpose(cotangent, its shape)`."""
        self.defjvp(lambda x, tangent: (self(x), self(tangent)))
        self.deftranspose(
            lambda cotangents, x: [transpose(ad.instantiate_zeros(cotangents[0]), x.aval.shape)]
        )

    def deftranspose(self, rule: Callable[..., Any]) -> Callable[..., Any]:
        """Registers `rule(cotangents, *operands, **options)`, giving each operand's cotangent."""
        ad.primitive_transposes[self.primitive] = standard_promotion()(rule)
        return rule


def with_batch_of(x: Array, *others: Array) -> Array:
    """`x`, with the batch and the mesh axes of `others` too."""
    for other in others:
        x = x + jnp.zeros_like(other, shape=(*other.shape[:-2], 1, 1))
    return x


def with_type_of(x: Array, other: Array) -> Array:
    """`x`, varying over the mesh axes that `other` varies over inside `shard_map`."""
    missing = jax.typeof(other).manual_axis_type.varying - jax.typeof(x).manual_axis_type.varying
    return jax.lax.pcast(x, tuple(missing), to="varying") if missing else x


def of_one_type(tree: Any) -> Any:
    """`tree`, with every leaf varying over the mesh axes that any does inside `shard_map`.

    The gradient of a shared value is summed over devices where it meets a varying one. That must
    not happen inside a `shortcut`, since devices that took the other branch would never join in.
    """
    leaves = jax.tree.leaves(tree)
    return jax.tree.map(lambda leaf: functools.reduce(with_type_of, leaves, leaf), tree)


def with_tangent(name: str, rule: Callable[[Array, Array], Array]) -> Callable[[Array], Array]:
    """The identity on matrices, with the derivative `rule(matrix, tangent)`."""
    kernel = Kernel(name, lambda target, matrix: [matrix], lambda matrix: [matrix])

    @kernel.defjvp
    def jvp(matrix: Array, tangent: Array) -> tuple[list[Array], list[Array]]:
        (matrix,) = kernel(matrix)
        return [matrix], [rule(matrix, tangent)]

    return lambda matrix: kernel(matrix)[0]


@functools.cache
def _jitted(primitive: Primitive, options: tuple[tuple[str, Any], ...]) -> Callable[..., Any]:
    return jax.jit(functools.partial(primitive.bind, **dict(options)))


def everywhere(flags: Array) -> Array:
    """Whether all `flags` are set, across `vmap` too, so that a branch on it stays a branch."""
    return _everywhere.bind(flags.all())


_everywhere = Primitive("gaussjax_everywhere")
_everywhere.def_impl(lambda flag: flag)
_everywhere.def_abstract_eval(lambda flag: flag)
mlir.register_lowering(_everywhere, lambda context, flag: [flag])
batching.fancy_primitive_batchers[_everywhere] = lambda axis, flags, dims: (
    everywhere(*flags),
    None,
)


def shortcut(is_safe: Array, fast: Callable[[], Any], careful: Callable[[], Any]) -> Any:
    """`fast()` if the whole batch `is_safe`, else `careful()`. Only one runs, under `vmap` too."""
    # Without the checkpoint, a gradient would store zeros for all that `careful` might have kept.
    return jax.lax.cond(everywhere(is_safe), fast, jax.checkpoint(careful))


def redone(is_needed: Array, again: Callable[[], Any], result: Any) -> Any:
    """`again()` if it `is_needed`, else `result`, which a `cond` would copy."""

    def step(state: tuple[Array, Any]) -> tuple[Array, Any]:
        # Reading the flag keeps the compiler from moving `again` out of the loop.
        return jnp.zeros_like(state[0]), jax.lax.cond(state[0], again, lambda: state[1])

    return jax.lax.while_loop(lambda state: state[0], step, (is_needed, result))[1]
