"""What a mechanism must remember across a resume. All of it may be published."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from jaxattn._core.options import check_positive


class Segment(NamedTuple):
    """Consecutive steps whose BandMF noise is correlated. Segments compose like separate runs."""

    fingerprint: str  # A hash of the secret and the settings. If it changes, a new segment begins.
    first_step: int
    first_turn: int


class MechanismState(NamedTuple):
    adaptive_bound: float | None = None
    loss_scale: float | None = None
    by_group: bool | None = None  # Whether the steps so far protect groups. None if unknown.
    segment: Segment | None = None
    has_skipped: bool = False  # Whether the training loop has skipped the step of some batch.

    def as_plain_values(self) -> dict[str, Any]:
        """Returns only the fields that are in use, so plain DP-SGD has none."""
        fields = self._replace(segment=None)._asdict()
        fields["segment"] = self.segment and self.segment._asdict()
        return {name: x for name, x in fields.items() if x}


def parse_mechanism_state(saved: Any, has_steps: bool) -> MechanismState:
    """Reads what `as_plain_values` wrote. Anything else raises a TypeError or a ValueError."""
    if not isinstance(saved, Mapping):
        raise TypeError(f"expected a mapping, got {saved!r}")
    state = MechanismState(**saved)
    for name in ("adaptive_bound", "loss_scale"):
        if name in saved:
            check_positive(name, saved[name])
    segment = Segment(**saved["segment"]) if "segment" in saved else None
    if segment and not all(type(count) is int and count >= 0 for count in segment[1:]):
        raise ValueError(f"expected counts, got {segment}")
    return state._replace(by_group=bool(state.by_group) if has_steps else None, segment=segment)
