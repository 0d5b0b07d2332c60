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

from gaussjax.containers import check_labels, is_masked, is_sparse, not_numbers, to_array, unhidden
from gaussjax.layout import Shape
from gaussjax.missing import WITH_MASK, WITHOUT_MASK, check_observed
from gaussjax.promotion import standard_promotion
from gaussjax.pytree import Node, NodeType, aligned, broadcast_shapes
from gaussjax.sharding import with_automatic_axes

# A JAX or NumPy array, a nested list, a Python number, or a pandas Series or DataFrame.
Values = Any
Function = TypeVar("Function", bound=Callable[..., Any])

# The arguments that are data, in which NaN is a missing entry.
_DATA = frozenset({"x", "y", "z", "t", "values"})
_WIDTHS = np.dtype(np.float32), np.dtype(np.float64)
THREEFRY = "threefry2x32"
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


def _numbers(name: str, value: Values) -> Any:
    if type(value) is np.ndarray and value.dtype in _WIDTHS:
        return value.copy("K")
    if isinstance(value, Node):
        return _owned(value) if value._layout.is_borrowed else value
    if value is None or isinstance(value, eqx.Module):
        return value
    if type(value) in (int, float):
        return float(value)
    array = to_array(name, value)
    _check_real(name, array)
    if isinstance(value, jax.Array):
        return value
    if array.dtype.kind in "iub":
        return _Widthless(array.astype(float))
    if not array.dtype.isnative or array.dtype.itemsize > 8:
        # Files may hold the other byte order, or extended precision. JAX takes neither.
        array = array.astype(np.float64 if array.dtype.itemsize > 4 else np.float32)
    is_literal = isinstance(value, list | tuple) and all(
        type(leaf) in (int, float) for leaf in jax.tree.leaves(value)
    )
    return _Widthless(array) if is_literal else array


def _owned(tree: Any) -> Any:
    return jax.tree.map(lambda leaf: leaf.copy() if isinstance(leaf, np.ndarray) else leaf, tree)


def _check_real(name: str, array: Array | np.ndarray) -> None:
    if getattr(array.dtype, "kind", None) is None:
        raise ValueError(f"`{name}` must hold real numbers, got a key. Check the argument order.")
    if array.dtype.kind == "c":
        raise ValueError(f"`{name}` must be real, got {array.dtype}. Pass its `.real` part.")
    if array.dtype.kind in "USMm":
        raise not_numbers(name, array.dtype)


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
    for dtype in _WIDTHS:
        if _are_clean(values, dtype) and jax.dtypes.canonicalize_dtype(dtype) == dtype:
            return values
    check_labels(named)
    return _promote(list(map(_numbers, named, values)))


def _are_clean(values: list[Values], dtype: np.dtype) -> bool:
    """Whether these are JAX arrays of `dtype` or modules of them: usual, and quick to see."""
    for value in values:
        if isinstance(type(value), NodeType):
            if not _are_clean(jax.tree.leaves(value), dtype):
                return False
        elif not (isinstance(value, jax.Array) and value.dtype == dtype and not value.weak_type):
            return False
    return True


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


def _false_where_hidden(part: Any) -> Any:
    return part.filled(False) if isinstance(part, np.ma.MaskedArray) else part


def _mask(name: str, value: Values) -> Any:
    if value is None:
        return None
    # An entry of the mask that is itself hidden or missing says that nothing was observed.
    value = jax.tree.map(_false_where_hidden, value) if is_masked(value) else value
    if hasattr(value, "iloc") and np.asarray(value).dtype == object:
        value = value.to_numpy(dtype=object, na_value=False)
    is_plain = not (isinstance(value, jax.Array | list | tuple) or is_sparse(value))
    array = np.array(value) if is_plain else to_array(name, value)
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


class _Bound(functools.partial):
    """A bound method that is a pytree, as Equinox's are, at a small part of their cost."""


jax.tree_util.register_pytree_node(
    _Bound, lambda bound: (bound.args, bound.func), lambda func, args: _Bound(func, *args)
)


class _Method:
    def __init__(self, function: Callable[..., Any]):
        functools.update_wrapper(self, function)
        self._function = function

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self._function(*args, **kwargs)

    def __get__(self, instance: Any, owner: type | None = None) -> Callable[..., Any]:
        return self if instance is None else _Bound(self, instance)

    def __reduce__(self) -> str:
        return self.__qualname__  # pyright: ignore[reportAttributeAccessIssue]


