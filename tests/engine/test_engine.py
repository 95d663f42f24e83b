"""The privacy engine in one process."""

import collections
import re

import numpy as np
import pytest
import torch
import transformers
from torch import nn
from torch.utils import data

from tests.bridge.models import images, model_loss, tiny_vit
from tests.bridge.support import loop_grads
from tests.engine.runs import Run, examples, loss, no_gradient
from tests.per_sample.support import Function, clip_and_sum

opacus = pytest.importorskip("opacus")  # Not on every GPU machine.
pytestmark = pytest.mark.filterwarnings("ignore:Optimal order is the")


@pytest.mark.parametrize(("reduction", "divisor"), [("mean", 3), ("sum", 1)])
def test_a_step_of_a_vit_is_the_loops_clipped_sum(calls, reduction, divisor):
    model, everything = tiny_vit(), images(6)
    dataset = [{name: x[i] for name, x in everything.items()} for i in range(6)]
    stock = tiny_vit()
    stock.load_state_dict(model.state_dict())
    run = Run(2, model, data.DataLoader(dataset, 3), noise_multiplier=0, loss_reduction=reduction)
    batch = next(batch for batch in run.loader if len(batch["labels"]) not in (0, 3))
    expected = clip_and_sum(loop_grads(model_loss, stock, batch), 0.5)
    expected = torch.cat([x.flatten() for x in expected.values()]).float() / divisor
    torch.testing.assert_close(run.step(batch, model_loss), expected, rtol=0, atol=1e-6)
    assert run.model is model
    assert set(calls) == {"cpu"}
    assert run.engine.get_epsilon(1e-5) == float("inf")


def test_the_noise_at_any_real_batch_size():
    model = Function(lambda m, x: m.a(x), a=nn.Linear(6, 3000), unused=nn.Linear(6, 3000))
    run = Run(model=model, loader=data.DataLoader(examples(200), 50), noise_multiplier=2)
    record = run.train(4, no_gradient)
    assert len({len(ids) for ids, _ in record}) > 1
    noises = np.array([update for _, update in record]).reshape(8, -1)  # By step and layer.
    np.testing.assert_allclose(noises.std(1), 0.02, rtol=0.02)
    assert np.abs(noises.mean(1)).max() < 5e-4
    assert np.abs(np.corrcoef(noises) - np.eye(8)).max() < 0.025


def test_sampling_is_poisson():
    loader = Run(loader=data.DataLoader(range(20), 5)).loader
    masks = np.array([np.isin(range(20), batch) for _ in range(500) for batch in loader])
    assert masks.shape == (2000, 20)
    np.testing.assert_allclose(masks.mean(0), 0.25, atol=0.04)
    assert masks.sum(1).var() == pytest.approx(20 * 0.25 * 0.75, rel=0.1)
    this_and_next = np.concatenate([masks[:-1], masks[1:]], 1)
    assert np.abs(np.corrcoef(this_and_next.T) - np.eye(40)).max() < 0.1


def test_only_a_seed_repeats_a_run():
    assert Run().train(3) == Run().train(3) != Run(seed=1).train(3)
    first, second = (Run(seed=None).train(3, no_gradient) for _ in range(2))
    assert all(a[1] != b[1] for a, b in zip(first, second, strict=True))
    assert [ids for ids, _ in first] != [ids for ids, _ in second]


def test_the_noise_generator_gets_its_whole_state():
    from torch_bridge.dp._randomness import _torch_generator

    sequence, twister = np.random.SeedSequence(7), np.random.MT19937()
    state = {"key": sequence.generate_state(624), "pos": 624}
    twister.state = {"bit_generator": "MT19937", "state": state}
    drawn = torch.randint(2**16, (700,), generator=_torch_generator(sequence, torch.device("cpu")))
    assert drawn.tolist() == (twister.random_raw(700) % 2**16).tolist()


Pair = collections.namedtuple("Pair", "x y")
COLLATIONS = {
    "default": None,
    "tokenizer": lambda rows: transformers.BatchEncoding(data.default_collate(rows)),
}


