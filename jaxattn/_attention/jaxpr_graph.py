"""Turns the jaxpr of score and mask functions into a Graph, and computes that graph's values."""

import functools
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxattn._attention.primitives import Rewriter
from jaxattn._core import unstable
from jaxattn._score_functions.evaluate import operation
from jaxattn._score_functions.graph import Graph

_CALLS = ("jit", "pjit", "closed_call", "checkpoint", "remat2")
_UNCHANGED = ("copy", "pvary", "reshape", "squeeze", "broadcast_in_dim")  # From scalar to scalar.
_LOOKUPS = ("gather", "dynamic_slice", "slice", "squeeze", "reshape")
_PLAIN_DTYPES = ("bool", "int32", "int64", "bfloat16", "float16", "float32", "float64")
_NARROW_DTYPES = ("int8", "uint8", "int16", "uint16")
_ON_NARROW_DTYPES = ("convert_element_type", "lt", "le", "gt", "ge", "eq", "ne")
# A custom_jvp rule usually calls its own function, so inlining it would never end. This depth is
# enough for first and second derivatives to follow the rule.
_RULE_DEPTH = 2


class JaxprGraph(Graph):
    """A `Graph` that is built from a jaxpr, and whose values JAX can compute.

    With `for_kernels`, operations on the score are rewritten in those that the kernels have, even
    if that changes their rounding.
    """

    def __init__(self, jaxpr: Any, captured: Sequence[Any], for_kernels: bool) -> None:
        super().__init__(_dtype(jaxpr.invars[0].aval) or "")
        self._functions: dict[int, Callable[..., Any]] = {}  # What computes each opaque value.
        self._for_kernels = for_kernels
        self._known: dict[Hashable, list[int]] = {}
        self.results = self._inline(jaxpr, captured, range(5), _RULE_DEPTH)

    def compute(self, outputs: Sequence[int], *inputs: Any) -> list[Any]:
        """Computes the values numbered `outputs`, from one score and its four indices."""
        computed = dict(enumerate(inputs))
        for number in sorted(self._ancestors(outputs) - computed.keys()):
            op, dtype, args, detail = self.values[number]
            if op == "constant":
                computed[number] = jnp.asarray(np.asarray(detail, jnp.dtype(dtype)))
            else:
                values = [computed[x] for x in args]
                if op not in ("opaque", "cast"):  # A lookup may have left its result in float32.
                    types = (self.values[x].dtype for x in args)
                    values = [x.astype(own) for x, own in zip(values, types, strict=True)]
                function = self._functions.get(number) or operation(op, str(dtype), jnp)
                computed[number] = function(*values)
        return [computed[x] for x in outputs]

    def _ancestors(self, outputs: Sequence[int]) -> set[int]:
        ancestors = set(outputs)
        for number in reversed(range(max(outputs, default=-1) + 1)):
            if number in ancestors:
                ancestors.update(self.values[number].args)
        return ancestors

    def _opaque(self, name: str, aval: Any, function: Callable[..., Any], *args: int) -> int:
        number = self.opaque(name, _dtype(aval), *args)
        self._functions[number] = function
        return number

    def _inline(
        self, jaxpr: Any, consts: Sequence[Any], args: Sequence[int], depth: int
    ) -> list[int]:
        numbers = dict(zip(jaxpr.invars, args, strict=True))
        for var, x in zip(jaxpr.constvars, consts, strict=True):
            numbers[var] = self._captured(var.aval, x)

        def read(atom: Any) -> int:
            if not isinstance(atom, unstable.Literal):
                return numbers[atom]
            if (dtype := _dtype(atom.aval)) in _PLAIN_DTYPES:
                key = dtype, np.asarray(atom.val, dtype).tobytes()
                return self._known.setdefault(key, [self.constant(atom.val, str(dtype))])[0]
            return self._captured(atom.aval, atom.val)

        for eqn in jaxpr.eqns:
            results = self._deduplicated(eqn, [read(x) for x in eqn.invars], depth)
            numbers.update(zip(eqn.outvars, results, strict=True))
        return [read(x) for x in jaxpr.outvars]

    def _captured(self, aval: Any, x: Any) -> int:
        return self._opaque("a captured array", aval, lambda: jnp.asarray(x, aval.dtype))

    def _call(self, body: Any, args: Sequence[int], depth: int) -> list[int]:
        jaxpr, consts = getattr(body, "jaxpr", body), getattr(body, "consts", ())
        return self._inline(jaxpr, consts, args, depth)

    def _deduplicated(self, eqn: Any, args: list[int], depth: int) -> list[int]:
        """Reuses a repeated expression, such as `gate[h]`, so that it becomes a single term."""
        key = eqn.primitive, *args, *eqn.params.items(), depth
        if eqn.effects:
            return self._equation(eqn, args, depth)
        try:
            results = self._known.get(key)
        except TypeError:  # A parameter has no hash.
            return self._equation(eqn, args, depth)
        self._known[key] = results = results or self._equation(eqn, args, depth)
        return results

    def _equation(self, eqn: Any, args: list[int], depth: int) -> list[int]:
        name = eqn.primitive.name
        if name in _CALLS:
            return self._call(eqn.params.get("jaxpr") or eqn.params["call_jaxpr"], args, depth)
        dtypes = [_dtype(x.aval) for x in (*eqn.invars, *eqn.outvars)]
        if len(eqn.outvars) == 1 and all(dtypes):
            if name in _UNCHANGED:
                return args[:1]
            allowed = (*_PLAIN_DTYPES, *(_NARROW_DTYPES if name in _ON_NARROW_DTYPES else ()))
            is_plain = all(x in allowed for x in dtypes)
            number = self._scalar(eqn, str(dtypes[-1]), args, depth) if is_plain else None
            if number is not None:
                return [number]
        bound = self._opaque(name, None, functools.partial(_bind, eqn), *args)
        name = "a lookup" if name in _LOOKUPS else name
        return [
            self._opaque(name, var.aval, lambda results, i=i: results[i], bound)
            for i, var in enumerate(eqn.outvars)
        ]

    def _scalar(self, eqn: Any, dtype: str, args: list[int], depth: int) -> int | None:
        """Returns None for a primitive that a Graph cannot express."""
        name, rewriter = eqn.primitive.name, Rewriter(self, dtype)
        if (number := rewriter.exact(name, args, eqn.params)) is not None:
            return number
        if not self._for_kernels or self.score not in self._ancestors(args):
            return None  # JAX will compute it.
        if name == "custom_jvp_call" and not eqn.params["num_consts"]:
            return self._with_rule(eqn, dtype, args, depth)
        return rewriter.approximate(name, args)

    def _with_rule(self, eqn: Any, dtype: str, args: list[int], depth: int) -> int:
        """Adds a `custom_jvp` call, as its value with the derivatives that its rule gives."""
        (value,) = self._call(eqn.params["call_jaxpr"], args, 0)
        if not depth or "float" not in dtype:
            return value
        value = self.apply("stop_gradient", dtype, value)
        types = [jax.ShapeDtypeStruct((), x.aval.dtype) for x in eqn.invars]
        for i, x in enumerate(args):
            if "float" in str(self.values[x].dtype) and self.values[x].op != "constant":
                rule = jax.make_jaxpr(functools.partial(_slope, eqn, i))(*types)
                (slope,) = self._call(rule, args, depth - 1)
                value = self.apply("with_slope", dtype, value, self.apply("cast", dtype, x), slope)
        return value


