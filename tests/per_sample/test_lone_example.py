"""Errors that come from a batch of one, or from splitting a batch, give the cause and a fix."""

import types

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

from torch_bridge import clipped_grad_sum, per_sample_grads

EXPLAINED = "loss_fn is given one example at a time, and fails on that"
EDGES = torch.tensor([[0, 1, 5], [1, 2, 4]])


def rows(count=6):
    return {"x": torch.randn(count, 4), "y": torch.ones(count), "name": list("abcdef")[:count]}


def squeezing(model, batch):
    return F.binary_cross_entropy_with_logits(model(batch["x"])[:, :1].squeeze(), batch["y"])


def in_halves(model, batch):
    first, second = model(batch["x"]).chunk(2)
    return (first * second).sum()


def with_a_fixed_state(model, batch):
    return torch.cat([model(batch["x"]), torch.zeros(6, 2)], 1).sum()


FAILURES = {
    "squeeze": (squeezing, ValueError, r"squeeze at test_lone_example.py:\d+ .*squeeze\(-1\)"),
    "squeeze, in the backward pass": (
        lambda m, b: F.cross_entropy(m(b["x"]).squeeze(), b["y"].long()),
        RuntimeError,
        "also removes the batch axis",
    ),
    "squeeze of the last axis": (
        lambda m, b: F.binary_cross_entropy_with_logits(m(b["x"])[:, 0].squeeze(dim=-1), b["y"]),
        ValueError,
        "also removes the batch axis",
    ),
    "statistics": (
        lambda m, b: F.batch_norm(m(b["x"]), None, None, training=True).sum(),
        ValueError,
        "statistics over the batch.*GroupNorm",
    ),
    "second example": (
        lambda m, b: m(b["x"])[1].sum(),
        IndexError,
        "put everything that one term needs",
    ),
    "second name": (lambda m, b: m(b["x"]).sum() * len(b["name"][1]), IndexError, "other examples"),
    "halves": (in_halves, ValueError, "one term needs into a single example"),
    "this size": (lambda m, b: m(b["x"].view(6, -1)).sum(), RuntimeError, r"x.view\(len\(x\), -1"),
    "the loader's size": (lambda m, b: m(b["x"].view(7, -1)).sum(), RuntimeError, "batch of 7. It"),
    "fixed state": (with_a_fixed_state, RuntimeError, "take the size from the input"),
    "edges": (
        lambda m, b: m(b["x"])[EDGES].sum(),
        IndexError,
        "edges, must be passed in the batch",
    ),
}


@pytest.mark.parametrize("kind", FAILURES)
def test_the_error_keeps_its_type_and_gains_the_cause(kind):
    loss_fn, error, cure = FAILURES[kind]
    with pytest.raises(error, match=cure) as caught:
        clipped_grad_sum(loss_fn, nn.Linear(4, 3), rows(), max_grad_norm=1)
    assert type(caught.value) is error
    assert str(caught.value).splitlines()[1].startswith(EXPLAINED)


def test_a_fixed_size_that_fails_only_in_the_next_layer():
    with pytest.raises(RuntimeError, match=f"{EXPLAINED}.*take the size from the input"):
        per_sample_grads(lambda m, b: m(b["x"].view(4, -1)).sum(), nn.Linear(4, 3), rows(4))


def test_a_fixed_size_that_is_too_large_to_try():
    with pytest.raises(RuntimeError, match="If 512 is meant as the batch size, take the size"):
        per_sample_grads(lambda m, b: m(b["x"].view(512, -1)).sum(), nn.Linear(4, 3), rows())


def test_it_is_explained_in_a_batch_of_one_too():
    with pytest.raises(ValueError, match=r"^Target size.*\n.*squeeze\(-1\)"):
        per_sample_grads(squeezing, nn.Linear(4, 3), rows(1))


def test_an_error_that_formats_its_own_message_gets_a_note():
    def looking_up(model, batch):
        return model(batch["x"]).sum() * {2: 1.0}[len(batch["x"])]

    with pytest.raises(KeyError, match=EXPLAINED) as caught:
        per_sample_grads(looking_up, nn.Linear(4, 3), rows())
    assert caught.value.args == (1,)


def test_an_innocent_squeeze_is_not_blamed():
    with pytest.raises(IndexError, match=EXPLAINED) as caught:
        per_sample_grads(
            lambda m, b: b["y"].squeeze().sum() * m(b["x"])[1], nn.Linear(4, 1), rows()
        )
    assert "squeeze" not in str(caught.value)


@pytest.mark.parametrize(
    "loss_fn",
    [
        lambda m, b: m(b["x"][:, :3]).sum(),
        lambda m, b: m(b["x"]),
        lambda m, b: m(b["x"])[:, b["y"].long() + 5].sum(),
    ],
)
def test_any_other_error_is_left_as_it_is(loss_fn):
    with pytest.raises((RuntimeError, ValueError, IndexError)) as caught:
        per_sample_grads(loss_fn, nn.Linear(4, 3), rows())
    assert EXPLAINED not in str(caught.value)


def ones(**shapes):
    return {name: torch.ones(shape) for name, shape in shapes.items()}


UNCUTTABLE = {
    "patches": (
        ones(input_ids=(2, 9), pixel_values=(48, 12), image_grid_thw=(2, 3)),
        r"batch\['pixel_values'\] holds the patches or images of all examples in a row. Give it",
    ),
    "images": (
        ones(input_ids=(2, 9), labels=(2, 9), pixel_values=(48, 12), image_grid_thw=(3, 3)),
        r"batch\['pixel_values'\] and batch\['image_grid_thw'\] holds",
    ),
    "graphs": (
        ones(x=(11, 4), edge_index=(2, 20), batch=(11,), y=(3,)),
        r"batch\['edge_index'\] joins graphs into one; give each graph a row of its own",
    ),
    "sequence first": (ones(x=(7, 3, 4), y=(3,)), "sequence-first batch, move that axis to the"),
    "two sequences": (ones(source=(7, 3), target=(5, 3)), "sequence-first batch"),
    "mask": (ones(mask=(7, 7), x=(3, 7)), r"batch\['mask'\] looks like a mask that all examples"),
    "as long as it is large": (ones(x=(3, 3), y=(3, 3), w=(7,)), r"; if batch\['w'\] holds the"),
    "count": (ones(x=(3, 4), count=()), r"batch\['count'\] has no axes.*compute it within loss_fn"),
    "array": (ones(x=(3, 4)) | {"count": np.array(3)}, "has no axes"),
    "bags": (ones(tokens=(17,), offsets=(3,), y=(3,)), r"if batch\['tokens'\] holds the examples'"),
}


@pytest.mark.parametrize("kind", UNCUTTABLE)
def test_a_batch_that_cannot_be_cut_gets_a_safe_cure(kind):
    batch, cure = UNCUTTABLE[kind]
    with pytest.raises(ValueError, match=f"must share a leading example axis.*{cure}") as caught:
        per_sample_grads(squeezing, nn.Linear(4, 3), batch)
    assert "close over" not in str(caught.value)


def test_a_batch_of_graphs_as_one_object():
    with pytest.raises(TypeError, match=r"would reach every example whole.*give each graph a row"):
        per_sample_grads(squeezing, nn.Linear(4, 3), types.SimpleNamespace(edge_index=EDGES))
