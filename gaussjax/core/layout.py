"""What an object remembers of its batch axes while JAX replaces its leaves.

Batch axes line up from the right, but `vmap`, `scan` and `jnp.stack` add theirs on the left. For 3
means that share a matrix, a `vmap` over 5 gives batches (5, 3) and (5,), and the second must be
read as (5, 1). The shapes alone cannot say so. A `Layout` travels in the tree definition, sees
them before and after, and can.
"""

import functools
from collections.abc import Sequence

Shape = tuple[int, ...]
# The batch shape of each field of an object, or None for a field that has no leaves.
Batches = tuple[Shape | None, ...]


class Layout:
    """The batch axes that an object's fields last had, and how they line up.

    Attributes:
        batches: their shapes, or None if the leaves have never been arrays.
        stacked: how many leading axes all fields share. The rest line up from the right. It is
            zero when all fields have as many axes, since it then makes no difference.
        is_lost: whether the leaves changed in a way that has more than one meaning.
        longest: the longest of `batches`, or None while the leaves are not all arrays.
        is_borrowed: whether a leaf is a NumPy array, which its owner may yet change.
    """

    def __init__(
        self,
        batches: Batches | None = None,
        stacked: int = 0,
        is_lost: bool = False,
        is_borrowed: bool = False,
    ):
        self.batches, self.stacked, self.is_lost = batches, stacked, is_lost
        self.is_borrowed = is_borrowed
        shapes = [shape for shape in batches or () if shape is not None]
        self.longest: Shape | None = max(shapes, key=len, default=None)
        self._ranks = tuple(map(len, shapes))

    def __eq__(self, other: object) -> bool:
        """Unequal only if leaves of the same shapes would mean different things.

        That is all that `jit` needs to tell programs apart, and it lets an object, a stack of
        such objects and an `in_axes` have one tree structure.
        """
        return isinstance(other, Layout) and (
            self._ranks != other._ranks
            or (self.stacked == other.stacked and self.is_lost == other.is_lost)
        )

    def __hash__(self) -> int:
        return 0

    def __repr__(self) -> str:
        return f"Layout(stacked={self.stacked}, is_lost={self.is_lost})"

    def after(self, batches: Batches | None, is_borrowed: bool) -> "Layout":
        """The layout once the fields have `batches`, which is None for placeholders."""
        if batches is None:
            # `eqx.partition` and `eqx.tree_at` put the arrays back later.
            waiting = Layout(self.batches, self.stacked, self.is_lost, is_borrowed)
            waiting.longest = None
            return waiting
        if batches == self.batches and self.longest is not None and is_borrowed == self.is_borrowed:
            return self
        return _successor(self.batches, self.stacked, self.is_lost, batches, is_borrowed)


# Equal layouts are then one object, which `jit` recognises without calling `__eq__`.
_interned = functools.lru_cache(4096)(Layout)


@functools.lru_cache(4096)
def _successor(
    before: Batches | None, stacked: int, is_lost: bool, after: Batches, is_borrowed: bool
) -> Layout:
    if before is not None and not is_lost:
        pairs = [
            (old, new)
            for old, new in zip(before, after, strict=True)
            if old is not None and new is not None
        ]
        found = _stacked_after(pairs, stacked)
        stacked, is_lost = found or 0, found is None
    return _interned(after, stacked, is_lost, is_borrowed)


def _stacked_after(pairs: Sequence[tuple[Shape, Shape]], stacked: int) -> int | None:
    """The number of stacked axes after each field's change of shape, or None if it is in doubt."""
    moved = [(old, new) for old, new in pairs if len(old) != len(new)]
    if not moved:
        return stacked
    growths = {len(new) - len(old) for old, new in pairs}
    is_even = _are_even([new for _, new in pairs])
    if len(growths) > 1:
        # `eqx.tree_at` gives a leaf any batch. `out_axes` could stack some leaves and not others.
        if stacked:
            return 0 if is_even and min(growths) >= 0 else None
        return None if _insertions(moved) and not _are_even([new for _, new in moved]) else 0
    if is_even:
        return 0
    (growth,) = growths
    if growth > 0:
        places = _insertions(pairs)
        if places and places[0] <= stacked:
            return stacked + growth
        return None if places or stacked else 0
    if stacked:
        kept = stacked + growth
        return (
            kept if kept >= 0 and all(old[stacked:] == new[kept:] for old, new in pairs) else None
        )
    # Each field lost its own first axis, and these were different axes of the batch.
    is_from_left = all(old[-growth:] == new for old, new in pairs)
    return None if is_from_left and _do_broadcast([old for old, _ in pairs]) else 0


def _are_even(shapes: Sequence[Shape]) -> bool:
    return len(set(map(len, shapes))) == 1


def _do_broadcast(shapes: Sequence[Shape]) -> bool:
    axes = range(1, max(map(len, shapes)) + 1)
    return all(len({shape[-i] for shape in shapes if len(shape) >= i} - {1}) <= 1 for i in axes)


def _insertions(pairs: Sequence[tuple[Shape, Shape]]) -> list[int]:
    """The places at which inserting the same axes turns every old shape into its new one."""
    growth = len(pairs[0][1]) - len(pairs[0][0])
    return [
        place
        for place in range(min(len(old) for old, _ in pairs) + 1 if growth > 0 else 0)
        if len({new[place : place + growth] for _, new in pairs}) == 1
        and all(new[:place] + new[place + growth :] == old for old, new in pairs)
    ]
