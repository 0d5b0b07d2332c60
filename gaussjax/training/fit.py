"""Minimising a loss over Gaussians, models and arrays, in compiled runs of steps."""

import time
import warnings
from collections.abc import Callable
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
from jaxtyping import Array, Float, Int, PRNGKeyArray, PyTree
from tqdm.auto import tqdm

from gaussjax.core.known import is_traced
from gaussjax.core.promotion import standard_promotion, under_present_promotion
from gaussjax.linalg.arrays import nan_unless
from gaussjax.structures.structure import Structure
from gaussjax.training.adam import DecayingAdam
from gaussjax.training.fingerprint import fingerprint
from gaussjax.training.lbfgs import RestartedLBFGS
from gaussjax.training.methods import Given, Method, select
from gaussjax.training.parameters import as_parameters, scalar_loss
from gaussjax.training.unconstrain import to_free

# Control returns to Python this often, to draw the bar and to notice an interrupt.
_SECONDS_PER_RUN = 0.2
_LONGEST_RUN = 2**15
_SECONDS_BEFORE_BAR = 2.0


class Fit(NamedTuple):
    """The fitted tree, and the loss before each step."""

    params: PyTree
    losses: Float[Array, " steps"]


class _State(NamedTuple):
    step: Int[Array, ""]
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
    is_movable = _check_factors(params)
    if optimizer is not None:
        method, point = Given.starting_at(free, optimizer, key is None)
    else:
        method = RestartedLBFGS() if key is None else DecayingAdam(jnp.int32(max(steps, 1)))
        point = params
    problem = _Problem(loss, constants, key)
    is_known = not is_traced((problem, point))
    version = fingerprint(_users_code, problem, method, point) if is_known else None
    state = _start(method, point) if version is None else _compiled_start(method, point, version)
    if version is None or is_traced(state):
        point, losses = _run_traced(problem, method, state, steps, is_movable)
    else:
        point, losses = _run(problem, method, state, version, steps, progress)
    return Fit(eqx.combine(_parameters(method, point), constants), losses)


def _run(
    problem: _Problem, method: Method, state: _State, version: str, steps: int, bar: bool | None
) -> tuple[PyTree, Float[Array, " steps"]]:
    """The loop checks nothing, which keeps it as fast as a `scan`. A failed run is replayed."""

    def advance(state: _State, length: int) -> tuple[_State, Array]:
        return _advance(problem, method, state, np.int32(length), version)

    # One step more than asked tests the final parameters too.
    losses = np.full(steps + 1, np.nan, jax.tree.leaves(state.point)[0].dtype)
    done, length, earlier = 0, 1, state
    hidden, delay = (None, _SECONDS_BEFORE_BAR) if bar is None else (not bar, 0)
    with tqdm(total=steps, desc="fit", unit="step", disable=hidden, delay=delay) as shown:
        while True:
            length, began = max(min(length, steps - done), 1), time.perf_counter()
            later, values = advance(state, length)
            values = np.asarray(values)[:length]
            good = int(np.isfinite(values).cumprod().sum())
            losses[done : done + good] = values[:good]
            if good < length:
                _report(done + good)
                start = state if good else earlier
                state, _ = advance(start, done + good - 1 - int(start.step))
            if good < length or done == steps:
                return state.point, jax.device_put(losses[:steps])
            done, earlier, state = done + length, state, later
            shown.set_postfix_str(f"loss={values[-1]:.6g}", refresh=False)
            shown.update(length)
            affordable = length * _SECONDS_PER_RUN / (time.perf_counter() - began + 1e-6)
            length = min(int(affordable), _LONGEST_RUN)


def _report(step: int) -> None:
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


