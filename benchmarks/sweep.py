"""Cells drawn at random: a call, a structure, a size, an interface and a floating type."""

import dataclasses
import itertools

import jax
import numpy as np

from benchmarks import calls, chains, gaussians, identities, structures
from benchmarks.harness import Prepared, Torch

INTERFACES = ("jit", "vmap", "grad", "scan", "outside jit")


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
        inputs=tuple(x.astype(dtype) if x.dtype.kind == "f" else x for x in cell.inputs),
        # torch has no `scan`, and takes the whole batch where JAX uses `vmap`.
        contestants={
            name: each if isinstance(each, Torch) else wrap(each)
            for name, each in cell.contestants.items()
            if not (isinstance(each, Torch) and interface == "scan")
        },
        gradients=(interface == "grad",),
    )


def _draw(rng):
    """An interface, a count and a dimension from 2 to 400, evenly in its logarithm."""
    interface, d = rng.choice(INTERFACES), int(2 * 200 ** rng.uniform())
    most = {"scan": 2**16 // d, "outside jit": 8}.get(interface, 2**13)
    most = max(min(most, 2**20 // d**2), 2)
    return interface, int(most ** rng.uniform()) + (interface in ("vmap", "scan")), d


def _cells(rng):
    for name, structure, forms in calls.choices():
        (interface, count, d), form = _draw(rng), rng.choice(forms)
        if form == "moment" and name in ("log_prob", "kl_divergence"):
            make = gaussians.log_prob if name == "log_prob" else gaussians.kl
            yield interface, make(structure, count, d, -(-d // 16) * (structure == "LowRank"))
        else:
            yield interface, calls.cell(name, structure, form, count, d, interface == "grad")
    for name in [*identities.CALLS] * 2:
        interface, count, d = _draw(rng)
        yield interface, identities.cell(name, count, d)
    for make in structures.OTHERS * 2:
        interface, count, d = _draw(rng)
        yield interface, structures.other(make, count, d + 2)
    for call, shifted in itertools.product(("log_prob", "KL", "sample"), (False, True)):
        # A product's factors are not batched here, so there is nothing to map over.
        interface, sizes = rng.choice(["jit", "grad", "outside jit"]), [_draw(rng)[2] for _ in "mn"]
        yield interface, structures.kronecker(call, "Dense", *sizes, shifted=shifted)
    for name in [*chains.OTHER_CALLS] * 2:
        # Outside `jit`, the peers would compile their loops again in every call.
        interface, length = rng.choice(INTERFACES[:-1]), int(10 * 100 ** rng.uniform())
        count = int(2 * 8 ** rng.uniform()) if interface in ("vmap", "scan") else 1
        yield interface, chains.other_call(name, count, length, int(2 * 12 ** rng.uniform()))


def cells(seed=0):
    """Every call with every structure, in a form drawn from those that it takes."""
    rng = np.random.default_rng(seed)
    for interface, cell in _cells(rng):
        yield _through(interface, cell, rng.choice(["float32", "float32", "float64"]))
