"""From input as users hold it to floating arrays of one width, inside one compiled call."""

import contextlib
import functools
import inspect
import operator
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple, TypeVar, cast

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax.core import Tracer, eval_context
from jaxtyping import Array, Bool, Float

from gaussjax.sharding import with_automatic_axes

# A JAX or NumPy array, a nested list, a Python number, or a pandas Series or DataFrame.
Values = Any
Shape = tuple[int, ...]
Function = TypeVar("Function", bound=Callable[..., Any])

broadcast_shapes = functools.lru_cache(1024)(np.broadcast_shapes)
_NO_MESH = jax.sharding.AbstractMesh((), ())


class _Widthless(NamedTuple):
    """A list or an integer array: like a Python number, it takes the width of what it meets."""

    values: Any


def is_traced(tree: Any) -> bool:
    """Whether any leaf's value is unknown until run time."""
    return any(isinstance(leaf, Tracer) for leaf in jax.tree.leaves(tree))


def are_known(tree: Any) -> bool:
    """Whether these values can be computed with at once.

    Inside `shard_map` none can: a result would lie on the outer mesh, which JAX refuses there.
    """
    return not (is_traced(tree) or jax.sharding.get_abstract_mesh().manual_axes)


def keeping_known(*values: Any) -> contextlib.AbstractContextManager:
    """Computes at once if `values` are known, even inside `jit`, so that they can be checked."""
    return _outside_transformations() if are_known(values) else contextlib.nullcontext()


@contextlib.contextmanager
def _outside_transformations() -> Iterator[None]:
    with eval_context(), jax.sharding.use_abstract_mesh(_NO_MESH):
        yield


def to_array(name: str, value: Values) -> Array | np.ndarray:
    """`value` as a JAX or NumPy array of whatever type it holds."""
    if isinstance(value, jax.Array):
        return value
    try:
        if isinstance(value, np.ma.MaskedArray):
            return np.ma.filled(value.astype(np.result_type(value.dtype, np.float32)), np.nan)
        array = jnp.asarray(value) if is_traced(value) else np.asarray(value)
        if array.dtype != object:
            return array
        # pandas' nullable columns arrive as objects, and its missing value is not a number.
        if hasattr(value, "to_numpy"):
            return value.to_numpy(dtype=float, na_value=np.nan)
        return np.asarray(value, dtype=float)
    except (TypeError, ValueError) as error:
        raise ValueError(
            f"`{name}` must be a rectangular array of real numbers, got {type(value).__name__} "
            f"({error}). Convert it with `np.asarray({name}, dtype=float)`."
        ) from None


def _numbers(name: str, value: Values) -> Any:
    if value is None or isinstance(value, eqx.Module) or _is_clean(value, np.float32):
        return value
    if type(value) in (int, float):
        return float(value)
    array = to_array(name, value)
    if getattr(array.dtype, "kind", None) is None:
        raise ValueError(f"`{name}` must hold real numbers, got a key. Check the argument order.")
    if array.dtype.kind == "c":
        raise ValueError(f"`{name}` must be real, got {array.dtype}. Pass its `.real` part.")
    if isinstance(value, jax.Array):
        return value
    if array.dtype.kind in "USMm":
        raise ValueError(
            f"`{name}` must hold real numbers, got {array.dtype}. Convert it to float."
        )
    if array.dtype.kind in "iub":
        return _Widthless(array.astype(float))
    if not array.dtype.isnative or array.dtype.itemsize > 8:
        # Files may hold the other byte order, or extended precision. JAX takes neither.
        array = array.astype(np.float64 if array.dtype.itemsize > 4 else np.float32)
    is_literal = isinstance(value, list | tuple) and all(
        type(leaf) in (int, float) for leaf in jax.tree.leaves(value)
    )
    return _Widthless(array) if is_literal else array


def _has_width(leaf: Any) -> bool:
    if isinstance(leaf, _Widthless) or type(leaf) is float or getattr(leaf, "weak_type", False):
        return False
    return not jnp.issubdtype(leaf.dtype, jnp.integer) and leaf.dtype != bool


