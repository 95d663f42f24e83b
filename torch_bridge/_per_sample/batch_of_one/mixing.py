"""Detects a loss that compares a batch's examples with each other, such as a contrastive loss.

Such a loss, or one of its terms, is zero on each example alone but not on several together. A sum
or a weighted mean of per-example losses never is, so ignored labels, a satisfied hinge and a mean
over tokens raise no false alarm. A loss that only changes its meaning on one example, such as a
Dice score over the batch, is not detected.
"""

import collections
import math
from collections.abc import Callable, Iterable
from typing import Any

import torch

from torch_bridge._compat import graph
from torch_bridge._per_sample.batch.examples import Examples
from torch_bridge._per_sample.batch_of_one import ordinary
from torch_bridge._per_sample.batch_of_one.probes import NoDropout, RoundingNoise
from torch_bridge._per_sample.batch_of_one.random_state import REPEATS, RandomState
from torch_bridge._per_sample.objective import Objective

MOST_EXAMPLES = 128  # How many examples are searched for one that has a gradient.
_FEW = 4  # The size of a small test batch, and the most elements that a loss term may have.
_SUSPICIOUS_NORM = 1e-4  # Smaller norms only trigger the test; they do not decide it.

_KINDS = "as a Cox loss, in-batch negatives and statistics over the batch do"
_CURE = (
    "Put everything that one term needs into a single example, such as a pair with its own "
    "negatives, or compare with public data"
)
NO_GRADIENT = (
    "the loss has a gradient on several examples together, but each example's own is zero or not "
    f"finite. It compares the examples of a batch with each other, {_KINDS}, and loss_fn is given "
    f"one example at a time, so a private step would be noise alone. {_CURE}. If the loss should "
    "compare nothing, look for shapes such as [n, 1] and [n] that broadcast by accident. "
    "To train anyway, pass verify=False to make_private"
)


def describe_term(line: str) -> str:
    return (
        f"the term of the loss at {line} is zero for each example alone, but not for several "
        f"together. It compares the examples of a batch with each other, {_KINDS}, and loss_fn is "
        f"given one example at a time, so that term trains nothing. {_CURE}"
    )


def are_negligible(norms: Iterable[float]) -> bool:
    """Whether every norm is tiny or not finite."""
    return not any(_SUSPICIOUS_NORM < x < math.inf for x in norms)


def has_gradient_only_together(
    objective: Objective, examples: Examples, microbatch_size: int | None
) -> bool | None:
    """Whether no example has a gradient alone, though some have one together.

    Returns None if the loss cannot be run on several examples.
    """
    rows = list(range(min(examples.count, MOST_EXAMPLES)))
    size = max(_FEW, microbatch_size or len(rows))
    # Events and matching pairs can be rare, so the first few examples may not be enough.
    groups = [rows[:_FEW], *(rows[i : i + size] for i in rows[::size] if len(rows) > _FEW)]

    def alone(row: int, dtype: torch.dtype) -> float:
        # Rounding noise exposes a gradient that is zero only because it was rounded to zero.
        norm = ordinary.gradient_norm(objective, examples, [row], RoundingNoise(dtype))
        if math.isfinite(norm):
            return norm
        # In float16 it may only have overflowed, where a mean over the batch did not.
        return ordinary.gradient_norm(objective, examples, [row], RoundingNoise(dtype), 0.5 / size)

    def test() -> bool:
        if len(rows) == 1:  # Two copies of an example are too alike to have a gradient.
            is_flat = are_negligible(
                [ordinary.gradient_norm(objective, examples, [0], NoDropout())]
            )
            return is_flat and vanishing_term(objective, examples) is not None
        for group in groups:
            together = ordinary.gradient_norm(objective, examples, group, mode := NoDropout())
            if 0 < together < math.inf:
                dtype = mode.narrowest_dtype()
                least = together * min(_rounding(dtype), 0.5 / len(group))
                return not any(least < alone(row, dtype) < math.inf for row in rows)
        return False

    with ordinary.attempt():
        return _holds_repeatedly(objective, test)
    return None


def vanishing_term(objective: Objective, examples: Examples) -> str | None:
    """Returns the line of a term that is zero for each example, but not for them together."""
    rows = list(range(min(examples.count, _FEW)))
    lines: list[str] = []

    def test() -> bool:
        together = _Terms.of(objective, examples, rows if len(rows) > 1 else rows * 2)
        rounding = _rounding(together.narrowest_dtype())
        sizes = {place: x for place, x in together.sizes.items() if rounding < x < math.inf}
        for row in rows:
            alone = _Terms.of(objective, examples, [row]).sizes
            sizes = {p: x for p, x in sizes.items() if alone.get(p, math.inf) <= rounding * x}
        lines[:] = [together.lines[place] for place in sizes]
        return bool(lines)

    with ordinary.attempt():
        if _holds_repeatedly(objective, test):
            return lines[0]
    return None


def _holds_repeatedly(objective: Objective, test: Callable[[], bool]) -> bool:
    """Runs `test`. If the loss draws random numbers, it must hold `REPEATS` times in a row."""
    state = RandomState(objective)
    return test() and (not state.was_used() or all(test() for _ in range(REPEATS - 1)))


def _rounding(dtype: torch.dtype) -> float:
    """The relative size below which a result may be rounding error, or a logarithm's epsilon."""
    return max(1e-3, 4 * torch.finfo(dtype).eps)


class _Terms(NoDropout):
    """Records the intermediate results with few elements, which are likely terms of the loss.

    Attributes:
        sizes: Their largest absolute values, by the place in the user's code.
        lines: The file and line of each place.
    """

    def __init__(self) -> None:
        super().__init__()
        self._results = list[tuple[Any, Any, torch.Tensor]]()
        self.sizes, self.lines = collections.defaultdict[Any, float](float), dict[Any, str]()

    @classmethod
    def of(cls, objective: Objective, examples: Examples, rows: list[int]) -> "_Terms":
        terms = cls()
        ordinary.value(objective, examples, rows, terms, terms._keep_terms_of)
        return terms

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = super().__torch_function__(func, types, args, kwargs)
        if type(result) is torch.Tensor and result.grad_fn and 0 < result.numel() <= _FEW:
            frames = ordinary.users_frames()
            place = (func, *((x.f_code, x.f_lasti) for x in frames))
            self.lines[place] = ordinary.line_of(frames[0])
            self._results.append((place, result.grad_fn, result.detach().abs().max()))
        return result

    def _keep_terms_of(self, loss: torch.Tensor) -> None:
        """Fills `sizes` from the recorded results on which `loss` depends."""
        nodes = graph.nodes_up_to(loss.grad_fn)  # This leaves out metrics, which the loss ignores.
        for place, node, size in self._results:
            if node in nodes:
                self.sizes[place] = max(self.sizes[place], size.nan_to_num(math.inf).item())
        self._results.clear()
