"""Public calls: each reads its arguments, and is one `jit` dispatch."""

import functools
import inspect
from collections.abc import Callable
from typing import Any, cast

import jax
import numpy as np

from gaussjax.core.containers import check_labels, is_masked, unhidden
from gaussjax.core.inputs import Widthless, check_real, promote, read_mask, read_numbers
from gaussjax.core.missing import WITH_MASK, WITHOUT_MASK, check_observed
from gaussjax.core.promotion import standard_promotion
from gaussjax.core.pytree import NodeType, aligned
from gaussjax.core.shapes import as_shape, as_size, check_array, check_key
from gaussjax.core.sharding import with_automatic_axes

# The arguments that are data, in which NaN is a missing entry.
_DATA = frozenset({"x", "y", "z", "t", "values"})
THREEFRY = "threefry2x32"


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


def method[Function: Callable[..., Any]](function: Function) -> Function:
    """Lets `jax.jit` take the bound method, as it cannot Equinox's, whose hash is of its arrays."""
    return cast(Function, _Method(function))


class _Compiled(_Method):
    def __init__(self, function: Callable[..., Any], static: tuple[str, ...]):
        super().__init__(function)
        parameters = inspect.signature(function).parameters
        self._names = tuple(parameters)
        self._readers = {name: _reader(name, name in static) for name in self._names}
        numeric = [name for name, reader in self._readers.items() if reader is read_numbers]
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
                    check_real(name, value)
            arguments |= promote(numbers)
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
                reader is read_numbers
                and (
                    not value._layout.is_borrowed
                    if isinstance(type(value), NodeType)
                    else isinstance(value, jax.Array)
                )
            ):
                continue
            arguments[name] = read = reader(name, value)
            if type(read) in (np.ndarray, Widthless) and type(value) is not np.ndarray:
                containers[name] = value
        if containers:
            self._read_annotations(containers, arguments)
        for name in self._data:
            data = arguments.get(name)
            data = data.values if type(data) is Widthless else data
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
    return {"mask": read_mask, "key": _key, "partition": None}.get(name, read_numbers)


def _key(name: str, key: Any) -> Any:
    key = key.copy() if isinstance(key, np.ndarray) else key
    # `jit` does not trace again when the default generator changes, so a raw key must name it.
    generator = jax.config.jax_default_prng_impl  # pyright: ignore[reportAttributeAccessIssue]
    if generator == THREEFRY or getattr(key, "dtype", None) != np.uint32:
        return key
    check_key(key)
    return jax.random.wrap_key_data(key)


def compiled[Function: Callable[..., Any]](*static: str) -> Callable[[Function], Function]:
    """Makes a function or method one `jit` dispatch, whose body sees floats of one width.

    The body sees objects whose leaves broadcast, and runs under standard promotion. Arguments
    named in `static` are compile-time constants. Others are read by their names: `mask` must be
    boolean, names that end in `_shape` become tuples, `steps` is a size, `key` and `partition`
    pass through, and `x`, `y`, `z`, `t` and `values` are data, which must not be known to hold NaN.
    """
    return lambda function: cast(Function, _Compiled(function, static))
