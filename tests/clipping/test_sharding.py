"""A batch sharded over devices equals the loop, and stays where it is."""

import functools
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import jaxattn
from tests.clipping.support import Loop, compile_sum, flat, integers, jit, norm, normal

SIZE, KEY = 12, jax.random.key(3)
PARAMS = {"w": normal(0, 16, 24, scale=0.3), "b": normal(1, 1, 1, 24)}
BATCH = normal(2, SIZE, 3, 16)
BATCH[7, 1, 2] = np.nan  # Sends one device down the exact path.


def loss(params, x, key):
    keep = jax.random.bits(key, (1, 3, 24), jnp.uint8) > 50
    return jnp.where(keep, jnp.tanh(x @ params["w"] + params["b"]) ** 2, 0).sum()


@functools.cache
def loop():
    return Loop(loss, PARAMS, BATCH, KEY)


def mesh_of(kind, shape=(4,)):
    names = ("x", "y")[: len(shape)]
    return jax.make_mesh(shape, names, (kind,) * len(shape), devices=jax.devices("cpu"))


def put(tree, mesh, *spec):
    return jax.device_put(tree, NamedSharding(mesh, P(*spec)))


@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit], ids=["auto", "explicit"])
@pytest.mark.parametrize("microbatch_size", [None, 9])
def test_the_batch_is_not_gathered(kind, microbatch_size):
    mesh = mesh_of(kind)
    params, batch = put(PARAMS, mesh), put(BATCH, mesh, "x")
    program = compile_sum(loss, params, batch, key=KEY, microbatch_size=microbatch_size)
    result = program(params, batch, loop().median)
    loop().check(result)
    assert result.norms.sharding.spec == P("x")
    moved = re.findall(r"= (.*) (?:all-gather|all-to-all|collective-permute)\(", program.as_text())
    assert [shape for shape in moved if "f32" in shape] == []


def test_parameters_sharded_on_an_explicit_mesh_keep_their_sharding():
    mesh = mesh_of(AxisType.Explicit, (2, 2))
    params = {"w": put(PARAMS["w"], mesh, "x", "y"), "b": PARAMS["b"]}
    with jax.set_mesh(mesh):
        result = jaxattn.clipped_grad_sum(
            loss, params, put(BATCH, mesh, "x"), max_grad_norm=loop().median, key=KEY
        )
    loop().check(result)
    assert result.grads["w"].sharding.spec == P("x", "y")


def test_lookups_and_convolutions_on_an_explicit_mesh():
    def loss(params, tokens):
        x = lax.scan(lambda _, t: (None, params["in scan"][t]), None, tokens)[1]
        return jnp.exp(lax.conv(x + params["table"][tokens], params["kernel"], [1], "SAME")).sum()

    shapes = {"table": (9, 8), "in scan": (9, 8), "kernel": (2, 3, 2)}
    params = {name: normal(0, *shape, scale=0.3) for name, shape in shapes.items()}
    batch = put(integers(1, 9, SIZE, 3), mesh_of(AxisType.Explicit), "x")
    expected = Loop(loss, params, np.asarray(batch))
    expected.check(compile_sum(loss, params, batch)(params, batch, expected.median))


def on_each_device(function, mesh, params_spec, **options):
    specs = {"in_specs": (params_spec, P("x")), "out_specs": (P(), P("x"), P("x"))}
    return jit(jax.shard_map(function, mesh=mesh, **specs, **options))


@pytest.mark.parametrize("microbatch_size", [None, 2])
def test_shard_map_clips_before_it_sums(microbatch_size):
    def step(params, batch):
        grads, norms, losses = jaxattn.clipped_grad_sum(
            loss, params, batch, max_grad_norm=median, key=KEY, microbatch_size=microbatch_size
        )
        return lax.psum(grads, "x"), norms, losses

    mesh, median = mesh_of(AxisType.Explicit, (4, 2)), loop().median
    loop().check(on_each_device(step, mesh, P())(PARAMS, put(BATCH, mesh, "x")))


@pytest.mark.parametrize("check_vma", [True, False])
def test_shard_map_refuses_a_loss_that_mixes_devices(check_vma):
    def gathering(w, x):
        return jnp.tanh(x @ jax.jit(lambda w: lax.all_gather(w, "x", tiled=True))(w)).sum()

    step = functools.partial(jaxattn.clipped_grad_sum, gathering, max_grad_norm=1.0)
    with pytest.raises(ValueError, match=r"communicates over the shard_map axes \['x'\]"):
        on_each_device(step, mesh_of(AxisType.Auto), P("x"), check_vma=check_vma)(
            PARAMS["w"], BATCH
        )


@pytest.mark.parametrize("kind", ["auto", "explicit", "shard_map"])
@pytest.mark.sampled(2)
def test_factors_under_scan_with_per_layer_bounds_and_aux(kind):
    def scanned(params, x):
        x = lax.scan(lambda h, w: (jnp.tanh(h @ w), None), x, params["stacked"])[0]
        return jnp.sin(x @ params["w"]).sum(), x[0, 0]

    def step(params, batch):
        options = {"clipping": "per_layer", "has_aux": True, "microbatch_size": 2}
        result, aux = jaxattn.clipped_grad_sum(scanned, params, batch, max_grad_norm=1.0, **options)
        grads = jaxattn.factored_grads(scanned, params, batch, has_aux=True)
        sums = result.grads, grads.weighted_sum(grads.losses), grads.gram().trace()
        each = aux, grads.norms(), grads.dot(params), grads.project(5)
        return lax.psum(sums, "x") if kind == "shard_map" else sums, result.norms, each

    params = {"stacked": normal(3, 2, 16, 16, scale=0.3), "w": PARAMS["w"]}
    mesh, batch = mesh_of(AxisType.Auto if kind == "auto" else AxisType.Explicit), BATCH[:4]
    batch = np.concatenate([batch, -2 * batch])
    run = on_each_device(step, mesh, P()) if kind == "shard_map" else jit(step)
    (clipped, weighted, trace), norms, each = jax.device_get(run(params, put(batch, mesh, "x")))
    loop = Loop(lambda *x: scanned(*x)[0], params, batch)
    matrix = np.stack([flat(g) for g in loop.grads])
    parts = [{k: x / max(1, norm(x) * 2**0.5) for k, x in g.items()} for g in loop.grads]
    close = functools.partial(np.testing.assert_allclose, rtol=1e-4, atol=1e-4)
    close(flat(clipped), sum(map(flat, parts)))
    close(flat(weighted), loop.losses @ matrix)
    close([norms, each[1], each[2]], [loop.norms, loop.norms, matrix @ flat(params)])
    close(trace, np.square(matrix).sum())
    local = jaxattn.factored_grads(scanned, params, batch, has_aux=True)
    close(each[0], local.aux)
    close(each[3], local.project(5))
