"""Coordinates around the present parameters, in units that their own covariances set.

A step of 1 moves a mean by a standard deviation, or stretches a matrix by about its own size,
whatever the scales of the data. For a divergence from the Gaussian, curvature is then near 1.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import PyTree

from gaussjax.gaussians.forms import MomentGaussian, NaturalGaussian
from gaussjax.structures.coordinates import has_one_each, shifted_by, zero_shift
from gaussjax.structures.structure import Structure
from gaussjax.systems.linear import LinearGaussian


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
    return outline.unflatten(_moved(*each) for each in zip(nodes, *step, strict=True))


def _origin(node: Any) -> tuple[Any, Any, Any]:
    if isinstance(node, Structure):
        return None, None, node.zero_stretch()
    if isinstance(node, MomentGaussian):
        matrix = node.covariance
        return None, zero_shift(node.mean[..., None], matrix), matrix.zero_stretch()
    if isinstance(node, NaturalGaussian):
        shift = zero_shift(node.shift[..., None], node.covariance)
        return jnp.zeros_like(node.log_scale), shift, node.precision.zero_stretch()
    if isinstance(node, LinearGaussian):
        shifts = zero_shift(node.matrix, node.noise), zero_shift(node.offset[..., None], node.noise)
        return None, shifts, node.noise.zero_stretch()
    return jnp.zeros_like(node), None, None


def _moved(node: Any, plain: Any, shift: Any, stretch: Any) -> Any:
    if isinstance(node, Structure):
        return node.stretched(stretch)
    if isinstance(node, MomentGaussian):
        mean = shifted_by(node.mean[..., None], node.covariance, shift)[..., 0]
        return node.unchecked(mean, node.covariance.stretched(stretch))
    if isinstance(node, NaturalGaussian):
        precision, change = node.precision.stretched(stretch), shift[..., 0]
        if has_one_each(node.shift[..., None], precision):
            # Moving the mean, not h, keeps a stretch from dragging it along.
            mean = node.precision.solve(node.shift)[..., None]
            pull = precision.matmat(shifted_by(mean, node.covariance, shift))
            change = (pull - node.precision.matmat(mean))[..., 0]
        return node.unchecked(node.shift + change, precision, node.log_scale + plain)
    if isinstance(node, LinearGaussian):
        matrix = shifted_by(node.matrix, node.noise, shift[0])
        offset = shifted_by(node.offset[..., None], node.noise, shift[1])[..., 0]
        return node.unchecked(matrix, node.noise.stretched(stretch), offset)
    return node + plain
