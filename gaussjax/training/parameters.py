"""Reading what a user hands to training: which leaves are parameters, and a loss's value."""

from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, PyTree

from gaussjax.core.containers import is_sparse
from gaussjax.core.inputs import floats
from gaussjax.core.pytree import aligned


def as_parameters(name: str, tree: PyTree) -> PyTree:
    """`tree` with its parameters as floating arrays of one width, and other leaves untouched.

    Numbers, lists of numbers, and arrays of numbers are parameters. Inside an Equinox module only
    floating arrays are, since there a plain number is a setting such as a dropout rate.
    """
    nodes, outline = jax.tree.flatten_with_path(aligned(tree), is_leaf=_is_unit)
    named, rebuilt = {}, []
    for path, node in nodes:
        is_module = isinstance(node, eqx.Module)
        leaves, shape = jax.tree.flatten_with_path(node, is_leaf=lambda _, m=is_module: not m)
        pairs = [(name + jax.tree_util.keystr(path + inner), leaf) for inner, leaf in leaves]
        is_parameter = eqx.is_inexact_array if is_module else _is_numeric
        named |= {label: leaf for label, leaf in pairs if is_parameter(leaf)}
        rebuilt.append((shape, pairs))
    if not named:
        raise ValueError(
            f"`{name}` must hold at least one array, Gaussian or model, got {type(tree).__name__}."
        )
    clean = dict(zip(named, floats(**named), strict=True))
    return outline.unflatten(
        shape.unflatten(clean.get(label, leaf) for label, leaf in pairs) for shape, pairs in rebuilt
    )


def _is_unit(node: Any) -> bool:
    return (
        isinstance(node, eqx.Module)
        or is_sparse(node)
        or (isinstance(node, list) and _list_shape(node) is not None)
    )


def _list_shape(node: Any) -> tuple[int, ...] | None:
    """The shape of a number or a rectangular list of numbers."""
    if type(node) in (int, float) or isinstance(node, np.number):
        return ()
    if not isinstance(node, list):
        return None
    shapes = {_list_shape(entry) for entry in node}
    shape = shapes.pop() if len(shapes) == 1 else None
    return None if shape is None else (len(node), *shape)


def _is_numeric(leaf: Any) -> bool:
    if eqx.is_array(leaf):
        return jnp.issubdtype(leaf.dtype, jnp.number)
    return (
        type(leaf) in (int, float, complex, list) or hasattr(leaf, "__array__") or is_sparse(leaf)
    )


def scalar_loss(value: Any) -> Float[Array, ""]:
    """What a loss returned, if it is one real number."""
    is_number = eqx.is_array_like(value) and not jnp.iscomplexobj(value)
    if not is_number or jnp.ndim(value):
        got = f"shape {jnp.shape(value)}" if is_number else type(value).__name__
        raise ValueError(
            f"`loss` must return one real number, got {got}. Reduce a batch with `.mean()` or "
            "`.sum()`."
        )
    return jnp.asarray(value)
