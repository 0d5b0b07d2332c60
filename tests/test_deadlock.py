"""Independent batched LAPACK calls must not block every thread of jaxlib's pool."""

import os
import subprocess
import sys

SCRIPT = """
import os

# With few cores the pool is small, and two calls are enough to block it.
if hasattr(os, "sched_setaffinity"):
    os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:2])

import jax
import numpy as np

import gaussjax as gj


def calls(matrix):
    gaussian = gj.MomentGaussian(0.0, matrix)
    return (
        jax.grad(gaussian.log_prob)(matrix[0]),
        gj.linalg.triangularize(matrix),
        gj.linalg.woodbury(matrix, matrix, matrix),
        gaussian.principal_axes(1),
    )


run = jax.jit(lambda batches: [jax.vmap(calls)(batch) for batch in batches])
batches = [np.tile(np.eye(24, dtype="float32") * scale, (256, 1, 1)) for scale in (1, 2, 3)]
for _ in range(5):
    assert all(np.isfinite(result).all() for result in jax.tree.leaves(run(batches)))
"""


def test_independent_batched_calls_finish():
    # These would enlarge the pool, and hide the fault.
    hidden = {"PJRT_NPROC", "NPROC", "XLA_FLAGS", "JAX_NUM_CPU_DEVICES"}
    environment = {name: value for name, value in os.environ.items() if name not in hidden}
    command = [sys.executable, "-c", SCRIPT]
    result = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=300)
    assert result.returncode == 0, result.stderr
