"""Settings that our data loaders copy from the user's loader."""

from typing import Any

import torch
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


class AnyDefaultDeviceLoader(data.DataLoader[Any]):
    """Works under `torch.set_default_device`, which breaks torch's draw of the workers' seed."""

    def __iter__(self) -> Any:
        device = torch.device("cpu") if self.generator is None else self.generator.device
        if torch.get_default_device().type == device.type:
            return super().__iter__()
        with device:
            return super().__iter__()


def settings_of(loader: data.DataLoader[Any], **changes: Any) -> dict[str, Any]:
    """Returns a loader's arguments, other than its data set and its sampling."""
    return {name: getattr(loader, name) for name in _KEPT_SETTINGS} | changes