def _slope(eqn: Any, index: int, *args: jax.Array) -> jax.Array:
    def along(x: jax.Array) -> jax.Array:
        return _bind(eqn, *args[:index], x, *args[index + 1 :])[0]

    return jax.jvp(along, (args[index],), (jnp.ones_like(args[index]),))[1]


def _bind(eqn: Any, *values: Any) -> list[Any]:
    def as_traced(x: Any, var: Any) -> Any:
        if var.aval.dtype in (jnp.bfloat16, jnp.float16):
            # A table's gradient is a sum over thousands of diagonals, so it needs float32.
            x = x.astype(jnp.float32 if eqn.primitive.name in _LOOKUPS else var.aval.dtype)
        # The graph does not record over which shard_map axes a value varies, so restore them.
        missing = var.aval.manual_axis_type.varying - jax.typeof(x).manual_axis_type.varying
        return lax.pcast(x, tuple(missing), to="varying") if missing else x

    params = unstable.member(eqn.primitive, "get_bind_params")(eqn.params)
    results = eqn.primitive.bind(*map(as_traced, values, eqn.invars), **params)
    return list(results) if eqn.primitive.multiple_results else [results]


def _dtype(aval: Any) -> str | None:
    return str(aval.dtype) if getattr(aval, "shape", None) == () else None
