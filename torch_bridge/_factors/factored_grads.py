"""The object that `factored_grads` returns."""

import functools
import numbers
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, Literal, overload

import torch

from torch_bridge._cleanup import Result, with_cleanup
from torch_bridge._compat.modes import ThreadState
from torch_bridge._factors import inner_products, projection
from torch_bridge._factors.blocks import Sums, Terms
from torch_bridge._factors.concatenation import concatenated
from torch_bridge._factors.factored import GradientBlocks, ParameterGroups, Parameters
from torch_bridge._factors.gradients import Gradients, matrix_shape
from torch_bridge._factors.precision import in_full_precision

# A squared norm may lose this much to underflow, or every zero gradient would be computed again.
_NEGLIGIBLE = 1e-21

# Adds one parameter's share to a float64 total, given its terms, its name and the parameter.
_Add = Callable[[torch.Tensor, Terms, str, torch.Tensor], None]


class FactoredGrads:
    """The examples' gradients, held as the layers' inputs and output gradients.

    Its methods may be called any number of times, in any order, and also after the model has
    changed. Their results are in float32 or better. An example whose gradient is not finite spoils
    only the results that depend on it. A tied parameter counts once, with the sum of its uses.

    `dot` and `weighted_sum` each cost one matrix product per layer. An example whose terms cancel
    has its norm, inner products and projection computed again in float64. To find such examples,
    the first call of `dot`, `gram` or `project` also computes the norms.

    Attributes:
        losses: `[examples]`.
        aux: With `has_aux`, each of its leaves stacked on a new first axis. Otherwise None.
    """

    def __init__(
        self,
        microbatches: list[tuple[list[int], dict[str, Gradients]]],
        parameters: Parameters,
        losses: torch.Tensor,
        aux: Any,
    ) -> None:
        self._parameters, self._count = parameters, len(losses)
        self.losses, self.aux = losses, aux

        def gather() -> GradientBlocks:
            gradients = concatenated(microbatches) if microbatches else {}
            for name in gradients:
                gradients[name].copy_shared_factors()
            return GradientBlocks(gradients, self._count, parameters.device)

        self._factored = self._run(gather)

    def __repr__(self) -> str:
        return f"FactoredGrads(examples={self._count}, parameters={len(self._parameters.by_name)})"

    @overload
    def norms(self, per_parameter: Literal[False] = False) -> torch.Tensor: ...

    @overload
    def norms(self, per_parameter: Literal[True]) -> dict[str, torch.Tensor]: ...

    def norms(self, per_parameter: bool = False) -> torch.Tensor | dict[str, torch.Tensor]:
        """Returns each gradient's L2 norm: `[examples]`, or `{name: [examples]}`."""
        names = list(self._parameters.by_name)
        groups = {name: i for i, name in enumerate(names)} if per_parameter else None

        def compute() -> torch.Tensor:
            value, uncertain = self._squared_norms(groups)
            for i in uncertain:
                value[:, i] = 0
                for name, terms, device in self._terms([i]):
                    square = value.new_zeros((1, 1), device=device)
                    shape = matrix_shape(self._parameters.by_name[name])
                    inner_products.add_gram(square, terms, shape, exact=True)
                    value[groups[name] if groups else 0, i] += square[0, 0].to(value.device)
            return value.sqrt().to(self._parameters.norm_dtype)

        norms = self._run(compute)
        return dict(zip(names, norms, strict=True)) if per_parameter else norms[0]

    def dot(self, direction: Mapping[str, torch.Tensor]) -> torch.Tensor:
        """Returns `[examples]`: each gradient's inner product with `direction`.

        `direction` has a tensor for each trainable parameter, with its name and its shape.
        """
        _check_direction(direction, self._parameters.by_name)

        def add(total: torch.Tensor, terms: Terms, name: str, p: torch.Tensor) -> None:
            matrix = direction[name].to_dense().to(total.device).reshape(matrix_shape(p))
            inner_products.add_dot(total, terms, matrix)

        return self._linear_map(add, ())

    def gram(self) -> torch.Tensor:
        """Returns `[examples, examples]`: the inner products of the gradients with each other."""

        def compute_gram(exact: bool) -> torch.Tensor:
            def add(total: torch.Tensor, terms: Terms, _: str, p: torch.Tensor) -> None:
                inner_products.add_gram(total, terms, matrix_shape(p), exact)

            lower = self._sum_over_parameters(add, (self._count,))
            return lower.tril() + lower.tril(-1).T

        gram = compute_gram(exact=False)
        # Only their entries are replaced, so that no example changes the bits of the others'.
        if uncertain := self._uncertain:
            gram[uncertain] = rows = compute_gram(exact=True)[uncertain]
            gram[:, uncertain] = rows.T
        return gram

    def project(self, dim: int, seed: int = 0) -> torch.Tensor:
        """Returns `[examples, dim]`: a random projection that keeps inner products in expectation.

        For one `dim` and `seed` it is one linear map of the gradient, on any batch and device, so
        the results of different calls can be compared if the parameters have the same names.

        Relative to the product of two norms, an inner product's standard error is about
        `1 / sqrt(dim)`, or `sqrt(2 / dim)` for parallel gradients. Its variance can be a few times
        larger if most of the gradient lies in one low-rank matrix that is much wider than `dim`.
        """
        for name, x in {"dim": dim, "seed": seed}.items():
            if isinstance(x, bool) or not isinstance(x, numbers.Integral):
                raise TypeError(f"{name} must be an integer, got {x!r}")
        if dim < 1:
            raise ValueError(f"dim must be at least 1, got {dim}")

        def add(total: torch.Tensor, terms: Terms, name: str, p: torch.Tensor) -> None:
            projection.add_projection(total, terms, name, p, int(seed))

        return self._linear_map(add, (int(dim),))

    def weighted_sum(self, weights: torch.Tensor | Sequence[float]) -> dict[str, torch.Tensor]:
        """Returns `{name: tensor}`: the sum of the gradients, each multiplied by its weight.

        An example with a weight of zero adds nothing, even if its gradient is not finite.
        """
        scales = torch.as_tensor(weights, dtype=torch.float64, device=self._parameters.device)
        if scales.shape != (self._count,):
            raise ValueError(
                f"weights must have shape ({self._count},), one for each example, "
                f"got {tuple(scales.shape)}"
            )

        def compute() -> Sums:
            kept, sums = scales.nonzero()[:, 0].tolist(), Sums()
            blocks = self._factored.blocks if kept else []
            by_block = self._factored.weights_by_block(blocks, scales[kept])
            for block, block_weights in zip(blocks, by_block, strict=True):
                chosen = block if len(kept) == self._count else block.select(kept)
                chosen.add_weighted_sum(sums, block_weights)
            return self._parameters.shaped(sums)

        return self._run(compute)

    def _squared_norms(self, groups: ParameterGroups | None) -> tuple[torch.Tensor, list[int]]:
        """Returns the squared norms, `[groups, examples]`, and a list of the uncertain examples.

        The terms of such an example cancel, overflow or underflow.
        """
        factored, eps = self._factored, self._parameters.limits.eps
        value, error, underflow = map(torch.atleast_2d, factored.squared_norms(groups))
        is_trusted = (
            (value + error).isfinite()
            & (error <= factored.max_error * value)
            & (underflow <= eps * value + _NEGLIGIBLE)
        )
        return value, (~is_trusted).any(0).nonzero()[:, 0].tolist()

    @functools.cached_property
    def _uncertain(self) -> list[int]:
        """The examples whose results are computed again in float64."""
        return self._run(lambda: self._squared_norms(None)[1])

    def _terms(self, examples: list[int] | None) -> Iterator[tuple[str, Terms, torch.device]]:
        for block in self._factored.blocks:
            chosen = block if examples is None else block.select(examples)
            for name, terms in zip(block.names, chosen.terms(), strict=True):
                if self._parameters.by_name[name].numel():
                    yield name, terms, block.like.device

    def _linear_map(self, add: _Add, shape: tuple[int, ...]) -> torch.Tensor:
        """Returns `[examples, *shape]`, for an `add` that is linear in each example's gradient."""

        def add_exactly(total: torch.Tensor, terms: Terms, name: str, p: torch.Tensor) -> None:
            add(total, terms.in_float64(), name, p)

        results = self._sum_over_parameters(add, shape)
        if uncertain := self._uncertain:
            results[uncertain] = self._sum_over_parameters(add_exactly, shape, uncertain)
        return results

    def _sum_over_parameters(
        self, add: _Add, shape: tuple[int, ...], examples: list[int] | None = None
    ) -> torch.Tensor:
        """Calls `add` for each parameter, and returns the total: `[examples, *shape]`."""
        by_name, main_device, dtype, _ = self._parameters
        shape = (self._count if examples is None else len(examples), *shape)

        def compute() -> torch.Tensor:
            totals = {main_device: torch.zeros(shape, dtype=torch.float64, device=main_device)}
            for name, terms, device in self._terms(examples):
                if device not in totals:
                    totals[device] = torch.zeros(shape, dtype=torch.float64, device=device)
                add(totals[device], terms, name, by_name[name])
            return torch.stack([x.to(main_device) for x in totals.values()]).sum(0).to(dtype)

        return self._run(compute)

    @torch.compiler.disable  # The error bounds assume torch's own order of operations.
    def _run(self, compute: Callable[[], Result]) -> Result:
        """Returns `compute()`, with autograd, autocast and TF32 off."""
        thread = ThreadState({p.device.type for p in self._parameters.by_name.values()})

        def body() -> Result:
            torch.set_grad_enabled(False)
            thread.disable_autocast()
            return in_full_precision(compute)

        return with_cleanup(body, thread.restore)


def _check_direction(direction: Any, parameters: Mapping[str, torch.Tensor]) -> None:
    if not isinstance(direction, Mapping):
        kind = type(direction).__name__
        raise TypeError(f"direction must be a mapping from parameter names to tensors, got {kind}")
    missing = [name for name in parameters if name not in direction]
    unknown = [name for name in direction if name not in parameters]
    if missing or unknown:
        fault = f"lacks {missing[0]!r}" if missing else f"also has {unknown[0]!r}"
        raise ValueError(
            f"direction must have the names of the trainable parameters, and no others, but "
            f"{fault}; use the names from named_parameters() that require grad, with zeros for any "
            "to leave out"
        )
    for name, p in parameters.items():
        if not isinstance(x := direction[name], torch.Tensor):
            raise TypeError(f"direction[{name!r}] must be a tensor, got {type(x).__name__}")
        if x.shape != p.shape:
            raise ValueError(
                f"direction[{name!r}] must have shape {tuple(p.shape)}, got {tuple(x.shape)}"
            )
