"""Reading a matrix argument, and checking that it is finite, symmetric and semidefinite."""

import dataclasses
import functools
from typing import ClassVar

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool

from gaussjax.core.calls import compiled
from gaussjax.core.known import are_known, keeping_known
from gaussjax.core.module import Batched
from gaussjax.core.promotion import standard_promotion
from gaussjax.core.shapes import check_square
from gaussjax.structures.dense import Dense
from gaussjax.structures.diagonal import Diagonal
from gaussjax.structures.structure import Structure


class Validated(Batched):
    """A module of arrays and one matrix, whose values can be checked."""

    semidefinite: ClassVar[bool] = True

    @compiled()
    def is_valid(self) -> Bool[Array, "..."]:
        """For each batch element, whether it would pass the constructor's checks. Traceable."""
        flags = [flag for _, flag in _defects(self)]
        return jnp.broadcast_to(~functools.reduce(jnp.logical_or, flags), self.batch_shape)

    def event_sizes(self) -> list[tuple[str, str, int]]:
        # The matrix runs over the first event axis of the first array.
        sizes = super().event_sizes()
        matrices = [(name, x) for name, x in vars(self).items() if isinstance(x, Structure)]
        return sizes + [(name, axis, x.dim) for _, axis, _ in sizes[:1] for name, x in matrices]

    def check_values(self) -> None:
        """Raises if the values are known and invalid."""
        if not are_known(self):
            return
        with keeping_known(self), standard_promotion():
            if not _has_defect(self):
                return
            for message, flags in _defects(self):
                if flags.any():
                    where = np.argwhere(np.asarray(flags))[0].tolist()
                    raise ValueError(message + (f" (batch element {where})." if where else "."))


@jax.jit
def _has_defect(module: Validated) -> Bool[Array, ""]:
    return ~module.is_valid().all()


def _defects(module: Validated) -> list[tuple[str, Bool[Array, "..."]]]:
    def not_finite(leaf: Array, ndim: int) -> Bool[Array, "..."]:
        return ~jnp.isfinite(leaf).all(tuple(range(-ndim, 0)))

    found = []
    for field in dataclasses.fields(module):
        name, value = field.name, getattr(module, field.name)
        message = f"`{name}` must be finite, but holds NaN or infinity. Check what produced it"
        if isinstance(value, Structure):
            found += [(message, flags) for flags in jax.tree.leaves(value.map_leaves(not_finite))]
            defects = value.defects(module.semidefinite)
            found += [(f"`{name}` {defect}", flags) for defect, flags in defects.items()]
        else:
            found.append((message, not_finite(value, module.event_ndims[name])))
    return found


def as_structure(name: str, value: Structure | Array, dim: int | None) -> Structure:
    """A scalar as that multiple of the identity, and an array of two or more axes as `Dense`."""
    if not isinstance(value, Structure):
        if not hasattr(value, "ndim"):
            got = "None" if value is None else type(value).__name__
            raise ValueError(
                f"`{name}` must be a matrix, a scalar or a structure, got {got}. For a Gaussian's "
                "matrix, pass its `covariance` or `precision`."
            )
        if value.ndim == 0:
            with keeping_known(value):
                return Diagonal.unchecked(jnp.broadcast_to(value, (1 if dim is None else dim,)))
        if value.ndim == 1:
            raise ValueError(
                f"`{name}` must be a matrix, a scalar or a structure, got a vector of shape "
                f"{value.shape}. For a diagonal, pass `Diagonal(variances)` or "
                "`Diagonal.from_stddev(stddevs)`."
            )
        check_square(name, value)
        value = Dense.unchecked(value)
    if dim not in (None, value.dim):
        raise ValueError(
            f"`{name}` must be {dim} x {dim} to match the other arguments, got {value.dim} x "
            f"{value.dim}. Coordinates go on the last axes, and batch axes before them."
        )
    return value
