"""Expressions that run on the library and on the oracle alike."""

import dataclasses
import operator
from collections.abc import Callable
from functools import cached_property
from typing import Any, Literal

import numpy as np

import gaussjax
from sweep import oracle
from sweep.jet import Jet


@dataclasses.dataclass(eq=False)
class Input:
    """An array for each case, of shape (batches, cases in a batch, ...).

    An axis of length 1 means that the array is shared by a batch, or is a constant.
    """

    name: str
    values: np.ndarray
    # The natural size of a move of each entry.
    steps: np.ndarray
    varies_by: Literal["case", "batch", "nothing"]
    is_symmetric: bool = False

    @property
    def is_mask(self):
        return self.values.dtype == bool

    @property
    def exact(self):
        return self.values if self.is_mask else Jet(self.values)

    def __str__(self):
        shape = ",".join(map(str, self.values.shape[2:]))
        return f"{self.name}{'!' if self.varies_by == 'nothing' else ''}[{shape}]"


@dataclasses.dataclass(eq=False)
class Term:
    """A call on terms, inputs and static values."""

    name: str
    on_library: Callable
    on_oracle: Callable
    arguments: tuple
    options: dict[str, Any]
    # Constructors keep their inputs as they are. The result of any other call is rounded.
    is_rounded: bool = True

    @cached_property
    def exact(self):
        """The oracle's result, from which later inputs are drawn."""
        return self.apply(self.on_oracle, lambda x: getattr(x, "exact", x))

    def apply(self, function, evaluate):
        options = {name: evaluate(value) for name, value in self.options.items()}
        return function(*map(evaluate, self.arguments), **options)

    def __str__(self):
        options = [f"{name}={_text(x)}" for name, x in self.options.items() if name != "validate"]
        return f"{self.name}({', '.join([*map(_text, self.arguments), *options])})"


def _text(x):
    return f"<{len(x)} indices>" if isinstance(x, list) and len(x) > 6 else str(x)


def function(name, *arguments, **options):
    """A function or a class method, by its dotted name."""
    find = operator.attrgetter(name)
    return Term(name, find(gaussjax), find(oracle), arguments, options)


def construct(name, *arguments, **options):
    return dataclasses.replace(function(name, *arguments, **options), is_rounded=False)


def method(name, owner, *arguments, **options):
    def call(owner, *arguments, **options):
        return getattr(owner, name)(*arguments, **options)

    return Term(name, call, call, (owner, *arguments), options, is_rounded=name != "inverse")


def attribute(name, owner):
    get = operator.attrgetter(name)
    return Term(name, get, get, (owner,), {})


def on_library(term, arrays, layouts):
    """The library's result. `layouts` learns the structures in which each result is stored."""
    if not isinstance(term, Term):
        return arrays[term] if isinstance(term, Input) else term
    result = term.apply(term.on_library, lambda x: on_library(x, arrays, layouts))
    layouts[term] = {name: _storage(part) for name, part in parts(result).items()}
    return result


def _storage(part):
    if isinstance(part, gaussjax.Inverse):
        return ("Inverse", *_storage(part.inner))
    if isinstance(part, gaussjax.BlockDiagonal | gaussjax.Kronecker):
        parts = getattr(part, "blocks", None) or (part.a, part.b)
        return ("Parts", *dict.fromkeys(map(_storage, parts)))
    return (type(part).__name__,)


def on_oracle(term, read, store):
    """The oracle's result, with `read(input)` at each use, and `store(term, result)` after."""
    if not isinstance(term, Term):
        return read(term) if isinstance(term, Input) else term
    result = term.apply(term.on_oracle, lambda x: on_oracle(x, read, store))
    return store(term, result) if term.is_rounded else result


# The fields that hold each kind of object, in the order of its constructor.
FIELDS = {
    "MomentGaussian": ("mean", "covariance"),
    "NaturalGaussian": ("shift", "precision", "log_scale"),
    "LinearGaussian": ("matrix", "noise", "offset"),
}


def children(result):
    """The named pieces of a result of either side, or None for an array or a matrix."""
    if fields := FIELDS.get(type(result).__name__):
        return {field: getattr(result, field) for field in fields}
    if isinstance(result, tuple):
        names = getattr(result, "_fields", map(str, range(len(result))))
        return dict(zip(names, result, strict=True))
    return result if isinstance(result, dict) else None


def parts(result, path="result"):
    """The arrays and matrices of a result, by name."""
    if (found := children(result)) is None:
        return {path: result}
    nested = (parts(child, f"{path}.{name}") for name, child in found.items())
    return {name: part for each in nested for name, part in each.items()}
