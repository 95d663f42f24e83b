"""What cannot be accounted for is refused, with its cause, before any budget is spent."""

import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxattn import dp
from tests.dp.support import ADAPTIVE, DATA, PARAMS, loss, make_engine, step
from tests.support import run_python

TRANSFORMS = {
    "jit": lambda f, x: jax.jit(f)(x),
    "grad": lambda f, x: jax.grad(f)(x),
    "vmap": lambda f, x: jax.vmap(f)(x[None]),
    "scan": lambda f, x: jax.lax.scan(lambda _, x: (None, f(x)), None, x[None]),
    "eval_shape": jax.eval_shape,
}


@pytest.mark.parametrize("transform", TRANSFORMS)
@pytest.mark.parametrize("is_closed_over", [False, True])
def test_a_step_refuses_to_be_traced(transform, is_closed_over):
    engine = make_engine()

    def traced(w):
        return step(engine, PARAMS if is_closed_over else PARAMS | {"w": w})[0]["w"].sum()

    with pytest.raises(RuntimeError, match="cannot run under jit, vmap, grad or scan"):
        TRANSFORMS[transform](traced, PARAMS["w"])
    assert engine.state_dict() == make_engine().state_dict()


TARGET = {"target_epsilon": 1.0, "target_delta": 1e-5, "steps": 3}


@pytest.mark.parametrize(
    ("options", "error", "words"),
    [
        ({"noise_multiplier": None}, TypeError, "give either noise_multiplier.*got none of them"),
        (TARGET, TypeError, "got noise_multiplier and target_epsilon"),
        ({"noise_multiplier": None, "target_epsilon": 1}, TypeError, "; got target_epsilon$"),
        ({"noise_multiplier": -1}, ValueError, "noise_multiplier must be at least 0"),
        ({"batch_size": 41}, ValueError, "batch_size is 41, and data has only 40 examples"),
        ({"batch_size": 0.25}, ValueError, "batch_size must be a positive int"),
        ({"group_by": [0, 1] * 20}, ValueError, "only 2 groups. With group_by, batch_size counts"),
        ({"group_by": [0]}, ValueError, "one id for each of 40 items"),
        ({"max_grad_norm": np.inf}, ValueError, "max_grad_norm must be finite"),
        ({"max_grad_norm": 0}, ValueError, "max_grad_norm must be above 0"),
        ({"max_grad_norm": None}, TypeError, "max_grad_norm must be a number"),
        ({"max_grad_norm": [1, 2]}, TypeError, "several bounds .* need clipping='per_layer'"),
        ({"microbatch_size": 0}, ValueError, "microbatch_size must be a positive int"),
        ({"clipping": "ghost"}, ValueError, "clipping must be one of"),
        ({"clipping": lambda norm: min(1, 1 / norm)}, ValueError, "use jnp.minimum for min"),
        ({"clipping": lambda norm: norm[None]}, ValueError, "must return a scalar"),
        ({"clipping": "adaptive"}, TypeError, "needs target_unclipped_quantile"),
        ({"min_clipbound": 1}, TypeError, "min_clipbound needs clipping='adaptive'"),
        (ADAPTIVE | {"noise_multiplier": 4}, ValueError, "raise unclipped_num_std"),
        ({"noise": lambda normal: normal()}, TypeError, "No other noise can be accounted for"),
        ({"noise": dp.BandMF(5)}, ValueError, "use at most 4 bands"),
        ({"secure_mode": True}, ValueError, "cannot have a seed"),
        ({"seed": jax.random.PRNGKey(0)}, ValueError, "seed must be None or an int"),
        ({"accountant": "gdp"}, ValueError, "accountant must be one of"),
        ({"epochs": 3}, TypeError, "has no argument 'epochs'"),
        ({"batch_axes": 0}, TypeError, "batch_axes must be None or names of mesh axes"),
        ({"data": iter([])}, TypeError, "pass the data set, and not a loader or an iterator"),
        ({"data": [*DATA.values()]}, ValueError, "pass fields as a tuple or a dict"),
        ({"data": DATA | {"y": np.ones(3)}}, ValueError, r"example axis.*data\['y'\] \(3,\)"),
        ({"data": {"x": list(DATA["x"])}}, ValueError, r"data\['x'\] is a list that could hold"),
        ({"data": DATA | {"y": 2.0}}, ValueError, "close over what all examples share"),
        ({"data": {"x": [[1], [2, 3]]}}, ValueError, "pass data as a list of examples"),
    ],
)
def test_settings(options, error, words):
    with pytest.raises(error, match=words):
        make_engine(**options)


RAGGED = [np.ones(n, np.float32) for n in (1, 2)]


@pytest.mark.parametrize(
    ("options", "loss_fn", "error", "words"),
    [
        ({"batch_axes": "x"}, loss, ValueError, "the parameters lie on no mesh"),
        (
            {"clipping": "per_layer", "max_grad_norm": {"w": 1.0}},
            loss,
            ValueError,
            "has no bound for 'b'",
        ),
        (
            {"data": DATA | {"text": ["a"] * 40}},
            lambda p, batch: loss(p, batch) if batch["text"] == "a" else None,
            TypeError,
            r"loss_fn reads data\['text'\], which is not an array of numbers",
        ),
        (
            {"data": RAGGED, "batch_size": 2},
            lambda p, x: (x.sum() * p["b"].sum(), x),
            ValueError,
            "aux has different shapes",
        ),
    ],
)
def test_steps(options, loss_fn, error, words):
    engine = make_engine(**options)
    with pytest.raises(error, match=words):
        engine.noisy_grads(loss_fn, PARAMS, has_aux=True)
    assert engine.steps_taken == 0


def test_a_setting_cannot_be_changed_behind_the_accountants_back():
    with pytest.raises(AttributeError, match="noise_multiplier"):
        make_engine().noise_multiplier = 0.1


def test_a_loss_that_reads_the_whole_data_set_is_warned_of():
    def centred(params, batch):
        return loss(params, batch | {"x": batch["x"] - jnp.nanmean(DATA["x"])})

    with pytest.raises(
        UserWarning, match="closes over the whole batch, so clipping does not bound"
    ):
        make_engine().noisy_grads(centred, PARAMS, has_aux=True)


def test_many_shapes_are_warned_of():
    engine = make_engine([np.ones(n, np.float32) for n in range(1, 20)], batch_size=19)
    with pytest.raises(UserWarning, match="Pad each example to a length that depends only on its"):
        engine.noisy_grads(lambda w, x: w * x.sum(), 1.0)


def test_a_large_delta_is_warned_of():
    with pytest.warns(UserWarning, match="more than 1 / 40") as caught:
        make_engine(noise_multiplier=None, accountant="rdp", **TARGET | {"target_delta": 0.05})
    assert caught[0].filename.endswith("support.py")


@pytest.mark.parametrize(
    ("missing", "options"),
    [
        ("dp_accounting", {}),
        ("cryptography", {"secure_mode": True, "seed": None}),
        ("jax_privacy", {"noise": dp.BandMF(2)}),
    ],
)
def test_a_missing_library_is_cured_without_torch(missing, options, monkeypatch):
    monkeypatch.setitem(sys.modules, missing, None)
    with pytest.raises(ModuleNotFoundError, match=r'pip install "\.\[dp\]"'):
        make_engine(**options)


def test_import_needs_no_optional_library():
    script = "import jaxattn, sys; jaxattn.dp.PrivacyEngine; print(*sys.modules)"
    optional = {"torch", "opacus", "dp_accounting", "jax_privacy", "cryptography", "optax", "flax"}
    assert not optional & set(run_python("-c", script).stdout.split())
