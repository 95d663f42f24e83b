"""Small language models whose heads are treated as large, and a detector of their logits."""

import torch
import torch.nn.functional as F
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from tests.bridge.support import loop_grads
from tests.per_sample.support import assert_like_the_loop
from torch_bridge._factors import hardware
from torch_bridge._per_sample.vmap.head import deferring

VOCABULARY, WIDTH = 101, 6
KINDS = ["frozen", "trained", "tied"]


def count_every_head_as_large(monkeypatch, tile=1, rows=8):
    """Makes every head defer its logits.

    Tiles are then eight columns wide, and examples of up to `rows / 2` tokens share them.
    """
    monkeypatch.setattr(deferring, "_LEAST_VOCABULARY", 0)
    monkeypatch.setattr(deferring, "_LEAST_GROWTH", 1.5)
    for name in ("CPU", "GPU"):
        sizes = getattr(hardware, name)._replace(head_tile=tile, head_rows=rows, head_saving=4)
        monkeypatch.setattr(hardware, name, sizes)


class LanguageModel(torch.nn.Module):
    def __init__(self, kind="trained", bias=False):
        super().__init__()
        self.embed = torch.nn.Embedding(VOCABULARY, WIDTH)
        self.mix = torch.nn.Linear(WIDTH, WIDTH)
        self.head = torch.nn.Linear(WIDTH, VOCABULARY, bias=bias)
        if kind == "tied":
            self.head.weight = self.embed.weight
        self.head.weight.requires_grad_(kind != "frozen")

    def hidden(self, tokens):
        return self.mix(self.embed(tokens)).tanh().cumsum(1) / 2

    def forward(self, tokens):
        return self.head(self.hidden(tokens))


def sentences(length, count=5):
    """A third of the labels are ignored, but never the first two."""
    tokens, labels = torch.randint(VOCABULARY, (2, count, length))
    is_ignored = (torch.rand(count, length) < 1 / 3) & (torch.arange(length) > 1)
    return {"tokens": tokens, "labels": labels.masked_fill(is_ignored, -100)}


def cross_entropy(logits, batch, **options):
    return F.cross_entropy(logits.flatten(0, 1), batch["labels"].flatten(), **options)


def next_token_loss(model, batch):
    return cross_entropy(model(batch["tokens"]), batch)


class LogitsWatch(TorchDispatchMode):
    """Records the largest number of tokens whose logits, or their gradients, existed at once."""

    def __init__(self, vocabulary=VOCABULARY):
        super().__init__()
        self.vocabulary, self.tokens = vocabulary, 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **kwargs or {})
        if func.overloadpacket in (torch.ops.aten.mm, torch.ops.aten.addmm, torch.ops.aten.bmm):
            for x in tree_leaves((args[-2], result)):
                if x.shape[-1] == self.vocabulary < x.numel():  # A single row may be a bias.
                    self.tokens = max(self.tokens, x.numel() // self.vocabulary)
        if func.overloadpacket is torch.ops.aten.new_zeros and result.ndim == 3:
            count, tokens, width = result.shape  # A head's factors may be expanded into these.
            self.tokens = max(self.tokens, count * tokens * (width == self.vocabulary))
        return result


def assert_right_without_logits(loss_fn, model, batch, vocabulary=VOCABULARY, **options):
    expected = loop_grads(loss_fn, model, batch)
    with LogitsWatch(vocabulary) as watch:
        found = assert_like_the_loop(loss_fn, model, batch, expected, **options)
    assert watch.tokens == 0
    losses = [loss_fn(model, {k: x[i, None] for k, x in batch.items()}) for i in range(5)]
    torch.testing.assert_close(found.losses, torch.stack(losses).detach())
