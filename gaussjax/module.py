"""The base of every gaussjax object: an Equinox module with leading batch axes."""

import dataclasses
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, ClassVar, Self

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from gaussjax.inputs import Shape, broadcast_batches, broadcast_shapes, compiled, is_traced


class Batched(eqx.Module):
    """A module whose leaves are batch axes, which broadcast, followed by event axes."""

    # The number of event axes of each field that is an array.
    event_ndims: ClassVar[dict[str, int]] = {}

    # Equinox builds a module for each method that is looked up, which takes longer than a small
    # call. Public methods become pytrees through `compiled` and `method` instead.
    __getattribute__ = object.__getattribute__

    @classmethod
    def unchecked(cls, *fields: Any) -> Self:
        """Wraps the library's own results, which need no conversion and no check."""
        self = object.__new__(cls)
        vars(self).update(zip(_field_names(cls), fields, strict=True))
        return self

    def map_leaves(self, function: Callable[[Array, int], Any]) -> Self:
        """A copy with each leaf replaced by `function(leaf, its number of event axes)`."""

        def mapped(name: str) -> Any:
            value = getattr(self, name)
            if name in self.event_ndims:
                return function(value, self.event_ndims[name])
            return value.map_leaves(function) if isinstance(value, Batched) else value

        return self.unchecked(*map(mapped, _field_names(type(self))))

    @property
    def batch_shape(self) -> Shape:
        """The broadcast shape of the leaves' leading axes."""
        shapes = []
        self.map_leaves(lambda leaf, ndim: shapes.append(leaf.shape[: leaf.ndim - ndim]))
        return broadcast_shapes(*shapes)

    @property
    def dtype(self) -> np.dtype:
        """The floating type of the leaves."""
        return jax.tree.leaves(self)[0].dtype

    @compiled("batch_shape")
    def expand(self, batch_shape: int | Sequence[int]) -> Self:
        """Copies every leaf out to `batch_shape`, for a `vmap` or `scan` over the object."""
        shape = tuple(batch_shape)  # pyright: ignore[reportArgumentType]
        if broadcast_batches(self=self.batch_shape, batch_shape=shape) != shape:
            raise ValueError(
                f"`batch_shape` must end in the present batch shape {self.batch_shape}, got "
                f"{shape}. `expand` only adds axes; index the object to remove them."
            )
        return self.map_leaves(
            lambda leaf, ndim: jnp.broadcast_to(leaf, shape + leaf.shape[leaf.ndim - ndim :])
        )

    def __getitem__(self, index: Any) -> Self:
        """Indexes the batch axes as NumPy would. Leaves that the batch shares stay shared."""
        shape = self.batch_shape
        index = index if isinstance(index, tuple) else (index,)
        index = tuple(np.asarray(part) if isinstance(part, list) else part for part in index)
        _check_index(index, shape)

        def select(leaf: Array, ndim: int) -> Array:
            if shape and leaf.ndim == ndim:
                return leaf
            leaf = jnp.broadcast_to(leaf, shape + leaf.shape[leaf.ndim - ndim :])
            return leaf.at[(*index, *[slice(None)] * ndim)].get(mode="fill")

        return self.map_leaves(select)

    def __iter__(self) -> Iterator[Self]:
        if not self.batch_shape:
            raise TypeError(f"This {type(self).__name__} has no batch axis to iterate over.")
        return (self[i] for i in range(self.batch_shape[0]))


@functools.cache
def _field_names(cls: type) -> tuple[str, ...]:
    return tuple(field.name for field in dataclasses.fields(cls))


def _check_index(index: tuple[Any, ...], shape: Shape) -> None:
    # NumPy raises where JAX would clamp. Zeros stand in for traced indices.
    known: Any = tuple(
        np.zeros(part.shape, part.dtype) if is_traced(part) else part for part in index
    )
    try:
        np.broadcast_to(False, shape)[known]
    except IndexError as error:
        raise ValueError(
            f"`index` does not fit the batch shape {shape}: {error}. Indexing is over batch "
            "axes; select coordinates with `marginal`."
        ) from None
