"""Common habits within a loss that change meaning when it sees one example at a time."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from torch_bridge import clipped_grad_sum, per_sample_grads

WEIGHTS = torch.tensor([1.0, 9.0])
BATCH = (torch.linspace(-1, 1, 12).view(4, 3), torch.tensor([0, 1, 1, 0]))


@pytest.mark.filterwarnings("ignore:.*runs one example at a time")
@pytest.mark.parametrize("has_hook", [False, True], ids=["vectorised", "loop"])
@pytest.mark.parametrize("criterion", [nn.CrossEntropyLoss(WEIGHTS), nn.NLLLoss(WEIGHTS)])
def test_class_weights_that_cancel_get_a_warning(criterion, has_hook):
    model = nn.Linear(3, 2)
    if has_hook:
        model.weight.register_hook(torch.clone)
    with pytest.warns(UserWarning, match="the weights cancel.*reduction='sum'"):
        clipped_grad_sum(lambda m, b: criterion(m(b[0]), b[1]), model, BATCH, max_grad_norm=1)


def test_the_cure_weighs_each_example():
    def grads(**options):
        return per_sample_grads(
            lambda m, b: F.cross_entropy(m(b[0]), b[1], **options), model, BATCH
        )

    model = nn.Linear(3, 2)
    expected = grads()["bias"] * WEIGHTS[BATCH[1], None]
    torch.testing.assert_close(grads(weight=WEIGHTS, reduction="sum")["bias"], expected)


def test_class_weights_among_an_examples_tokens_get_no_warning():
    def loss_fn(model, batch):
        return F.cross_entropy(model(batch[0][0]), batch[1][0], weight=WEIGHTS)

    assert per_sample_grads(loss_fn, nn.Linear(3, 2), [x[None] for x in BATCH])["bias"].any()


@pytest.mark.parametrize("use", [torch.Tensor.item, lambda x: torch.stack([x, x]), lambda x: x + 1])
@pytest.mark.parametrize("keep", [lambda x: x, torch.detach, lambda x: x.max(0).values])
def test_a_tensor_that_the_loss_has_kept_names_has_aux_when_it_is_used(keep, use):
    def loss_fn(model, batch):
        kept.append(keep(value := model(batch[0]).sum()))
        return value

    kept = []
    per_sample_grads(loss_fn, nn.Linear(3, 2), BATCH)
    assert "has_aux" in repr(kept)
    with pytest.raises(RuntimeError, match=r"kept by a side effect.*has_aux=True"):
        use(kept[0])


def test_a_kept_tensor_whose_shape_depends_on_data_names_has_aux_too():
    def loss_fn(model, batch):
        kept.append(batch[0][batch[0] > 0])
        return model(batch[0]).sum()

    kept = []
    per_sample_grads(loss_fn, nn.Linear(3, 2), BATCH)
    with pytest.raises(RuntimeError, match="has_aux=True"):
        kept[0].sum()


def test_a_running_total_never_carries_one_microbatch_into_the_next():
    def loss_fn(model, batch):
        totals["loss"] = totals["loss"] + model(batch[0]).sum()
        return totals["loss"]

    totals = {"loss": 0}
    with pytest.raises(RuntimeError, match="has_aux=True"):
        per_sample_grads(loss_fn, nn.Linear(3, 2), BATCH, microbatch_size=2)


def test_a_metric_that_is_updated_within_the_loss_names_has_aux():
    metric = pytest.importorskip("torchmetrics").aggregation.CatMetric(nan_strategy="disable")

    def loss_fn(model, batch):
        metric.update(value := model(batch[0]).sum())
        return value

    per_sample_grads(loss_fn, nn.Linear(3, 2), BATCH)
    with pytest.raises(RuntimeError, match="has_aux=True"):
        metric.compute()
