"""Every public call with a numerical result, as a function that draws its operands.

To add one, write its formula in `oracle`, and its operands here under `@covers`.
"""

from sweep.calls import gaussians, matrices, systems
from sweep.calls.registry import CALLS, UNBATCHED

__all__ = ["CALLS", "UNBATCHED", "gaussians", "matrices", "systems"]
