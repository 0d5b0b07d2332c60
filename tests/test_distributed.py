"""Two processes, joined over loopback, take the same training step as one."""

import os
import socket
import subprocess
import sys

import numpy as np
import oracles

STEP = """
import sys
import jax, numpy as np
from jax.sharding import NamedSharding, PartitionSpec as P

address, process = sys.argv[1], int(sys.argv[2])
jax.config.update("jax_enable_x64", True)
jax.distributed.initialize(
    address, 2, process, coordinator_bind_address=address, cluster_detection_method="deactivate"
)
import gaussjax as gj

mesh = jax.make_mesh((2,), ("rows",))
data = np.random.default_rng(0).normal(size=(16, 3))
local = np.split(data, 2)[process]
rows = jax.make_array_from_process_local_data(NamedSharding(mesh, P("rows")), local)

@jax.jit
def step(mean, covariance, x):
    def loss(mean):
        return -gj.MomentGaussian(mean, covariance).condition(0, x[:, :1]).log_prob(x[:, 1:]).mean()
    return mean - 0.1 * jax.grad(loss)(mean)

with jax.set_mesh(mesh):
    print(*np.asarray(step(np.ones(3), np.eye(3) + 0.5, rows)))
"""


def test_two_processes_step_as_one():
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{free.getsockname()[1]}"
    workers = [
        subprocess.Popen(
            [sys.executable, "-c", STEP, address, str(process)],
            stdout=subprocess.PIPE,
            env=os.environ | {"JAX_PLATFORMS": "cpu"},
        )
        for process in range(2)
    ]
    try:
        outputs = [worker.communicate(timeout=200)[0].splitlines()[-1] for worker in workers]
    finally:
        for worker in workers:
            worker.kill()

    x, covariance = np.random.default_rng(0).normal(size=(16, 3)), np.eye(3) + 0.5

    def loss(mean):
        return -oracles.log_prob(
            x[:, 1:], *oracles.condition(mean, covariance, [0], x[:, :1])
        ).mean()

    # The loss is quadratic in the mean, so a central difference is exact.
    expected = [1 - 0.1 * (loss(1 + unit) - loss(1 - unit)) / 2 for unit in np.eye(3)]
    for output in outputs:
        oracles.assert_close([float(word) for word in output.split()], expected)