def _promote(tree: Any) -> Any:
    leaves, structure = jax.tree.flatten(tree, is_leaf=lambda leaf: isinstance(leaf, _Widthless))
    widths = {leaf.dtype for leaf in leaves if _has_width(leaf)}
    if any(width.kind == "c" for width in widths):
        raise ValueError("Inputs must be real, got a complex array. Pass its `.real` part.")
    is_wide = not widths or any(width.itemsize > 4 for width in widths)
    dtype = np.dtype(jax.dtypes.canonicalize_dtype(np.float64) if is_wide else np.float32)

    def convert(leaf: Any) -> Array:
        if isinstance(leaf, jax.Array) and leaf.dtype == dtype and not leaf.weak_type:
            return leaf
        with keeping_known(leaf):
            return jnp.asarray(leaf.values if isinstance(leaf, _Widthless) else leaf, dtype)

    return structure.unflatten([convert(leaf) for leaf in leaves])


def floats(**named: Values) -> list[Any]:
    """Arrays and modules at their common width, which is float32 or float64."""
    values = list(named.values())
    for dtype in (np.float32, jax.dtypes.canonicalize_dtype(np.float64)):
        if all(_is_clean(value, dtype) for value in values):
            return values
    return _promote(list(map(_numbers, named, values)))


def _is_clean(value: Values, dtype: Any) -> bool:
    """Whether this is a JAX array of `dtype` or a module of them: usual, and quick to see."""
    if isinstance(value, jax.Array):
        return value.dtype == dtype and not value.weak_type
    return isinstance(value, eqx.Module) and all(
        _is_clean(leaf, dtype) for leaf in jax.tree.leaves(value)
    )


def check_array(name: str, value: Any) -> None:
    """Raises for None or a module, which `floats` and `compiled` let through."""
    if value is None or isinstance(value, eqx.Module):
        got = "None" if value is None else type(value).__name__
        raise ValueError(
            f"`{name}` must be an array of numbers, got {got}. Check the argument order; a "
            "structure's `to_dense()` gives its array."
        )


def float_arrays(**named: Values) -> list[Array]:
    """`floats`, for values that must all be arrays."""
    for name, value in named.items():
        check_array(name, value)
    return floats(**named)


def check_key(key: Any) -> None:
    """Raises unless `key` is one random key, typed or raw."""
    key_type = jax.typeof(key) if key is not None else None
    is_typed = key_type is not None and jnp.issubdtype(key_type.dtype, jax.dtypes.prng_key)
    if key_type is None or not (is_typed or (key_type.dtype == np.uint32 and key_type.ndim)):
        raise ValueError(
            f"`key` must be a random key, got {key_type}. Make one with `jax.random.key(seed)`."
        )
    if key_type.ndim != (0 if is_typed else 1):
        raise ValueError(
            f"`key` must be one key, got shape {key_type.shape}. One key serves a whole batch; "
            "for several, use `jax.vmap`."
        )


def _mask(name: str, value: Values) -> Any:
    if value is None:
        return None
    array = (
        to_array(name, value) if isinstance(value, jax.Array | list | tuple) else np.asarray(value)
    )
    if array.dtype == object and all(isinstance(entry, bool | np.bool_) for entry in array.ravel()):
        array = array.astype(bool)
    if array.dtype != bool:
        raise ValueError(
            f"`{name}` must be boolean, True where observed; got {array.dtype}. Numbers could be "
            "indices or weights, so say which: `mask != 0`, or `~np.isnan(x)`."
        )
    return array


def as_shape(name: str, value: int | Sequence[int]) -> Shape:
    """An integer or a sequence of them, as a tuple of sizes."""
    try:
        sizes: Any = value if isinstance(value, (tuple, Sequence)) or np.ndim(value) else (value,)
        shape = tuple(map(operator.index, sizes))
        if min(shape, default=0) >= 0:
            return shape
    except TypeError:
        pass
    raise ValueError(f"`{name}` must be non-negative Python integers, such as (100,); got {value}.")


def as_size(name: str, value: Any) -> int:
    """A number of coordinates or steps, which sets a shape and so cannot be traced."""
    if (
        not is_traced(value)
        and np.ndim(value) == 0
        and np.asarray(value).dtype.kind in "iu"
        and value >= 0
    ):
        return int(value)
    raise ValueError(f"`{name}` must be a non-negative Python integer, such as 3; got {value}.")


class _Method:
    def __init__(self, function: Callable[..., Any]):
        functools.update_wrapper(self, function)
        self._function = function

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self._function(*args, **kwargs)

    def __get__(self, instance: Any, owner: type | None = None) -> Callable[..., Any]:
        # A pytree, as Equinox's bound methods are, at a tenth of their cost to create.
        return self if instance is None else jax.tree_util.Partial(self, instance)

    def __reduce__(self) -> str:
        return self.__qualname__  # pyright: ignore[reportAttributeAccessIssue]


