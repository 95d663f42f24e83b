"""The noise is measured, and it is never used twice."""

import concurrent.futures
import copy
import pickle
from unittest import mock

import jax.numpy as jnp
import numpy as np
import pytest
from scipy import linalg, stats

from jaxattn.dp import _noise
from tests.dp.support import BANDED, DATA, SIZE, make_engine, noise_in, run, step

SECURE = {"secure_mode": True, "seed": None}


def assert_standard_and_independent(rows):
    """Each tolerance is at least five standard errors."""
    rows = np.asarray(rows)
    assert rows.std() == pytest.approx(1, abs=5 / (2 * rows.size) ** 0.5)
    assert stats.kstest(rows.ravel(), "norm").pvalue > 1e-7
    np.testing.assert_allclose(np.corrcoef(rows), np.eye(len(rows)), atol=6 / rows.shape[1] ** 0.5)


@pytest.mark.parametrize("options", [{}, SECURE], ids=["seeded", "secure"])
def test_each_parameter_gets_fresh_noise_at_any_batch_size(options):
    params = [np.zeros(2**17, np.float32)] * 2  # Each spans two chunks of secure noise.
    engine = make_engine(
        np.zeros(4, np.float32), batch_size=2, max_grad_norm=0.5, noise_multiplier=3.0, **options
    )
    steps = [engine.noisy_grads(lambda p, x: p[0][0] * x[0], params) for _ in range(4)]
    assert_standard_and_independent(np.reshape(steps, (16, -1)) * 2 / (3 * 0.5))


def test_sixteen_bit_parameters_get_their_noise_in_float32():
    def noisy(dtype):
        engine = make_engine(np.ones(1, dtype), batch_size=1, noise_multiplier=0.1)
        return engine.noisy_grads(lambda w, x: w[0] * x[0], np.zeros(1000, dtype))

    expected = noisy(np.float32).astype(jnp.bfloat16)
    np.testing.assert_array_equal(noisy(jnp.bfloat16), expected, strict=True)


@pytest.mark.parametrize("options", [{}, SECURE], ids=["seeded", "secure"])
def test_band_mf_correlates_the_noise_by_its_strategy_and_keeps_examples_apart(options):
    engine = make_engine(noise_multiplier=2.0, noise=BANDED, **options)
    with mock.patch.object(_noise, "gaussians", wraps=_noise.gaussians) as draws:
        results = run(engine, 31)
    assert draws.call_count == 31  # No step computes the earlier rows again.
    strategy = linalg.toeplitz([*BANDED.strategy(), *[0] * 28], np.zeros(31))
    assert_standard_and_independent(strategy @ [noise_in(x) / 2 for x in results])
    turns = {(i, turn % 3) for turn, (_, ids) in enumerate(results) for i in ids.tolist()}
    assert len(turns) == len(dict(turns)) > SIZE - 3  # An example has one pool.
    assert np.mean([len(ids) for _, ids in results]) == pytest.approx(10, abs=1.6)
    assert engine.report(1e-5).history == ((2.0, 0.75, 11),)


@pytest.mark.parametrize("noise", [None, BANDED], ids=["independent", "banded"])
def test_copies_of_an_unseeded_engine_have_their_own_noise(noise):
    engine = make_engine(noise_multiplier=1.0, seed=None, noise=noise)
    resumed = make_engine(noise_multiplier=1.0, seed=None, noise=noise)
    step(engine)
    resumed.load_state_dict(engine.state_dict())
    saved = pickle.dumps(engine)
    copies = [copy.deepcopy(engine), copy.deepcopy(engine), *map(pickle.loads, [saved] * 2)]
    draws = [noise_in(step(x)) for x in (engine, resumed, *copies)]
    np.testing.assert_allclose(np.corrcoef(draws), np.eye(6), atol=0.3)  # 6 standard errors
    assert [x.steps_taken for x in copies] == [2] * 4


def test_threads_never_share_a_step():
    engine = make_engine(noise_multiplier=1.0)
    with concurrent.futures.ThreadPoolExecutor(4) as pool:
        results = list(pool.map(lambda _: step(engine), range(12)))
    assert_standard_and_independent([noise_in(x) for x in results])
    assert len({tuple(ids) for _, ids in results}) == engine.steps_taken == 12


def test_a_step_that_fails_before_its_noise_spends_nothing():
    class Flaky(list):
        def __getitem__(self, i):
            if fails:
                raise OSError("the disk is away")
            return super().__getitem__(i)

    examples, fails = Flaky({"id": i, "x": x} for i, x in enumerate(DATA["x"])), False
    engine, fails = make_engine(examples, noise_multiplier=1.0), True
    before = engine.state_dict()
    with pytest.raises(OSError, match="the disk is away"):
        step(engine)
    fails = False
    with pytest.raises(ZeroDivisionError):
        engine.noisy_grads(lambda *_: 1 / 0, 1.0)
    assert (engine.state_dict(), engine.get_epsilon(1e-5)) == (before, 0)
    expected = noise_in(step(make_engine(noise_multiplier=1.0)))
    np.testing.assert_array_equal(noise_in(step(engine)), expected)


@pytest.mark.parametrize("noise", [None, BANDED], ids=["independent", "banded"])
def test_a_step_that_is_interrupted_in_its_noise_is_paid_for(noise, monkeypatch):
    engine, whole = (make_engine(noise_multiplier=1.0, noise=noise) for _ in range(2))
    step(engine)

    def interrupt(*_):
        raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        patch.setattr(_noise, "noisy_mean", interrupt)
        with pytest.raises(KeyboardInterrupt):
            step(engine)
    np.testing.assert_array_equal(noise_in(step(engine)), noise_in(run(whole, 3)[-1]))
    assert engine.state_dict() == whole.state_dict()
