"""What a data loader keeps when its sampling is replaced."""

from typing import Any

from torch.utils import data

_KEPT_SETTINGS = (
    "collate_fn",
    "num_workers",
    "pin_memory",
    "timeout",
    "worker_init_fn",
    "multiprocessing_context",
    "generator",
    "prefetch_factor",
    "persistent_workers",
)


def settings_of(loader: data.DataLoader[Any], **changes: Any) -> dict[str, Any]:
    """Returns a loader's arguments, other than its data set and its sampling."""
    return {name: getattr(loader, name) for name in _KEPT_SETTINGS} | changes
