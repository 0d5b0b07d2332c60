"""Standard normal noise."""

import jax
import numpy as np
from jaxtyping import Array, Float, PRNGKeyArray

from gaussjax.inputs import Shape, check_key


def standard_normal(key: PRNGKeyArray, shape: Shape, dtype: np.dtype) -> Float[Array, "..."]:
    """Independent draws from N(0, 1)."""
    check_key(key)
    return jax.random.normal(key, shape, dtype)
