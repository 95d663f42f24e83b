"""Injects faults into the vectorised route and the loop, for `verify` to find."""

from torch_bridge._factors.gradients import Gradients
from torch_bridge._per_sample import loop


def scale_our_gradient(monkeypatch, weight, factor):
    """Multiplies a linear layer's vectorised gradient by `factor()`."""

    def wrong(self, left, right, add=Gradients.add_product):
        add(self, left * factor() if self.parameter is weight else left, right)

    monkeypatch.setattr(Gradients, "add_product", wrong)


def spoil_the_loop(monkeypatch, ending=""):
    """Corrupts the loop's gradients of the parameters whose names have this ending."""

    def wrong(*arguments, run=loop.run):
        losses, grads, aux = run(*arguments)
        for name, x in grads.items():
            if name.endswith(ending):
                x.dense = [piece + piece.roll(1, 1) for piece in x.dense]
        return losses, grads, aux

    monkeypatch.setattr(loop, "run", wrong)
