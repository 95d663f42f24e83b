"""The public functions for per-sample gradients and their clipped sum."""

from collections.abc import Mapping, Sequence
from typing import Any, Literal, NamedTuple, overload

import torch

from jaxattn._core.clipping_rules import Rule, check_clipping
from torch_bridge._compat.dynamo import is_compiling_the_caller
from torch_bridge._factors.clipping import ClippingAccumulator, Sink
from torch_bridge._factors.factored import Parameters
from torch_bridge._factors.factored_grads import FactoredGrads
from torch_bridge._factors.gradients import Gradients
from torch_bridge._factors.group_sums import GroupSums
from torch_bridge._factors.precision import in_full_precision
from torch_bridge._factors.rules import ClippingRule
from torch_bridge._per_sample.batch.auxiliary import Aux, join_aux
from torch_bridge._per_sample.batch.examples import Examples, Rows, indices_of
from torch_bridge._per_sample.batch_of_one import zero_norms
from torch_bridge._per_sample.driver import BatchDriver
from torch_bridge._per_sample.notices import outside_torch_compile
from torch_bridge._per_sample.objective import LossFn, Objective

Tensors = dict[str, torch.Tensor]
Bounds = float | Sequence[float] | Mapping[str, Any] | torch.Tensor


class ClippedSum(NamedTuple):
    """What `clipped_grad_sum` returns."""

    grads: Tensors
    norms: torch.Tensor
    losses: torch.Tensor


class ClippedBatch(NamedTuple):
    """A `ClippedSum`, with the aux and the sensitivity that the privacy engine also needs."""

    grads: Tensors
    norms: torch.Tensor
    losses: torch.Tensor
    aux: Any
    sensitivity: float


def per_sample_grads(
    loss_fn: LossFn, model: torch.nn.Module, batch: Any, *, microbatch_size: int | None = None
) -> Tensors:
    """Returns `{name: [examples, *shape]}` for every trainable parameter of `model`.

    Args:
        loss_fn: `loss_fn(model, batch)`, the ordinary scalar loss. It sees a batch of one example.
            Dropout is independent for each example.
        model: It is left as it was; no `.grad` is set.
        batch: Dense or sparse tensors, nested in dicts, lists or tuples, that share a leading
            example axis.
        microbatch_size: How many examples to run at once, to bound the activations' memory.
    """
    if is_compiling_the_caller():
        options = {"microbatch_size": microbatch_size}
        return outside_torch_compile(model, per_sample_grads, loss_fn, model, batch, **options)
    objective, examples = Objective(loss_fn, model), Examples(batch)
    grads: Tensors = {}

    def store(rows: Rows, losses: torch.Tensor, gradients: dict[str, Gradients], _: Aux) -> None:
        for name, p in objective.parameters.items():
            part = gradients.pop(name).formed().to(p.dtype)
            if len(part) == examples.count:
                grads[name] = part
                continue
            if name not in grads:
                grads[name] = p.new_empty((examples.count, *p.shape))
            grads[name][rows] = part

    driver = BatchDriver(objective, examples, microbatch_size, in_pieces=False)
    driver.visit(store)
    driver.warn("per_sample_grads")
    if not examples.count:
        return {name: p.new_zeros((0, *p.shape)) for name, p in objective.parameters.items()}
    return _unshared(grads)


def factored_grads(
    loss_fn: LossFn,
    model: torch.nn.Module,
    batch: Any,
    has_aux: bool = False,
    *,
    microbatch_size: int | None = None,
) -> FactoredGrads:
    """Runs one backward pass, and returns the examples' gradients without forming them.

    The result gives their norms, dot products, Gram matrix, random projections and weighted sums.
    With `has_aux`, `loss_fn` returns `(loss, aux)`, and the result's `aux` holds those of all
    examples. The other arguments are those of `per_sample_grads`.
    """
    if is_compiling_the_caller():
        options = {"has_aux": has_aux, "microbatch_size": microbatch_size}
        return outside_torch_compile(model, factored_grads, loss_fn, model, batch, **options)
    objective, examples = Objective(loss_fn, model, has_aux=has_aux), Examples(batch)
    parameters = Parameters.of(objective.parameters)
    losses = torch.zeros(examples.count, dtype=parameters.norm_dtype, device=parameters.device)
    microbatches, auxes = [], []

    def keep(
        rows: Rows, part_losses: torch.Tensor, gradients: dict[str, Gradients], aux: Aux
    ) -> None:
        losses[rows] = part_losses.to(losses)
        microbatches.append((indices_of(rows), gradients))
        auxes.append((rows, aux))

    driver = BatchDriver(objective, examples, microbatch_size, in_pieces=True)
    driver.visit(keep)
    driver.warn("factored_grads")
    return FactoredGrads(microbatches, parameters, losses, join_aux(auxes))


@overload
def clipped_grad_sum(
    loss_fn: LossFn,
    model: torch.nn.Module,
    batch: Any,
    *,
    max_grad_norm: Bounds,
    microbatch_size: int | None = None,
    has_aux: Literal[False] = False,
    clipping: Rule = "flat",
) -> ClippedSum: ...


@overload
def clipped_grad_sum(
    loss_fn: LossFn,
    model: torch.nn.Module,
    batch: Any,
    *,
    max_grad_norm: Bounds,
    microbatch_size: int | None = None,
    has_aux: Literal[True],
    clipping: Rule = "flat",
) -> tuple[ClippedSum, Any]: ...


