"""Times several implementations of one computation, after checking that they agree."""

import dataclasses
import functools
import importlib
import importlib.util
import statistics
import time
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np

US = "gaussjax"


def optional(name):
    """The module, or None if it is not installed."""
    return importlib.import_module(name) if importlib.util.find_spec(name.split(".")[0]) else None


torch = optional("torch")


@dataclasses.dataclass
class Torch:
    """A function of tensors. Any other plain function is JAX code, and is timed under `jit`."""

    function: Callable


@dataclasses.dataclass
class Prepared:
    """`prepare(inputs, gradient)` gives a call to time as it is, or None if there is none."""

    prepare: Callable


@dataclasses.dataclass
class Cell:
    """One computation at one size.

    `compared` lists the inputs whose gradients must agree; by default, all. `summary` maps a result
    to what must agree, for results that are random or differ in form. With no `tolerance`,
    nothing is compared.
    """

    label: str
    inputs: tuple
    contestants: dict
    gradients: tuple = (False, True)
    compared: tuple | None = None
    summary: Callable = lambda result: result
    tolerance: float | None = 0.02


def _loss(result):
    """The sum of a density, or the sum of squares of the parts of a Gaussian."""
    return sum((part**2).sum() for part in result) if isinstance(result, tuple) else result.sum()


def _floating(inputs):
    return tuple(i for i, x in enumerate(inputs) if x.dtype.kind == "f")


def _jax_call(function, inputs, gradient):
    if gradient:
        function = jax.value_and_grad(lambda *x, f=function: _loss(f(*x)), _floating(inputs))
    arrays = jax.device_put(inputs)
    start = time.perf_counter()
    compiled = jax.jit(function).lower(*arrays).compile()
    facts = {
        "compile": time.perf_counter() - start,
        "memory": compiled.memory_analysis().temp_size_in_bytes,
    }
    return lambda: jax.block_until_ready(compiled(*arrays)), facts


def torch_device():
    return "cuda" if jax.default_backend() == "gpu" else "cpu"


def torch_ready(result):
    if torch_device() == "cuda":
        torch.cuda.synchronize()
    return result


def _torch_call(function, inputs, gradient):
    tensors = [torch.tensor(x, device=torch_device()) for x in inputs]
    if not gradient:
        return lambda: torch_ready(function(*tensors))
    leaves = [tensors[i].requires_grad_() for i in _floating(inputs)]

    def call():
        loss = _loss(function(*tensors))
        return torch_ready((loss.detach(), torch.autograd.grad(loss, leaves)))

    return call


def _prepare(contestant, inputs, gradient):
    if isinstance(contestant, Prepared):
        return contestant.prepare(inputs, gradient), {}
    if isinstance(contestant, Torch):
        return _torch_call(contestant.function, inputs, gradient), {}
    return _jax_call(contestant, inputs, gradient)


def _arrays(result):
    return [np.asarray(x.cpu() if hasattr(x, "cpu") else x) for x in jax.tree.leaves(result)]


def _comparable(cell, result, gradient):
    if not gradient:
        return _arrays(cell.summary(result))
    (value, *gradients), parts = _arrays(result), []
    for position in range(len(gradients)) if cell.compared is None else cell.compared:
        # Libraries differ on the unused triangle, so compare along changes that keep the form.
        part = gradients[position] * cell.inputs[_floating(cell.inputs)[position]]
        is_square = part.ndim > 1 and part.shape[-1] == part.shape[-2]
        parts.append(part + part.mT if is_square else part)
    return [value, *parts]


def _agree(ours, theirs, tolerance):
    return tolerance is None or all(
        np.linalg.norm(a.ravel() - b.ravel()) <= tolerance * np.linalg.norm(a.ravel())
        for a, b in zip(ours, theirs, strict=True)
    )


def seconds(call, budget):
    """The median time of as many calls as fit in `budget`, and at least one."""
    times, end = [], time.perf_counter() + budget
    while not times or time.perf_counter() < end:
        start = time.perf_counter()
        call()
        times.append(time.perf_counter() - start)
    return statistics.median(times)


@functools.cache
def copy_seconds(size):
    """The time to read `size` floats and write as many."""
    return seconds(_jax_call(jnp.negative, (np.zeros(size, np.float32),), False)[0], 0.02)


def measure(cell, gradient, budget):
    """For each contestant, its time in seconds, compile time, working memory and agreement."""
    with jax.enable_x64(any(x.dtype == np.float64 for x in cell.inputs)):
        return _measure(cell, gradient, budget)


def _measure(cell, gradient, budget):
    calls, results = {}, {}
    for name, contestant in cell.contestants.items():
        call, facts = _prepare(contestant, cell.inputs, gradient)
        if call is None:
            continue
        result = call()
        if name == US:
            ours = _comparable(cell, result, gradient)
            size = sum(x.nbytes for x in (*cell.inputs, *_arrays(result))) // 8
        agrees = _agree(ours, _comparable(cell, result, gradient), cell.tolerance)
        calls[name], results[name] = call, facts | {"agrees": bool(agrees), "time": np.inf}
    # Rounds alternate between contestants, and each keeps its best, to even out a drifting machine.
    for _ in range(3):
        for name, call in calls.items():
            results[name]["time"] = min(results[name]["time"], seconds(call, budget / 3))
        best = min((results[name]["time"] for name in calls if name != US), default=0)
        calls = {n: c for n, c in calls.items() if n == US or results[n]["time"] < 2 * best}
    results[US]["copy"] = copy_seconds(size)
    return results