def method(function: Function) -> Function:
    """Lets `jax.jit` take the bound method, as it cannot Equinox's, whose hash is of its arrays."""
    return cast(Function, _Method(function))


class _Compiled(_Method):
    def __init__(self, function: Callable[..., Any], static: tuple[str, ...]):
        super().__init__(function)
        parameters = inspect.signature(function).parameters
        self._names = tuple(parameters)
        self._readers = {name: _reader(name, name in static) for name in self._names}
        numeric = [name for name, reader in self._readers.items() if reader is _numbers]
        # A weight of zero hides a row, so a call that takes `weights` makes its own check.
        self._data = () if "weights" in parameters else tuple(_DATA.intersection(numeric))
        self._has_mask = "mask" in parameters
        self._remedy = WITH_MASK if self._has_mask else WITHOUT_MASK

        @standard_promotion()
        def body(fixed: dict[str, Any], /, **arguments: Any) -> Any:
            return function(**fixed, **aligned(arguments))

        def traced(**arguments: Any) -> Any:
            fixed = {name: arguments.pop(name) for name in static if name in arguments}
            numbers = {name: arguments[name] for name in numeric if name in arguments}
            for name, value in numbers.items():
                if name in self._data:
                    check_array(name, value)
                if isinstance(value, jax.Array):
                    _check_real(name, value)
            arguments |= _promote(numbers)
            return with_automatic_axes(functools.partial(body, fixed), arguments)

        traced.__name__ = function.__name__
        self._jitted = jax.jit(traced, static_argnames=static)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        arguments = dict(zip(self._names, args), **kwargs)  # noqa: B905
        if len(arguments) < len(args) + len(kwargs):
            inspect.signature(self).bind(*args, **kwargs)  # Raises Python's own TypeError.
        containers = {}
        for name, value in arguments.items():
            reader = self._readers.get(name)
            # The usual arguments need no reading. An array's type is checked once, while tracing.
            if reader is None or (
                reader is _numbers
                and (
                    not value._layout.is_borrowed
                    if isinstance(type(value), NodeType)
                    else isinstance(value, jax.Array)
                )
            ):
                continue
            arguments[name] = read = reader(name, value)
            if type(read) in (np.ndarray, _Widthless) and type(value) is not np.ndarray:
                containers[name] = value
        if containers:
            self._read_annotations(containers, arguments)
        for name in self._data:
            data = arguments.get(name)
            data = data.values if type(data) is _Widthless else data
            check_observed(name, data, arguments.get("mask"), self._remedy)
        return self._jitted(**arguments)

    def _read_annotations(self, containers: dict[str, Any], arguments: dict[str, Any]) -> None:
        """Attends to what containers hold besides numbers: labels, and masks of their own."""
        check_labels(containers)
        for name in self._data:
            if self._has_mask and arguments.get("mask") is None and is_masked(containers.get(name)):
                arguments["mask"] = unhidden(containers[name])


def _reader(name: str, is_static: bool) -> Callable[[str, Any], Any] | None:
    if name.endswith("_shape"):
        return as_shape
    if is_static:
        return as_size if name == "steps" else None
    return {"mask": _mask, "key": _key, "partition": None}.get(name, _numbers)


def _key(name: str, key: Any) -> Any:
    key = key.copy() if isinstance(key, np.ndarray) else key
    # `jit` does not trace again when the default generator changes, so a raw key must name it.
    generator = jax.config.jax_default_prng_impl  # pyright: ignore[reportAttributeAccessIssue]
    if generator == THREEFRY or getattr(key, "dtype", None) != np.uint32:
        return key
    check_key(key)
    return jax.random.wrap_key_data(key)


def compiled(*static: str) -> Callable[[Function], Function]:
    """Makes a function or method one `jit` dispatch, whose body sees floats of one width.

    The body sees objects whose leaves broadcast, and runs under standard promotion. Arguments
    named in `static` are compile-time constants. Others are read by their names: `mask` must be
    boolean, names that end in `_shape` become tuples, `steps` is a size, `key` and `partition`
    pass through, and `x`, `y`, `z`, `t` and `values` are data, which must not be known to hold NaN.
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
