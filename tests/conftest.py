"""Settings for the whole suite: float64 is available, and a CPU counts as four devices."""

import jax
import numpy as np
import pytest

jax.config.update("jax_enable_x64", True)
jax.config.update("jax_num_cpu_devices", 4)
# Nearly all of the suite's time is compilation.
jax.config.update("jax_disable_most_optimizations", True)


@pytest.fixture
def rng():
    return np.random.default_rng(0)


@pytest.fixture
def as_users_run():
    """JAX's defaults: float32 only, and optimised code, whose rounding differs."""
    jax.config.update("jax_disable_most_optimizations", False)
    with jax.enable_x64(False):
        yield
    jax.config.update("jax_disable_most_optimizations", True)
