"""Minimising a loss over Gaussians, models and arrays, in compiled runs of steps."""

import hashlib
import time
import warnings
from collections.abc import Callable
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray, PyTree
from tqdm.auto import tqdm

from gaussjax.inputs import is_traced
from gaussjax.structures.low_rank import LowRank
from gaussjax.training.adam import DecayingAdam
from gaussjax.training.coordinates import is_stored
from gaussjax.training.lbfgs import RestartedLBFGS
from gaussjax.training.methods import Given, Method, select
from gaussjax.training.parameters import as_parameters, scalar_loss
from gaussjax.training.unconstrain import to_free

# Control returns to Python this often, to draw the bar and to notice an interrupt.
_SECONDS_PER_RUN = 0.2
_LONGEST_RUN = 4096
_SECONDS_BEFORE_BAR = 2.0


class Fit(NamedTuple):
    """The fitted tree, and the loss before each step."""

    params: PyTree
    losses: Float[Array, " steps"]


class _State(NamedTuple):
    count: Int[Array, ""]
    is_finite: Bool[Array, ""]
    last_good: PyTree
    point: PyTree
    memory: Any


class _Problem(eqx.Module):
    loss: Callable[..., Any]
    constants: PyTree
    key: PRNGKeyArray | None

    def __call__(self, params: PyTree, key: PRNGKeyArray | None) -> Float[Array, ""]:
        tree = eqx.combine(params, self.constants)
        value = self.loss(tree) if key is None else self.loss(tree, key)
        return scalar_loss(value).astype(jax.tree.leaves(params)[0].dtype)


def fit(
    loss: Callable[..., Any],
    init: PyTree,
    optimizer: optax.GradientTransformation | None = None,
    *,
    steps: int,
    key: PRNGKeyArray | None = None,
    progress: bool | None = None,
) -> Fit:
    """Minimises `loss` from `init`, keeping every Gaussian valid. Returns `(params, losses)`.

    If the loss stops being finite, `fit` warns, returns the last parameters at which it was, and
    fills the rest of `losses` with NaN.

    Args:
        loss: `loss(params)`, or `loss(params, key)` if `key` is given; a scalar.
        init: any pytree of arrays, Gaussians and models.
        optimizer: any optax optimiser, which works in the coordinates of `unconstrain`. The
            default is L-BFGS, or with `key` a decaying Adam, in units set by the Gaussians.
        steps: the number of steps.
        key: step i passes `jax.random.fold_in(key, i)` to the loss.
        progress: whether to show a bar. By default, on long runs in a terminal or notebook.
    """
    _check_arguments(loss, optimizer, steps, key)
    params, constants = eqx.partition(as_parameters("init", init), eqx.is_inexact_array)
    free = to_free("init", params)
    _check_factors(params)
    if optimizer is not None:
        method, point = Given(optimizer, key is None), free
    else:
        method = RestartedLBFGS() if key is None else DecayingAdam(jnp.int32(max(steps, 1)))
        point = params
    problem = _Problem(loss, constants, key)
    state, version = _start(method, point), _fingerprint(problem, params)
    # One step more than asked tests the final parameters too.
    if version is None or is_traced(state):
        state, losses = _advance(problem, method, state, steps + 1, steps + 1)
        losses = losses[:steps]
    else:
        state, losses = _run(problem, method, state, version, steps, progress)
    return Fit(eqx.combine(_parameters(method, state.last_good), constants), losses)


def _run(
    problem: _Problem, method: Method, state: _State, version: str, steps: int, bar: bool | None
) -> tuple[_State, Float[Array, " steps"]]:
    losses = np.full(steps + 1, np.nan, jax.tree.leaves(state.point)[0].dtype)
    done, length = 0, 1
    hidden, delay = (None, _SECONDS_BEFORE_BAR) if bar is None else (not bar, 0)
    with tqdm(total=steps, desc="fit", unit="step", disable=hidden, delay=delay) as shown:
        while done <= steps and np.isfinite(losses[:done][-1:]).all():
            length, began = min(length, steps + 1 - done), time.perf_counter()
            state, values = _compiled(problem, method, state, np.int32(length), version)
            losses[done : done + length] = np.asarray(values)[:length]
            done += length
            shown.set_postfix_str(f"loss={losses[done - 1]:.6g}", refresh=False)
            shown.update(min(done, steps) - shown.n)
            affordable = length * _SECONDS_PER_RUN / (time.perf_counter() - began + 1e-6)
            length = int(np.clip(affordable, 1, _LONGEST_RUN))
    _report(losses)
    return state, jax.device_put(losses[:steps])


