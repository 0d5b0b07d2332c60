"""Every public call and its gradient: sharded, exported, and lowered for GPU and TPU."""

import functools
import inspect
import re

import jax
import numpy as np
import oracles
import public_calls
import pytest
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P
from oracles import assert_close

import gaussjax as gj

GROUPS = {"gaussians": public_calls.GAUSSIANS, "systems": public_calls.SYSTEMS}
INPUTS = public_calls.inputs(np.random.default_rng(0))


def mesh_of(axis_type):
    return jax.make_mesh((4,), ("rows",), (axis_type,), devices=jax.devices("cpu"))


def with_gradients(losses):
    def total(rows, shared):
        each = losses(rows, shared)
        return sum(loss.sum() for loss in each.values()), each

    return jax.jit(jax.grad(total, (0, 1), has_aux=True))


@functools.cache
def exported(group):
    function = with_gradients(functools.partial(public_calls.losses, GROUPS[group]))
    return jax.export.export(function, platforms=("cpu", "cuda", "tpu"))(*INPUTS)


@functools.cache
def unsharded(group):
    """Run from the serialised program, so that agreement also shows that export round-trips."""
    return jax.export.deserialize(exported(group).serialize()).call(*INPUTS)


def test_the_list_has_every_public_call():
    base = gj.Structure.__mro__[1]
    expected = {f"linalg.{name}" for name in gj.linalg.__all__}
    for owner in (
        gj.Gaussian,
        gj.MomentGaussian,
        gj.NaturalGaussian,
        gj.LinearGaussian,
        gj.StateSpaceModel,
    ):
        for name in vars(owner):
            is_inherited = (
                owner is not gj.Gaussian
                and hasattr(gj.Gaussian, name)
                and issubclass(owner, gj.Gaussian)
            )
            if (
                callable(getattr(owner, name))
                and name[0] != "_"
                and not is_inherited
                and not hasattr(base, name)
            ):
                expected.add(f"{owner.__name__}.{name}")
    expected |= {name for name in gj.__all__ if inspect.isfunction(getattr(gj, name))}
    # `flat` takes no array, and `fit` is a loop on the host.
    assert expected - set(public_calls.CALLS) == {"NaturalGaussian.flat", "fit"}


@pytest.mark.parametrize("group", GROUPS)
@pytest.mark.slow
def test_every_product_keeps_full_precision(group):
    products = re.findall(r"stablehlo\.dot_general.*", exported(group).mlir_module())
    assert len(products) > 20
    assert [line for line in products if "precision = [HIGHEST, HIGHEST]" not in line] == []


@pytest.mark.parametrize("group", GROUPS)
@pytest.mark.parametrize("mode", ["automatic", "explicit", "shard_map"])
@pytest.mark.slow
def test_sharded_equals_unsharded(group, mode):
    mesh = mesh_of(AxisType.Auto if mode == "automatic" else AxisType.Explicit)
    losses = functools.partial(public_calls.losses, GROUPS[group])
    expected_gradients, expected = unsharded(group)
    if mode == "shard_map":
        losses = jax.shard_map(losses, mesh=mesh, in_specs=(P("rows"), P()), out_specs=P("rows"))
    rows, shared = (
        jax.device_put(arrays, NamedSharding(mesh, spec))
        for arrays, spec in zip(INPUTS, (P("rows"), P()), strict=True)
    )
    with jax.set_mesh(mesh):
        program = with_gradients(losses).lower(rows, shared).compile()
        gradients, values = program(rows, shared)
    assert "all-gather" not in program.as_text()
    for name in expected:
        assert_close(values[name], expected[name])
    jax.tree.map(assert_close, gradients, expected_gradients)


def sums_inside_branches(jaxpr, is_inside=False):
    for equation in jaxpr.eqns:
        name = equation.primitive.name
        if is_inside and name.startswith("psum"):
            yield name
        for value in jax.tree.leaves(list(equation.params.values())):
            if hasattr(inner := getattr(value, "jaxpr", value), "eqns"):
                yield from sums_inside_branches(inner, is_inside or name == "cond")


