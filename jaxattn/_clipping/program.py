"""The computation over a whole batch, built from the jaxpr of one example's loss and gradient."""

import dataclasses
import functools
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from jaxattn._clipping.factors import clip, gradients
from jaxattn._clipping.factors.grouping import Grouping
from jaxattn._clipping.factors.products import sum_dtype
from jaxattn._clipping.factors.rules import Rule
from jaxattn._clipping.factors.stacking import Shared
from jaxattn._clipping.inputs.microbatches import Microbatches
from jaxattn._clipping.inputs.objective import Arrays, Traced
from jaxattn._clipping.inputs.placement import Placement
from jaxattn._clipping.jaxpr import tape, uses
from jaxattn._clipping.jaxpr.forms import from_forms
from jaxattn._clipping.jaxpr.nodes import Node
from jaxattn._clipping.jaxpr.operands import Operand
from jaxattn._clipping.jaxpr.tracing import Gradient, is_concrete
from jaxattn._core.varying import vary, varying_axes
from jaxattn._head.softmax import is_head, map_tokens

# The sums for the parameters; and for the examples the norms, the losses and the leaves of `aux`.
Results = tuple[Arrays, Arrays]


class Options(NamedTuple):
    """How to clip."""

    rule: Rule
    grouping: Grouping
    microbatch_size: int | None


def factors(traced: Traced) -> tuple[Arrays, Shared]:
    """The losses and the leaves of `aux`; and the non-zero gradients' forms, by parameter."""
    return _call(_Program.factors, traced, None)


def clipped_sum(traced: Traced, options: Options, is_real: jax.Array, bounds: jax.Array) -> Results:
    return _call(_Program.clipped_sum, traced, options, is_real, bounds)


@dataclasses.dataclass(frozen=True)
class _Program:
    """Runs one example's gradient over a batch. Programs that compare equal share an executable."""

    gradient: Gradient = dataclasses.field(compare=False)
    placement: Placement
    options: Any
    identity: Hashable = None  # The gradient's fingerprint, which is compared in its place.

    def factors(self, consts: Arrays, params: Arrays, examples: Arrays) -> tuple[Arrays, Shared]:
        if not len(examples[0]):
            return self._no_results(examples[0]), Shared.of({})
        with self.placement.context():
            return self._factoring([*consts, *params], examples)([*consts, *params], examples)

    def clipped_sum(
        self,
        consts: Arrays,
        params: Arrays,
        examples: Arrays,
        is_real: jax.Array,
        bounds: jax.Array,
    ) -> Results:
        if not len(is_real):
            sums = [jnp.zeros_like(x, sum_dtype(x)) for x in params]
            return sums, [is_real.astype(sum_dtype(params)), *self._no_results(is_real)]
        placement, shared = self.placement, [*consts, *params]
        factor = self._factoring(shared, examples)
        by_example = [placement.batch_spec()] * (1 + len(self.gradient.results))
        out_specs = [jax.typeof(x).sharding.spec for x in params], by_example

        def run(shared: Arrays, examples: Arrays, is_real: jax.Array, bounds: jax.Array) -> Results:
            zeros = [jnp.zeros(x.shape, sum_dtype(x)) for x in params]
            zeros = vary(zeros, varying_axes(is_real))

            def step(examples: Arrays, is_real: jax.Array, totals: Arrays | None = None) -> Results:
                results, forms = factor(shared, examples)
                sums, norms = self._clip(forms.tree(), is_real, bounds, zeros, totals)
                return sums, [norms, *(gradients.keep(x, 0, is_real) for x in results)]

            size = len(is_real)
            plan = Microbatches.of(size, placement.shards(size), self.options.microbatch_size)
            if plan.steps == 1:
                return step(examples, is_real)
            return _scan_microbatches(step, plan, zeros, examples, is_real)

        with placement.context():
            return placement.automatic(run, out_specs)(shared, examples, is_real, bounds)

    def _factoring(self, shared: Arrays, examples: Arrays) -> Callable[..., tuple[Arrays, Shared]]:
        """Returns the backward pass that gives the factors, for arguments sharded like these."""
        placement = self.placement
        in_specs = [*map(placement.shared_spec, shared)], [*map(placement.batch_spec, examples)]
        return placement.explicit(self._examples, in_specs)

    def _examples(self, shared: Arrays, examples: Arrays) -> tuple[Arrays, Shared]:
        def mapped(may_loop: bool) -> tuple[Arrays, Shared, Shared]:
            run = functools.partial(self._example, shared, may_loop=may_loop)
            return jax.vmap(run, out_axes=(0, 0, None))(examples)

        try:
            results, own, heads = mapped(may_loop=False)
        except Exception:  # If no batching rule was missing, this raises the error again.
            results, own, heads = mapped(may_loop=True)
        forms = jax.tree.map(
            lambda x, head: head or x,
            _with_example_axes(own.tree()),
            heads.tree(),
            is_leaf=lambda x: x is None,
        )
        return results, Shared.of(forms)

    def _example(
        self, shared: Arrays, example: Arrays, may_loop: bool
    ) -> tuple[Arrays, Shared, Shared]:
        """Returns one example's results, its gradients' forms, and the `Head`s within those.

        All examples share the heads, so they are returned separately, and `vmap` does not map them.
        """
        inputs = [*(Node(x, is_shared=True) for x in shared), *map(Node, example)]
        # This also writes out every gradient in full. Where we take factors, that is dead code.
        nodes = tape.record(self.gradient.jaxpr, inputs, may_loop)
        count = len(self.gradient.results)
        loss, *aux = (jnp.asarray(node.value) for node in nodes[:count])
        forms = enumerate(map(uses.cheapest_form, nodes[count:]))
        used = {index: form for index, form in forms if form is not None}
        own = jax.tree.map(lambda x: None if is_head(x) else x, used, is_leaf=is_head)
        heads = map_tokens(lambda _: None, used)
        # The barrier keeps XLA from computing a factor twice, with different rounding in the norm
        # and in the sum.
        own, heads = (lax.optimization_barrier(Shared.of(x)) for x in (own, heads))
        return [loss.astype(sum_dtype(loss)), *aux], own, heads

    def _no_results(self, like: jax.Array) -> Arrays:
        loss, *aux = self.gradient.results
        types = [((), sum_dtype(loss)), *((x.shape, x.dtype) for x in aux)]
        empty = [jnp.zeros((0, *shape), dtype) for shape, dtype in types]
        return vary(empty, varying_axes(like))

    def _clip(
        self,
        forms: dict[int, uses.Form],
        is_real: jax.Array,
        bounds: jax.Array,
        zeros: Arrays,
        totals: Arrays | None,
    ) -> tuple[Arrays, jax.Array]:
        sums, norms = list(totals or zeros), jnp.zeros_like(is_real)
        if forms:
            clipped, norms = clip.clip_and_sum(
                from_forms(list(forms.values())),
                is_real,
                bounds.astype(sum_dtype([forms, zeros])),
                self.options.rule,
                self.options.grouping.select(list(forms)),
                totals and [totals[index] for index in forms],
            )
            for index, total in zip(forms, clipped, strict=True):
                sums[index] = total.astype(zeros[index].dtype)
        return sums, norms.astype(sum_dtype(zeros))


