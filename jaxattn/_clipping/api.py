"""The public functions `factored_grads` and `clipped_grad_sum`."""

from collections.abc import Callable
from typing import Any, Literal, NamedTuple, overload

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from jaxattn._clipping import program
from jaxattn._clipping.factored import FactoredGrads
from jaxattn._clipping.factors.grouping import Grouping
from jaxattn._clipping.factors.stacking import Shared
from jaxattn._clipping.inputs import arguments
from jaxattn._clipping.inputs.objective import Objective
from jaxattn._core.clipping import check_microbatch_size
from jaxattn._core.clipping_rules import Rule
from jaxattn._core.varying import vary, varying_axes


class ClippedGradSum(NamedTuple):
    """The sum of the clipped gradients, and each example's unclipped gradient norm and loss."""

    grads: Any
    norms: jax.Array
    losses: jax.Array


def factored_grads(
    loss_fn: Callable[..., Any],
    params: Any,
    batch: Any,
    has_aux: bool = False,
    *,
    key: jax.Array | None = None,
    wrt: Any = None,
) -> FactoredGrads:
    """Every example's gradient from one backward pass, as factors where those are smaller.

    The result gives their norms, inner products, random projections and weighted sums. There are no
    microbatches, so call it on parts of a large batch. An eager call traces the loss every time.

    On a mesh, shard the batch along its first axis, which the loss's own annotations must leave
    whole. Inside `shard_map` the result holds the device's own examples, and a loss that
    communicates over the mapped axes is refused.

    Args:
        loss_fn: `loss_fn(params, batch)` is a scalar. It gets a batch of one example.
        params: A pytree, or an Equinox or NNX module. Its floating-point leaves are trained, except
            an Equinox module's Python floats, an NNX module's variables other than `Param`, and
            the `BatchStat` of an `nnx.State`. What the loss writes into it is dropped.
        batch: A pytree of arrays that share a leading example axis, which may be empty. It may
            also hold lists with one item for each example, and single numbers and strings, which
            all examples share. Those must not depend on the examples, so a count of the batch's
            tokens is not allowed.
        has_aux: If true, `loss_fn` returns `(loss, aux)`, where `aux` is a pytree of arrays.
        key: If given, `loss_fn` gets a third argument: `jax.random.split(key, examples)[i]` for
            example `i`. Inside `shard_map` a replicated key is split over all devices' examples;
            with `check_vma=False`, give each device its own.
        wrt: What to train, if not all. For NNX, a filter such as `nnx.LoRAParam`, or an
            `nnx.DiffState`. Otherwise a filter spec as `eqx.partition` takes: a tree like
            `params`, or a prefix of it, of bools or of functions of a leaf.
    """
    objective = Objective(loss_fn, params, batch, key, has_aux, wrt)
    traced = objective.trace()
    (losses, *leaves), shared = program.factors(traced)
    aux, forms = traced.gradient.aux.unflatten(leaves), shared.tree()
    held = Shared.of(list(forms.values()))
    return FactoredGrads(losses, aux, held, tuple(forms), objective.skeleton, traced.placement)


@overload
def clipped_grad_sum(
    loss_fn: Callable[..., Any],
    params: Any,
    batch: Any,
    *,
    max_grad_norm: Any,
    clipping: Rule = "flat",
    has_aux: Literal[False] = False,
    key: jax.Array | None = None,
    wrt: Any = None,
    is_padding: ArrayLike | None = None,
    microbatch_size: int | None = None,
) -> ClippedGradSum: ...
@overload
def clipped_grad_sum(
    loss_fn: Callable[..., Any],
    params: Any,
    batch: Any,
    *,
    max_grad_norm: Any,
    clipping: Rule = "flat",
    has_aux: Literal[True],
    key: jax.Array | None = None,
    wrt: Any = None,
    is_padding: ArrayLike | None = None,
    microbatch_size: int | None = None,
) -> tuple[ClippedGradSum, Any]: ...
def clipped_grad_sum(
    loss_fn: Callable[..., Any],
    params: Any,
    batch: Any,
    *,
    max_grad_norm: Any,
    clipping: Rule = "flat",
    has_aux: bool = False,
    key: jax.Array | None = None,
    wrt: Any = None,
    is_padding: ArrayLike | None = None,
    microbatch_size: int | None = None,
) -> ClippedGradSum | tuple[ClippedGradSum, Any]:
    """The sum of the examples' clipped gradients, for DP-SGD. It adds no noise.

    An example whose gradient is not finite adds zero, and its norm is not finite. Inside
    `shard_map` the sum is over the device's own examples. The arguments that are not listed here
    are those of `factored_grads`.

    Args:
        max_grad_norm: The clip norm C, above 0. It may be traced, and then gives NaN if it is
            not above 0.
        clipping: "flat" adds `g * min(1, C / |g|)`, and "automatic" `g * C / (|g| + 0.01)`.
            "per_layer" clips parts of the gradient each to its own bound. `max_grad_norm` is then
            a list with a bound for each trained leaf, or a prefix tree of `params` with a bound for
            each subtree. Or it is a dict from dotted prefixes of the leaves' paths to bounds, where
            the longest prefix wins and "" covers the rest. Or it is a number C, and each of the n
            trained leaves gets `C / sqrt(n)`. An example adds at most the L2 norm of the bounds.
            Weights that are stacked for `scan` are one leaf.
        is_padding: `bool[examples]`. The examples that it marks add nothing, whatever they hold,
            and their norms, losses and `aux` are zero.
        microbatch_size: At most this many examples are in memory at once, over all devices, but
            at least one on each. It changes only the rounding.

    Returns:
        `grads`, like `params`, in float32 or better and with None for what is not trained; `norms`,
        `[examples]`, of the whole gradient before clipping; and `losses`, `[examples]`. With
        `has_aux`, a pair of that and `aux`, each leaf of which is stacked on a new first axis.
        Adding noise to `grads` does not make the norms, the losses or `aux` private.
    """
    objective = Objective(loss_fn, params, batch, key, has_aux, wrt)
    policy = arguments.clipping(clipping, max_grad_norm, params, objective.skeleton)
    grouping = Grouping(tuple(policy.groups.values()), len(policy.bounds))
    options = program.Options(policy.rule, grouping, check_microbatch_size(microbatch_size))
    others = arguments.is_real(is_padding, objective.batch.size), jnp.asarray(policy.bounds, float)
    traced = objective.trace(*others)
    others = vary(others, varying_axes(traced.examples))
    sums, (norms, losses, *aux) = program.clipped_sum(traced, options, *others)
    result = ClippedGradSum(objective.skeleton.fill(sums), norms, losses)
    return (result, traced.gradient.aux.unflatten(aux)) if has_aux else result