def clipped_grad_sum(
    loss_fn: LossFn,
    model: torch.nn.Module,
    batch: Any,
    *,
    max_grad_norm: Bounds,
    microbatch_size: int | None = None,
    has_aux: bool = False,
    clipping: Rule = "flat",
) -> ClippedSum | tuple[ClippedSum, Any]:
    """Sums the examples' gradients, each scaled so that its norm is at most `max_grad_norm`.

    It adds no noise. The other arguments are those of `per_sample_grads`.

    Args:
        max_grad_norm: The bound C. With "per_layer", a list of one bound per trainable parameter,
            a mapping from name prefixes to bounds, or one total bound that is split evenly.
        has_aux: Whether `loss_fn` returns `(loss, aux)`. The result is then `(ClippedSum, aux)`,
            with each leaf of `aux` stacked on a new first axis.
        clipping: "flat" adds `g * min(1, C / |g|)`, and "automatic" adds `g * C / (|g| + 0.01)`.
            "per_layer" applies "flat" to each parameter, or each prefix, with its own bound.

    Returns:
        `grads`, keyed like the trainable parameters and in float32 or better; `norms` of the whole
        gradients before clipping, `[examples]`; and `losses`, `[examples]`. An example whose
        gradient is not finite adds zero, and shows in `norms`. Noise on `grads` does not make
        `norms`, `losses` or `aux` private.
    """
    if is_compiling_the_caller():
        options = {"max_grad_norm": max_grad_norm, "microbatch_size": microbatch_size}
        options |= {"has_aux": has_aux, "clipping": clipping}  # type: ignore[dict-item]
        return outside_torch_compile(model, clipped_grad_sum, loss_fn, model, batch, **options)
    objective, examples = Objective(loss_fn, model, has_aux=has_aux), Examples(batch)
    rule = ClippingRule(check_clipping(clipping, max_grad_norm, list(objective.parameters)))
    driver = BatchDriver(objective, examples, microbatch_size, in_pieces=True)
    grads, norms, losses, aux = _add_up(
        driver, ClippingAccumulator(objective.parameters, rule), examples.count
    )
    zero_norms.check_for_mixing(objective, examples, microbatch_size, norms)
    driver.warn("clipped_grad_sum")
    result = ClippedSum(grads, norms, losses)
    return (result, aux) if has_aux else result


def clip_and_sum(
    loss_fn: LossFn,
    model: torch.nn.Module,
    batch: Any,
    rule: ClippingRule,
    *,
    microbatch_size: int | None = None,
    has_aux: bool = False,
    group_sizes: Sequence[int] | None = None,
    loss_scale: float | None = None,
    sink: Sink | None = None,
) -> ClippedBatch:
    """`clipped_grad_sum`, with the further options of the privacy engine.

    Args:
        group_sizes: The lengths of runs of adjacent examples. Each run's mean gradient is clipped
            as one, and `norms` has an entry for each run.
        loss_scale: The factor by which `loss_fn` has multiplied the loss. The rule sees, and the
            result holds, the gradients without it. `losses` keep it. A norm is then finite
            unless its example was left out, so the caller can tell which to run again.
        sink: Takes the sums of each microbatch, in place of the result's `grads`.
    """
    objective, examples = Objective(loss_fn, model, has_aux=has_aux), Examples(batch)
    if group_sizes is not None and (sum(group_sizes) != examples.count or 0 in group_sizes):
        raise ValueError(
            f"the groups must hold the batch's {examples.count} examples, got sizes {group_sizes}"
        )
    if group_sizes is not None and sink:
        raise ValueError("groups of examples cannot be clipped on a sharded model")
    driver = BatchDriver(objective, examples, microbatch_size, in_pieces=group_sizes is None)
    total = ClippingAccumulator(
        objective.parameters, rule, sink, saturates_norms=loss_scale is not None
    )
    results = _add_up(driver, total, examples.count, group_sizes, 1 / (loss_scale or 1))
    # An optimizer step may follow, so this check is worth synchronising with the GPU.
    zero_norms.check_for_mixing(objective, examples, microbatch_size, results[1], may_wait=True)
    driver.warn("clipped_grad_sum")
    return ClippedBatch(*results, rule.sensitivity)


def _add_up(
    driver: BatchDriver,
    total: ClippingAccumulator,
    count: int,
    group_sizes: Sequence[int] | None = None,
    scale: float = 1.0,
) -> tuple[Tensors, torch.Tensor, torch.Tensor, Any]:
    """Clips every microbatch into `total`, and returns the sums, norms, losses and aux."""
    parameters, device, dtype, _ = total.parameters
    sizes = group_sizes or []
    group_sums = GroupSums(parameters, sizes)
    norms, losses = (
        torch.zeros(n, dtype=dtype, device=device) for n in (len(sizes) or count, count)
    )
    auxes = []

    def add(
        rows: Rows, part_losses: torch.Tensor, gradients: dict[str, Gradients], aux: Aux
    ) -> None:
        losses[rows] = part_losses.to(losses)
        auxes.append((rows, aux))
        if not sizes:
            norms[rows] = total.add(gradients, len(part_losses), scale).to(norms)
            return
        for groups, sums in in_full_precision(lambda: group_sums.take(indices_of(rows), gradients)):
            norms[groups] = total.add(sums, len(groups), scale / sizes[groups[0]]).to(norms)

    driver.visit(add, keeps_gradients=bool(sizes))
    return total.result(), norms, losses, join_aux(auxes)


def _unshared(grads: Tensors) -> Tensors:
    """Copies each gradient that autograd left expanded, or shared between two parameters."""
    storages = set()
    for name, grad in grads.items():
        if not grad.is_contiguous() or grad.untyped_storage().data_ptr() in storages:
            grads[name] = grad.clone(memory_format=torch.contiguous_format)
        storages.add(grads[name].untyped_storage().data_ptr())
    return grads