@pytest.mark.parametrize("collate", COLLATIONS)
def test_an_empty_first_batch_is_a_counted_step_of_noise(collate):
    loader = data.DataLoader(examples(), 1, collate_fn=COLLATIONS[collate])
    run = next(
        run
        for seed in range(30)
        if not (run := Run(seed, loader=loader)).loader.batch_sampler.indices(0)
    )
    batch = next(iter(run.loader))
    assert type(batch) is type(next(iter(loader)))
    assert (batch["x"].shape, batch["y"].dtype) == ((0, 6), torch.int64)
    assert run.step(batch).all()
    assert run.engine.accountant.history == [(1.0, 1 / 40, 1)]


def test_empty_batches_keep_their_structure():
    rows = [(Pair(torch.ones(2), 1), "text", torch.ones(9).to_sparse())] * 30
    pair, texts, sparse = next(b for b in Run(loader=data.DataLoader(rows)).loader if not b[1])
    assert (pair.x.shape, pair.y.shape, texts, sparse.shape) == ((0, 2), (0,), (), (0, 9))


def test_microbatches_change_nothing():
    runs = [
        Run(loader=data.DataLoader(examples(80), 80), microbatch_size=size)
        for size in (None, 10, None)
    ]
    whole, automatic = (run.step(next(iter(run.loader))) for run in runs[:2])
    before, batch = runs[2].weights(), next(iter(runs[2].loader))
    for start in range(0, 80, 10):
        runs[2].optimizer.backward(loss, {n: x[start : start + 10] for n, x in batch.items()})
    runs[2].optimizer.step()
    torch.testing.assert_close(
        [automatic, before - runs[2].weights()], [whole] * 2, rtol=0, atol=1e-7
    )
    assert len({run.engine.get_epsilon(1e-5) for run in runs}) == 1


@pytest.mark.filterwarnings("ignore:Sparse CSR")
@pytest.mark.parametrize("kind", ["coo", "csr"])
def test_sparse_rows_train_as_dense_ones(kind):
    dense = [row | {"x": row["x"].relu()} for row in examples()]
    as_sparse = {"coo": lambda x: x.to_sparse(), "csr": lambda x: x[None].to_sparse_csr()}[kind]
    sparse = [row | {"x": as_sparse(row["x"])} for row in dense]
    ours, expected = (Run(loader=data.DataLoader(rows, 2)).train(20) for rows in (sparse, dense))
    assert [] in [ids for ids, _ in ours]
    torch.testing.assert_close(ours, expected, rtol=0, atol=1e-5)


@pytest.mark.parametrize(
    ("accountant", "multiplier", "batches", "steps", "epsilon", "margin"),
    [
        ("rdp", 1.5, 25, 2250, 7.329, 1e-3),
        ("rdp", 0.7, 100, 120, 3.239, 1e-3),
        ("prv", 0.7, 100, 120, 2.461, 0.015),  # Opacus adds its discretisation error of 0.01.
    ],
)
def test_published_epsilons(accountant, multiplier, batches, steps, epsilon, margin):
    loader = data.DataLoader(torch.ones(batches, 1))
    run = Run(0, nn.Linear(1, 1), loader, accountant, noise_multiplier=multiplier)
    assert run.engine.get_epsilon(1e-5) == 0
    for _, batch in zip(
        range(min(steps, 120)), (b for _ in range(9) for b in run.loader), strict=False
    ):
        run.step(batch, lambda model, x: model(x).sum())
    ((*settings, count),) = run.engine.accountant.history
    assert count == 120
    run.engine.accountant.history = [(*settings, steps)]  # The other steps would be the same.
    assert run.engine.get_epsilon(1e-5) == pytest.approx(epsilon, abs=margin)


def test_a_target_epsilon_is_met_at_the_last_step():
    run, model = Run(), nn.Linear(6, 3)
    run.model, run.optimizer, run.loader = run.engine.make_private_with_epsilon(
        module=model,
        optimizer=torch.optim.Adam(model.parameters()),
        data_loader=data.DataLoader(examples(), 6, shuffle=True),
        target_epsilon=3,
        target_delta=1e-5,
        epochs=3,
        max_grad_norm=1,
    )
    assert len([run.step(batch) for _ in range(3) for batch in run.loader]) == 21
    assert 2.99 <= run.engine.get_epsilon(1e-5) <= 3


