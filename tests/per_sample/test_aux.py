"""With `has_aux`, the vectorised route and the loop both stack the examples' aux."""

import numpy as np
import pytest
import torch

from tests.bridge.models import MODELS
from tests.per_sample.support import loss, plain, text, two_layers
from torch_bridge import clipped_grad_sum, convert, verify

pytestmark = pytest.mark.filterwarnings("ignore:.*one example at a time")


def aux_of(loss_fn, model, batch, microbatch_size=None):
    options = {"max_grad_norm": 1, "microbatch_size": microbatch_size, "has_aux": True}
    return clipped_grad_sum(loss_fn, model, batch, **options)[1]


@pytest.mark.parametrize("microbatch_size", [None, 2])
@pytest.mark.parametrize("loops", [False, True])
def test_each_leaf_is_stacked(loops, microbatch_size):
    def with_aux(model, batch):
        out = model(batch["x"])
        if loops:
            out.register_hook(lambda grad: grad)
        shared = (model.second.bias, 2, 0.5, True, np.arange(2))
        return out.sum(), {"out": out, "shared": shared, "nothing": None, "name": "a"}

    model, x = two_layers(plain), torch.randn(5, 4)
    aux = aux_of(with_aux, model, {"x": x}, microbatch_size)
    assert (aux.pop("nothing"), aux.pop("name")) == (None, ["a"] * 5)
    shared = (model.second.bias, *map(torch.tensor, (2, 0.5, True, [0, 1])))
    expected = {"out": model(x)[:, None], "shared": [torch.stack([x] * 5) for x in shared]}
    torch.testing.assert_close(aux, expected)
    assert not aux["out"].requires_grad


def test_a_models_whole_output():
    def with_output(model, batch):
        output = model(**batch)
        return output.loss, output

    model, batch = convert(MODELS["llama"]()).eval(), text()
    aux, expected = aux_of(with_output, model, batch, 4), model(**batch)
    assert (type(aux), aux.past_key_values, aux.loss.shape) == (type(expected), None, (7,))
    torch.testing.assert_close(aux.logits[:, 0], expected.logits)
    assert verify(with_output, model, batch, has_aux=True).vectorised


def test_an_empty_batch_has_none():
    assert aux_of(lambda m, b: (loss(m, b), 1), two_layers(plain), {"x": torch.ones(0, 4)}) is None


@pytest.mark.parametrize(
    ("result", "error", "words"),
    [
        (lambda x, n: x, TypeError, r"must return a pair \(loss, aux\), got Tensor"),
        (lambda x, n: (x, [object()]), TypeError, r"aux\[0\] must be a tensor, a number"),
        (lambda x, n: (x, torch.ones(n)), ValueError, "aux must have one shape for all examples"),
        (lambda x, n: (x, [x] * n), ValueError, "aux must have one structure for all examples"),
    ],
)
def test_refusals(result, error, words):
    batch = {"x": torch.randn(2, 4), "n": [1, 2]}
    with pytest.raises(error, match=words):
        aux_of(lambda m, b: result(loss(m, b), b["n"][0]), two_layers(plain), batch)
