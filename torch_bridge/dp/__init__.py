"""DP-SGD with Opacus' accountants, on gradients from `clipped_grad_sum`."""

# ruff: noqa: E402
import importlib
from typing import Any

from jaxattn._core.optional import require_installed

require_installed("opacus", cause="torch_bridge.dp needs Opacus", extra="opacus")

from jaxattn._core.moved import keep_importable
from jaxattn._mechanisms.band_mf import BandMF
from torch_bridge.dp._engine import PrivacyEngine
from torch_bridge.dp._trainer.arguments import PrivacyArguments

__all__ = ["BandMF", "PrivacyArguments", "PrivacyEngine"]

keep_importable(  # For pickled engines, data loaders and arguments.
    __name__,
    {
        "_accelerate": ("_integrations.loader", "_SplitBatches _Unprepared"),
        "_band_mf": ("jaxattn._mechanisms.band_mf", "BandMF"),
        "_collate": ("_sampling.collate", "Collate _with_sparse_rows"),
        "_ledger": ("_accounting.ledger", "Ledger"),
        "_loader": ("_integrations.loader", "PoissonLoader Position _PoissonSampler"),
        "_mechanism_state": ("jaxattn._accounting.mechanism_state", "MechanismState Segment"),
        "_sampler": ("_sampling.sampler", "Batch Pass PoissonSampler Position"),
    },
)


def __getattr__(name: str) -> Any:
    if name not in ("PrivateTrainer", "PrivateTrainerMixin"):  # They import transformers.
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    cause = f"{name} needs transformers and Accelerate"
    require_installed("transformers", "accelerate", cause=cause, extra="trainer")
    return getattr(importlib.import_module("torch_bridge.dp._trainer.mixin"), name)