def test_noise_follows_the_bound_that_clipped():
    run = Run(model=nn.Linear(6, 3000), loss_reduction="sum")
    before = run.weights()
    run.optimizer.backward(no_gradient, next(iter(run.loader)))
    run.optimizer.max_grad_norm = 0.01
    run.optimizer.step()
    assert (run.weights() - before).std().item() == pytest.approx(0.5, rel=0.02)


def test_a_gradient_has_its_parameters_strides():
    model = nn.Conv2d(6, 4, 2, padding=1).to(memory_format=torch.channels_last)
    run = Run(model=model)
    run.step(next(iter(run.loader)), lambda m, batch: m(batch["x"][..., None, None]).sum())
    assert model.weight.grad.stride() == model.weight.stride() != (24, 4, 2, 1)


def test_an_empty_batch_may_come_in_no_parts():
    run = Run(loader=data.DataLoader(examples(), 1))
    next(batch for batch in run.loader if not len(batch["x"]))
    before = run.weights()
    run.optimizer.step()
    assert (run.weights() != before).all()


def test_making_private_again_replaces_the_first():
    run = Run()
    record = run.train(2, no_gradient)
    first, batch = run.optimizer, next(iter(run.loader))
    run.model, run.optimizer, run.loader = run.engine.make_private(
        **run.parts(), data_loader=run.loader, noise_multiplier=1.0, max_grad_norm=0.5
    )
    first.backward(loss, batch)
    with pytest.raises(RuntimeError, match="make_private has been called again"):
        first.step()
    record += run.train(2, no_gradient)
    assert len({str(ids) for ids, _ in record}) == len({round(x[0], 5) for _, x in record}) == 4


@pytest.mark.filterwarnings("ignore:GDP accounting")
def test_an_accountants_refusal_keeps_the_budget():
    run = Run(accountant="gdp")
    run.train(2)
    run.optimizer.noise_multiplier = 2
    with pytest.raises(ValueError, match="have to stay constant"):
        run.train(1)
    assert run.engine.accountant.history == [(1.0, 0.25, 2)]


def test_16_bit_and_frozen_parameters():
    model = nn.Sequential(nn.Linear(6, 8).requires_grad_(False), nn.Linear(8, 3)).bfloat16()
    run = Run(model=model)
    update = run.step(next(iter(run.loader)), lambda m, batch: m(batch["x"].bfloat16()).sum())
    assert not update[:56].any()
    assert update[56:].any()


def plain_backward(run, batch):
    loss(run.model, batch).backward()


def clipped(run, batch):
    run.optimizer.backward(loss, batch)


def another_batch(run, _):
    clipped(run, next(iter(run.loader)))


@pytest.mark.parametrize(
    ("actions", "words"),
    [
        (
            [plain_backward],
            "0.weight.grad holds a gradient that was not clipped.*optimizer.backward",
        ),
        ([clipped, plain_backward], "not clipped"),
        ([Run.step, plain_backward, another_batch], "not clipped"),
        ([], "no clipped gradients to step on; call optimizer.backward"),
        ([clipped, lambda run, _: run.optimizer.zero_grad()], "no clipped gradients"),
        ([clipped, clipped], "exactly one new batch from the data loader"),
        ([clipped, another_batch], "exactly one new batch"),
        ([Run.step, clipped], "it has given no new one"),
        ([lambda run, _: clipped(run, data.default_collate(examples()))], "has 40 examples"),
    ],
)
def test_a_step_that_cannot_be_accounted_for_is_refused(actions, words):
    run = Run()
    batch = next(iter(run.loader))
    for action in actions:
        action(run, batch)
    weights, epsilon = run.weights(), run.engine.get_epsilon(1e-5)
    with pytest.raises(RuntimeError, match=words):
        run.optimizer.step()
    assert torch.equal(run.weights(), weights)
    assert run.engine.get_epsilon(1e-5) == epsilon
    assert run.train(1)


