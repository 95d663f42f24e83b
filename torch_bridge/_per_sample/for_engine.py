"""All that the privacy engine uses of the per-sample code."""

from torch_bridge._per_sample.api import Bounds, ClippedBatch, Tensors, clip_and_sum
from torch_bridge._per_sample.batch.example_axis import ExampleAxis
from torch_bridge._per_sample.batch.nests import opened
from torch_bridge._per_sample.guards.verification import verify_if_affordable
from torch_bridge._per_sample.guards.watch import operands_of
from torch_bridge._per_sample.objective import LossFn, check_model

__all__ = [
    "Bounds",
    "ClippedBatch",
    "ExampleAxis",
    "LossFn",
    "Tensors",
    "check_model",
    "clip_and_sum",
    "opened",
    "operands_of",
    "verify_if_affordable",
]
