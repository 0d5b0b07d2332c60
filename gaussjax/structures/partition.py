"""Sets of coordinates: a user's indices, checked, and the coordinates that they leave."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Int

from gaussjax.core.containers import to_array
from gaussjax.core.known import is_traced
from gaussjax.core.layout import Shape
from gaussjax.core.promotion import standard_promotion
from gaussjax.linalg.arrays import Vector, nan_unless
from gaussjax.linalg.product import Matrix

# An int, a slice, a sequence of ints, or an integer array, which may be traced.
Indices = Any


# JAX flattens a dataclass without calling Python, which a small `condition` notices.
@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
class Index:
    """Distinct coordinates. A run of neighbours is a constant, so that taking it is a slice."""

    array: Int[Array | np.ndarray, " k"] | None
    run: range | None = dataclasses.field(default=None, metadata={"static": True})
    # If these are all coordinates but one run, in order, that run.
    gap: range | None = dataclasses.field(default=None, metadata={"static": True})

    @classmethod
    def of(cls, positions: np.ndarray, dim: int) -> "Index":
        """The index of known positions among `dim`."""
        start, steps = int(positions[0]) if positions.size else 0, np.diff(positions)
        if (steps == 1).all():
            return cls(None, range(start, start + positions.size))
        (jumps,), gap = np.nonzero(steps != 1), None
        if len(jumps) == 1 and start == 0 and positions[-1] == dim - 1:
            gap = range(int(jumps[0]) + 1, int(positions[jumps[0] + 1]))
        # This is cached, and a JAX array would carry the mesh of its first use into later ones.
        return cls(positions.astype(np.int32), gap=gap)

    def known(self) -> np.ndarray | None:
        """The ascending positions of a run or of all but one, which are known while tracing."""
        if self.gap is not None:
            return np.delete(np.arange(self.size + len(self.gap)), self.gap)
        return None if self.run is None else np.arange(self.run.start, self.run.stop)

    @property
    def size(self) -> int:
        """The number of coordinates."""
        return len(self.run) if self.array is None else len(self.array)  # pyright: ignore

    @property
    def is_leading(self) -> bool:
        """Whether these are known to be the first coordinates, in order."""
        return self.run == range(self.size)

    def take(self, x: Array, axis: int = -1) -> Array:
        """These entries of `x` along `axis`."""
        if self.run is not None:
            return jax.lax.slice_in_dim(x, self.run.start, self.run.stop, axis=axis % x.ndim)
        return jnp.take(x, jnp.asarray(self.array), axis, mode="clip", unique_indices=True)

    def embed(self, x: Vector, dim: int) -> Vector:
        """A vector of length `dim` that is `x` at these coordinates and zero elsewhere."""
        if self.run is not None:
            return jnp.pad(x, [(0, 0)] * (x.ndim - 1) + [(self.run.start, dim - self.run.stop)])
        zeros = jnp.zeros_like(x, shape=(*x.shape[:-1], dim))
        return zeros.at[..., self.array].set(x, unique_indices=True)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
class Partition:
    """The chosen coordinates in the order given, and the rest in ascending order."""

    chosen: Index
    rest: Index
    is_valid: Bool[Array, ""] | None = None

    def guard[Tree](self, result: Tree) -> Tree:
        """`result`, with NaN throughout if traced indices were repeated or out of range."""
        if self.is_valid is None:
            return result
        return jax.tree.map(functools.partial(nan_unless, self.is_valid), result)


def columnwise[Tree](
    function: Callable[[Vector], tuple[Vector, Tree]], columns: Matrix, batch_shape: Shape
) -> tuple[Matrix, Tree]:
    """`function` of each column, as one more batch axis of a matrix that has `batch_shape`."""
    columns = lax.broadcast_to_rank(columns, max(columns.ndim, len(batch_shape) + 2))
    results, shared = function(jnp.moveaxis(columns, -1, 0))
    return jnp.moveaxis(results, 0, -1), shared


def partition_of(indices: Indices, dim: int) -> Partition:
    """Reads `indices` into `range(dim)`."""
    if isinstance(indices, slice):
        try:
            positions = range(dim)[indices]
        except TypeError:
            raise ValueError(
                "A slice in `indices` needs Python integers, since it sets a shape; got "
                f"{indices}. For a traced start, pass `start + jnp.arange(size)`."
            ) from None
        return _sliced(positions, dim)
    if isinstance(indices, (list, tuple)) and {int}.issuperset(map(type, indices)):
        return _listed(tuple(indices), dim)
    is_numeric = is_traced(indices) or getattr(indices, "dtype", np.dtype(object)).kind in "iub"
    entries = () if is_numeric else np.asarray(indices, object).flat
    if label := next((str(entry) for entry in entries if isinstance(entry, str)), None):
        raise ValueError(
            f"`indices` must be positions, got the label {label!r}. A Gaussian keeps no labels: "
            "pass `[frame.columns.get_loc(label) for label in labels]`."
        )
    array = to_array("indices", indices)
    if array.dtype == bool or (isinstance(indices, list | tuple) and bool in map(type, indices)):
        raise ValueError(
            "`indices` must be integers, got booleans. Pass `np.flatnonzero(mask)`, or use "
            "`impute` and `mask=` for a mask that is traced or differs by row."
        )
    if array.ndim > 1 or (array.size and array.dtype.kind not in "iu"):
        remedy = (
            "Use `jax.vmap` for different indices in each batch element"
            if array.ndim > 1
            else "Convert whole numbers with `np.asarray(indices, int)`"
        )
        raise ValueError(
            f"`indices` must be one list of integers, got {array.dtype} of shape {array.shape}. "
            f"{remedy}."
        )
    if array.size and is_traced(array):
        return _traced(jnp.atleast_1d(array), dim)
    return _listed(tuple(np.asarray(array).ravel().tolist()) if array.size else (), dim)


@functools.lru_cache(maxsize=256)
def _sliced(positions: range, dim: int) -> Partition:
    return _known(np.arange(positions.start, positions.stop, positions.step), dim)


@functools.lru_cache(maxsize=256)
def _listed(indices: tuple[int, ...], dim: int) -> Partition:
    if outside := [index for index in indices if not -dim <= index < dim]:
        raise ValueError(
            f"`indices` must lie in [{-dim}, {dim}) for dimension {dim}, but {outside[0]} is out "
            "of range. Coordinates count from 0."
        )
    return _known(np.array(indices, dtype=int) % max(dim, 1), dim)


def _known(positions: np.ndarray, dim: int) -> Partition:
    counts = np.bincount(positions, minlength=dim)
    if (counts > 1).any():
        raise ValueError(
            f"`indices` must be distinct, but coordinate {counts.argmax()} is repeated. "
            "List each coordinate once."
        )
    return Partition(Index.of(positions, dim), Index.of(np.flatnonzero(counts == 0), dim))


@standard_promotion()
def _traced(indices: Int[Array, " k"], dim: int) -> Partition:
    if len(indices) > dim:
        raise ValueError(
            f"`indices` must be distinct, but there are {len(indices)} for dimension {dim}. "
            "List each coordinate once."
        )
    indices = indices.astype(int)
    positions = jnp.where(indices < 0, indices + dim, indices)
    is_chosen = jnp.zeros(dim, bool).at[positions].set(True, mode="drop")
    is_valid = (is_chosen.sum() == len(indices)) & ((positions >= 0) & (positions < dim)).all()
    rest = jnp.flatnonzero(~is_chosen, size=dim - len(indices))
    return Partition(Index(positions), Index(rest), is_valid)
