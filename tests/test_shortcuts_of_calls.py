"""Caches and quick paths between a call and its formula change no result."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from oracles import assert_close

import gaussjax as gj
from gaussjax.linalg.primitive import Kernel, shortcut
from gaussjax.linalg.schedule import in_chunks


def test_only_arrays_of_one_strong_type_skip_conversion():
    narrow, wide = jnp.ones(2, jnp.float32), jnp.ones(2, jnp.float64)
    assert gj.Diagonal(narrow).diag is narrow
    assert not gj.Diagonal(jnp.full(2, 1.0)).diag.weak_type
    assert gj.MomentGaussian(narrow, gj.Diagonal(wide), validate=False).dtype == np.float64
    with jax.enable_x64(False):
        assert gj.Diagonal(np.ones(2)).dtype == np.float32


def test_remembered_indices_depend_on_order_type_and_dimension():
    for dim in (3, 4, 3):
        g = gj.MomentGaussian(np.arange(dim), 1.0, validate=False)
        for indices in ([0, 1], [1, 0], [0, 2], [-1], slice(-2, None), slice(None, None, -1)):
            assert_close(g.marginal(indices).mean, np.arange(dim)[indices])
        for equal_to_integers in ([False, True], [0.0, 1.0]):
            with pytest.raises(ValueError, match="integers"):
                g.marginal(equal_to_integers)


def test_a_kernel_is_compiled_for_each_value_of_its_options():
    kernel = Kernel("test_scale", lambda target, x, by: [by * x], lambda x, by: [x])
    for by in (2, 3, 2):
        assert_close(kernel(jnp.ones((1, 1)), by=by)[0], [[by]])


@pytest.mark.parametrize("count", [3, 4, 7])
def test_chunks_cover_the_batch(rng, count):
    matrices = jnp.asarray(rng.normal(size=(count, 1, 2, 2)))
    assert_close(jax.jit(lambda x: in_chunks(lambda x: [2 * x], 3, x))(matrices)[0], 2 * matrices)


def test_one_unsafe_element_sends_the_whole_batch_the_careful_way():
    choose = jax.jit(jax.vmap(lambda is_safe: shortcut(is_safe, lambda: 1, lambda: 2)))
    assert choose(np.array([True, True])).tolist() == [1, 1]
    assert choose(np.array([True, False])).tolist() == [2, 2]
