"""Telling known values from traced ones, so that they can be checked at once."""

import contextlib
from collections.abc import Iterator
from typing import Any

import jax
from jax.core import Tracer, eval_context

_NO_MESH = jax.sharding.AbstractMesh((), ())


def is_traced(tree: Any) -> bool:
    """Whether any leaf's value is unknown until run time."""
    return any(isinstance(leaf, Tracer) for leaf in jax.tree.leaves(tree))


def are_known(tree: Any) -> bool:
    """Whether these values can be computed with at once.

    Inside `shard_map` none can: a result would lie on the outer mesh, which JAX refuses there.
    """
    return not (is_traced(tree) or jax.sharding.get_abstract_mesh().manual_axes)


def keeping_known(*values: Any) -> contextlib.AbstractContextManager:
    """Computes at once if `values` are known, even inside `jit`, so that they can be checked."""
    return _outside_transformations() if are_known(values) else contextlib.nullcontext()


@contextlib.contextmanager
def _outside_transformations() -> Iterator[None]:
    with eval_context(), jax.sharding.use_abstract_mesh(_NO_MESH):
        yield
