"""Keeps torch.compile from compiling within a loss, whose operations our modes must see."""

from collections.abc import Callable
from typing import Any

from torch._dynamo import eval_frame

from torch_bridge._cleanup import SharedOverride


def eager_while(condition: Callable[[], Any]) -> SharedOverride:
    """Returns an override under which compiled functions run eagerly wherever `condition()`."""
    return SharedOverride(
        lambda: eval_frame._stance, _write_stance, lambda x: _SometimesEager(x, condition)
    )


class _SometimesEager:
    """A stance of torch.compile that is "force_eager" under a condition, and else unchanged."""

    def __init__(self, outside: Any, condition: Callable[[], Any]) -> None:
        self.outside, self._condition = outside, condition
        self._inside = eval_frame.DynamoStance("force_eager")

    def __getattr__(self, name: str) -> Any:
        return getattr(self._inside if self._condition() else self.outside, name)


def _write_stance(stance: Any) -> None:
    # A stance that another thread has set meanwhile stays.
    if isinstance(stance, _SometimesEager) or isinstance(eval_frame._stance, _SometimesEager):
        eval_frame._stance = stance
