"""Runs the library's formulas under NumPy's promotion rules, whatever the user has set.

JAX reads these settings while it traces, and traces a derivative rule or a kernel long after the
call that used it has returned. So each of those sets them again.
"""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import jax


@contextlib.contextmanager
def _promotion(rank: str, dtype: Any) -> Iterator[None]:
    with jax.numpy_rank_promotion(rank), jax.numpy_dtype_promotion(dtype):
        yield


def standard_promotion() -> contextlib._GeneratorContextManager[None]:
    """A context, or a decorator, in which ranks and types promote as they do by default."""
    return _promotion("allow", "standard")


def under_present_promotion[Result](function: Callable[..., Result]) -> Callable[..., Result]:
    """A user's `function`, held to the settings now in force wherever it is called."""
    return _promotion(jax.numpy_rank_promotion.value, jax.numpy_dtype_promotion.value)(function)


class custom_jvp[Result](jax.custom_jvp[Result]):
    """`jax.custom_jvp`, with the function and its rule under standard promotion."""

    def __init__(self, fun: Callable[..., Result], *args: Any, **kwargs: Any):
        super().__init__(standard_promotion()(fun), *args, **kwargs)

    def defjvp(self, jvp: Callable[..., Any], symbolic_zeros: bool = False) -> Callable[..., Any]:
        super().defjvp(standard_promotion()(jvp), symbolic_zeros)
        return jvp
