"""The table of calls."""

import functools

CALLS = {}
# Calls that the sweep makes on one case at a time, which `vmap` may then batch.
UNBATCHED = set()


def covers(*names, weight=1, unbatched=False):
    """Registers `draw(operands, the call's own name)`. A round has `weight` programs of each."""

    def register(draw):
        for name in names:
            CALLS[name] = functools.partial(draw, name=name.split(".")[-1]), weight
        UNBATCHED.update(names if unbatched else ())
        return draw

    return register


def of(owner, names):
    return [f"{owner}.{name}" for name in names.split()]