@pytest.mark.slow
@pytest.mark.parametrize("group", GROUPS)
def test_shards_may_take_different_branches(group):
    """A sum over devices in a branch would wait for ever for those that took the other."""
    found = []
    for name, call in GROUPS[group].items():
        losses = jax.shard_map(
            functools.partial(public_calls.losses, {name: call}),
            mesh=mesh_of(AxisType.Auto),
            in_specs=(P("rows"), P()),
            out_specs=P("rows"),
        )
        if any(sums_inside_branches(with_gradients(losses).trace(*INPUTS).jaxpr.jaxpr)):
            found.append(name)
    assert found == []


@pytest.mark.parametrize("other_axis", [AxisType.Auto, AxisType.Explicit])
@pytest.mark.parametrize("manual", [{"rows"}, {"rows", "other"}])
def test_shard_map_takes_constants(rng, manual, other_axis):
    types = AxisType.Explicit, other_axis
    mesh = jax.make_mesh((2, 2), ("rows", "other"), types, devices=jax.devices("cpu"))
    x, (_, mean, covariance) = rng.normal(size=(6, 3)), oracles.random_gaussian(rng, "Dense", 3)

    @jax.jit
    def densities(x):
        def shard(x):
            return gj.MomentGaussian(mean, covariance).marginal([2, 0, 1]).log_prob(x)

        return jax.shard_map(shard, in_specs=P("rows"), out_specs=P("rows"), axis_names=manual)(x)

    with jax.set_mesh(mesh):
        result = densities(jax.device_put(x, P("rows")))
    assert_close(result, oracles.log_prob(x[:, [1, 2, 0]], mean, covariance))


def test_indices_first_used_under_a_mesh_do_not_remember_it():
    with jax.set_mesh(mesh_of(AxisType.Explicit)):
        gj.MomentGaussian(np.zeros(11), 1).marginal([7, 2, 9])
    mean = jax.device_put(np.arange(11.0), jax.devices("cpu")[1])
    assert_close(gj.MomentGaussian(mean, 1).marginal([7, 2, 9]).mean, [7, 2, 9])


@pytest.mark.parametrize("axis_type", [AxisType.Auto, AxisType.Explicit])
@pytest.mark.slow
def test_low_rank_with_its_coordinates_sharded(rng, axis_type):
    mesh, d = mesh_of(axis_type), 4004

    @jax.jit
    @jax.value_and_grad
    def loss(parameters):
        p, q = parameters
        diagonal = gj.MomentGaussian(q.mean, gj.Diagonal(q.covariance.diag))
        return p.log_prob(q.mean) + p.kl_divergence(q) + p.kl_divergence(diagonal)

    pair = [
        gj.MomentGaussian(
            rng.normal(size=d), gj.LowRank(rng.uniform(1, 2, d), rng.normal(size=(d, 3)))
        )
        for _ in range(2)
    ]
    sharded = jax.device_put(pair, NamedSharding(mesh, P("rows")))
    with jax.set_mesh(mesh):
        program = loss.lower(sharded).compile()
        result = program(sharded)
    jax.tree.map(assert_close, result, loss(pair))
    exchanges = re.findall(r"= (.*) (?:all-\w+|collective-permute)[\w-]*\(", program.as_text())
    sizes = [int(size) for shape in exchanges for size in re.findall(r"[\[,](\d+)", shape)]
    assert exchanges and max(sizes) <= 16


@pytest.mark.parametrize("d", [5, 20, 80])
@pytest.mark.slow
def test_accelerator_kernels_give_the_same_answers(rng, monkeypatch, d):
    """Runs the choices made for GPU and TPU on this platform."""
    p, mean, covariance = oracles.random_gaussian(rng, "Dense", d, (2,))
    vectors, target = rng.normal(size=(d, 2)), gj.linalg.primitive.Target
    monkeypatch.setattr(gj.linalg.primitive, "Target", lambda cpu, split: target(False, split))

    @jax.jit
    def results(p):
        updated = p.factorize().covariance.rank_update(vectors)
        return (
            p.log_prob(0),
            updated.to_dense(),
            gj.linalg.woodbury(p.precision_matrix, vectors, vectors),
        )

    density, updated, inverse = results(p)
    assert_close(density, oracles.log_prob(0, mean, covariance))
    assert_close(updated, covariance + vectors @ vectors.T)
    assert_close(inverse, np.linalg.inv(covariance + vectors @ vectors.T))
