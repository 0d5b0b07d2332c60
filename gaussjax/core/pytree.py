"""An Equinox module that knows which axes of its leaves are batch axes, and how they line up."""

import dataclasses
import functools
import inspect
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING, Any, ClassVar, Self

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from gaussjax.core.layout import Layout, Shape

broadcast_shapes = functools.lru_cache(1024)(np.broadcast_shapes)
_NEW = Layout()


class _LayoutSlot(Layout):
    """Hands each object its layout. Unflattening sets it last, when the new leaves are in place."""

    def __set__(self, node: "Node", before: Layout) -> None:
        fields: Any = node.__dict__
        event_ndims = node.event_ndims
        batches, is_borrowed, are_arrays = [], False, True
        for name in node._field_names:
            value: Any = fields.get(name)
            if isinstance(type(value), NodeType):
                shape = value._layout.longest
                is_borrowed |= value._layout.is_borrowed
            elif name in event_ndims:
                shape = getattr(value, "shape", None)
                is_borrowed |= isinstance(value, np.ndarray)
            else:
                # A tuple of objects counts as that many fields.
                for part in _objects(value):
                    batches.append(None if part is None else part._layout.longest)
                    is_borrowed |= part is not None and part._layout.is_borrowed
                    are_arrays &= part is None or batches[-1] is not None
                continue
            ndim = event_ndims.get(name, 0)
            if type(shape) is tuple and len(shape) >= ndim:
                batches.append(shape[:-ndim] if ndim else shape)
            else:
                are_arrays = False
        fields["_layout"] = before.after(tuple(batches) if are_arrays else None, is_borrowed)


def _objects(value: Any) -> "Sequence[Node | None]":
    return value if type(value) is tuple and value and isinstance(value[0], Node) else [None]


class NodeType(type(eqx.Module)):
    """The type of `Node` and its subclasses, which is quicker to test for than `Node` is."""

    def __init__(cls, *args: Any, **kwargs: Any):
        super().__init__(*args, **kwargs)
        # Equinox has made its flattening functions. To all else the layout is not a field.
        cls.__dataclass_fields__.pop("_layout", None)
        cls._field_names = tuple(field.name for field in dataclasses.fields(cls))


