"""Recurrent layers and packed sequences with random settings, against torch's own in a loop."""

import itertools

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils.rnn import PackedSequence, pack_padded_sequence, pad_packed_sequence
from torch.utils import _pytree as pytree
from torch.utils.checkpoint import checkpoint

from tests.proofs.trials import InvalidTrialError, check_model
from torch_bridge._factors.hardware import CPU, GPU
from torch_bridge._per_sample.layers.recurrent import fused

INPUTS, HIDDEN, STEPS = 3, 5, 6
KINDS = {"LSTM": {}, "GRU": {}, "RNN": {}, "RNN with relu": {"nonlinearity": "relu"}}


class Recurrent(nn.Module):
    """Each example has `sequences` sequences, or with None a single one without a batch axis."""

    def __init__(self, rng, kind, form):
        super().__init__()
        self.form, options = form, KINDS[kind] | {"bias": rng.random() < 0.8}
        kind, self.sequences = (
            kind.split()[0],
            rng.choice([1, 1, 2, 3, None][: 4 + (form != "packed")]),
        )
        self.widths, depth = [HIDDEN] * (1 + (kind == "LSTM")), ()
        if form != "cell":
            options |= {"num_layers": rng.choice([1, 2]), "bidirectional": rng.random() < 0.5}
            options["batch_first"] = rng.random() < 0.5
            depth = (options["num_layers"] * (1 + options["bidirectional"]),)
            if kind == "LSTM" and rng.random() < 0.4:
                options["proj_size"] = self.widths[0] = 2
        self.layer = getattr(nn, kind + "Cell" * (form == "cell"))(INPUTS, HIDDEN, **options)
        if rng.random() < 0.2:
            nn.utils.parametrizations.weight_norm(self.layer, "weight_hh" + "_l0" * len(depth))
        self.batch_shape = (self.sequences,) if self.sequences else ()
        shapes = [(*depth, *self.batch_shape, width) for width in self.widths]
        self.states = nn.ParameterList(map(torch.randn, shapes))
        self.gain, self.head = nn.Parameter(torch.rand(INPUTS) + 0.5), nn.LazyLinear(4)
        self.head(torch.ones(self.widths[0] * (1 + options.get("bidirectional", 0))))
        for p in self.parameters():
            p.requires_grad = p is self.head.bias or rng.random() < 0.8
        self.settings = {
            "states": rng.choice(["absent", "learned", "own"]),
            "checkpoint": rng.random() < 0.3,
            "enforce_sorted": rng.random() < 0.3,
            "total_length": rng.choice([None, STEPS, STEPS + 2]),
            "between": rng.choice(["nothing", "tanh", "sin"]),  # The last has no rule.
            "results": rng.choice([slice(None), slice(None), slice(1), slice(-1, None)]),
        }

    def extra_repr(self):
        return f"sequences={self.sequences}, {self.settings}"

    def batch(self, count):
        lengths = torch.randint(1, STEPS + 1, (count, self.sequences or 1))
        if self.settings["enforce_sorted"]:
            lengths = lengths.sort(descending=True).values
        return {"x": torch.randn(count, STEPS, *self.batch_shape, INPUTS), "lengths": lengths}

    def forward(self, batch):
        arguments = batch["x"][0] * self.gain, batch["lengths"][0]
        if self.settings["checkpoint"]:
            results = checkpoint(self._run, *arguments, use_reentrant=False)
        else:
            results = self._run(*arguments)
        # Running sums show a misplaced element, and need not know a shape that differs by example.
        chosen = results[self.settings["results"]]
        total = sum(x.double().cumsum(0).cumsum(1).cumsum(-1).div(8).sin().sum() for x in chosen)
        # Under autocast, torch's own dtypes depend on whether these sequences are equally long.
        is_uneven = self.form == "packed" and self.sequences > 1
        return total + self.head.bias.sum(), {
            "dtypes": repr([is_uneven or x.dtype for x in results])
        }

    def _run(self, x, lengths):
        states = [
            s * x.flatten()[0] if self.settings["states"] == "own" else s for s in self.states
        ]
        given = (
            None
            if self.settings["states"] == "absent"
            else tuple(states)
            if states[1:]
            else states[0]
        )
        if self.form == "cell":
            steps = [given := self.layer(step, given) for step in x]
            return [torch.stack(each) for each in zip(*map(pytree.tree_leaves, steps), strict=True)]
        is_first = self.layer.batch_first
        x = x.transpose(0, 1) if is_first and self.sequences else x
        if self.form == "layer":
            out, last = self.layer(x, given)
            return [self.head(out), out, *pytree.tree_leaves(last)]
        packed = pack_padded_sequence(x, lengths, is_first, self.settings["enforce_sorted"])
        if self.settings["between"] != "nothing":
            packed = PackedSequence(
                getattr(torch, self.settings["between"])(packed.data), *packed[1:]
            )
        packed, last = self.layer(packed, given)
        out, lengths = pad_packed_sequence(packed, is_first, 0.5, self.settings["total_length"])
        scaled = self.head(F.silu(out)) * lengths[0]
        return [scaled, packed.data, *pytree.tree_leaves(last)]


@pytest.mark.filterwarnings("ignore:LSTM with projections")
@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(
    ("form", "way"),
    [*itertools.product(["layer", "packed"], ["fused", "stepwise"]), ("cell", None)],
)
def test_a_recurrent_layer_equals_the_loop_and_keeps_the_examples_apart(
    monkeypatch, way, kind, form, rng, exhaustive
):
    """A GPU always takes the fused kernel, and a CPU seldom does."""
    monkeypatch.setattr(fused, "hardware_of", lambda _: GPU if way == "fused" else CPU)
    monkeypatch.setattr(fused, "_MOST_MULTIPLICATIONS", 0)
    valid, wanted = 0, 60 if exhaustive else 3
    for _ in range(3 * wanted):
        model = Recurrent(rng, kind, form)
        try:
            batch = model.batch(rng.choice([2, 3, STEPS]))
            found = check_model(model, batch, rng, is_smooth="relu" not in kind)
        except InvalidTrialError:  # Not every CPU has kernels for 16 bits.
            continue
        assert not found.why_loop, (model, found.why_loop)
        assert not [
            x for x in found.slow_calls if any(y in x for y in ("lstm", "gru", "rnn", "pack"))
        ]
        if (valid := valid + 1) == wanted:
            break
    assert valid == wanted
