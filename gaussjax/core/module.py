"""The base of every gaussjax object: an Equinox module with leading batch axes."""

from collections.abc import Iterator, Sequence
from typing import Any, Self

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from gaussjax.core.calls import compiled
from gaussjax.core.containers import to_array
from gaussjax.core.known import is_traced
from gaussjax.core.layout import Shape
from gaussjax.core.promotion import standard_promotion
from gaussjax.core.pytree import Node
from gaussjax.core.shapes import broadcast_batches


class Batched(Node):
    """A batch of objects, which can be expanded, indexed and iterated over."""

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

    @standard_promotion()
    def __getitem__(self, index: Any) -> Self:
        """Indexes the batch axes as NumPy would. Leaves that the batch shares stay shared."""
        self.check_sizes()
        shape = self.batch_shape
        index = index if isinstance(index, tuple) else (index,)
        index = tuple(
            to_array("index", part) if isinstance(part, list | np.ndarray) else part
            for part in index
        )
        _check_index(index, shape)

        def select(leaf: Array, ndim: int) -> Array:
            leaf = leaf.copy() if isinstance(leaf, np.ndarray) else leaf
            if shape and leaf.ndim == ndim:
                return leaf
            leaf = jnp.broadcast_to(leaf, shape + leaf.shape[leaf.ndim - ndim :])
            return leaf.at[(*index, *[slice(None)] * ndim)].get(mode="fill")

        return self.map_leaves(select)

    def __iter__(self) -> Iterator[Self]:
        if not self.batch_shape:
            raise TypeError(f"This {type(self).__name__} has no batch axis to iterate over.")
        return (self[i] for i in range(self.batch_shape[0]))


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