class Node(eqx.Module, metaclass=type(eqx.Module) if TYPE_CHECKING else NodeType):  # pyright: ignore
    """A module whose leaves are batch axes, which broadcast, followed by event axes."""

    # The number of event axes of each field that is an array. For a field that is a module, the
    # number of its last batch axes that are event axes here, if any.
    event_ndims: ClassVar[dict[str, int]] = {}
    _layout: ClassVar[Layout] = _LayoutSlot()
    _field_names: ClassVar[tuple[str, ...]]

    # Equinox builds a module for each method that is looked up, which takes longer than a small
    # call. Public methods become pytrees through `compiled` and `method` instead.
    __getattribute__ = object.__getattribute__

    def __init_subclass__(cls, **kwargs: Any):
        super().__init_subclass__(**kwargs)
        cls.__annotations__ = inspect.get_annotations(cls) | {"_layout": Layout}
        cls._layout = eqx.field(static=True, init=False)

    def __check_init__(self) -> None:
        object.__setattr__(self, "_layout", _NEW)

    def __getstate__(self) -> dict[str, Any]:
        state, layout = dict(vars(self)), self._layout
        state.pop("_layout", None)
        if layout.stacked or layout.is_lost:
            state["_layout"] = layout.stacked, layout.is_lost
        return state

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        object.__setattr__(self, "_layout", Layout(None, *state.get("_layout", ())))

    @classmethod
    def unchecked(cls, *fields: Any) -> Self:
        """Wraps the library's own results, which need no conversion and no check."""
        self = object.__new__(cls)
        vars(self).update(zip(cls._field_names, fields, strict=True))
        object.__setattr__(self, "_layout", _NEW)
        return self

    def map_leaves(self, function: Callable[[Array, int], Any]) -> Self:
        """A copy with each leaf replaced by `function(leaf, its number of event axes)`.

        The leaves that `function` sees line up from the right.
        """
        gaps = self._gaps()

        def mapped(label: str, value: Any, own: int | None) -> Any:
            def apply(leaf: Array, ndim: int = 0) -> Any:
                ndim += own or 0
                if label in gaps and (place := leaf.ndim - ndim - gaps[label][0]) > 0:
                    leaf = jnp.expand_dims(leaf, range(place, place + gaps[label][1]))
                return function(leaf, ndim)

            if isinstance(value, Node):
                return value.map_leaves(apply)
            return value if own is None else apply(value)

        found = itertools.starmap(mapped, self._members())
        groups = (_objects(getattr(self, name)) for name in self._field_names)
        return self.unchecked(
            *(next(found) if x[0] is None else tuple(next(found) for _ in x) for x in groups)
        )

    def _members(self) -> Iterator[tuple[str, Any, int | None]]:
        """Each field, or object in a tuple, with its label and any entry in `event_ndims`."""
        for name in self._field_names:
            value, ndim = getattr(self, name), self.event_ndims.get(name)
            for i, part in enumerate(_objects(value)):
                yield (name, value, ndim) if part is None else (f"{name}[{i}]", part, ndim)

    def aligned(self) -> Self:
        """The same object, with fields that broadcast. Raises if their sizes do not fit."""
        self.check_sizes()
        return self.map_leaves(lambda leaf, ndim: leaf)

    @property
    def batch_shape(self) -> Shape:
        """The broadcast shape of the leaves' leading axes."""
        gaps, shapes = self._gaps(), {}
        for name, value, ndim in self._members():
            if isinstance(value, Node) or ndim is not None:
                shape = value.batch_shape if isinstance(value, Node) else value.shape
                shape = shape[: max(len(shape) - (ndim or 0), 0)]
                if name in gaps:
                    place = self._layout.stacked
                    shape = shape[:place] + (1,) * gaps[name][1] + shape[place:]
                shapes[name] = shape
        try:
            return broadcast_shapes(*shapes.values())
        except ValueError:
            listed = " and ".join(f"`{name}` has {shape}" for name, shape in shapes.items())
            raise self._misfit(f"batch shapes that do not broadcast: {listed}") from None

    @property
    def dtype(self) -> np.dtype:
        """The floating type of the leaves."""
        return jax.tree.leaves(self)[0].dtype

    def event_sizes(self) -> list[tuple[str, str, int]]:
        """The field, name and size of each event axis. Axes of one name must be of one size."""
        found = []
        for field in dataclasses.fields(self):
            value, ndim = getattr(self, field.name), self.event_ndims.get(field.name, 0)
            if ndim and not isinstance(value, Node):
                if value.ndim < ndim:
                    raise self._misfit(f"too few axes in `{field.name}`, of shape {value.shape}")
                # The names are those of the field's annotation, such as Float[Array, "... d r"].
                axes = getattr(field.type, "dim_str", "").split()[-ndim:]
                found += [(field.name, *each) for each in zip(axes, value.shape[-ndim:])]  # noqa: B905
        return found

    def check_sizes(self) -> None:
        """Raises if leaves that were replaced one by one no longer fit together."""
        for _, value, _ in self._members():
            if isinstance(value, Node):
                value.check_sizes()
        first: dict[str, tuple[str, int]] = {}
        for name, axis, size in self.event_sizes():
            other, expected = first.setdefault(axis, (name, size))
            if size != expected:
                raise self._misfit(
                    f"unequal dimensions: {axis} is {expected} in `{other}` and {size} in `{name}`"
                )
        self.batch_shape  # noqa: B018

    def _gaps(self) -> dict[str, tuple[int, int]]:
        """For each field that needs axes of size 1: how many batch axes follow, and how many."""
        layout = self._layout
        if layout.is_lost:
            raise self._misfit(
                "leaves with different numbers of batch axes, which were then added to or taken "
                "from in a way that has more than one meaning"
            )
        if not layout.stacked or layout.batches is None:
            return {}
        fields = zip(self._members(), layout.batches, strict=True)
        ranks = {name: len(shape) for (name, *_), shape in fields if shape is not None}
        most = max(ranks.values())
        return {
            name: (rank - layout.stacked, most - rank)
            for name, rank in ranks.items()
            if rank < most
        }

    def _misfit(self, fault: str) -> ValueError:
        return ValueError(
            f"This `{type(self).__name__}` has {fault}. A leaf that a batch shares lacks that "
            "batch axis: index the object itself, as in `g[rows]`, or call "
            "`g.expand(g.batch_shape)` before `jax.tree.map`, `eqx.tree_at`, `vmap` or `scan`."
        )


def aligned(tree: Any) -> Any:
    """`tree`, with each object in it aligned."""
    return jax.tree.map(
        lambda node: node.aligned() if isinstance(node, Node) else node,
        tree,
        is_leaf=lambda node: isinstance(node, Node),
    )
