"""The clipping rules and user-level privacy, against the loop."""

import math

import jax.numpy as jnp
import numpy as np
import pytest

from tests.clipping.support import flat
from tests.clipping.test_calls import compilations
from tests.dp.support import (
    ADAPTIVE,
    BATCH_SIZE,
    BOUND,
    SIZE,
    assert_sum,
    clipped_sum,
    example_grads,
    make_engine,
    noise_in,
    run,
    step,
)

USERS = np.array([f"user {i * i % 19}" if i < 28 else "heavy" for i in range(SIZE)])


def test_automatic_clipping():
    for grads, ids in run(make_engine(clipping="automatic"), 3):
        assert_sum(grads, clipped_sum(example_grads()[ids], weight=lambda n: BOUND / (n + 0.01)))


def test_per_layer_clipping_has_the_noise_of_the_whole_bound():
    options = {"clipping": "per_layer", "max_grad_norm": {"b": 3.0, "w": 4.0}}
    exact, noisy = make_engine(**options), make_engine(noise_multiplier=2.0, **options)
    noise = []
    for (grads, ids), (with_noise, _) in zip(run(exact, 20), run(noisy, 20), strict=True):
        finite = example_grads()[ids[ids != 7]]
        parts = clipped_sum(finite[:, :24], 3.0), clipped_sum(finite[:, 24:], 4.0)
        assert_sum(grads, np.concatenate(parts), 5.0)
        noise.append((flat(with_noise) - flat(grads)) * BATCH_SIZE)
    assert np.std(noise) == pytest.approx(2 * 5, rel=0.035)  # 4 standard errors
    assert noisy.max_grad_norm == noisy.report(1e-5).max_grad_norm == 5


def test_a_clipping_function_is_followed_but_cannot_pass_the_bound():
    state = {"scale": np.float32([0.5])}

    def weight(norm):  # It asks for too much from the larger norms, and for NaN from the largest.
        return jnp.where(norm > 25, jnp.nan, jnp.sum(state["scale"]) * jnp.sqrt(norm / 4))

    def expected(norm):
        wanted = state["scale"][0] * math.sqrt(norm / 4)
        return 0 if norm > 25 else np.clip(wanted, -BOUND / norm, BOUND / norm)

    engine = make_engine(clipping=weight, batch_size=SIZE)
    for state["scale"][0] in (0.5, -0.7):
        grads, ids = step(engine)
        assert_sum(grads, clipped_sum(example_grads()[ids], weight=expected), batch_size=SIZE)


def test_a_clipping_function_gets_the_norm_of_a_gradient_whose_squares_overflow():
    engine = make_engine(np.float32([[3e30, 4e30]]), batch_size=1, clipping=lambda n: 2 / n)
    grads = engine.noisy_grads(lambda w, x: x[0] @ w, np.zeros(2, np.float32))
    np.testing.assert_allclose(grads, [1.2, 1.6], rtol=1e-5)


def test_adaptive_clipping_follows_a_noisy_count_and_pays_for_it():
    engine, count_noise, noise = make_engine(noise_multiplier=3.0, **ADAPTIVE), [], []
    norms = np.linalg.norm(example_grads(), axis=1)
    for _ in range(200):
        bound, result = engine.max_grad_norm, step(engine)
        count = np.sum(norms[result[1]] <= bound) - len(result[1]) / 2
        count_noise.append(-math.log(engine.max_grad_norm / bound) / 0.2 * BATCH_SIZE - count)
        noise.append(noise_in(result, bound))
    # Each tolerance is four standard errors.
    assert np.mean(count_noise) == pytest.approx(0, abs=0.57)
    assert np.std(count_noise) == pytest.approx(2, rel=0.2)
    assert np.std(noise) == pytest.approx((3**-2 - 4**-2) ** -0.5, rel=0.01)
    assert engine.report(1e-5).history == ((3.0, 0.25, 200),)


def group_means(ids):
    users = dict.fromkeys(USERS[ids])
    assert sorted(ids) == np.flatnonzero(np.isin(USERS, list(users))).tolist()  # Whole users.
    means = [example_grads()[user == USERS].mean(0) for user in users]
    return np.reshape(means, (len(users), example_grads().shape[1]))


def test_a_groups_mean_gradient_is_clipped_as_one():
    """The heavy user spans microbatches, and the NaN of example 7 drops its whole user."""
    options = {"group_by": USERS, "batch_size": 2, "max_grad_norm": 5.0}
    engine = make_engine(**options | ADAPTIVE | {"unclipped_num_std": 0.0})
    step(engine)
    seen = set()
    with compilations() as later:
        for _ in range(40):
            bound, (grads, ids) = engine.max_grad_norm, step(engine)
            means = group_means(ids)
            assert_sum(grads, clipped_sum(means, bound), bound, batch_size=2)
            count = np.sum(np.linalg.norm(means, axis=1) <= bound) - len(means) / 2
            assert engine.max_grad_norm == pytest.approx(bound * math.exp(-0.2 * count / 2))
            seen |= {*ids.tolist()} or {"empty"}
    assert (later, {7, 39, "empty"} - seen) == ([], set())
    report = engine.report(1e-5)
    assert (report.unit, report.sample_rate) == ("group", 2 / len(set(USERS)))


def test_a_group_may_hold_examples_of_several_shapes():
    data = [np.float32(x) for x in ([3], [1, 1], [5], [2, 4], [0.5])]
    engine = make_engine(data, group_by=[0, 1, 1, 0, 2], batch_size=3, max_grad_norm=4.0)
    grads, sums = engine.noisy_grads(lambda w, x: (w * x.sum(), x.sum()), 1.0, has_aux=True)
    assert 3 * grads == pytest.approx(4 + 3.5 + 0.5, abs=4e-4)
    assert sums.tolist() == [3, 6, 2, 5, 0.5]