def _report(losses: np.ndarray) -> None:
    if np.isfinite(losses).all():
        return
    step = int(np.argmin(np.isfinite(losses)))
    if step == 0:
        raise ValueError(
            "`loss` or its gradient is not finite at `init` (step 0). Look for NaN in the data "
            "(pass `mask=` for missing entries) and for singular matrices in the loss."
        )
    warnings.warn(
        f"`fit` stopped at step {step}, where the loss or its gradient is not finite, and returns "
        f"the parameters of step {step - 1}. Lower the learning rate, or check that the loss is "
        "bounded below.",
        RuntimeWarning,
        stacklevel=4,
    )


@eqx.filter_jit
def _start(method: Method, point: PyTree) -> _State:
    # Weak types would change after one step, and compile the loop twice.
    memory = jax.tree.map(
        lambda leaf: jnp.asarray(leaf, jnp.result_type(leaf)), method.remember(point)
    )
    return _State(jnp.zeros((), jnp.int32), jnp.ones((), bool), point, point, memory)


@eqx.filter_jit
def _parameters(method: Method, point: PyTree) -> PyTree:
    return method.parameters(point)


@eqx.filter_jit
def _compiled(
    problem: _Problem, method: Method, state: _State, length: Any, version: str
) -> tuple[_State, Float[Array, " capacity"]]:
    return _advance(problem, method, state, length, _LONGEST_RUN)


def _advance(
    problem: _Problem, method: Method, state: _State, length: Any, capacity: int
) -> tuple[_State, Float[Array, " capacity"]]:
    """Takes `length` steps, or stops at the first loss that is not finite."""
    first, keys = state.count, None
    if problem.key is not None:
        counts = first + jnp.arange(capacity, dtype=first.dtype)
        keys = jax.vmap(jax.random.fold_in, (None, 0))(problem.key, counts)

    def step(carry: tuple[_State, Array]) -> tuple[_State, Array]:
        state, losses = carry
        index = state.count - first
        key = None if keys is None else keys[index]
        value, point, memory = method.step(lambda p: problem(p, key), state.point, state.memory)
        is_finite = jnp.isfinite(value)
        last_good = select(is_finite, state.point, state.last_good)
        return _State(state.count + 1, is_finite, last_good, point, memory), losses.at[index].set(
            value
        )

    losses = jnp.full(capacity, jnp.nan, jax.tree.leaves(state.point)[0].dtype)
    return jax.lax.while_loop(
        lambda carry: carry[0].is_finite & (carry[0].count - first < length), step, (state, losses)
    )


def _fingerprint(problem: _Problem, params: PyTree) -> str | None:
    """A digest of what the loss computes now, or None if that depends on traced values.

    `jit` knows a function only by its identity, and would keep fitting to the old data after a
    variable that the loss reads had changed.
    """
    traced = jax.make_jaxpr(lambda params: problem(params, problem.key))(params)
    if is_traced(traced.consts):
        return None
    arguments = {id(leaf) for leaf in jax.tree.leaves(problem)}
    digest = hashlib.sha256(str(traced.jaxpr).encode())
    for constant in traced.consts:
        if id(constant) not in arguments:
            is_key = jnp.issubdtype(constant.dtype, jax.dtypes.prng_key)
            digest.update(
                np.asarray(jax.random.key_data(constant) if is_key else constant).tobytes()
            )
    return digest.hexdigest()


def _check_arguments(loss: Any, optimizer: Any, steps: Any, key: Any) -> None:
    if not callable(loss):
        raise ValueError(
            f"`loss` must be a function, got {type(loss).__name__}. Call `fit(loss, init, ...)`."
        )
    if not (optimizer is None or isinstance(optimizer, optax.GradientTransformation)):
        raise ValueError(
            f"`optimizer` must be an optax optimiser, such as `optax.adam(0.01)`; got {optimizer}."
        )
    if not isinstance(steps, int | np.integer) or steps < 0:
        raise ValueError(f"`steps` must be a non-negative Python integer, got {steps!r}.")
    if not (key is None or eqx.is_array(key)):
        raise ValueError(f"`key` must be a random key, such as `jax.random.key(0)`; got {key!r}.")


def _check_factors(params: PyTree) -> None:
    for path, node in jax.tree.leaves_with_path(params, is_leaf=is_stored):
        if not isinstance(node, LowRank) or is_traced(node) or node.factor.size == 0:
            continue
        factor = np.asarray(node.factor)
        equal = [(factor[..., :j] == factor[..., j, None]).all(-2) for j in range(factor.shape[-1])]
        if (factor == 0).all(-2).any() or any(pairs.any() for pairs in equal):
            raise ValueError(
                f"`init{jax.tree_util.keystr(path)}.factor` has a column that is all zero or equal "
                "to another, which no gradient can change. Start from small random values, such "
                f"as `0.1 * jax.random.normal(key, {factor.shape})`."
            )
