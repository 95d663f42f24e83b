"""All that the privacy engine uses of the per-sample code."""

from torch_bridge._per_sample.api import Bounds, ClippedBatch, Tensors, clip_and_sum
from torch_bridge._per_sample.batch.example_axis import ExampleAxis
from torch_bridge._per_sample.batch.nests import opened
from torch_bridge._per_sample.batch_of_one.ordinary import attempt
from torch_bridge._per_sample.compiled_loss import compile as compile_loss
from torch_bridge._per_sample.fallback import is_out_of_memory
from torch_bridge._per_sample.guards.loss_mode import operands_of
from torch_bridge._per_sample.guards.state import ModelState
from torch_bridge._per_sample.notices import outside_torch_compile
from torch_bridge._per_sample.objective import LossFn, check_model
from torch_bridge._per_sample.verify.comparison import RefusalError
from torch_bridge._per_sample.verify.same_gradient import SameGradient
from torch_bridge._per_sample.verify.verification import check_batch

__all__ = [
    "Bounds",
    "ClippedBatch",
    "ExampleAxis",
    "LossFn",
    "ModelState",
    "RefusalError",
    "SameGradient",
    "Tensors",
    "attempt",
    "check_batch",
    "check_model",
    "clip_and_sum",
    "compile_loss",
    "is_out_of_memory",
    "opened",
    "operands_of",
    "outside_torch_compile",
]
