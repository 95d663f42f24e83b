"""Epsilon, the report, and resuming."""

import json
import pickle

import jax
import numpy as np
import pytest

from tests.dp.support import ADAPTIVE, BANDED, make_engine, noise_in, run, step
from tests.support import assert_same_bits

EVERYTHING = {"noise_multiplier": 1.5, "noise": BANDED, **ADAPTIVE}


def test_epsilon_is_that_of_the_steps_taken():
    from dp_accounting import dp_event, pld

    engine = make_engine(noise_multiplier=3.0)
    run(engine, 5)
    event = dp_event.PoissonSampledDpEvent(0.25, dp_event.GaussianDpEvent(3.0))
    expected = pld.PLDAccountant().compose(event, 5).get_epsilon(1e-5)
    report = engine.report(1e-5)
    assert report.epsilon == engine.get_epsilon(1e-5) == pytest.approx(expected, rel=1e-3)
    stated = report.steps, report.sample_rate, report.noise_multiplier, report.accountant
    assert stated == (5, 0.25, 3.0, "pld")


@pytest.mark.parametrize("noise", [None, BANDED], ids=["independent", "banded"])
def test_a_target_is_met_and_the_step_that_passes_it_warns(noise):
    target = {"target_epsilon": 1.0, "target_delta": 1e-5, "steps": 6, "accountant": "rdp"}
    engine = make_engine(noise_multiplier=None, noise=noise, **target)
    first, *_ = run(engine, 6)
    assert 0.99 < engine.get_epsilon(1e-5) <= 1
    deviation = engine.noise_multiplier / (noise.strategy()[0] if noise else 1)
    assert noise_in(first).std() == pytest.approx(deviation, rel=0.14)  # 4 standard errors
    with pytest.warns(UserWarning, match="has passed its target_epsilon of 1") as caught:
        step(engine)
    assert caught[0].filename.endswith("support.py")


def through_msgpack(state):
    flax = pytest.importorskip("flax.serialization")
    return flax.from_bytes(make_engine().state_dict(), flax.to_bytes(state))


STORES = {
    "pickle": lambda state: pickle.loads(pickle.dumps(state)),
    "json": lambda state: json.loads(json.dumps(state)),
    "numpy": lambda state: jax.tree.map(np.asarray, state),
    "msgpack": through_msgpack,
}


@pytest.mark.parametrize("options", [{"noise_multiplier": 1.5}, EVERYTHING], ids=["plain", "all"])
@pytest.mark.parametrize("store", STORES)
def test_a_seeded_run_resumes_bit_for_bit(store, options):
    whole, first, resumed = (make_engine(**options) for _ in range(3))
    expected = run(whole, 8)
    run(first, 4)  # In the middle of a round of BandMF.
    resumed.load_state_dict(STORES[store](first.state_dict()))
    assert resumed.steps_taken == 4
    assert_same_bits(run(resumed, 4), expected[4:])
    assert resumed.state_dict() == whole.state_dict()


def test_a_seeded_engine_resumes_from_a_pickle():
    engine = make_engine(**EVERYTHING)
    run(engine, 2)
    assert_same_bits(run(pickle.loads(pickle.dumps(engine)), 3), run(engine, 3))


def test_neither_the_state_nor_a_pickle_holds_the_secret():
    engine = make_engine(seed=None, **EVERYTHING)
    run(engine, 2)
    secret = engine._ledger.randomness.secret
    saved = pickle.dumps([engine.state_dict(), engine, engine.report(1e-5)])
    forms = [f"{secret}".encode(), f"{secret:x}".encode(), secret.to_bytes(16, "little")[:12]]
    assert [x for x in forms if x in saved] == []
    assert len(saved) < 2 * len(pickle.dumps(make_engine(seed=None, **EVERYTHING)))
    earlier_noise = np.asarray(engine._noise._earlier[0][0]).tobytes()
    assert earlier_noise not in saved


def test_going_back_refunds_no_budget_and_repeats_no_noise():
    engine, whole = (make_engine(noise_multiplier=1.0) for _ in range(2))
    step(engine)
    early = engine.state_dict()
    run(engine, 2)
    engine.load_state_dict(early)
    assert_same_bits(step(engine), run(whole, 4)[-1])
    assert engine.steps_taken == 4


def test_the_budgets_of_independent_runs_add_up():
    one, other = (make_engine(noise_multiplier=2.0, seed=None) for _ in range(2))
    run(one, 2), run(other, 3)
    one.load_state_dict(other.state_dict())
    assert one.report(1e-5).history == ((2.0, 0.25, 5),)


def test_a_budget_for_examples_is_not_continued_with_groups():
    engine, grouped = make_engine(), make_engine(group_by=np.arange(40) // 2)
    step(engine)
    grouped.load_state_dict(engine.state_dict())
    with pytest.raises(ValueError, match="the budget so far was spent without group_by"):
        step(grouped)


@pytest.mark.parametrize(
    ("state", "words"),
    [({}, "pass what engine.state_dict"), ({"jaxattn_privacy": "{"}, "damaged: .* is not JSON")],
)
def test_a_state_that_cannot_be_read_is_refused(state, words):
    with pytest.raises(ValueError, match=words):
        make_engine().load_state_dict(state)
