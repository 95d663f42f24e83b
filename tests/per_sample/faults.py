"""Faults to plant in the vectorised route and in the loop."""

from torch_bridge._factors.gradients import Gradients
from torch_bridge._per_sample import loop


def scale_our_gradient(monkeypatch, weight, factor):
    """Multiplies a linear layer's vectorised gradient by `factor()`."""

    def wrong(self, left, right, add=Gradients.add_product):
        add(self, left * factor() if self.parameter is weight else left, right)

    monkeypatch.setattr(Gradients, "add_product", wrong)


def spoil_the_loop(monkeypatch, ending=""):
    """Spoils the gradients of the parameters whose names have this ending."""

    def wrong(*arguments, run=loop.run):
        losses, found, aux = run(*arguments)
        for name, x in found.items():
            if name.endswith(ending):
                x.dense = [piece + piece.roll(1, 1) for piece in x.dense]
        return losses, found, aux

    monkeypatch.setattr(loop, "run", wrong)
