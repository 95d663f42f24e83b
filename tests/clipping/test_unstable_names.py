"""What happens when a release of JAX drops a name that it never promised to keep."""

import importlib
import re
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import jaxattn
from jaxattn._core import unstable
from tests.clipping.support import Loop, normal
from tests.support import assert_close, run_python


@pytest.fixture
def drop(monkeypatch, fresh):
    def forget(name):
        module = importlib.import_module((unstable._REQUIRED | unstable._OPTIONAL)[name])
        getattr(unstable, name)  # So that it is put back afterwards.
        monkeypatch.delitem(vars(unstable), name)
        monkeypatch.delattr(module, name)

    return forget


def clipped_sum():
    def loss(params, x):
        layer = jax.checkpoint(lambda x, w: (jax.nn.relu(x @ w), None))
        return jnp.sin(lax.scan(layer, x, params)[0]).sum()

    params, batch = normal(0, 2, 8, 8), normal(1, 3, 8)
    loop = Loop(loss, params, batch)
    loop.check(jaxattn.clipped_grad_sum(loss, params, batch, max_grad_norm=loop.median))


def test_one_module_holds_them_all():
    pattern = r"jax\.(_src|core|extend|experimental|interpreters)\b"
    files = Path(jaxattn.__file__).parent.rglob("*.py")
    assert [x.name for x in files if re.search(pattern, x.read_text())] == ["unstable.py"]


def test_the_installed_jax_has_them_all():
    assert [x for x in unstable._REQUIRED | unstable._OPTIONAL if not getattr(unstable, x)] == []


def test_import_needs_none_of_them():
    script = "import jaxattn, jaxattn.flax; print(*vars(jaxattn._core.unstable))"
    looked_up = set(run_python("-c", script).stdout.split())
    assert "member" in looked_up
    assert not looked_up & {*unstable._REQUIRED, *unstable._OPTIONAL}


def test_a_clipped_sum_is_right_without_the_optional_names(drop):
    for name in unstable._OPTIONAL:
        drop(name)
    clipped_sum()
    assert unstable.scan_p is unstable.eval_jaxpr is None


def test_sharded_attention_is_right_without_custom_partitioning(drop):
    mesh = jax.make_mesh((4,), ("x",), (jax.sharding.AxisType.Auto,), devices=jax.devices("cpu"))
    x = normal(0, 4, 5, 2, 8)
    grad = jax.grad(lambda x: jnp.sin(jaxattn.dot_product_attention(x, x, x)).sum())
    expected = np.asarray(grad(x))
    drop("custom_partitioning")
    jax.clear_caches()
    assert_close(jax.jit(grad)(jax.device_put(x, jax.NamedSharding(mesh, jax.P("x")))), expected)
    assert unstable.custom_partitioning is None


def test_any_other_loss_names_the_version(drop):
    drop("dce_jaxpr")
    with pytest.raises(RuntimeError, match=f"jax {jax.__version__} no longer has .*dce_jaxpr"):
        clipped_sum()
    with pytest.raises(RuntimeError, match=f"jax {jax.__version__} no longer has int.ctx.manager"):
        unstable.member(1, "ctx.manager")
