"""Runs a program on the library, and reads what its results mean in float64."""

import math

import jax
import jax.numpy as jnp
import numpy as np

import gaussjax
from sweep import oracle
from sweep.jet import Jet
from sweep.oracle.matrices import gram, outer
from sweep.terms import on_library, parts


class Execution:
    """A program, compiled once. `storage` holds the structures of the results of its terms."""

    def __init__(self, program):
        self.program, self.storage = program, {}
        run = self._derivatives
        if program.layout == "vmap":
            run = jax.vmap(run)
        elif program.layout == "map":
            run = lambda *batch: jax.lax.map(lambda case: self._derivatives(*case), batch)  # noqa: E731
        if program.context == "fused":
            run = _between_exact_operations(run)
        elif program.context != "alone" or program.layout == "map":
            run = jax.jit(run)
        self._run = run

    def results(self, batch, directions, weights):
        """Jets for one batch: of each part of the result, and in reverse mode of the gradients."""
        program = self.program

        def of_batch(each, x):
            return x[batch, 0] if each.varies_by == "batch" else x[batch]

        arguments = (
            [of_batch(each, each.values) for each in program.moved],
            [of_batch(each, each.values) for each in program.arguments if each.is_mask],
            [of_batch(each, directions[each]) for each in program.moved] if program.order else [],
            {name: weight[batch] for name, weight in weights.items()},
        )
        if program.layout == "loop":
            cases = range(program.regimes.shape[1])
            each = [self._run(*jax.tree.map(lambda x, i=i: x[i], arguments)) for i in cases]
            values, gradients = jax.tree.map(lambda *xs: np.stack(xs), *each)
        else:
            values, gradients = jax.device_get(self._run(*arguments))
        found = {name: _meaning([each[name] for each in values]) for name in values[0]}
        return found, [np.asarray(each, float) for each in zip(*gradients, strict=True)]

    def _call(self, moved, masks):
        program = self.program
        arrays = {each: each.values[0, 0] for each in program.inputs}
        arrays.update(zip(program.moved, moved, strict=True))
        arrays.update(zip([each for each in program.arguments if each.is_mask], masks, strict=True))
        return {
            name: self._finish(part) if isinstance(part, gaussjax.Structure) else part
            for name, part in parts(on_library(program.term, arrays, self.storage)).items()
        }

    def _finish(self, matrix):
        if self.program.is_reverse:
            # The oracle does not know the leaves, so a cotangent has to be on the dense matrix.
            return matrix.to_dense()
        # Under `vmap`, a leaf that lacks the axis of time would no longer broadcast.
        is_mapped = self.program.layout not in ("batch", "shared")
        return matrix.expand(matrix.batch_shape) if is_mapped and matrix.batch_shape else matrix

    def _derivatives(self, moved, masks, direction, weights):
        """The result and its derivatives, and the gradient and its derivative."""

        def call(moved):
            return self._call(moved, masks)

        def along(function):
            return lambda moved: jax.jvp(function, (moved,), (direction,))

        def weighted(moved):
            result = call(moved)
            return sum((weights[name] * part).sum() for name, part in result.items()), result

        gradient = jax.grad(weighted, has_aux=True)
        match self.program.mode:
            case "value":
                return [call(moved)], []
            case "jvp":
                return list(along(call)(moved)), []
            case "jvp-jvp":
                (value, first), (_, second) = along(along(call))(moved)
                return [value, first, second], []
            case "vjp":
                first, value = gradient(moved)
                return [value], [first]
            case "jvp-vjp":
                (first, value), (second, _) = along(gradient)(moved)
                return [value], [first, second]


def _between_exact_operations(run):
    """Doubles the inputs and the results inside the `jit`, which XLA then fuses with the call."""

    def times(factor, tree):
        return jax.tree.map(lambda x: x * factor if x.dtype == jnp.float32 else x, tree)

    doubled = jax.jit(lambda two, *arguments: times(two, run(*times(two, arguments))))
    return lambda *arguments: times(0.5, jax.device_get(doubled(2.0, *times(0.5, arguments))))


def _meaning(derivatives):
    """The jet of an array, or of the dense matrix that the leaves of a structure mean."""

    def jet(*arrays):
        return Jet(*(np.asarray(x, float) / math.factorial(n) for n, x in enumerate(arrays)))

    def matrix(structure):
        match structure:
            case gaussjax.Inverse(inner=inner):
                return matrix(inner).inverse()
            case gaussjax.Dense(matrix=dense):
                return oracle.Matrix(dense)
            case gaussjax.Cholesky(lower=lower):
                return oracle.Matrix(gram(lower))
            case gaussjax.Diagonal(diag=diag):
                return oracle.Diagonal(diag)
            case gaussjax.Isotropic(variance=variance, dim=dim):
                return oracle.Isotropic(variance, dim)
            case gaussjax.BlockDiagonal(blocks=blocks):
                return oracle.BlockDiagonal(*map(matrix, blocks))
            case gaussjax.Kronecker(a=a, b=b, shift=shift):
                return oracle.Kronecker(matrix(a), matrix(b), shift)
            case gaussjax.LowRankPosterior(scale=scale, precision=precision, factor=factor):
                noise = matrix(precision).inverse().dense * outer(scale, scale)
                return oracle.Matrix(noise + gram(factor))
            case gaussjax.LowRank(diag=None, factor=factor):
                return oracle.Matrix(gram(factor))
            case gaussjax.LowRank(diag=diag, factor=factor):
                return oracle.Matrix(gram(factor)).add_diagonal(diag)
        raise TypeError(f"Say here what the leaves of a {type(structure).__name__} mean.")

    part = jax.tree.map(jet, *derivatives)
    return part if isinstance(part, Jet) else matrix(part).dense