@pytest.mark.parametrize("clear", [lambda _: None, lambda model: model.zero_grad(False)])
def test_looking_ahead_and_other_ways_to_zero_change_nothing(clear):
    run, expected = Run(), Run()
    expected.train(4)
    for batch in list(run.loader):
        clear(run.model)
        run.optimizer.step(lambda batch=batch: run.optimizer.backward(loss, batch))
    assert torch.equal(run.weights(), expected.weights())


class Stream(data.IterableDataset):
    def __iter__(self):
        return iter(range(9))


ROWS = range(40)
LOADERS = {
    "an IterableDataset": data.DataLoader(Stream()),
    "this WeightedRandomSampler": data.DataLoader(
        ROWS, sampler=data.WeightedRandomSampler([1] * 40, 40)
    ),
    "this SubsetRandomSampler": data.DataLoader(ROWS, sampler=data.SubsetRandomSampler(range(9))),
    "this RandomSampler": data.DataLoader(ROWS, sampler=data.RandomSampler(ROWS, num_samples=9)),
    "a DistributedSampler": data.DataLoader(ROWS, sampler=data.DistributedSampler(ROWS, 2, 0)),
    "list; give it a plain batch_size": data.DataLoader(ROWS, batch_sampler=[[0, 1]]),
    "batch_size=None": data.DataLoader(ROWS, None),
    "no batches": data.DataLoader(ROWS, 50, drop_last=True),
}
REFUSALS = [
    *(
        ({"loader": x}, f"the sampling of a data_loader with {words}")
        for words, x in LOADERS.items()
    ),
    ({"poisson_sampling": False}, "cannot honour poisson_sampling=False"),
    ({"clipping": "per-layer"}, "clipping must be one of ('flat', 'per_layer', "),
    ({"batch_first": False}, "cannot honour batch_first=False"),
    ({"grad_sample_mode": "hook"}, "grad_sample_mode must be one of ('hooks', "),
    ({"sample_rate": 0}, "sample_rate must be above 0, got 0"),
    ({"sample_rate": 1.5}, "sample_rate must be at most 1, got 1.5"),
    ({"noise_generator": torch.Generator()}, "pass seed to PrivacyEngine"),
    ({"noise_multiplier": -1}, "noise_multiplier must be at least 0, got -1"),
    ({"max_grad_norm": float("inf")}, "max_grad_norm must be finite"),
    ({"loss_reduction": "none"}, "loss_reduction must be 'mean' or 'sum', got 'none'"),
    ({"model": nn.BatchNorm1d(6)}, "BatchNorm1d in training mode"),
    ({"seed": -1}, "seed must be None or an int of at least 0, got -1"),
]


@pytest.mark.parametrize(("changes", "words"), REFUSALS, ids=[words[-30:] for _, words in REFUSALS])
def test_refusals_leave_the_model_unconverted(changes, words):
    model = nn.MultiheadAttention(4, 2)
    with pytest.raises(ValueError, match=re.escape(words)):
        Run(**{"model": model} | changes)
    assert type(model) is nn.MultiheadAttention


@pytest.mark.filterwarnings("ignore:.*one example at a time")  # torch's attention may not map.
@pytest.mark.parametrize("convert", [True, False])
def test_conversion_can_be_turned_off(calls, convert):
    model = nn.TransformerEncoderLayer(6, 2, 8, dropout=0.0, batch_first=True)
    run = Run(model=model, convert=convert)
    assert run.train(1, lambda model, batch: model(batch["x"][:, None]).sin().sum())
    assert (type(model.self_attn) is not nn.MultiheadAttention) == bool(calls) == convert


def test_a_parameter_outside_the_module_is_refused():
    run = Run()
    run.optimizer.add_param_group({"params": [torch.ones(7, requires_grad=True)]})
    with pytest.raises(ValueError, match=r"parameter of shape \(7,\) that is not in module"):
        run.train(1)
