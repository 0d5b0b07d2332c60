"""Cells drawn at random: a call, a structure, a size, an interface and a floating type."""

import dataclasses
import functools

import jax
import numpy as np

from benchmarks import calls, gaussians, updates
from benchmarks.harness import Prepared, Torch

FULL = ("Dense", "Cholesky")
INTERFACES = ("jit", "vmap", "grad", "scan", "outside jit")


def _makers():
    """Functions from a count and a dimension to a cell whose inputs all have that batch."""
    for structure in (*FULL, "Diagonal", "LowRank"):
        for cell in (gaussians.log_prob, gaussians.kl):
            yield lambda count, d, cell=cell, structure=structure: cell(
                structure, count, d, -(-d // 16) * (structure == "LowRank")
            )
    yield gaussians.condition
    yield functools.partial(gaussians.condition, scattered=True)
    yield lambda count, d: list(updates.update(count, d, -(-d // 4)))[-1]
    for name in calls.ON_GAUSSIANS:
        for structure in FULL:
            yield functools.partial(calls.on_gaussians, name, structure)
    for name in calls.ON_ARRAYS:
        yield functools.partial(calls.on_arrays, name)


def _eagerly(function):
    def prepare(inputs, gradient):
        arrays = jax.device_put(inputs)
        return lambda: jax.block_until_ready(function(*arrays))

    return Prepared(prepare)


def _in_scan(function):
    return lambda *inputs: jax.lax.map(lambda row: function(*row), inputs)


def _through(interface, cell, dtype):
    wrap = {"vmap": jax.vmap, "scan": _in_scan, "outside jit": _eagerly}.get(interface, lambda f: f)
    return dataclasses.replace(
        cell,
        label=cell.label + f", {interface}" * (interface != "grad") + f", {dtype}",
        inputs=tuple(x.astype(dtype) for x in cell.inputs),
        # torch has no `scan`, and takes the whole batch where JAX uses `vmap`.
        contestants={
            name: each if isinstance(each, Torch) else wrap(each)
            for name, each in cell.contestants.items()
            if not (isinstance(each, Torch) and interface == "scan")
        },
        gradients=(interface == "grad",),
    )


def cells(seed=0, rounds=2):
    """Each listed call once a round. Dimensions run from 2 to 400, evenly in their logarithm."""
    rng = np.random.default_rng(seed)
    for make in list(_makers()) * rounds:
        interface, d = rng.choice(INTERFACES), int(2 * 200 ** rng.uniform())
        most = {"scan": 2**16 // d, "outside jit": 8}.get(interface, 2**13)
        most = max(min(most, 2**20 // d**2), 2)
        count = int(most ** rng.uniform()) + (interface in ("vmap", "scan"))
        yield _through(interface, make(count, d), rng.choice(["float32", "float32", "float64"]))