def method(function: Function) -> Function:
    """Lets `jax.jit` take the bound method, as it cannot Equinox's, whose hash is of its arrays."""
    return cast(Function, _Method(function))


class _Compiled(_Method):
    def __init__(self, function: Callable[..., Any], static: tuple[str, ...]):
        super().__init__(function)
        self._names = tuple(inspect.signature(function).parameters)
        untouched = {*static, "key", "partition"}
        self._readers = {
            name: _mask if name == "mask" else as_shape if name.endswith("_shape") else _numbers
            for name in self._names
            if name not in untouched or name.endswith("_shape")
        }
        numeric = [name for name, reader in self._readers.items() if reader is _numbers]

        def traced(**arguments: Any) -> Any:
            fixed = {name: arguments.pop(name) for name in static if name in arguments}
            arguments |= _promote({name: arguments[name] for name in numeric if name in arguments})
            return with_automatic_axes(functools.partial(function, **fixed), arguments)

        traced.__name__ = function.__name__
        self._jitted = jax.jit(traced, static_argnames=static)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        arguments = dict(zip(self._names, args, strict=False), **kwargs)
        if len(arguments) < len(args) + len(kwargs):
            inspect.signature(self).bind(*args, **kwargs)  # Raises Python's own TypeError.
        for name, value in arguments.items():
            if name in self._readers:
                arguments[name] = self._readers[name](name, value)
        return self._jitted(**arguments)


def compiled(*static: str) -> Callable[[Function], Function]:
    """Makes a function or method one `jit` dispatch whose body sees floats of one width.

    Arguments named in `static` are compile-time constants. `mask` must be boolean, names that
    end in `_shape` become tuples, and `key` and `partition` pass through.
    """
    return lambda function: cast(Function, _Compiled(function, static))


def broadcast_batches(**shapes: Shape) -> Shape:
    """The common batch shape of named arguments."""
    try:
        return broadcast_shapes(*shapes.values())
    except ValueError:
        listed = " and ".join(f"`{name}` has {shape}" for name, shape in shapes.items())
        raise ValueError(
            f"Batch shapes must broadcast, but {listed}. Batch axes line up from the right: "
            "insert axes of size 1, or use `jax.vmap`."
        ) from None


def as_vectors(name: str, x: Any, dim: int, batch_shape: Shape = ()) -> Array:
    """`x` as vectors of length `dim` whose batch fits `batch_shape`; a scalar fills a vector."""
    check_array(name, x)
    x = jnp.asarray(x)
    if x.ndim == 0:
        return jnp.broadcast_to(x, (dim,))
    if x.shape[-1] != dim:
        remedy = f"Write a batch of scalars as `{name}[..., None]`" if dim == 1 else None
        raise ValueError(
            f"`{name}` must have shape (..., {dim}), got {x.shape}. "
            f"{remedy or 'Put the coordinates, all of them, on the last axis'}."
        )
    broadcast_batches(**{"self": batch_shape, name: x.shape[:-1]})
    return x


def as_mask(mask: Any, x: Float[Array, "... d"], batch_shape: Shape) -> Bool[Array, "... d"]:
    """`mask` as boolean vectors that fit the data `x` and a batch of models."""
    batch_shape = broadcast_batches(self=batch_shape, data=x.shape[:-1])
    return as_vectors("mask", mask, x.shape[-1], batch_shape)


def check_matrix(name: str, x: Array, rows: int | None = None, columns: int | None = None) -> None:
    """Raises unless `x` is a batch of matrices with those of the two sizes that are given."""
    check_array(name, x)
    if x.ndim < 2 or rows not in (None, x.shape[-2]) or columns not in (None, x.shape[-1]):
        expected = f"(..., {'n' if rows is None else rows}, {'k' if columns is None else columns})"
        remedy = (
            f"Write one column as `{name}[:, None]` and one row as `{name}[None, :]`"
            if x.ndim < 2
            else "Check its size, and whether it is transposed"
        )
        raise ValueError(f"`{name}` must have shape {expected}, got {x.shape}. {remedy}.")


def check_square(name: str, x: Array) -> None:
    """Raises unless `x` is a batch of square matrices."""
    check_array(name, x)
    if x.ndim < 2 or x.shape[-1] != x.shape[-2]:
        remedy = (
            "For variances use `Diagonal`"
            if x.ndim < 2
            else "For data use `MomentGaussian.from_samples`, and for a factor `LowRank`"
        )
        raise ValueError(f"`{name}` must be square, (..., d, d), got {x.shape}. {remedy}.")
