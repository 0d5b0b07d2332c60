"""Coordinates around the present parameters, in units that their own covariances set.

A step of 1 moves a mean by a standard deviation, or stretches a matrix by about its own size,
whatever the scales of the data. For a divergence from the Gaussian, curvature is then near 1.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, PyTree

from gaussjax.gaussians.forms import MomentGaussian, NaturalGaussian
from gaussjax.linalg.arrays import Matrix, gram, matmul, symmetric_part
from gaussjax.linalg.triangular import cholesky
from gaussjax.structures.cholesky import Cholesky
from gaussjax.structures.dense import Dense
from gaussjax.structures.diagonal import Diagonal
from gaussjax.structures.inverse import Inverse
from gaussjax.structures.low_rank import LowRank
from gaussjax.structures.structure import Structure
from gaussjax.systems.linear import LinearGaussian
from gaussjax.training.coordinates import decode_lower, squareplus


class Step(NamedTuple):
    """A point of the chart, with an entry in each list for each array or module of the tree."""

    plain: list[Any]
    shifts: list[Any]
    stretches: list[Any]


def _is_module(node: Any) -> bool:
    return isinstance(node, Structure | MomentGaussian | NaturalGaussian | LinearGaussian)


def origin(tree: PyTree) -> Step:
    """The step that leaves `tree` where it is."""
    return Step(*map(list, zip(*map(_origin, jax.tree.leaves(tree, _is_module)), strict=True)))


def moved(tree: PyTree, step: Step) -> PyTree:
    """`tree` after `step`, with the same forms, structures and shapes."""
    nodes, outline = jax.tree.flatten(tree, _is_module)
    return outline.unflatten(map(_moved, nodes, *step))


def _origin(node: Any) -> tuple[Any, Any, Any]:
    if isinstance(node, Structure):
        return None, None, _no_stretch(node)
    if isinstance(node, MomentGaussian):
        matrix = node.covariance
        return None, _no_shift(node.mean[..., None], matrix), _no_stretch(matrix)
    if isinstance(node, NaturalGaussian):
        shift = _no_shift(node.shift[..., None], node.covariance)
        return jnp.zeros_like(node.log_scale), shift, _no_stretch(node.precision)
    if isinstance(node, LinearGaussian):
        shifts = _no_shift(node.matrix, node.noise), _no_shift(node.offset[..., None], node.noise)
        return None, shifts, _no_stretch(node.noise)
    return jnp.zeros_like(node), None, None


def _moved(node: Any, plain: Any, shift: Any, stretch: Any) -> Any:
    if isinstance(node, Structure):
        return _stretched(node, stretch)
    if isinstance(node, MomentGaussian):
        mean = _shifted(node.mean[..., None], node.covariance, shift)[..., 0]
        return node.unchecked(mean, _stretched(node.covariance, stretch))
    if isinstance(node, NaturalGaussian):
        precision, change = _stretched(node.precision, stretch), shift[..., 0]
        if _fits(node.shift[..., None], precision):
            # Moving the mean, not h, keeps a stretch from dragging it along.
            mean = node.precision.solve(node.shift)[..., None]
            pull = precision.multiply(_shifted(mean, node.covariance, shift))
            change = (pull - node.precision.multiply(mean))[..., 0]
        return node.unchecked(node.shift + change, precision, node.log_scale + plain)
    if isinstance(node, LinearGaussian):
        matrix = _shifted(node.matrix, node.noise, shift[0])
        offset = _shifted(node.offset[..., None], node.noise, shift[1])[..., 0]
        return node.unchecked(matrix, _stretched(node.noise, stretch), offset)
    return node + plain


def _fits(columns: Matrix, matrix: Structure) -> bool:
    """Whether each set of columns has one matrix to take its units from."""
    return np.broadcast_shapes(columns.shape[:-2], matrix.batch_shape) == columns.shape[:-2]


def _no_shift(columns: Matrix, matrix: Structure) -> Matrix:
    rows = matrix.root_width if _fits(columns, matrix) else matrix.dim
    return jnp.zeros((*columns.shape[:-2], rows, columns.shape[-1]), columns.dtype)


def _shifted(columns: Matrix, matrix: Structure, shift: Matrix) -> Matrix:
    return columns + (matrix.root_multiply(shift) if _fits(columns, matrix) else shift)


def _no_stretch(matrix: Structure) -> tuple[Array, ...]:
    if isinstance(matrix, Inverse):
        return _no_stretch(matrix.inner)
    if isinstance(matrix, Diagonal):
        return (jnp.zeros_like(matrix.diag),)
    if isinstance(matrix, LowRank):
        return jnp.zeros_like(matrix.diag), _no_shift(matrix.factor, matrix)
    return (jnp.zeros((*matrix.batch_shape, matrix.dim * (matrix.dim + 1) // 2), matrix.dtype),)


def _stretched(matrix: Structure, stretch: tuple[Array, ...]) -> Structure:
    if isinstance(matrix, Inverse):
        return _stretched(matrix.inner, stretch).inverse()
    if isinstance(matrix, Diagonal):
        return matrix.unchecked(matrix.diag * squareplus(stretch[0]) ** 2)
    if isinstance(matrix, LowRank):
        diag = matrix.diag * squareplus(stretch[0]) ** 2
        return matrix.unchecked(diag, _shifted(matrix.factor, matrix, stretch[1]))
    if isinstance(matrix, Cholesky):
        return matrix.unchecked(matmul(matrix.root(), decode_lower(stretch[0])))
    assert isinstance(matrix, Dense)
    lower = matmul(cholesky(matrix.matrix), decode_lower(stretch[0]))
    return matrix.unchecked(symmetric_part(gram(lower)))