def _run_traced(
    problem: _Problem, method: Method, state: _State, steps: int, is_movable: Array | bool
) -> tuple[PyTree, Float[Array, " steps"]]:
    def step(carry: tuple[_State, PyTree, Array], key: Any) -> tuple[tuple, Array]:
        state, last_good, is_good = carry
        later, value = _step(problem, method, state, key)
        is_good &= jnp.isfinite(value)
        carry = later, select(is_good, state.point, last_good), is_good
        return carry, jnp.where(is_good, value, jnp.nan)

    carry, keys = (state, state.point, jnp.asarray(is_movable)), _keys(problem, state, steps + 1)
    (_, point, _), losses = jax.lax.scan(step, carry, keys, length=steps + 1)
    # A start that would have raised has no last good parameters.
    return jax.tree.map(lambda x: nan_unless(jnp.isfinite(losses[0]), x), point), losses[:steps]


@standard_promotion()
def _start(method: Method, point: PyTree) -> _State:
    # Weak types would change after one step, and compile the loop twice.
    memory = jax.tree.map(lambda x: jnp.asarray(x, jnp.result_type(x)), method.remember(point))
    return _State(jnp.zeros((), jnp.int32), point, memory)


@eqx.filter_jit
def _compiled_start(method: Method, point: PyTree, version: str) -> _State:
    return _start(method, point)


@eqx.filter_jit
def _parameters(method: Method, point: PyTree) -> PyTree:
    return method.parameters(point)


@eqx.filter_jit
def _advance(
    problem: _Problem, method: Method, state: _State, length: Any, version: str
) -> tuple[_State, Float[Array, " longest_run"]]:
    """Takes `length` steps. `version` only tells `jit` when to compile again."""
    keys = _keys(problem, state, _LONGEST_RUN)

    def step(index: Array, carry: tuple[_State, Array]) -> tuple[_State, Array]:
        state, value = _step(problem, method, carry[0], None if keys is None else keys[index])
        return state, jax.lax.dynamic_update_index_in_dim(
            carry[1], value, index, 0, allow_negative_indices=False
        )

    losses = jnp.zeros(_LONGEST_RUN, jax.tree.leaves(state.point)[0].dtype)
    later, losses = jax.lax.fori_loop(0, length, step, (state, losses))
    return later._replace(step=state.step + length), losses


def _step(problem: _Problem, method: Method, state: _State, key: Any) -> tuple[_State, Array]:
    loss = under_present_promotion(lambda params: problem(params, key))
    with standard_promotion():
        value, point, memory = method.step(loss, *state[1:])
    return state._replace(point=point, memory=memory), value


def _users_code(problem: _Problem, method: Method, point: PyTree) -> PyTree:
    """All that a step runs besides the library: the loss, its gradient and a given optimiser."""
    if isinstance(method, Given):
        return _step(problem, method, _start(method, point), problem.key)
    return jax.value_and_grad(problem)(point, problem.key)


def _keys(problem: _Problem, state: _State, count: int) -> PRNGKeyArray | None:
    if problem.key is None:
        return None
    steps = state.step + jnp.arange(count, dtype=state.step.dtype)
    return jax.vmap(jax.random.fold_in, (None, 0))(problem.key, steps)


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


def _check_factors(params: PyTree) -> Array | bool:
    """Whether a gradient can part the columns of every low-rank factor. Raises if known not to."""

    def columns(node: Any) -> Array | None:
        return node.free_columns() if isinstance(node, Structure) else None

    is_movable = True
    for path, node in jax.tree.leaves_with_path(params, lambda node: columns(node) is not None):
        if (factor := columns(node)) is None or factor.size == 0:
            continue
        factor = factor if is_traced(factor) else np.asarray(factor)
        is_stuck = (factor == 0).all(-2).any()
        for j in range(1, factor.shape[-1]):
            is_stuck |= (factor[..., :j] == factor[..., j, None]).all(-2).any()
        if not is_traced(is_stuck) and is_stuck:
            raise ValueError(
                f"`init{jax.tree_util.keystr(path)}.factor` has a column that is all zero or equal "
                "to another, which no gradient can change. Start from small random values, such "
                f"as `0.1 * jax.random.normal(key, {factor.shape})`."
            )
        is_movable = ~is_stuck & is_movable
    return is_movable  # pyright: ignore[reportReturnType]
