"""Rules for reading a value into Python, and for shapes that depend on data.

vmap refuses both, because the examples could differ. If they agree, it is exact to continue. If
they do not, the microbatch is aborted, and each group of examples that agree is rerun by itself. A
rule takes the `Runner`, the torch function, and that function's arguments.
"""

from typing import Any

import torch

from torch_bridge._compat import functorch
from torch_bridge._per_sample.fallback import (
    DATA_DEPENDENT_BRANCH,
    READ_INTO_PYTHON,
    runs_users_code,
)
from torch_bridge._per_sample.vmap.ragged import Ragged, Runner


@runs_users_code
def truth(runner: Runner, func: Any, x: torch.Tensor) -> Any:
    return func(runner.vote.common_value(x.bool(), x, DATA_DEPENDENT_BRANCH))


@runs_users_code
def python_value(runner: Runner, func: Any, x: torch.Tensor) -> Any:
    return func(runner.vote.common_value(x, x, READ_INTO_PYTHON))


@runs_users_code
def nonzero(runner: Runner, func: Any, input: torch.Tensor, as_tuple: bool = False) -> Any:
    """Synchronises with a GPU only twice, however many examples there are."""
    if not input.ndim:
        return NotImplemented
    vote = runner.vote
    vote.require_not_random([input])
    examples = vote.layers.of_all_examples(input)
    lengths = examples.bool().reshape(vote.count, input.numel()).sum(1).tolist()
    indices = examples.nonzero()[:, 1:]
    if len(set(lengths)) > 1:
        result: torch.Tensor = Ragged(runner, indices.split(lengths))
    else:
        result = functorch.wrap_innermost(indices.reshape(vote.count, lengths[0], input.ndim))
    return result.unbind(1) if as_tuple else result
