"""Telling users of NaN in their data, where it is known and cheap to see."""

import math
from typing import Any

import numpy as np
from jax.core import Tracer

WITH_MASK = "Say which entries are observed with `mask=~np.isnan({name})`."
WITHOUT_MASK = (
    "This call needs every entry, so leave out the rows that lack some. A Gaussian conditions on "
    "the entries that are there, and fills in the others, with `impute(x, mask=~np.isnan(x))`."
)

# Reading a larger JAX array would take a noticeable share of the cheapest calls on it. Those that
# take observations `y` do far more for each entry.
_LARGEST_READ = 2**12


def check_observed(name: str, data: Any, mask: Any, remedy: str) -> None:
    """Raises if `data` are known to hold NaN that `mask` does not hide."""
    data = _readable(data, math.inf if name == "y" else _LARGEST_READ)
    if data is None or data.size == 0:
        return
    # `argmax` stops at a NaN. It makes no array, and starts in a tenth of a reduction's time.
    largest = data.item(data.argmax())
    if largest == largest:
        return
    exposed = np.isnan(data)
    if mask is not None:
        # Shapes that do not fit get their own error, from the call.
        sizes = zip(data.shape[::-1], mask.shape[::-1], strict=False)
        if not all(a == b or 1 in (a, b) for a, b in sizes) or (mask := _readable(mask)) is None:
            return
        exposed = exposed & mask
    if exposed.any():
        unhidden = "" if mask is None else " that `mask` does not hide"
        place = f", first at {np.argwhere(exposed)[0].tolist()}" if exposed.ndim else ""
        raise ValueError(
            f"`{name}` has NaN or missing entries{unhidden}{place}. {remedy.format(name=name)}"
        )


def _readable(value: Any, largest: float = math.inf) -> np.ndarray | None:
    """The entries of a number or an array, unless they are traced or would have to be fetched."""
    if isinstance(value, (np.ndarray, float)):
        return np.asarray(value)
    # Tracers, keys and modules have no platform.
    if not hasattr(type(value), "platform") or isinstance(value, Tracer) or value.size > largest:
        return None
    is_at_hand = value.sharding.num_devices == 1 and value.platform() == "cpu"
    return np.asarray(value) if is_at_hand else None
