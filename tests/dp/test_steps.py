"""Without noise, a step equals a loop over the examples that it sampled."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from tests.clipping.support import Loop, flat, normal
from tests.clipping.test_calls import compilations
from tests.dp.support import (
    ADAPTIVE,
    BANDED,
    BOUND,
    DATA,
    PARAMS,
    SIZE,
    assert_sum,
    clipped_sum,
    example_grads,
    loss,
    make_engine,
    run,
    step,
)


def test_a_step_is_the_clipped_sum_over_the_expected_batch_size():
    assert 10 < np.sum(np.linalg.norm(example_grads(), axis=1) > BOUND) < 30
    results = run(make_engine(), 12)
    for grads, ids in results:
        assert_sum(grads, clipped_sum(example_grads()[ids]))
    assert {len(ids) % 4 for _, ids in results} == {0, 1, 2, 3}  # Every amount of padding.
    assert any(7 in ids for _, ids in results)


def test_padding_adds_nothing_even_if_it_is_nan_and_an_empty_batch_takes_its_step():
    data = jax.tree.map(lambda x: x[[7, 1, 2, 3, 4, 5]], DATA)  # Padding repeats the first row.
    engine = make_engine(data, batch_size=2)
    results = run(engine, 30)
    for grads, ids in results:
        assert_sum(grads, clipped_sum(example_grads()[ids]), batch_size=2)
    empty = [grads for grads, ids in results if not len(ids)]
    assert (len(empty) > 0, flat(empty).any(), engine.steps_taken) == (True, False, 30)


@pytest.mark.parametrize(
    "options", [{}, pytest.param({"secure_mode": True, "seed": None}, marks=pytest.mark.slow)]
)
def test_sampling_is_poisson(options):
    taken = np.zeros((200, SIZE))
    for row, (_, ids) in zip(taken, run(make_engine(**options), 200), strict=True):
        np.add.at(row, ids, 1)
    # Each tolerance is at least five standard errors.
    assert taken.max() == 1
    assert taken.mean() == pytest.approx(0.25, abs=0.025)
    np.testing.assert_allclose(taken.mean(0), 0.25, atol=0.19)
    assert taken.sum(1).var() == pytest.approx(SIZE * 0.25 * 0.75, rel=0.55)


def test_a_whole_run_compiles_once_and_traces_once_a_step():
    traces, params = [], PARAMS
    engine = make_engine(batch_size=3, noise_multiplier=1.0, noise=BANDED, **ADAPTIVE)

    def take_step(params):
        def fresh(params, batch):
            traces.append(None)
            return loss(params, batch)

        return engine.noisy_grads(fresh, params, has_aux=True)

    sizes = {len(take_step(params)[1])}
    with compilations() as later:
        for _ in range(40):
            params, ids = take_step(params)  # Now they are JAX's arrays, and no longer NumPy's.
            sizes.add(len(ids))
    assert (later, len(traces), min(sizes)) == ([], 41, 0)
    assert max(sizes) > 4
    assert engine.max_grad_norm != BOUND


def test_a_step_sees_what_the_loss_closes_over():
    state = {"array": np.ones(1, np.float32), "number": 1.0}
    engine = make_engine(np.ones(2, np.float32), batch_size=2)

    def scaled(w, x):
        return w * x[0] * state["array"][0] * state["number"] * jnp.sum(state["array"])

    found = [engine.noisy_grads(scaled, 1.0)]
    state["array"][:] = 2
    found.append(engine.noisy_grads(scaled, 1.0))
    state["number"] = -0.5
    assert [*found, engine.noisy_grads(scaled, 1.0)] == [1, 4, -2]


def test_the_default_microbatch_holds_any_batch_in_one_shape():
    engine = make_engine(microbatch_size=None, batch_size=2)
    step(engine)
    with compilations() as later:
        results = run(engine, 60)
    for grads, ids in results:
        assert_sum(grads, clipped_sum(example_grads()[ids]), batch_size=2)
    assert later == []
    assert max(len(ids) for _, ids in results) > 5  # Such a batch takes a second microbatch.


def test_each_example_gets_a_secret_key_of_its_own_in_each_step():
    def dropout(w, x, key=None):
        mask = jax.random.bernoulli(key, 0.5, (64,))
        return jnp.where(mask, w * x[0], 0).sum(), mask

    def masks(loss_fn, seed=0, microbatch_size=2, **options):
        sizes = {"batch_size": 3, "microbatch_size": microbatch_size}
        engine = make_engine(np.ones(3, np.float32), seed=seed, **sizes)
        found = []
        for _ in range(2):
            grads, mask = engine.noisy_grads(loss_fn, np.ones(64, "f"), has_aux=True, **options)
            np.testing.assert_allclose(3 * grads, mask.sum(0), rtol=1e-6)
            found += map(bytes, mask)
        return found

    first = masks(lambda w, x, key: dropout(w, x, key))
    assert masks(dropout, key=jax.random.key(0), microbatch_size=3) == first
    others = masks(dropout, key=jax.random.key(0), seed=1) + masks(dropout, key=jax.random.key(1))
    assert len({*first, *others}) == 18


class Indexed:
    """It fills one buffer again and again, and its items have text and lists."""

    def __init__(self):
        self.buffer = np.empty((3, 16))

    def __len__(self):
        return SIZE

    def __getitem__(self, i):
        assert type(i) is int
        self.buffer[:] = DATA["x"][i]
        return {"id": i, "x": self.buffer if i % 2 else self.buffer.tolist(), "text": "a" * i}


@pytest.mark.parametrize(
    "data",
    [
        Indexed(),
        [{"id": i, "x": x} for i, x in enumerate(DATA["x"])],
        {"id": list(range(SIZE)), "x": jnp.asarray(DATA["x"]), "text": ["a"] * SIZE},
    ],
    ids=["indexed", "list", "columns"],
)
def test_kinds_of_data_give_the_same_steps(data):
    np.testing.assert_array_equal(flat(run(make_engine(data), 2)), flat(run(make_engine(), 2)))


def test_a_long_example_moves_the_sum_by_at_most_the_bound():
    def mean_loss(w, batch):  # It would notice any padding.
        return jnp.sin(batch["x"] @ w).mean(), batch["id"][0]

    w, lengths = normal(0, 4), [2, 2, 2, 50, 2, 2, 2]
    data = [{"id": i, "x": normal(i, n, 4)} for i, n in enumerate(lengths)]
    alone = [jax.tree.map(lambda x: np.asarray(x)[None], x) for x in data]
    grads = np.stack([Loop(lambda *x: mean_loss(*x)[0], w, x).grads[0] for x in alone[2:4]])
    sums = []
    for examples in (data, data[:3] + data[4:]):
        engine = make_engine(examples, batch_size=len(examples), max_grad_norm=0.01)
        mean, ids = engine.noisy_grads(mean_loss, w, has_aux=True)
        assert ids.tolist() == [x["id"] for x in examples]
        sums.append(mean * len(examples))
    assert_sum(sums[0] - sums[1], clipped_sum(grads[1:], 0.01), 0.01, batch_size=1)
