"""Draws come from the key's own generator."""

import jax
import numpy as np
import pytest

import gaussjax as gj
from gaussjax.linalg import sampling

pytestmark = pytest.mark.usefixtures("as_users_run")
GENERATORS = ["threefry2x32", "threefry4x32", "philox2x32", "philox4x32", "rbg", "unsafe_rbg"]


def assert_draws_as_jax(key, count=3):
    draws = gj.MomentGaussian(np.zeros(1), 1.0, validate=False).sample(key, count)
    np.testing.assert_allclose(draws, jax.random.normal(key, (count, 1)), rtol=2e-5)


@pytest.mark.parametrize("generator", GENERATORS)
def test_every_generator(generator):
    assert_draws_as_jax(jax.random.key(7, impl=generator))


def test_raw_keys_follow_the_settings():
    key = jax.random.PRNGKey(7)
    assert_draws_as_jax(key)
    with jax.threefry_partitionable(False):
        assert_draws_as_jax(key)
    with jax.default_prng_impl("philox4x32"):
        assert_draws_as_jax(key)


@pytest.mark.parametrize("count", [32, 33, 10**5])
def test_the_fused_generator_draws_what_jax_draws(count):
    assert_draws_as_jax(jax.random.key(count), count)


def test_the_inverse_error_function_at_every_uniform_of_the_tails():
    special = pytest.importorskip("scipy.special")
    steps = np.r_[: 2**16, 2**16 : 2**23 - 2**16 : 97, 2**23 - 2**16 : 2**23]
    uniform = np.float32(steps / 2**22 - 1 + 2.0**-24)
    found = jax.jit(sampling._inverse_erf)(uniform)
    np.testing.assert_allclose(found, special.erfinv(np.float64(uniform)), rtol=1e-6)


@pytest.mark.parametrize("wrap", [jax.jit, lambda function: function])
def test_a_key_that_is_used_twice_is_caught(wrap):
    gaussian = gj.MomentGaussian(np.zeros(1), 1.0, validate=False)
    with jax.debug_key_reuse(True):
        wrap(lambda key: gaussian.sample(key))(jax.random.key(0))
        with pytest.raises(jax.errors.KeyReuseError):
            wrap(lambda key: gaussian.sample(key) + gaussian.sample(key))(jax.random.key(0))