def _call(method: Callable[..., Any], traced: Traced, options: Options | None, *others: Any) -> Any:
    """Runs a method of `_Program` under `jit`. Eager calls reuse an equal program's executable."""
    program = _Program(traced.gradient, traced.placement, options)
    arguments = traced.consts, traced.weights, traced.examples, *others
    if not is_concrete(arguments):
        return jax.jit(functools.partial(method, program))(*arguments)
    program = dataclasses.replace(program, identity=traced.gradient.fingerprint)
    return _compiled(method, program)(*arguments)


@functools.lru_cache(maxsize=32)
def _compiled(method: Callable[..., Any], program: _Program) -> Callable[..., Any]:
    return jax.jit(functools.partial(method, program))


def _with_example_axes(forms: Any) -> Any:
    """`vmap` put every example axis first. Moving one back undoes that, and copies nothing."""
    moved: dict[tuple[int, int], jax.Array] = {}

    def move(x: Operand | gradients.Dense) -> Any:
        if (key := (id(x.value), x.example_axis)) not in moved:
            moved[key] = jnp.moveaxis(x.value, 0, x.example_axis)
        return dataclasses.replace(x, value=moved[key])

    return jax.tree.map(move, forms, is_leaf=lambda x: isinstance(x, Operand | gradients.Dense))


def _scan_microbatches(
    step: Callable[[Arrays, jax.Array, Arrays | None], Results],
    plan: Microbatches,
    zeros: Arrays,
    examples: Arrays,
    is_real: jax.Array,
) -> Results:
    split = [plan.split(x) for x in examples], plan.split(is_real, fill=False)

    def add(totals: Arrays, index: jax.Array) -> Results:
        examples, is_real = jax.tree.map(lambda x: plan.take(x, index), split)
        if plan.width == 1:  # This size suggests that memory is tight, so add in place.
            return step(examples, is_real, totals)
        sums, results = step(examples, is_real, None)
        return list(map(jnp.add, totals, sums)), results

    totals, per_step = lax.scan(add, zeros, jnp.arange(plan.steps))
    return totals, [plan.join(x) for x in per_step]
