"""The result of `factored_grads`."""

import dataclasses
import functools
import numbers
from collections.abc import Callable
from typing import Any, Literal, overload

import jax
import jax.numpy as jnp
from jax.sharding import PartitionSpec as P
from jax.typing import ArrayLike

from jaxattn._clipping.factors import queries
from jaxattn._clipping.factors.grouping import Grouping
from jaxattn._clipping.factors.products import sum_dtype
from jaxattn._clipping.factors.stacking import STATIC, Shared
from jaxattn._clipping.inputs.parameters import Skeleton
from jaxattn._clipping.inputs.placement import Placement
from jaxattn._clipping.jaxpr.forms import from_forms


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class FactoredGrads:
    """Every example's gradient, held as factors where those are smaller.

    It is a pytree, so `jit` can take and return it. All results are in float32 or better, and none
    of them is differentially private.

    Attributes:
        losses: `[examples]`.
        aux: With `has_aux`, what the loss returned beside its value, with each leaf stacked on a
            new first axis. Otherwise None.
    """

    losses: jax.Array
    aux: Any
    _forms: Shared  # A list, with the form of each parameter in `_used`.
    _used: tuple[int, ...] = dataclasses.field(metadata=STATIC)  # All other gradients are zero.
    _skeleton: Skeleton = dataclasses.field(metadata=STATIC)
    _placement: Placement = dataclasses.field(metadata=STATIC)

    @overload
    def norms(self, per_parameter: Literal[False] = False) -> jax.Array: ...
    @overload
    def norms(self, per_parameter: bool) -> Any: ...
    def norms(self, per_parameter: bool = False) -> Any:
        """The L2 norms, as `[examples]`. With `per_parameter`, a tree like `params` of those."""
        count = len(self._skeleton.names)
        grouping = Grouping(self._used, count) if per_parameter else Grouping.whole(len(self._used))
        spec, shape = P(None, *self._placement.batch_spec()), (grouping.norms, len(self.losses))
        rows = jnp.unstack(self._array(queries.norms, shape, spec, grouping=grouping))
        return self._skeleton.fill(rows) if per_parameter else rows[0]

    def dot(self, direction: Any) -> jax.Array:
        """Each gradient's inner product with `direction`, a tree like `params`, as `[examples]`.

        Its leaves for what is not trained are ignored, and may be None or missing.
        """
        arrays = self._skeleton.read(direction, "direction")
        used, spec = [arrays[index] for index in self._used], self._placement.batch_spec()
        return self._array(queries.dot, self.losses.shape, spec, used)

    def gram(self) -> jax.Array:
        """The gradients' inner products with each other, as `[examples, examples]`."""
        return self._array(queries.gram, self.losses.shape * 2, P())

    def project(self, dim: int, seed: ArrayLike = 0) -> jax.Array:
        """A random projection of each gradient, as `[examples, dim]`.

        It keeps inner products in expectation: for gradients a and b, with a variance of at most
        `(|a|² |b|² + (a · b)²) / dim`. For one `seed`, an integer, and one set of trained
        parameters it is one linear map, so the results of different batches can be compared. It
        is not the map of the torch function.
        """
        if isinstance(dim, bool) or not isinstance(dim, numbers.Integral):
            raise TypeError(f"dim must be a static integer, got {dim!r}")
        if dim < 1:
            raise ValueError(f"dim must be at least 1, got {dim}")
        size, placement = len(self.losses), self._placement
        keys = _keys(seed, self._used)
        options = {"dim": int(dim), "shards": placement.shards(size)}
        return self._array(queries.project, (size, dim), placement.batch_spec(), keys, **options)

    def weighted_sum(self, weights: ArrayLike) -> Any:
        """The sum of each gradient times its weight, as a tree like `params`.

        `weights` is `[examples]`. An example whose weight is zero adds nothing, even if it is NaN.
        What is not trained gets None.
        """
        weights = jnp.asarray(weights)
        if weights.shape != self.losses.shape or jnp.iscomplexobj(weights):
            raise ValueError(
                f"weights must hold one real number for each of the {len(self.losses)} examples, "
                f"got {weights.dtype}{list(weights.shape)}"
            )
        skeleton, by_index = self._skeleton, {}
        if self._used:
            specs = tuple(skeleton.specs[index] for index in self._used)
            sums = self._run(queries.weighted_sums, specs, weights)
            by_index = dict(zip(self._used, sums, strict=True))
        return skeleton.fill(
            by_index[i].astype(sum_dtype(x)) if i in by_index else jnp.zeros(x.shape, sum_dtype(x))
            for i, x in enumerate(skeleton.types)
        )

    def __repr__(self) -> str:
        return f"FactoredGrads(losses={self.losses!r}, parameters={len(self._skeleton.names)})"

    def _array(
        self, query: Callable[..., Any], shape: Any, spec: P, *arrays: Any, **options: Any
    ) -> jax.Array:
        """Runs a query whose result is one array, which is zero if all gradients are."""
        dtype = sum_dtype(self._skeleton.types)
        if not self._used:
            return jnp.zeros(shape, dtype)
        return self._run(query, spec, *arrays, **options).astype(dtype)

    def _run(self, query: Callable[..., Any], specs: Any, *arrays: Any, **options: Any) -> Any:
        options["dtype"] = sum_dtype([self._forms, self._skeleton.types])
        return _run(query, self._placement, specs, tuple(options.items()), self._forms, *arrays)


@functools.partial(jax.jit, static_argnums=range(4))
def _run(
    query: Callable[..., Any], placement: Placement, specs: Any, options: Any, *arguments: Any
) -> Any:
    def run(forms: Shared, *arrays: Any) -> Any:
        return query(from_forms(forms.tree()), *arrays, **dict(options))

    with placement.context():
        return placement.automatic(run, specs)(*arguments)


def _keys(seed: Any, indices: tuple[int, ...]) -> jax.Array:
    """Returns a key for each parameter, which does not depend on JAX's default PRNG."""
    if isinstance(seed, numbers.Integral):
        words = jnp.array([int(seed) >> 32 & 0xFFFFFFFF, int(seed) & 0xFFFFFFFF], jnp.uint32)
    elif jnp.issubdtype(getattr(seed, "dtype", float), jnp.integer) and not seed.shape:
        words = jnp.stack([seed >> 16 >> 16, seed]).astype(jnp.uint32)
    else:
        raise TypeError(f"seed must be an integer, got {seed!r}")
    key = jax.random.wrap_key_data(words, impl="threefry2x32")
    return jax.vmap(jax.random.fold_in, (None, 0))(key, jnp.array(indices, jnp.uint32))
