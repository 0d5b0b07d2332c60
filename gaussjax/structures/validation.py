"""Checking the values in a module: finite, symmetric and, for a covariance, semidefinite."""

import dataclasses
import functools
from typing import ClassVar

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool

from gaussjax.inputs import are_known, compiled, keeping_known
from gaussjax.module import Batched
from gaussjax.promotion import standard_promotion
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
